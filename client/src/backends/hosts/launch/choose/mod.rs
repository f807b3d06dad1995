//! Finding a job its host without asking them all.
//!
//! The most promising host is asked first. An offer is taken as soon as no other host could beat it,
//! and more hosts are asked when an answer is slow or has no good offer.

mod across_hosts;
mod chooser;
mod place;
mod preempt;
mod report;
mod start;

pub use chooser::{Chooser, Goal, Placement};
