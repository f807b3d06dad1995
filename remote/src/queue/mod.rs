//! The queue, which has no server.
//!
//! A waiting attempt has a ticket. While a user has tickets, one **runner** of theirs lives on each
//! host that could serve them. Runners read the shared disk and need no ssh, so the queue outlives
//! the login node. All runners on a host compute the same order from the same files, and each starts
//! only its own user's jobs, through a supervisor like any other start.
//!
//! The order is a courtesy, never a matter of safety: locks and claims see to that.

mod admit;
mod cards;
mod chores;
mod desk;
pub mod presence;
mod pulse;
mod roll;
mod runner;
mod upkeep;

pub use admit::admit;
pub use desk::{Desk, Outlook};
pub use pulse::Heartbeat;
pub(crate) use runner::main;
