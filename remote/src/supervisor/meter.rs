//! Sampling a job's use of its GPUs, and stopping a job that reaches its idle timeout or is to give way to an
//! outsider.
//!
//! Each supervisor probes for itself. What other users' processes have recorded could be forged.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, AttemptId, CardUse, NodeFolder, Run, Stop, Usage};
use gpudibs_locks::{CardLocks, Holder};
use gpudibs_policy::{Gpu, ProbeReport};
use gpudibs_pool::{OrLog, Pool, ProbeSettings, Timestamp};
use gpudibs_process::detach::{self, Detached};
use gpudibs_process::{roles, sys};

use super::control::Control;
use super::host_meter::HostMeter;
use super::outsiders;
use super::running_job::RunningJob;
use crate::load_recorder::LoadRecorder;
use crate::{probe, survey};

/// The pauses double from this up to `probe.interval`, so that a short job has figures too.
const FIRST_PAUSE: Duration = Duration::from_secs(5);

const SAMPLES_A_WRITE: u32 = 10;
/// The longest pause for a pre-emptible job, since an outsider waits for its card.
const PAUSE_IF_PREEMPTIBLE: Duration = Duration::from_secs(5);

/// The handle of the thread that samples. A probe may hang, so that thread is never joined.
pub struct Meter {
    state: Arc<Mutex<State>>,
    _running: Sender<()>,
}

#[derive(Default)]
struct State {
    is_over: bool,
    /// What `usage.json` says, and the usage as of the last sample if that is later.
    written: Option<Usage>,
    unwritten: Option<Usage>,
}

struct Sampler {
    pool: Arc<Pool>,
    attempt: AttemptId,
    rank: usize,
    /// For a job across hosts: the run of all its nodes.
    whole: Option<Run>,
    host: String,
    holder: Holder,
    uuids: Vec<String>,
    share_mb: Option<u64>,
    /// Whether samples go into the host's load history. Not in Slurm, where no locks tell who has the other cards.
    keeps_history: bool,
    /// For a job that gives way to outsiders: the processes that were on its cards before it.
    earlier_pids: Option<Vec<u32>>,
    control: Arc<Control>,
    host_meter: Arc<HostMeter>,
    state: Arc<Mutex<State>>,
}

impl Meter {
    pub fn start(job: &RunningJob, control: &Arc<Control>, host_meter: &Arc<HostMeter>) -> Option<Meter> {
        let ((running, ended), state) = (mpsc::channel(), Arc::<Mutex<State>>::default());
        let sampler = Sampler {
            pool: job.pool.clone(),
            attempt: job.attempt.id.clone(),
            rank: job.rank(),
            whole: job.membership.as_ref().map(|membership| membership.whole.clone()),
            host: job.run.host().to_owned(),
            holder: job.run.holder.clone(),
            keeps_history: job.run.slurm_job_id.is_none(),
            share_mb: job.spec.needs.share_mb,
            uuids: job.run.gpus().iter().map(|gpu| gpu.uuid.clone()).collect(),
            earlier_pids: job.calls.as_ref().map(|_| job.earlier_pids.clone()),
            control: control.clone(),
            host_meter: host_meter.clone(),
            state: state.clone(),
        };
        std::thread::Builder::new().spawn(move || sampler.run(&ended)).ok()?;
        Some(Meter { state, _running: running })
    }

    /// Ends the sampling, and writes the usage a last time.
    pub fn finish(self, folder: &NodeFolder) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.is_over = true;
        state.unwritten.take().map(|usage| folder.set_usage(&usage).or_log("record a job's usage"));
    }
}

impl Sampler {
    fn run(&self, ended: &Receiver<()>) {
        let (mut usage, mut pause, mut last) =
            (Usage::default(), FIRST_PAUSE.min(self.longest_pause()), Instant::now());
        let mut recorder = self.keeps_history.then(|| LoadRecorder::new(self.pool.clone(), &self.host));
        while self.sleep(ended, pause) {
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
            usage.host_use = Some(self.host_meter.so_far());
            self.stop_if_due(&usage, &given);
            // Early samples are all written, so that a young job has figures.
            let (longest, interval) = (self.longest_pause(), self.pool.settings.probe.interval);
            self.write_if_due(
                &usage,
                if pause < longest { Duration::ZERO } else { interval * SAMPLES_A_WRITE },
            );
            if let Some((recorder, report)) = recorder.as_mut().zip(report) {
                recorder.add(probed_at, || {
                    survey::join(&self.pool, &self.host, &report, probed_at, CardLocks::read_holders).ok()
                });
            }
            pause = (pause * 2).min(longest);
        }
    }

    fn longest_pause(&self) -> Duration {
        let for_idling = self.control.limits().idle_timeout.map(|limit| limit / 4);
        let for_outsiders = self.earlier_pids.as_ref().map(|_| PAUSE_IF_PREEMPTIBLE);
        for_idling.into_iter().chain(for_outsiders).fold(self.pool.settings.probe.interval, Duration::min)
    }

    /// Returns whether the job still runs. An idle timeout that is set meanwhile cuts the pause short.
    fn sleep(&self, ended: &Receiver<()>, pause: Duration) -> bool {
        let began = Instant::now();
        while let Some(left) = pause.min(self.longest_pause()).checked_sub(began.elapsed()) {
            if ended.recv_timeout(left.min(Duration::from_secs(1))) != Err(RecvTimeoutError::Timeout) {
                return false;
            }
        }
        true
    }

    fn stop_if_due(&self, usage: &Usage, given: &[&Gpu]) {
        let idle = Vec::from_iter(usage.idle_cards(Duration::ZERO).map(|(_, length)| length));
        if let Some(&shortest) = idle.iter().min().filter(|_| idle.len() == self.uuids.len()) {
            self.control.note_idle(shortest.min(self.idle_time_of_other_nodes()));
        }
        if let Some(known) = &self.earlier_pids
            && let Some(why) = outsiders::reason_to_give_way(&self.pool, &self.holder, known, given)
        {
            self.control.ask_to_stop(Stop::Preempted(why));
        }
    }

    /// For how long all cards of the job's other running nodes have been idle, as far as its idle timeout needs to know.
    fn idle_time_of_other_nodes(&self) -> Duration {
        let Some(run) = self.whole.as_ref().filter(|_| self.control.limits().idle_timeout.is_some()) else {
            return Duration::MAX;
        };
        let read = || {
            let attempt = Attempt::open_mine(&self.pool, &self.attempt).ok()?;
            let idle_time = |rank: usize| {
                let usage = attempt
                    .of_rank(rank)
                    .ok()?
                    .usage()
                    .filter(|it| it.idle_since.len() == self.uuids.len())?;
                usage.idle_cards(Duration::ZERO).map(|(_, length)| length).min()
            };
            let others = attempt.unfinished_ranks(run).ok()?.into_iter().filter(|rank| *rank != self.rank);
            others.map(idle_time).min().unwrap_or(Some(Duration::MAX))
        };
        read().unwrap_or_default()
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
    fn write_if_due(&self, usage: &Usage, oldest: Duration) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.is_over {
            return;
        }

        let amiss = |usage: &Usage| {
            (
                usage.strays.clone(),
                usage.idle_cards(self.pool.settings.jobs.idle_after).count(),
                // The job's other nodes read whether this one has reached the idle timeout.
                self.whole
                    .as_ref()
                    .and(self.control.limits().idle_timeout)
                    .map(|limit| usage.idle_cards(limit).count()),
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
                .and_then(|attempt| attempt.of_rank(self.rank)?.set_usage(usage))
                .or_log("record a job's usage");
        }
    }

    /// Probes in a detached process, since the supervisor treats each of its own children as part of the job.
    fn probe(&self) -> Option<ProbeReport> {
        self.uuids.first()?;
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
