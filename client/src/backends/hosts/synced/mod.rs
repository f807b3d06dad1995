//! The submitting machine's part for a host without the shared disk. [`gpudibs_protocol::synced`] has the protocol.
//!
//! The job's folder in the pool is still the record of the job. It gets the same claim, logs and end as on any host,
//! but this machine writes them, so the commands that read the folder need not know the difference.

mod collect;
mod host;
mod inheritance;
mod payload;
mod push;
mod requests;
mod roots;
mod rsync;
pub mod runner;
mod secrets;
mod start;
mod watch;
mod worker;

pub use host::RUNNER_TASK;
pub use roots::{has_been_used, note_root, roots_of_others};
pub use worker::Worker;
