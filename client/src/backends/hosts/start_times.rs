//! The waiting jobs' latest likely starts, from the locks and the hosts' last probes. No host is asked.

use std::collections::HashMap;
use std::time::Duration;

use gpudibs_jobs::{AttemptId, Entry};
use gpudibs_policy::start_times::{NEVER, Slots, StartTimes};
use gpudibs_policy::{Asker, Card, Criteria, Hold, HostView, Needs};
use gpudibs_pool::{Hints, Host, Timestamp};

use super::survey::cached;
use super::waiting::Queue;

/// Bounds the work: in a large pool, only the head of a long queue gets estimates.
const MOST_JOBS_TIMES_CARDS: usize = 2_000_000;
/// A hundred years. Another user's ticket may hold any number.
const FARTHEST: i64 = 100 * 365 * 86_400_000_000;

/// A job is left out if a limit is missing on its way, or if it waits for something that has no time.
pub fn estimate(queue: &Queue) -> HashMap<AttemptId, Timestamp> {
    let (pool, now) = (queue.pool, Timestamp::now().micros());
    let hosts = Vec::from_iter(pool.settings.hosts.iter().filter(|host| host.enabled).cloned());
    let seen = hosts.iter().zip(cached(pool, &hosts).unwrap_or_default());
    let (hosts, views): (Vec<&Host>, Vec<HostView>) =
        seen.filter_map(|(host, seen)| Some((host, seen?.0))).unzip();
    let (rules, grace) = (Hints::load(pool).rules(&pool.settings), pool.settings.jobs.kill_grace);
    let any_card = Needs { min_free_mem_mb: Some(0), ..Needs::on_any_hardware() };
    let mut times = StartTimes::new(views.iter(), Criteria::new(&any_card, &rules), now, grace);

    let cards = Vec::from_iter(views.iter().flat_map(|view| &view.cards));
    let end = |ends_by: Option<i64>| times.end_of(ends_by.unwrap_or(NEVER).max(now), Some(Duration::ZERO));
    let running = Vec::from_iter(
        cards.iter().flat_map(|card| jobs_on(card)).map(|(job, user, by)| (job, user, end(by))),
    );
    let mut ends: HashMap<&str, i64> = running.iter().map(|(job, _, end)| (*job, *end)).collect();
    let ends_of = |user: &str| Vec::from_iter(running.iter().filter(|job| job.1 == user).map(|job| job.2));
    let (mut of_users, mut of_batches, mut starts) = (HashMap::new(), HashMap::new(), HashMap::new());

    for (user, Entry { id, ticket, .. }) in in_order(queue).take(MOST_JOBS_TIMES_CARDS / cards.len().max(1)) {
        let (needs, time_limit) = (&ticket.needs, ticket.time_limit());
        let slots = |most: u32| move || Slots::new(most, ends_of(user));
        let of_user =
            pool.settings.limits.gpus_per_user.map(|most| of_users.entry(user).or_insert_with(slots(most)));
        let of_batch = ticket
            .throttle
            .as_ref()
            .map(|(batch, most)| of_batches.entry(batch).or_insert_with(slots(*most)));
        let limits = [(of_user, needs.total_gpus()), (of_batch, 1)];
        let earliest = (ticket.after.iter().map(|it| ends.get(it.job.as_str()).copied().unwrap_or(NEVER)))
            .chain(ticket.after_list.iter().map(|_| NEVER))
            .chain(ticket.not_before.map(Timestamp::micros))
            .chain(limits.iter().filter_map(|(slots, count)| Some(slots.as_ref()?.free_at(*count))))
            .fold(now, i64::max);
        let criteria = Criteria::new(needs, &rules).by(Asker { user, now, time_limit });
        let start = times.place(criteria, earliest, |host| hosts[host].takes(needs));
        let end = times.end_of(start, time_limit);
        ends.insert(id.job.as_str(), end);
        // A job that waits for what has no time holds up no other.
        for (slots, count) in limits.into_iter().filter(|_| earliest != NEVER) {
            slots.into_iter().for_each(|slots| slots.take(count, end));
        }
        if (now + 1..now + FARTHEST).contains(&start) {
            starts.insert(id.clone(), Timestamp::from_micros(start));
        }
    }
    starts
}

/// The jobs in line, and then by age those that wait for something else first. Pre-emptible jobs have no claim to a start.
fn in_order<'q>(queue: &'q Queue) -> impl Iterator<Item = (&'q str, &'q Entry)> {
    let mut all = Vec::new();
    for (at, list) in queue.lists.iter().enumerate() {
        let entries =
            list.entries.iter().enumerate().filter(|(_, it)| !it.ticket.held && !it.ticket.needs.preemptible);
        let place = |key| queue.places.get(&(at, key)).copied().unwrap_or(usize::MAX);
        all.extend(entries.map(|(key, entry)| (place(key), list.user.as_str(), entry)));
    }
    all.sort_by_key(|(place, _, entry)| (*place, entry.ticket.submitted_at));
    all.into_iter().map(|(_, user, entry)| (user, entry))
}

/// Each ordinary job's id, its user, and when its time is up.
fn jobs_on(card: &Card) -> Vec<(&str, &str, Option<i64>)> {
    match &card.hold {
        _ if card.is_preemptible => Vec::new(),
        Some(Hold::Job { job_id, user, ends_by }) => vec![(job_id, user, *ends_by)],
        _ => card.sharers.iter().map(|it| (it.job_id.as_str(), it.user.as_str(), it.ends_by)).collect(),
    }
}
