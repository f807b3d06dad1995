//! Watching a job until its last process is gone.
//!
//! Signals must never wait on the disk, which can hang for ever. So the main thread touches no file
//! in the pool: one thread copies the output, and another does the rest.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::Builder;
use std::time::{Duration, Instant};

use gpudibs_jobs::index::{self, Heartbeat};
use gpudibs_jobs::{Stop, Tickets, files};
use gpudibs_pool::OrLog;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::host_memory::OomKills;
use super::meter::Meter;
use super::running_job::RunningJob;
use crate::descendants;
use crate::stop::Waves;

const MOMENT: Duration = Duration::from_millis(50);
const TICK: Duration = Duration::from_millis(500);
/// How often the attempt's folder is looked into without a flag, which an earlier release's `cancel` does not set.
const UNFLAGGED: Duration = Duration::from_secs(120);
/// Slurm's KILL follows its own TERM after 30 s by default, and the end must be written by then.
const GRACE_AFTER_SLURM: Duration = Duration::from_secs(25);

pub struct Exit {
    /// The leader's exit code, with death by signal N as 128+N.
    pub code: i32,
    pub stop: Option<Stop>,
    pub killed_for_memory: bool,
    /// Why some of its output is not in the logs.
    pub unsaved: Option<io::Error>,
}

/// From here on TERM means "end the job", and orphans of the job become this process's children.
pub fn listen() -> io::Result<SignalFd> {
    nix::sys::prctl::set_child_subreaper(true)?;
    let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    Ok(SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
}

pub fn watch(job: &RunningJob) -> Exit {
    if !job.spec.may_retry() {
        let (pool, id) = (job.pool.clone(), job.attempt.id.clone());
        let remove_ticket = move || Tickets::mine_as_cached(&pool)?.remove(&id);
        // On a network file system the ticket is removed in a thread, since the disk may hang.
        if job.attempt.dir.is_local() {
            drop(remove_ticket())
        } else {
            drop(Builder::new().spawn(remove_ticket))
        }
    }
    let ((running, ended), is_cancelled) = (mpsc::channel::<()>(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let copier = io::pipe().and_then(|(ended, running)| {
            Ok((Builder::new().spawn_scoped(scope, move || job.output.copy(&job.attempt, &ended))?, running))
        });
        // The meter and the thread for files start only if the job lasts more than a moment.
        let mut meter = None;
        let exit = watch_processes(job, &running, &is_cancelled, || {
            // Without this thread the job runs on with no heartbeat, and a cancel must come as a signal.
            Builder::new()
                .spawn_scoped(scope, || watch_files(job, ended, &is_cancelled))
                .or_log("start a thread");
            meter = Meter::start(job);
        });
        drop(running);
        let asked_for = meter.and_then(|meter| meter.finish(&job.attempt));
        let copied = copier.and_then(|(copier, running)| {
            drop(running);
            copier.join().unwrap_or_else(|_| Err(io::Error::other("its copying has failed")))
        });
        Exit { stop: exit.stop.map(|stop| asked_for.unwrap_or(stop)), unsaved: copied.err(), ..exit }
    })
}

/// Waits for the job to end, or stops it. Calls `settle_in` unless it ends at once, and tells `stopping` of a stop.
fn watch_processes(
    job: &RunningJob,
    stopping: &Sender<()>,
    is_cancelled: &AtomicBool,
    settle_in: impl FnOnce(),
) -> Exit {
    let mut settle_in = Some(settle_in);
    let limit = if job.run.slurm_job_id.is_some() {
        gpudibs_slurm::time_until_stop(&job.pool, &job.spec)
    } else {
        job.spec.time_limit()
    };
    let began = Instant::now();
    let mut children =
        Children { job, leader_code: None, watchdog: job.watchdog.as_ref().map(|watchdog| watchdog.pid) };
    let mut oom_kills = OomKills::watch();

    let stop = loop {
        children.reap();
        if children.leader_code.is_some() {
            break None;
        }
        let left = limit.map(|limit| limit.saturating_sub(began.elapsed()));
        if left == Some(Duration::ZERO) {
            break job.spec.time_limit().map(Stop::TimeLimit);
        }
        oom_kills.sample();
        settle_in.take_if(|_| began.elapsed() >= MOMENT).into_iter().for_each(|settle_in| settle_in());
        let longest = if settle_in.is_some() { MOMENT } else { Duration::from_secs(5) };
        if children.sleep(left.unwrap_or(Duration::MAX).min(longest)) {
            break Some(Stop::Signal);
        }
    };
    if stop.is_none() {
        children.end_watchdog();
    } else {
        // The thread that listens may not have been started.
        let _ = stopping.send(());
    }
    // Ending the remaining processes may take a whole grace period, during which the heartbeat must go on.
    settle_in.filter(|_| children.reap()).into_iter().for_each(|settle_in| settle_in());
    let killed_for_memory = oom_kills.rose_lately();
    let is_stopped_by_slurm =
        job.run.slurm_job_id.is_some() && stop == Some(Stop::Signal) && !is_cancelled.load(Ordering::Relaxed);
    children.end_all(job.spec.grace(&job.pool).min(if is_stopped_by_slurm {
        GRACE_AFTER_SLURM
    } else {
        Duration::MAX
    }));
    Exit {
        code: children.leader_code.unwrap_or(128 + Signal::SIGKILL as i32),
        stop,
        killed_for_memory,
        unsaved: None,
    }
}

struct Children<'a> {
    job: &'a RunningJob,
    leader_code: Option<i32>,
    watchdog: Option<Pid>,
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
                Ok(WaitStatus::Exited(pid, _) | WaitStatus::Signaled(pid, ..)) => {
                    self.watchdog = self.watchdog.filter(|watchdog| *watchdog != pid)
                }
                _ => {}
            }
        }
    }

    fn end_watchdog(&mut self) {
        if let Some(pid) = self.watchdog.take().filter(|&pid| kill(pid, Signal::SIGKILL).is_ok()) {
            // This only reaps the killed watchdog, whose status is of no use.
            let _ = waitpid(pid, None);
        }
    }

    /// Sleeps until a signal comes. Returns whether it was one to stop.
    fn sleep(&self, longest: Duration) -> bool {
        let timeout = PollTimeout::try_from(longest + Duration::from_millis(1)).unwrap_or(PollTimeout::MAX);
        // `poll` only sleeps. If it is interrupted, the signals are read all the same and the caller loops.
        let _ = poll(&mut [PollFd::new(self.job.signals.as_fd(), PollFlags::POLLIN)], timeout);
        let mut stop = false;
        while let Ok(Some(signal)) = self.job.signals.read_signal() {
            stop |= [Signal::SIGTERM as u32, Signal::SIGINT as u32].contains(&signal.ssi_signo);
        }
        stop
    }

    /// Stops the job's processes, and returns when none is left. A process that outlives KILL is stuck
    /// in the driver and still has its GPU, so the lock rightly stays.
    fn end_all(&mut self, grace: Duration) {
        let (mut waves, mut was_empty) = (Waves::new(self.job.leader, grace), false);
        while self.reap() {
            let mut family = descendants::of_myself();
            family.members.retain(|member| Some(Pid::from_raw(member.pid)) != self.watchdog);
            let is_empty = family.members.is_empty() && self.leader_code.is_some();
            // One scan can miss a process that forks and exits, so it takes two.
            if is_empty && was_empty && family.has_guests && self.watchdog.is_none() {
                return;
            } else if is_empty && self.watchdog.is_some() {
                self.end_watchdog();
                continue;
            }
            was_empty = is_empty;
            // On TERM, `srun` would kill the tasks on all nodes. It is spared, and each node stops its own.
            family.members.retain(|member| {
                self.job.run.nodes().len() == 1 || member.comm != "srun" || waves.elapsed() >= grace
            });
            waves.step(&family.members);
            self.sleep(waves.pause());
        }
    }
}

fn watch_files(job: &RunningJob, stopping: Receiver<()>, is_cancelled: &AtomicBool) {
    let (mut shown, mut looked, mut heartbeat) = (Instant::now(), Instant::now(), None);
    let is_in_slurm = job.run.slurm_job_id.is_some();
    loop {
        match stopping.recv_timeout(TICK) {
            Err(RecvTimeoutError::Disconnected) => return,
            // Without the file, `cancel` turns to `scancel`, and other nodes get KILL.
            Ok(()) if is_in_slurm => drop(job.attempt.dir.touch(files::STOPPING)),
            _ => {}
        }
        // On NFS, asking for a file's size sends its new output to the server.
        job.output.logs_with_news().for_each(|log| drop(log.metadata()));
        // On a Slurm node, no ssh comes to tell of a cancel.
        let mut is_to_look = is_in_slurm || looked.elapsed() > UNFLAGGED;
        let is_due = shown.elapsed() >= index::HEARTBEAT_INTERVAL;
        if is_due {
            let is_flagged = heartbeat.as_ref().and_then(Heartbeat::beat);
            heartbeat.take_if(|_| is_flagged.is_none());
            is_to_look |= is_flagged != Some(false) || job.attempt.dir.is_local();
            shown = Instant::now();
        }
        if is_to_look && !is_cancelled.load(Ordering::Relaxed) {
            looked = Instant::now();
            // An end that this supervisor did not write means that the job was given up as lost.
            if job.attempt.is_cancel_requested() || job.attempt.dir.has(files::END).unwrap_or(false) {
                is_cancelled.store(true, Ordering::Relaxed);
                // This wakes the main thread to stop the job. A signal to one's own process cannot fail.
                let _ = kill(Pid::this(), Signal::SIGTERM);
            }
        }
        if is_due && heartbeat.is_none() {
            heartbeat = job.heartbeat.keep_open(&job.pool).ok().flatten();
        }
    }
}
