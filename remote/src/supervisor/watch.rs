//! Watching a job until its last process is gone.
//!
//! Signals must never wait on the disk, which can hang for ever. So the main thread touches no file
//! in the pool: one thread copies the output, and [another](super::file_watch) does the rest.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::Builder;
use std::time::{Duration, Instant};

use gpudibs_jobs::{HostUse, Stop, Tickets};
use gpudibs_pool::OrLog;
use gpudibs_process::cgroup::MemoryCgroup;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::children::Children;
use super::control::{Control, Limits};
use super::file_watch::{self, Message};
use super::host_memory::OomKills;
use super::host_meter::HostMeter;
use super::meter::Meter;
use super::running_job::RunningJob;
use crate::stop::Waves;
use crate::{attached, descendants, warning};

const THREADS_START_AFTER: Duration = Duration::from_millis(50);
/// How long a signal waits for the record of its cause to be written.
const RECORDING: Duration = Duration::from_secs(1);
/// Slurm's KILL follows its own TERM after 30 s by default, and the end must be written by then.
const GRACE_AFTER_SLURM: Duration = Duration::from_secs(25);

pub struct Exit {
    /// The leader's exit code, with death by signal N as 128+N.
    pub code: i32,
    pub stop: Option<Stop>,
    pub killed_for_memory: bool,
    /// Why some of its output is not in the logs.
    pub unsaved: Option<io::Error>,
    pub host_use: Option<HostUse>,
}

/// From here on TERM means "end the job", and orphans of the job become this process's children.
pub fn listen() -> io::Result<SignalFd> {
    nix::sys::prctl::set_child_subreaper(true)?;
    let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    Ok(SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
}

pub fn watch(job: &RunningJob) -> Exit {
    if !job.spec.may_run_again() {
        let (pool, id) = (job.pool.clone(), job.attempt.id.clone());
        let remove_ticket = move || Tickets::mine_as_cached(&pool)?.remove(&id);
        // On a network file system the ticket is removed in a thread, since the disk may hang.
        if job.attempt.dir.is_local() {
            drop(remove_ticket())
        } else {
            drop(Builder::new().spawn(remove_ticket))
        }
    }
    let control = &Arc::new(Control::new(Limits::of(&job.pool, &job.spec)));
    let (host_meter, began) = (Arc::new(HostMeter::new(job)), Instant::now());
    let exit = std::thread::scope(|scope| {
        let copier = io::pipe().and_then(|(ended, running)| {
            Ok((Builder::new().spawn_scoped(scope, move || job.output.copy(job.folder(), &ended))?, running))
        });
        let ((to_files, messages), mut meter) = (mpsc::channel(), None);
        let mut messages = Some(messages);
        let mut start_threads = || {
            let Some(messages) = messages.take() else { return };
            // Without this thread the job runs on with no heartbeat, and a cancel must come as a signal.
            let watch_files = move || file_watch::run(job, control, began, &messages);
            Builder::new().spawn_scoped(scope, watch_files).or_log("start a thread");
            let (holder, job_dir, rank) = (job.run.holder.clone(), job.attempt.dir.path().into(), job.rank());
            let serve_exec =
                move || attached::exec::listen(holder, job_dir, rank).or_log("listen for gpudibs exec");
            Builder::new().spawn(serve_exec).or_log("start a thread");
            host_meter.start(control);
            meter = Meter::start(job, control, &host_meter);
        };
        let children = Children::of(job);
        let exit = Watch { job, control, began, children, to_files, start_threads: &mut start_threads }.run();
        meter.into_iter().for_each(|meter| meter.finish(job.folder()));
        let copied = copier.and_then(|(copier, running)| {
            drop(running);
            copier.join().unwrap_or_else(|_| Err(io::Error::other("its copying has failed")))
        });
        Exit { unsaved: copied.err(), ..exit }
    });
    // On several nodes, only the first node's `srun` could be measured.
    let host_use = Some(host_meter.finish()).filter(|_| job.run.nodes().len() == 1);
    // The thread for files has ended by now, and may have granted a requeue at the last moment.
    Exit { stop: control.stop().or(exit.stop), host_use, ..exit }
}

/// The main thread's part.
struct Watch<'a> {
    job: &'a RunningJob,
    control: &'a Control,
    began: Instant,
    children: Children<'a>,
    to_files: Sender<Message>,
    /// The meters and the thread for files start only if the job lasts more than a moment. Safe to repeat.
    start_threads: &'a mut dyn FnMut(),
}

/// Where the job stands with the warning of its time limit.
#[derive(Default)]
struct Warnings {
    /// It has been sent for the present limit.
    is_sent: bool,
    /// The limit of which the job was last warned. An extension leaves it, since the job may still mean to save and quit.
    warned_of: Option<Duration>,
}

impl Watch<'_> {
    /// Waits for the job to end, or stops it.
    fn run(mut self) -> Exit {
        let (job, control) = (self.job, self.control);
        let (mut oom_kills, mut warnings) = (OomKills::watch(), Warnings::default());
        loop {
            self.children.reap();
            if let Some(limit_mb) =
                job.memory_limit_mb().filter(|_| job.cgroup.iter().any(MemoryCgroup::has_killed))
            {
                control.kill_for_memory(limit_mb);
            }
            let elapsed = self.began.elapsed();
            if control.check(self.children.leader_code.is_some(), elapsed) {
                break;
            }
            oom_kills.sample();
            if elapsed >= THREADS_START_AFTER {
                (self.start_threads)();
            }
            let limits = control.limits();
            let due = self.warn_if_due(&mut warnings, limits).into_iter().chain(limits.stops_after).min();
            let longest =
                if elapsed < THREADS_START_AFTER { THREADS_START_AFTER } else { Duration::from_secs(5) };
            let woken = self
                .children
                .sleep(due.map_or(longest, |due| due.saturating_sub(self.began.elapsed()).min(longest)));
            if woken.is_told_to_stop {
                control.ask_to_stop(Stop::Signal);
            } else if woken.is_called {
                (self.start_threads)();
                tell(&self.to_files, Message::Look);
            }
        }
        let killed_for_memory = oom_kills.rose_lately();
        self.end(control.stop());
        Exit {
            code: self.children.leader_code.unwrap_or(128 + Signal::SIGKILL as i32),
            stop: warnings.warned_of.map(Stop::Warned),
            killed_for_memory,
            unsaved: None,
            host_use: None,
        }
    }

    /// Returns how long after the job's start it is to be called again.
    fn warn_if_due(&mut self, warnings: &mut Warnings, limits: Limits) -> Option<Duration> {
        let (warning, elapsed) = (self.job.spec.warning.as_ref()?, self.began.elapsed());
        let warns_after = limits.stops_after?.saturating_sub(warning.lead());
        if elapsed < warns_after {
            warnings.is_sent = false;
            return Some(warns_after);
        } else if !std::mem::replace(&mut warnings.is_sent, true) {
            warnings.warned_of = limits.time_limit;
            self.record(Stop::Warned(limits.time_limit?));
            let members = self.children.to_signal(descendants::of_myself().members);
            warning::send(warning, self.job.leader, &members);
        }
        None
    }

    /// Ends the job's processes: all of them for a stop, and otherwise those that its command has left behind.
    fn end(&mut self, stop: Option<Stop>) {
        let job = self.job;
        match &stop {
            None => self.children.end_watchdog(),
            // A cancel has a file of its own.
            Some(Stop::Signal | Stop::Cancel) => {}
            Some(stop) => self.record(stop.clone()),
        }
        if stop.is_some() {
            tell(&self.to_files, Message::Stopping);
        }
        // Ending the remaining processes may take a whole grace period, during which the heartbeat must go on.
        if self.children.reap() {
            (self.start_threads)();
        }
        let is_by_slurm = job.run.slurm_job_id.is_some() && stop == Some(Stop::Signal);
        let grace =
            job.spec.grace(&job.pool).min(if is_by_slurm { GRACE_AFTER_SLURM } else { Duration::MAX });
        let warning =
            job.spec.warning.as_ref().filter(|_| stop.as_ref().is_some_and(Stop::opens_with_warning));
        let waves = Waves::new(job.leader, grace).opened_by(warning);
        self.children.end_all(waves, self.control, || tell(&self.to_files, Message::Look));
    }

    fn record(&mut self, stop: Stop) {
        (self.start_threads)();
        let (done, written) = mpsc::channel();
        tell(&self.to_files, Message::Record(stop, done));
        // If the disk hangs, the signal goes without the record.
        let _ = written.recv_timeout(RECORDING);
    }
}

fn tell(to_files: &Sender<Message>, message: Message) {
    // Sending fails only if the thread could not be started.
    let _ = to_files.send(message);
}
