//! Whether another host has better cards for a job that could start here.
//!
//! As for a launcher, the hints and one listing of the locks say which hosts might. Only their runners' statuses are
//! read, to learn of use outside gpudibs.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, AttemptId};
use gpudibs_locks::{Glance, LockName, Locks};
use gpudibs_policy::{Card, Criteria, Grade, Hold, HostView, best_offer, best_possible_grade};
use gpudibs_pool::{Hints, Host, LastFailure, Pool, Result, account};

use crate::runner_registry;

/// How long cards are kept here for jobs that another host is to start, whose runner may be dead or have yet to start.
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// How long a host without a runner is not waited for again, once it has been in vain.
const GIVEN_UP: Duration = Duration::from_secs(60);
const HINTS_KEPT: Duration = Duration::from_secs(10);
/// The most statuses that are read for one job.
const MOST_ASKED: usize = 8;

#[derive(Default)]
pub struct BetterHosts {
    hints: Option<(Hints, Instant)>,
    waits_since: Option<Instant>,
    given_up: HashMap<String, Instant>,
    /// What has been found out for the present plan.
    locks: Option<(Locks, HashMap<LockName, Glance>)>,
    seen: HashMap<String, Option<Seen>>,
}

/// Another host, with the jobs on it that have been left to it.
struct Seen {
    view: HostView,
    refused: Vec<AttemptId>,
    has_runner: bool,
    /// The attempt for which its free cards are kept.
    kept_for: Option<AttemptId>,
}

impl BetterHosts {
    pub fn begin_plan(&mut self) {
        self.hints.take_if(|(_, read_at)| read_at.elapsed() > HINTS_KEPT);
        self.given_up.retain(|_, since| since.elapsed() < GIVEN_UP);
        (self.locks, self.seen) = (None, HashMap::new());
    }

    /// Whether the hosts that the present plan has found may still be waited for.
    pub fn may_wait(&mut self) -> bool {
        let may_wait = self.waits_since.get_or_insert_with(Instant::now).elapsed() < LONGEST_WAIT;
        if !may_wait {
            let without_runner =
                self.seen.iter().filter(|(_, seen)| seen.as_ref().is_some_and(|seen| !seen.has_runner));
            self.given_up.extend(without_runner.map(|(host, _)| (host.clone(), Instant::now())));
        }
        may_wait
    }

    pub fn end_wait(&mut self) {
        self.waits_since = None;
    }

    /// Whether a host other than `here` has free cards of a better grade. They count as taken in later calls.
    pub fn take(
        &mut self,
        pool: &Pool,
        here: &str,
        id: &AttemptId,
        criteria: Criteria,
        grade: Grade,
    ) -> Result<bool> {
        let is_other = |host: &&Host| host.name != here && host.enabled && host.takes(criteria.needs);
        if criteria.needs.gpus == 0 || !pool.settings.hosts.iter().any(|host| is_other(&host)) {
            return Ok(false);
        }
        let (hints, _) = &*self.hints.get_or_insert_with(|| (Hints::load(pool), Instant::now()));
        let list = || Locks::open(pool).and_then(|locks| locks.glance().map(|glance| (locks, glance)));
        let listed = self.locks.take().map_or_else(list, Ok)?;
        let (locks, glance) = &*self.locks.insert(listed);
        let could_be_better = |host| {
            let mut view = hints.view(host)?;
            locks.mark(glance, &mut view);
            Some((best_possible_grade(&view, criteria).filter(|best| *best < grade)?, host, view))
        };
        let mut hosts =
            Vec::from_iter(pool.settings.hosts.iter().filter(is_other).filter_map(could_be_better));
        hosts.sort_by_key(|(grade, ..)| *grade);
        for (_, host, hinted) in hosts.into_iter().take(MOST_ASKED) {
            let seen = self.seen.entry(host.name.clone()).or_insert_with(|| look(pool, hints, host, hinted));
            let would_start = |seen: &&mut Seen| {
                !seen.refused.contains(id)
                    && seen.kept_for.as_ref().is_none_or(|kept_for| kept_for == id)
                    && (seen.has_runner || !self.given_up.contains_key(&host.name))
            };
            let Some(Seen { view, .. }) = seen.as_mut().filter(would_start) else {
                continue;
            };
            if let Some(offer) = best_offer(view, criteria).filter(|offer| offer.grade < grade) {
                view.give_to("", &offer.gpus, criteria);
                return Ok(true);
            }
        }
        // The cards that a better host has locked may be for this very job.
        let is_better = |host| {
            hints
                .view(host)
                .and_then(|view| best_possible_grade(&view, criteria))
                .is_some_and(|best| best < grade)
        };
        Ok(pool.settings.hosts.iter().filter(is_other).any(is_better)
            && Attempt::open_mine(pool, id)?.is_being_started())
    }
}

/// `None` for a host that will start nothing. One that has no runner may be about to get one.
fn look(pool: &Pool, hints: &Hints, host: &Host, mut hinted: HostView) -> Option<Seen> {
    let Some(status) = runner_registry::status_on(pool, &host.name, &account::my_name()) else {
        let busy = &hints.get(&host.name)?.busy;
        hinted.cards.retain(|card| !busy.contains(&card.gpu.index));
        let may_answer =
            hints.last_failure(&host.name).is_none_or(|(failure, _)| failure == LastFailure::Slow);
        return may_answer.then_some(Seen {
            view: hinted,
            refused: Vec::new(),
            has_runner: false,
            kept_for: None,
        });
    };
    let view = match status.view {
        _ if status.fault.is_some() || status.probe_fault.is_some() => return None,
        None => hinted,
        // Only its runner knows the locks of a host without the shared disk.
        Some(view) if !host.shared => view,
        Some(mut view) => {
            for card in &mut view.cards {
                hinted
                    .cards
                    .iter()
                    .find(|it| it.gpu.uuid == card.gpu.uuid)
                    .inspect(|listed| take_locks(card, listed));
            }
            view
        }
    };
    Some(Seen {
        view,
        refused: status.refused.into_iter().map(|(id, _)| id).collect(),
        has_runner: true,
        kept_for: status.reserved_for.map(|(id, _)| id),
    })
}

/// A status may be older than the listing of the locks.
fn take_locks(card: &mut Card, listed: &Card) {
    if matches!(card.hold, Some(Hold::Job { .. })) || card.sharers.len() != listed.sharers.len() {
        (card.gpu, card.sharers) = (card.gpu.emptied(), listed.sharers.clone());
    }
    card.hold = listed.hold.clone();
}
