//! Giving the policy's `plan` what it needs, while reading as few of other users' tickets as possible.

use std::collections::HashMap;

use gpudibs_jobs::{Holdings, last_start};
use gpudibs_policy::{Card, Contender, Criteria, HostState, HostView, Part, Plan, Reservation, Turn, plan};
use gpudibs_pool::{Pool, Result, Timestamp};

use super::{HostScheduler, SchedulerInput};
use crate::reservations::{self, Where};
use crate::retries;

impl HostScheduler {
    /// Plans with the caller and the first `most` neighbours, whose tickets are read as the plan comes to them.
    pub(super) fn plan(
        &mut self,
        pool: &Pool,
        input: SchedulerInput,
        holdings: &mut Option<Holdings>,
        most: usize,
    ) -> Result<Plan> {
        let others = most.min(self.neighbours.present.len());
        if others > 0 && holdings.is_none() {
            *holdings = Some(Holdings::look(pool)?);
        }
        holdings
            .iter_mut()
            .for_each(|holdings| input.claimed.iter().for_each(|uuid| holdings.add_mine(uuid)));

        // The times of the last starts are needed only to order users, and to date a reservation.
        let may_reserve = self.mine.wants_several_gpus() && input.view.cards.iter().any(Card::is_taken);
        let my_last_start = if others > 0 || may_reserve { last_start(pool, &self.mine.user) } else { 0 };
        // If there are two reservations on one host, every runner takes the older.
        let theirs = self.neighbours.reservations().filter(|_| others > 0);
        let reservations = self.reserved_for.iter().map(|own| (self.mine.user.as_str(), own)).chain(theirs);
        let oldest = reservations
            .min_by_key(|(_, (id, since))| (since, id))
            .map(|(user, it)| (user.to_owned(), it.clone()));
        let keeper =
            oldest.as_ref().and_then(|(user, _)| (0..=others).find(|&at| self.list(at).user == *user));
        let mut unread = keeper.filter(|&at| at > 0 && !self.neighbours.present[at - 1].is_read);
        loop {
            unread.map_or(Ok(()), |at| self.neighbours.present[at - 1].read(pool, &self.host))?;
            self.neighbours.note_askers(&input.view.requests);
            let mut view = input.view.clone();
            self.neighbours.add_rests(&mut view);
            // The plan itself keeps the cards for which a job across hosts has asked.
            for request in input.view.requests.iter().filter(|request| request.spans_hosts) {
                view.take_request(&request.job_id);
            }
            let mut other_hosts = std::mem::take(&mut self.other_hosts);
            other_hosts.begin_plan();
            let reservation = keeper.zip(oldest.as_ref()).and_then(|(user, (_, (id, since)))| {
                let key = self.list(user).entries.iter().position(|entry| entry.id == *id)?;
                Some(Reservation { turn: Turn { user, key }, since: *since })
            });
            let (now, settings, here) = (Timestamp::now(), &pool.settings, pool.settings.host(&self.host));
            let ready = |at: usize| {
                Vec::from_iter(self.list(at).ready(now).into_iter().filter(|job| here.takes(job.needs)))
            };
            let contender = |at: usize| {
                let (user, neighbour) =
                    (&self.list(at).user, at.checked_sub(1).map(|at| &self.neighbours.present[at]));
                Contender {
                    user,
                    holds: holdings
                        .as_ref()
                        .map_or(0, |holdings| holdings.of(user) + self.list(at).awaited_gpus()),
                    borrows: holdings.as_ref().map_or(0, |holdings| holdings.borrowed_by(user)),
                    last_start: neighbour.map_or(my_last_start, |it| it.last_start),
                    jobs: neighbour.map_or_else(
                        || Some(retries::put_last(ready(at), &view)),
                        |it| it.is_read.then(|| ready(at)),
                    ),
                }
            };
            let state = HostState {
                host: &self.host,
                view: &view,
                rules: input.rules,
                now: now.micros(),
                grace: settings.jobs.kill_grace,
                gpus_per_user: settings.limits.gpus_per_user,
                reservation,
            };
            let mut moves = HashMap::new();
            let keeps_here = |turn, criteria: Criteria| {
                let id = self.id_of(turn);
                match reservations::decide(pool, &self.host, &view, id, criteria) {
                    Where::Elsewhere => return false,
                    Where::Here => {}
                    Where::MovesHere(reserved) => drop(moves.insert(id.clone(), reserved)),
                }
                true
            };
            let part_of = |turn: Turn, criteria: Criteria, view: &HostView, may_wait| match self.id_of(turn) {
                // A launcher compares the hosts itself.
                id if self.newcomer.as_ref() == Some(id) => Part::Gathers { is_here: true, model: None },
                _ => other_hosts.part_of(
                    pool,
                    &self.host,
                    view,
                    &self.list(turn.user).entries[turn.key],
                    criteria,
                    may_wait,
                ),
            };
            let plan = plan(state, &Vec::from_iter((0..=others).map(contender)), keeps_here, part_of);
            (self.moves, self.other_hosts, unread) = (moves, other_hosts, plan.unread);
            if unread.is_none() {
                return Ok(plan);
            }
        }
    }
}
