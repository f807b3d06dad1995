//! The helper, `gpudibs-remote`: everything that runs on a GPU host.
//!
//! A launcher starts it over ssh and speaks the [`protocol`] with it. The same program, started
//! under other words, is the probe, each job's supervisor and each user's runner.
//!
//! The launcher runs the public modules too, where it must take the very steps that a host would: to
//! [`settle`] a job that never started, or to serve the [`queue`] of a host that cannot see it.

mod bookings;
pub mod checkup;
mod child;
mod conda;
pub mod cuda_check;
mod descendants;
mod detach;
mod diskless;
mod entry;
pub mod git;
pub mod import_paths;
pub mod inheritance;
pub mod lines;
pub mod logind;
pub mod on_end;
mod prepare;
pub mod probe;
pub mod protocol;
pub mod queue;
mod script;
mod serve;
pub mod settle;
pub mod slurm;
mod stop;
pub mod supervisor;
pub mod survey;
mod sweep;
pub mod sys;
pub mod terminal;
pub mod unshared;

pub use entry::{SLURM_JOB, main};
