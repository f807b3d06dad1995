//! What was typed, and the job that it describes. Nothing here asks a host or writes a job.

mod batch_options;
mod checks;
mod environment;
mod gpu_options;
mod input;
mod masks;
mod naming;
mod options;
mod paths;
mod resolver;
mod slurm_options;

pub use batch_options::BatchOptions;
pub use checks::time_limit;
pub use environment::{add_variables, variable_names};
pub use gpu_options::GpuOptions;
pub use input::JobInput;
pub use options::Options;
pub use resolver::Resolver;
pub use slurm_options::SlurmOptions;
