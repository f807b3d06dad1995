//! What a runner mends beside its work: jobs whose supervisor has died, and tickets that have outlived
//! their purpose. Either is looked for when there is a reason, and otherwise seldom.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, AttemptId, index};
use gpudibs_locks::{Holder, Life, ProcessId};
use gpudibs_pool::Pool;

use crate::settle;

const UNWATCHED: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_secs(1);

pub struct Chores {
    /// The supervisors that have had a lock here, and have not been seen to go.
    supervisors: HashSet<ProcessId>,
    /// Those that went with their job. A lock that stays is no reason to look again.
    dead: HashSet<ProcessId>,
    settles_at: Option<Instant>,
    audits: Vec<AttemptId>,
    pub is_under_way: bool,
    due_at: Instant,
}

impl Chores {
    pub fn new() -> Chores {
        Chores {
            supervisors: HashSet::new(),
            dead: HashSet::new(),
            settles_at: Some(Instant::now()),
            audits: Vec::new(),
            is_under_way: false,
            due_at: Instant::now(),
        }
    }

    pub fn watch<'a>(&mut self, holders: impl Iterator<Item = &'a Holder>) {
        let is_news = |holder: &&Holder| holder.life() != Life::Dead || self.dead.insert(holder.supervisor);
        self.supervisors.extend(holders.filter(is_news).map(|holder| holder.supervisor));
    }

    pub fn settle_soon(&mut self) {
        self.settles_at = Some(Instant::now());
    }

    /// For a job whose lock the runner does not read, as it has no ticket for that kind.
    pub fn settle_later(&mut self) {
        self.settles_at.get_or_insert(Instant::now() + UNWATCHED);
    }

    pub fn audit_soon(&mut self, tickets: impl IntoIterator<Item = AttemptId>) {
        self.audits.extend(tickets);
    }

    /// The work that is due, for a thread: ending a job that has lost its supervisor takes a grace period.
    /// It returns how many jobs it has found running.
    pub fn take_due(&mut self) -> Option<impl FnOnce(&Pool, &str) -> usize + use<>> {
        if self.is_under_way || Instant::now() < self.due_at {
            return None;
        }
        self.due_at = Instant::now() + PAUSE;
        let has_lost_one = self.supervisors.extract_if(ProcessId::is_gone).count() > 0;
        let settles = self.settles_at.take_if(|at| *at <= Instant::now()).is_some() || has_lost_one;
        let audits = std::mem::take(&mut self.audits);
        (settles || !audits.is_empty()).then_some(move |pool: &Pool, host: &str| {
            audits.iter().for_each(|id| drop(settle::audit_ticket(pool, id)));
            if settles { settle_dead(pool, host) } else { 0 }
        })
    }
}

/// Returns how many attempts are left on the host.
pub fn settle_dead(pool: &Pool, host: &str) -> usize {
    let settle = |id| Attempt::open_mine(pool, id).and_then(|attempt| settle::settle(pool, &attempt));
    index::attempts_on(pool, host)
        .unwrap_or_default()
        .iter()
        .filter(|id| !matches!(settle(id), Ok(Some(_))))
        .count()
}
