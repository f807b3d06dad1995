//! Working out whose turn it is on this host, from the files.

mod gathering;
mod planning;

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, Entry, Holdings, Waitlist};
use gpudibs_policy::{
    Criteria, Gpu, Grade, HostView, Plan, Preemption, Rules, Turn, YieldRequest, best_offer,
};
use gpudibs_pool::{OrLog, Pool, Result, Timestamp, account};

use crate::better_hosts::BetterHosts;
use crate::confirmation::Confirmation;
use crate::neighbours::Neighbours;
use crate::other_hosts::OtherHosts;
use crate::reservations::Reserved;
use crate::retries;
use crate::runner_status::{ReservedFor, RunnerStatus};

/// How many plans may fail on a job that is not really waiting, before the runner goes on with other work.
const MOST_TRIES: usize = 50;

/// How long a decision stands that depends on other users, whose changes this runner does not see.
const DEPENDS_ON_OTHERS: Duration = Duration::from_secs(30);

pub struct HostScheduler {
    host: String,
    /// The job that is being submitted. It is not checked against its folder, which in a dry run does not exist.
    pub(crate) newcomer: Option<AttemptId>,
    /// The caller's waiting jobs. In a plan the caller is contender 0, and the neighbours follow.
    pub(crate) mine: Waitlist,
    pub(crate) neighbours: Neighbours,
    better_hosts: BetterHosts,
    other_hosts: OtherHosts,
    /// This host's parts of the caller's jobs across hosts that have room on all of theirs.
    gatherings: Vec<(AttemptId, Preemption)>,
    /// The last of those for which cards were offered, and when.
    offered: Option<(AttemptId, Instant)>,
    pub reserved_for: Option<ReservedFor>,
    pub(crate) drains_for: Option<AttemptId>,
    /// The other user whose reservation was in the last plan, with their runners.
    keeper: Option<(String, Vec<RunnerStatus>)>,
    /// The reservations that are to move here, as found while planning.
    moves: HashMap<AttemptId, Reserved>,
    /// Own attempts that cannot start here, with why.
    pub(crate) refused: Vec<(AttemptId, String)>,
    /// Own tickets that may have outlived their purpose.
    pub suspects: Vec<AttemptId>,
    reviews: usize,
    last_view: HostView,
    at_rest: Option<AtRest>,
}

/// Nothing could start for the caller. That stands while the host's view and these stay the same.
struct AtRest {
    edition: u64,
    ready_jobs: usize,
    until: Option<Instant>,
}

#[derive(Default)]
pub struct Decision {
    /// The caller's jobs to start, each as its position in the caller's list and its cards.
    pub starts: Vec<(usize, Vec<Gpu>)>,
    /// The caller's jobs for which pre-emptible jobs are to give way.
    pub preemptions: Vec<(usize, Preemption)>,
    /// Another look is due soon, as when another user has a turn that they may let lapse.
    pub yields: bool,
    /// The users whose runners are to be told that it is their turn.
    pub calls: Vec<String>,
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
    /// The other runners leave it to this one to find whose turn it is when the host changes.
    pub is_lead: bool,
    /// This runner has been told that it is its turn, and must pass that on if it is not.
    pub is_called: bool,
}

impl HostScheduler {
    pub fn new(host: &str) -> HostScheduler {
        HostScheduler {
            host: host.into(),
            newcomer: None,
            mine: Waitlist::on(host, &account::my_name()),
            neighbours: Neighbours::default(),
            better_hosts: BetterHosts::default(),
            other_hosts: OtherHosts::default(),
            gatherings: Vec::new(),
            offered: None,
            reserved_for: None,
            drains_for: None,
            keeper: None,
            moves: HashMap::new(),
            refused: Vec::new(),
            suspects: Vec::new(),
            reviews: 0,
            last_view: HostView::default(),
            at_rest: None,
        }
    }

    pub fn mine(&mut self) -> &mut Waitlist {
        &mut self.mine
    }

    pub fn mark_conditions_stale(&mut self) {
        self.mine.conditions_are_stale = true;
    }

    /// Marks the caller's list as stale, and picks one more ticket to be checked against its job.
    pub fn review(&mut self) {
        self.reviews += 1;
        self.mine.mark_stale();
        let entries = &self.mine.entries;
        self.suspects.extend(entries.get(self.reviews % entries.len().max(1)).map(|entry| entry.id.clone()));
    }

    pub fn decide(&mut self, pool: &Pool, input: SchedulerInput) -> Result<Decision> {
        self.mine.end_backoffs();
        // While a refusal shows, the other hosts of a job across hosts do not count on this one, so it ends with its pause.
        let stands = |entry: &Entry| !entry.ticket.needs.spans_hosts() || entry.backoff_until.is_some();
        self.refused.retain(|(id, _)| self.mine.entries.iter().any(|entry| entry.id == *id && stands(entry)));
        let starts = self.askers_to_start(pool, input);
        if !starts.is_empty() {
            return Ok(Decision { starts, ..Decision::default() });
        }
        let steps = self.steps_of_gatherings(pool, input);
        if !steps.starts.is_empty() || !steps.preemptions.is_empty() {
            return Ok(steps);
        }
        self.end_gatherings();
        retries::pause_on_suspect_cards(pool, &mut self.mine, input.view)?;
        let (now, has_changed) = (Timestamp::now(), self.last_view != *input.view);
        let ready_jobs = self.mine.entries.iter().filter(|entry| entry.is_ready(now)).count();
        let is_at_rest = self.at_rest.as_ref().is_some_and(|rest| {
            (rest.edition, rest.ready_jobs) == (self.mine.edition, ready_jobs)
                && rest.until.is_none_or(|until| Instant::now() < until)
                && self.keeper.iter().flat_map(|(_, runners)| runners).all(|runner| !runner.is_halted())
        });
        let is_full = input.view.cards.iter().all(|card| card.hold.is_some())
            && input.view.free_cores == 0
            && input.view.preemptible.is_empty();
        let may_reserve = || self.reserved_for.is_some() || self.mine.wants_several_gpus();
        let is_settled = (is_at_rest && !has_changed && !input.is_called) || (is_full && !may_reserve());
        self.last_view.clone_from(input.view);
        if is_settled {
            self.better_hosts.end_wait();
            self.at_rest.take_if(|_| has_changed);
            self.neighbours.note_turns(&[]);
            return Ok(Decision::default());
        }
        (self.at_rest, self.other_hosts.look_again) = (None, None);
        // Cards that have come free, or that this runner may no longer need, are for it to pass on.
        let passes_on = !is_full
            && (input.is_called
                || (input.is_lead && has_changed)
                || self.reserved_for.is_some()
                || self.drains_for.is_some());
        let mut holdings = pool.settings.limits.gpus_per_user.map(|_| Holdings::look(pool)).transpose()?;
        let (decision, depends_on_others) =
            match self.why_nothing_starts(pool, input, &mut holdings, passes_on)? {
                Some(cause) => (Decision::default(), cause == Cause::Reservation),
                None => (self.plan_for_all(pool, input, &mut holdings)?, !self.neighbours.present.is_empty()),
            };
        if !decision.yields {
            self.better_hosts.end_wait();
        }
        if decision.starts.is_empty()
            && decision.preemptions.is_empty()
            && !decision.yields
            && !(depends_on_others && self.neighbours.has_old_runner)
        {
            let until = self
                .other_hosts
                .look_again
                .or(depends_on_others.then_some(DEPENDS_ON_OTHERS))
                .map(|pause| Instant::now() + pause);
            self.at_rest = Some(AtRest { edition: self.mine.edition, ready_jobs, until });
        }
        Ok(decision)
    }

    /// The caller's jobs whose victims have gone. They have had their turn, and take what is kept for them.
    fn askers_to_start(&mut self, pool: &Pool, input: SchedulerInput) -> Vec<(usize, Vec<Gpu>)> {
        let (mut starts, mut open) = (Vec::new(), Cow::Borrowed(input.view));
        let Waitlist { entries, user, .. } = &mut self.mine;
        // A request is seen on every host of its machine, and several hosts of a pool can be one machine.
        let is_here = |uuid: &String| input.view.cards.iter().any(|card| card.gpu.uuid == *uuid);
        let is_to_serve = |request: &&YieldRequest| {
            request.user == *user && !request.spans_hosts && request.gpu_uuids.iter().all(is_here)
        };
        for request in input.view.requests.iter().filter(is_to_serve) {
            let here = pool.settings.host(&self.host);
            let is_asker = |entry: &Entry| {
                entry.id.job.as_str() == request.job_id
                    && !entry.is_claimed
                    && here.takes(&entry.ticket.needs)
            };
            let Some(key) = entries.iter().position(is_asker) else { continue };
            let (entry, mut view) = (&mut entries[key], open.as_ref().clone());
            view.take_request(&request.job_id);
            entry.awaits_victims_until = None;
            let asker = gpudibs_pool::asker(user, entry.ticket.time_limit());
            let criteria = Criteria::new(&entry.ticket.needs, input.rules).by(asker);
            match best_offer(&view, criteria)
                .filter(|_| self.newcomer.is_none() && entry.is_ready(Timestamp::now()))
            {
                Some(offer) => {
                    view.give_to(&request.job_id, &offer.gpus, criteria);
                    open = Cow::Owned(view);
                    starts.push((key, offer.gpus));
                }
                None => entry.await_victims(),
            }
        }
        starts
    }

    /// Other users' jobs can only take cards away. So if the caller gets none alone, or none beside the one user who
    /// keeps cards, the others need not be looked at.
    fn why_nothing_starts(
        &mut self,
        pool: &Pool,
        input: SchedulerInput,
        holdings: &mut Option<Holdings>,
        passes_on: bool,
    ) -> Result<Option<Cause>> {
        if passes_on {
            return Ok(None);
        }
        let has_part = |plan: &Plan| turns_of(plan).any(|turn| turn.user == 0);
        let mut cause = (!has_part(&self.plan(pool, input, holdings, 0)?)).then_some(Cause::NoRoom);
        if let Some((keeper, _)) = self.keeper.clone().filter(|_| cause.is_none()) {
            self.neighbours.look(pool, &self.host, Some(&keeper))?;
            let plan = self.plan(pool, input, holdings, usize::MAX)?;
            cause = (!has_part(&plan) && placed_by(&plan).next().is_none()).then_some(Cause::Reservation);
        }
        match cause {
            Some(Cause::NoRoom) => self.keeper = None,
            Some(Cause::Reservation) => {}
            None => return Ok(None),
        }
        self.neighbours.note_turns(&[]);
        (self.reserved_for, self.drains_for) = (None, None);
        Ok(cause)
    }

    fn plan_for_all(
        &mut self,
        pool: &Pool,
        input: SchedulerInput,
        holdings: &mut Option<Holdings>,
    ) -> Result<Decision> {
        self.neighbours.look(pool, &self.host, None)?;
        for tries in 0..MOST_TRIES {
            let mut plan = self.plan(pool, input, holdings, usize::MAX)?;
            // An earlier try may have found a job started elsewhere, which the limits as read do not count yet. A start
            // checks them again, but a victim would have been stopped by then.
            if tries > 0 && !plan.preemptions.is_empty() {
                self.read_limits_again(pool, holdings)?;
                plan = self.plan(pool, input, holdings, usize::MAX)?;
            }
            if turns_of(&plan).all(|turn| self.confirm(pool, turn, &plan)) && self.keep_within_limits(&plan) {
                let mut left = self.starts_better_elsewhere(pool, input, &plan)?;
                if left.is_empty() || !self.better_hosts.may_wait() {
                    left.clear();
                    self.better_hosts.end_wait();
                }
                let reserved_for = self
                    .reserved_for
                    .clone()
                    .filter(|(id, _)| left.iter().any(|turn| self.id_of(*turn) == id));
                let mut decision = self.adopt(pool, plan);
                // A job that is left to another host keeps its cards here meanwhile, so that no later job passes it.
                decision.starts.retain(|(key, _)| left.iter().all(|turn| turn.key != *key));
                decision.preemptions.retain(|(key, _)| left.iter().all(|turn| turn.key != *key));
                decision.yields |= !left.is_empty();
                self.reserved_for = reserved_for.or(self.reserved_for.take());
                return Ok(decision);
            }
        }
        Ok(Decision { yields: true, ..Decision::default() })
    }

    fn read_limits_again(&mut self, pool: &Pool, holdings: &mut Option<Holdings>) -> Result<()> {
        *holdings = holdings.as_ref().map(|_| Holdings::look(pool)).transpose()?;
        // The runner's next round ends the jobs that are to be skipped.
        let to_skip = self.mine.check_conditions(pool)?;
        self.mine.conditions_are_stale |= !to_skip.is_empty();
        Ok(())
    }

    /// Returns false if the plan starts more of a batch than its limit allows. The next plan does not.
    fn keep_within_limits(&mut self, plan: &Plan) -> bool {
        let mut keys = HashMap::<usize, Vec<usize>>::new();
        placed_by(plan).for_each(|turn| keys.entry(turn.user).or_default().push(turn.key));
        keys.into_iter().all(|(user, keys)| self.list_mut(user).keep_within_limits(&keys))
    }

    /// The caller's jobs for which another host has better cards free. Any free card is better than a victim's.
    fn starts_better_elsewhere(
        &mut self,
        pool: &Pool,
        input: SchedulerInput,
        plan: &Plan,
    ) -> Result<Vec<Turn>> {
        let (mut open, mut turns, user) = (input.view.clone(), Vec::new(), account::my_name());
        self.better_hosts.begin_plan();
        // A launcher compares the hosts itself.
        let starts = plan.starts.iter().map(|(turn, gpus)| (turn, Some(gpus)));
        let all = starts.chain(plan.preemptions.iter().map(|(turn, _)| (turn, None)));
        for (turn, gpus) in all.filter(|(turn, _)| turn.user == 0 && self.newcomer.is_none()) {
            let Entry { id, ticket, .. } = &self.mine.entries[turn.key];
            let criteria =
                Criteria::new(&ticket.needs, input.rules).by(gpudibs_pool::asker(&user, ticket.time_limit()));
            let grade =
                gpus.map_or(Some(Grade::worst()), |_| best_offer(&open, criteria).map(|offer| offer.grade));
            if let Some(grade) = grade
                && self.better_hosts.take(pool, &self.host, id, criteria, grade)?
            {
                turns.push(*turn);
            }
            gpus.into_iter().for_each(|gpus| open.give_to("", gpus, criteria));
        }
        Ok(turns)
    }

    /// Takes up the caller's part of the plan, and notes the others'.
    fn adopt(&mut self, pool: &Pool, plan: Plan) -> Decision {
        let own = |turn: Turn| (turn.user == 0).then(|| self.id_of(turn).clone());
        let reserved_for = plan.reservation.and_then(|it| Some((own(it.turn)?, it.since)));
        (self.reserved_for, self.drains_for) = (reserved_for, plan.drain.and_then(own));
        for id in self
            .reserved_for
            .iter()
            .map(|(id, _)| id)
            .chain(&self.drains_for)
            .filter(|_| self.newcomer.is_none())
        {
            self.moves.get(id).map(|reserved| reserved.write(pool, id).or_log("record a reservation"));
        }
        let gatherings = Vec::from_iter(
            plan.gatherings
                .iter()
                .filter(|(turn, _)| turn.user == 0)
                .map(|(turn, part)| (self.id_of(*turn).clone(), part.clone())),
        );
        for id in gatherings
            .iter()
            .map(|(id, _)| id)
            .chain(self.reserved_for.iter().map(|(id, _)| id))
            .filter(|_| self.newcomer.is_none())
        {
            self.other_hosts
                .moves
                .remove(id)
                .map(|hosts| hosts.write(pool, id).or_log("record a job's hosts"));
        }
        let gathers = !gatherings.is_empty();
        self.gatherings.extend(gatherings);
        let keeper =
            plan.reservation.and_then(|it| self.neighbours.present.get(it.turn.user.checked_sub(1)?));
        self.keeper = keeper.map(|keeper| (keeper.list.user.clone(), keeper.statuses().to_vec()));
        let first =
            turns_of(&plan).next().map(|turn| (self.list(turn.user).user.clone(), self.id_of(turn).clone()));
        let is_news = |turn: &Turn| {
            let runners = self.neighbours.present[turn.user - 1].statuses();
            placed_by(&plan).any(|placed| placed == *turn)
                || !runners.iter().any(|it| it.holds_cards_for(self.id_of(*turn)))
        };
        let to_call = Vec::from_iter(turns_of(&plan).filter(|turn| turn.user > 0).filter(is_news));
        let calls = to_call.iter().filter_map(|turn| self.neighbours.note_call(turn.user - 1)).collect();
        let theirs = Vec::from_iter(placed_by(&plan).filter_map(|turn| turn.user.checked_sub(1)));
        self.neighbours.note_turns(&theirs);
        Decision {
            starts: of_caller(plan.starts),
            preemptions: of_caller(plan.preemptions),
            yields: gathers || !theirs.is_empty(),
            calls,
            first,
        }
    }

    /// Looks at the job itself before cards are set aside for it. If it is not really waiting, or
    /// cannot run here, it is left out of the next plan.
    fn confirm(&mut self, pool: &Pool, turn: Turn, plan: &Plan) -> bool {
        let is_start = plan.starts.iter().any(|(start, _)| *start == turn);
        let (host, preempts) = (self.host.clone(), plan.preemptions.iter().any(|(asker, _)| *asker == turn));
        let (id, is_mine) = (self.id_of(turn).clone(), turn.user == 0);
        if self.newcomer.as_ref() == Some(&id) {
            return true;
        }
        let checks_workdir =
            is_mine && !self.mine.entries[turn.key].ticket.workdir_seen_by.contains(&self.host);
        let list = self.list_mut(turn.user);
        // The supervisor of the caller's own start reads the ticket for a hold.
        let checks_ticket = !(is_mine && is_start) || list.entries[turn.key].has_dependencies;
        let confirmation =
            Confirmation::of(pool, list, turn.key, &host, checks_workdir, checks_ticket, preempts);
        let entry = &mut list.entries[turn.key];
        match confirmation.unwrap_or_else(|error| Confirmation::Unfit(error.to_string())) {
            Confirmation::Ready => return true,
            Confirmation::MayNotPreempt => entry.await_victims(),
            Confirmation::NotYet => list.conditions_are_stale = true,
            Confirmation::Unfit(why) if is_mine => self.back_off(&id, Some(why)),
            Confirmation::Unfit(_) => entry.back_off(),
            Confirmation::Missing => {
                entry.back_off();
                self.suspects.extend(is_mine.then_some(id));
            }
            Confirmation::Claimed => {
                entry.is_claimed = true;
                list.conditions_are_stale = true;
                self.suspects.extend(is_mine.then_some(id));
            }
        }
        false
    }

    fn list(&self, contender: usize) -> &Waitlist {
        contender.checked_sub(1).map_or(&self.mine, |at| &self.neighbours.present[at].list)
    }

    fn list_mut(&mut self, contender: usize) -> &mut Waitlist {
        contender.checked_sub(1).map_or(&mut self.mine, |at| &mut self.neighbours.present[at].list)
    }

    fn id_of(&self, turn: Turn) -> &AttemptId {
        &self.list(turn.user).entries[turn.key].id
    }
}

/// Why the caller starts nothing, whoever else waits.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    NoRoom,
    /// Another user's reservation.
    Reservation,
}

/// The jobs that are given cards or keep them.
fn turns_of(plan: &Plan) -> impl Iterator<Item = Turn> {
    placed_by(plan)
        .chain(plan.gatherings.iter().map(|(turn, _)| *turn))
        .chain(plan.reservation.map(|it| it.turn))
        .chain(plan.drain)
}

/// The jobs that start now, or once their victims have gone.
fn placed_by(plan: &Plan) -> impl Iterator<Item = Turn> {
    plan.starts.iter().map(|(turn, _)| *turn).chain(plan.preemptions.iter().map(|(turn, _)| *turn))
}

/// The caller's part of a list, with each job as its position in the caller's list.
fn of_caller<T>(all: Vec<(Turn, T)>) -> Vec<(usize, T)> {
    all.into_iter().filter(|(turn, _)| turn.user == 0).map(|(turn, item)| (turn.key, item)).collect()
}
