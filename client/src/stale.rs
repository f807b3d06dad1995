//! Sorting out attempts that have gone quiet: those that need no host are dealt with here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpudibs_jobs::{Attempt, AttemptId, Claim, Claimant, End, Launcher, Status, Tickets, index, settle};
use gpudibs_pool::{Pool, account};

use crate::context::Context;
use crate::publish;

#[derive(Default)]
pub struct StaleAttempts {
    /// The attempts that only their host can judge.
    pub by_host: BTreeMap<String, Vec<AttemptId>>,
    /// The attempts whose submit died before it had started or queued them, each with its end.
    pub stranded: Vec<(AttemptId, End)>,
}

/// Deals with the attempts that need no host, and sorts the rest by theirs.
pub fn classify_stale(context: &Context, attempts: BTreeSet<AttemptId>, dry_run: bool) -> StaleAttempts {
    let mut stale = StaleAttempts::default();
    for id in attempts {
        if let Err(error) = stale.classify(&context.pool, &id, dry_run) {
            context.warn(error.to_string());
        }
    }
    stale
}

impl StaleAttempts {
    fn classify(&mut self, pool: &Pool, id: &AttemptId, dry_run: bool) -> gpudibs_pool::Result<()> {
        let Some(attempt) = Attempt::open(&pool.jobs()?, id)?.filter(|attempt| attempt.is_mine()) else {
            return if dry_run {
                Ok(())
            } else {
                remove_heartbeats(pool, id, |_, age| age > Launcher::PATIENCE)
            };
        };
        match if dry_run { attempt.claimant() } else { attempt.claimant_after_go() }? {
            Some(Claimant::Run(run)) => {
                let (ranks, parts) = (attempt.unfinished_ranks(&run)?, run.parts());
                for part in ranks.iter().filter_map(|&rank| parts.get(rank)) {
                    self.by_host.entry(part.host().to_owned()).or_default().push(id.clone());
                }
                if !dry_run {
                    // Removes the stale heartbeats of a launcher, of a supervisor that lost the claim and died, or of a node
                    // that has ended.
                    let claim = attempt.claim()?;
                    let supervisors = Vec::from_iter(claim.iter().flat_map(Claim::supervisors));
                    let is_needed = |token: &str| {
                        ranks.iter().any(|&rank| supervisors.get(rank).is_some_and(|(own, _)| *own == token))
                    };
                    remove_heartbeats(pool, id, |heartbeat, age| {
                        !is_needed(&heartbeat.token) && age > index::STALE
                    })?;
                }
            }
            Some(Claimant::End(end)) if !dry_run => drop(settle::declare(pool, &attempt, &end)?),
            Some(Claimant::End(_)) => {}
            None => {
                let spec = attempt.spec()?;
                let is_abandoned = spec.is_abandoned();
                // The ticket is looked for after the launcher, since a launcher writes it before it exits.
                let tickets = Tickets::mine(pool)?;
                let end = End::declared(
                    Status::Cancelled,
                    "not started: its submit died before it had found a host",
                );
                match (tickets.has(id)?, spec.is_automatic_retry()) {
                    (true, _) | (_, true) if dry_run => {}
                    (true, _) => remove_heartbeats(pool, id, |heartbeat, age| {
                        age > if heartbeat.host.is_some() { Launcher::PATIENCE } else { index::STALE }
                    })?,
                    // Whoever published this automatic retry died before its ticket was written.
                    (false, true) => tickets.issue(id, &attempt.rebuilt_ticket()?)?,
                    // The batch's submit died before it had queued this job, so the job is queued now.
                    (false, false) if is_abandoned && spec.batch.is_some() && !dry_run => {
                        publish::add_member(pool, &spec)?;
                        tickets.issue(id, &attempt.rebuilt_ticket()?)?;
                    }
                    (false, false)
                        if is_abandoned
                            && (dry_run
                                || settle::end_before_start(pool, &attempt, end.clone())?.is_none()) =>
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

fn remove_heartbeats(
    pool: &Pool,
    id: &AttemptId,
    is_idle: impl Fn(&index::Heartbeat, Duration) -> bool,
) -> gpudibs_pool::Result<()> {
    let heartbeats = index::heartbeats(pool, &account::my_name())?;
    heartbeats
        .iter()
        .filter(|(heartbeat, shown)| heartbeat.attempt == *id && is_idle(heartbeat, shown.age()))
        .try_for_each(|(heartbeat, _)| heartbeat.withdraw(pool))
}
