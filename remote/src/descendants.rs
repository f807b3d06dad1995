//! Finding and signalling every process of a job. torchrun puts each worker in a session of its
//! own, so the process group is not enough.

use std::collections::HashSet;

use gpudibs_locks::{Holder, ProcessId, processes};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid};
use procfs::process::Stat;

/// What lives below this process.
pub struct Family {
    pub members: Vec<ProcessId>,
    /// The job submitted other jobs on this machine. Their supervisors are not its to end.
    pub has_guests: bool,
}

pub fn of_myself() -> Family {
    let me = ProcessId::myself();
    let mut family = below(&processes::all(), vec![me]);
    family.members.retain(|member| member.pid != me.pid);
    family
}

/// The job's group, those already known that still live, and all below either.
pub fn of_orphans(holder: &Holder, mut known: Vec<ProcessId>) -> Vec<ProcessId> {
    let table = processes::all();
    known.retain(|process| !process.is_gone());
    known.extend(holder.members(&table));
    below(&table, known).members
}

fn below(table: &[Stat], roots: Vec<ProcessId>) -> Family {
    let mut seen = HashSet::new();
    let mut family = Family { members: Vec::new(), has_guests: false };
    let mut parents: Vec<ProcessId> = roots;
    while let Some(parent) = parents.pop() {
        if !seen.insert(parent.pid) {
            continue;
        }
        family.members.push(parent);
        for child in table.iter().filter(|stat| stat.ppid == parent.pid && !processes::is_zombie(stat)) {
            if child.comm.starts_with("gpudibs") && child.session == child.pid {
                family.has_guests = true;
            } else {
                parents.push(child.into());
            }
        }
    }
    family
}

/// Asks each process to end, and wakes it if it is stopped.
pub fn terminate(members: &[ProcessId], group: i32) {
    signal(members, group, Signal::SIGTERM);
    signal(members, group, Signal::SIGCONT);
}

/// Each process gets the signal once. The group gets it in one call, which also reaches a child
/// forked since the scan.
pub fn signal(members: &[ProcessId], group: i32, signal: Signal) {
    let group = Pid::from_raw(group);
    let pids = members.iter().map(|member| Pid::from_raw(member.pid));
    let (inside, outside): (Vec<Pid>, Vec<Pid>) = pids.partition(|&pid| getpgid(Some(pid)) == Ok(group));
    if !inside.is_empty() {
        let _ = killpg(group, signal);
    }
    for pid in outside {
        let _ = kill(pid, signal);
    }
}
