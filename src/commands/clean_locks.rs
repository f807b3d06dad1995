//! `gpudibs clean-locks`

use std::collections::{BTreeSet, HashMap};

use gpudibs_jobs::{Attempt, AttemptId, End, Status, Waitlist, index};
use gpudibs_locks::{LockName, Locks};
use gpudibs_pool::{Hints, account};
use gpudibs_remote::protocol::{Reply, Request, Sweep, SweptLock};
use gpudibs_remote::settle;
use serde::Serialize;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::sessions;
use crate::ssh::Trouble;
use crate::triage::triage;
use crate::{output, runners, slurm};

#[derive(clap::Args)]
pub struct Args {
    /// Say what would be done, and do nothing
    #[arg(long)]
    dry_run: bool,
    /// On this host, also remove locks in doubt; if it cannot be reached, end your jobs there as lost
    #[arg(long, value_name = "HOST")]
    force: Vec<String>,
}

#[derive(Default, Serialize)]
struct Report {
    dry_run: bool,
    removed: Vec<LockReport>,
    /// Locks in doubt, which only `--force` removes.
    kept: Vec<LockReport>,
    settled: Vec<JobReport>,
    /// The hosts on which a runner was started.
    revived: Vec<String>,
    errors: Vec<HostError>,
}

#[derive(Serialize)]
struct LockReport {
    host: String,
    path: String,
    job_id: Option<String>,
    user: Option<String>,
    reason: String,
}

#[derive(Serialize)]
struct JobReport {
    job_id: String,
    status: Status,
    reason: Option<String>,
}

#[derive(Serialize)]
struct HostError {
    host: String,
    error: String,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    context.tended.set(true);
    let pool = &context.pool;
    let active = index::signs(pool, &account::my_name())?.into_iter().map(|(sign, _)| sign.attempt);
    let mine = triage(pool, active.collect(), args.dry_run);
    if context.is_slurm() {
        if args.dry_run || !args.force.is_empty() {
            return Err(slurm::refuse(
                "--dry-run or --force",
                "there are no locks, and only jobs that Slurm is done with are settled",
            ));
        }
        let mut report = Report::default();
        report.add_settled([mine.stranded, slurm::sync(context)?].concat());
        return if context.json { output::json(&report) } else { report.print() }.map(|()| 0);
    }
    // A host that has left the list may still have jobs.
    let (unlisted, listed): (Vec<String>, Vec<String>) =
        args.force.iter().cloned().partition(|host| mine.by_host.contains_key(host));
    let forced = [unlisted, context.hosts_named(&listed)?].concat();
    let hosts: BTreeSet<&String> =
        context.hosts()?.iter().map(|host| &host.name).chain(mine.by_host.keys()).collect();

    let tickets = Waitlist::read(pool, &account::my_name());
    tickets.damaged.values().for_each(|(_, error)| output::warn(error.to_string()));
    let unmanned = if args.dry_run {
        runners::missing(pool, &Hints::load(pool), tickets.entries.iter().map(|entry| &entry.ticket))
    } else {
        runners::unmanned_hosts(pool)?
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
    let sweep = |host: &String| Sweep {
        names: locks_of(host),
        attempts: attempts_on(host),
        force: forced.contains(host),
        revive: unmanned.contains(host),
        dry_run: args.dry_run,
    };
    let answers = sessions::ask_all(
        context,
        hosts.iter().map(|host| (pool.settings.host(host), Request::Sweep(sweep(host)))).collect(),
    )?;

    let mut report = Report { dry_run: args.dry_run, ..Report::default() };
    report.add_settled(mine.stranded.clone());
    let mut answered = false;
    for (host, answer) in answers {
        match answer.and_then(|reply| {
            if let Reply::Swept(swept) = reply { Ok(swept) } else { Err(Trouble::OffTopic) }
        }) {
            Ok(swept) => {
                answered = true;
                report.revived.extend(unmanned.get(&host.name).filter(|_| swept.errors.is_empty()).cloned());
                swept.locks.into_iter().for_each(|lock| report.add_lock(&host.name, lock));
                report.add_settled(swept.settled);
                report.errors.extend(
                    swept.errors.into_iter().map(|error| HostError { host: host.name.clone(), error }),
                );
            }
            Err(trouble) => {
                if forced.contains(&host.name) {
                    answered = true;
                    report.add_settled(give_up(context, &host.name, attempts_on(&host.name), args.dry_run)?);
                }
                report
                    .errors
                    .push(HostError { host: host.name, error: format!("{trouble}; its locks were left") });
            }
        }
    }
    if context.json { output::json(&report) } else { report.print() }?;
    if !answered {
        return Err(Failure::failed("no host could be used").hint("`gpudibs doctor` gives the fix for each"));
    }
    Ok(0)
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

/// Should the host come back, each supervisor finds an end that it did not write, and kills its job.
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
        let end = if dry_run {
            end.clone()
        } else {
            settle::declare(&context.pool, &Attempt::open_mine(&context.pool, &id)?, &end)?
        };
        Ok((id, end))
    };
    attempts.into_iter().map(give_up).collect()
}

impl Report {
    fn add_lock(&mut self, host: &str, lock: SweptLock) {
        let list = if lock.stale { &mut self.removed } else { &mut self.kept };
        // Two names for one machine both see it.
        if list.iter().all(|known| known.path != lock.path) {
            list.push(LockReport {
                host: host.into(),
                path: lock.path,
                job_id: lock.job_id,
                user: lock.user,
                reason: lock.why,
            });
        }
    }

    fn add_settled(&mut self, ends: Vec<(AttemptId, End)>) {
        self.settled.extend(ends.into_iter().map(|(id, end)| JobReport {
            job_id: id.job.to_string(),
            status: end.status,
            reason: end.reason,
        }));
    }

    fn print(&self) -> Result<()> {
        let (removed, settled) =
            if self.dry_run { ("would remove", "would settle") } else { ("removed", "settled") };
        let describe = |lock: &LockReport| match (&lock.user, &lock.job_id) {
            (Some(user), Some(job)) => format!("the lock of {user}'s job {job}: {}", lock.reason),
            _ => format!("a lock: {}", lock.reason),
        };
        for lock in &self.removed {
            output::line(format!("{}: {removed} {}", lock.host, describe(lock)))?;
        }
        for lock in &self.kept {
            output::line(format!(
                "{0}: kept {1}; to remove it: gpudibs clean-locks --force {0}",
                lock.host,
                describe(lock)
            ))?;
        }
        for job in &self.settled {
            let reason = job.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            output::line(format!("{settled} job {} as {}{reason}", job.job_id, job.status))?;
        }
        for host in &self.revived {
            output::line(format!(
                "{host}: {} a runner, since your jobs wait and it had none",
                if self.dry_run { "would start" } else { "started" }
            ))?;
        }
        self.errors.iter().for_each(|HostError { host, error }| output::warn(format!("{host}: {error}")));
        // cron mails whatever is printed.
        if self.removed.is_empty()
            && self.kept.is_empty()
            && self.settled.is_empty()
            && self.revived.is_empty()
            && std::io::IsTerminal::is_terminal(&std::io::stderr())
        {
            output::say("nothing to clean");
        }
        Ok(())
    }
}
