//! A runner's maintenance: settling jobs whose supervisor has died, and removing tickets that are no longer needed.
//! Each is done when there is a reason to, and otherwise seldom.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use gpudibs_jobs::index::Heartbeat;
use gpudibs_jobs::{Attempt, AttemptId, Claim, Claimant, index, settle};
use gpudibs_locks::{Life, Lock, ProcessId};
use gpudibs_pool::{OrLog, Pool, Result, account};

use crate::orphans;

const UNWATCHED: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_secs(1);

/// Supervisors, each with its token.
pub type Supervisors = HashMap<ProcessId, String>;

pub struct Maintenance {
    /// The supervisors that have had a lock here, and have not been seen to go.
    supervisors: Supervisors,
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
            supervisors: HashMap::new(),
            dead: HashSet::new(),
            settles_at: Some(Instant::now()),
            audits: Vec::new(),
            is_under_way: false,
            due_at: Instant::now(),
        }
    }

    pub fn watch<'a>(&mut self, locks: impl Iterator<Item = &'a Lock>) {
        for Lock { holder, token, .. } in locks {
            if holder.life() != Life::Dead || self.dead.insert(holder.supervisor) {
                self.supervisors.insert(holder.supervisor, token.clone());
            }
        }
    }

    /// Watches the supervisors of the jobs that have been found running.
    pub fn finish(&mut self, running: Supervisors) {
        self.is_under_way = false;
        self.supervisors.extend(running);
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
    /// It returns the supervisors of the jobs that it has found running.
    pub fn take_due(&mut self) -> Option<impl FnOnce(&Pool, &str) -> Supervisors + use<>> {
        if self.is_under_way || Instant::now() < self.due_at {
            return None;
        }
        self.due_at = Instant::now() + PAUSE;
        let has_lost_one = self.supervisors.extract_if(|supervisor, _| supervisor.is_gone()).count() > 0;
        let settles = self.settles_at.take_if(|at| *at <= Instant::now()).is_some() || has_lost_one;
        let watched = HashSet::from_iter(self.supervisors.values().cloned());
        let audits = std::mem::take(&mut self.audits);
        (settles || !audits.is_empty()).then_some(move |pool: &Pool, host: &str| {
            for id in &audits {
                settle::audit_ticket(pool, id).or_log("check a ticket");
            }
            if settles { settle_dead(pool, host, &watched) } else { Supervisors::new() }
        })
    }
}

/// Settles the user's dead attempts on the host, and returns the supervisors of the others. `watched` are the tokens of
/// supervisors that are known to live, whose attempts need no look.
pub fn settle_dead(pool: &Pool, host: &str, watched: &HashSet<String>) -> Supervisors {
    let settle = |Heartbeat { attempt, token, .. }: Heartbeat| -> Result<_> {
        let attempt = Attempt::open_mine(pool, &attempt)?;
        let claim = orphans::settle(pool, &attempt)?.map_or_else(|| attempt.claim(), |_| Ok(None))?;
        let Some(claim @ Claim { by: Claimant::Run(run), .. }) = &claim else { return Ok(None) };
        let own = claim.supervisors().into_iter().zip(run.parts()).find(|((own, _), _)| *own == token);
        Ok(own
            .map(|(_, part)| &part.holder)
            .filter(|holder| holder.machine.is_here())
            .map(|holder| (holder.supervisor, token)))
    };
    let heartbeats = index::listed(pool, &account::my_name()).unwrap_or_default().into_iter();
    let unwatched = heartbeats
        .filter(|heartbeat| heartbeat.host.as_deref() == Some(host) && !watched.contains(&heartbeat.token));
    unwatched.filter_map(|heartbeat| settle(heartbeat).or_log("settle a job")?).collect()
}
