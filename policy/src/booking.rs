//! What a booking means for jobs and for other bookings. Times are microseconds.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use crate::rank::{best_set, size};
use crate::{Asker, Booked, Card, Criteria, Gpu, Hold, HostView, Obstacle};

pub(crate) fn after(time: i64, length: Duration) -> i64 {
    time.saturating_add(length.as_micros().try_into().unwrap_or(i64::MAX))
}

fn overlap(a: &Range<i64>, b: &Range<i64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Card {
    /// Another user's booking that the job would run into.
    pub(crate) fn booking_in_the_way(&self, criteria: Criteria) -> Option<Obstacle> {
        let shares = criteria.needs.share_mb.is_some();
        let booked = self
            .met_by(criteria)
            .filter(|it| !shares || it.share_mb.is_none())
            .min_by_key(|it| it.time.start)?;
        let seconds = |time: i64| Some(time.saturating_sub(criteria.asker?.now).max(0) as u64 / 1_000_000);
        Some(Obstacle::Booked {
            user: booked.user.clone(),
            begins_in_s: seconds(booked.time.start)?,
            ends_in_s: seconds(booked.time.end)?,
        })
    }

    /// The most memory and the most shares that other users have booked at any one moment of the job's time,
    /// beyond what their jobs have there now.
    pub(crate) fn shares_booked_by_others(&self, criteria: Criteria) -> (u64, usize) {
        let at = |moment: i64| {
            let mut booked = BTreeMap::<&str, (u64, usize)>::new();
            for it in self.met_by(criteria).filter(|it| it.time.contains(&moment)) {
                let (mb, shares) = booked.entry(&it.user).or_default();
                (*mb, *shares) = (mb.saturating_add(it.share_mb.unwrap_or(0)), *shares + 1);
            }
            for sharer in &self.sharers {
                if let Some((mb, shares)) = booked.get_mut(sharer.user.as_str()) {
                    (*mb, *shares) = (mb.saturating_sub(sharer.share_mb), shares.saturating_sub(1));
                }
            }
            booked.into_values().fold((0u64, 0), |a, b| (a.0.saturating_add(b.0), a.1 + b.1))
        };
        self.met_by(criteria).map(|it| at(it.time.start)).fold((0, 0), |a, b| (a.0.max(b.0), a.1.max(b.1)))
    }

    pub fn is_booked_for(&self, asker: Asker) -> bool {
        self.bookings.iter().any(|booked| booked.user == asker.user && booked.time.contains(&asker.now))
    }

    fn met_by(&self, criteria: Criteria) -> impl Iterator<Item = &Booked> {
        self.bookings.iter().filter(move |_| !criteria.needs.preemptible).filter(move |booked| {
            criteria.asker.is_some_and(|Asker { user, now, time_limit }| {
                let end = after(now, time_limit.unwrap_or(criteria.rules.assumed_time));
                booked.user != user && overlap(&booked.time, &(now..end.max(now + 1)))
            })
        })
    }

    /// Whether it can be booked for that time too, wholly or for the share that is asked.
    pub fn can_be_booked(&self, time: &Range<i64>, criteria: Criteria) -> bool {
        let (rules, rivals) =
            (&criteria.rules.sharing, || self.bookings.iter().filter(|it| overlap(&it.time, time)));
        let Some(share_mb) = criteria.needs.share_mb else { return rivals().next().is_none() };
        // The sum rises only where a booking begins.
        rivals().map(|it| it.time.start.max(time.start)).all(|moment| {
            let at_once = || rivals().filter(|it| it.time.contains(&moment));
            let sum =
                at_once().try_fold(share_mb + rules.reserve_mb, |sum, it| sum.checked_add(it.share_mb?));
            sum.is_some_and(|sum| Some(sum) <= self.gpu.emptied().memory_free_mb)
                && at_once().count() < rules.jobs_per_gpu as usize
        })
    }

    /// Until when it is likely to stay in use by others than the asker.
    pub fn busy_until(&self, criteria: Criteria) -> i64 {
        let Some(Asker { user, now, .. }) = criteria.asker else { return i64::MIN };
        if self.is_preemptible {
            return now;
        }
        let assumed = after(now, criteria.rules.assumed_time);
        let jobs = match (&self.hold, Card { bookings: Vec::new(), ..self.clone() }.obstacle(criteria)) {
            (_, None) => Vec::new(),
            (Some(Hold::Job { user, ends_by, .. }), _) => vec![(user, *ends_by)],
            (None, _) if !self.sharers.is_empty() => {
                self.sharers.iter().map(|it| (&it.user, it.ends_by)).collect()
            }
            _ => return assumed,
        };
        jobs.into_iter()
            .filter(|(theirs, _)| *theirs != user)
            .map(|(_, end)| end.unwrap_or(assumed))
            .max()
            .unwrap_or(now)
    }
}

/// Cards on one host, and when they can be had.
#[derive(Debug)]
pub struct Opening {
    pub start: i64,
    /// Among openings at one time, less is better.
    pub rank: (bool, bool, u64),
    pub gpus: Vec<Gpu>,
}

/// The earliest opening from `from` on. With `waits`, it also begins after the cards' present use is likely to end.
pub fn earliest_opening(
    view: &HostView,
    criteria: Criteria,
    from: i64,
    length: Duration,
    waits: bool,
) -> Option<Opening> {
    const MINUTE: i64 = 60_000_000;
    if criteria.lack_of_arch(view.arch).is_some() {
        return None;
    }
    let usable =
        view.cards.iter().filter(|card| card.mismatch(criteria).is_none() && card.gpu.fault.is_none());
    let usable: Vec<(&Card, i64)> = usable
        .filter(|card| !matches!(card.hold, Some(Hold::Unreadable { .. })))
        .map(|card| (card, card.busy_until(criteria)))
        .collect();
    let ends =
        usable.iter().flat_map(|(card, busy)| card.bookings.iter().map(|it| it.time.end).chain([*busy]));
    let round_up = |time: i64| time.saturating_add(MINUTE - 1) / MINUTE * MINUTE;
    let mut starts: Vec<i64> = ends.filter(|&end| end > from).map(round_up).chain([from]).collect();
    starts.sort();
    starts.into_iter().find_map(|start| {
        let time = start..after(start, length);
        let open = usable
            .iter()
            .filter(|(card, busy)| (!waits || *busy <= start) && card.can_be_booked(&time, criteria));
        // Shares go together, as sharing jobs do.
        let rank = |card: &Card| {
            let is_opened = card.bookings.iter().any(|it| overlap(&it.time, &time));
            (card.busy_until(criteria) > start, !is_opened, size(card, criteria))
        };
        let cards =
            best_set(open.map(|(card, _)| *card).collect(), criteria.needs.gpus as usize, rank, |_| ())?;
        let rank = cards.iter().map(|card| rank(card)).max()?;
        Some(Opening { start, rank, gpus: cards.into_iter().map(|card| card.gpu.clone()).collect() })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::host;
    use crate::{Needs, Rules};

    const HOUR: i64 = 3_600_000_000;

    fn booked(user: &str, hours: Range<i64>, share_gb: Option<u64>) -> Booked {
        Booked {
            user: user.into(),
            time: hours.start * HOUR..hours.end * HOUR,
            share_mb: share_gb.map(|gb| gb * 1024),
        }
    }

    fn needs(gpus: u32, share_gb: Option<u64>) -> Needs {
        Needs { gpus, share_mb: share_gb.map(|gb| gb * 1024), ..Needs::default() }
    }

    fn hours(hours: u64) -> Duration {
        Duration::from_secs(hours * 3600)
    }

    fn may_start(booked: Booked, user: &str, now: i64, limit: Option<u64>, share_gb: Option<u64>) -> bool {
        let card = Card { bookings: vec![booked], ..host(&[24 * 1024]).cards.remove(0) };
        let asker = Asker { user, now: now * HOUR, time_limit: limit.map(hours) };
        card.obstacle(Criteria::new(&needs(1, share_gb), &Rules::default()).by(asker)).is_none()
    }

    #[test]
    fn anothers_job_starts_only_if_it_ends_first_and_one_without_a_limit_is_assumed_to_take_a_day() {
        let tries = [(20, Some(10)), (20, Some(11)), (6, None), (7, None), (31, Some(1)), (38, None)];
        let outcomes =
            |user| tries.map(|(now, limit)| may_start(booked("a", 30..38, None), user, now, limit, None));
        assert_eq!((outcomes("a"), outcomes("b")), ([true; 6], [true, false, true, false, false, true]));
    }

    #[test]
    fn a_booked_share_leaves_the_rest_to_other_sharers() {
        let outcomes = [Some(13), Some(14), None]
            .map(|share| may_start(booked("a", 0..8, Some(10)), "b", 1, Some(1), share));
        assert_eq!(outcomes, [true, false, false]);
        assert!(!may_start(booked("a", 0..8, None), "b", 1, Some(1), Some(1)));
    }

    #[test]
    fn booked_shares_that_follow_each_other_are_not_added_up() {
        let bookings = (0..6).map(|hour| booked("a", hour..hour + 1, Some(10))).collect();
        let card = Card { bookings, ..host(&[24 * 1024]).cards.remove(0) };
        let asker = Asker { user: "b", now: 0, time_limit: None };
        assert_eq!(
            card.room(Criteria::new(&needs(1, Some(1)), &Rules::default()).by(asker)),
            (13 * 1024, true)
        );
    }

    #[test]
    fn the_earliest_opening_is_the_first_gap_that_is_long_enough_on_enough_cards() {
        let mut view = host(&[24 * 1024; 2]);
        view.cards[0].bookings =
            vec![booked("a", 0..4, Some(10)), booked("a", 2..4, Some(10)), booked("a", 6..9, None)];
        view.cards[1].hold =
            Some(Hold::Job { job_id: "j".into(), user: "a".into(), ends_by: Some(3 * HOUR) });
        let opening = |needs: Needs, length, waits| {
            let (rules, asker) = (Rules::default(), Asker { user: "b", now: 0, time_limit: None });
            let found =
                earliest_opening(&view, Criteria::new(&needs, &rules).by(asker), 0, hours(length), waits)?;
            Some((found.start / HOUR, found.gpus.iter().map(|gpu| gpu.index).collect::<Vec<_>>()))
        };
        assert_eq!(opening(needs(1, None), 5, false), Some((0, vec![1])));
        assert_eq!(opening(needs(1, None), 5, true), Some((3, vec![1])));
        assert_eq!(opening(needs(2, None), 2, true), Some((4, vec![0, 1])));
        assert_eq!(opening(needs(2, None), 3, true), Some((9, vec![0, 1])));
        assert_eq!(opening(needs(1, Some(10)), 2, false), Some((0, vec![0])));
        assert_eq!(opening(needs(1, Some(10)), 3, false), Some((0, vec![1])));
        assert_eq!(opening(needs(3, None), 1, false), None);
    }
}
