//! Who is on which GPU: what `gpus` prints and `top` draws.

use std::collections::BTreeMap;
use std::time::Duration;

use gpudibs_jobs::rests::CardRecords;
use gpudibs_jobs::{Attempt, JobId, Node};
use gpudibs_policy::{
    Arch, Asker, Card, Criteria, Gpu, Hold, HostView, IDLE_BELOW, MachineLoad, Needs, Obstacle, Rules,
    Wanted, gigabytes,
};
use gpudibs_pool::duration::format_elapsed;
use gpudibs_pool::{Host, Pool, Timestamp, account};
use schemars::JsonSchema;
use serde::Serialize;

use crate::rests::RestReport;

#[derive(Clone, Serialize, JsonSchema)]
pub struct HostReport {
    pub host: String,
    pub enabled: bool,
    pub note: Option<String>,
    pub error: Option<String>,
    pub probed_at: Option<Timestamp>,
    pub arch: Option<Arch>,
    pub machine: Option<MachineLoad>,
    pub gpus: Vec<GpuReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "slurm")]
    pub node: Option<ClusterNode>,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct GpuReport {
    #[serde(flatten)]
    pub gpu: Gpu,
    pub free: bool,
    pub state: GpuState,
    pub reason: Option<String>,
    pub job_id: Option<String>,
    /// Of that job.
    pub user: Option<String>,
    /// All users of the card, including those outside gpudibs.
    pub users: Vec<String>,
    pub sharers: Vec<SharerReport>,
    /// The largest share that still fits beside the sharers.
    pub room_mb: Option<u64>,
    /// The booking that is on, or else the next.
    pub booking: Option<BookingReport>,
    /// It gets none of the caller's jobs for now.
    pub rest: Option<RestReport>,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct SharerReport {
    pub job_id: String,
    user: String,
    share_mb: u64,
    memory_used_mb: u64,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct BookingReport {
    pub user: String,
    pub starts_at: Timestamp,
    pub ends_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum GpuState {
    Free,
    /// Its jobs would give way to one of the caller's.
    Preemptible,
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
    /// Unused, since the caller's jobs have failed on it.
    Resting,
    /// Disabled, excluded, integrated, or too small.
    Off,
}

impl GpuState {
    fn of(obstacle: Option<&Obstacle>, host: &Host) -> GpuState {
        use Obstacle::*;
        match obstacle {
            None if host.enabled => GpuState::Free,
            Some(Held(_)) => GpuState::Job,
            Some(Shared { .. } | NoRoom { .. }) => GpuState::Shared,
            Some(Resting { .. }) => GpuState::Resting,
            Some(Booked { .. }) => GpuState::Booked,
            Some(Fault(_) | Wedged { .. } | UnknownMemory) => GpuState::Fault,
            Some(Processes { .. } | MemoryInUse { .. } | Load { .. } | LowMemory { .. }) => GpuState::Outside,
            _ => GpuState::Off,
        }
    }
}

impl HostReport {
    pub fn new(
        pool: &Pool,
        host: &Host,
        seen: Result<(HostView, Timestamp), impl ToString>,
        rules: &Rules,
    ) -> HostReport {
        let mut seen = seen;
        let records = seen.as_ref().map(|(view, _)| CardRecords::of(pool, view)).unwrap_or_default();
        seen.iter_mut().for_each(|(view, _)| records.mark(view));
        let rests = RestReport::all(&records);
        let cards =
            seen.iter().flat_map(|(view, _)| view.cards.iter().filter(|card| !view.has_slices_of(&card.gpu)));
        HostReport {
            host: host.name.clone(),
            enabled: host.enabled,
            note: host.note.clone(),
            gpus: cards.map(|card| GpuReport::new(pool, host, card, rules).with_rest(&rests)).collect(),
            probed_at: seen.as_ref().ok().map(|(_, at)| *at),
            arch: seen.as_ref().ok().and_then(|(view, _)| view.arch),
            machine: seen.as_ref().ok().and_then(|(view, _)| view.machine),
            error: seen.err().map(|error| error.to_string()),
            node: None,
        }
    }

    pub fn free(&self) -> usize {
        self.gpus.iter().filter(|gpu| gpu.free).count()
    }

    pub fn preemptible(&self) -> usize {
        self.gpus.iter().filter(|gpu| gpu.state == GpuState::Preemptible).count()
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
    pub fn bare(gpu: Gpu, state: GpuState, reason: Option<String>) -> GpuReport {
        let (job_id, user, users, sharers, room_mb, booking, rest) = Default::default();
        GpuReport {
            gpu,
            free: state == GpuState::Free,
            state,
            reason,
            job_id,
            user,
            users,
            sharers,
            room_mb,
            booking,
            rest,
        }
    }

    fn new(pool: &Pool, host: &Host, card: &Card, rules: &Rules) -> GpuReport {
        let (me, now) = (account::my_name(), Timestamp::now());
        let asker = Asker { user: &me, now: now.micros(), time_limit: Some(Duration::ZERO) };
        let obstacle_to = |needs: &Needs| card.obstacle(Criteria::new(needs, rules).by(asker));
        // Who is on a card says more than that it is small.
        let plain = Needs { vendor: Some(Wanted::Only(card.gpu.vendor)), ..Needs::on_any_hardware() };
        let obstacle =
            obstacle_to(&Needs { min_free_mem_mb: Some(0), ..plain.clone() }).or_else(|| obstacle_to(&plain));
        let sharer = Needs { share_mb: Some(1), ..Needs::on_any_hardware() };
        let has_room = host.enabled && !card.sharers.is_empty() && obstacle_to(&sharer).is_none();
        let (job_id, user) = match &card.hold {
            Some(Hold::Job { job_id, user, .. }) => (Some(job_id.clone()), Some(user.clone())),
            _ => (None, None),
        };
        let is_to_be_had =
            |card: Card| host.enabled && card.obstacle(Criteria::new(&plain, rules).by(asker)).is_none();
        let state = if card.without_preemptible().is_some_and(is_to_be_had) {
            GpuState::Preemptible
        } else {
            GpuState::of(obstacle.as_ref(), host)
        };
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
            .map(|obstacle| card.describe(&obstacle))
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

    fn with_rest(self, rests: &[RestReport]) -> GpuReport {
        let rest = rests.iter().find(|rest| rest.gpu_uuid == self.gpu.uuid).cloned();
        let reason = rest
            .as_ref()
            .filter(|_| self.state == GpuState::Resting)
            .map(RestReport::describe)
            .or(self.reason);
        GpuReport { rest, reason, ..self }
    }

    fn add_what_is_amiss(&mut self, pool: &Pool, card: &Card) {
        let outsiders: Vec<String> =
            card.intruders().into_iter().filter(|user| !self.users.contains(user)).collect();
        let above = self.sharers.iter().find(|sharer| sharer.memory_used_mb > sharer.share_mb);
        let amiss = if !self.users.is_empty() && !outsiders.is_empty() {
            Some((GpuState::Outside, format!("also in use outside gpudibs, by {}", outsiders.join(", "))))
        } else if let Some(SharerReport { user, share_mb, memory_used_mb, .. }) = above {
            let [used, share] = [*memory_used_mb, *share_mb].map(gigabytes);
            Some((GpuState::AboveShare, format!("{user}'s uses {used}, above its share of {share}")))
        } else {
            let length = self
                .job_id
                .as_ref()
                .filter(|_| self.state != GpuState::Preemptible)
                .and_then(|job| long_idle(pool, job, &card.gpu));
            length.map(|length| (GpuState::Idle, format!("idle for {}", format_elapsed(length))))
        };
        if let Some((state, what)) = amiss {
            (self.state, self.reason) =
                (state, Some(format!("{}; {what}", self.reason.take().unwrap_or_default())));
        }
        self.users.extend(outsiders);
        if self.state == GpuState::Booked && self.users.is_empty() {
            self.users.extend(self.booking.iter().map(|booking| booking.user.clone()));
        }
    }
}

/// One quiet reading says little, so the job's own record is asked.
fn long_idle(pool: &Pool, job: &str, gpu: &Gpu) -> Option<Duration> {
    gpu.utilization_gpu.filter(|&load| load < IDLE_BELOW)?;
    let attempt = Attempt::last_of(&pool.jobs().ok()?, &JobId::parse(job)?).ok()??;
    let has_card = |node: &Node| node.gpus.iter().any(|given| given.uuid == gpu.uuid);
    let rank = attempt.state_as_opened().ok()?.run()?.nodes().iter().position(has_card)?;
    let usage = attempt.of_rank(rank).ok()?.usage()?;
    usage
        .idle_cards(pool.settings.jobs.idle_after)
        .find(|(index, _)| *index == gpu.index)
        .map(|(_, length)| length)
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

/// What a cluster's scheduler tells of a node, beside its cards.
#[derive(Clone, Default, Serialize, JsonSchema)]
pub struct ClusterNode {
    #[serde(skip)]
    pub name: String,
    /// The default one has a `*`.
    pub partitions: Vec<String>,
    pub state: String,
    pub reason: Option<String>,
    pub cpus: u64,
    pub cpus_used: u64,
    pub memory_total_mb: u64,
    pub memory_used_mb: u64,
    /// How many GPUs each has there.
    pub users: BTreeMap<String, usize>,
    /// Each GPU's type, and whether it is in use.
    #[serde(skip)]
    pub gpus: Vec<(Option<String>, bool)>,
}

impl ClusterNode {
    pub fn words(&self) -> impl Iterator<Item = &String> {
        self.users.keys().chain(&self.partitions)
    }
}

/// For each card by its UUID, its load in tenths in each minute that has a sample.
pub type Loads = BTreeMap<String, BTreeMap<i64, u8>>;

pub struct GpuUpdate {
    pub report: HostReport,
    /// What is new of the last [`GpuUpdate::MINUTES`].
    pub loads: Loads,
}

impl GpuUpdate {
    pub const MINUTES: i64 = 60;
}

/// Takes each update, or why there is none. Returns whether it wants more.
pub type OnGpuUpdate<'a> = &'a mut dyn FnMut(crate::failure::Result<GpuUpdate>) -> bool;

pub struct GpuWatch {
    pub hosts: Vec<String>,
    /// It may be longer than was asked for.
    pub interval: Duration,
    /// Blocks for as long as updates are wanted.
    pub run: Box<dyn FnOnce(OnGpuUpdate) + Send>,
}
