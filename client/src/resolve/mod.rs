//! From a request to the job that it describes. Nothing here writes a job.

mod checks;
mod masks;
mod needs;
mod paths;
mod resolver;
mod spec;

pub use checks::time_limit;
pub use checks::{check_idle_timeout, check_limits};
pub use needs::needs_and_resources;
pub use resolver::Resolver;
