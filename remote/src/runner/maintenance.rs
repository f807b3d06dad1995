//! A runner's maintenance: settling jobs whose supervisor has died, and removing tickets that are no longer needed.
//! Each is done when there is a reason to, and otherwise seldom.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, AttemptId, index, settle};
use gpudibs_locks::{Holder, Life, ProcessId};
use gpudibs_pool::{OrLog, Pool};

use crate::orphans;

const UNWATCHED: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_secs(1);

pub struct Maintenance {
    /// The supervisors that have had a lock here, and have not been seen to go.
    supervisors: HashSet<ProcessId>,
    /// The supervisors of dead holders that have been seen already, so that a stale lock prompts only one check.
    dead: HashSet<ProcessId>,
    settles_at: Option<Instant>,
    audits: Vec<AttemptId>,
    pub is_under_way: bool,
    due_at: Instant,
}

impl Maintenance {
    pub fn new() -> Maintenance {
        Maintenance {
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

    /// Schedules a check for dead jobs, for a job whose lock the runner does not read because no ticket needs it.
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
            for id in &audits {
                settle::audit_ticket(pool, id).or_log("check a ticket");
            }
            if settles { settle_dead(pool, host) } else { 0 }
        })
    }
}

/// Settles the user's dead attempts on the host. Returns how many attempts are left there.
pub fn settle_dead(pool: &Pool, host: &str) -> usize {
    let settle = |id| Attempt::open_mine(pool, id).and_then(|attempt| orphans::settle(pool, &attempt));
    index::attempts_on(pool, host)
        .unwrap_or_default()
        .iter()
        .filter(|id| settle(id).or_log("settle a job").flatten().is_none())
        .count()
}
