//! Why a job waits: for its conditions, for its turn, or for what each host lacks.

use std::cell::LazyCell;

use gpudibs_jobs::{AttemptId, Circumstances, Dependency, Eligibility, Entry, JobId, Spec, Wait};
use gpudibs_policy::{Criteria, Needs, shortage};
use gpudibs_pool::duration::format_elapsed;
use gpudibs_pool::{Error, Hints, Timestamp};
use gpudibs_queue::runner_status::{self, SeenRunner};

use super::start_times;
use super::waiting::{Queue, lack_of_hosts};
use crate::clock;
use crate::context::Context;
use crate::job::{Job, Note, describe_wait, describe_wait_for_victims};

/// Each host's name, with what it lacks.
type Lacks = Vec<(String, String)>;

/// The user, the needs and the time limit: all that a job's [`Lacks`] depend on.
type Asked = (String, Needs, Option<u64>);

pub fn explain(context: &Context, jobs: &mut [&mut Job], with_starts: bool) {
    let queue = LazyCell::new(|| Queue::read(context, None));
    let starts = LazyCell::new(|| start_times::estimate(&queue));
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
            let is_current = |(host, _): &&(String, String)| !queue.still_shows(&user, host, &job.attempt.id);
            note.hosts = lacks.iter().filter(is_current).map(lack).collect();
        }
        let may_start = with_starts && note.ticket.is_some_and(|(_, is_held)| !is_held);
        note.latest_start = may_start.then(|| (*starts).get(&job.attempt.id).copied()).flatten();
        job.note = Some(note);
    }
}

impl Queue<'_> {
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

    /// Whether the runner's status of the host is from before the job's last attempt left its cards there.
    fn still_shows(&self, user: &str, host: &str, id: &AttemptId) -> bool {
        let cards = || Some(&self.runner(user, host)?.status.as_ref()?.view.as_ref()?.cards);
        id.number > 1 && cards().is_some_and(|cards| cards.iter().any(|card| card.has_job(id.job.as_str())))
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
