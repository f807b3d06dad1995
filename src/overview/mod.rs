//! Who is on which GPU: what `gpus` prints and `top` draws.

pub mod grid;
pub mod nodes;
mod source;

use std::collections::BTreeMap;
use std::time::Duration;

use anstyle::Style;
use gpudibs_jobs::{Attempt, JobId};
use gpudibs_policy::{
    Asker, Card, Criteria, Gpu, Hold, HostView, IDLE_BELOW, MachineLoad, Needs, Obstacle, Rules, gigabytes,
};
use gpudibs_pool::duration::format_elapsed;
use gpudibs_pool::{Host, Pool, Timestamp, account};
use serde::Serialize;
pub use source::{cached, survey, survey_request, view_in};

use crate::output::{BAD, CAUTION, FAINT, GOOD, NOTE, ODD, PLAIN};
use crate::slurm::nodes::Node;

#[derive(Clone, Serialize)]
pub struct HostReport {
    pub host: String,
    pub enabled: bool,
    pub note: Option<String>,
    pub error: Option<String>,
    pub probed_at: Option<Timestamp>,
    pub machine: Option<MachineLoad>,
    pub gpus: Vec<GpuReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slurm: Option<Node>,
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
    pub sharers: Vec<SharerReport>,
    /// The largest share that could join those.
    pub room_mb: Option<u64>,
    /// The booking that is on, or else the next.
    pub booking: Option<BookingReport>,
}

#[derive(Clone, Serialize)]
pub struct SharerReport {
    pub job_id: String,
    user: String,
    share_mb: u64,
    memory_used_mb: u64,
}

#[derive(Clone, Serialize)]
pub struct BookingReport {
    pub user: String,
    pub starts_at: Timestamp,
    pub ends_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Free,
    Job,
    /// Held by a job that has done nothing with it for long.
    Idle,
    Shared,
    /// Shared, with a job that uses more than its share.
    AboveShare,
    /// Unused, and booked by another user.
    Booked,
    Outside,
    Fault,
    /// Disabled, excluded, or too small.
    Off,
}

impl State {
    fn of(obstacle: Option<&Obstacle>, host: &Host) -> State {
        use Obstacle::*;
        match obstacle {
            None if host.enabled => State::Free,
            Some(Held(_)) => State::Job,
            Some(Shared { .. } | NoRoom { .. }) => State::Shared,
            Some(Booked { .. }) => State::Booked,
            Some(Fault(_) | Wedged { .. } | UnknownMemory) => State::Fault,
            Some(Processes { .. } | MemoryInUse { .. } | Load { .. } | LowMemory { .. }) => State::Outside,
            _ => State::Off,
        }
    }

    pub fn style(self) -> Style {
        match self {
            State::Free => GOOD,
            State::Job | State::Shared => PLAIN,
            State::Booked => NOTE,
            State::Idle | State::AboveShare => ODD,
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
            State::Shared => Some(('&', "shared")),
            State::AboveShare => Some(('+', "shared, with a job above its share")),
            State::Free | State::Job | State::Booked | State::Fault | State::Off => None,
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
        let cards =
            seen.iter().flat_map(|(view, _)| view.cards.iter().filter(|card| !view.has_slices_of(&card.gpu)));
        HostReport {
            host: host.name.clone(),
            enabled: host.enabled,
            note: host.note.clone(),
            gpus: cards.map(|card| GpuReport::new(pool, host, card, rules)).collect(),
            probed_at: seen.as_ref().ok().map(|(_, at)| *at),
            machine: seen.as_ref().ok().and_then(|(view, _)| view.machine),
            error: seen.err(),
            slurm: None,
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
    pub fn bare(gpu: Gpu, state: State, reason: Option<String>) -> GpuReport {
        let (job_id, user, users, sharers, room_mb, booking) = Default::default();
        GpuReport {
            gpu,
            free: state == State::Free,
            state,
            reason,
            job_id,
            user,
            users,
            sharers,
            room_mb,
            booking,
        }
    }

    fn new(pool: &Pool, host: &Host, card: &Card, rules: &Rules) -> GpuReport {
        let (me, now) = (account::my_name(), Timestamp::now());
        let obstacle_to = |needs: &Needs| {
            card.obstacle(Criteria::new(needs, rules).by(Asker {
                user: &me,
                now: now.micros(),
                time_limit: Some(Duration::ZERO),
            }))
        };
        // Who is on a card says more than that it is small.
        let obstacle = obstacle_to(&Needs { min_free_mem_mb: Some(0), ..Needs::default() })
            .or_else(|| obstacle_to(&Needs::default()));
        let sharer = Needs { share_mb: Some(1), ..Needs::default() };
        let has_room = host.enabled && !card.sharers.is_empty() && obstacle_to(&sharer).is_none();
        let (job_id, user) = match &card.hold {
            Some(Hold::Job { job_id, user, .. }) => (Some(job_id.clone()), Some(user.clone())),
            _ => (None, None),
        };
        let state = State::of(obstacle.as_ref(), host);
        let booking =
            card.bookings.iter().min_by_key(|booked| booked.time.start).map(|booked| BookingReport {
                user: booked.user.clone(),
                starts_at: Timestamp::from_micros(booked.time.start),
                ends_at: Timestamp::from_micros(booked.time.end),
            });
        let sharers = card.sharers.iter().map(|it| SharerReport {
            job_id: it.job_id.clone(),
            user: it.user.clone(),
            share_mb: it.share_mb,
            memory_used_mb: card.used_by(it),
        });
        let reason = obstacle
            .map(|obstacle| obstacle.to_string())
            .or_else(|| (!host.enabled).then(|| host.disabled_reason()));
        let mut report = GpuReport {
            users: user.iter().chain(card.sharers.iter().map(|it| &it.user)).cloned().collect(),
            sharers: sharers.collect(),
            room_mb: has_room
                .then(|| card.room(Criteria::new(&sharer, rules).by(gpudibs_pool::asker(&me, None))).0),
            job_id,
            user,
            booking,
            ..GpuReport::bare(card.gpu.clone(), state, reason)
        };
        report.users.sort();
        report.users.dedup();
        report.add_what_is_amiss(pool, card);
        report
    }

    fn add_what_is_amiss(&mut self, pool: &Pool, card: &Card) {
        let outsiders: Vec<String> =
            card.intruders().into_iter().filter(|user| !self.users.contains(user)).collect();
        let above = self.sharers.iter().find(|sharer| sharer.memory_used_mb > sharer.share_mb);
        let amiss = if !self.users.is_empty() && !outsiders.is_empty() {
            Some((State::Outside, format!("also in use outside gpudibs, by {}", outsiders.join(", "))))
        } else if let Some(SharerReport { user, share_mb, memory_used_mb, .. }) = above {
            let [used, share] = [*memory_used_mb, *share_mb].map(gigabytes);
            Some((State::AboveShare, format!("{user}'s uses {used}, above its share of {share}")))
        } else {
            let length = self.job_id.as_ref().and_then(|job| long_idle(pool, job, &card.gpu));
            length.map(|length| (State::Idle, format!("idle for {}", format_elapsed(length))))
        };
        if let Some((state, what)) = amiss {
            (self.state, self.reason) =
                (state, Some(format!("{}; {what}", self.reason.take().unwrap_or_default())));
        }
        self.users.extend(outsiders);
        if self.state == State::Booked && self.users.is_empty() {
            self.users.extend(self.booking.iter().map(|booking| booking.user.clone()));
        }
    }

    /// What stands in its cell in place of figures.
    pub fn word(&self) -> Option<String> {
        match self.state {
            State::Free => Some(format!("free {:>3}", short_size(self.gpu.memory_free_mb))),
            State::Booked => Some("booked".into()),
            State::Fault => Some("FAULT".into()),
            State::Off => Some("off".into()),
            _ => None,
        }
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
