//! Checking a batch's plan, and submitting it.

use std::collections::HashSet;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{
    Attempt, Batch, Circumstances, Dependency, DependencyCheck, Eligibility, JobId, JobOutcome, Named, Spec,
    Ticket,
};
use gpudibs_pool::{Timestamp, account};

use super::artifact_paths::ArtifactPaths;
use super::ledger::{Ledger, Standing};
use super::plan::BatchPlan;
use crate::backend::{BatchJob, BatchSubmitter, Place};
use crate::client::Client;
use crate::failure::{Failure, Kind, Result};
use crate::faults::Faults;
use crate::job::{Job, command_line};
use crate::publish::{self, Enqueuer};
use crate::resolve::Resolver;
use crate::snapshot::Snapshots;

pub struct Submitter<'a> {
    client: &'a Client,
    plan: BatchPlan,
    ledger: Ledger,
    resolver: Resolver<'a>,
    snapshots: Snapshots<'a>,
    backend: Box<dyn BatchSubmitter + 'a>,
}

/// What a submit would do, if nothing changed meanwhile.
pub struct BatchForecast {
    pub jobs: Vec<ForecastJob>,
    /// The waiting jobs that are no longer in the file.
    pub withdrawn: Vec<Job>,
}

pub struct ForecastJob {
    pub job_name: String,
    pub command: String,
    pub params: Vec<(String, String)>,
    pub prospect: Prospect,
    /// This job would replace a waiting job of the same name, which no longer matches the file.
    pub replaces: bool,
}

#[derive(Debug, PartialEq)]
pub enum Prospect {
    Starts(Place),
    Queues,
    /// A dependency has failed.
    Skipped,
}

pub enum Progress<'a> {
    /// All checks have passed, and this many jobs are to be submitted.
    Begun(usize),
    Accepted(&'a Job),
    /// A job of a sweep with a key, which another submit has made.
    Found(&'a Job),
}

#[derive(Default)]
pub struct BatchOutcome {
    pub submitted: usize,
    /// For each job that waits in the pool because the back end has no room for it: why.
    pub deferrals: Vec<String>,
    /// What has cut the submit short.
    pub failure: Option<Failure>,
}

impl<'a> Submitter<'a> {
    /// Finds every fault that can be found without a host.
    pub fn check(client: &'a Client, mut plan: BatchPlan) -> Result<Submitter<'a>> {
        let mut faults = std::mem::take(&mut plan.faults);
        let batch = Batch::open(&client.pool, &account::my_name(), &plan.id)?;
        let ledger = Ledger::read(client, batch.as_ref(), &plan.jobs, plan.source.as_deref(), &mut faults)?;
        let (resolver, snapshots) = (Resolver::new(client), Snapshots::new(client));
        let mut submitter =
            Submitter { client, plan, ledger, resolver, snapshots, backend: client.backend.begin_batch() };

        let mut artifact_paths = ArtifactPaths::default();
        for at in submitter.pending() {
            let checked = submitter.resolve(at).and_then(|(spec, _)| {
                submitter.snapshots.check(submitter.plan.jobs[at].request.snapshot, &spec)?;
                let takes_turns = submitter.plan.options.max_running == Some(1);
                if takes_turns { Ok(()) } else { artifact_paths.add(&spec) }
            });
            faults.note(submitter.plan.jobs[at].origin.as_deref(), checked);
        }
        faults.report(client).map(|()| submitter)
    }

    /// How many jobs the plan has, with those that are submitted already.
    pub fn job_count(&self) -> usize {
        self.plan.jobs.len()
    }

    /// Forecasts the first `most` jobs that are yet to be submitted.
    pub fn dry_run(mut self, most: usize) -> Result<BatchForecast> {
        let (pool, pending) = (&self.client.pool, Vec::from_iter(self.pending().into_iter().take(most)));
        self.validate(&pending)?;
        let (batch, folder) = (Batch::open(pool, &account::my_name(), &self.plan.id)?, pool.jobs()?);
        let max_running = batch.as_ref().map_or(self.plan.options.max_running, |batch| {
            batch.membership(self.plan.options.max_running).max_running
        });
        let mut room = match batch.as_ref().zip(max_running) {
            Some((batch, most)) => batch.room(&folder, most, &self.ledger.leaving())?,
            None => max_running.unwrap_or(u32::MAX),
        };
        let (mut dependencies, mut jobs, mut skipped) =
            (DependencyCheck::new(pool, &folder), Vec::new(), HashSet::new());
        for at in pending {
            let (mut spec, _) = self.resolve(at)?;
            batch.iter().for_each(|batch| spec.after.extend(self.dependencies_in_plan(batch, at)));
            let planned = &self.plan.jobs[at];
            let mut ticket = Ticket { held: planned.request.hold, ..Ticket::of(&spec) };
            let failed_dependency = dependencies.remove_met(&mut ticket.after);
            let is_new = |other: usize| !matches!(self.ledger.planned[other].0, Standing::Submitted(_));
            let prospect = match Eligibility::of(
                &ticket,
                Circumstances { failed_dependency, ..Circumstances::default() },
                Timestamp::now(),
            ) {
                Eligibility::Never(_) => Prospect::Skipped,
                _ if planned
                    .after
                    .iter()
                    .any(|(other, must_complete)| *must_complete && skipped.contains(other)) =>
                {
                    Prospect::Skipped
                }
                Eligibility::Ready
                    if room > 0
                        && planned
                            .after
                            .iter()
                            .all(|(other, _)| !is_new(*other) || skipped.contains(other)) =>
                {
                    self.backend.forecast(&spec)?.map_or(Prospect::Queues, Prospect::Starts)
                }
                Eligibility::Ready | Eligibility::Waits(_) => Prospect::Queues,
            };
            if prospect == Prospect::Skipped {
                skipped.insert(at);
            } else {
                room = room.saturating_sub(1);
            }
            let replaces = matches!(self.ledger.planned[at].0, Standing::Outdated(_));
            jobs.push(ForecastJob {
                command: command_line(&spec),
                job_name: spec.job_name,
                params: spec.params,
                prospect,
                replaces,
            });
        }
        Ok(BatchForecast { jobs, withdrawn: self.ledger.dropped })
    }

    /// Submits at most `most` jobs. An error means that none was submitted.
    pub fn submit(mut self, most: usize, mut on_progress: impl FnMut(Progress)) -> Result<BatchOutcome> {
        let (client, pool, mut pending) = (self.client, &self.client.pool, self.pending());
        // Outdated jobs are withdrawn below, so their replacements and all jobs before those go now, despite `most`.
        let last_outdated =
            pending.iter().rposition(|&at| matches!(self.ledger.planned[at].0, Standing::Outdated(_)));
        pending.truncate(most.max(last_outdated.map_or(0, |last| last + 1)));
        self.validate(&pending)?;

        let batch = Batch::ensure(pool, &self.plan.id, &self.plan.name, self.plan.options.max_running)?;
        if !pending.is_empty() {
            batch.unseal()?;
            batch.close_names()?;
            client.backend.prepare_to_submit()?;
        }
        self.ledger.withdraw(client, &self.plan.jobs)?;
        client.catch_interrupts();
        on_progress(Progress::Begun(pending.len()));

        let (mut outcome, mut accepted) = (BatchOutcome::default(), HashSet::new());
        let mut accept = |jobs: Vec<Job>| {
            for job in jobs {
                outcome.deferrals.extend(job.spec.slurm.as_ref().and_then(|_| job.attempt.deferral()));
                outcome.submitted += 1;
                accepted.extend(job.spec.key.as_ref().map(|_| job.id().clone()));
                on_progress(Progress::Accepted(&job));
            }
        };
        let submitted = pending.iter().try_for_each(|&at| self.submit_one(&batch, at).map(&mut accept));
        let (last, sent) = self.backend.finish();
        accept(last);
        let finished = sent.and(submitted).and_then(|()| {
            let is_complete = self.pending().is_empty() && (outcome.submitted > 0 || batch.seal()?.is_none());
            if is_complete { self.plan.options.seal(pool, &batch) } else { Ok(()) }
        });
        let finished = finished.and_then(|()| self.report_found(&accepted, &mut on_progress));
        Ok(BatchOutcome { failure: finished.err(), ..outcome })
    }

    fn report_found(&self, accepted: &HashSet<JobId>, mut on_progress: impl FnMut(Progress)) -> Result<()> {
        for (planned, (standing, _)) in self.plan.jobs.iter().zip(&self.ledger.planned) {
            if let (Some(_), Standing::Submitted(id)) = (&planned.request.key, standing)
                && !accepted.contains(id)
                && let Some(job) = Job::load_or_pruned(&self.client.pool, id)?
            {
                on_progress(Progress::Found(&job));
            }
        }
        Ok(())
    }

    /// Asks the back end whether each job could ever run.
    fn validate(&mut self, pending: &[usize]) -> Result<()> {
        let mut faults = Faults::default();
        for &at in pending {
            let (spec, _) = self.resolve(at)?;
            match self.backend.validate(&spec) {
                Err(refusal) if self.client.was_for_wrong_vendor(&refusal) => return self.validate(pending),
                Err(failure) if failure.kind == Kind::Usage => {
                    faults.add(self.plan.jobs[at].origin.as_deref(), failure)
                }
                outcome => outcome?,
            }
        }
        faults.report(self.client)
    }

    /// Submits the planned job at `at`. Returns the jobs that the back end has accepted since the last call.
    fn submit_one(&mut self, batch: &Batch, at: usize) -> Result<Vec<Job>> {
        if self.client.is_interrupted() {
            return Err(Failure::interrupted());
        }
        let (mut spec, environment) = self.resolve(at)?;
        let (planned_job, pool) = (&self.plan.jobs[at], &self.client.pool);
        let mut is_mine = true;
        if let Some((name, fingerprint)) = &planned_job.identity {
            let stands = match &self.ledger.planned[at] {
                (Standing::Unfinished(job), _) => job.clone(),
                (_, count) => {
                    batch
                        .take_name(
                            name,
                            *count,
                            &Named {
                                job: spec.job_id.clone(),
                                fingerprint: fingerprint.clone(),
                                source: self.plan.source.clone(),
                            },
                        )?
                        .job
                }
            };
            is_mine = stands == spec.job_id || matches!(self.ledger.planned[at].0, Standing::Unfinished(_));
            spec.job_id = stands;
        }
        self.ledger.planned[at].0 = Standing::Submitted(spec.job_id.clone());
        spec.after.extend(self.dependencies_in_plan(batch, at));
        spec.batch = Some(batch.membership(self.plan.options.max_running));
        // Whoever took the name may be about to publish the job, or may have died. Publishing it twice
        // does no harm, and what depends on it needs it to exist.
        if !is_mine
            && Attempt::open(&pool.jobs()?, &spec.id())?
                .is_some_and(|attempt| publish::has_ticket_or_claim(pool, &attempt))
        {
            return Ok(Vec::new());
        }
        self.snapshots.take(planned_job.request.snapshot, &mut spec, &environment)?;
        if !is_mine {
            let ticket = Ticket { held: planned_job.request.hold, ..Ticket::of(&spec) };
            return Enqueuer::new(pool).enqueue(&spec, &environment, &ticket).map(|_| Vec::new());
        }
        let (mode, follows_another) = (planned_job.request.queue_mode(), !planned_job.after.is_empty());
        let may_be_grouped = planned_job.identity.is_none() && spec.key.is_none();
        self.backend.submit(BatchJob {
            spec: &spec,
            environment: &environment,
            mode,
            follows_another,
            may_be_grouped,
        })
    }

    /// Those of a job's dependencies within the plan that have been submitted.
    fn dependencies_in_plan(&self, batch: &Batch, at: usize) -> Vec<Dependency> {
        let dependency = |&(other, must_complete): &(usize, bool)| {
            Some(Dependency { job: self.existing(batch, other)?, must_complete })
        };
        self.plan.jobs[at].after.iter().filter_map(dependency).collect()
    }

    /// The positions of the planned jobs that are yet to be submitted.
    pub fn pending(&self) -> Vec<usize> {
        (0..self.plan.jobs.len())
            .filter(|&at| !matches!(self.ledger.planned[at].0, Standing::Submitted(_)))
            .collect()
    }

    /// The id under which a planned job was submitted. `None` if it has not been, or was pruned without an outcome.
    fn existing(&self, batch: &Batch, at: usize) -> Option<JobId> {
        let Standing::Submitted(job) = &self.ledger.planned[at].0 else { return None };
        let lacks_outcome =
            || matches!(JobOutcome::read(&self.client.pool, &account::my_name(), job), Ok(None));
        (!(batch.was_pruned(job).unwrap_or(false) && lacks_outcome())).then(|| job.clone())
    }

    fn resolve(&mut self, at: usize) -> Result<(Spec, Environment)> {
        let planned_job = &self.plan.jobs[at];
        let (spec, environment) = planned_job
            .request
            .filled(&planned_job.point)?
            .resolve(&mut self.resolver, &planned_job.point)?;
        let sweep = (!planned_job.point.is_empty() || spec.key.is_some())
            .then(|| planned_job.entry.as_deref().unwrap_or(&self.plan.name).into());
        Ok((Spec { sweep, ..spec }, environment))
    }
}
