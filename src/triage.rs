//! Sorting out attempts that have gone quiet: those that need no host are dealt with here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpudibs_jobs::{Attempt, AttemptId, Claimant, End, Launcher, Status, Ticket, Tickets, index};
use gpudibs_pool::{Pool, account};
use gpudibs_remote::settle;

use crate::{output, publish};

#[derive(Default)]
pub struct Triage {
    /// The attempts that only their host can judge.
    pub by_host: BTreeMap<String, Vec<AttemptId>>,
    /// Those that never started, and that nobody was going to start.
    pub stranded: Vec<(AttemptId, End)>,
}

/// Deals with the attempts that need no host, and sorts the rest by theirs.
pub fn triage(pool: &Pool, attempts: BTreeSet<AttemptId>, dry_run: bool) -> Triage {
    let mut triage = Triage::default();
    for id in attempts {
        if let Err(error) = triage.sort(pool, &id, dry_run) {
            output::warn(error.to_string());
        }
    }
    triage
}

impl Triage {
    fn sort(&mut self, pool: &Pool, id: &AttemptId, dry_run: bool) -> gpudibs_pool::Result<()> {
        let Some(attempt) = Attempt::open(&pool.jobs()?, id)?.filter(Attempt::is_mine) else {
            return if dry_run {
                Ok(())
            } else {
                withdraw_signs(pool, id, |_, age| age > Launcher::PATIENCE)
            };
        };
        match attempt.claimant()? {
            Some(Claimant::Run(run)) => {
                self.by_host.entry(run.host.clone()).or_default().push(id.clone());
                if !dry_run {
                    // A launcher's, or that of a supervisor that lost the claim and died.
                    let token = attempt.claim()?.map(|claim| claim.token).unwrap_or_default();
                    withdraw_signs(pool, id, |sign, age| sign.token != token && age > index::STALE)?;
                }
            }
            Some(Claimant::End(end)) if !dry_run => drop(settle::declare(pool, &attempt, &end)?),
            Some(Claimant::End(_)) => {}
            None => {
                let spec = attempt.spec()?;
                let is_abandoned = spec.is_abandoned();
                // Looked for only now: a launcher writes the ticket before it exits.
                let tickets = Tickets::mine(pool)?;
                let end = End::declared(
                    Status::Cancelled,
                    "not started: its submit died before it had found a host",
                );
                match (tickets.has(id)?, spec.is_automatic_retry()) {
                    (true, _) | (_, true) if dry_run => {}
                    (true, _) => withdraw_signs(pool, id, |sign, age| {
                        age > if sign.host.is_some() { Launcher::PATIENCE } else { index::STALE }
                    })?,
                    // Whoever published this automatic retry died before its ticket was written.
                    (false, true) => tickets.issue(id, &Ticket::of(&spec))?,
                    // A batch that was cut short goes on where it was.
                    (false, false) if is_abandoned && spec.batch.is_some() && !dry_run => {
                        publish::enrol(pool, &spec)?;
                        tickets.issue(id, &Ticket::of(&spec))?;
                    }
                    (false, false)
                        if is_abandoned
                            && (dry_run || settle::forestall(pool, &attempt, end.clone())?.is_none()) =>
                    {
                        self.stranded.push((id.clone(), end))
                    }
                    (false, false) => {}
                }
            }
        }
        Ok(())
    }
}

fn withdraw_signs(
    pool: &Pool,
    id: &AttemptId,
    is_idle: impl Fn(&index::Sign, Duration) -> bool,
) -> gpudibs_pool::Result<()> {
    let signs = index::signs(pool, &account::my_name())?;
    signs
        .iter()
        .filter(|(sign, shown)| sign.attempt == *id && is_idle(sign, shown.age()))
        .try_for_each(|(sign, _)| sign.withdraw(pool))
}
