//! The gpudibs launcher as a library. It returns data and reports [events](Observer), and never prints.
//!
//! This submits a job and waits for it. The programs `gpudibs` and `gpudibs-remote` must be on the PATH.
//!
//! ```
//! use std::sync::Arc;
//!
//! use gpudibs_client::{Client, JobRequest, Silent, Status};
//!
//! # let checkout = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
//! # let target = checkout.join(std::env::var("CARGO_TARGET_DIR").unwrap_or("target".into()));
//! # gpudibs_client::find_programs_in(target.join("debug"));
//! let pool = tempfile::tempdir()?;
//! std::fs::write(pool.path().join("hosts.txt"), "localhost\n")?;
//! let client = Client::open(pool.path(), Arc::new(Silent))?;
//!
//! let mut request = JobRequest::shell("echo hello");
//! request.gpus.gpus = Some("0".into());
//! let mut jobs = [client.submit(&request)?];
//!
//! client.wait(&mut jobs, None, |_| {})?;
//! assert_eq!(jobs[0].status(), Status::Completed);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The modules come in layers, and each imports only from its own and those below it:
//!
//! | layer | modules |
//! |---|---|
//! | what a user does | `submit`, [`batch`], [`cancel`], [`retry`], [`update`], `change`, `wait`, [`harvest`], [`prune`], [`doctor`], … |
//! | a pool and its back end | [`Client`] |
//! | the back ends | `backends/hosts`, `backends/slurm` |
//! | what a back end must do | [`backend`] |
//! | jobs, requests and code | [`job`], [`request`], [`select`], `publish`, `snapshot`, … |
//! | a pool, and who hears of events | [`Context`], [`Observer`], [`failure`] |

#![deny(clippy::print_stdout, clippy::print_stderr)]

pub mod backend;
mod backends;
mod background;
pub mod batch;
pub mod cancel;
mod change;
mod client;
pub mod clock;
mod code;
mod context;
pub mod defaults;
pub mod doctor;
mod events;
pub mod failure;
mod faults;
pub mod follow;
pub mod forward;
pub mod harvest;
mod helper;
pub mod init;
mod inputs;
mod inside;
pub mod job;
mod keyed;
pub mod link;
pub mod logs;
pub mod metrics;
mod notes;
mod option_file;
pub mod paths;
pub mod pool_path;
pub mod prune;
mod publish;
mod publish_group;
mod queries;
pub mod reasons;
pub mod recovery;
pub mod refusals;
pub mod request;
pub mod requeue;
mod resolve;
pub mod rests;
pub mod results;
pub mod retry;
mod script_paths;
pub mod select;
pub mod selection;
pub mod slurm_script;
mod snapshot;
mod spare_heartbeats;
mod ssh_aliases;
mod stale;
mod submit;
pub mod sweep;
pub mod tally;
#[cfg(test)]
mod tests;
mod turns;
pub mod update;
pub mod usage;
pub mod user_settings;
mod wait;
pub mod watch;

pub use client::Client;
pub use context::Context;
pub use events::{Event, Observer, Silent};
pub use gpudibs_jobs::{Change, Status};
pub use gpudibs_process::programs::find_programs_in;
pub use job::Job;
pub use option_file::{refusal_as_default, schema as file_schemas};
pub use request::JobRequest;
