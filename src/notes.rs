//! What there is to say about a job that has not ended: why it waits, or what is amiss with it.

use std::cell::{LazyCell, OnceCell};
use std::collections::{BTreeMap, HashMap};

use gpudibs_jobs::index::{self, Sign};
use gpudibs_jobs::{AttemptId, Dependency, Entry, Holdings, Spec, Waitlist, last_start};
use gpudibs_policy::{Contender, Criteria, Needs, gigabytes, line, shortage};
use gpudibs_pool::duration::format_elapsed;
use gpudibs_pool::{Backend, Error, Hints, Pool, Timestamp, account};
use gpudibs_remote::queue::presence::{self, Runner};

use crate::job::{Flag, Job, Note};
use crate::{clock, output, publish, slurm};

/// Each host's name, with what it lacks.
type Lacks = Vec<(String, String)>;
/// All on which that depends: the user, the needs and the time limit.
type Asked = (String, Needs, Option<u64>);

pub fn add_to(pool: &Pool, jobs: &mut [Job]) {
    let queue = LazyCell::new(|| Queue::read(pool));
    let (mut signs, is_slurm) = (BTreeMap::new(), pool.settings.backend == Backend::Slurm);
    let mut last_lacks: Option<(Asked, Lacks)> = None;
    for job in jobs.iter_mut().filter(|job| !job.is_finished()) {
        let user = job.attempt.user();
        if job.state.run().is_some() {
            let signs =
                signs.entry(user).or_insert_with_key(|user| index::signs(pool, user).unwrap_or_default());
            let (flags, mut remarks): (Vec<_>, Vec<_>) = flags(pool, job).into_iter().unzip();
            remarks.extend(silence(job, signs));
            remarks.extend(job.outstanding());
            job.note =
                (!remarks.is_empty()).then(|| Note { why: remarks.join("; "), flags, ..Note::default() });
            continue;
        }
        if is_slurm {
            continue;
        }
        let (mut note, needs_room) = queue.explain(job);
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
    slurm::explain(pool, jobs.iter_mut().filter(|job| is_slurm && !job.is_finished()));
}

fn flags(pool: &Pool, job: &Job) -> Vec<(Flag, String)> {
    let (usage, mut flags) = (job.usage().unwrap_or_default(), Vec::new());
    let cards = |indices: &[u32]| {
        let list = indices.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        format!("{} {list}", if indices.len() == 1 { "GPU" } else { "GPUs" })
    };
    if !usage.strays.is_empty() {
        flags.push((Flag::Stray, format!("also runs on {}, which it was not given", cards(&usage.strays))));
    }
    if let Some((used, share)) =
        usage.memory_now_mb.zip(job.spec.needs.share_mb).filter(|(used, share)| used > share)
    {
        flags.push((
            Flag::AboveShare,
            format!("uses {}, above its share of {}", gigabytes(used), gigabytes(share)),
        ));
    }
    let (idle, lengths): (Vec<_>, Vec<_>) = usage.idle_cards(pool.settings.jobs.idle_after).unzip();
    if let Some(length) = lengths.into_iter().min() {
        flags.push((Flag::Idle, format!("{} idle for {}", cards(&idle), format_elapsed(length))));
    }
    flags
}

/// An unreachable host proves nothing, so its jobs keep their state, and say this.
fn silence(job: &Job, signs: &[(Sign, Timestamp)]) -> Option<String> {
    let host = &job.state.run()?.host;
    let age = signs
        .iter()
        .filter(|(sign, _)| sign.attempt == job.attempt.id)
        .map(|(_, shown)| shown.age())
        .min()?;
    (age > index::STALE)
        .then(|| format!("last sign of life from its supervisor on {host}: {} ago", format_elapsed(age)))
}

/// Everyone's tickets, in the order that the runners follow.
struct Queue<'a> {
    pool: &'a Pool,
    lists: Vec<Waitlist>,
    /// For each ticket: its list and its position there.
    tickets: HashMap<AttemptId, (usize, usize)>,
    places: HashMap<(usize, usize), usize>,
    holdings: Holdings,
    runners: Vec<OnceCell<Vec<Runner>>>,
}

impl<'a> Queue<'a> {
    fn read(pool: &'a Pool) -> Queue<'a> {
        let users = pool.users().and_then(|users| users.names()).unwrap_or_default();
        let mut lists: Vec<Waitlist> = users.iter().map(|user| Waitlist::read(pool, user)).collect();
        let (holdings, now) = (Holdings::look(pool).unwrap_or_default(), Timestamp::now());
        for list in &mut lists {
            let _ = list.check_conditions(pool);
            // A running job keeps its ticket if it may be retried.
            let running = index::signs(pool, &list.user)
                .unwrap_or_default()
                .into_iter()
                .filter(|(sign, _)| sign.host.is_some());
            let running: Vec<AttemptId> = running.map(|(sign, _)| sign.attempt).collect();
            list.entries.retain(|entry| !running.contains(&entry.id));
            if list.user == account::my_name() {
                list.damaged.values().for_each(|(_, error)| output::warn(error.to_string()));
            }
        }
        let contenders: Vec<Contender> = lists
            .iter()
            .map(|list| Contender {
                user: &list.user,
                holds: holdings.of(&list.user),
                last_start: last_start(pool, &list.user),
                jobs: list.ready(now),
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

    /// With whether the job lacks only room.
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
        match (self.obstacle(entry, &user, short), self.places.get(&(list, key))) {
            (Some(why), _) => (note(why), false),
            (None, Some(1) | None) => (note("next in line".into()), true),
            (None, Some(&place)) => (note(format!("{} in line", ordinal(place))), true),
        }
    }

    fn obstacle(&self, entry: &Entry, user: &str, short: &str) -> Option<String> {
        let ticket = &entry.ticket;
        if ticket.held {
            return Some(format!("on hold, until `gpudibs release {short}`"));
        }
        if let [Dependency { job, must_complete }, more @ ..] = &ticket.after[..] {
            let more = if more.is_empty() { String::new() } else { format!(", and for {} more", more.len()) };
            return Some(format!(
                "waits for {} {} to {}{more}",
                job.name(),
                job.short(),
                if *must_complete { "complete" } else { "end" }
            ));
        }
        if let Some(time) = ticket.not_before.filter(|&time| time > Timestamp::now()) {
            let left = format_elapsed(time.since(Timestamp::now()));
            return Some(match entry.id.number {
                1 => format!("starts no earlier than {}, in {left}", clock::moment(time)),
                _ => format!("its last attempt failed; the next may start in {left}"),
            });
        }
        if let Some((_, most)) = ticket.throttle.as_ref().filter(|_| entry.is_throttled) {
            return Some(publish::throttled(*most));
        }
        self.holdings.exceeds(user, ticket.needs.gpus, self.pool.settings.limits.gpus_per_user?)
    }

    fn runner(&self, user: &str, host: &str) -> Option<&Runner> {
        let at = self.lists.iter().position(|list| list.user == user)?;
        let runners = self.runners[at].get_or_init(|| presence::runners(self.pool, user, None));
        runners.iter().filter(|runner| runner.host == host).max_by_key(|runner| runner.seen_at)
    }

    fn refusal(&self, user: &str, host: &str, id: &AttemptId) -> Option<&String> {
        self.runner(user, host)?
            .notice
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
            .map(|runner| (runner, runner.notice.as_ref()))
        {
            _ if !host.enabled => host.disabled_reason(),
            Some((runner, Some(notice))) if runner.is_live() => {
                let fault = notice.fault.clone().or(notice.probe_fault.clone().filter(|_| needs.gpus > 0));
                fault
                    .or_else(|| Some(shortage(notice.view.as_ref()?, criteria)))
                    .unwrap_or("being probed".into())
            }
            Some((runner, _)) => {
                format!("its runner was last seen {} ago", format_elapsed(runner.seen_at.age()))
            }
            None => match hints.view(host).filter(|view| !view.could_ever_fit(criteria)) {
                Some(_) => "has too few suitable GPUs".into(),
                None if hints.lapse(&host.name).is_some() => "did not answer when last asked".into(),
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
