//! Changing a job in place: what it asks for while it waits, and its limits while it runs.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use gpudibs_jobs::{
    Answer, AttemptId, Batch, Change, Claimant, Spec, Status, SupervisorRequest, Ticket, TimeChange, settle,
};
use gpudibs_policy::Needs;
use gpudibs_pool::account;

use crate::backend::{BatchSubmitter, Feature};
use crate::failure::{Failure, Result};
use crate::request::{GpuOptions, ResourceOptions};
use crate::selection::{Reading, Selected, Selection};
use crate::{Client, Job, change, resolve, select};

/// How long a supervisor that has claimed the job gets to show whether it runs it.
const PATIENCE: Duration = Duration::from_secs(10);

/// What is to be different. Each field is the option of `gpudibs update` that has its name.
#[derive(Clone, Default, PartialEq)]
pub struct UpdateOptions {
    pub time: Option<TimeChange>,
    pub idle_timeout: Option<Duration>,
    pub priority: Option<i32>,
    pub max_running: Option<u32>,
    pub gpus: GpuOptions,
    pub resources: ResourceOptions,
}

impl UpdateOptions {
    fn changes_needs(&self) -> bool {
        self.gpus != GpuOptions::default() || self.resources != ResourceOptions::default()
    }

    /// Whether anything but the limit of a batch is to change.
    fn changes_jobs(&self) -> bool {
        UpdateOptions { max_running: None, ..self.clone() } != UpdateOptions::default()
    }
}

impl Client {
    /// Updates the selected jobs, and returns them. `on_each` hears how that went for each, and one job's failure does
    /// not stop the others. Of a batch, the jobs that have ended are left out.
    pub fn update(
        &self,
        selection: &Selection,
        options: &UpdateOptions,
        mut on_each: impl FnMut(&Job, Result<()>),
    ) -> Result<Vec<Job>> {
        if *options == UpdateOptions::default() {
            return Err(
                Failure::usage("nothing is to be changed").hint("give an option, such as --time +12h")
            );
        } else if options.priority.is_some() {
            self.backend.require(Feature::Priority)?;
        }
        self.backend.refresh_ends()?;
        let Selected { mut jobs, in_groups } = selection.resolve_mine(self, Reading::OneJob)?;
        self.backend.prepare_to_submit()?;
        let mut updater =
            Updater { client: self, validator: self.backend.begin_batch(), tickets: Vec::new() };
        let limited = options.max_running.map_or(Ok(()), |most| updater.limit_batches(&jobs, most));

        jobs.retain(|job| !(job.is_finished() && in_groups.contains(job.id())));
        for job in jobs.iter_mut().filter(|_| options.changes_jobs() && limited.is_ok()) {
            let outcome = updater.update(job, UpdateOptions { max_running: None, ..options.clone() });
            on_each(job, outcome);
        }
        self.backend.tell_of_updates(updater.tickets)?;
        limited.map(|()| jobs)
    }
}

struct Updater<'a> {
    client: &'a Client,
    validator: Box<dyn BatchSubmitter + 'a>,
    /// The tickets that have been written.
    tickets: Vec<(AttemptId, Ticket)>,
}

impl Updater<'_> {
    /// Gives each batch that has one of these jobs a new `--max-running`.
    fn limit_batches(&mut self, jobs: &[Job], most: u32) -> Result<()> {
        let (client, mut ids) = (self.client, BTreeSet::new());
        for job in jobs {
            let no_batch =
                || Failure::usage(format!("{} is in no batch, so it has no --max-running", job.label()));
            ids.insert(&job.spec.batch.as_ref().ok_or_else(no_batch)?.id);
        }
        for batch in
            ids.into_iter().filter_map(|id| Batch::open(&client.pool, &account::my_name(), id).transpose())
        {
            let batch = batch?;
            let unfinished = || {
                let mut jobs = select::members(client, &batch, &account::my_name())?;
                jobs.retain(|job| !job.is_finished());
                Ok::<_, Failure>(jobs)
            };
            client.backend.limit_batch(&unfinished()?, most)?;
            batch.set_max_running(most)?;
            // From the back of the line, so that no job without the limit passes one that has it.
            for job in unfinished()?.iter_mut().rev() {
                self.update_unless_started(
                    job,
                    &mut UpdateOptions { max_running: Some(most), ..UpdateOptions::default() },
                )?;
            }
        }
        Ok(())
    }

    fn update(&mut self, job: &mut Job, mut options: UpdateOptions) -> Result<()> {
        loop {
            if self.update_unless_started(job, &mut options)? {
                return Ok(());
            } else if job.is_finished() {
                return Err(Failure::failed(format!(
                    "{} has ended as {}, and cannot be updated",
                    job.label(),
                    job.status()
                ))
                .hint("`gpudibs retry` runs it again, with other options"));
            } else if self.update_running(job, &options)? {
                return Ok(());
            }
        }
    }

    /// Returns false if the job has started or ended first, and is as it was.
    fn update_unless_started(&mut self, job: &mut Job, options: &mut UpdateOptions) -> Result<bool> {
        let client = self.client;
        loop {
            let old_ticket = match change::await_ticket(client, job) {
                Err(_) if !job.is_queued() => return Ok(false),
                ticket => ticket?,
            };
            job.spec = job.attempt.current_spec()?;
            let new = self.changed_spec(job, options)?;
            let mut ticket = old_ticket.clone();
            if new.terms() != job.spec.terms() {
                let is_known_to_backend = client.backend.change_terms(job, &new)?;
                let change = Change::Terms(new.terms().into());
                let Some(revision) = job.attempt.record_change_to(&change, Some(job.spec.revision))? else {
                    continue;
                };
                // A time that is added must not be added again, should this have to be repeated.
                options.time = options.time.and(new.time_limit_ms).map(TimeChange::To);
                ticket = Some(job.attempt.renew_ticket(&client.pool, old_ticket.as_ref())?);
                if !is_known_to_backend {
                    client.backend.change_terms(job, &new)?;
                }
                if !self.confirm(job, revision)? {
                    continue;
                }
                job.spec = new;
            }
            if let Some(priority) = options.priority.filter(|_| job.is_queued()) {
                match change::record(client, job, &Change::Priority(priority)) {
                    // A job that has started needs no priority.
                    Err(_) if !job.is_queued() => {}
                    recorded => ticket = Some(recorded?),
                }
            }
            self.tickets.extend(ticket.map(|ticket| (job.attempt.id.clone(), ticket)));
            return Ok(true);
        }
    }

    fn changed_spec(&mut self, job: &Job, options: &UpdateOptions) -> Result<Spec> {
        let (client, old) = (self.client, &job.spec);
        let mut new = with_limits(client, job, options)?;
        new.batch.iter_mut().for_each(|batch| batch.max_running = options.max_running.or(batch.max_running));
        if options.changes_needs() {
            let (needs, slurm) =
                resolve::needs_and_resources(client, &options.gpus, &options.resources, Some(old))?;
            // The cards that this command's own shell is confined to count only if it chooses cards.
            let visible =
                if options.gpus == GpuOptions::default() { &old.needs.visible } else { &needs.visible }
                    .clone();
            (new.needs, new.slurm) =
                (Needs { failed_on: old.needs.failed_on.clone(), visible, ..needs }, slurm);
            if new.interactive && new.needs.preemptible {
                return Err(Failure::usage(format!(
                    "{} needs a terminal, and cannot be pre-emptible",
                    job.label()
                )));
            }
            resolve::check_idle_timeout(&new)?;
            self.validator.validate(&new)?;
        }
        Ok(new)
    }

    /// Whether the attempt will run as of this revision. If it has just been started without, the change is taken back.
    fn confirm(&self, job: &mut Job, revision: u32) -> Result<bool> {
        let (pool, attempt, began) = (&self.client.pool, &job.attempt, Instant::now());
        attempt.dir.refresh();
        let Some(claimant) = attempt.claimant()? else { return Ok(true) };
        let holds = matches!(claimant, Claimant::Run(run) if run.revision() >= revision);
        // A supervisor that finds the change after its claim runs nothing, and leaves the status at `queued` until the end.
        while !holds && attempt.status_word() == Some(Status::Queued) && began.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(10));
            attempt.dir.refresh();
        }
        if !holds && attempt.end()?.is_none() {
            attempt.record_change_to(&Change::Terms(job.spec.terms().into()), Some(revision))?;
        }
        settle::audit_ticket(pool, &attempt.id)?;
        job.look()?;
        Ok(holds)
    }

    /// Returns false if the attempt has ended first.
    fn update_running(&mut self, job: &mut Job, options: &UpdateOptions) -> Result<bool> {
        if options.changes_needs() || options.priority.is_some() {
            return Err(Failure::failed(format!(
                "{} has started, so only its --time and --idle-timeout can change",
                job.label()
            )));
        }
        job.spec = job.attempt.current_spec()?;
        with_limits(self.client, job, options)?;
        let request = SupervisorRequest::Limits {
            time: options.time,
            idle_timeout_ms: options.idle_timeout.map(millis),
        };
        match self.client.backend.ask_supervisor(job, request)? {
            Answer::Granted { time_limit_ms, idle_timeout_ms } => {
                (job.spec.time_limit_ms, job.spec.idle_timeout_ms) = (time_limit_ms, idle_timeout_ms);
                Ok(true)
            }
            Answer::Refused { why } => Err(Failure::failed(format!("{} is not updated: {why}", job.label()))),
            Answer::Withdrawn => {
                job.look()?;
                if job.attempt.end()?.is_some() { Ok(false) } else { Err(unanswered(job)) }
            }
        }
    }
}

/// The job's spec with its new time limit and idle timeout.
fn with_limits(client: &Client, job: &Job, options: &UpdateOptions) -> Result<Spec> {
    let refusal = |why| Failure::usage(format!("{} is not updated: {why}", job.label()));
    let new = job
        .spec
        .with_limits(&client.pool, options.time, options.idle_timeout.map(millis))
        .map_err(refusal)?;
    if options.changes_needs() { Ok(new) } else { resolve::check_idle_timeout(&new).map(|()| new) }
}

pub(crate) fn unanswered(job: &Job) -> Failure {
    Failure::failed(format!(
        "the supervisor of {} does not answer, so the job is left as it was",
        job.label()
    ))
    .hint("`gpudibs doctor` checks its host")
}

fn millis(length: Duration) -> u64 {
    length.as_millis() as u64
}
