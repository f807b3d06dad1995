//! Starting other processes: with a deadline, detached from the caller, or as the helper in one of its roles.

pub mod cgroup;
pub mod child;
pub mod descriptors;
pub mod detach;
pub mod fork_server;
pub mod frames;
pub mod logind;
pub mod programs;
pub mod roles;
pub mod sys;
