//! What both a login node and a compute node need of Slurm: calling it, and reading how it ended a job.
//!
//! Slurm owns the GPUs, so there are no locks. The batch script runs the same supervisor, which claims the
//! attempt and writes the same files. An automatic retry is the same Slurm job, requeued, so that what depends
//! on it keeps waiting.

mod call;
mod environment;
mod listing;
mod node_gpus;
pub mod options;
mod output;
mod state;
mod sync;
mod time_limit;

pub use call::{CallError, Printed, call, call_for, time_in};
pub use environment::{command, job_environment};
pub use listing::{Listing, comment};
pub use node_gpus::gpus_of_nodes;
pub use output::{OUTPUT_FOLDER, collect_output, disown_earlier_stop, module_fault, stop_in_output};
pub use state::SlurmState;
pub use sync::{settle_after_slurm, sync};
pub use time_limit::{minutes_to_ask_for, time_until_stop};
