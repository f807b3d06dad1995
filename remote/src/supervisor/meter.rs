//! Sampling what a job makes of its GPUs, and ending one that its user wants ended when idle.
//!
//! Each supervisor probes for itself. What other users' processes have recorded could be forged.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, AttemptId, CardUse, Stop, Usage};
use gpudibs_locks::Holder;
use gpudibs_policy::{Gpu, Report};
use gpudibs_pool::{Pool, ProbeSettings, Timestamp, load_history};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::launch::Job;
use crate::detach::{self, Role};
use crate::probe;
use crate::{entry, survey, sys};

/// The pauses double from this up to `probe.interval`, so that a short job has figures too.
const FIRST_PAUSE: Duration = Duration::from_secs(5);

/// A probe may hang, so the thread is never waited for.
pub struct Meter {
    state: Arc<Mutex<State>>,
    _running: Sender<()>,
}

#[derive(Default)]
struct State {
    is_over: bool,
    stop: Option<Stop>,
}

struct Sampler {
    pool: Arc<Pool>,
    attempt: AttemptId,
    host: String,
    holder: Holder,
    uuids: Vec<String>,
    shares: bool,
    /// In Slurm nothing tells whose the other cards are.
    keeps_history: bool,
    idle_timeout: Option<Duration>,
    state: Arc<Mutex<State>>,
}

impl Meter {
    /// `None` for a job without a GPU.
    pub fn start(job: &Job) -> Option<Meter> {
        job.run.gpus.first()?;
        let ((running, ended), state) = (mpsc::channel(), Arc::<Mutex<State>>::default());
        let sampler = Sampler {
            pool: job.pool.clone(),
            attempt: job.attempt.id.clone(),
            host: job.run.host.clone(),
            holder: job.run.holder.clone(),
            keeps_history: job.run.slurm.is_none(),
            shares: job.spec.needs.share_mb.is_some(),
            uuids: job.run.gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
            idle_timeout: job.spec.idle_timeout_ms.map(Duration::from_millis),
            state: state.clone(),
        };
        std::thread::Builder::new().spawn(move || sampler.run(&ended)).ok()?;
        Some(Meter { state, _running: running })
    }

    /// Nothing is written after this. Returns why the meter has asked for the job's end, if it has.
    pub fn finish(self) -> Option<Stop> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.is_over = true;
        state.stop
    }
}

impl Sampler {
    fn run(&self, ended: &Receiver<()>) {
        let longest =
            self.pool.settings.probe.interval.min(self.idle_timeout.map_or(Duration::MAX, |limit| limit / 4));
        let (mut usage, mut pause, mut last) = (Usage::default(), FIRST_PAUSE.min(longest), Instant::now());
        let mut recorded = None;
        while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let (probed_at, report) = (Timestamp::now(), self.probe());
            // After a stall, a sample does not vouch for all of it.
            let span = std::mem::replace(&mut last, Instant::now()).elapsed().min(pause * 2 + FIRST_PAUSE);
            let gpus = report.as_ref().map_or(&[][..], |report| &report.gpus);
            let (given, others): (Vec<&Gpu>, Vec<&Gpu>) =
                gpus.iter().partition(|gpu| self.uuids.contains(&gpu.uuid));
            usage.add(&given.iter().map(|gpu| self.use_of(gpu)).collect::<Vec<_>>(), probed_at, span);
            let is_stray =
                |gpu: &&Gpu| gpu.processes.iter().any(|process| self.holder.has_process(process.pid));
            usage.strays = others.into_iter().filter(is_stray).map(|gpu| gpu.index).collect();
            self.act_on(&usage);
            if let Some(report) = report.filter(|_| {
                self.keeps_history && recorded.replace(probed_at.minute()) != Some(probed_at.minute())
            }) {
                let view = || survey::join(&self.pool, &self.host, &report, probed_at).ok();
                load_history::record_if_due(&self.pool, &self.host, probed_at, view);
            }
            pause = (pause * 2).min(longest);
        }
    }

    fn use_of(&self, gpu: &Gpu) -> CardUse {
        let own = gpu.processes.iter().filter(|process| self.holder.has_process(process.pid));
        let memory_mb = match self.shares {
            true => own.filter_map(|process| process.memory_used_mb).reduce(u64::saturating_add),
            false => gpu.compute_memory_mb(),
        };
        CardUse { index: gpu.index, memory_mb, utilization: gpu.utilization_gpu }
    }

    fn act_on(&self, usage: &Usage) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.is_over {
            return;
        }
        if let Some(limit) =
            self.idle_timeout.filter(|&limit| usage.idle_cards(limit).count() == self.uuids.len())
        {
            state.stop = Some(Stop::Idle(limit));
            let _ = kill(Pid::this(), Signal::SIGTERM);
        }
        let _ = Attempt::open_mine(&self.pool, &self.attempt).and_then(|attempt| attempt.set_usage(usage));
    }

    /// In a process apart, as this one takes every child for the job's, reaps it, and waits for it.
    fn probe(&self) -> Option<Report> {
        let (settings, mut role) = (&self.pool.settings.probe, Role::unscoped(entry::SAMPLE).ok()?);
        role.send(&(&self.host, &settings.command, settings.timeout)).ok()?;
        role.receive().ok()?
    }
}

/// The process apart. It stays as long as anything that the probe left, which the supervisor would inherit.
pub fn sample() -> io::Result<()> {
    let (host, command, timeout): (String, _, _) = detach::take_order()?;
    sys::restore_signals();
    nix::sys::prctl::set_child_subreaper(true)?;
    let settings = &ProbeSettings { command, timeout, ..ProbeSettings::default() };
    let report = probe::once(settings, &host).ok();
    detach::answer(&report);
    while nix::sys::wait::wait().is_ok() {}
    Ok(())
}
