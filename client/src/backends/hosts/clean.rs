//! `clean-locks`: has every host remove its stale locks, settle its dead jobs and revive its runner.

use std::collections::{BTreeSet, HashMap};

use gpudibs_jobs::index::Heartbeat;
use gpudibs_jobs::{Attempt, AttemptId, Claimant, End, NodeEnd, Waitlist, end_node, settle};
use gpudibs_locks::{LockName, Locks};
use gpudibs_pool::{Hints, account, hosts};
use gpudibs_protocol::{CleanLocks, Cleaned, Settle};

use super::drivers::ask_all;
use super::names::check_host_names;
use super::runners;
use crate::Status;
use crate::backend::{CleanOptions, CleanReport, HostFailure};
use crate::context::Context;
use crate::failure::Result;
use crate::stale::StaleAttempts;

pub fn clean(context: &Context, mine: StaleAttempts, options: &CleanOptions) -> Result<CleanReport> {
    let pool = &context.pool;
    // A host that has left the list may still have jobs.
    let (unlisted, listed): (Vec<String>, Vec<String>) =
        options.force.iter().cloned().partition(|host| mine.by_host.contains_key(host));
    let listed = hosts::expand_lists(&listed)?;
    check_host_names(context, &listed)?;
    let forced = [unlisted, listed].concat();
    let hosts: BTreeSet<&String> =
        context.hosts()?.iter().map(|host| &host.name).chain(mine.by_host.keys()).collect();

    let tickets = Waitlist::read(pool, &account::my_name());
    tickets.damaged.values().for_each(|(_, error)| context.warn(error.to_string()));
    let (hints, waiting) = (Hints::load(pool), || tickets.entries.iter().map(|entry| &entry.ticket));
    // Only its host can tell at once that a runner is dead or stopped, so each host that needs one is asked.
    let needs_runner = runners::wanted(pool, &hints, waiting());
    let without_runner = if options.dry_run {
        runners::missing(pool, &hints, waiting())
    } else {
        runners::hosts_without_runner(pool)?
    };
    let locks = locks_by_host(context)?;
    let locks_of = |host: &String| {
        locks
            .iter()
            .filter(|(_, at)| at.as_ref().is_none_or(|at| at == host))
            .map(|(name, _)| name.clone())
            .collect()
    };
    let attempts_on = |host: &str| mine.by_host.get(host).cloned().unwrap_or_default();
    let request = |host: &String| CleanLocks {
        names: locks_of(host),
        settle: Settle { attempts: attempts_on(host), revive: needs_runner.contains(host) },
        force: forced.contains(host),
        dry_run: options.dry_run,
    };
    let hosts = hosts.iter().map(|host| pool.settings.host(host)).collect();
    let answers = ask_all(context, hosts, |drivers, host| drivers.of(host).clean_locks(request(&host.name)))?;

    let mut report = CleanReport { dry_run: options.dry_run, ..CleanReport::default() };
    report.add_settled(mine.stranded.clone());
    let mut answered = false;
    for (host, answer) in answers {
        match answer {
            Ok(Cleaned { locks, settled }) => {
                answered = true;
                if settled.has_started_runner || (options.dry_run && without_runner.contains(&host.name)) {
                    report.revived.push(host.name.clone());
                }
                locks.into_iter().for_each(|lock| report.add_lock(&host.name, lock));
                report.add_settled(settled.ends);
                report.errors.extend(
                    settled.errors.into_iter().map(|error| HostFailure { host: host.name.clone(), error }),
                );
            }
            Err(error) => {
                if forced.contains(&host.name) {
                    answered = true;
                    report.add_settled(give_up(
                        context,
                        &host.name,
                        attempts_on(&host.name),
                        options.dry_run,
                    )?);
                }
                report
                    .errors
                    .push(HostFailure { host: host.name, error: format!("{error}; its locks were left") });
            }
        }
    }
    Ok(CleanReport { has_failed: !answered, ..report })
}

/// Each GPU lock with its host, where the hints know it. A host cannot name a card that has failed.
fn locks_by_host(context: &Context) -> Result<Vec<(LockName, Option<String>)>> {
    let hints = Hints::load(&context.pool);
    let mut hinted = HashMap::new();
    for host in context.hosts()? {
        hinted.extend(hints.gpus(&host.name).map(|gpu| (gpu.uuid, &host.name)));
    }
    let place = |name: LockName| Some((name.clone(), hinted.get(name.gpu_uuid()?).map(|&host| host.clone())));
    Ok(Locks::open(&context.pool)?.names()?.into_iter().filter_map(place).collect())
}

/// Ends the jobs on a host that cannot be reached. Should it come back, each supervisor finds an end that it did not
/// write, and kills its job.
fn give_up(
    context: &Context,
    host: &str,
    attempts: Vec<AttemptId>,
    dry_run: bool,
) -> Result<Vec<(AttemptId, End)>> {
    let end = End::declared(
        Status::Lost,
        format!("given up by clean-locks --force, as {host} could not be reached"),
    );
    let give_up = |id: AttemptId| {
        if dry_run {
            return Ok(Some((id, end.clone())));
        }
        let (pool, attempt) = (&context.pool, Attempt::open_mine(&context.pool, &id)?);
        Heartbeat::flag(pool, &attempt)?;
        let end = match attempt.claimant()? {
            // The attempt ends once its other nodes have stopped.
            Some(Claimant::Run(run)) if run.spans_hosts() => {
                let rank = run.hosts().position(|own| own == host).unwrap_or(0);
                end_node(
                    pool,
                    &attempt,
                    &run,
                    &NodeEnd { rank, end: end.clone(), stop: None, has_lost_touch: false },
                    true,
                )?
            }
            _ => Some(settle::declare(pool, &attempt, &end)?),
        };
        Ok(end.map(|end| (id, end)))
    };
    attempts.into_iter().filter_map(|id| give_up(id).transpose()).collect()
}
