//! Putting a job's folder into the pool, under a sign of life that leads to it until someone has it in hand.

use std::borrow::Cow;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::index::Sign;
use gpudibs_jobs::{Attempt, Batch, Front, Spec, Ticket, Tickets};
use gpudibs_pool::{Pool, random_hex, variables};

use crate::failure::{Failure, Result};
use crate::job::Job;

/// What to do with a job that cannot start at once.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    Refuse,
    Queue,
    /// Queue it even if it could start, and on hold.
    Hold,
}

/// Publishes a job with its ticket, and tells nobody.
pub fn enqueue_unsent(
    pool: &Pool,
    spec: &Spec,
    environment: &Environment,
    patience: Patience,
) -> Result<Job> {
    let (sign, attempt) = under_sign(pool, spec, environment, None)?;
    enrol(pool, spec)?;
    Tickets::mine(pool)?
        .issue(&attempt.id, &Ticket { held: patience == Patience::Hold, ..Ticket::of(spec) })?;
    let _ = sign.withdraw(pool);
    Ok(Job::of(attempt)?)
}

/// Puts vetted jobs of a batch into the queue, without telling any runner.
pub struct Depositor<'a> {
    pool: &'a Pool,
    /// That of the last job, which has its ticket.
    spent_sign: Option<Sign>,
}

impl<'a> Depositor<'a> {
    pub fn new(pool: &'a Pool) -> Depositor<'a> {
        Depositor { pool, spent_sign: None }
    }

    pub fn deposit(
        &mut self,
        batch: &Batch,
        spec: &Spec,
        environment: &Environment,
        ticket: &Ticket,
    ) -> Result<Job> {
        let (sign, attempt) = under_sign(self.pool, spec, environment, self.spent_sign.take())?;
        batch.enrol(&attempt.id)?;
        Tickets::mine(self.pool)?.issue(&attempt.id, ticket)?;
        self.spent_sign = Some(sign);
        Ok(Job::of(attempt)?)
    }
}

impl Drop for Depositor<'_> {
    fn drop(&mut self) {
        let _ = self.spent_sign.take().map(|sign| sign.withdraw(self.pool));
    }
}

/// Whether the attempt has a ticket or a claim. In that order, since it goes from one to the other.
pub fn is_seen_to(pool: &Pool, attempt: &Attempt) -> bool {
    Tickets::mine(pool)
        .and_then(|tickets| Ok(tickets.has(&attempt.id)? || attempt.has_claim()?))
        .unwrap_or(false)
}

/// Gives the attempt its number in its batch. Returns why it must wait, if the batch is throttled.
pub fn enrol(pool: &Pool, spec: &Spec) -> gpudibs_pool::Result<Option<String>> {
    let Some(member) = &spec.batch else { return Ok(None) };
    let batch = Batch::ensure(pool, &member.id, &member.name, member.max_running)?;
    batch.enrol(&spec.id())?;
    let Some(most) = member.max_running else { return Ok(None) };
    let mut front = Front::default();
    front.advance(&batch, &pool.jobs()?, most)?;
    Ok((!front.admits(&spec.job_id, most)).then(|| throttled(most)))
}

pub fn under_sign(
    pool: &Pool,
    spec: &Spec,
    environment: &Environment,
    spent: Option<Sign>,
) -> Result<(Sign, Attempt)> {
    let sign = Sign { attempt: spec.id(), host: None, token: random_hex() };
    spent.map_or_else(|| sign.show(pool).map(drop), |spent| sign.replace(pool, &spent))?;
    let published = publish(pool, spec, environment);
    // A folder may stand in spite of an error, and then only the sign leads to it.
    if published.is_err() && !pool.jobs()?.has(&sign.attempt.to_string())? {
        let _ = sign.withdraw(pool);
    }
    Ok((sign, published?))
}

fn publish(pool: &Pool, spec: &Spec, environment: &Environment) -> Result<Attempt> {
    // `prune` moves the first attempt away and then looks for a sign, so one of us sees the other.
    if spec.attempt > 1 && !pool.jobs()?.has(spec.job_id.as_str())? {
        return Err(Failure::failed(format!("job {} has just been pruned", spec.job_id)));
    }
    let mut environment = Cow::Borrowed(environment);
    if let Some(batch) = &spec.batch {
        environment.to_mut().insert(variables::BATCH.into(), batch.name.as_str().into());
    }
    let attempt = Attempt::publish(pool, spec, &environment)?;
    if spec.attempt > 1 && attempt.spec()?.launcher != spec.launcher {
        return Err(Failure::failed(format!(
            "{} {} has just been retried by another command",
            spec.job_name,
            spec.job_id.short()
        )));
    }
    Ok(attempt)
}

pub fn throttled(most: u32) -> String {
    format!("its batch runs at most {most} at once")
}
