//! Finding and signalling every process of a job. torchrun puts each worker in a session of its
//! own, so the process group is not enough.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use gpudibs_locks::{Holder, ProcessId, processes};
use gpudibs_process::roles;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid};
use procfs::process::Stat;

/// The living descendants of a process.
pub struct Descendants {
    /// Each process comes after its parent.
    pub members: Vec<Stat>,
    /// Whether a detached gpudibs process was left out, such as the supervisor of a job that this job submitted.
    pub has_detached_helper: bool,
}

pub fn of_myself() -> Descendants {
    let (table, me) = (processes::all(), Pid::this().as_raw());
    let mut found = below(&table, |stat| stat.pid == me);
    found.members.retain(|member| member.pid != me);
    found
}

/// The processes of a job without a supervisor: its group, the `known` that still live, and their descendants.
pub fn of_orphans(holder: &Holder, known: &[Stat]) -> Vec<Stat> {
    let table = processes::all();
    let roots: HashSet<ProcessId> = known.iter().map(ProcessId::from).chain(holder.members(&table)).collect();
    below(&table, |stat| roots.contains(&stat.into())).members
}

/// The processes of a job on this machine, for a process that is not its supervisor.
pub fn of_job(holder: &Holder) -> Vec<Stat> {
    let (table, supervisor) = (processes::all(), holder.supervisor_here().map(Pid::as_raw));
    let group = holder.members(&table);
    let is_root = |stat: &Stat| {
        group.contains(&stat.into()) || (Some(stat.ppid) == supervisor && !is_detached_helper(stat))
    };
    if holder.machine.is_here() { below(&table, is_root).members } else { Vec::new() }
}

fn below(table: &[Stat], is_root: impl Fn(&Stat) -> bool) -> Descendants {
    let living = || table.iter().filter(|stat| !processes::is_zombie(stat));
    let mut found = Descendants { members: Vec::new(), has_detached_helper: false };
    let (mut seen, mut parents) = (HashSet::new(), Vec::from_iter(living().filter(|stat| is_root(stat))));
    // A parent is older than its child, and the last is taken first.
    parents.sort_by_key(|stat| std::cmp::Reverse((stat.starttime, stat.pid)));
    while let Some(parent) = parents.pop() {
        if !seen.insert(parent.pid) {
            continue;
        }
        found.members.push(parent.clone());
        for child in living().filter(|stat| stat.ppid == parent.pid) {
            if is_detached_helper(child) {
                found.has_detached_helper = true;
            } else {
                parents.push(child);
            }
        }
    }
    found
}

/// Whether it is gpudibs itself, in a role that outlives the command which started it. A process can take any
/// name, so this goes by the program's file and its first argument.
fn is_detached_helper(process: &Stat) -> bool {
    let has_role = || {
        let line = fs::read(format!("/proc/{}/cmdline", process.pid)).unwrap_or_default();
        line.split(|&byte| byte == 0)
            .nth(1)
            .is_some_and(|verb| roles::DETACHED.iter().any(|role| verb == role.as_bytes()))
    };
    process.session == process.pid && program_of(process).starts_with("gpudibs") && has_role()
}

/// The name of the file that the process runs. For a script, that is its interpreter.
pub fn program_of(process: &Stat) -> String {
    let path = fs::read_link(format!("/proc/{}/exe", process.pid)).unwrap_or_default();
    path.file_name().unwrap_or_default().to_string_lossy().trim_end_matches(" (deleted)").into()
}

/// Sends KILL to all `members`. The group gets it in one call, which also reaches a child forked since the scan.
pub fn kill_all(members: &[Stat], group: Pid) {
    let pids = members.iter().map(|member| Pid::from_raw(member.pid));
    let (inside, outside): (Vec<Pid>, Vec<Pid>) = pids.partition(|&pid| getpgid(Some(pid)) == Ok(group));
    if !inside.is_empty() {
        // The group may have exited since the scan. Callers scan again, and so see any survivor.
        let _ = killpg(group, Signal::SIGKILL);
    }
    for pid in outside {
        // The process may have exited since the scan. Callers scan again, and so see any survivor.
        let _ = kill(pid, Signal::SIGKILL);
    }
}

/// The pipe that is the process's standard input, if that is one.
pub fn input_pipe(process: &Stat) -> Option<PathBuf> {
    let input = fs::read_link(format!("/proc/{}/fd/0", process.pid)).ok()?;
    input.as_os_str().as_encoded_bytes().starts_with(b"pipe:").then_some(input)
}

/// Whether its input is a pipe that another of `members` writes to, as that of `tee` is.
pub fn is_fed_by_another(process: &Stat, members: &[Stat]) -> bool {
    let mut others = members.iter().filter(|other| other.pid != process.pid && other.ppid != process.pid);
    input_pipe(process).is_some_and(|input| others.any(|other| writes_to(other, &input)))
}

/// In `/proc`, the link of a descriptor that is open for writing has the write permission.
fn writes_to(process: &Stat, pipe: &PathBuf) -> bool {
    let mut descriptors = fs::read_dir(format!("/proc/{}/fd", process.pid)).into_iter().flatten().flatten();
    descriptors.any(|entry| {
        fs::read_link(entry.path()).is_ok_and(|target| target == *pipe)
            && entry.metadata().is_ok_and(|link| link.mode() & 0o200 != 0)
    })
}
