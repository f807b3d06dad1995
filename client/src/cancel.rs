//! Cancelling jobs. A cancel is recorded in the job's folder first, so it holds even if the back end is not reached.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, Run, Tickets, settle};
use gpudibs_policy::count;
use gpudibs_pool::{Error, duration};

use crate::client::Client;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::Job;
use crate::recovery::RecoveryPoller;

/// How long a supervisor gets to find the `cancel` file, and to write the end.
const SLACK: Duration = Duration::from_secs(5);

/// After this long, a cancel tells the user that it is waiting, and calls the back end's `insist`.
const SLOW_AFTER: Duration = Duration::from_secs(2);

impl Client {
    /// Returns once the jobs have ended and their GPUs are free.
    pub fn cancel(&self, jobs: &mut [Job]) -> Result<()> {
        let (mut canceller, mut cancelled, mut poller) =
            (self.backend.begin_cancel()?, HashSet::new(), RecoveryPoller::default());
        let grace = jobs.iter().map(|job| job.spec.grace(&self.pool)).max().unwrap_or_default();
        let (mut began, mut is_slow) = (None::<Instant>, false);
        loop {
            // The newest first: a dependant would otherwise be skipped, or a waiting job take the freed card.
            let mut running = Vec::new();
            for job in jobs.iter_mut().rev().filter(|job| !job.is_finished()) {
                running.extend(advance(self, job, &mut cancelled)?.map(|run| (job.attempt.id.clone(), run)));
            }
            canceller.notify(jobs, running, began.map_or(Duration::ZERO, |began| began.elapsed()));
            // The clock starts after the first round, since cancelling thousands of waiting jobs takes a while.
            let waited = began.get_or_insert_with(Instant::now).elapsed();
            let unfinished = Vec::from_iter(jobs.iter().filter(|job| !job.is_finished()));
            if unfinished.is_empty() {
                canceller.finish();
                return Ok(());
            }
            if waited > SLOW_AFTER && !is_slow && self.pool.is_full() {
                self.note(
                    "the pool's disk is full, so a job that has been stopped may be unable to record its end",
                );
            }
            if waited > grace + SLACK + canceller.slack() {
                let which = if unfinished.len() == 1 {
                    "the job has".into()
                } else {
                    format!("{} jobs have", unfinished.len())
                };
                let failure = Failure::failed(format!("the cancel is recorded, but {which} not ended yet"));
                if self.pool.is_full() {
                    return Err(Failure::failed(format!(
                        "the pool's disk is full, or you are over quota, so {which} no end yet"
                    ))
                    .hint("make room, as with `gpudibs prune`; the end is then written by itself"));
                }
                return Err(canceller.explain_delay(&unfinished, failure));
            }
            if is_slow {
                poller.check(self, jobs);
            } else if waited > SLOW_AFTER {
                self.note(format!(
                    "waiting for {} to end; KILL follows TERM after {}",
                    count(unfinished.len(), "job"),
                    duration::format(grace)
                ));
                canceller.insist(&unfinished);
                is_slow = true;
            }
            canceller
                .wait(&unfinished, (waited / 4).clamp(Duration::from_millis(5), Duration::from_millis(200)));
        }
    }

    /// Takes out the jobs whose tickets are of a later format, which a cancel must not remove. Returns why, for each.
    pub fn leave_out_later_formats(&self, jobs: &mut Vec<Job>) -> Vec<Failure> {
        let (Ok(tickets), mut failures) = (Tickets::mine(&self.pool), Vec::new()) else { return Vec::new() };
        jobs.retain(|job| match job.is_queued().then(|| tickets.read(&job.attempt.id)) {
            Some(Err(error @ Error::LaterFormat { .. })) => {
                failures.push(error.into());
                false
            }
            _ => true,
        });
        failures
    }
}

/// Cancels the job's present attempt, if that has not been done. Returns its run if it has started.
fn advance(context: &Context, job: &mut Job, cancelled: &mut HashSet<AttemptId>) -> Result<Option<Run>> {
    let mut started = None;
    if cancelled.insert(job.attempt.id.clone()) {
        started = match (settle::cancel(&context.pool, &job.attempt), job.state.run()) {
            // On a full disk the `cancel` file may not be written, but the host can still be told to stop the job.
            (Err(error), Some(run)) => {
                context.warn(error.to_string());
                Some(run.clone())
            }
            (outcome, _) => outcome?,
        };
    }
    job.look()?;
    // No automatic retry follows a cancel. Concluding publishes one that is due, and cancels it.
    if let Some(end) = &job.retry_after {
        settle::conclude(&context.pool, &job.attempt, end)?;
        job.refresh()?;
        return Ok(None);
    }
    Ok(started)
}
