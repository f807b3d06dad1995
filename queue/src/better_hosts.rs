//! Whether another host has better cards for a job that could start here.
//!
//! As for a launcher, the hints and one listing of the locks say which hosts might. Only their runners' statuses are
//! read, to learn of use outside gpudibs.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gpudibs_jobs::AttemptId;
use gpudibs_locks::{Glance, LockName, Locks};
use gpudibs_policy::{Card, Criteria, Grade, Hold, HostView, best_offer, best_possible_grade};
use gpudibs_pool::{Hints, Host, LastFailure, Pool, Result, account};

use crate::runner_registry;

const HINTS_KEPT: Duration = Duration::from_secs(10);
/// The most statuses that are read for one job.
const MOST_ASKED: usize = 8;

#[derive(Default)]
pub struct BetterHosts {
    hints: Option<(Hints, Instant)>,
    /// What has been found out for the present plan.
    locks: Option<(Locks, HashMap<LockName, Glance>)>,
    seen: HashMap<String, Option<Seen>>,
}

/// Another host, with the jobs on it that have been left to it.
struct Seen {
    view: HostView,
    refused: Vec<AttemptId>,
}

impl BetterHosts {
    pub fn begin_plan(&mut self) {
        self.hints.take_if(|(_, read_at)| read_at.elapsed() > HINTS_KEPT);
        (self.locks, self.seen) = (None, HashMap::new());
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
            let Some(Seen { view, .. }) = seen.as_mut().filter(|seen| !seen.refused.contains(id)) else {
                continue;
            };
            if let Some(offer) = best_offer(view, criteria).filter(|offer| offer.grade < grade) {
                let given = view.cards.iter_mut().filter(|card| offer.gpus.contains(&card.gpu));
                given.for_each(|card| card.give_to("", "", criteria.needs.share_mb, None));
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// `None` for a host that will start nothing. One that has no runner may be about to get one.
fn look(pool: &Pool, hints: &Hints, host: &Host, mut hinted: HostView) -> Option<Seen> {
    let Some(status) = runner_registry::status_on(pool, &host.name, &account::my_name()) else {
        let busy = &hints.get(&host.name)?.busy;
        hinted.cards.retain(|card| !busy.contains(&card.gpu.index));
        let may_answer =
            hints.last_failure(&host.name).is_none_or(|(failure, _)| failure == LastFailure::Slow);
        return may_answer.then_some(Seen { view: hinted, refused: Vec::new() });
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
    Some(Seen { view, refused: status.refused.into_iter().map(|(id, _)| id).collect() })
}

/// A status may be older than the listing of the locks.
fn take_locks(card: &mut Card, listed: &Card) {
    if matches!(card.hold, Some(Hold::Job { .. })) || card.sharers.len() != listed.sharers.len() {
        (card.gpu, card.sharers) = (card.gpu.emptied(), listed.sharers.clone());
    }
    card.hold = listed.hold.clone();
}
