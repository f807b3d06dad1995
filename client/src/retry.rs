//! Running jobs that have ended again, under the same ids.

use std::ffi::OsString;
use std::time::Duration;

use gpudibs_jobs::{Batch, Spec, cards_to_avoid, dependency_list, files};
use gpudibs_policy::Needs;
use gpudibs_pool::Dir;

use crate::Status;
use crate::backend::BatchSubmitter;
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::job::Job;
use crate::request::{self, GpuOptions, ResourceOptions};
use crate::resolve::{self, Resolver};
use crate::selection::{Reading, Selected, Selection};
use crate::snapshot::Snapshots;

/// What is to be different in the next attempt.
#[derive(Clone, Default)]
pub struct RetryOptions {
    pub time: Option<Duration>,
    pub env: Vec<OsString>,
    pub resnapshot: bool,
    pub gpus: GpuOptions,
    pub resources: ResourceOptions,
}

impl Client {
    /// The selected jobs. A batch or a sweep named without states gives only the jobs that ended without completing.
    pub fn jobs_to_retry(&self, selection: &Selection) -> Result<Vec<Job>> {
        self.backend.refresh_ends()?;
        let Selected { mut jobs, in_groups } = selection.resolve_mine(self, Reading::WholeSweep)?;
        if !selection.has_states() {
            jobs.retain(|job| {
                !in_groups.contains(job.id()) || (job.is_finished() && job.status() != Status::Completed)
            });
        }
        jobs.iter().try_for_each(require_end)?;
        // Oldest first, so that a job's dependencies are queued again before the job checks them.
        jobs.sort_by_key(|job| job.spec.submitted_at);
        Ok(jobs)
    }

    /// `on_each` gets each job with its next attempt, or why it has none. An error from `on_each` stops the rest.
    pub fn retry(
        &self,
        jobs: &mut [Job],
        options: &RetryOptions,
        mut on_each: impl FnMut(&Job, Result<Job>) -> Result<()>,
    ) -> Result<()> {
        self.backend.prepare_to_submit()?;
        // The next attempt may run on another host, and is to find what the last one left.
        self.backend.fetch_results(jobs)?;
        if !options.resnapshot && jobs.iter().any(|job| job.spec.snapshot.is_some()) {
            self.note("a retry runs the snapshot that was taken at the submit; for the code as it is now, add --resnapshot");
        }
        self.catch_interrupts();
        let mut retrier = Retrier {
            resolver: Resolver::new(self),
            snapshots: Snapshots::new(self),
            backend: self.backend.begin_batch(),
            refused: Vec::new(),
            options,
            is_alone: jobs.len() == 1,
        };
        let retried = jobs.iter().try_for_each(|job| on_each(job, retrier.retry(job)));
        retrier.backend.finish().1.and(retried)
    }
}

fn require_end(job: &Job) -> Result<()> {
    if job.is_finished() {
        return Ok(());
    }
    Err(Failure::failed(format!(
        "{} is {}, and only a job that has ended can be retried",
        job.label(),
        job.status()
    ))
    .hint("`gpudibs update` changes what it asks for, and `gpudibs requeue` starts a running job anew"))
}

/// What the retries of one command share.
struct Retrier<'a> {
    resolver: Resolver<'a>,
    snapshots: Snapshots<'a>,
    backend: Box<dyn BatchSubmitter + 'a>,
    /// The attempts that the back end has refused, each with why. It reports a fault once for jobs that are alike.
    refused: Vec<(Spec, Failure)>,
    options: &'a RetryOptions,
    is_alone: bool,
}

impl Retrier<'_> {
    fn validate(&mut self, spec: &Spec) -> Result<()> {
        let is_alike = |other: &Spec| {
            other.needs.fits_like(&spec.needs)
                && other.slurm == spec.slurm
                && other.workdir.path == spec.workdir.path
        };
        if let Some((_, failure)) = self.refused.iter().find(|(other, _)| is_alike(other)) {
            return Err(failure.clone());
        }
        self.backend.validate(spec).inspect_err(|failure| self.refused.push((spec.clone(), failure.clone())))
    }

    fn retry(&mut self, job: &Job) -> Result<Job> {
        let (client, options) = (self.resolver.client, self.options);
        if client.is_interrupted() {
            return Err(Failure::interrupted());
        }
        job.require_files()?;
        require_end(job)?;
        if job.spec.interactive {
            return Err(
                Failure::usage(format!("{} needs a terminal", job.label())).hint("run `gpudibs shell` again")
            );
        }
        let folder = client.pool.jobs()?;
        let old = job.attempt.current_spec()?;
        let (needs, slurm) =
            resolve::needs_and_resources(client, &options.gpus, &options.resources, Some(&old))?;
        let mut spec = Spec {
            needs: Needs { failed_on: cards_to_avoid(&job.attempt, &Needs::default())?, ..needs },
            slurm,
            time_limit_ms: resolve::time_limit(client, options.time.or(old.time_limit()))?,
            ..old.again(job.attempt.next_id(&folder)?.0.number)
        };
        resolve::check_limits(&spec)?;
        if let Some(batch) = &mut spec.batch {
            batch.max_running = Batch::changed_max_running(&client.pool, &batch.id)?.or(batch.max_running);
        }
        (spec.after, spec.after_list) = (spec.dependencies(&folder)?, None);
        if job.state.run().is_some() {
            spec.after.retain(|dependency| folder.has(dependency.job.as_str()).unwrap_or(true));
        }
        // The workdir may have been deleted and cloned again since the submit.
        spec.workdir = spec
            .workdir
            .renewed()
            .map_err(|error| Failure::usage(format!("the workdir is unusable: {error}")))?;
        let (mut environment, added) = (job.attempt.environment()?, request::variable_names(&options.env));
        request::add_variables(&mut environment, &options.env)?;
        spec.env_names
            .extend(Vec::from_iter(added.iter().filter(|name| !spec.env_names.contains(name)).cloned()));
        // The retry gets a new push, so that a host without the shared disk also runs the code as it is now.
        let given = spec.sync.take().into_iter().flat_map(|sync| sync.env_names);
        spec.sync = self.resolver.sync(&spec.workdir, given.chain(added).collect())?;
        // A mistake in the new needs, or hosts that are down, must not turn a failed job into a cancelled one.
        self.validate(&spec)?;
        spec.file_mode &= self.resolver.file_mode(spec.workdir.path.as_path(), spec.umask);
        if options.resnapshot {
            spec.git_commit = self.resolver.commit(spec.workdir.path.as_path());
            self.snapshots.take(true, &mut spec, &environment)?;
            spec.snapshot.iter_mut().for_each(|snapshot| snapshot.is_exclusive = self.is_alone);
        }
        let set_apart = options.resnapshot && set_output_apart(client, job)?;
        let submitted = self.backend.resubmit(&spec, &environment);
        if set_apart && submitted.is_err() && !folder.has(&spec.id().to_string())? {
            // No attempt has the new code, so a later retry is to find the output where it was.
            job.attempt.dir.rename(
                files::EARLIER_OUTPUT,
                &folder.existing_child(job.id().as_str())?,
                files::OUTPUT,
            )?;
        }
        let job = submitted?;
        dependency_list::note_retry(&client.pool)?;
        client.cancel_if_interrupted(job)
    }
}

/// Moves the job's output aside: new code must not resume from the old code's checkpoint, nor get its metrics.
/// Returns whether there was any.
fn set_output_apart(client: &Client, job: &Job) -> Result<bool> {
    let jobs = Dir::open(job.attempt.parent())?;
    let first = jobs.existing_child(job.id().as_str())?;
    let has_output = first.has(files::OUTPUT)? && !job.attempt.dir.has(files::EARLIER_OUTPUT)?;
    if has_output {
        first.rename(files::OUTPUT, &job.attempt.dir, files::EARLIER_OUTPUT)?;
        client.note(format!(
            "  its output so far is now in {}",
            job.attempt.dir.join(files::EARLIER_OUTPUT).display()
        ));
    }
    Ok(has_output)
}
