//! Commands to which the launcher is attached: the host's side of `gpudibs shell` and `gpudibs exec`.
//!
//! Either runs among the job's processes, and is served on a socket. The launcher's helper joins its own input and output
//! to that socket, which then carries [frames](gpudibs_protocol::terminal) both ways.

pub mod exec;
mod serving;
pub mod shell;
mod socket;

pub use socket::join;
