//! Answering what a running job's user asks of its supervisor: new limits, or a requeue.

use std::time::{Duration, Instant};

use gpudibs_jobs::{Answer, Change, OpenRequest, Spec, Stop, SupervisorRequest, TimeChange};
use gpudibs_locks::{CardLocks, Found, Guard, LockName};
use gpudibs_policy::{Asker, Criteria, Gpu};
use gpudibs_pool::{Pool, Result, Timestamp, account, duration};

use super::control::{Control, Limits};
use super::running_job::RunningJob;

const TOO_LATE: &str = "it has begun to end";

pub struct Requests<'a> {
    job: &'a RunningJob,
    control: &'a Control,
    began: Instant,
    /// The job's spec, with the limits that have been granted.
    spec: Spec,
    /// The same, before the last change.
    earlier_spec: Spec,
    /// The number of the first request that has not been answered.
    next: u32,
}

impl<'a> Requests<'a> {
    pub fn new(job: &'a RunningJob, control: &'a Control, began: Instant) -> Requests<'a> {
        Requests { job, control, began, spec: job.spec.clone(), earlier_spec: job.spec.clone(), next: 0 }
    }

    pub fn answer_all(&mut self) -> Result<()> {
        while let Some(open) = self.job.folder().open_request(&mut self.next)? {
            // A request whose answer cannot be written is withdrawn by its asker, and must not be carried out twice.
            self.next += 1;
            let outcome = match open.request {
                SupervisorRequest::Requeue { is_from_inside } => {
                    self.requeue(&open, Stop::Requeue { is_from_inside })
                }
                SupervisorRequest::Limits { time, idle_timeout_ms } => {
                    self.change_limits(&open, time, idle_timeout_ms)
                }
                SupervisorRequest::UndoLimits => self.undo_limits(&open),
            };
            if let Err(why) = outcome {
                open.answer(&Answer::Refused { why: why.to_string() })?;
            }
        }
        Ok(())
    }

    fn requeue(&self, open: &OpenRequest, stop: Stop) -> Result<(), Box<dyn std::error::Error>> {
        let is_requeued_anyway = match self.control.stop() {
            Some(Stop::Requeue { .. } | Stop::Preempted(_)) => true,
            // A job that saves at its time limit or on Slurm's signal may ask for the next attempt itself.
            Some(Stop::TimeLimit(_) | Stop::Signal) => false,
            None if !self.control.is_ending() => false,
            _ => return Err(TOO_LATE.into()),
        };
        if open.answer(&granted(&self.spec))? == granted(&self.spec) && !is_requeued_anyway {
            self.control.impose(stop.clone());
            self.job.folder().record_stop(stop)?;
        }
        Ok(())
    }

    fn change_limits(
        &mut self,
        open: &OpenRequest,
        time: Option<TimeChange>,
        idle_timeout_ms: Option<u64>,
    ) -> Result<(), Box<dyn std::error::Error>> {
        // The pool's limit may have changed since the job started.
        let (job, pool) = (self.job, Pool::open(self.job.pool.path())?);
        let new = self.spec.with_limits(&pool, time, idle_timeout_ms)?;
        let elapsed = self.began.elapsed();
        if time.is_some() && new.time_limit() <= Some(elapsed) {
            return Err(format!("it has run for {} already", duration::format_elapsed(elapsed)).into());
        }
        let guard = job.held.as_ref().map(|_| Guard::take(&pool)).transpose()?;
        if let Some((guard, (old, new))) = guard.as_ref().zip(self.spec.time_limit().zip(new.time_limit())) {
            self.check_bookings(&pool, guard, old, new)?;
        }
        if !self.control.make_room_for(Limits::of(&pool, &new)) {
            return Err(TOO_LATE.into());
        }
        let record = |spec: &Spec| -> Result<()> {
            // For a job across hosts, the asker records the change once all nodes have granted it.
            if job.membership.is_none() {
                job.attempt.record_change(&Change::Terms(spec.terms().into()))?;
            }
            let ends_by = spec.time_limit().map(|limit| job.run.started_at + limit);
            guard.as_ref().zip(job.held.as_ref()).map_or(Ok(()), |(guard, held)| guard.set_end(held, ends_by))
        };
        let recorded = record(&new);
        let answer = recorded.as_ref().ok().map(|()| open.answer(&granted(&new)));
        // An answer whose write has failed may stand all the same.
        let stands = answer.is_some_and(|answer| answer.ok().is_none_or(|answer| answer == granted(&new)));
        if stands {
            self.earlier_spec = std::mem::replace(&mut self.spec, new);
        }
        self.control.set_limits(Limits::of(&pool, &self.spec));
        Ok(if stands { Ok(()) } else { recorded.and(record(&self.spec)) }?)
    }

    fn undo_limits(&mut self, open: &OpenRequest) -> Result<(), Box<dyn std::error::Error>> {
        let job = self.job;
        self.spec = self.earlier_spec.clone();
        self.control.set_limits(Limits::of(&job.pool, &self.spec));
        if let Some(held) = &job.held {
            Guard::take(&job.pool)?
                .set_end(held, self.spec.time_limit().map(|limit| job.run.started_at + limit))?;
        }
        Ok(open.answer(&granted(&self.spec)).map(drop)?)
    }

    /// Fails if another user's booking leaves no room for the job in the time that is to be added to its limit.
    fn check_bookings(
        &self,
        pool: &Pool,
        guard: &Guard,
        old: Duration,
        new: Duration,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let (run, user) = (&self.job.run, account::my_name());
        let (from, until) = (run.started_at + old, run.started_at + new);
        let asker = Asker { user: &user, now: from.micros(), time_limit: Some(new.saturating_sub(old)) };
        let criteria = Criteria::new(&self.spec.needs, &pool.settings.select).by(asker);
        for gpu in run.gpus().iter().filter(|_| new > old && !run.is_preemptible()) {
            let Some(name) = LockName::gpu(&gpu.uuid) else { continue };
            let mut bookings = guard.locks.bookings(&name)?;
            bookings.retain(|(it, _)| it.user != user && it.starts_at < until && it.ends_at > from);
            let Some(first) = bookings.iter().map(|(it, _)| it).min_by_key(|it| it.starts_at).cloned() else {
                continue;
            };
            let is_another = |found: &Found| matches!(found, Found::Lock(lock) if lock.holder != run.holder && !lock.preemptible);
            let sharers = guard.locks.sharers(&name).into_iter().map(|(_, found)| found).filter(is_another);
            let locks = CardLocks { bookings, sharers: sharers.collect(), ..CardLocks::default() };
            let empty = Gpu { memory_total_mb: gpu.memory_total_mb, ..Gpu::default() }.emptied();
            if locks.card(empty, &[], Timestamp::now()).prior_claim(criteria).is_some() {
                let most = duration::format_elapsed(first.starts_at.since(run.started_at).max(old));
                let who = &first.user;
                return Err(format!(
                    "{who} has booked its GPU {}, which leaves it a limit of {most} at most",
                    gpu.index
                )
                .into());
            }
        }
        Ok(())
    }
}

fn granted(spec: &Spec) -> Answer {
    Answer::Granted { time_limit_ms: spec.time_limit_ms, idle_timeout_ms: spec.idle_timeout_ms }
}
