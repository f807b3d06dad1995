//! The helper on a host without the shared disk, where it keeps a small pool of its own.
//!
//! `claim.json` in the lab's pool still decides who runs an attempt:
//!
//! 1. The supervisor locks and verifies the cards as anywhere, then **offers** its claim, and waits.
//! 2. The launcher links that claim in the lab's pool. Until then it is free to go elsewhere.
//! 3. From then on, whoever **watches** the attempt tells this host that the claim stands, however often. Only
//!    then does the supervisor claim the attempt here, and let it run.
//!
//! A supervisor that hears nothing gives its cards back. Once it is gone and has left no claim here, the
//! attempt has provably not run.

pub mod code;
pub mod offer;
mod paths;
pub mod prune;
pub mod results;
pub mod watch;

pub use code::CodeDraft;
pub use paths::open_pool;
