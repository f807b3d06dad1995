//! Submitting one job or many to Slurm.

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{SlurmAsk, Spec, Ticket};
use gpudibs_policy::Needs;
use gpudibs_slurm::CallError;

use super::batch_script::Unit;
use super::deferred::why_deferred;
use super::sbatch::SbatchSubmitter;
use super::sync;
use crate::backend::{BatchJob, BatchSubmitter, DryRun};
use crate::clock;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::{Job, Note};
use crate::publish::{self, Enqueuer, QueueMode};

/// What Slurm would be sent, and when it says that the job would start. Nothing is submitted.
pub fn dry_run(context: &Context, spec: &Spec) -> Result<DryRun> {
    let unit = Unit { spec, attempts: vec![spec.id()], is_held: false, dependencies: Vec::new() };
    let arguments =
        [vec!["--test-only".into()], unit.options(&context.pool), vec!["--wrap=true".into()]].concat();
    let (when, latest_start) = match gpudibs_slurm::call(&context.pool, "sbatch", &arguments) {
        Err(error @ CallError::SubmitLimit(_)) => (format!("a later time: {error}"), None),
        printed => {
            let said = printed?.stderr;
            let forecast = said.lines().find_map(|line| line.split_once(" to start at ")?.1.split_once(' '));
            match forecast.and_then(|(time, place)| Some((gpudibs_slurm::time_in(time)?, place))) {
                Some((time, place)) => (format!("{}, {place}", clock::moment(time)), Some(time)),
                None => ("a time that it does not tell".into(), None),
            }
        }
    };
    let script = String::from_utf8_lossy(&unit.script(context)?).into();
    Ok(DryRun::Script { script, forecast: format!("Slurm would start it at {when}"), latest_start })
}

/// Returns once Slurm has the job, or it is deferred.
pub fn launch(context: &Context, spec: &Spec, environment: &Environment, mode: QueueMode) -> Result<Job> {
    let job = publish::enqueue_unsent(&context.pool, spec, environment, mode)?;
    let mut submitter = new_submitter(context);
    let mut jobs = if spec.interactive {
        vec![job]
    } else {
        [submitter.push(job)?, submitter.flush()?].into_iter().flatten().collect()
    };
    let mut job = jobs.pop().ok_or_else(|| Failure::failed("the job was not sent"))?;
    let why = why_deferred(&job).or_else(|| Some(format!("it is Slurm's job {}", job.slurm_job_id()?)));
    let why = why.unwrap_or("Slurm is to find it a node".into());
    let why = if mode == QueueMode::Hold { format!("{why}, on hold") } else { why };
    job.note_why_queued(Some(Note { why, ..Note::default() }));
    Ok(job)
}

fn new_submitter(context: &Context) -> SbatchSubmitter<'_> {
    SbatchSubmitter::new(context, |context| sync::sync(context).map(drop))
}

pub struct SlurmBatch<'a> {
    context: &'a Context,
    validated: Vec<(Needs, Option<SlurmAsk>)>,
    enqueuer: Enqueuer<'a>,
    submitter: SbatchSubmitter<'a>,
}

impl<'a> SlurmBatch<'a> {
    pub fn new(context: &'a Context) -> SlurmBatch<'a> {
        SlurmBatch {
            context,
            validated: Vec::new(),
            enqueuer: Enqueuer::new(&context.pool),
            submitter: new_submitter(context),
        }
    }
}

impl BatchSubmitter for SlurmBatch<'_> {
    fn validate(&mut self, spec: &Spec) -> Result<()> {
        let kind = (spec.needs.clone(), spec.slurm.clone());
        if self.validated.contains(&kind) {
            return Ok(());
        }
        self.validated.push(kind);
        dry_run(self.context, spec).map(drop)
    }

    fn resubmit(&mut self, spec: &Spec, environment: &Environment) -> Result<Job> {
        launch(self.context, spec, environment, QueueMode::Queue)
    }

    fn submit(&mut self, job: BatchJob) -> Result<Vec<Job>> {
        let ticket = Ticket { held: job.mode == QueueMode::Hold, ..Ticket::of(job.spec) };
        self.submitter.push(self.enqueuer.enqueue(job.spec, job.environment, &ticket)?)
    }

    fn finish(&mut self) -> (Vec<Job>, Result<()>) {
        self.submitter.flush().map_or_else(|failure| (Vec::new(), Err(failure)), |jobs| (jobs, Ok(())))
    }
}
