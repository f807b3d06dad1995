//! Bringing a job's ports to this machine's loopback.
//!
//! This process listens itself, and gives each connection an `ssh -W` of its own, which shares the open connection to the
//! host. So nothing has to be restored after that has dropped: the next connection opens it again.

mod forwarder;
mod listener;
mod ports;

pub use forwarder::{Forwarded, Forwarder};
pub use ports::{PortChoice, PortPair};
