//! Running a job's `--script` as Slurm would: once, on the first node, with Slurm's variables.
//!
//! On a lab's own hosts the helper stands in for `srun` and `scontrol`. A call of `srun` is a **step**, which has a
//! **task** for each copy of its command. Steps reach the job's other hosts through the attempt's folder.

mod files;
mod output_files;
pub mod scontrol;
pub mod srun;
mod step_cards;
pub mod steps;
mod tasks;
mod variables;

pub use files::{ScriptCopy, stand_ins};
pub use output_files::OutputFiles;
pub use variables::variables;
