//! Bringing the pool and Slurm into step.

use gpudibs_jobs::{Attempt, AttemptId, End, Tickets, index, settle};
use gpudibs_locks::Life;
use gpudibs_pool::Pool;
use gpudibs_slurm::Listing;

use super::deferred::{active, ensure_sender, is_due_to_be_sent, is_held};
use super::sbatch::SbatchSubmitter;
use crate::Status;
use crate::context::Context;
use crate::failure::Result;
use crate::job::Job;

/// Whether it is time to ask Slurm about this user's jobs.
pub fn is_due(pool: &Pool) -> bool {
    Listing::is_due(pool) && active(pool).is_ok_and(|attempts| !attempts.is_empty())
}

/// Ends the user's jobs that Slurm is done with, and sends those that it lacks. Returns the ends.
pub fn sync(context: &Context) -> Result<Vec<(AttemptId, End)>> {
    sync_and_send(context, Deferred::LeaveToSender)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Deferred {
    Send,
    LeaveToSender,
}

pub fn sync_and_send(context: &Context, deferred: Deferred) -> Result<Vec<(AttemptId, End)>> {
    let (pool, folder) = (&context.pool, context.pool.jobs()?);
    let (mut open, mut unsent) = (Vec::new(), Vec::new());
    for id in active(pool)? {
        let Some(mut attempt) = Attempt::open(&folder, &id)?.filter(|attempt| attempt.is_mine()) else {
            continue;
        };
        attempt.dir.park();
        match (attempt.outcome(), attempt.sent()) {
            (Ok(Some(end)), _) if end.finished_at.age() > index::STALE => settle::audit_ticket(pool, &id)?,
            (Ok(Some(_)), _) => {}
            (Ok(None), Ok(None)) if !attempt.has_claim()? => unsent.push(attempt),
            (Ok(None), _) => open.push(attempt),
            (Err(error), _) => context.warn(error.to_string()),
        }
    }
    let ids: Vec<AttemptId> = open.iter().map(|attempt| attempt.id.clone()).collect();
    Listing::announce(pool)?;
    let mut jobs: Vec<Job> = gpudibs_slurm::sync(pool, open, |listing| listing.keep(pool))??
        .into_iter()
        .filter_map(|attempt| Job::of(attempt).ok())
        .collect();
    for job in unsent.into_iter().filter_map(|attempt| Job::of(attempt).ok()) {
        let has_ticket = Tickets::mine(pool)?.has(&job.attempt.id)?;
        if job.spec.interactive && job.spec.launcher.life() == Life::Dead {
            settle::end_before_start(
                pool,
                &job.attempt,
                End::declared(Status::Cancelled, "its `gpudibs shell` is gone"),
            )?;
        } else if has_ticket
            && !job.spec.interactive
            && (job.spec.is_abandoned() || job.attempt.deferral().is_some())
        {
            jobs.push(job);
        }
    }
    if deferred == Deferred::LeaveToSender && jobs.iter().any(|job| is_due_to_be_sent(pool, &job.attempt)) {
        ensure_sender(context);
    }
    jobs.retain(|job| {
        job.attempt.deferral().is_none() || (deferred == Deferred::Send && !is_held(pool, &job.attempt))
    });
    jobs.sort_by_key(|job| job.spec.submitted_at);
    SbatchSubmitter::for_accepted(context).send_all(jobs)?;
    let end = |id: AttemptId| Some((id.clone(), Attempt::open(&folder, &id).ok()??.outcome().ok()??));
    Ok(ids.into_iter().filter_map(end).collect())
}
