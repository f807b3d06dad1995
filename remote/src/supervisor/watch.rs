//! Watching a job until its last process is gone.
//!
//! Signals must never wait on the disk, which can hang for ever. So the main thread touches no file
//! in the pool, and a second thread does nothing else.

use std::io;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::Builder;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Stop, Tickets, files, index};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::host_memory::OomKills;
use super::launch::Job;
use super::meter::Meter;
use crate::descendants;

const MOMENT: Duration = Duration::from_millis(50);
const TICK: Duration = Duration::from_millis(500);

pub struct Exit {
    /// The leader's, with death by signal N as 128+N.
    pub code: i32,
    pub stop: Option<Stop>,
    pub killed_for_memory: bool,
}

/// From here on TERM means "end the job", and orphans of the job become this process's children.
pub fn listen() -> io::Result<SignalFd> {
    nix::sys::prctl::set_child_subreaper(true)?;
    let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    Ok(SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
}

pub fn watch(job: &Job) -> Exit {
    if !job.spec.may_retry() {
        let (pool, id) = (job.pool.clone(), job.attempt.id.clone());
        let remove_ticket = move || Tickets::mine(&pool)?.remove(&id);
        // On a network nothing waits for this, as the disk may hang.
        if job.attempt.dir.is_local() {
            drop(remove_ticket())
        } else {
            drop(Builder::new().spawn(remove_ticket))
        }
    }
    let (running, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        // Without this thread the job still runs, and a cancel still arrives over ssh.
        let mut meter = None;
        let exit = tend_processes(job, || {
            let _ = Builder::new().spawn_scoped(scope, || tend_files(job, ended));
            meter = Meter::start(job);
        });
        drop(running);
        let asked_for = meter.and_then(Meter::finish);
        Exit { stop: exit.stop.map(|stop| asked_for.unwrap_or(stop)), ..exit }
    })
}

/// `settle_in` is called unless the job ends within moments.
fn tend_processes(job: &Job, settle_in: impl FnOnce()) -> Exit {
    let mut settle_in = Some(settle_in);
    let limit = job.spec.time_limit();
    let began = Instant::now();
    let mut children = Children { job, leader_code: None };
    let mut oom_kills = OomKills::watch();

    let stop = loop {
        children.reap();
        if children.leader_code.is_some() {
            break None;
        }
        let left = limit.map(|limit| limit.saturating_sub(began.elapsed()));
        if left == Some(Duration::ZERO) {
            break limit.map(Stop::TimeLimit);
        }
        oom_kills.sample();
        settle_in.take_if(|_| began.elapsed() >= MOMENT).into_iter().for_each(|settle_in| settle_in());
        let longest = if settle_in.is_some() { MOMENT } else { Duration::from_secs(5) };
        if children.sleep(left.unwrap_or(Duration::MAX).min(longest)) {
            break Some(Stop::Signal);
        }
    };
    // Ending it may take a whole grace period.
    settle_in.filter(|_| children.reap()).into_iter().for_each(|settle_in| settle_in());
    let killed_for_memory = oom_kills.rose_lately();
    children.end_all(job.pool.settings.jobs.kill_grace);
    Exit { code: children.leader_code.unwrap_or(128 + Signal::SIGKILL as i32), stop, killed_for_memory }
}

struct Children<'a> {
    job: &'a Job,
    leader_code: Option<i32>,
}

impl Children<'_> {
    /// Returns whether any child is left.
    fn reap(&mut self) -> bool {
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
                _ => {}
            }
        }
    }

    /// Sleeps until a signal comes. Returns whether it was one to stop.
    fn sleep(&self, longest: Duration) -> bool {
        let timeout = PollTimeout::try_from(longest + Duration::from_millis(1)).unwrap_or(PollTimeout::MAX);
        let _ = poll(&mut [PollFd::new(self.job.signals.as_fd(), PollFlags::POLLIN)], timeout);
        let mut stop = false;
        while let Ok(Some(signal)) = self.job.signals.read_signal() {
            stop |= [Signal::SIGTERM as u32, Signal::SIGINT as u32].contains(&signal.ssi_signo);
        }
        stop
    }

    /// TERM, a grace period, then KILL until nothing is left. A process that outlives KILL is stuck
    /// in the driver and still has its GPU, so the lock rightly stays.
    fn end_all(&mut self, grace: Duration) {
        let (began, group) = (Instant::now(), self.job.leader.as_raw());
        let (mut asked, mut was_empty) = (false, false);
        while self.reap() {
            let family = descendants::of_myself();
            // One scan can miss a process that forks and exits, so it takes two.
            let is_empty = family.members.is_empty() && family.has_guests && self.leader_code.is_some();
            if is_empty && was_empty {
                return;
            }
            was_empty = is_empty;
            if !asked {
                descendants::terminate(&family.members, group);
                asked = !family.members.is_empty();
            }
            let left = grace.saturating_sub(began.elapsed());
            if left.is_zero() {
                descendants::signal(&family.members, group, Signal::SIGKILL);
            }
            self.sleep(if left.is_zero() || family.members.is_empty() {
                Duration::from_millis(50)
            } else {
                left.min(Duration::from_secs(1))
            });
        }
    }
}

fn tend_files(job: &Job, ended: Receiver<()>) {
    let (mut shown, mut signs, mut told) = (Instant::now(), None, false);
    while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
        // On NFS, asking for a file's size sends its new output to the server.
        job.logs.iter().for_each(|log| drop(log.metadata()));
        if shown.elapsed() < index::HEARTBEAT {
            continue;
        }
        // An end that this supervisor did not write means that the job was given up as lost.
        if !told && (job.attempt.is_cancel_requested() || job.attempt.dir.has(files::END).unwrap_or(false)) {
            told = kill(Pid::this(), Signal::SIGTERM).is_ok();
        }
        signs = signs.filter(|folder| job.sign.renew(folder)).or_else(|| job.sign.show(&job.pool).ok());
        shown = Instant::now();
    }
}
