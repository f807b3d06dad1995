//! What a launcher and a helper say to each other.
//!
//! The launcher sends an [`Envelope`], and the helper answers with `Result<R::Reply, HostFault>` for the [`Request`]
//! `R` in it. Each is one [frame](gpudibs_process::frames). A launcher talks only to the helper of its own release, so
//! nothing here needs a version.

mod fault;
mod host;
mod request;
pub mod shell_lines;
mod start;
pub mod synced;
pub mod terminal;

pub use fault::HostFault;
pub use host::*;
pub use request::{AnyRequest, Envelope, Request};
pub use start::{AskToYield, Start, StartOutcome, YieldOutcome};

/// The line that the job of `doctor --jobs` prints once it holds its memory.
pub const GPU_IS_READY: &str = "ready";
/// The line that it prints instead on an AMD host without ROCm.
pub const NO_HIP: &str = "no HIP library";
