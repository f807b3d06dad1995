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
//! card: no job behind it may join.

use std::time::Duration;

use crate::booking::after;
use crate::reserving::{ends_of_jobs, missing};
use crate::{Asker, Card, Criteria, Gpu, Hold, HostView, Needs, Obstacle, Rules, best_offer};

/// A job that could start now, if there were room.
#[derive(Clone, Copy, Debug)]
pub struct Waiting<'a> {
    /// The number by which the caller identifies the job.
    pub key: usize,
    pub needs: &'a Needs,
    pub time_limit: Option<Duration>,
    pub waited: Duration,
}

/// A user with jobs that wait. Times are microseconds.
#[derive(Clone, Debug)]
pub struct Contender<'a> {
    pub user: &'a str,
    /// How many GPUs the user holds in the whole pool.
    pub holds: u32,
    pub last_start: i64,
    /// By priority, then by age. `None` until they have been read: the order of users does not depend on them.
    pub jobs: Option<Vec<Waiting<'a>>>,
}

/// One job of one contender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Turn {
    pub user: usize,
    pub key: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reservation {
    pub turn: Turn,
    /// The time of the latest start, by any user, when the reservation began.
    pub since: i64,
}

#[derive(Clone, Copy)]
pub struct HostState<'a> {
    pub host: &'a str,
    pub view: &'a HostView,
    pub rules: &'a Rules,
    pub now: i64,
    /// How long a job may outlast its time limit.
    pub grace: Duration,
    pub gpus_per_user: Option<u32>,
    /// The reservation from the last plan.
    pub reservation: Option<Reservation>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub starts: Vec<(Turn, Vec<Gpu>)>,
    pub reservation: Option<Reservation>,
    pub drain: Option<Turn>,
    /// The plan has come to this contender, whose jobs have not been read. It is void, and must be made again with them.
    pub unread: Option<usize>,
}

/// Plans what one host starts next. `keeps_here` says whether this is the one host on which a job may reserve cards.
pub fn plan<'a>(
    state: HostState<'a>,
    contenders: &[Contender<'a>],
    mut keeps_here: impl FnMut(Turn, Criteria) -> bool,
) -> Plan {
    let mut host = Host { state, open: state.view.clone(), keeper: None };
    let mut plan = Plan::default();
    let criteria_of = |turn: Turn, job: &Waiting<'a>| {
        let asker = Asker { user: contenders[turn.user].user, now: state.now, time_limit: job.time_limit };
        Criteria::new(job.needs, state.rules).by(asker)
    };
    let mut walk = Walk::new(contenders, |needs| needs.gpus > 0 && needs.allows_host(state.host));
    if let Some(reservation) = state.reservation {
        let job = contenders
            .get(reservation.turn.user)
            .and_then(|user| user.jobs.iter().flatten().find(|job| job.key == reservation.turn.key));
        let stands = |job: &&Waiting<'a>| {
            !walk.exceeds(reservation.turn, job, state)
                && host.missing(criteria_of(reservation.turn, job)).is_some()
                && keeps_here(reservation.turn, criteria_of(reservation.turn, job))
        };
        host.keeper = job.filter(stands).map(|job| Keeper {
            reservation,
            criteria: criteria_of(reservation.turn, job),
            is_reached: false,
        });
    }
    let mut may_reserve = host.keeper.is_none();
    // Sweeps queue thousands of jobs that need the same.
    let mut refused: Option<(usize, &Waiting)> = None;

    // Unread jobs matter while there is a card to give, or a reservation to make on a full host.
    while let Some((turn, job)) =
        walk.next(|| host.open.has_card_to_give(state.rules) || (may_reserve && plan.starts.is_empty()))
    {
        let is_keeper = host.keeper.as_ref().is_some_and(|keeper| keeper.reservation.turn == turn);
        let is_like_refused = refused.is_some_and(|(user, other)| {
            (user, other.needs, other.time_limit) == (turn.user, job.needs, job.time_limit)
        });
        if is_like_refused && !is_keeper {
            continue;
        }
        let criteria = criteria_of(turn, job);
        if walk.exceeds(turn, job, state) {
            refused = Some((turn.user, job));
            // Just as the job would reserve cards, it reserves its user's GPU limit: that user's later jobs are
            // skipped.
            if state.gpus_per_user >= Some(job.needs.gpus) && host.missing(criteria).is_some() {
                walk.standing[turn.user].passed = usize::MAX;
            }
            continue;
        }
        if let Some(gpus) = host.offer(turn, criteria, walk.standing[turn.user].last_start) {
            host.give(&gpus, job, contenders[turn.user].user);
            walk.start(turn, job);
            plan.starts.push((turn, gpus));
            refused = None;
            if is_keeper {
                (host.keeper, may_reserve) = (None, true);
            }
            // A reservation can wait until a card comes free.
            if !host.has_unheld_card() {
                break;
            }
            continue;
        }
        refused = Some((turn.user, job));
        if plan.drain.is_none()
            && job.waited >= state.rules.sharing.drain_after
            && host.has_shared_card()
            && keeps_here(turn, criteria)
            && host.drain(criteria)
        {
            plan.drain = Some(turn);
        }
        if let Some(keeper) = host.keeper.as_mut().filter(|_| is_keeper) {
            keeper.is_reached = true;
        } else if may_reserve && host.missing(criteria).is_some() {
            if job.needs.gpus > 1 && keeps_here(turn, criteria) {
                let since = contenders.iter().map(|user| user.last_start).max().unwrap_or(0);
                host.keeper =
                    Some(Keeper { reservation: Reservation { turn, since }, criteria, is_reached: true });
            }
            may_reserve = job.needs.gpus == 1 && host.has_unheld_card();
        }
        if !may_reserve && !host.has_unheld_card() {
            break;
        }
    }
    (plan.reservation, plan.unread) = (host.keeper.map(|keeper| keeper.reservation), walk.unread);

    let mut walk = Walk::new(contenders, |needs| needs.gpus == 0 && needs.allows_host(state.host));
    for _ in 0..state.view.free_cores {
        let Some((turn, job)) = walk.next(|| true) else { break };
        walk.start(turn, job);
        plan.starts.push((turn, Vec::new()));
    }
    Plan { unread: plan.unread.or(walk.unread), ..plan }
}

/// The order in which the jobs would start, if each could and none ended. Jobs without a GPU wait for
/// other things, and have a line of their own.
pub fn line(contenders: &[Contender], with_gpus: bool) -> Vec<Turn> {
    let mut walk = Walk::new(contenders, |needs| (needs.gpus > 0) == with_gpus);
    std::iter::from_fn(|| {
        let (turn, job) = walk.next(|| false)?;
        walk.start(turn, job);
        Some(turn)
    })
    .collect()
}

struct Keeper<'a> {
    reservation: Reservation,
    criteria: Criteria<'a>,
    /// The walk has reached the job with the reservation, so all further jobs are behind it.
    is_reached: bool,
}

/// The host as it would be after the starts planned so far.
struct Host<'a> {
    state: HostState<'a>,
    open: HostView,
    keeper: Option<Keeper<'a>>,
}

impl<'a> Host<'a> {
    fn missing(&self, criteria: Criteria) -> Option<usize> {
        missing(&self.open, criteria)
    }

    /// Closes as many shared cards as the job lacks, the emptiest first. Returns whether there were any.
    fn drain(&mut self, criteria: Criteria) -> bool {
        let lacking = self.missing(criteria).filter(|_| criteria.needs.share_mb.is_none()).unwrap_or(0);
        let is_shared = |card: &&mut Card| matches!(card.obstacle(criteria), Some(Obstacle::Shared { .. }));
        let mut shared: Vec<&mut Card> = self.open.cards.iter_mut().filter(is_shared).collect();
        shared.sort_by_key(|card| card.sharers.len());
        let hold = Hold::Job { job_id: String::new(), user: String::new(), ends_by: None };
        shared.into_iter().take(lacking).map(|card| card.hold = Some(hold.clone())).count() > 0
    }

    fn has_shared_card(&self) -> bool {
        self.open.cards.iter().any(|card| !card.sharers.is_empty())
    }

    fn has_unheld_card(&self) -> bool {
        self.open.cards.iter().any(|card| card.hold.is_none() && card.gpu.fault.is_none() && !card.excluded)
    }

    fn offer(&self, turn: Turn, criteria: Criteria, last_start: i64) -> Option<Vec<Gpu>> {
        let anywhere = best_offer(&self.open, criteria)?.gpus;
        let Some(keeper) = self.keeper.as_ref().filter(|keeper| keeper.reservation.turn != turn) else {
            return Some(anywhere);
        };
        let kept = keeper.criteria;
        let exactly = best_offer(&self.open, kept).map(|offer| offer.gpus);
        let is_kept = |card: &Card| {
            exactly.as_ref().map_or_else(|| card.obstacle(kept).is_none(), |gpus| gpus.contains(&card.gpu))
        };
        let rest = HostView {
            cards: self.open.cards.iter().filter(|card| !is_kept(card)).cloned().collect(),
            free_cores: 0,
            machine: None,
        };

        let is_ahead = !keeper.is_reached
            && (turn.user == keeper.reservation.turn.user || last_start <= keeper.reservation.since);
        let mut ends = Vec::from_iter(ends_of_jobs(&self.open, kept).map(|(_, end)| end));
        ends.sort();
        let fits_at = self
            .missing(kept)
            .and_then(|missing| ends.get(missing.checked_sub(1)?))
            .filter(|&&end| end < i64::MAX);
        let ends_first = criteria
            .asker
            .and_then(|asker| asker.time_limit)
            .zip(fits_at)
            .is_some_and(|(limit, &fits_at)| self.after(limit + self.state.grace) <= fits_at);
        best_offer(&rest, criteria).map(|offer| offer.gpus).or((is_ahead || ends_first).then_some(anywhere))
    }

    fn give(&mut self, gpus: &[Gpu], job: &Waiting, user: &str) {
        let ends_by = job.time_limit.map(|limit| self.after(limit));
        let given = self.open.cards.iter_mut().filter(|card| gpus.contains(&card.gpu));
        given.for_each(|card| card.give_to("", user, job.needs.share_mb, ends_by));
    }

    fn after(&self, duration: Duration) -> i64 {
        after(self.state.now, duration)
    }
}

struct Standing {
    holds: u32,
    last_start: i64,
    /// How many of the user's jobs have had their turn.
    passed: usize,
}

/// Goes through the jobs in order. The order changes as jobs start.
struct Walk<'c, 'a, F> {
    contenders: &'c [Contender<'a>],
    standing: Vec<Standing>,
    takes_part: F,
    /// A time that is later than every start so far.
    clock: i64,
    /// The contender at which the walk has stopped, since their jobs have not been read.
    unread: Option<usize>,
}

impl<'c, 'a, F: Fn(&Needs) -> bool> Walk<'c, 'a, F> {
    fn new(contenders: &'c [Contender<'a>], takes_part: F) -> Self {
        let standing = contenders
            .iter()
            .map(|user| Standing { holds: user.holds, last_start: user.last_start, passed: 0 })
            .collect();
        let clock = contenders.iter().map(|user| user.last_start).max().unwrap_or(0);
        Walk { contenders, standing, takes_part, clock, unread: None }
    }

    /// At a contender whose jobs have not been read, it stops if `unread_jobs_matter`, and otherwise passes them over.
    fn next(&mut self, unread_jobs_matter: impl Fn() -> bool) -> Option<(Turn, &'c Waiting<'a>)> {
        loop {
            let has_jobs_left = |&user: &usize| {
                self.standing[user].passed < self.contenders[user].jobs.as_ref().map_or(1, Vec::len)
            };
            let rank = |&user: &usize| {
                (self.standing[user].holds, self.standing[user].last_start, self.contenders[user].user)
            };
            let user = (0..self.contenders.len()).filter(has_jobs_left).min_by_key(rank)?;
            self.standing[user].passed += 1;
            let job = match &self.contenders[user].jobs {
                Some(jobs) => &jobs[self.standing[user].passed - 1],
                None if unread_jobs_matter() => {
                    self.unread = Some(user);
                    return None;
                }
                None => continue,
            };
            if (self.takes_part)(job.needs) {
                return Some((Turn { user, key: job.key }, job));
            }
        }
    }

    fn exceeds(&self, turn: Turn, job: &Waiting, state: HostState) -> bool {
        state
            .gpus_per_user
            .is_some_and(|most| self.standing[turn.user].holds.saturating_add(job.needs.gpus) > most)
    }

    fn start(&mut self, turn: Turn, job: &Waiting) {
        self.clock = self.clock.saturating_add(1);
        let standing = &mut self.standing[turn.user];
        (standing.holds, standing.last_start) = (standing.holds.saturating_add(job.needs.gpus), self.clock);
    }
}
