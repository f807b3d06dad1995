//! Who has had how much of the pool. Jobs are read a few at a time, and only sums and stays are kept.

mod timeline;

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use gpudibs_jobs::{Attempt, AttemptId, GivenGpu, JobOutcome, Run, Spec, State, Status, Usage};
use gpudibs_pool::{Dir, Timestamp, parallel_map};
use schemars::JsonSchema;
use serde::Serialize;

use crate::context::Context;
use crate::failure::Result;

pub use timeline::{STEPS, Stay, Timeline};

const AT_A_TIME: usize = 1024;

pub struct UsageReport {
    pub period: Range<Timestamp>,
    pub users: BTreeMap<String, Sum>,
    pub hosts: BTreeMap<String, Sum>,
    pub states: BTreeMap<Status, Sum>,
    pub total: Sum,
}

#[derive(Default)]
pub struct Sum {
    pub jobs: usize,
    hours: f64,
    idle_hours: f64,
    unknown_hours: f64,
    preemptible_hours: f64,
    /// In seconds.
    waits: Vec<f32>,
}

/// Scripts rely on these names, in JSON and in CSV.
#[derive(Serialize, JsonSchema)]
pub struct Figures {
    /// Each attempt counts.
    pub jobs: usize,
    pub gpu_hours: f64,
    pub idle_gpu_hours: f64,
    /// Held, but with no sample of the load.
    pub unknown_gpu_hours: f64,
    pub median_wait_seconds: Option<f64>,
    pub longest_wait_seconds: Option<f64>,
    /// Used by pre-emptible jobs, and so to be had by any other.
    pub preemptible_gpu_hours: f64,
}

/// What one attempt adds.
struct Entry {
    user: String,
    name: String,
    status: Status,
    /// With the part of it that lies in the period.
    run: Option<(Run, Range<Timestamp>)>,
    /// A sharer has a part of each.
    gpus: f64,
    /// The shares of its time with a sample of the load, and with an idle one.
    sampled: f64,
    idle: f64,
    wait: Option<f32>,
}

pub fn gather(
    context: &Context,
    period: Range<Timestamp>,
    mut timeline: Option<&mut Timeline>,
) -> Result<UsageReport> {
    let (pool, folder) = (&context.pool, context.pool.jobs()?);
    let (users, hosts, states, total) = Default::default();
    let (mut report, names) =
        (UsageReport { period: period.clone(), users, hosts, states, total }, folder.names()?);
    let warn = |error: gpudibs_pool::Error| context.warn(error.to_string());
    for names in names.chunks(AT_A_TIME) {
        let read =
            |name: &String| Entry::read(&folder, &AttemptId::parse(name)?, &period).map_err(warn).ok()?;
        parallel_map(names, read)
            .iter()
            .flatten()
            .for_each(|entry| report.add(entry, timeline.as_deref_mut()));
    }
    // A prune that was cut short may have left an outcome beside its folders.
    let counted: HashSet<&String> = names.iter().collect();
    for user in pool.users()?.names()? {
        for jobs in JobOutcome::pruned_since(pool, &user, period.start)
            .map_err(warn)
            .unwrap_or_default()
            .chunks(AT_A_TIME)
        {
            for JobOutcome { spec, earlier, last } in
                parallel_map(jobs, |job| JobOutcome::read(pool, &user, job).map_err(warn).ok()?)
                    .into_iter()
                    .flatten()
            {
                for past in earlier
                    .into_iter()
                    .chain([last])
                    .filter(|past| !counted.contains(&spec.job_id.attempt(past.number).to_string()))
                {
                    let state = State::Ended(past.run, past.end);
                    let entry = is_within(&state, &period)
                        .then(|| Entry::of(user.clone(), &spec, &state, past.ready_at, past.usage, &period));
                    entry.iter().for_each(|entry| report.add(entry, timeline.as_deref_mut()));
                }
            }
        }
    }
    Ok(report)
}

fn is_within(state: &State, period: &Range<Timestamp>) -> bool {
    state.end().is_none_or(|end| !end.withdrawn && end.finished_at >= period.start)
}

impl Entry {
    fn read(folder: &Dir, id: &AttemptId, period: &Range<Timestamp>) -> gpudibs_pool::Result<Option<Entry>> {
        let Some(attempt) = Attempt::open(folder, id)? else { return Ok(None) };
        let state = attempt.state_as_opened()?;
        if !is_within(&state, period) {
            return Ok(None);
        }
        let (spec, usage) = (attempt.current_spec()?, state.run().and_then(|run| attempt.usage_of(run)));
        Ok(Some(Entry::of(
            attempt.user(),
            &spec,
            &state,
            spec.not_before.unwrap_or(spec.created_at),
            usage,
            period,
        )))
    }

    fn of(
        user: String,
        spec: &Spec,
        state: &State,
        ready_at: Timestamp,
        usage: Option<Usage>,
        period: &Range<Timestamp>,
    ) -> Entry {
        let until = state.end().map_or(period.end, |end| end.finished_at);
        let started_at = match state {
            State::Queued => Some(period.end),
            _ => state.run().map(|run| run.started_at).filter(|&at| at >= period.start),
        };
        // On Slurm only the first node is sampled, and stands for all.
        let held = state.run().map_or(0.0, |run| {
            until.since(run.started_at).as_secs_f64() * (run.gpus().len() * run.parts().len()) as f64
        });
        let share = |seconds: f64| if held > 0.0 { (seconds / held).clamp(0.0, 1.0) } else { 0.0 };
        let usage = usage.unwrap_or_default();
        let sampled = share(usage.utilization.map_or(0.0, |load| load.gpu_seconds));
        let part_of = |gpu: &GivenGpu| {
            spec.needs
                .share_mb
                .zip(gpu.memory_total_mb)
                .map_or(1.0, |(share, all)| (share as f64 / all as f64).min(1.0))
        };
        Entry {
            user,
            status: state.status(),
            run: state
                .run()
                .map(|run| (run.clone(), run.started_at.max(period.start)..until.min(period.end))),
            gpus: state.run().iter().flat_map(|run| run.gpus()).map(part_of).sum(),
            sampled,
            idle: share(usage.idle_gpu_seconds).min(sampled),
            wait: started_at.map(|at| at.since(ready_at).as_secs_f32()),
            name: spec.job_name.clone(),
        }
    }
}

impl Sum {
    fn add(&mut self, entry: &Entry, nodes: usize) {
        let hours =
            entry.run.as_ref().map_or(0.0, |(_, stay)| stay.end.since(stay.start).as_secs_f64() / 3600.0)
                * entry.gpus
                * nodes as f64;
        self.jobs += 1;
        self.hours += hours;
        self.idle_hours += hours * entry.idle;
        self.unknown_hours += hours * (1.0 - entry.sampled);
        if entry.run.as_ref().is_some_and(|(run, _)| run.is_preemptible()) {
            self.preemptible_hours += hours;
        }
        self.waits.extend(entry.wait);
    }

    pub fn figures(&self) -> Figures {
        let mut waits = self.waits.clone();
        waits.sort_by(f32::total_cmp);
        let round = |number: f64| (number * 1e4).round() / 1e4;
        let wait = |at: usize| waits.get(at).map(|&seconds| f64::from(seconds));
        let middle = wait(waits.len().saturating_sub(1) / 2).zip(wait(waits.len() / 2));
        Figures {
            jobs: self.jobs,
            gpu_hours: round(self.hours),
            idle_gpu_hours: round(self.idle_hours),
            unknown_gpu_hours: round(self.unknown_hours),
            preemptible_gpu_hours: round(self.preemptible_hours),
            median_wait_seconds: middle.map(|(low, high)| round(low.midpoint(high))),
            longest_wait_seconds: wait(waits.len().saturating_sub(1)).map(round),
        }
    }
}

impl UsageReport {
    fn add(&mut self, entry: &Entry, timeline: Option<&mut Timeline>) {
        let nodes = entry.run.as_ref().map_or(1, |(run, _)| run.nodes().len());
        self.total.add(entry, nodes);
        self.users.entry(entry.user.clone()).or_default().add(entry, nodes);
        self.states.entry(entry.status).or_default().add(entry, nodes);
        if let Some((run, stay)) = &entry.run {
            run.hosts().for_each(|host| self.hosts.entry(host.into()).or_default().add(entry, 1));
            timeline.into_iter().for_each(|timeline| timeline.add(run, stay, &entry.user, &entry.name));
        }
    }

    /// By user and by host, the most GPU-hours first, and then by state.
    pub fn groups(&self) -> [(&'static str, Vec<(String, Figures)>); 3] {
        let by_hours = |sums: &BTreeMap<String, Sum>| {
            let mut rows: Vec<_> = sums.iter().map(|(name, sum)| (name.clone(), sum.figures())).collect();
            rows.sort_by(|(_, a), (_, b)| b.gpu_hours.total_cmp(&a.gpu_hours));
            rows
        };
        let states = self.states.iter().map(|(status, sum)| (status.to_string(), sum.figures()));
        [("user", by_hours(&self.users)), ("host", by_hours(&self.hosts)), ("state", states.collect())]
    }
}

impl Figures {
    pub const TITLES: [&str; 7] =
        ["jobs", "GPU-hours", "to be had", "idle", "unknown", "median wait", "longest"];

    /// For people, under [`Figures::TITLES`].
    pub fn texts(&self) -> [String; 7] {
        let share = |hours: f64| match self.gpu_hours {
            0.0 => "-".into(),
            all => format!("{:.0}%", hours / all * 100.0),
        };
        let wait = |seconds: Option<f64>| {
            seconds.map_or("-".into(), |seconds| {
                gpudibs_pool::duration::format(std::time::Duration::from_secs(seconds.round() as u64))
            })
        };
        [
            self.jobs.to_string(),
            format!("{:.1}", self.gpu_hours),
            share(self.preemptible_gpu_hours),
            share(self.idle_gpu_hours),
            share(self.unknown_gpu_hours),
            wait(self.median_wait_seconds),
            wait(self.longest_wait_seconds),
        ]
    }
}
