//! Why a job waits: for its conditions, for its turn, or for what each host lacks.

use std::cell::{LazyCell, OnceCell};
use std::collections::HashMap;

use gpudibs_jobs::{
    AttemptId, Circumstances, Dependency, Eligibility, Entry, Holdings, JobId, Spec, Wait, Waitlist, index,
    last_start,
};
use gpudibs_policy::{Contender, Criteria, Needs, line, shortage};
use gpudibs_pool::duration::format_elapsed;
use gpudibs_pool::{Error, Hints, Pool, Timestamp, account, hosts};
use gpudibs_queue::runner_status::{self, SeenRunner};

use crate::clock;
use crate::context::Context;
use crate::job::{Job, Note, describe_wait, describe_wait_for_victims};

/// Each host's name, with what it lacks.
type Lacks = Vec<(String, String)>;

/// The user, the needs and the time limit: all that a job's [`Lacks`] depend on.
type Asked = (String, Needs, Option<u64>);

pub fn explain(context: &Context, jobs: &mut [&mut Job]) {
    let queue = LazyCell::new(|| Queue::read(context));
    let mut last_lacks: Option<(Asked, Lacks)> = None;
    for job in jobs.iter_mut().filter(|job| job.state.run().is_none()) {
        let (user, (mut note, needs_room)) = (job.attempt.user(), queue.explain(job));
        if needs_room {
            // A sweep's jobs all lack the same.
            let kind = (user.clone(), job.spec.needs.clone(), job.spec.time_limit_ms);
            let known = last_lacks.take().filter(|(known, _)| *known == kind);
            let (_, lacks) =
                last_lacks.insert(known.unwrap_or_else(|| (kind, queue.lacks(&user, &job.spec))));
            let lack = |(host, lack): &(String, String)| {
                (host.clone(), queue.refusal(&user, host, &job.attempt.id).unwrap_or(lack).clone())
            };
            note.hosts = lacks.iter().map(lack).collect();
        }
        job.note = Some(note);
    }
}

/// Everyone's tickets, in the order that the runners follow.
struct Queue<'a> {
    pool: &'a Pool,
    lists: Vec<Waitlist>,
    /// For each ticket: its list and its position there.
    tickets: HashMap<AttemptId, (usize, usize)>,
    places: HashMap<(usize, usize), usize>,
    holdings: Holdings,
    runners: Vec<OnceCell<Vec<SeenRunner>>>,
}

impl<'a> Queue<'a> {
    fn read(context: &'a Context) -> Queue<'a> {
        let pool = &*context.pool;
        let users = pool.users().and_then(|users| users.names()).unwrap_or_default();
        let mut lists: Vec<Waitlist> = users.iter().map(|user| Waitlist::read(pool, user)).collect();
        let (holdings, now) = (Holdings::look(pool).unwrap_or_default(), Timestamp::now());
        for list in &mut lists {
            // If this fails, a job is shown as waiting for a dependency that may be met.
            let _ = list.check_conditions(pool);
            // A running job keeps its ticket if it may be retried.
            let running = index::heartbeats(pool, &list.user)
                .unwrap_or_default()
                .into_iter()
                .filter(|(heartbeat, _)| heartbeat.host.is_some());
            let running: Vec<AttemptId> = running.map(|(heartbeat, _)| heartbeat.attempt).collect();
            list.entries.retain(|entry| !running.contains(&entry.id));
            // A job that no host may take has no place in line.
            let mut last: Option<(Needs, bool)> = None;
            for entry in &mut list.entries {
                let needs = &entry.ticket.needs;
                let known = last.take().filter(|(known, _)| known == needs);
                if last
                    .insert(known.unwrap_or_else(|| (needs.clone(), lack_of_hosts(pool, needs).is_some())))
                    .1
                {
                    entry.back_off();
                }
            }
            if list.user == account::my_name() {
                list.damaged.values().for_each(|(_, error)| context.warn(error.to_string()));
            }
        }
        let contenders: Vec<Contender> = lists
            .iter()
            .map(|list| Contender {
                user: &list.user,
                holds: holdings.of(&list.user),
                borrows: holdings.borrowed_by(&list.user),
                last_start: last_start(pool, &list.user),
                jobs: Some(list.ready(now)),
            })
            .collect();
        let places =
            [true, false].into_iter().flat_map(|with_gpus| line(&contenders, with_gpus).into_iter().zip(1..));
        let places = places.map(|(turn, place)| ((turn.user, turn.key), place)).collect();
        let tickets = lists.iter().enumerate().flat_map(|(at, list)| {
            list.entries.iter().enumerate().map(move |(key, entry)| (entry.id.clone(), (at, key)))
        });
        Queue {
            tickets: tickets.collect(),
            runners: lists.iter().map(|_| OnceCell::new()).collect(),
            pool,
            places,
            holdings,
            lists,
        }
    }

    /// The job's note, and whether the job waits only for room on a host.
    fn explain(&self, job: &Job) -> (Note, bool) {
        let (id, user, short) = (&job.attempt.id, job.attempt.user(), job.id().short());
        let Some(&(list, key)) = self.tickets.get(id).filter(|(list, _)| self.lists[*list].user == user)
        else {
            let list = self.lists.iter().find(|list| list.user == user);
            let damage = list.and_then(|list| list.damaged.get(&id.to_string()));
            let why = match &job.retry_after {
                Some(end) => format!("a retry is due, after: {}", end.reason.as_deref().unwrap_or_default()),
                None if matches!(damage, Some((_, Error::LaterFormat { .. }))) => {
                    "its ticket is from a later release of gpudibs".into()
                }
                None if damage.is_some() => {
                    format!("its ticket cannot be read; `gpudibs release {short}` writes it anew")
                }
                None => "being given a host".into(),
            };
            return (Note { why, ..Note::default() }, false);
        };
        let entry = &self.lists[list].entries[key];
        let ticket = &entry.ticket;
        let note = |why| Note { why, ticket: Some((ticket.priority, ticket.held)), ..Note::default() };
        let for_victims = || self.host_making_room(list, job.id()).map(describe_wait_for_victims);
        if let Some(why) = self.obstacle(entry, &user, short).or_else(for_victims) {
            return (note(why), false);
        }
        let place = match self.places.get(&(list, key)) {
            Some(1) | None => "next in line".into(),
            Some(&place) => format!("{} in line", ordinal(place)),
        };
        let kind = ticket.needs.preemptible.then(|| "pre-emptible".into());
        (
            note(
                Vec::from_iter(job.spec.requeued_for.clone().or(kind).into_iter().chain([place])).join("; "),
            ),
            true,
        )
    }

    /// The host on which pre-emptible jobs are giving way to a job of this list.
    fn host_making_room(&self, list: usize, job: &JobId) -> Option<&str> {
        let has_request = |runner: &&SeenRunner| {
            let views = runner.status.iter().flat_map(|status| &status.view);
            views.flat_map(|view| &view.requests).any(|request| request.job_id == job.as_str())
                && runner.is_live()
        };
        self.runners_of(list).iter().find(has_request).map(|runner| runner.host.as_str())
    }

    fn runners_of(&self, list: usize) -> &[SeenRunner] {
        self.runners[list].get_or_init(|| runner_status::runners(self.pool, &self.lists[list].user, None))
    }

    /// What the job waits for, unless it is only room.
    fn obstacle(&self, entry: &Entry, user: &str, short: &str) -> Option<String> {
        let limit = self.pool.settings.limits.gpus_per_user;
        let exceeded_limit =
            limit.and_then(|most| self.holdings.exceeds(user, entry.ticket.needs.counted_gpus(), most));
        let (circumstances, now) =
            (Circumstances { exceeded_limit, ..entry.circumstances() }, Timestamp::now());
        Some(match Eligibility::of(&entry.ticket, circumstances, now) {
            Eligibility::Ready => {
                let lack = entry.backoff_until.and_then(|_| lack_of_hosts(self.pool, &entry.ticket.needs))?;
                format!("{lack}; to move it: gpudibs update {short} --host HOST")
            }
            Eligibility::Never(end) => format!("is about to be skipped: {}", end.reason.unwrap_or_default()),
            Eligibility::Waits(Wait::OnHold) => format!("on hold, until `gpudibs release {short}`"),
            Eligibility::Waits(Wait::Dependencies { first: Dependency { job, must_complete }, others }) => {
                let more = if others == 0 { String::new() } else { format!(", and for {others} more") };
                format!(
                    "waits for {} {} to {}{more}",
                    job.name(),
                    job.short(),
                    if must_complete { "complete" } else { "end" }
                )
            }
            Eligibility::Waits(Wait::NotBefore(time)) => {
                match (entry.id.number, format_elapsed(time.since(now))) {
                    (1, left) => format!("starts no earlier than {}, in {left}", clock::moment(time)),
                    (_, left) => format!("its last attempt failed; the next may start in {left}"),
                }
            }
            Eligibility::Waits(wait) => describe_wait(&wait),
        })
    }

    fn runner(&self, user: &str, host: &str) -> Option<&SeenRunner> {
        let at = self.lists.iter().position(|list| list.user == user)?;
        self.runners_of(at).iter().filter(|runner| runner.host == host).max_by_key(|runner| runner.seen_at)
    }

    fn refusal(&self, user: &str, host: &str, id: &AttemptId) -> Option<&String> {
        self.runner(user, host)?
            .status
            .as_ref()?
            .refused
            .iter()
            .find(|(other, _)| other == id)
            .map(|(_, why)| why)
    }

    /// What each host lacks, as the user's runner there last saw it. No host is asked.
    fn lacks(&self, user: &str, spec: &Spec) -> Lacks {
        let needs = &spec.needs;
        let hints = Hints::load(self.pool);
        let rules = hints.rules(&self.pool.settings);
        let criteria = Criteria::new(needs, &rules).by(gpudibs_pool::asker(user, spec.time_limit()));
        let lack = |host: &gpudibs_pool::Host| match self
            .runner(user, &host.name)
            .map(|runner| (runner, runner.status.as_ref()))
        {
            _ if !host.enabled => host.disabled_reason(),
            Some((runner, Some(status))) if runner.is_live() => {
                let fault = status.fault.clone().or(status.probe_fault.clone().filter(|_| needs.gpus > 0));
                fault
                    .or_else(|| {
                        let kept = status
                            .reserved_for
                            .as_ref()
                            .filter(|_| needs.counted_gpus() == 1)
                            .map(|(id, _)| format!("; free cards are kept for job {}", id.job.short()));
                        Some(shortage(status.view.as_ref()?, criteria) + &kept.unwrap_or_default())
                    })
                    .unwrap_or("being probed".into())
            }
            Some((runner, _)) => {
                format!("its runner was last seen {} ago", format_elapsed(runner.seen_at.age()))
            }
            None => match hints.view(host).filter(|view| !view.could_ever_fit(criteria)) {
                Some(view) => {
                    view.lack(criteria).map_or("has too few suitable GPUs".into(), |lack| lack.to_string())
                }
                None if hints.last_failure(&host.name).is_some() => "did not answer when last asked".into(),
                None => "has no runner yet".into(),
            },
        };
        self.pool
            .settings
            .hosts
            .iter()
            .filter(|host| host.takes(needs))
            .map(|host| (host.name.clone(), lack(host)))
            .collect()
    }
}

/// Why the pool has no host that a job with these needs may use, if it has none.
fn lack_of_hosts(pool: &Pool, needs: &Needs) -> Option<String> {
    if pool.settings.hosts.iter().any(|host| host.takes(needs)) {
        return None;
    }
    Some(match &needs.hosts[..] {
        [] => "every host that it may use has left the pool".into(),
        [host] => format!("its host {host} has left the pool"),
        named => format!(
            "its hosts {} have left the pool",
            hosts::fold(named.iter().map(String::as_str)).join(",")
        ),
    })
}

fn ordinal(number: usize) -> String {
    let suffix = match (number % 100, number % 10) {
        (11..=13, _) | (_, 0 | 4..) => "th",
        (_, 1) => "st",
        (_, 2) => "nd",
        _ => "rd",
    };
    format!("{number}{suffix}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn places_are_spelt_as_in_english() {
        assert_eq!(
            [2, 3, 4, 11, 21, 112].map(super::ordinal),
            ["2nd", "3rd", "4th", "11th", "21st", "112th"]
        );
    }
}
