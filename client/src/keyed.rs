//! `submit --key`: finding the job that has a key, and taking one for a new job.

use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, End, Status, Tickets, index, settle, submit_key};
use gpudibs_locks::Life;
use gpudibs_pool::{Pool, account};

use crate::context::Context;
use crate::failure::{Cause, Failure, Result};
use crate::job::Job;

/// How long another submit of the same key gets to place its job.
const PATIENCE: Duration = Duration::from_secs(60);

/// The user's job with this key. If another submit is placing it, this waits to see whether that succeeds.
pub fn find(context: &Context, key: &str) -> Result<Option<Job>> {
    let (pool, began) = (&context.pool, Instant::now());
    loop {
        let Some(job) = holder(pool, key)?.1 else { return Ok(None) };
        if is_placed(pool, &job)? {
            // It may have been withdrawn since it was read.
            return Ok(holder(pool, key)?.1.filter(|again| again.id() == job.id()));
        } else if job.spec.launcher.life() == Life::Dead || began.elapsed() > PATIENCE {
            withdraw(pool, &job.attempt, "its submit did not finish")?;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Gives the key to a job that has just been published. If another job has it, this one is withdrawn.
pub fn take(pool: &Pool, key: &str, attempt: &Attempt) -> Result<()> {
    if let (count, None) = holder(pool, key)?
        && submit_key::take(pool, key, count, &attempt.id.job)?
    {
        return Ok(());
    }
    withdraw(pool, attempt, "another job has its key")?;
    Err(Failure::failed(format!("another job has taken the key {key}")).caused_by(Cause::KeyTaken))
}

/// How many jobs have had the key, and the one that has it. A job whose submit has failed does not.
fn holder(pool: &Pool, key: &str) -> Result<(u32, Option<Job>)> {
    let (count, id) = submit_key::last_job(pool, key)?;
    let job = id.map_or(Ok(None), |id| Job::load_or_pruned(pool, &id))?;
    Ok((count, job.filter(|job| !job.is_withdrawn())))
}

/// Whether the job's submit can no longer take it back.
fn is_placed(pool: &Pool, job: &Job) -> Result<bool> {
    if !job.is_queued() || job.attempt.id.number > 1 {
        return Ok(true);
    } else if !Tickets::mine(pool)?.has(&job.attempt.id)? {
        return Ok(job.attempt.has_claim()?);
    }
    let is_at_work = match job.spec.slurm {
        Some(_) => job.attempt.sent()?.is_none() && job.attempt.deferral().is_none(),
        None => index::listed(pool, &account::my_name())?
            .iter()
            .any(|it| it.attempt == job.attempt.id && it.host.is_none()),
    };
    Ok(!is_at_work || job.spec.is_abandoned())
}

/// The claim decides, so a job that starts at this moment is left alone.
fn withdraw(pool: &Pool, attempt: &Attempt, why: &str) -> Result<()> {
    let end = End { withdrawn: true, ..End::declared(Status::Cancelled, format!("not started: {why}")) };
    Ok(settle::end_before_start(pool, attempt, end).map(drop)?)
}
