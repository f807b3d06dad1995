//! Sampling a job's use of its GPUs, and stopping a job that reaches its idle timeout.
//!
//! Each supervisor probes for itself. What other users' processes have recorded could be forged.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, AttemptId, CardUse, Stop, Usage};
use gpudibs_locks::{CardLocks, Holder};
use gpudibs_policy::{Gpu, ProbeReport};
use gpudibs_pool::{OrLog, Pool, ProbeSettings, Timestamp};
use gpudibs_process::detach::{self, Detached};
use gpudibs_process::{roles, sys};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::running_job::RunningJob;
use crate::load_recorder::LoadRecorder;
use crate::{probe, survey};

/// The pauses double from this up to `probe.interval`, so that a short job has figures too.
const FIRST_PAUSE: Duration = Duration::from_secs(5);

const SAMPLES_A_WRITE: u32 = 10;

/// The handle of the thread that samples. A probe may hang, so that thread is never joined.
pub struct Meter {
    state: Arc<Mutex<State>>,
    _running: Sender<()>,
}

#[derive(Default)]
struct State {
    is_over: bool,
    stop: Option<Stop>,
    /// What `usage.json` says, and the usage as of the last sample if that is later.
    written: Option<Usage>,
    unwritten: Option<Usage>,
}

struct Sampler {
    pool: Arc<Pool>,
    attempt: AttemptId,
    host: String,
    holder: Holder,
    uuids: Vec<String>,
    share_mb: Option<u64>,
    /// Whether samples go into the host's load history. Not in Slurm, where no locks tell who has the other cards.
    keeps_history: bool,
    idle_timeout: Option<Duration>,
    state: Arc<Mutex<State>>,
}

impl Meter {
    /// `None` for a job without a GPU.
    pub fn start(job: &RunningJob) -> Option<Meter> {
        job.run.gpus().first()?;
        let ((running, ended), state) = (mpsc::channel(), Arc::<Mutex<State>>::default());
        let sampler = Sampler {
            pool: job.pool.clone(),
            attempt: job.attempt.id.clone(),
            host: job.run.host().to_owned(),
            holder: job.run.holder.clone(),
            keeps_history: job.run.slurm_job_id.is_none(),
            share_mb: job.spec.needs.share_mb,
            uuids: job.run.gpus().iter().map(|gpu| gpu.uuid.clone()).collect(),
            idle_timeout: job.spec.idle_timeout_ms.map(Duration::from_millis),
            state: state.clone(),
        };
        std::thread::Builder::new().spawn(move || sampler.run(&ended)).ok()?;
        Some(Meter { state, _running: running })
    }

    /// Ends the sampling, and writes the usage a last time. Returns why the meter stopped the job, if it did.
    pub fn finish(self, attempt: &Attempt) -> Option<Stop> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.is_over = true;
        state.unwritten.take().map(|usage| attempt.set_usage(&usage).or_log("record a job's usage"));
        state.stop
    }
}

impl Sampler {
    fn run(&self, ended: &Receiver<()>) {
        let longest =
            self.pool.settings.probe.interval.min(self.idle_timeout.map_or(Duration::MAX, |limit| limit / 4));
        let (mut usage, mut pause, mut last) = (Usage::default(), FIRST_PAUSE.min(longest), Instant::now());
        let mut recorder = self.keeps_history.then(|| LoadRecorder::new(self.pool.clone(), &self.host));
        while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let (probed_at, report) = (Timestamp::now(), self.probe());
            // After a stall, one sample must not count for the whole time since the last.
            let span = std::mem::replace(&mut last, Instant::now()).elapsed().min(pause * 2 + FIRST_PAUSE);
            let gpus = report.as_ref().map_or(&[][..], |report| &report.gpus);
            let (given, others): (Vec<&Gpu>, Vec<&Gpu>) =
                gpus.iter().partition(|gpu| self.uuids.contains(&gpu.uuid));
            usage.add(&given.iter().map(|gpu| self.use_of(gpu)).collect::<Vec<_>>(), probed_at, span);
            let is_stray =
                |gpu: &&Gpu| gpu.processes.iter().any(|process| self.holder.has_process(process.pid));
            usage.strays = others.into_iter().filter(is_stray).map(|gpu| gpu.index).collect();
            // Early samples are all written, so that a young job has figures.
            self.act_on(&usage, if pause < longest { Duration::ZERO } else { longest * SAMPLES_A_WRITE });
            if let Some((recorder, report)) = recorder.as_mut().zip(report) {
                recorder.add(probed_at, || {
                    survey::join(&self.pool, &self.host, &report, probed_at, CardLocks::read_holders).ok()
                });
            }
            pause = (pause * 2).min(longest);
        }
    }

    fn use_of(&self, gpu: &Gpu) -> CardUse {
        let own = gpu.processes.iter().filter(|process| self.holder.has_process(process.pid));
        let memory_mb = match self.share_mb.is_some() {
            true => own.filter_map(|process| process.memory_used_mb).reduce(u64::saturating_add),
            false => gpu.compute_memory_mb(),
        };
        CardUse { index: gpu.index, memory_mb, utilization: gpu.utilization_gpu }
    }

    /// The usage is written if the file is older than `oldest`, or something is newly amiss.
    fn act_on(&self, usage: &Usage, oldest: Duration) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.is_over {
            return;
        }
        if let Some(limit) =
            self.idle_timeout.filter(|&limit| usage.idle_cards(limit).count() == self.uuids.len())
        {
            state.stop = Some(Stop::Idle(limit));
            // This wakes the main thread to stop the job. A signal to one's own process cannot fail.
            let _ = kill(Pid::this(), Signal::SIGTERM);
        }
        let amiss = |usage: &Usage| {
            (
                usage.strays.clone(),
                usage.idle_cards(self.pool.settings.jobs.idle_after).count(),
                usage.memory_now_mb > self.share_mb.or(Some(u64::MAX)),
            )
        };
        let is_due = state
            .written
            .as_ref()
            .is_none_or(|old| usage.sampled_at.since(old.sampled_at) >= oldest || amiss(old) != amiss(usage));
        state.unwritten = (!is_due).then(|| usage.clone());
        if is_due {
            state.written = Some(usage.clone());
            // The job must go on even if its usage cannot be written. A later sample writes all of it again.
            Attempt::open_mine(&self.pool, &self.attempt)
                .and_then(|attempt| attempt.set_usage(usage))
                .or_log("record a job's usage");
        }
    }

    /// Probes in a detached process, since the supervisor treats each of its own children as part of the job.
    fn probe(&self) -> Option<ProbeReport> {
        let (settings, mut role) = (&self.pool.settings.probe, Detached::unscoped(roles::SAMPLE).ok()?);
        role.send(&(&self.host, &settings.command, settings.timeout)).ok()?;
        role.receive().ok()?
    }
}

/// The `sample` role: probes once, then waits for all that the probe left, so the supervisor does not inherit it.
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
