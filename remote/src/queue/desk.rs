//! Working out whose turn it is on this host, from the files.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, AttemptId, Fates, Holdings, Ticket, Tickets, Waitlist, last_start};
use gpudibs_policy::{
    Board, Contender, Criteria, Gpu, HostView, Keep, Plan, Rules, Turn, keeping_host, plan,
};
use gpudibs_pool::{Pool, Result, Timestamp, account};

use super::presence::{self, Keeping, Notice, Runner};
use super::roll;

/// How long another user's runner gets to take its turn. It may have to wake a card first.
const TURN: Duration = Duration::from_secs(5);
/// How long a user who let a turn lapse is passed over, unless they start something.
const PASSED_OVER: Duration = Duration::from_secs(60);
/// How long a job that its own runner has refused is left out of another's plan.
const ASIDE: Duration = Duration::from_secs(10);
/// How many jobs may turn out not to be waiting before the runner sees to other things.
const MOST_TRIES: usize = 50;

pub struct Desk {
    host: String,
    /// A job that is only asking, and in a dry run does not even exist.
    pub newcomer: Option<AttemptId>,
    /// The caller's own comes first.
    pub lists: Vec<Waitlist>,
    /// For each other user whose turn it is: since when, and their last start at that time.
    turns: HashMap<String, (Instant, i64)>,
    /// What each user's runners on all hosts showed lately.
    runners: HashMap<String, (Instant, Vec<Runner>)>,
    pub keeps: Option<Keeping>,
    /// Own attempts that cannot start here, with why.
    pub refused: Vec<(AttemptId, String)>,
    /// Own tickets that may have outlived their purpose.
    pub suspects: Vec<AttemptId>,
    reviews: usize,
    /// The host, the list's edition and its count of ready jobs, when nothing could start and nobody
    /// else was the cause. While those stand, so does the decision.
    at_rest: Option<(HostView, u64, usize)>,
}

#[derive(Default)]
pub struct Decision {
    /// The caller's own, by position in their list.
    pub starts: Vec<(usize, Vec<Gpu>)>,
    /// Another look is due soon, as when another user has a turn that they may let lapse.
    pub yields: bool,
    /// The first job that is given cards or keeps them, with its user.
    pub first: Option<(String, AttemptId)>,
}

/// What the caller knows of this host.
#[derive(Clone, Copy)]
pub struct Outlook<'a> {
    pub view: &'a HostView,
    pub rules: &'a Rules,
    /// The UUIDs of cards that the caller is about to lock.
    pub claimed: &'a [String],
}

impl Desk {
    pub fn new(host: &str) -> Desk {
        Desk {
            host: host.into(),
            newcomer: None,
            lists: vec![Waitlist::new(&account::my_name())],
            turns: HashMap::new(),
            runners: HashMap::new(),
            keeps: None,
            refused: Vec::new(),
            suspects: Vec::new(),
            reviews: 0,
            at_rest: None,
        }
    }

    pub fn mine(&mut self) -> &mut Waitlist {
        &mut self.lists[0]
    }

    pub fn doubt_conditions(&mut self) {
        self.lists.iter_mut().for_each(|list| list.doubts_conditions = true);
    }

    /// Doubts all that it remembers, and has one more ticket checked against its job.
    pub fn review(&mut self) {
        self.reviews += 1;
        self.lists[0].doubt();
        let entries = &self.lists[0].entries;
        self.suspects.extend(entries.get(self.reviews % entries.len().max(1)).map(|entry| entry.id.clone()));
    }

    pub fn decide(&mut self, pool: &Pool, outlook: Outlook) -> Result<Decision> {
        let (now, mine) = (Instant::now(), &self.lists[0].entries);
        self.refused.retain(|(id, _)| mine.iter().any(|entry| entry.id == *id));
        let entries = self.lists.iter_mut().flat_map(|list| &mut list.entries);
        entries.for_each(|entry| entry.aside_until = entry.aside_until.filter(|&until| until > now));
        let (time, mine) = (Timestamp::now(), &self.lists[0]);
        let facts = (
            outlook.view.clone(),
            mine.edition,
            mine.entries.iter().filter(|entry| entry.is_ready(time)).count(),
        );
        let is_full =
            outlook.view.cards.iter().all(|card| card.hold.is_some()) && outlook.view.free_cores == 0;
        let may_keep = || self.keeps.is_some() || mine.wants_several_gpus();
        if self.at_rest.as_ref() == Some(&facts) || (is_full && !may_keep()) {
            return Ok(self.nothing_to_start());
        }
        self.at_rest = None;
        let mut holdings = pool.settings.limits.gpus_per_user.map(|_| Holdings::look(pool)).transpose()?;

        // Others only ever take away, so with nothing to gain alone there is no need to look at them.
        let alone = self.plan(pool, outlook, &[0], &mut holdings, self.keeps.clone());
        if alone.starts.is_empty() && alone.keep.is_none() && alone.drain.is_none() {
            (self.keeps, self.at_rest) = (None, Some(facts));
            return Ok(self.nothing_to_start());
        }
        let has_idle_card =
            outlook.view.cards.iter().any(|card| card.hold.is_none() && (card.is_idle() || card.is_taken()));
        let rest = (alone.starts.is_empty() && !has_idle_card).then_some(facts);
        let (users, their_keep) = self.look_at_others(pool)?;
        if users.len() > 1 && holdings.is_none() {
            holdings = Some(Holdings::look(pool)?);
        }
        // Of two keeps on one host, all take the older.
        let keep =
            self.keeps.clone().into_iter().chain(their_keep).min_by_key(|(id, since)| (*since, id.clone()));
        let (mut tries, mut alone) = (0..MOST_TRIES, Some(alone).filter(|_| users.len() == 1));
        let plan = loop {
            if tries.next().is_none() {
                return Ok(Decision { yields: true, ..Decision::default() });
            }
            let plan =
                alone.take().unwrap_or_else(|| self.plan(pool, outlook, &users, &mut holdings, keep.clone()));
            let turns = plan
                .starts
                .iter()
                .map(|(turn, _)| *turn)
                .chain(plan.keep.map(|keep| keep.turn))
                .chain(plan.drain);
            if turns
                .collect::<Vec<_>>()
                .into_iter()
                .all(|turn| self.confirm(pool, users[turn.user], turn.key))
            {
                break plan;
            }
        };

        self.at_rest = rest.filter(|_| plan.starts.is_empty());
        let id_of = |turn: Turn| self.lists[users[turn.user]].entries[turn.key].id.clone();
        let user_of = |turn: Turn| self.lists[users[turn.user]].user.clone();
        self.keeps = plan.keep.filter(|keep| keep.turn.user == 0).map(|keep| (id_of(keep.turn), keep.since));
        let first = plan
            .starts
            .first()
            .map(|(turn, _)| *turn)
            .or(plan.keep.map(|keep| keep.turn))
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

    /// Nobody has a turn then. Those who let theirs lapse are still passed over.
    fn nothing_to_start(&mut self) -> Decision {
        self.turns.retain(|_, (since, _)| since.elapsed() > TURN);
        Decision::default()
    }

    /// `users` are the positions of the lists that take part.
    fn plan(
        &mut self,
        pool: &Pool,
        outlook: Outlook,
        users: &[usize],
        holdings: &mut Option<Holdings>,
        keep: Option<Keeping>,
    ) -> Plan {
        let (now, lists, host) = (Timestamp::now(), &self.lists, self.host.as_str());
        if let Some(holdings) = holdings {
            outlook.claimed.iter().for_each(|uuid| holdings.add_mine(uuid));
        }
        // They order users, and date a keep.
        let needs_starts = users.len() > 1 || lists[0].wants_several_gpus();
        let here = pool.settings.host(host);
        let contender = |&at: &usize| Contender {
            user: &lists[at].user,
            holds: holdings.as_ref().map_or(0, |holdings| holdings.of(&lists[at].user)),
            last_start: if needs_starts { last_start(pool, &lists[at].user) } else { 0 },
            jobs: lists[at].ready(now).into_iter().filter(|job| here.takes(job.needs)).collect(),
        };
        let contenders: Vec<Contender> = users.iter().map(contender).collect();
        let keep = keep.and_then(|(id, since)| {
            let key_in = |at: usize| lists[at].entries.iter().position(|entry| entry.id == id);
            users
                .iter()
                .enumerate()
                .find_map(|(user, &at)| Some(Keep { turn: Turn { user, key: key_in(at)? }, since }))
        });
        let settings = &pool.settings;
        let board = Board {
            host,
            view: outlook.view,
            rules: outlook.rules,
            now: now.micros(),
            grace: settings.jobs.kill_grace,
            gpus_per_user: settings.limits.gpus_per_user,
            keep,
        };
        plan(board, &contenders, |turn, criteria: Criteria| {
            let list = &lists[users[turn.user]];
            let look = || (Instant::now(), presence::runners(pool, &list.user, None));
            let seen = self.runners.entry(list.user.clone()).or_insert_with(look);
            if seen.0.elapsed() > Duration::from_secs(1) {
                *seen = look();
            }
            let elsewhere =
                seen.1.iter().filter(|runner| runner.host != host && runner.is_live()).filter_map(|runner| {
                    settings.host(&runner.host).takes(criteria.needs).then_some(())?;
                    let refuses = |notice: &Notice| {
                        notice.refused.iter().any(|(id, _)| *id == list.entries[turn.key].id)
                    };
                    let notice =
                        runner.notice.as_ref().filter(|notice| notice.fault.is_none() && !refuses(notice))?;
                    Some((
                        runner.host.as_str(),
                        notice.view.as_ref()?,
                        notice.keeps.as_ref().is_some_and(|(id, _)| *id == list.entries[turn.key].id),
                    ))
                });
            let here = (host, outlook.view, keep.is_some_and(|keep| keep.turn == turn));
            keeping_host(elsewhere.chain([here]), criteria) == Some(host)
        })
    }

    /// Brings up to date the lists of the users who have a live runner here. Returns the positions of
    /// those that take part, the caller's first, and any keep that their runners show.
    pub fn look_at_others(&mut self, pool: &Pool) -> Result<(Vec<usize>, Vec<Keeping>)> {
        let (me, present) = (account::my_name(), roll::neighbours(pool, &self.host)?);
        self.lists.retain(|list| list.user == me || present.contains_key(&list.user));
        self.turns.retain(|user, (since, started)| {
            since.elapsed() < PASSED_OVER && last_start(pool, user) == *started
        });

        let (mut users, mut keeps) = (vec![0], Vec::new());
        for (user, notices) in present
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
            for (id, _) in notices.iter().flat_map(|notice| &notice.refused) {
                list.find(id).into_iter().for_each(|entry| entry.aside_until = Some(Instant::now() + ASIDE));
            }
            keeps.extend(notices.iter().filter_map(|notice| notice.keeps.clone()));
            users.push(at);
        }
        Ok((users, keeps))
    }

    /// Looks at the job itself before cards are set aside for it. If it is not really waiting, or
    /// cannot run here, it is left out of the next plan.
    fn confirm(&mut self, pool: &Pool, list: usize, key: usize) -> bool {
        let (user, entry) = (&self.lists[list].user, &self.lists[list].entries[key]);
        if self.newcomer.as_ref() == Some(&entry.id) {
            return true;
        }
        let checks_workdir = list == 0 && !entry.ticket.workdir_seen_by.contains(&self.host);
        let (id, standing) = (entry.id.clone(), Standing::of(pool, user, &entry.id, checks_workdir));
        let entry = &mut self.lists[list].entries[key];
        match standing.unwrap_or_else(|error| Standing::Unfit(error.to_string())) {
            Standing::Ready => return true,
            Standing::NotYet(ticket) => {
                entry.ticket = *ticket;
                self.lists[list].doubts_conditions = true;
            }
            Standing::Unfit(why) if list == 0 => self.back_off(&id, Some(why)),
            Standing::Unfit(_) => entry.back_off(),
            Standing::Missing => {
                entry.back_off();
                self.suspects.extend((list == 0).then_some(id));
            }
            Standing::Claimed => {
                entry.is_struck_off = true;
                self.suspects.extend((list == 0).then_some(id));
            }
        }
        false
    }
}

/// What a fresh look says of an attempt that its list has as ready.
enum Standing {
    Ready,
    /// It has been put on hold, or a job that it depends on has been retried.
    NotYet(Box<Ticket>),
    Unfit(String),
    Claimed,
    Missing,
}

impl Standing {
    fn of(pool: &Pool, user: &str, id: &AttemptId, checks_workdir: bool) -> Result<Standing> {
        let jobs = pool.jobs()?;
        let Some(attempt) = Attempt::open(&jobs, id)?.filter(|attempt| attempt.user() == user) else {
            return Ok(Standing::Missing);
        };
        if let Some(mut ticket) =
            Tickets::of(pool, user)?.map(|tickets| tickets.read(id)).transpose()?.flatten()
        {
            Fates::new(pool, &jobs).strike_off(&mut ticket.after);
            if ticket.held || !ticket.after.is_empty() {
                return Ok(Standing::NotYet(ticket.into()));
            }
        }
        if attempt.has_claim()? {
            return Ok(Standing::Claimed);
        }
        let seen = if checks_workdir { attempt.spec()?.workdir.check_here() } else { Ok(()) };
        Ok(seen.map_or_else(Standing::Unfit, |()| Standing::Ready))
    }
}
