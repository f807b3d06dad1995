//! On which host a job that needs several cards is to reserve them: where it will fit soonest.

use std::time::Duration;

use crate::{Card, Criteria, Hold, HostView, Obstacle};

/// A move gives up the cards that have been reserved so far, so it must save more than this.
const LEAST_GAIN: Duration = Duration::from_secs(2);

/// How long until the job is expected to fit. `None` unless only gpudibs jobs are in its way.
///
/// A job is expected to use up its time limit. One without a limit is expected to run as long again as it has run.
pub fn fits_in(view: &HostView, criteria: Criteria, now: i64) -> Option<Duration> {
    let view = &view.without_preemptible();
    let left = |(card, ends_by): (&Card, i64)| match ends_by {
        i64::MAX => now.saturating_sub(card.taken_at.unwrap_or(now)),
        _ => ends_by.saturating_sub(now),
    };
    let mut waits = Vec::from_iter(ends_of_jobs(view, criteria).map(left));
    waits.sort();
    let wait = missing(view, criteria)?.checked_sub(1).map_or(0, |last| waits[last]);
    Some(Duration::from_micros(wait.max(0) as u64))
}

/// When the job is sure to fit, by the time limits of the jobs in its way.
pub fn sure_to_fit_at(view: &HostView, criteria: Criteria, now: i64) -> Option<i64> {
    let mut ends = Vec::from_iter(ends_of_jobs(&view.without_preemptible(), criteria).map(|(_, end)| end));
    ends.sort();
    Some(missing(view, criteria)?.checked_sub(1).map_or(now, |last| ends[last])).filter(|&end| end < i64::MAX)
}

/// Whether a reservation is to move from a host where the job fits in `there` to one where it fits in `here`. Each
/// move takes a larger gain than the last, so that wrong guesses cannot starve the job.
pub fn is_worth_moving(here: Duration, there: Duration, earlier_moves: u32) -> bool {
    let factor = 1.5f64.powi(earlier_moves.min(100) as i32 + 1);
    (here + LEAST_GAIN).as_secs_f64() * factor < there.as_secs_f64()
}

/// How many more cards the job needs here, if only gpudibs jobs are in its way. Pre-emptible jobs are not.
pub(crate) fn missing(view: &HostView, criteria: Criteria) -> Option<usize> {
    let (view, wanted) = (&view.without_preemptible(), criteria.needs.gpus as usize);
    let free = view.most_of_one_vendor(|card| card.obstacle(criteria).is_none());
    let is_to_be_had =
        |card: &Card| card.obstacle(criteria).is_none() || end_of_job(card, criteria).is_some();
    (view.most_of_one_vendor(is_to_be_had) >= wanted && view.lacks_only_what_is_promised(criteria))
        .then(|| wanted.saturating_sub(free))
}

/// Each card that only a job keeps from being free, with when that job's time is up.
pub(crate) fn ends_of_jobs<'a>(
    view: &'a HostView,
    criteria: Criteria,
) -> impl Iterator<Item = (&'a Card, i64)> {
    view.cards.iter().filter_map(move |card| Some((card, end_of_job(card, criteria)?)))
}

fn end_of_job(card: &Card, criteria: Criteria) -> Option<i64> {
    match card.obstacle(criteria) {
        _ if card.booking_in_the_way(criteria).is_some() => None,
        Some(Obstacle::Held(Hold::Job { ends_by, .. })) => Some(ends_by.unwrap_or(i64::MAX)),
        Some(Obstacle::Shared { .. } | Obstacle::NoRoom { .. }) => {
            card.sharers.iter().map(|sharer| sharer.ends_by.unwrap_or(i64::MAX)).max()
        }
        _ => None,
    }
}
