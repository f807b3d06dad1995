//! What a list's jobs wait for besides room: their dependencies, and places in their batches.

use std::collections::{HashMap, HashSet};

use gpudibs_pool::{Dir, Pool, Result, Timestamp, error_log};

use super::{Entry, Waitlist};
use crate::dependency_list::ListState;
use crate::{Attempt, AttemptId, Circumstances, DependencyCheck, Eligibility, End, Places, Ticket, settle};

impl Waitlist {
    /// Checks the dependencies and batches that the entries wait for. Returns the attempts that can never start.
    pub fn check_conditions(&mut self, pool: &Pool) -> Result<Vec<(AttemptId, End)>> {
        if !self.conditions_are_stale {
            return Ok(Vec::new());
        }
        self.edition += 1;
        if self
            .entries
            .iter()
            .all(|entry| !entry.ticket.has_dependencies() && entry.ticket.throttle.is_none())
        {
            (self.places, self.lists, self.conditions_are_stale) = Default::default();
            return Ok(Vec::new());
        }
        let jobs = pool.jobs()?;
        self.conditions_are_stale = false;
        self.check_batches(pool);
        let mut to_skip = self.check_dependencies(pool, &jobs);
        to_skip.extend(self.check_lists(pool));
        Ok(to_skip)
    }

    /// Ends the caller's jobs whose dependencies can no longer be met. Returns whether there were any.
    pub fn skip_jobs_with_failed_dependencies(&mut self, pool: &Pool) -> Result<bool> {
        let mut skipped = HashSet::new();
        for (id, end) in self.check_conditions(pool)? {
            match Attempt::open_mine(pool, &id)
                .and_then(|attempt| settle::end_before_start(pool, &attempt, end))
            {
                Ok(None) => drop(skipped.insert(id)),
                Ok(Some(_)) => {}
                Err(error) => {
                    error_log::write(format_args!("cannot skip job {}: {error}", id.job.short()));
                    self.conditions_are_stale = true;
                }
            }
        }
        self.entries.retain(|entry| !skipped.contains(&entry.id));
        self.conditions_are_stale |= !skipped.is_empty();
        Ok(!skipped.is_empty())
    }

    /// Whether a ticket that has just been read may start, by a fresh look at its dependencies, which it strikes off.
    pub fn is_ready_now(&mut self, pool: &Pool, jobs: &Dir, ticket: &mut Ticket) -> bool {
        let failed_dependency = DependencyCheck::new(pool, jobs).remove_met(&mut ticket.after);
        let state = ticket.after_list.as_ref().map(|list| self.lists.state(pool, &self.user, list));
        let failed_dependency = failed_dependency.or(state.and_then(|state| state.apply_to(ticket)));
        Eligibility::of(
            ticket,
            Circumstances { failed_dependency, ..Circumstances::default() },
            Timestamp::now(),
        ) == Eligibility::Ready
    }

    /// Looks at each list of dependencies once, however many jobs wait for it.
    fn check_lists(&mut self, pool: &Pool) -> Vec<(AttemptId, End)> {
        let (mut states, mut to_skip) = (HashMap::<String, ListState>::new(), Vec::new());
        for Entry { id, ticket, .. } in &mut self.entries {
            let Some(list) = &ticket.after_list else { continue };
            if !states.contains_key(&list.id) {
                states.insert(list.id.clone(), self.lists.state(pool, &self.user, list));
            }
            let state = &states[&list.id];
            to_skip.extend(state.apply_to(ticket).map(|end| (id.clone(), end)));
        }
        self.lists.keep_only(|id| states.contains_key(id));
        to_skip
    }

    fn check_batches(&mut self, pool: &Pool) {
        let batches = HashSet::<&String>::from_iter(
            self.entries.iter().filter_map(|entry| Some(&entry.ticket.throttle.as_ref()?.0)),
        );
        let read =
            |id: &String| Some((id.clone(), Places::read(pool, &self.user, id, &self.host).ok()?.jobs()));
        self.places = batches.iter().copied().filter_map(read).collect();
        self.conditions_are_stale |= self.places.len() < batches.len();
        self.keep_within_limits(&[]);
    }

    /// Throttles the jobs that get no place in their batch, once the entries at these positions have been started in
    /// this order. Returns false if one of those gets none.
    pub fn keep_within_limits(&mut self, starts: &[usize]) -> bool {
        let (mut places, mut have_place) = (self.places.clone(), true);
        let under_way = (0..self.entries.len()).filter(|&key| self.entries[key].is_under_way());
        for key in under_way.chain(starts.iter().copied()) {
            let Entry { id, ticket, .. } = &self.entries[key];
            if let Some((batch, most)) = &ticket.throttle {
                let is_given = places.get_mut(batch).is_some_and(|places| places.give(&id.job, *most));
                have_place &= is_given || self.entries[key].is_under_way();
            }
        }
        if starts.is_empty() || !have_place {
            for Entry { id, ticket, is_throttled, .. } in &mut self.entries {
                let admits = |(batch, most): &(String, u32)| {
                    places.get(batch).is_some_and(|places| places.admits(&id.job, *most))
                };
                *is_throttled = !ticket.throttle.as_ref().is_none_or(admits);
            }
        }
        // The starts may not happen, and the others then have their places back.
        self.conditions_are_stale |= !have_place;
        have_place
    }

    /// Strikes off the dependencies that are met.
    fn check_dependencies(&mut self, pool: &Pool, jobs: &Dir) -> Vec<(AttemptId, End)> {
        let mut check = DependencyCheck::new(pool, jobs);
        let awaited: HashSet<_> = self
            .entries
            .iter()
            .flat_map(|entry| &entry.ticket.after)
            .map(|dependency| &dependency.job)
            .collect();
        if awaited.is_empty() {
            return Vec::new();
        }
        // A job that still waits has not ended, so of thousands only a few need looking at.
        let blocked = self.entries.iter().filter(|entry| {
            entry.backoff_until.is_none()
                && !entry.is_under_way()
                && !entry.is_claimed
                && awaited.contains(&entry.id.job)
        });
        blocked.for_each(|entry| check.assume_unfinished(&entry.id.job));
        let failed_dependency =
            |entry: &mut Entry| check.remove_met(&mut entry.ticket.after).map(|end| (entry.id.clone(), end));
        let to_skip = self.entries.iter_mut().filter_map(failed_dependency).collect();
        // Only the end of one of this user's own jobs changes the folder's time.
        self.conditions_are_stale |= check.awaited_users.iter().any(|user| user.as_ref() != Some(&self.user));
        to_skip
    }
}
