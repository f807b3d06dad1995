//! Going through the waiting jobs of all users in the queue's order, which changes as jobs start.

use std::time::Duration;

use crate::Needs;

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
    /// How many more the user's pre-emptible jobs have.
    pub borrows: u32,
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

/// Jobs that wait for the same things. Each has an order of its own.
#[derive(Clone, Copy)]
pub(crate) struct Line {
    pub with_gpus: bool,
    pub is_preemptible: bool,
}

struct Standing {
    holds: u32,
    last_start: i64,
    /// How many of the user's jobs have had their turn.
    passed: usize,
}

pub(crate) struct Walk<'c, 'a> {
    contenders: &'c [Contender<'a>],
    standing: Vec<Standing>,
    line: Line,
    /// Only jobs that may run on this host take part.
    host: Option<&'c str>,
    /// A time that is later than every start so far.
    clock: i64,
    /// The contender at which the walk has stopped, since their jobs have not been read.
    pub unread: Option<usize>,
}

impl<'c, 'a> Walk<'c, 'a> {
    pub fn new(contenders: &'c [Contender<'a>], line: Line, host: Option<&'c str>) -> Self {
        let standing = |user: &Contender| Standing {
            holds: if line.is_preemptible { user.borrows } else { user.holds },
            last_start: user.last_start,
            passed: 0,
        };
        let clock = contenders.iter().map(|user| user.last_start).max().unwrap_or(0);
        Walk {
            contenders,
            standing: contenders.iter().map(standing).collect(),
            line,
            host,
            clock,
            unread: None,
        }
    }

    /// At a contender whose jobs have not been read, it stops if `unread_jobs_matter`, and otherwise passes them over.
    pub fn next(&mut self, unread_jobs_matter: impl Fn() -> bool) -> Option<(Turn, &'c Waiting<'a>)> {
        loop {
            let has_jobs_left = |&user: &usize| {
                self.standing[user].passed < self.contenders[user].jobs.as_ref().map_or(1, Vec::len)
            };
            let rank = |&user: &usize| {
                (self.standing[user].holds, self.standing[user].last_start, self.contenders[user].user)
            };
            let user = (0..self.contenders.len()).filter(has_jobs_left).min_by_key(rank)?;
            let Some(jobs) = &self.contenders[user].jobs else {
                if unread_jobs_matter() {
                    self.unread = Some(user);
                    return None;
                }
                self.pass_over(user);
                continue;
            };
            let passed = self.standing[user].passed;
            match jobs[passed..].iter().position(|job| self.takes_part(job.needs)) {
                Some(skipped) => {
                    let job = &jobs[passed + skipped];
                    self.standing[user].passed += skipped + 1;
                    return Some((Turn { user, key: job.key }, job));
                }
                None => self.pass_over(user),
            }
        }
    }

    fn takes_part(&self, needs: &Needs) -> bool {
        (needs.gpus > 0, needs.preemptible) == (self.line.with_gpus, self.line.is_preemptible)
            && self.host.is_none_or(|host| needs.allows_host(host))
    }

    /// Leaves out the rest of a user's jobs.
    pub fn pass_over(&mut self, user: usize) {
        self.standing[user].passed = usize::MAX;
    }

    pub fn last_start_of(&self, user: usize) -> i64 {
        self.standing[user].last_start
    }

    pub fn exceeds(&self, turn: Turn, job: &Waiting, gpus_per_user: Option<u32>) -> bool {
        gpus_per_user
            .is_some_and(|most| self.standing[turn.user].holds.saturating_add(job.needs.total_gpus()) > most)
    }

    pub fn start(&mut self, turn: Turn, job: &Waiting) {
        self.clock = self.clock.saturating_add(1);
        let standing = &mut self.standing[turn.user];
        (standing.holds, standing.last_start) =
            (standing.holds.saturating_add(job.needs.total_gpus()), self.clock);
    }
}
