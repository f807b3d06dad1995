//! Black-box tests: they drive the built programs, with real processes, sshd, shells and conda.
//! Only the GPUs are simulated. `scripts/test` provides the tools, and picks suites by module name.
#![allow(clippy::unwrap_used)]

mod across_hosts;
mod backends;
mod by_hand;
mod everyday;
mod gpus;
mod hardware;
mod harness;
mod interface;
mod long_jobs;
mod queueing;
mod reliability;
mod results;
mod submitting;
