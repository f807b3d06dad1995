//! `users/<user>/runners/<host>+<helper>`: a runner's heartbeat, and what it sees on its host.

use std::sync::LazyLock;
use std::time::Duration;

use gpudibs_jobs::{AttemptId, Launcher, ProcessLimits};
use gpudibs_locks::Life;
use gpudibs_policy::{Gpu, HostView, Room};
use gpudibs_pool::{OsText, Pool, Result, Timestamp, Transport, account, hosts, record};
use serde::{Deserialize, Serialize};

pub(crate) const RUNNERS: &str = "runners";

/// Raised by each release whose jobs an earlier release's runner would start wrongly.
const GENERATION: u32 = 3;

/// How often a runner's heartbeat is touched. On its own host, others know by its pid that it lives.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);
/// A runner whose heartbeat is this old makes the next command ask its host.
const STALE: Duration = Duration::from_secs(40);

/// The attempt for which cards are reserved, and the time of the latest start by any user when that began.
pub type ReservedFor = (AttemptId, i64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunnerStatus {
    pub process: Launcher,
    #[serde(default)]
    generation: u32,
    /// The resource limits that the runner can give to the jobs that it starts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    limits: Option<Box<ProcessLimits>>,
    /// The path by which the runner knows the pool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pool: Option<OsText>,
    /// `None` until the host has been probed.
    pub view: Option<HostView>,
    /// What keeps the host from starting anything.
    pub fault: Option<String>,
    /// What keeps it from starting jobs that need a GPU.
    pub probe_fault: Option<String>,
    #[serde(rename = "keeps")]
    pub reserved_for: Option<ReservedFor>,
    /// The attempt for which shared cards are left to empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drains_for: Option<AttemptId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gatherings: Vec<Gathering>,
    /// Some attempts that did not start here, with why.
    pub refused: Vec<(AttemptId, String)>,
}

/// The cards that are kept for a job across hosts which has room on all of its hosts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gathering {
    pub attempt: AttemptId,
    pub room: Room,
    pub gpu_uuids: Vec<String>,
}

impl RunnerStatus {
    pub fn blank(pool: &Pool) -> RunnerStatus {
        static MYSELF: LazyLock<Launcher> = LazyLock::new(Launcher::myself);
        static LIMITS: LazyLock<ProcessLimits> = LazyLock::new(ProcessLimits::of_myself);
        RunnerStatus {
            process: MYSELF.clone(),
            generation: GENERATION,
            limits: Some(LIMITS.clone().into()),
            pool: Some(OsText::new(pool.path())),
            view: None,
            fault: None,
            probe_fault: None,
            reserved_for: None,
            drains_for: None,
            gatherings: Vec::new(),
            refused: Vec::new(),
        }
    }

    pub(crate) fn is_old(&self) -> bool {
        self.generation < GENERATION
    }

    pub(crate) fn holds_cards_for(&self, id: &AttemptId) -> bool {
        let gathering = self.gatherings.iter().map(|gathering| &gathering.attempt);
        self.reserved_for
            .iter()
            .map(|(id, _)| id)
            .chain(&self.drains_for)
            .chain(gathering)
            .any(|held_for| held_for == id)
    }

    /// Whether this machine can tell that the runner is dead or stopped.
    pub(crate) fn is_halted(&self) -> bool {
        match self.process.life() {
            Life::Alive => self.process.process.is_stopped(),
            life => life == Life::Dead,
        }
    }

    /// The status without the figures that change from one probe to the next, for telling whether it has changed.
    pub(crate) fn gist(&self) -> RunnerStatus {
        let mut gist = self.clone();
        gist.view.iter_mut().flat_map(|view| &mut view.preemptible).for_each(|job| job.memory_used_mb = 0);
        for card in gist.view.iter_mut().flat_map(|view| &mut view.cards) {
            card.sharers.iter_mut().for_each(|sharer| sharer.pids.clear());
            (card.advice, card.suspicion) = Default::default();
            let process_count = Some(u64::from(!card.is_idle()));
            (card.gpu, card.just_released) = (Gpu { process_count, ..card.gpu.emptied() }, false);
        }
        gist
    }
}

/// A runner as its file shows it.
pub struct SeenRunner {
    pub host: String,
    pub helper: String,
    pub seen_at: Timestamp,
    pub status: Option<RunnerStatus>,
}

impl SeenRunner {
    pub fn is_live(&self) -> bool {
        self.seen_at.age() <= STALE && self.status.as_ref().is_some_and(|status| !status.is_halted())
    }

    /// Whether the heartbeat is stale or the process halted. Unlike `!is_live()`, it is not true of a mere unread
    /// status.
    pub fn is_quiet(&self) -> bool {
        self.seen_at.age() > STALE || self.status.as_ref().is_some_and(RunnerStatus::is_halted)
    }

    /// Removes the file of a runner that is no longer wanted. Should it live, it writes another.
    pub fn forget(&self, pool: &Pool) -> Result<()> {
        pool.my_folder(RUNNERS)?.remove(&format!("{}+{}", self.host, self.helper))
    }
}

/// The status of one runner, if it lives. Only for a runner on another machine does that take a look at its heartbeat.
pub(crate) fn live_status(pool: &Pool, user: &str, host: &str, helper: &str) -> Option<RunnerStatus> {
    let (dir, name) = (pool.user_folder(user, RUNNERS).ok()??, format!("{host}+{helper}"));
    let status = record::read::<RunnerStatus>(&dir, &name).ok()?.filter(|status| !status.is_halted())?;
    (status.process.machine.is_here() || dir.touched_at(&name).ok()??.age() <= STALE).then_some(status)
}

/// A user's runners, live or not: on one host, or on all.
pub fn runners(pool: &Pool, user: &str, only_on: Option<&str>) -> Vec<SeenRunner> {
    look(pool, user, |host, _| only_on.is_none_or(|only| only == host), |_| true)
}

/// The caller's runners, with enough to tell which are quiet. A runner's status is read only if this machine could
/// prove its process dead.
pub fn my_runners_by_time(pool: &Pool) -> Vec<SeenRunner> {
    let name = account::host_name();
    let is_here = |host: &str| {
        let listed = pool.settings.host(host);
        name.split('.').next() == host.split('.').next()
            || listed.transport == Transport::Local
            || !listed.shared
    };
    look(pool, &account::my_name(), |_, _| true, is_here)
}

/// The caller's runners that live, and must be replaced before it publishes a job: those of earlier releases, and
/// those that have inherited narrower limits than its own from another command.
pub fn outdated(pool: &Pool, own_helper: &str) -> Vec<SeenRunner> {
    let mut others = look(pool, &account::my_name(), |_, helper| helper != own_helper, |_| true);
    others.retain(|runner| runner.status.as_ref().is_some_and(RunnerStatus::is_old));
    let is_local = |host: &str, helper: &str| {
        helper == own_helper && pool.settings.host(host).transport == Transport::Local
    };
    let is_narrower = |runner: &SeenRunner| {
        let (own, status) = (
            ProcessLimits::of_myself(),
            runner.status.as_ref().filter(|status| status.process.machine.is_here()),
        );
        status
            .and_then(|status| status.limits.as_ref())
            .is_some_and(|limits| !limits.can_give(&own) && own.can_give(limits))
    };
    if pool.settings.hosts.iter().any(|host| host.transport == Transport::Local) {
        others.extend(look(pool, &account::my_name(), is_local, |_| true).into_iter().filter(is_narrower));
    }
    others.retain(SeenRunner::is_live);
    others
}

/// Lists the user's runners whose host and helper `lists` accepts. Reads the status of those whose host `reads`
/// accepts.
fn look(
    pool: &Pool,
    user: &str,
    lists: impl Fn(&str, &str) -> bool,
    reads: impl Fn(&str) -> bool,
) -> Vec<SeenRunner> {
    let Ok(Some(dir)) = pool.user_folder(user, RUNNERS) else { return Vec::new() };
    let runner = |name: &String| {
        let (host, helper) = name
            .split_once('+')
            .filter(|(host, helper)| hosts::check_name(host).is_ok() && lists(host, helper))?;
        let seen_at = dir.touched_at(name).ok()??;
        let status = reads(host).then(|| record::read(&dir, name).ok()?).flatten();
        Some(SeenRunner { host: host.into(), helper: helper.into(), seen_at, status })
    };
    dir.names().unwrap_or_default().iter().filter_map(runner).collect()
}
