//! Who is on which GPU: what `gpus` prints and `top` draws.

pub mod grid;
mod source;

use std::collections::BTreeMap;
use std::time::Duration;

use anstyle::Style;
use gpudibs_jobs::{Attempt, JobId};
use gpudibs_policy::{Card, Criteria, Gpu, Hold, HostView, IDLE_BELOW, MachineLoad, Needs, Obstacle, Rules};
use gpudibs_pool::duration::format_elapsed;
use gpudibs_pool::{Host, Pool, Timestamp};
use serde::Serialize;
pub use source::{cached, survey, survey_request, view_in};

use crate::output::{BAD, CAUTION, FAINT, GOOD, ODD, PLAIN};

#[derive(Clone, Serialize)]
pub struct HostReport {
    pub host: String,
    pub enabled: bool,
    pub note: Option<String>,
    pub error: Option<String>,
    pub probed_at: Option<Timestamp>,
    pub machine: Option<MachineLoad>,
    pub gpus: Vec<GpuReport>,
}

#[derive(Clone, Serialize)]
pub struct GpuReport {
    #[serde(flatten)]
    pub gpu: Gpu,
    pub free: bool,
    pub state: State,
    pub reason: Option<String>,
    pub job_id: Option<String>,
    /// Of that job.
    pub user: Option<String>,
    /// With those outside gpudibs.
    pub users: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Free,
    Job,
    /// Held by a job that has done nothing with it for long.
    Idle,
    Outside,
    Fault,
    /// Disabled, excluded, or too small.
    Off,
}

impl State {
    pub fn style(self) -> Style {
        match self {
            State::Free => GOOD,
            State::Job => PLAIN,
            State::Idle => ODD,
            State::Outside => CAUTION,
            State::Fault => BAD,
            State::Off => FAINT,
        }
    }

    /// What makes it stand out without colour, and what that means.
    pub fn mark(self) -> Option<(char, &'static str)> {
        match self {
            State::Idle => Some(('z', "held but idle")),
            State::Outside => Some(('!', "in use outside gpudibs")),
            State::Free | State::Job | State::Fault | State::Off => None,
        }
    }
}

impl HostReport {
    pub fn new(
        pool: &Pool,
        host: &Host,
        seen: Result<(HostView, Timestamp), String>,
        rules: &Rules,
    ) -> HostReport {
        let cards = seen.iter().flat_map(|(view, _)| &view.cards);
        HostReport {
            host: host.name.clone(),
            enabled: host.enabled,
            note: host.note.clone(),
            gpus: cards.map(|card| GpuReport::new(pool, host, card, rules)).collect(),
            probed_at: seen.as_ref().ok().map(|(_, at)| *at),
            machine: seen.as_ref().ok().and_then(|(view, _)| view.machine),
            error: seen.err(),
        }
    }

    pub fn free(&self) -> usize {
        self.gpus.iter().filter(|gpu| gpu.free).count()
    }

    /// `ana(0,1)`, `raj(all)`
    pub fn users(&self) -> Vec<String> {
        let mut cards: BTreeMap<&str, Vec<&Gpu>> = BTreeMap::new();
        for report in &self.gpus {
            report.users.iter().for_each(|user| cards.entry(user).or_default().push(&report.gpu));
        }
        let mut cards = Vec::from_iter(cards);
        cards.sort_by_key(|(_, gpus)| gpus[0].index);
        let describe = |(user, gpus): (&str, Vec<&Gpu>)| match gpus.len() {
            all if all == self.gpus.len() && all > 1 => format!("{user}(all)"),
            _ => format!("{user}({})", indices(gpus.iter().map(|gpu| gpu.index))),
        };
        cards.into_iter().map(describe).collect()
    }
}

impl GpuReport {
    fn new(pool: &Pool, host: &Host, card: &Card, rules: &Rules) -> GpuReport {
        // Who is on a card says more than that it is small.
        let any_size = Needs { min_free_mem_mb: Some(0), ..Needs::default() };
        let obstacle =
            [any_size, Needs::default()].iter().find_map(|needs| card.obstacle(Criteria { needs, rules }));
        let mut state = match &obstacle {
            None if host.enabled => State::Free,
            Some(Obstacle::Held(_)) => State::Job,
            Some(Obstacle::Fault(_) | Obstacle::Wedged { .. } | Obstacle::UnknownMemory) => State::Fault,
            Some(
                Obstacle::Processes { .. }
                | Obstacle::MemoryInUse { .. }
                | Obstacle::Load { .. }
                | Obstacle::LowMemory { .. },
            ) => State::Outside,
            _ => State::Off,
        };
        let mut reason = obstacle
            .map(|obstacle| obstacle.to_string())
            .or_else(|| (!host.enabled).then(|| host.disabled_reason()));
        let (job_id, user) = match &card.hold {
            Some(Hold::Job { job_id, user, .. }) => (Some(job_id.clone()), Some(user.clone())),
            _ => (None, None),
        };
        let mut users: Vec<String> = user.iter().cloned().collect();
        for other in card.gpu.processes.iter().filter_map(|process| process.user.as_ref()) {
            users.extend((!users.contains(other)).then(|| other.clone()));
        }
        let mut add = |new_state, more: String| {
            (state, reason) = (new_state, Some(format!("{}; {more}", reason.take().unwrap_or_default())));
        };
        if user.is_some() && users.len() > 1 {
            add(State::Outside, format!("also in use outside gpudibs, by {}", users[1..].join(", ")));
        } else if let Some(length) = job_id.as_ref().and_then(|job| long_idle(pool, job, &card.gpu)) {
            add(State::Idle, format!("idle for {}", format_elapsed(length)));
        }
        GpuReport { gpu: card.gpu.clone(), free: state == State::Free, state, reason, job_id, user, users }
    }

    /// `97%`
    pub fn load(&self) -> String {
        self.gpu.utilization_gpu.map_or("?%".into(), |load| format!("{}%", load.min(100)))
    }
}

/// One quiet reading says little, so the job's own record is asked.
fn long_idle(pool: &Pool, job: &str, gpu: &Gpu) -> Option<Duration> {
    gpu.utilization_gpu.filter(|&load| load < IDLE_BELOW)?;
    let usage = Attempt::last_of(&pool.jobs().ok()?, &JobId::parse(job)?).ok()??.usage()?;
    usage
        .idle_cards(pool.settings.jobs.idle_after)
        .find(|(index, _)| *index == gpu.index)
        .map(|(_, length)| length)
}

/// `45G`, in whole gigabytes.
pub fn short_size(mb: Option<u64>) -> String {
    mb.map_or("?G".into(), |mb| format!("{:.0}G", mb as f64 / 1024.0))
}

/// `0-3,6`
pub fn indices(indices: impl IntoIterator<Item = u32>) -> String {
    let mut indices = Vec::from_iter(indices);
    indices.dedup();
    let runs = indices.chunk_by(|a, b| a.checked_add(1) == Some(*b)).flat_map(|run| match run {
        [first, _, .., last] => vec![format!("{first}-{last}")],
        few => few.iter().map(u32::to_string).collect(),
    });
    runs.collect::<Vec<_>>().join(",")
}
