//! Working out whose turn it is on this host, from the files.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gpudibs_jobs::{
    Attempt, AttemptId, Circumstances, DependencyCheck, Eligibility, Holdings, Ticket, Tickets, Waitlist,
    last_start,
};
use gpudibs_policy::{
    Contender, Criteria, Gpu, HostState, HostView, Plan, Reservation, Rules, Turn, plan, reserving_host,
};
use gpudibs_pool::{Pool, Result, Timestamp, account};

use crate::runner_registry;
use crate::runner_status::{self, ReservedFor, RunnerStatus, SeenRunner};

/// How long another user's runner gets to take its turn. It may have to wake a card first.
const TURN: Duration = Duration::from_secs(5);
/// How long a user who let a turn lapse is passed over, unless they start something.
const PASSED_OVER: Duration = Duration::from_secs(60);
/// How long a job that its own runner has refused is left out of another's plan.
const ASIDE: Duration = Duration::from_secs(10);
/// How many plans may fail on a job that is not really waiting, before the runner goes on with other work.
const MOST_TRIES: usize = 50;

pub struct HostScheduler {
    host: String,
    /// The job that is being submitted. It is not checked against its folder, which in a dry run does not exist.
    pub newcomer: Option<AttemptId>,
    /// Each user's waiting jobs. The caller's own list comes first.
    pub lists: Vec<Waitlist>,
    /// For each other user whose turn it is: since when, and their last start at that time.
    turns: HashMap<String, (Instant, i64)>,
    /// What each user's runners on all hosts showed lately.
    runners: HashMap<String, (Instant, Vec<SeenRunner>)>,
    pub reserved_for: Option<ReservedFor>,
    /// Own attempts that cannot start here, with why.
    pub refused: Vec<(AttemptId, String)>,
    /// Own tickets that may have outlived their purpose.
    pub suspects: Vec<AttemptId>,
    reviews: usize,
    /// The host's view, and the edition and count of ready jobs of the caller's list, when nothing could start and no
    /// other user was the cause. While these stay the same, so does the decision.
    at_rest: Option<(HostView, u64, usize)>,
}

#[derive(Default)]
pub struct Decision {
    /// The caller's jobs to start, each as its position in the caller's list and its cards.
    pub starts: Vec<(usize, Vec<Gpu>)>,
    /// Another look is due soon, as when another user has a turn that they may let lapse.
    pub yields: bool,
    /// The first job that is given cards or keeps them, with its user.
    pub first: Option<(String, AttemptId)>,
}

/// What the caller knows of this host.
#[derive(Clone, Copy)]
pub struct SchedulerInput<'a> {
    pub view: &'a HostView,
    pub rules: &'a Rules,
    /// The UUIDs of cards that the caller is about to lock.
    pub claimed: &'a [String],
}

impl HostScheduler {
    pub fn new(host: &str) -> HostScheduler {
        HostScheduler {
            host: host.into(),
            newcomer: None,
            lists: vec![Waitlist::new(&account::my_name())],
            turns: HashMap::new(),
            runners: HashMap::new(),
            reserved_for: None,
            refused: Vec::new(),
            suspects: Vec::new(),
            reviews: 0,
            at_rest: None,
        }
    }

    pub fn mine(&mut self) -> &mut Waitlist {
        &mut self.lists[0]
    }

    pub fn mark_conditions_stale(&mut self) {
        self.lists.iter_mut().for_each(|list| list.conditions_are_stale = true);
    }

    /// Marks the caller's list as stale, and picks one more ticket to be checked against its job.
    pub fn review(&mut self) {
        self.reviews += 1;
        self.lists[0].mark_stale();
        let entries = &self.lists[0].entries;
        self.suspects.extend(entries.get(self.reviews % entries.len().max(1)).map(|entry| entry.id.clone()));
    }

    pub fn decide(&mut self, pool: &Pool, input: SchedulerInput) -> Result<Decision> {
        let (now, mine) = (Instant::now(), &self.lists[0].entries);
        self.refused.retain(|(id, _)| mine.iter().any(|entry| entry.id == *id));
        let entries = self.lists.iter_mut().flat_map(|list| &mut list.entries);
        entries.for_each(|entry| entry.backoff_until = entry.backoff_until.filter(|&until| until > now));
        let (time, mine) = (Timestamp::now(), &self.lists[0]);
        let facts = (
            input.view.clone(),
            mine.edition,
            mine.entries.iter().filter(|entry| entry.is_ready(time)).count(),
        );
        let is_full = input.view.cards.iter().all(|card| card.hold.is_some()) && input.view.free_cores == 0;
        let may_reserve = || self.reserved_for.is_some() || mine.wants_several_gpus();
        if self.at_rest.as_ref() == Some(&facts) || (is_full && !may_reserve()) {
            return Ok(self.nothing_to_start());
        }
        self.at_rest = None;
        let mut holdings = pool.settings.limits.gpus_per_user.map(|_| Holdings::look(pool)).transpose()?;

        // Other users' jobs can only take cards away. If the caller gets none alone, their lists need not be read.
        let alone = self.plan(pool, input, &[0], &mut holdings, self.reserved_for.clone());
        if alone.starts.is_empty() && alone.reservation.is_none() && alone.drain.is_none() {
            (self.reserved_for, self.at_rest) = (None, Some(facts));
            return Ok(self.nothing_to_start());
        }
        let has_idle_card =
            input.view.cards.iter().any(|card| card.hold.is_none() && (card.is_idle() || card.is_taken()));
        let rest = (alone.starts.is_empty() && !has_idle_card).then_some(facts);
        let (users, their_reservations) = self.look_at_others(pool)?;
        if users.len() > 1 && holdings.is_none() {
            holdings = Some(Holdings::look(pool)?);
        }
        // If there are two reservations on one host, every runner takes the older.
        let reservation = self
            .reserved_for
            .clone()
            .into_iter()
            .chain(their_reservations)
            .min_by_key(|(id, since)| (*since, id.clone()));
        let (mut tries, mut alone) = (0..MOST_TRIES, Some(alone).filter(|_| users.len() == 1));
        let plan = loop {
            if tries.next().is_none() {
                return Ok(Decision { yields: true, ..Decision::default() });
            }
            let plan = alone
                .take()
                .unwrap_or_else(|| self.plan(pool, input, &users, &mut holdings, reservation.clone()));
            let turns = plan
                .starts
                .iter()
                .map(|(turn, _)| *turn)
                .chain(plan.reservation.map(|reservation| reservation.turn))
                .chain(plan.drain);
            if turns
                .collect::<Vec<_>>()
                .into_iter()
                .all(|turn| self.confirm(pool, users[turn.user], turn.key))
                && users.iter().enumerate().all(|(user, &at)| {
                    let keys = Vec::from_iter(
                        plan.starts.iter().filter(|(turn, _)| turn.user == user).map(|(turn, _)| turn.key),
                    );
                    keys.is_empty() || self.lists[at].keep_within_limits(&keys)
                })
            {
                break plan;
            }
        };

        self.at_rest = rest.filter(|_| plan.starts.is_empty());
        let id_of = |turn: Turn| self.lists[users[turn.user]].entries[turn.key].id.clone();
        let user_of = |turn: Turn| self.lists[users[turn.user]].user.clone();
        self.reserved_for = plan
            .reservation
            .filter(|reservation| reservation.turn.user == 0)
            .map(|reservation| (id_of(reservation.turn), reservation.since));
        let first = plan
            .starts
            .first()
            .map(|(turn, _)| *turn)
            .or(plan.reservation.map(|reservation| reservation.turn))
            .or(plan.drain)
            .map(|turn| (user_of(turn), id_of(turn)));
        let (mine, theirs): (Vec<_>, Vec<_>) = plan.starts.into_iter().partition(|(turn, _)| turn.user == 0);
        let theirs: Vec<String> = theirs.into_iter().map(|(turn, _)| user_of(turn)).collect();
        self.turns.retain(|user, (since, _)| theirs.contains(user) || since.elapsed() > TURN);
        for user in &theirs {
            self.turns.entry(user.clone()).or_insert_with(|| (now, last_start(pool, user)));
        }
        Ok(Decision {
            starts: mine.into_iter().map(|(turn, gpus)| (turn.key, gpus)).collect(),
            yields: !theirs.is_empty(),
            first,
        })
    }

    /// The decision that nobody has a turn. Users who let their turn lapse are still passed over.
    fn nothing_to_start(&mut self) -> Decision {
        self.turns.retain(|_, (since, _)| since.elapsed() > TURN);
        Decision::default()
    }

    /// `users` are the positions of the lists that take part.
    fn plan(
        &mut self,
        pool: &Pool,
        input: SchedulerInput,
        users: &[usize],
        holdings: &mut Option<Holdings>,
        reservation: Option<ReservedFor>,
    ) -> Plan {
        let (now, lists, host) = (Timestamp::now(), &self.lists, self.host.as_str());
        if let Some(holdings) = holdings {
            input.claimed.iter().for_each(|uuid| holdings.add_mine(uuid));
        }
        // The times of the last starts are needed only to order users, and to date a reservation.
        let needs_starts = users.len() > 1 || lists[0].wants_several_gpus();
        let here = pool.settings.host(host);
        let contender = |&at: &usize| Contender {
            user: &lists[at].user,
            holds: holdings.as_ref().map_or(0, |holdings| holdings.of(&lists[at].user)),
            last_start: if needs_starts { last_start(pool, &lists[at].user) } else { 0 },
            jobs: lists[at].ready(now).into_iter().filter(|job| here.takes(job.needs)).collect(),
        };
        let contenders: Vec<Contender> = users.iter().map(contender).collect();
        let reservation = reservation.and_then(|(id, since)| {
            let key_in = |at: usize| lists[at].entries.iter().position(|entry| entry.id == id);
            users
                .iter()
                .enumerate()
                .find_map(|(user, &at)| Some(Reservation { turn: Turn { user, key: key_in(at)? }, since }))
        });
        let settings = &pool.settings;
        let state = HostState {
            host,
            view: input.view,
            rules: input.rules,
            now: now.micros(),
            grace: settings.jobs.kill_grace,
            gpus_per_user: settings.limits.gpus_per_user,
            reservation,
        };
        plan(state, &contenders, |turn, criteria: Criteria| {
            let list = &lists[users[turn.user]];
            let look = || (Instant::now(), runner_status::runners(pool, &list.user, None));
            let seen = self.runners.entry(list.user.clone()).or_insert_with(look);
            if seen.0.elapsed() > Duration::from_secs(1) {
                *seen = look();
            }
            let elsewhere =
                seen.1.iter().filter(|runner| runner.host != host && runner.is_live()).filter_map(|runner| {
                    settings.host(&runner.host).takes(criteria.needs).then_some(())?;
                    let refuses = |status: &RunnerStatus| {
                        status.refused.iter().any(|(id, _)| *id == list.entries[turn.key].id)
                    };
                    let status =
                        runner.status.as_ref().filter(|status| status.fault.is_none() && !refuses(status))?;
                    Some((
                        runner.host.as_str(),
                        status.view.as_ref()?,
                        status.reserved_for.as_ref().is_some_and(|(id, _)| *id == list.entries[turn.key].id),
                    ))
                });
            let here = (host, input.view, reservation.is_some_and(|reservation| reservation.turn == turn));
            reserving_host(elsewhere.chain([here]), criteria) == Some(host)
        })
    }

    /// Brings up to date the lists of the users who have a live runner here. Returns the positions of the lists that
    /// take part, the caller's first, and the reservations that their runners show.
    pub fn look_at_others(&mut self, pool: &Pool) -> Result<(Vec<usize>, Vec<ReservedFor>)> {
        let (me, present) = (account::my_name(), runner_registry::neighbours(pool, &self.host)?);
        self.lists.retain(|list| list.user == me || present.contains_key(&list.user));
        self.turns.retain(|user, (since, started)| {
            since.elapsed() < PASSED_OVER && last_start(pool, user) == *started
        });

        let (mut users, mut reserved_for) = (vec![0], Vec::new());
        for (user, statuses) in present
            .iter()
            .filter(|(user, _)| self.turns.get(*user).is_none_or(|(since, _)| since.elapsed() <= TURN))
        {
            let at = self.lists.iter().position(|list| list.user == *user).unwrap_or_else(|| {
                self.lists.push(Waitlist::new(user));
                self.lists.len() - 1
            });
            let list = &mut self.lists[at];
            list.catch_up(pool, true);
            list.list_if_due(pool);
            list.check_conditions(pool)?;
            for (id, _) in statuses.iter().flat_map(|status| &status.refused) {
                list.find(id)
                    .into_iter()
                    .for_each(|entry| entry.backoff_until = Some(Instant::now() + ASIDE));
            }
            reserved_for.extend(statuses.iter().filter_map(|status| status.reserved_for.clone()));
            users.push(at);
        }
        Ok((users, reserved_for))
    }

    /// Looks at the job itself before cards are set aside for it. If it is not really waiting, or
    /// cannot run here, it is left out of the next plan.
    fn confirm(&mut self, pool: &Pool, list: usize, key: usize) -> bool {
        let (user, entry) = (&self.lists[list].user, &self.lists[list].entries[key]);
        if self.newcomer.as_ref() == Some(&entry.id) {
            return true;
        }
        let checks_workdir = list == 0 && !entry.ticket.workdir_seen_by.contains(&self.host);
        let (id, confirmation) = (entry.id.clone(), Confirmation::of(pool, user, &entry.id, checks_workdir));
        let entry = &mut self.lists[list].entries[key];
        match confirmation.unwrap_or_else(|error| Confirmation::Unfit(error.to_string())) {
            Confirmation::Ready => return true,
            Confirmation::NotYet(ticket) => {
                entry.ticket = *ticket;
                self.lists[list].conditions_are_stale = true;
            }
            Confirmation::Unfit(why) if list == 0 => self.back_off(&id, Some(why)),
            Confirmation::Unfit(_) => entry.back_off(),
            Confirmation::Missing => {
                entry.back_off();
                self.suspects.extend((list == 0).then_some(id));
            }
            Confirmation::Claimed => {
                entry.is_claimed = true;
                self.suspects.extend((list == 0).then_some(id));
            }
        }
        false
    }
}

/// What a fresh look says of an attempt that its list has as ready.
enum Confirmation {
    Ready,
    /// It has been put on hold, or a job that it depends on has been retried.
    NotYet(Box<Ticket>),
    Unfit(String),
    Claimed,
    Missing,
}

impl Confirmation {
    fn of(pool: &Pool, user: &str, id: &AttemptId, checks_workdir: bool) -> Result<Confirmation> {
        let jobs = pool.jobs()?;
        let Some(attempt) = Attempt::open(&jobs, id)?.filter(|attempt| attempt.user() == user) else {
            return Ok(Confirmation::Missing);
        };
        if let Some(mut ticket) =
            Tickets::of(pool, user)?.map(|tickets| tickets.read(id)).transpose()?.flatten()
        {
            let failed_dependency = DependencyCheck::new(pool, &jobs).remove_met(&mut ticket.after);
            let circumstances = Circumstances { failed_dependency, ..Circumstances::default() };
            if Eligibility::of(&ticket, circumstances, Timestamp::now()) != Eligibility::Ready {
                return Ok(Confirmation::NotYet(ticket.into()));
            }
        }
        if attempt.has_claim()? {
            return Ok(Confirmation::Claimed);
        }
        let seen = if checks_workdir { attempt.spec()?.workdir.check_here() } else { Ok(()) };
        Ok(seen.map_or_else(|error| Confirmation::Unfit(error.to_string()), |()| Confirmation::Ready))
    }
}
