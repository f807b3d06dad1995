//! The submitting machine's part for a host without the shared disk. [`gpudibs_remote::unshared`] has the protocol.
//!
//! A job's folder in the pool stays the truth. It gets the same claim, logs and end as on any host, only
//! written from here, so no command that reads it knows the difference.

mod cargo;
mod collect;
mod inheritance;
mod proxy;
mod push;
mod roots;
mod rsync;
pub mod runner;
mod secrets;
mod start;
mod watch;

pub use proxy::Proxy;
pub use push::pin_of;
pub use roots::{has_been_used, note_root, roots_of_others};
