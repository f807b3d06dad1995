//! Holding, releasing and reordering jobs that wait.

use std::time::{Duration, Instant};

use gpudibs_jobs::{Change, Ticket, Tickets, index, settle};
use gpudibs_pool::{Error, account};

use crate::backend::Feature;
use crate::client::Client;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::Job;

/// How long a job's own submit, or a supervisor that is about to claim it, is waited for.
const WAIT_FOR_OTHERS: Duration = Duration::from_secs(3);

impl Client {
    /// Makes the change to each job. `on_each` hears how that went, and one job's failure does not stop the others.
    pub fn change(
        &self,
        jobs: &mut [Job],
        change: &Change,
        mut on_each: impl FnMut(&Job, Result<()>),
    ) -> Result<()> {
        if let Change::Priority(_) = change {
            self.backend.require(Feature::Priority)?;
        }
        self.backend.reorder(jobs, change, &mut |job| {
            let outcome = record(self, job, change);
            let ticket = outcome.as_ref().ok().cloned();
            on_each(job, outcome.map(drop));
            ticket
        })
    }
}

/// The ticket of a job that waits, or `None` for one that is damaged. Follows the job to a retry that is due.
pub(crate) fn await_ticket(context: &Context, job: &mut Job) -> Result<Option<Ticket>> {
    let (pool, began) = (&context.pool, Instant::now());
    loop {
        job.refresh()?;
        if !job.is_queued() {
            return Err(not_waiting(job));
        }
        if let Some(end) = &job.retry_after {
            settle::conclude(pool, &job.attempt, end)?;
            continue;
        }
        match Tickets::mine(pool)?.read(&job.attempt.id) {
            Ok(Some(ticket)) => return Ok(Some(ticket)),
            Err(Error::Damaged { .. }) => return Ok(None),
            Err(error) => return Err(error.into()),
            Ok(None) if began.elapsed() < WAIT_FOR_OTHERS => std::thread::sleep(Duration::from_millis(20)),
            Ok(None) => {
                return Err(Failure::failed(format!("{} is still being submitted", job.label()))
                    .hint("try again in a moment"));
            }
        }
    }
}

fn not_waiting(job: &Job) -> Failure {
    Failure::failed(format!("{} is {}, not waiting", job.label(), job.status()))
}

pub(crate) fn record(context: &Context, job: &mut Job, change: &Change) -> Result<Ticket> {
    let (pool, old, began) = (&context.pool, await_ticket(context, job)?, Instant::now());
    job.attempt.record_change(change)?;
    let ticket = job.attempt.renew_ticket(pool, old.as_ref())?;
    job.spec.priority = ticket.priority;

    // A supervisor that read the ticket just before the change has a heartbeat, and will claim.
    let is_claiming = |job: &Job| {
        index::heartbeats(pool, &account::my_name()).is_ok_and(|heartbeats| {
            heartbeats
                .iter()
                .any(|(heartbeat, _)| heartbeat.attempt == job.attempt.id && heartbeat.host.is_some())
        })
    };
    while *change == Change::Hold
        && is_claiming(job)
        && job.attempt.claim()?.is_none()
        && began.elapsed() < 2 * WAIT_FOR_OTHERS
    {
        std::thread::sleep(Duration::from_millis(5));
        job.attempt.dir.refresh();
    }
    job.refresh()?;
    if !job.is_queued() {
        settle::audit_ticket(pool, &job.attempt.id)?;
        if *change == Change::Hold {
            return Err(not_waiting(job));
        }
    }
    Ok(ticket)
}
