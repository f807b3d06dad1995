//! This machine's processors and memory, and how much memory its jobs use.
//!
//! One user cannot read what another's processes use. So a supervisor shows its job's figure to all, in the name of an
//! abstract socket.

use std::collections::HashMap;
use std::os::unix::net::UnixDatagram;
use std::sync::OnceLock;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::machine_wide;

const MEMORY_SOCKET: &str = "memory/";

/// The processors that a job may be pinned to, whichever this process happens to be pinned to.
pub fn cpus() -> &'static [usize] {
    static CPUS: OnceLock<Vec<usize>> = OnceLock::new();
    CPUS.get_or_init(|| {
        let this_thread = Pid::from_raw(0);
        let own = sched_getaffinity(this_thread).unwrap_or_default();
        // The kernel cuts a mask down to the processors that are online and in this process's cpuset.
        let widest =
            pin_to(&Vec::from_iter(0..CpuSet::count())).and_then(|()| sched_getaffinity(this_thread));
        // The kernel has accepted this mask before.
        let _ = sched_setaffinity(this_thread, &own);
        let allowed = widest.unwrap_or(own);
        (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect()
    })
}

/// Pins the calling thread, and so all that it starts.
pub fn pin_to(cpus: &[usize]) -> nix::Result<()> {
    let mut mask = CpuSet::new();
    cpus.iter().try_for_each(|&cpu| mask.set(cpu))?;
    sched_setaffinity(Pid::from_raw(0), &mask)
}

/// The machine's memory at one moment. What cannot be read is zero.
#[derive(Clone, Debug, Default)]
pub struct MemoryReading {
    pub total_mb: u64,
    pub available_mb: u64,
    /// What jobs use, by their tokens, as far as their supervisors show it.
    pub used_mb: HashMap<String, u64>,
}

impl MemoryReading {
    /// The jobs' figures take longer to read, and are left out unless `with_jobs` is set.
    pub fn now(with_jobs: bool) -> MemoryReading {
        let figure = |name: String| {
            let (token, mb) = name.split_once('/')?;
            Some((token.to_owned(), mb.parse().ok()?))
        };
        let names = with_jobs.then(|| machine_wide::bound_below(MEMORY_SOCKET));
        // A runner reads this for every start, and parsing all of its fifty lines would be a sixth of its work.
        let table = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let kb = |name| {
            table.lines().find_map(|line| line.strip_prefix(name)?.trim_end_matches("kB").trim().parse().ok())
        };
        MemoryReading {
            total_mb: kb("MemTotal:").unwrap_or(0) >> 10,
            available_mb: kb("MemAvailable:").unwrap_or(0) >> 10,
            used_mb: names.into_iter().flatten().filter_map(figure).collect(),
        }
    }
}

/// Shows that the job with this token uses so much memory, for as long as the socket is kept.
pub fn show_memory(token: &str, mb: u64) -> Option<UnixDatagram> {
    machine_wide::bind(&format!("{MEMORY_SOCKET}{token}/{mb}")).ok()?
}
