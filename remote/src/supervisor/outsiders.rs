//! Whether someone outside gpudibs has begun to use a pre-emptible job's card.

use gpudibs_locks::{CardLocks, Found, Holder, LockName, Locks};
use gpudibs_policy::{Gpu, GpuProcess};
use gpudibs_pool::{Pool, text};
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;

/// Why the job is to give way, if it is. `known` are the processes that were on its cards before it.
pub fn reason_to_give_way(pool: &Pool, holder: &Holder, known: &[u32], gpus: &[&Gpu]) -> Option<String> {
    let has_own_process = gpus.iter().flat_map(|gpu| &gpu.processes).any(|it| holder.has_process(it.pid));
    gpus.iter().find_map(|gpu| {
        let is_outsider = |process: &&GpuProcess| {
            !holder.has_process(process.pid)
                && !known.contains(&process.pid)
                && (has_own_process || !may_be_the_jobs(process))
                && !is_a_sharers(pool, gpu, process)
        };
        let user = gpu.processes.iter().find(is_outsider)?.user.as_deref().map(text::printable);
        Some(format!(
            "gave way to {}, who uses GPU {} outside gpudibs",
            user.as_deref().unwrap_or("someone"),
            gpu.label()
        ))
    })
}

/// A job's own work may not be traceable to it: in a container that a daemon has started for it, or where the driver
/// gives the pids of another namespace. A job that gave way to itself would never end.
fn may_be_the_jobs(process: &GpuProcess) -> bool {
    let status = std::fs::read(format!("/proc/{}/status", process.pid)).unwrap_or_default();
    let is_in_container = String::from_utf8_lossy(&status)
        .lines()
        .any(|line| line.strip_prefix("NSpid:").is_some_and(|pids| pids.split_whitespace().count() > 1));
    let exists = i32::try_from(process.pid)
        .is_ok_and(|pid| pid > 0 && kill(Pid::from_raw(pid), None) != Err(Errno::ESRCH));
    is_in_container || (process.user.is_none() && !exists)
}

fn is_a_sharers(pool: &Pool, gpu: &Gpu, process: &GpuProcess) -> bool {
    let Some((locks, name)) = Locks::open_own(pool).ok().zip(LockName::gpu(&gpu.uuid)) else { return false };
    let has_it = |found: &Found| matches!(found, Found::Lock(lock) if lock.holder.has_process(process.pid));
    CardLocks::read_holders(&locks, &name).sharers.iter().any(has_it)
}
