//! Putting a job's folder into the pool. A heartbeat lets recovery find the job until it has a ticket or a claim.

use std::borrow::Cow;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::index::Heartbeat;
use gpudibs_jobs::{Attempt, Batch, Circumstances, Eligibility, Spec, Ticket, Tickets};
use gpudibs_pool::{OrLog, Pool, Timestamp, variables};

use crate::failure::{Failure, Result};
use crate::job::Job;
use crate::keyed;
use crate::spare_heartbeats::SpareHeartbeats;

/// What to do with a job that cannot start at once.
#[derive(Clone, Copy, PartialEq)]
pub enum QueueMode {
    Refuse,
    Queue,
    /// Queue the job on hold, even if it could start.
    Hold,
}

/// Publishes a job with its ticket, without telling a runner or Slurm.
pub fn enqueue_unsent(pool: &Pool, spec: &Spec, environment: &Environment, mode: QueueMode) -> Result<Job> {
    Enqueuer::new(pool).enqueue(
        spec,
        environment,
        &Ticket { held: mode == QueueMode::Hold, ..Ticket::of(spec) },
    )
}

/// Puts many validated jobs into the queue, without telling any runner.
pub struct Enqueuer<'a> {
    pool: &'a Pool,
    spare_heartbeats: SpareHeartbeats<'a>,
    /// The previous job's batch, which knows its next number.
    batch: Option<Batch>,
}

impl<'a> Enqueuer<'a> {
    pub fn new(pool: &'a Pool) -> Enqueuer<'a> {
        Enqueuer { pool, spare_heartbeats: SpareHeartbeats::new(pool), batch: None }
    }

    pub fn enqueue(&mut self, spec: &Spec, environment: &Environment, ticket: &Ticket) -> Result<Job> {
        let (heartbeat, attempt) = with_heartbeat(self.pool, spec, environment, &mut self.spare_heartbeats)?;
        if let Some(member) = &spec.batch {
            let known = self.batch.take().filter(|batch| batch.id == member.id);
            let batch = known
                .map_or_else(|| Batch::ensure(self.pool, &member.id, &member.name, member.max_running), Ok)?;
            self.batch.insert(batch).add_member(&attempt.id)?;
        }
        Tickets::mine(self.pool)?.issue(&attempt.id, ticket)?;
        self.spare_heartbeats.give_back(heartbeat);
        Ok(Job::of(attempt)?)
    }
}

/// Whether the attempt has a ticket or a claim. The ticket is checked first, since a claim may replace it meanwhile.
pub fn has_ticket_or_claim(pool: &Pool, attempt: &Attempt) -> bool {
    Tickets::mine(pool)
        .and_then(|tickets| Ok(tickets.has(&attempt.id)? || attempt.has_claim()?))
        .unwrap_or(false)
}

/// Gives the attempt its number in its batch, if it is in one.
pub fn add_member(pool: &Pool, spec: &Spec) -> gpudibs_pool::Result<()> {
    let Some(member) = &spec.batch else { return Ok(()) };
    Batch::ensure(pool, &member.id, &member.name, member.max_running)?.add_member(&spec.id())
}

pub fn with_heartbeat(
    pool: &Pool,
    spec: &Spec,
    environment: &Environment,
    spare: &mut SpareHeartbeats,
) -> Result<(Heartbeat, Attempt)> {
    let heartbeat = spare.show(spec)?;
    let published = publish(pool, spec, environment);
    // The folder may exist in spite of an error. The heartbeat must then stay, so that recovery finds it.
    if published.is_err() && !pool.jobs()?.has(&heartbeat.attempt.to_string())? {
        heartbeat.withdraw(pool).or_log("remove a heartbeat");
    }
    Ok((heartbeat, published?))
}

fn publish(pool: &Pool, spec: &Spec, environment: &Environment) -> Result<Attempt> {
    // `prune` moves the first attempt away and then looks for a heartbeat, so either it or this retry sees the other.
    if spec.attempt > 1 && !pool.jobs()?.has(spec.job_id.as_str())? {
        return Err(Failure::failed(format!("job {} has just been pruned", spec.job_id)));
    }
    let attempt = Attempt::publish(pool, spec, &with_batch_name(spec, environment))?;
    if spec.attempt > 1 && attempt.spec()?.launcher != spec.launcher {
        return Err(Failure::failed(format!(
            "{} {} has just been retried by another command",
            spec.job_name,
            spec.job_id.short()
        )));
    }
    // The key of a sweep is that of its batch.
    if let Some(key) = spec.key.as_ref().filter(|_| spec.attempt == 1 && spec.sweep.is_none()) {
        keyed::take(pool, key, &attempt)?;
    }
    Ok(attempt)
}

pub fn with_batch_name<'a>(spec: &Spec, environment: &'a Environment) -> Cow<'a, Environment> {
    let mut environment = Cow::Borrowed(environment);
    if let Some(batch) = &spec.batch {
        environment.to_mut().insert(variables::BATCH.into(), batch.name.as_str().into());
    }
    environment
}

/// Builds a job's first ticket, without the dependencies that are met already, and says whether the job may start.
pub fn first_ticket(pool: &Pool, spec: &Spec, mode: QueueMode) -> Result<(Ticket, Eligibility)> {
    let mut ticket = Ticket { held: mode == QueueMode::Hold, ..Ticket::of(spec) };
    let circumstances = Circumstances::read(pool, &spec.job_id, &mut ticket)?;
    let eligibility = Eligibility::of(&ticket, circumstances, Timestamp::now());
    Ok((ticket, eligibility))
}
