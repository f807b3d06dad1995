//! Submitting one job.

use std::collections::HashSet;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{Batch, Eligibility, Spec, Wait};
use gpudibs_pool::account;

use crate::backend::{DryRun, Feature, Terminal};
use crate::client::Client;
use crate::failure::{Cause, Failure, Kind, Result};
use crate::job::{Job, command_line};
use crate::request::{BatchOptions, JobRequest};
use crate::resolve::Resolver;
use crate::snapshot::Snapshots;
use crate::{keyed, publish};

impl Client {
    /// Submits one job. Returns once it has started, or will be started without this process.
    ///
    /// If one of the user's jobs has the request's key, that job is returned in place of a new one.
    pub fn submit(&self, request: &JobRequest) -> Result<Job> {
        loop {
            if let Some(job) = self.job_with_key_of(request)? {
                return Ok(job);
            }
            match self.with_right_vendor(|| self.submit_new(request)) {
                Err(failure) if failure.cause == Some(Cause::KeyTaken) => {}
                outcome => return outcome,
            }
        }
    }

    pub fn job_with_key_of(&self, request: &JobRequest) -> Result<Option<Job>> {
        let Some(key) = &request.key else { return Ok(None) };
        let Some(mut job) = keyed::find(self, key)? else { return Ok(None) };
        let is_other = |command| !job.is_pruned && job.spec.snapshot.is_none() && job.spec.command != command;
        if request.command().is_ok_and(is_other) {
            self.warn(format!("the job with the key {key} has another command: {}", command_line(&job.spec)));
        }
        self.add_notes(std::slice::from_mut(&mut job));
        Ok(Some(job))
    }

    fn submit_new(&self, request: &JobRequest) -> Result<Job> {
        let mut snapshots = Snapshots::new(self);
        let (mut spec, environment) = self.check(request, &mut snapshots)?;
        let batch = self.batch_to_join(&request.batch)?;
        spec.batch = batch.as_ref().map(|batch| batch.membership(request.batch.max_running));
        snapshots.take(request.snapshot, &mut spec, &environment)?;
        spec.snapshot.iter_mut().for_each(|snapshot| snapshot.is_exclusive = true);

        self.backend.prepare_to_submit()?;
        let job = self.backend.submit(&spec, &environment, request.queue_mode())?;
        // The job stands by now, so its user must get its id in any case.
        if let Some(Err(failure)) = batch.map(|batch| request.batch.seal(&self.pool, &batch)) {
            self.warn(format!("--on-batch-end will not run: {failure}"));
        }
        self.cancel_if_interrupted(job)
    }

    /// What [`Client::submit`] would do, with the job that it would submit.
    pub fn dry_run(&self, request: &JobRequest) -> Result<(Spec, DryRun)> {
        let mut outcome = self.dry_run_once(request)?;
        if let (_, DryRun::Choice { choice: Err(refusal), .. }) = &outcome
            && self.was_for_wrong_vendor(refusal)
        {
            outcome = self.dry_run_once(request)?;
        }
        Ok(outcome)
    }

    fn dry_run_once(&self, request: &JobRequest) -> Result<(Spec, DryRun)> {
        let (spec, _) = self.check(request, &mut Snapshots::new(self))?;
        let mode = request.queue_mode();
        let dry_run = match publish::first_ticket(&self.pool, &spec, mode)? {
            (_, Eligibility::Never(end)) => DryRun::Skipped(end),
            (ticket, Eligibility::Waits(wait)) => self.backend.dry_run(&spec, &ticket, Some(wait), mode)?,
            (ticket, Eligibility::Ready) => {
                self.backend.dry_run(&spec, &ticket, self.wait_for_batch(&request.batch)?, mode)?
            }
        };
        Ok((spec, dry_run))
    }

    /// Warns if a logout from this machine would harm jobs that are left to run.
    pub fn warn_of_logout(&self) {
        self.backend.warn_of_logout();
    }

    /// Connects a terminal to a job that was [submitted for one](JobRequest::for_a_terminal).
    pub fn attach(&self, job: &Job, terminal: Terminal) -> Result<()> {
        self.backend.attach(job, terminal)
    }

    pub(crate) fn cancel_if_interrupted(&self, mut job: Job) -> Result<Job> {
        if !self.is_interrupted() {
            return Ok(job);
        }
        self.cancel(std::slice::from_mut(&mut job))?;
        Err(Failure::new(Kind::Interrupted, format!("interrupted; {}", job.summary())))
    }

    fn check(&self, request: &JobRequest, snapshots: &mut Snapshots) -> Result<(Spec, Environment)> {
        let of_batch = &request.batch;
        if !request.sweep.is_empty() {
            return Err(Failure::usage("`run` follows one job, and a sweep is many")
                .hint("use `gpudibs submit`, then `gpudibs wait --batch NAME`"));
        }
        if of_batch.batch.is_none() && (of_batch.max_running.is_some() || of_batch.on_batch_end.is_some()) {
            return Err(
                Failure::usage("--max-running and --on-batch-end need a batch").hint("add --batch NAME")
            );
        }
        let (spec, environment) = request.resolve(&mut Resolver::new(self), &Vec::new())?;
        snapshots.check(request.snapshot, &spec)?;
        if request.now {
            self.backend.require(Feature::Now)?;
        }
        Ok((spec, environment))
    }

    /// The newest batch of the name that the options give, or a new one.
    fn batch_to_join(&self, options: &BatchOptions) -> Result<Option<Batch>> {
        let Some(name) = &options.batch else { return Ok(None) };
        // A new batch's id comes from its name, so that submits which race to create it get the same batch.
        let id = Batch::newest(&self.pool, &account::my_name(), name)?
            .map_or_else(|| Batch::id_for_name(name), |batch| batch.id);
        Ok(Some(Batch::ensure(&self.pool, &id, name, options.max_running)?))
    }

    /// Why a job that joined its batch now would have to wait.
    fn wait_for_batch(&self, options: &BatchOptions) -> Result<Option<Wait>> {
        let newest = |name| Batch::newest(&self.pool, &account::my_name(), name);
        let Some(batch) = options.batch.as_deref().map_or(Ok(None), newest)? else {
            return Ok(None);
        };
        let Some(most) = batch.membership(options.max_running).max_running else { return Ok(None) };
        Ok((batch.room(&self.pool.jobs()?, most, &HashSet::new())? == 0).then_some(Wait::MaxRunning(most)))
    }
}
