//! A runner's own jobs across hosts that have room on all of their hosts.
//!
//! Each of those hosts keeps the job's cards and says so in its runner's status. Only once all of them do, a runner has
//! pre-emptible jobs give way, and only once all have free cards, it has a supervisor offer them.

use std::time::{Duration, Instant};

use gpudibs_jobs::AttemptId;
use gpudibs_policy::{Criteria, Preemption, Room, best_offer};
use gpudibs_pool::{Pool, Timestamp};

use super::{Decision, HostScheduler, SchedulerInput};
use crate::other_hosts::ReservedHosts;
use crate::runner_registry;
use crate::runner_status::Gathering;

/// An offer that is turned down at once must not be repeated without pause.
const BETWEEN_OFFERS: Duration = Duration::from_secs(1);

impl HostScheduler {
    pub fn is_gathering(&self) -> bool {
        !self.gatherings.is_empty()
    }

    pub(crate) fn part_for(&self, id: &AttemptId) -> Option<&Preemption> {
        self.gatherings.iter().find(|(own, _)| own == id).map(|(_, part)| part)
    }

    /// What the runner's status is to show.
    pub(crate) fn shown_gatherings(&self) -> Vec<Gathering> {
        let shown = |(attempt, part): &(AttemptId, Preemption)| Gathering {
            attempt: attempt.clone(),
            room: if part.victims.is_empty() { Room::Free } else { Room::AfterPreemption },
            gpu_uuids: part.gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
        };
        self.gatherings.iter().map(shown).collect()
    }

    /// Forgets the last plan's gatherings, but for those whose cards are on offer, which the other hosts have yet to see.
    pub(crate) fn end_gatherings(&mut self) {
        self.gatherings
            .retain(|(id, _)| self.mine.entries.iter().any(|entry| entry.id == *id && entry.is_starting));
    }

    /// What is due for the last plan's gatherings, by what their other hosts show.
    pub(super) fn steps_of_gatherings(&mut self, pool: &Pool, input: SchedulerInput) -> Decision {
        let mut decision = Decision::default();
        for (id, part) in &self.gatherings {
            let is_waiting = |&key: &usize| self.mine.entries[key].is_ready(Timestamp::now());
            let Some(key) = self.mine.entries.iter().position(|entry| entry.id == *id).filter(is_waiting)
            else {
                continue;
            };
            let Some(others) = self.room_on_other_hosts(pool, id) else { continue };
            let (ticket, mut view) = (&self.mine.entries[key].ticket, input.view.clone());
            view.take_request(id.job.as_str());
            view.cards.retain(|card| part.gpus.iter().any(|gpu| gpu.uuid == card.gpu.uuid));
            let criteria = Criteria::new(&ticket.needs, input.rules)
                .by(gpudibs_pool::asker(&self.mine.user, ticket.time_limit()));
            let has_just_offered =
                self.offered.as_ref().is_some_and(|(last, at)| last == id && at.elapsed() < BETWEEN_OFFERS);
            let is_unasked =
                |token: &String| view.preemptible.iter().any(|job| job.token == *token && !job.is_leaving);
            if part.victims.iter().any(|victim| is_unasked(&victim.token)) {
                decision.preemptions.push((key, part.clone()));
            } else if part.victims.is_empty() && others == Room::Free && !has_just_offered {
                decision.starts.extend(best_offer(&view, criteria).map(|offer| (key, offer.gpus)));
                self.offered = Some((id.clone(), Instant::now()));
            }
        }
        decision
    }

    /// The worst room on the job's other hosts. `None` unless this is one of its hosts, and all others keep cards for it.
    fn room_on_other_hosts(&self, pool: &Pool, id: &AttemptId) -> Option<Room> {
        let hosts = ReservedHosts::read(pool, id)?.hosts;
        let room_on = |host: &String| {
            let (status, _) = runner_registry::status_and_reservation_on(pool, host, &self.mine.user)?;
            status
                .gatherings
                .iter()
                .find(|gathering| gathering.attempt == *id)
                .map(|gathering| gathering.room)
        };
        let rooms: Option<Vec<Room>> = hosts.iter().filter(|host| **host != self.host).map(room_on).collect();
        rooms.filter(|rooms| rooms.len() < hosts.len())?.into_iter().max()
    }
}
