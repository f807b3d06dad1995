//! The helper, `gpudibs-remote`: everything that runs on a GPU host.
//!
//! A launcher starts it over ssh, and sends it the requests of [`gpudibs_protocol`]. The same program, started in its
//! other [roles](gpudibs_process::roles), is the probe, each job's supervisor and each user's runner.

mod attached;
mod autostart;
mod bookings;
mod clean_locks;
mod descendants;
mod diagnose;
mod diskless;
mod entry;
mod gpu_check;
mod hand_over;
mod job_processes;
mod load_recorder;
mod masks;
mod network;
mod orphans;
mod preempt;
mod prepare;
pub mod probe;
mod ranks;
mod runner;
mod script;
mod serve;
mod slurm_script;
mod stop;
mod supervisor;
mod survey;
mod synced;
mod warning;

pub use entry::main;
