//! The queue, which has no server.
//!
//! A waiting attempt has a ticket. While a user has tickets, one **runner** of theirs lives on each
//! host that could serve them. Runners read the shared disk and need no ssh, so the queue outlives
//! the login node. All runners on a host compute the same order from the same files, and each starts
//! only its own user's jobs, through a supervisor like any other start.
//!
//! The file server hears of events, and not of time passing. A runner on a full host reads no ticket. When a card comes
//! free, the host's **lead** runner works out whose turn it is and calls that user's runner, and the others sleep on.
//!
//! The order is a courtesy, never a matter of safety: locks and claims see to that.

mod admit;
mod better_hosts;
mod confirmation;
mod host_sockets;
mod neighbours;
mod other_hosts;
mod own_tickets;
mod reservations;
mod retries;
mod runner;
mod runner_host;
mod runner_registry;
mod runner_slot;
pub mod runner_status;
mod scheduler;
mod settings_watch;
mod status_writer;
mod wake_marker;

pub use admit::admit;
pub use host_sockets::HostSockets;
pub use runner::Runner;
pub use runner_host::{HostLook, RunnerError, RunnerHost, TicketNews, Wakeup};
pub use runner_slot::RunnerSlot;
pub use scheduler::HostScheduler;
