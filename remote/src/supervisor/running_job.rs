//! All that a supervisor holds while its job runs.

use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::Arc;

use gpudibs_jobs::index::Heartbeat;
use gpudibs_jobs::{Attempt, NodeFolder, Run, Spec};
use gpudibs_locks::Held;
use gpudibs_pool::Pool;
use gpudibs_process::cgroup::MemoryCgroup;
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;

use super::gather::Membership;
use super::output::Output;
use super::watchdog::Watchdog;

/// An attempt that this supervisor has claimed and started.
pub struct RunningJob {
    pub pool: Arc<Pool>,
    pub attempt: Attempt,
    pub spec: Spec,
    /// For a job across hosts, this host's part alone.
    pub run: Run,
    pub membership: Option<Membership>,
    /// The folder of a node other than the first.
    pub own_folder: Option<NodeFolder>,
    pub heartbeat: Heartbeat,
    /// The job's locks. `None` in Slurm, where there are no locks.
    pub held: Option<Held>,
    /// Its ports and its machine-wide locks.
    pub reserved: Vec<UnixDatagram>,
    pub output: Output,
    /// `None` in Slurm, where the job ends with its supervisor, and where the leader stands in for it.
    pub watchdog: Option<Watchdog>,
    pub leader: Pid,
    /// By its closing, such a leader learns that this process has died.
    pub _supervisor_link: Option<UnixStream>,
    pub signals: SignalFd,
    /// Where a pre-emptible job hears that it has been asked to give way.
    pub calls: Option<UnixDatagram>,
    /// The processes that were on its cards before it, with `--allow-proc` or `--share`.
    pub earlier_pids: Vec<u32>,
    pub cgroup: Option<MemoryCgroup>,
}

impl RunningJob {
    /// Where this node's logs and records are.
    pub fn folder(&self) -> &NodeFolder {
        self.own_folder.as_ref().unwrap_or(&self.attempt)
    }

    pub fn rank(&self) -> usize {
        self.membership.as_ref().map_or(0, |membership| membership.rank)
    }

    /// `None` in Slurm, which keeps that limit itself.
    pub fn memory_limit_mb(&self) -> Option<u64> {
        self.run.terms.as_ref()?.memory_mb
    }
}
