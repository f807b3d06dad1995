//! The order of the queue, and what one host should start next.
//!
//! The user who holds the fewest GPUs goes first, and on a tie the one whose last start is longest
//! ago. Every runner on a host computes the same [`Plan`], and starts only its own user's part.
//!
//! The first job that needs several GPUs **reserves** the cards that come free on one host until it fits. Two kinds of
//! job may use them all the same: one whose time limit is sure to end first, and one that is ahead of it in the order.
//! Another user gets ahead only once for each reservation, so a newcomer is next and yet no stream of small jobs
//! starves the large one.
//!
//! Sharers could starve a job that needs a card to itself. Once it has waited for long, it **drains** a shared
//! card: no job behind it may join. Likewise, no job behind it is promised the processors or the memory that it lacks.
//!
//! A job across hosts **gathers**: once all of its hosts have room, each keeps its part until they start together.
//! Until then only the first such job begins to reserve cards, and on a host that two want, the earlier in the order has
//! them. All hosts have the same order, so no two such jobs wait for each other.
//!
//! An ordinary job that finds no free cards has pre-emptible jobs give way. Those come last, and take whatever is left.

use crate::planned_host::{Keeper, PlannedHost};
use crate::walk::{Line, Walk};
use crate::{Asker, Contender, Criteria, Gpu, HostState, HostView, Preemption, Reservation, Turn, Waiting};

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub starts: Vec<(Turn, Vec<Gpu>)>,
    /// The jobs that start once their victims have gone.
    pub preemptions: Vec<(Turn, Preemption)>,
    /// This host's parts of the jobs across hosts that have room on all of theirs.
    pub gatherings: Vec<(Turn, Preemption)>,
    pub reservation: Option<Reservation>,
    pub drain: Option<Turn>,
    /// The plan has come to this contender, whose jobs have not been read. It is void, and must be made again with them.
    pub unread: Option<usize>,
}

/// What one host has to do with a job across hosts.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    /// Too few hosts have room, or will have.
    NoHosts,
    /// All of the job's hosts have room. If this is one, it gives cards of this model.
    Gathers { is_here: bool, model: Option<String> },
    /// The job reserves cards. `others_fit_at` is when its other hosts are sure to have room.
    Waits { is_here: bool, others_fit_at: Option<i64> },
}

/// Plans what one host starts next. `keeps_here` says whether this is the one host on which a job may reserve cards.
/// `part_of` says the like of a job across hosts, given what this host has for it and whether it may reserve cards.
pub fn plan<'a>(
    state: HostState<'a>,
    contenders: &[Contender<'a>],
    keeps_here: impl FnMut(Turn, Criteria) -> bool,
    part_of: impl FnMut(Turn, Criteria, &HostView, bool) -> Part,
) -> Plan {
    let host = PlannedHost { state, open: state.view.clone(), keeper: None };
    let mut planner = Planner {
        host,
        contenders,
        keeps_here,
        part_of,
        plan: Plan::default(),
        refused: None,
        one_waits_across_hosts: false,
    };
    planner.serve_ordinary_gpu_jobs();
    for (with_gpus, is_preemptible) in [(false, false), (true, true), (false, true)] {
        if planner.plan.unread.is_none() {
            planner.serve(Line { with_gpus, is_preemptible });
        }
    }
    planner.plan
}

/// The order in which the jobs would start, if each could and none ended. Jobs without a GPU wait for
/// other things, and have a line of their own.
pub fn line(contenders: &[Contender], with_gpus: bool) -> Vec<Turn> {
    let in_order = |is_preemptible| {
        let mut walk = Walk::new(contenders, Line { with_gpus, is_preemptible }, None);
        std::iter::from_fn(move || {
            let (turn, job) = walk.next(|| false)?;
            walk.start(turn, job);
            Some(turn)
        })
    };
    in_order(false).chain(in_order(true)).collect()
}

struct Planner<'c, 'a, F, G> {
    host: PlannedHost<'a>,
    contenders: &'c [Contender<'a>],
    keeps_here: F,
    part_of: G,
    /// The walk has passed a job across hosts that reserves cards, here or elsewhere.
    one_waits_across_hosts: bool,
    plan: Plan,
    /// The last job that got nothing, with its user. Sweeps queue thousands of jobs that need the same.
    refused: Option<(usize, &'c Waiting<'a>)>,
}

impl<'c, 'a, F, G> Planner<'c, 'a, F, G>
where
    F: FnMut(Turn, Criteria) -> bool,
    G: FnMut(Turn, Criteria, &HostView, bool) -> Part,
{
    /// Serves the one line in which users have a limit, and jobs reserve cards.
    fn serve_ordinary_gpu_jobs(&mut self) {
        let state = self.host.state;
        let mut walk =
            Walk::new(self.contenders, Line { with_gpus: true, is_preemptible: false }, Some(state.host));
        self.host.keeper = state.reservation.and_then(|reservation| self.keeper_of(reservation, &mut walk));
        // A job that gathers has its cards before any other, and keeps its reservation in case its hosts fall through.
        let gathering = state.reservation.filter(|_| !self.plan.gatherings.is_empty());
        let mut may_reserve = self.host.keeper.is_none() && gathering.is_none();
        // Unread jobs matter while there is a card to give, or a reservation to make on a full host.
        while let Some((turn, job)) = walk.next(|| {
            self.host.open.has_anything_to_give(state.rules) || (may_reserve && self.plan.starts.is_empty())
        }) {
            let is_keeper = self.host.keeper.as_ref().is_some_and(|keeper| keeper.reservation.turn == turn);
            if (self.is_like_refused(turn, job) && !is_keeper) || gathering.is_some_and(|it| it.turn == turn)
            {
                continue;
            }
            let criteria = self.criteria_of(turn, job);
            if walk.exceeds(turn, job, state.gpus_per_user) {
                self.refused = Some((turn.user, job));
                // Just as the job would reserve cards, it reserves its user's GPU limit: that user's later jobs are
                // skipped.
                if state.gpus_per_user >= Some(job.needs.total_gpus())
                    && self.host.missing(criteria).is_some()
                {
                    walk.pass_over(turn.user);
                }
                continue;
            }
            if job.needs.spans_hosts() {
                may_reserve &= !self.serve_across_hosts(&mut walk, turn, job, may_reserve);
                continue;
            }
            if self.try_to_place(&mut walk, turn, job) {
                if is_keeper {
                    (self.host.keeper, may_reserve) = (None, true);
                }
                // A reservation can wait until a card comes free.
                if !self.host.has_card_to_be_had() {
                    break;
                }
                continue;
            }
            if let Some(keeper) = self.host.keeper.as_mut().filter(|_| is_keeper) {
                keeper.is_reached = true;
            } else if may_reserve && self.host.missing(criteria).is_some() {
                if job.needs.gpus > 1 && (self.keeps_here)(turn, criteria) {
                    self.reserve(turn, criteria, Some(state.now));
                }
                may_reserve = job.needs.gpus == 1 && self.host.has_card_to_be_had();
            }
            if !may_reserve && !self.host.has_card_to_be_had() {
                break;
            }
        }
        self.plan.reservation = self.host.keeper.take().map(|keeper| keeper.reservation).or(gathering);
        self.plan.unread = walk.unread;
    }

    /// Serves any other line, for as long as the host has room for one of its jobs.
    fn serve(&mut self, line: Line) {
        let state = self.host.state;
        let mut walk = Walk::new(self.contenders, line, Some(state.host));
        let has_room = |host: &PlannedHost| match line {
            Line { with_gpus: true, .. } => host.has_unheld_card(),
            Line { is_preemptible: true, .. } => host.open.cores_to_give() > 0,
            _ => host.open.without_preemptible().cores_to_give() > 0,
        };
        while has_room(&self.host)
            && let Some((turn, job)) =
                walk.next(|| !line.with_gpus || self.host.open.has_card_to_give(state.rules))
        {
            match job.needs.spans_hosts() {
                _ if self.is_like_refused(turn, job) => false,
                true => self.serve_across_hosts(&mut walk, turn, job, false),
                false => self.try_to_place(&mut walk, turn, job),
            };
        }
        self.plan.unread = walk.unread;
    }

    /// Returns whether the job starts, now or once its victims have gone. One that does not may begin to drain.
    fn try_to_place(&mut self, walk: &mut Walk, turn: Turn, job: &'c Waiting<'a>) -> bool {
        let criteria = self.criteria_of(turn, job);
        let Some(offer) = self.host.offer(turn, criteria, walk.last_start_of(turn.user), None) else {
            self.refused = Some((turn.user, job));
            if self.plan.drain.is_none()
                && !job.needs.preemptible
                && job.waited >= criteria.rules.sharing.drain_after
                && self.host.may_drain_for(criteria)
                && (self.keeps_here)(turn, criteria)
                && self.host.drain(criteria)
            {
                self.plan.drain = Some(turn);
            }
            return false;
        };
        self.host.open.place(&offer, criteria);
        walk.start(turn, job);
        self.refused = None;
        match offer.victims.is_empty() {
            true => self.plan.starts.push((turn, offer.gpus)),
            false => self.plan.preemptions.push((turn, offer)),
        }
        true
    }

    /// Gives a job across hosts its part here, or this host's reservation. Returns whether it has the reservation.
    fn serve_across_hosts(
        &mut self,
        walk: &mut Walk,
        turn: Turn,
        job: &'c Waiting<'a>,
        may_reserve: bool,
    ) -> bool {
        let criteria = self.criteria_of(turn, job);
        if let Some(keeper) = self.host.keeper.as_mut().filter(|keeper| keeper.reservation.turn == turn) {
            (keeper.is_reached, self.one_waits_across_hosts) = (true, true);
            return true;
        }
        let may_wait = job.needs.counted_gpus() > 0 && !self.one_waits_across_hosts;
        let is_later = |keeper: &Keeper| keeper.criteria.needs.spans_hosts() && !keeper.is_reached;
        let takes_over = may_wait && self.host.keeper.as_ref().is_some_and(is_later);
        let views = self.host.views_for(turn, criteria, walk.last_start_of(turn.user));
        let view = views.last().filter(|_| !takes_over).map_or(&self.host.open, |view| view.as_ref());
        let (is_here, others_fit_at) = match (self.part_of)(turn, criteria, view, may_wait) {
            Part::NoHosts => {
                self.refused = Some((turn.user, job));
                return false;
            }
            Part::Gathers { is_here: false, .. } => {
                walk.start(turn, job);
                return false;
            }
            Part::Gathers { model, .. } if self.gather(walk, turn, job, model.as_deref()) => return false,
            Part::Gathers { .. } => (true, None),
            Part::Waits { is_here, others_fit_at } => (is_here, others_fit_at),
        };
        self.one_waits_across_hosts |= may_wait;
        let reserves = is_here && may_wait && (may_reserve || takes_over);
        if reserves {
            self.reserve(turn, criteria, others_fit_at);
        }
        reserves
    }

    /// Returns whether the job gets its part of this host.
    fn gather(&mut self, walk: &mut Walk, turn: Turn, job: &Waiting<'a>, model: Option<&str>) -> bool {
        let criteria = self.criteria_of(turn, job);
        let offer = |model| self.host.offer(turn, criteria, walk.last_start_of(turn.user), model);
        let Some(offer) = offer(model).or_else(|| offer(None)) else { return false };
        self.host.open.place(&offer, criteria);
        walk.start(turn, job);
        self.plan.gatherings.push((turn, offer));
        true
    }

    /// A job that takes a reservation over keeps its date, so that no user gets ahead of it a second time.
    fn reserve(&mut self, turn: Turn, criteria: Criteria<'a>, others_fit_at: Option<i64>) {
        let latest_start = || self.contenders.iter().map(|user| user.last_start).max().unwrap_or(0);
        let since = self.host.keeper.as_ref().map_or_else(latest_start, |keeper| keeper.reservation.since);
        self.host.keeper = Some(Keeper {
            reservation: Reservation { turn, since },
            criteria,
            is_reached: true,
            others_fit_at,
        });
    }

    /// The job that has the last plan's reservation, if that still stands and the job does not gather now.
    fn keeper_of(&mut self, reservation: Reservation, walk: &mut Walk) -> Option<Keeper<'a>> {
        let (turn, state) = (reservation.turn, self.host.state);
        let job = self.contenders.get(turn.user)?.jobs.iter().flatten().find(|job| job.key == turn.key)?;
        let criteria = self.criteria_of(turn, job);
        let keeper = |others_fit_at| Keeper { reservation, criteria, is_reached: false, others_fit_at };
        self.host
            .missing(criteria)
            .filter(|_| job.needs.counted_gpus() > 1 && !walk.exceeds(turn, job, state.gpus_per_user))?;
        if !job.needs.spans_hosts() {
            return (self.keeps_here)(turn, criteria).then(|| keeper(Some(state.now)));
        }
        match (self.part_of)(turn, criteria, &self.host.open, true) {
            Part::Gathers { is_here: true, model } => {
                (!self.gather(walk, turn, job, model.as_deref())).then(|| keeper(None))
            }
            Part::Waits { is_here: true, others_fit_at } => Some(keeper(others_fit_at)),
            _ => None,
        }
    }

    fn is_like_refused(&self, turn: Turn, job: &Waiting) -> bool {
        self.refused.is_some_and(|(user, other)| {
            (user, other.needs, other.time_limit) == (turn.user, job.needs, job.time_limit)
        })
    }

    fn criteria_of(&self, turn: Turn, job: &Waiting<'a>) -> Criteria<'a> {
        let state = self.host.state;
        let asker =
            Asker { user: self.contenders[turn.user].user, now: state.now, time_limit: job.time_limit };
        Criteria::new(job.needs, state.rules).by(asker)
    }
}
