//! The other users who have a runner on this host, and whether they take their turns.
//!
//! Users are ordered by what they hold and by their last starts, so a plan reads only the tickets of those it comes to.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use gpudibs_jobs::{Entry, Waitlist, last_start};
use gpudibs_policy::{HostView, YieldRequest};
use gpudibs_pool::{Pool, Result, account};

use crate::runner_registry::{self, Registered};
use crate::runner_status::{ReservedFor, RunnerStatus, live_status};

/// How long another user's runner gets to take its turn. It may have to wake a card first.
const TURN: Duration = Duration::from_secs(5);
/// How long a user who let a turn lapse is passed over, unless they start something.
const PASSED_OVER: Duration = Duration::from_secs(60);
/// How long a job that its own runner has refused is left out of another's plan.
const ASIDE: Duration = Duration::from_secs(10);
/// How long a list stays in memory without being used.
const REMEMBERED: Duration = Duration::from_secs(60);
/// Two runners that each take it to be the other's turn must not call each other without pause.
const BETWEEN_CALLS: Duration = Duration::from_secs(1);

pub struct Neighbour {
    pub last_start: i64,
    pub list: Waitlist,
    /// Whether `list` has been brought up to date since the last look at the runners.
    pub is_read: bool,
    read_at: Instant,
    runners: Vec<Registered>,
    /// Of those runners that live and report no fault, once they have been read.
    statuses: Option<Vec<RunnerStatus>>,
}

/// Since when something holds for a user, and their last start at that time. Another start of theirs ends it.
type Since = (Instant, i64);

#[derive(Default)]
pub struct Neighbours {
    /// Those who take part in the next plan.
    pub present: Vec<Neighbour>,
    turns: HashMap<String, Since>,
    calls: HashMap<String, Since>,
    /// A runner of an earlier release is among them. It calls nobody, and knows others only by their heartbeats.
    pub has_old_runner: bool,
}

impl Neighbours {
    /// Finds who has a runner here: one user, or all. A status is read only if it may show a reservation.
    pub fn look(&mut self, pool: &Pool, host: &str, only: Option<&str>) -> Result<()> {
        let (me, mut found) = (account::my_name(), BTreeMap::<String, Vec<Registered>>::new());
        let runners = runner_registry::all(pool, host)?;
        let own_helper = runners.iter().find(|runner| runner.user == me).map(|runner| runner.helper.clone());
        for runner in
            runners.into_iter().filter(|it| it.user != me && only.is_none_or(|only| only == it.user))
        {
            found.entry(runner.user.clone()).or_default().push(runner);
        }
        let remembered = self.present.drain(..).filter(|known| known.read_at.elapsed() < REMEMBERED);
        let mut remembered: HashMap<_, _> =
            remembered.map(|it| (it.list.user.clone(), (it.list, it.read_at))).collect();
        self.turns.retain(|_, (since, _)| since.elapsed() < PASSED_OVER);
        self.calls.retain(|_, (since, _)| since.elapsed() < BETWEEN_CALLS);
        self.has_old_runner &= only.is_some();
        for (user, runners) in found {
            let last_start = last_start(pool, &user);
            for marks in [&mut self.turns, &mut self.calls] {
                if marks.get(&user).is_some_and(|(_, then)| *then != last_start) {
                    marks.remove(&user);
                }
            }
            if self.turns.get(&user).is_some_and(|(since, _)| since.elapsed() > TURN) {
                continue;
            }
            // A runner of another release may not show its reservation in the registry.
            let may_reserve = runners.iter().any(|it| it.reserves || Some(&it.helper) != own_helper.as_ref());
            let (list, read_at) =
                remembered.remove(&user).unwrap_or_else(|| (Waitlist::on(host, &user), Instant::now()));
            let mut neighbour =
                Neighbour { last_start, list, is_read: false, read_at, runners, statuses: None };
            if may_reserve {
                neighbour.read_statuses(pool, host);
            }
            self.has_old_runner |= neighbour.statuses().iter().any(RunnerStatus::is_old);
            self.present.push(neighbour);
        }
        Ok(())
    }

    /// Each reservation that their runners show, with its user.
    pub fn reservations(&self) -> impl Iterator<Item = (&str, &ReservedFor)> {
        self.present.iter().flat_map(|neighbour| {
            neighbour
                .statuses()
                .iter()
                .filter_map(|status| Some((neighbour.list.user.as_str(), status.reserved_for.as_ref()?)))
        })
    }

    /// Adds to the view which cards rest for them.
    pub fn add_rests(&self, view: &mut HostView) {
        for neighbour in &self.present {
            for theirs in
                neighbour.statuses().iter().flat_map(|status| &status.view).flat_map(|view| &view.cards)
            {
                let rests = theirs.rests.iter().filter(|rest| rest.user == neighbour.list.user).cloned();
                let card = view.cards.iter_mut().find(|card| card.gpu.uuid == theirs.gpu.uuid);
                card.into_iter().zip(rests).for_each(|(card, rest)| card.rests.push(rest));
            }
        }
    }

    /// Leaves out of the next plan those of their jobs that wait for victims to go.
    pub fn note_askers(&mut self, requests: &[YieldRequest]) {
        for request in requests.iter().filter(|request| !request.spans_hosts) {
            let lists =
                self.present.iter_mut().map(|it| &mut it.list).filter(|list| list.user == request.user);
            let entries = lists.flat_map(|list| &mut list.entries);
            entries.filter(|entry| entry.id.job.as_str() == request.job_id).for_each(Entry::await_victims);
        }
    }

    /// Notes whose turn it is, by their positions. A turn that has lapsed stays on record.
    pub fn note_turns(&mut self, positions: &[usize]) {
        let users = HashMap::<_, _>::from_iter(
            positions.iter().map(|&at| (&self.present[at].list.user, self.present[at].last_start)),
        );
        self.turns.retain(|user, (since, _)| users.contains_key(user) || since.elapsed() > TURN);
        for (user, last_start) in users {
            self.turns.entry(user.clone()).or_insert_with(|| (Instant::now(), last_start));
        }
    }

    /// Returns the user at this position, who is to be called, unless that has just been done.
    pub fn note_call(&mut self, at: usize) -> Option<String> {
        let Neighbour { list, last_start, .. } = &self.present[at];
        let is_due = !self.calls.contains_key(&list.user);
        self.calls.entry(list.user.clone()).or_insert_with(|| (Instant::now(), *last_start));
        is_due.then(|| list.user.clone())
    }
}

impl Neighbour {
    /// A user without a runner at work has no jobs here.
    pub fn read(&mut self, pool: &Pool, host: &str) -> Result<()> {
        self.read_statuses(pool, host);
        if self.statuses().is_empty() {
            (self.is_read, self.list) = (true, Waitlist::on(host, &self.list.user));
            return Ok(());
        }
        (self.is_read, self.read_at, self.list.conditions_are_stale) = (true, Instant::now(), true);
        self.list.end_backoffs();
        self.list.catch_up(pool, true);
        self.list.list_if_due(pool);
        self.list.check_conditions(pool)?;
        for (id, _) in self.statuses.iter().flatten().flat_map(|status| &status.refused) {
            self.list
                .find(id)
                .into_iter()
                .for_each(|entry| entry.backoff_until = Some(Instant::now() + ASIDE));
        }
        Ok(())
    }

    pub fn statuses(&self) -> &[RunnerStatus] {
        self.statuses.as_deref().unwrap_or_default()
    }

    fn read_statuses(&mut self, pool: &Pool, host: &str) {
        let live =
            self.runners.iter().filter_map(|runner| live_status(pool, &runner.user, host, &runner.helper));
        self.statuses.get_or_insert_with(|| live.filter(|status| status.fault.is_none()).collect());
    }
}
