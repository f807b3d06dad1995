//! Which of a job's processes get its warning signal.
//!
//! Most signals kill a process that does not catch them. So a warning passes over shells and launchers such as torchrun
//! that do not, and goes to the first programs below them that do. What those have started, such as a loader's
//! workers, gets nothing, unless it is a further rank of the same training.

use std::collections::HashSet;
use std::ffi::OsStr;

use gpudibs_jobs::{Warning, shell_text};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Process, Stat};

use crate::descendants;

/// Warns the job of its time limit. If nothing catches the signal, it goes to the programs that the job's shells have
/// started, as it would in a terminal.
pub fn send(warning: &Warning, leader: Pid, members: &[Stat]) {
    let Some(signal) = warning.signal() else { return };
    if send_if_caught(warning, leader, members) {
        return;
    }
    let mut shells = HashSet::from([leader.as_raw()]);
    for member in members {
        if shells.contains(&member.ppid) && is_shell(member) && !warning.is_for_the_command_alone {
            shells.insert(member.pid);
        } else if shells.contains(&member.ppid) && !descendants::is_fed_by_another(member, members) {
            deliver(signal, member);
        }
    }
}

/// Returns whether any process catches the signal, and has been sent it. `members` has each after its parent.
pub fn send_if_caught(warning: &Warning, leader: Pid, members: &[Stat]) -> bool {
    let is_addressed = |member: &&Stat| !warning.is_for_the_command_alone || member.ppid == leader.as_raw();
    let addressed = Vec::from_iter(members.iter().filter(is_addressed).cloned());
    warning.signal().is_some_and(|signal| send_to_catchers(signal, leader, &addressed))
}

/// Returns whether there are any.
pub fn send_to_catchers(signal: Signal, leader: Pid, members: &[Stat]) -> bool {
    let (mut reached, mut catchers) = (HashSet::from([leader.as_raw()]), Vec::new());
    for member in members {
        if !reached.contains(&member.ppid) {
            continue;
        }
        // A program that blocks the signal waits for it in a thread.
        let catches = has(member.sigcatch, signal) || (has(member.blocked, signal) && !is_shell(member));
        catchers.extend(catches.then_some(member));
        reached.extend((!catches || is_shell(member)).then_some(member.pid));
    }
    let further_ranks = members.iter().filter(|member| {
        has(member.sigcatch, signal) && catchers.iter().any(|catcher| is_further_rank(member, catcher))
    });
    catchers.iter().copied().chain(further_ranks).for_each(|catcher| deliver(signal, catcher));
    // A shell runs its trap only once its command has ended. One in the background has QUIT ignored, and is left for
    // the trap to signal.
    if catchers.iter().all(|catcher| is_shell(catcher)) {
        let holds_up_a_trap = |member: &&Stat| {
            catchers.iter().any(|shell| shell.pid == member.ppid)
                && !has(member.sigcatch, signal)
                && !has(member.sigignore, Signal::SIGQUIT)
                && !descendants::is_fed_by_another(member, members)
        };
        members.iter().filter(holds_up_a_trap).for_each(|member| deliver(signal, member));
    }
    !catchers.is_empty()
}

/// Without a launcher, Lightning's first rank starts the others itself. All must be warned, since they save together.
fn is_further_rank(process: &Stat, first: &Stat) -> bool {
    process.ppid == first.pid
        && !is_shell(first)
        && process.session == first.session
        && local_rank(process) > local_rank(first)
}

/// `LOCAL_RANK` as the process was started with it, and 0 if it had none.
fn local_rank(process: &Stat) -> u32 {
    let variables = Process::new(process.pid).and_then(|process| process.environ()).unwrap_or_default();
    variables.get(OsStr::new("LOCAL_RANK")).and_then(|rank| rank.to_str()?.parse().ok()).unwrap_or(0)
}

fn is_shell(process: &Stat) -> bool {
    shell_text::is_shell(descendants::program_of(process).as_ref())
}

fn has(mask: u64, signal: Signal) -> bool {
    mask >> (signal as u32 - 1) & 1 == 1
}

fn deliver(signal: Signal, process: &Stat) {
    // It may have gone since the scan.
    let _ = kill(Pid::from_raw(process.pid), signal);
}
