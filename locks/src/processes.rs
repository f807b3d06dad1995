//! This machine's process table, as far as `/proc` shows it.
//!
//! With `hidepid`, other users' processes are missing from it, so absence proves nothing.

use procfs::process::{Process, Stat};

/// It goes through the process's folder, since qemu-user makes up the file when a process opens its own by the whole path.
pub fn stat(pid: i32) -> Option<Stat> {
    describes_us().then(|| Process::new(pid).ok()?.stat().ok())?
}

/// Its parent, and so on, as far as they can be seen.
pub fn ancestors(pid: i32) -> impl Iterator<Item = i32> {
    let parent = |pid: &i32| stat(*pid).map(|stat| stat.ppid).filter(|&parent| parent > 0);
    std::iter::successors(parent(&pid), parent).take(1000)
}

pub fn all() -> Vec<Stat> {
    let table = procfs::process::all_processes().ok().filter(|_| describes_us());
    table.into_iter().flatten().filter_map(|process| process.ok()?.stat().ok()).collect()
}

/// A process whose first thread has exited shows as a zombie while its other threads run on.
pub fn is_zombie(stat: &Stat) -> bool {
    matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1
}

/// Whether `/proc` shows this process's pid namespace. Inside a namespace, it may still be the outer one's.
fn describes_us() -> bool {
    std::fs::read_link("/proc/self").is_ok_and(|pid| pid.to_str() == Some(&std::process::id().to_string()))
}
