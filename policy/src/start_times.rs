//! When waiting jobs are likely to start at the latest, if every job ahead of them uses up its time limit.
//!
//! Times are microseconds, and [`NEVER`] stands for one that no limit bounds. Jobs that come later may still get ahead.

use std::time::Duration;

use crate::booking::after;
use crate::{Asker, Card, Criteria, Hold, HostView};

pub const NEVER: i64 = i64::MAX;

/// Something of which a job takes a number, such as a user's limit on GPUs: when each part of it is free.
#[derive(Clone)]
pub struct Slots(Vec<i64>);

impl Slots {
    /// `count` slots, of which the jobs with the latest of these ends have one each.
    pub fn new(count: u32, mut ends: Vec<i64>) -> Slots {
        ends.sort_by(|a, b| b.cmp(a));
        ends.resize(count.min(100_000) as usize, 0);
        ends.reverse();
        Slots(ends)
    }

    pub fn free_at(&self, count: u32) -> i64 {
        (count as usize).checked_sub(1).map_or(0, |last| self.0.get(last).copied().unwrap_or(NEVER))
    }

    pub fn take(&mut self, count: u32, until: i64) {
        let count = (count as usize).min(self.0.len());
        self.0.drain(..count);
        let at = self.0.partition_point(|&end| end <= until);
        self.0.splice(at..at, vec![until; count]);
    }
}

/// The pool's cards, with when each is free after the jobs that have been placed.
pub struct StartTimes<'a> {
    hosts: Vec<(&'a HostView, Vec<i64>)>,
    now: i64,
    /// How long a job may outlast its time limit.
    grace: Duration,
}

impl<'a> StartTimes<'a> {
    /// `criteria` are those of a job that asks for nothing special.
    pub fn new(
        views: impl Iterator<Item = &'a HostView>,
        criteria: Criteria,
        now: i64,
        grace: Duration,
    ) -> Self {
        let end = |ends_by: Option<i64>| after(ends_by.unwrap_or(NEVER).max(now), grace);
        let free_at = |card: &Card| match &card.hold {
            _ if card.is_preemptible => now,
            Some(Hold::Job { ends_by, .. }) => end(*ends_by),
            None if !card.sharers.is_empty() => {
                card.sharers.iter().map(|it| end(it.ends_by)).fold(now, i64::max)
            }
            _ if card.obstacle(criteria).is_none() => now,
            _ => NEVER,
        };
        StartTimes {
            hosts: views.map(|view| (view, view.cards.iter().map(free_at).collect())).collect(),
            now,
            grace,
        }
    }

    pub fn end_of(&self, start: i64, time_limit: Option<Duration>) -> i64 {
        time_limit.map_or(NEVER, |limit| after(start, limit + self.grace))
    }

    /// Gives the next job in line the cards that it gets first, and returns its start. `may_use` takes a host's position.
    pub fn place(&mut self, criteria: Criteria, earliest: i64, may_use: impl Fn(usize) -> bool) -> i64 {
        let (needs, earliest) = (criteria.needs, earliest.max(self.now));
        if needs.gpus == 0 || earliest == NEVER {
            return earliest;
        }
        let able = Vec::from_iter((0..self.hosts.len()).filter(|&host| may_use(host)));
        let mut options =
            Vec::from_iter(able.iter().filter_map(|&host| Some((self.fit(host, criteria, earliest)?, host))));
        options.sort_by_key(|((start, _), _)| *start);
        let Some(((start, _), _)) = options.get(needs.host_count() - 1) else { return NEVER };
        let (start, end) = (*start, self.end_of(*start, criteria.asker.and_then(|asker| asker.time_limit)));
        // A job with no known start may take its cards on any of the hosts.
        let hosts = if start == NEVER { options.len() } else { needs.host_count() };
        for ((_, cards), host) in options.into_iter().take(hosts) {
            cards.into_iter().for_each(|card| self.hosts[host].1[card] = end);
        }
        start
    }

    /// When the job fits on the host, and on which cards. `None` if it never could.
    fn fit(&self, host: usize, criteria: Criteria, earliest: i64) -> Option<(i64, Vec<usize>)> {
        let (view, free_at) = Some(&self.hosts[host]).filter(|(view, _)| view.could_ever_fit(criteria))?;
        let suitable =
            Vec::from_iter((0..view.cards.len()).filter(|&at| view.cards[at].mismatch(criteria).is_none()));
        let wanted = cards_worth(view, criteria)?.min(suitable.len()).max(criteria.needs.gpus as usize);
        let mut start = earliest;
        loop {
            let ready = |&at: &usize| (after_bookings(&view.cards[at], criteria, start.max(free_at[at])), at);
            let mut times = Vec::from_iter(suitable.iter().map(ready));
            times.sort();
            match times.get(wanted - 1)?.0 {
                later if later > start => start = later,
                // Of the cards that are free by then, it leaves those to later jobs that are free first.
                _ => {
                    times.retain(|(time, _)| *time <= start);
                    times.sort_by_key(|(_, at)| std::cmp::Reverse(free_at[*at]));
                    return Some((start, times.into_iter().take(wanted).map(|(_, at)| at).collect()));
                }
            }
        }
    }
}

/// How many of the host's cards make the same share of it as the job's processors or its memory. `None` if it lacks those.
fn cards_worth(view: &HostView, criteria: Criteria) -> Option<usize> {
    let (Some(resources), amount) = (view.resources, criteria.amount()) else { return Some(0) };
    let share =
        |part: u64, whole: u64| part.saturating_mul(view.cards.len() as u64).div_ceil(whole.max(1)) as usize;
    let most = share(amount.cpus.into(), resources.total.cpus.into())
        .max(share(amount.memory_mb, resources.total.memory_mb));
    resources.lack_for_good(amount).is_none().then_some(most)
}

/// The first time from `start` on at which the job would not run into another user's booking.
fn after_bookings(card: &Card, criteria: Criteria, mut start: i64) -> i64 {
    let Some(Asker { user, time_limit, .. }) = criteria.asker else { return start };
    let length = time_limit.unwrap_or(criteria.rules.assumed_time);
    let others = || card.bookings.iter().filter(|booked| booked.user != user).map(|booked| &booked.time);
    while let Some(booked) = others().find(|booked| booked.start < after(start, length) && start < booked.end)
    {
        start = booked.end;
    }
    start
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::card;
    use crate::{Booked, Needs, Rules};

    const HOUR: i64 = 3_600_000_000;

    /// Each card has a job that ends after that many hours; a negative number is one without a limit.
    fn host(hours: &[i64]) -> HostView {
        let busy = |(index, &hours): (u32, &i64)| {
            let mut card = card(index, 48_000);
            card.give_to("job", "bob", None, (hours >= 0).then_some(hours * HOUR));
            card
        };
        HostView { cards: (0..).zip(hours).map(busy).collect(), ..HostView::default() }
    }

    /// Each job is its nodes, its GPUs on each, and its hours, of which 0 is no limit.
    fn starts(views: &[HostView], jobs: &[(u32, u32, u64)]) -> Vec<Option<i64>> {
        let (plain, rules) = (Needs::default(), Rules::default());
        let mut times = StartTimes::new(views.iter(), Criteria::new(&plain, &rules), 0, Duration::ZERO);
        let place = |&(nodes, gpus, hours): &(u32, u32, u64)| {
            let needs = Needs { gpus, nodes: Some(nodes), ..Needs::default() };
            let time_limit = (hours > 0).then(|| Duration::from_secs(hours * 3600));
            let criteria = Criteria::new(&needs, &rules).by(Asker { user: "alice", now: 0, time_limit });
            Some(times.place(criteria, 0, |_| true)).filter(|&start| start != NEVER).map(|start| start / HOUR)
        };
        jobs.iter().map(place).collect()
    }

    #[test]
    fn each_job_follows_the_limits_of_those_ahead() {
        let views = [host(&[1, 5]), host(&[3, -1])];
        assert_eq!(starts(&views, &[(1, 1, 1), (1, 1, 9), (1, 2, 1), (2, 1, 1)]), [1, 2, 11, 12].map(Some));
    }

    #[test]
    fn nothing_is_known_behind_a_job_without_a_limit() {
        assert_eq!(starts(&[host(&[1])], &[(1, 1, 0), (1, 1, 1)]), [Some(1), None]);
        assert_eq!(starts(&[host(&[1, -1])], &[(1, 2, 1), (1, 1, 1)]), [None, None]);
    }

    #[test]
    fn a_job_that_would_run_into_a_booking_starts_after_it() {
        let mut view = host(&[1]);
        view.cards[0].bookings.push(Booked { user: "bob".into(), time: 2 * HOUR..6 * HOUR, share_mb: None });
        assert_eq!(starts(&[view], &[(1, 1, 1), (1, 1, 1)]), [Some(1), Some(6)]);
    }
}
