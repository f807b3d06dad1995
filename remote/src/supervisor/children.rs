//! The supervisor's children: reaping them, sleeping until one changes, and ending them all.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use procfs::process::Stat;

use super::control::Control;
use super::running_job::RunningJob;
use crate::descendants;
use crate::stop::Waves;

pub struct Children<'a> {
    job: &'a RunningJob,
    pub leader_code: Option<i32>,
    watchdog: Option<Pid>,
}

/// What has ended a sleep, beside a child.
#[derive(Default)]
pub struct Woken {
    pub is_told_to_stop: bool,
    /// There may be a request from the job's user, or from a job that wants its cards.
    pub is_called: bool,
}

impl<'a> Children<'a> {
    pub fn of(job: &'a RunningJob) -> Children<'a> {
        Children { job, leader_code: None, watchdog: job.watchdog.as_ref().map(|watchdog| watchdog.pid) }
    }

    /// Returns whether any child is left.
    pub fn reap(&mut self) -> bool {
        loop {
            match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::StillAlive) => return true,
                Err(Errno::ECHILD) => {
                    // Death by a real-time signal is the one status that `waitpid` cannot report.
                    self.leader_code.get_or_insert(128 + nix::libc::SIGRTMIN());
                    return false;
                }
                Ok(WaitStatus::Exited(pid, code)) if pid == self.job.leader => self.leader_code = Some(code),
                Ok(WaitStatus::Signaled(pid, signal, _)) if pid == self.job.leader => {
                    self.leader_code = Some(128 + signal as i32)
                }
                Ok(WaitStatus::Exited(pid, _) | WaitStatus::Signaled(pid, ..)) => {
                    self.watchdog = self.watchdog.filter(|watchdog| *watchdog != pid)
                }
                _ => {}
            }
        }
    }

    pub fn end_watchdog(&mut self) {
        if let Some(pid) = self.watchdog.take().filter(|&pid| kill(pid, Signal::SIGKILL).is_ok()) {
            // This only reaps the killed watchdog, whose status is of no use.
            let _ = waitpid(pid, None);
        }
    }

    pub fn sleep(&self, longest: Duration) -> Woken {
        let timeout = PollTimeout::try_from(longest + Duration::from_millis(1)).unwrap_or(PollTimeout::MAX);
        let sources = [self.job.signals.as_fd()].into_iter().chain(self.job.calls.iter().map(AsFd::as_fd));
        // `poll` only sleeps. If it is interrupted, the signals are read all the same and the caller loops.
        let _ =
            poll(&mut Vec::from_iter(sources.map(|source| PollFd::new(source, PollFlags::POLLIN))), timeout);
        let mut woken = Woken::default();
        while let Ok(Some(signal)) = self.job.signals.read_signal() {
            woken.is_told_to_stop |=
                [Signal::SIGTERM as u32, Signal::SIGINT as u32].contains(&signal.ssi_signo);
            woken.is_called |= signal.ssi_signo == Signal::SIGHUP as u32;
        }
        woken.is_called |= self.job.calls.as_ref().is_some_and(|socket| socket.recv(&mut [0]).is_ok());
        woken
    }

    /// Of these processes, the ones that this supervisor signals. On several nodes, `srun` would pass a signal on to
    /// all processes at once. It is spared, and each node signals its own.
    pub fn to_signal(&self, mut members: Vec<Stat>) -> Vec<Stat> {
        let has_node_wrappers = self.job.run.nodes().len() > 1 && self.job.spec.script.is_none();
        let is_spared = |member: &Stat| has_node_wrappers && member.comm == "srun";
        let spared =
            Vec::from_iter(members.iter().filter(|member| is_spared(member)).map(|member| member.pid));
        members.retain(|member| !is_spared(member) && !spared.contains(&member.ppid));
        members.retain(|member| Some(Pid::from_raw(member.pid)) != self.watchdog);
        members
    }

    /// Stops the job's processes, and returns when none is left. A process that outlives KILL is stuck
    /// in the driver and still has its GPU, so the lock rightly stays.
    pub fn end_all(&mut self, mut waves: Waves, control: &Control, on_call: impl Fn()) {
        let mut was_empty = false;
        while self.reap() {
            let mut living = descendants::of_myself();
            living.members.retain(|member| Some(Pid::from_raw(member.pid)) != self.watchdog);
            let is_empty = living.members.is_empty() && self.leader_code.is_some();
            // One scan can miss a process that forks and exits, so it takes two.
            if is_empty && was_empty && living.has_detached_helper && self.watchdog.is_none() {
                return;
            } else if is_empty && self.watchdog.is_some() {
                self.end_watchdog();
                continue;
            }
            was_empty = is_empty;
            if control.is_over_memory() {
                waves.end_grace();
            }
            waves.step(&if waves.is_past_grace() { living.members } else { self.to_signal(living.members) });
            if self.sleep(waves.pause()).is_called {
                on_call();
            }
        }
    }
}
