//! A host as it would be after the starts that have been planned so far, and what it can give the next job.

use std::borrow::Cow;
use std::time::Duration;

use crate::booking::after;
use crate::reserving::{missing, sure_to_fit_at};
use crate::{Card, Criteria, Hold, HostView, Obstacle, Preemption, Rules, Turn, best_offer, best_preemption};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reservation {
    pub turn: Turn,
    /// The time of the latest start, by any user, when the reservation began.
    pub since: i64,
}

#[derive(Clone, Copy)]
pub struct HostState<'a> {
    pub host: &'a str,
    pub view: &'a HostView,
    pub rules: &'a Rules,
    pub now: i64,
    /// How long a job may outlast its time limit.
    pub grace: Duration,
    pub gpus_per_user: Option<u32>,
    /// The reservation from the last plan.
    pub reservation: Option<Reservation>,
}

/// The job that has the host's reservation.
pub(crate) struct Keeper<'a> {
    pub reservation: Reservation,
    pub criteria: Criteria<'a>,
    /// The walk has reached the job with the reservation, so all further jobs are behind it.
    pub is_reached: bool,
    /// When the job's other hosts are sure to have room, if that is known. For a job on one host, it is now.
    pub others_fit_at: Option<i64>,
}

pub(crate) struct PlannedHost<'a> {
    pub state: HostState<'a>,
    pub open: HostView,
    pub keeper: Option<Keeper<'a>>,
}

impl PlannedHost<'_> {
    pub fn missing(&self, criteria: Criteria) -> Option<usize> {
        missing(&self.open, criteria)
    }

    /// Whether draining could help the job: it lacks resources, or the host has sharers.
    pub fn may_drain_for(&self, criteria: Criteria) -> bool {
        self.open.cards.iter().any(|card| !card.sharers.is_empty()) || self.open.lack(criteria).is_some()
    }

    /// Closes to later jobs the resources that the job lacks, and as many shared cards as it lacks, the emptiest first.
    /// Returns whether there were any.
    pub fn drain(&mut self, criteria: Criteria) -> bool {
        let Some(missing) = self.missing(criteria) else { return false };
        let lacks_resources = self.open.without_preemptible().lack(criteria).is_some();
        if let Some(resources) = self.open.resources.as_mut().filter(|_| lacks_resources) {
            resources.promise(criteria.amount());
        }
        let lacking = if criteria.needs.share_mb.is_none() { missing } else { 0 };
        let is_shared = |card: &&mut Card| {
            !card.is_preemptible && matches!(card.obstacle(criteria), Some(Obstacle::Shared { .. }))
        };
        let mut shared: Vec<&mut Card> = self.open.cards.iter_mut().filter(is_shared).collect();
        shared.sort_by_key(|card| card.sharers.len());
        let hold = Hold::Job { job_id: String::new(), user: String::new(), ends_by: None };
        shared.into_iter().take(lacking).map(|card| card.hold = Some(hold.clone())).count() > 0
            || lacks_resources
    }

    pub fn has_unheld_card(&self) -> bool {
        self.open.cards.iter().any(|card| card.hold.is_none() && card.gpu.fault.is_none() && !card.excluded)
    }

    /// Whether any further ordinary job could be given a card.
    pub fn has_card_to_be_had(&self) -> bool {
        self.has_unheld_card() || !self.open.preemptible.is_empty()
    }

    /// The job's cards, of this model if one is given, with no victims if they are free. `last_start` is that of the
    /// job's user.
    pub fn offer(
        &self,
        turn: Turn,
        criteria: Criteria,
        last_start: i64,
        model: Option<&str>,
    ) -> Option<Preemption> {
        // Most jobs do not fit at all, which is quick to tell.
        best_offer(&self.open.without_preemptible(), criteria)?;
        let views = self.views_for(turn, criteria, last_start);
        let views = || views.iter().map(|view| view.of_model(model));
        let free = views().find_map(|view| best_offer(&view, criteria));
        free.map(|offer| Preemption { gpus: offer.gpus, victims: Vec::new() })
            .or_else(|| views().find_map(|view| best_preemption(&view, criteria, self.state.now)))
    }

    /// What the job may choose from, in the order of preference: first without the reserved cards, then with them.
    pub fn views_for(&self, turn: Turn, criteria: Criteria, last_start: i64) -> Vec<Cow<'_, HostView>> {
        let is_bound = |keeper: &&Keeper| keeper.reservation.turn != turn && !criteria.needs.preemptible;
        let Some(keeper) = self.keeper.as_ref().filter(is_bound) else {
            return vec![Cow::Borrowed(&self.open)];
        };
        let (kept, clear) = (keeper.criteria, self.open.without_preemptible());
        let exactly = best_offer(&clear, kept).map(|offer| offer.gpus);
        let is_kept = |card: &Card| {
            exactly.as_ref().map_or_else(|| card.obstacle(kept).is_none(), |gpus| gpus.contains(&card.gpu))
        };
        let cards = self.open.cards.iter().zip(&clear.cards).filter(|(_, cleared)| !is_kept(cleared));
        let rest = HostView { cards: cards.map(|(card, _)| card.clone()).collect(), ..self.open.clone() };

        let is_ahead = !keeper.is_reached
            && (turn.user == keeper.reservation.turn.user || last_start <= keeper.reservation.since);
        let fits_at = sure_to_fit_at(&self.open, kept, self.state.now)
            .zip(keeper.others_fit_at)
            .map(|(here, there)| here.max(there));
        let limit = criteria.asker.and_then(|asker| asker.time_limit);
        let ends_first = limit
            .zip(fits_at)
            .is_some_and(|(limit, fits_at)| after(self.state.now, limit + self.state.grace) <= fits_at);
        [Cow::Owned(rest)]
            .into_iter()
            .chain((is_ahead || ends_first).then_some(Cow::Borrowed(&self.open)))
            .collect()
    }
}
