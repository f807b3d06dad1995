//! `gpudibs cancel`

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, Run, Status, Tickets, files};
use gpudibs_locks::Holder;
use gpudibs_policy::count;
use gpudibs_pool::{Error, Pool, duration};
use gpudibs_remote::protocol::Request;
use gpudibs_remote::{lines, settle};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::{Job, JobList};
use crate::selection::{Reading, Selection};
use crate::sessions::Sessions;
use crate::tend::Vigil;
use crate::{output, slurm};

/// How long a supervisor gets to find the `cancel` file, and to write the end.
const SLACK: Duration = Duration::from_secs(5);

/// How long a supervisor in Slurm gets to show that it has begun the stop, before `scancel` is called.
const PATIENCE_ON_SLURM: Duration = Duration::from_secs(10);
/// After this, it says that it waits, and tries other ways.
const MOMENT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let mut jobs = args.selection.resolve_mine(context, Reading::BeyondDoubt)?.jobs;
    let code = leave_out_later(&context.pool, &mut jobs);
    let was_over: Vec<bool> = jobs.iter().map(Job::is_finished).collect();
    let outcome = cancel(context, &mut jobs);
    if context.json {
        output::json(&JobList::of(&jobs))?;
    } else if jobs.is_empty() && code == 0 {
        output::say("no job to cancel");
    } else {
        for (job, was_over) in jobs.iter().zip(was_over).filter(|(job, _)| job.is_finished()) {
            match job.status() {
                Status::Cancelled if !was_over => output::say(format!("cancelled {}", job.label())),
                status => output::say(format!("{} had already ended: {status}", job.label())),
            }
        }
    }
    outcome.map(|()| code)
}

/// A cancel removes the ticket, which must not befall one of a later format. Returns the exit code.
fn leave_out_later(pool: &Pool, jobs: &mut Vec<Job>) -> u8 {
    let Ok(tickets) = Tickets::mine(pool) else { return 0 };
    let mut code = 0;
    jobs.retain(|job| match job.is_queued().then(|| tickets.read(&job.attempt.id)) {
        Some(Err(error @ Error::LaterFormat { .. })) => {
            let failure = Failure::from(error);
            output::report(&failure);
            code = failure.exit_code();
            false
        }
        _ => true,
    });
    code
}

/// Returns once the jobs have ended and their GPUs are free.
pub fn cancel(context: &Context, jobs: &mut [Job]) -> Result<()> {
    let pool = &context.pool;
    let (mut sessions, mut cancelled) = (Sessions::new(context)?, HashSet::new());
    let (mut first_round, grace) =
        (None, jobs.iter().map(|job| job.spec.grace(pool)).max().unwrap_or_default());
    let (mut troubles, mut warned, mut vigil, mut fetch_after) =
        (BTreeMap::new(), false, Vigil::new(), MOMENT);
    let slack = if context.is_slurm() { PATIENCE_ON_SLURM + SLACK } else { SLACK };
    let mut in_slurm: Vec<usize> = (0..jobs.len()).filter(|&at| !jobs[at].is_finished()).collect();
    loop {
        // The newest first: a dependant would otherwise be skipped, or a waiting job take the freed card.
        let mut by_host: BTreeMap<String, Vec<AttemptId>> = BTreeMap::new();
        for job in jobs.iter_mut().rev().filter(|job| !job.is_finished()) {
            if let Some(run) = advance(pool, job, &mut cancelled)? {
                by_host.entry(run.host).or_default().push(job.attempt.id.clone());
            }
        }
        if !context.is_slurm() {
            by_host.into_iter().for_each(|(host, attempts)| {
                sessions.ask(&pool.settings.host(&host), Request::Cancel(attempts))
            });
        } else {
            let waited = first_round.map_or(Duration::ZERO, |began: Instant| began.elapsed());
            let left_to_slurm =
                in_slurm.extract_if(.., |at| !is_left_to_supervisor(&jobs[*at], waited, grace));
            slurm::cancel(pool, &Vec::from_iter(left_to_slurm.filter_map(|at| jobs[at].slurm_job_id())));
            if warned {
                vigil.check(context, jobs);
            }
        }
        // Thousands of waiting jobs take a while, which must not count against those that run.
        let began = *first_round.get_or_insert_with(Instant::now);
        let left: Vec<&Job> = jobs.iter().filter(|job| !job.is_finished()).collect();
        if left.is_empty() {
            return Ok(());
        }
        if began.elapsed() > grace + slack {
            let hosts = left.iter().filter_map(|job| job.state.run()).map(|run| run.host.as_str());
            return Err(Failure::failed(format!(
                "the cancel is recorded, but {} not ended yet",
                if left.len() == 1 { "the job has".into() } else { format!("{} jobs have", left.len()) }
            ))
            .details(output::by_host(troubles))
            .hint(match context.is_slurm() {
                true => "it acts when the node can; `squeue --me` shows what Slurm is doing".into(),
                false => format!(
                    "it acts when the host can; if the host is gone for good: gpudibs clean-locks --force {}",
                    hosts.min().unwrap_or("HOST")
                ),
            }));
        }
        if !warned && began.elapsed() > MOMENT {
            output::say(format!(
                "waiting for {} to end; KILL follows TERM after {}",
                count(left.len(), "job"),
                duration::format(grace)
            ));
            warned = true;
            signal_supervisors(&mut sessions, pool, &left);
        }
        if began.elapsed() > fetch_after && !sessions.is_waiting() {
            fetch_after = began.elapsed() + MOMENT;
            fetch_ends(&mut sessions, pool, &left);
        }
        if let Some((host, Err(trouble))) =
            sessions.next((began.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(200)))
        {
            troubles.insert(host, trouble.to_string());
        }
    }
}

/// `scancel` would signal all of a job's processes at once, and its `--on-end` text too. So it is only for a job that
/// waits, or whose supervisor does not stop it.
fn is_left_to_supervisor(job: &Job, waited: Duration, grace: Duration) -> bool {
    let is_stopping =
        || waited < grace + PATIENCE_ON_SLURM && job.attempt.dir.has(files::STOPPING).unwrap_or(false);
    job.state.run().is_some() && (job.is_finished() || waited < PATIENCE_ON_SLURM || is_stopping())
}

/// The runner of a host without the shared disk may be busy with a long transfer.
fn fetch_ends(sessions: &mut Sessions, pool: &Pool, jobs: &[&Job]) {
    for host in pool.settings.unshared_hosts() {
        let there = jobs.iter().filter(|job| job.state.run().is_some_and(|run| run.host == host.name));
        let attempts = Vec::from_iter(there.map(|job| job.attempt.id.clone()));
        if !attempts.is_empty() {
            sessions.ask(host, Request::Settle { attempts, revive: false });
        }
    }
}

/// A host whose shared disk hangs can neither start the helper nor find the `cancel` file.
fn signal_supervisors(sessions: &mut Sessions, pool: &Pool, jobs: &[&Job]) {
    let mut by_host: BTreeMap<&str, Vec<Holder>> = BTreeMap::new();
    for run in jobs.iter().filter_map(|job| job.state.run()).filter(|run| run.slurm.is_none()) {
        by_host.entry(&run.host).or_default().push(run.holder.clone());
    }
    for (host, holders) in by_host {
        sessions.tell_shell(&pool.settings.host(host), &lines::terminate_line(&holders));
    }
}

/// Cancels the job's present attempt, if that has not been done. Returns its run if it has started.
fn advance(pool: &Pool, job: &mut Job, cancelled: &mut HashSet<AttemptId>) -> Result<Option<Run>> {
    let mut started = None;
    if cancelled.insert(job.attempt.id.clone()) {
        started = match (settle::cancel(pool, &job.attempt), job.state.run()) {
            // On a full disk even the `cancel` file may fail, and the host is then the only way.
            (Err(error), Some(run)) => {
                output::warn(error.to_string());
                Some(run.clone())
            }
            (outcome, _) => outcome?,
        };
    }
    job.look()?;
    // No automatic retry follows a cancel. Concluding publishes one that is due, and cancels it.
    if let Some(end) = &job.retry_after {
        settle::conclude(pool, &job.attempt, end)?;
        job.refresh()?;
        return Ok(None);
    }
    Ok(started)
}
