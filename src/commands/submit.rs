//! `gpudibs submit`

use gpudibs_jobs::{Batch, Spec};
use gpudibs_policy::Offer;
use gpudibs_pool::account;
use serde_json::json;

use super::cancel;
use crate::bulk::{self, BatchPlan, Submitter};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::faults::Faults;
use crate::job::{Job, describe_place, place};
use crate::publish::Patience;
use crate::request::{BatchOptions, JobInput, Options, Resolver};
use crate::snapshot::Snapshots;
use crate::{interrupt, launch, output, runners, slurm};

#[derive(clap::Args)]
pub struct Args {
    /// Never queue: exit with 75, and say for each host why not
    #[arg(long, conflicts_with_all = ["hold", "at", "sweep", "each", "table"])]
    now: bool,
    /// Show the choice and the reasons, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Read standard input now, and hand it to the job. Implied if the command is only a shell or an interpreter
    #[arg(long)]
    stdin: bool,
    #[command(flatten)]
    options: Options,
}

impl Args {
    /// `is_followed` is for `gpudibs run`.
    pub fn with_input(&self, is_followed: bool) -> Result<Args> {
        let mut options = self.options.clone();
        options.input = JobInput::read(self.stdin, options.runs_its_input(), is_followed)?;
        Ok(Args { options, ..*self })
    }

    pub fn for_a_terminal(&self) -> Result<Args> {
        if self.stdin {
            return Err(Failure::usage("a shell reads its terminal, and takes no --stdin"));
        }
        Ok(Args { options: self.options.for_a_terminal()?, ..*self })
    }
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let args = &args.with_input(false)?;
    runners::warn_of_logout(context);
    if !args.options.sweep.is_empty() {
        return sweep(context, args).map(|()| 0);
    }
    let Some(job) = submit(context, args)? else { return Ok(0) };
    if context.json {
        output::json(&job.object())?;
    } else {
        output::say(format!("  follow it: gpudibs logs -f {}", job.id().short()));
        output::line(job.id().as_str())?;
    }
    Ok(0)
}

fn sweep(context: &Context, args: &Args) -> Result<()> {
    let (drafts, options) = (bulk::drafts_of(&args.options)?, args.options.batch.clone());
    let name = options.batch.clone().map_or_else(|| args.options.sweep_name(), Ok)?;
    let submitter = Submitter::check(
        context,
        &drafts,
        BatchPlan { id: Batch::new_id(), name, options, source: None },
        Faults::default(),
    )?;
    if args.dry_run { submitter.dry_run(usize::MAX) } else { submitter.submit(usize::MAX).map(drop) }
}

/// The newest batch of the name that the options give, or a new one.
fn batch_to_join(context: &Context, options: &BatchOptions) -> Result<Option<Batch>> {
    let Some(name) = &options.batch else { return Ok(None) };
    let newest =
        Batch::all(&context.pool, &account::my_name())?.into_iter().find(|batch| batch.about.name == *name);
    // Known by its name, so that submits which race to make it make the same.
    let id = newest.map_or_else(|| Batch::id_for_name(name), |batch| batch.id);
    Ok(Some(Batch::ensure(&context.pool, &id, name, options.max_running)?))
}

/// Launches the job and says where. `None` after a dry run.
pub fn submit(context: &Context, args: &Args) -> Result<Option<Job>> {
    let (options, of_batch) = (&args.options, &args.options.batch);
    if !options.sweep.is_empty() {
        return Err(Failure::usage("`run` follows one job, and a sweep is many")
            .hint("use `gpudibs submit`, then `gpudibs wait --batch NAME`"));
    }
    if of_batch.batch.is_none() && (of_batch.max_running.is_some() || of_batch.on_batch_end.is_some()) {
        return Err(Failure::usage("--max-running and --on-batch-end need a batch").hint("add --batch NAME"));
    }
    let (mut spec, environment) = options.resolve(&mut Resolver::new(context), &Vec::new())?;
    let mut snapshots = Snapshots::new(&context.pool);
    snapshots.check(options.snapshot, &spec)?;
    let patience = match (args.now, options.hold) {
        (true, _) => Patience::Refuse,
        (_, true) => Patience::Hold,
        _ => Patience::Queue,
    };
    if context.is_slurm() && args.now {
        return Err(slurm::refuse("--now", "every job goes through Slurm's queue"));
    }
    if args.dry_run {
        return dry_run(context, &spec, patience).map(|()| None);
    }
    let batch = batch_to_join(context, of_batch)?;
    spec.batch = batch.as_ref().map(|batch| batch.membership(of_batch.max_running));
    snapshots.take(options.snapshot, &mut spec, &environment)?;
    spec.snapshot.iter_mut().for_each(|snapshot| snapshot.is_exclusive = true);
    runners::replace_outdated(context)?;
    let mut job = launch::launch(context, &spec, &environment, patience)?;
    batch.iter().try_for_each(|batch| of_batch.seal(&context.pool, batch))?;
    announce(context, &mut job)?;
    Ok(Some(job))
}

/// Says what has become of a job that was just launched, or cancels it if Ctrl-C came meanwhile.
pub fn announce(context: &Context, job: &mut Job) -> Result<()> {
    if interrupt::is_pressed() {
        cancel::cancel(context, std::slice::from_mut(job))?;
        return Err(Failure::new(Kind::Interrupted, format!("interrupted; {}", job.summary())));
    }
    match (job.state.run(), &job.note) {
        (Some(run), _) => output::say(format!("started on {}", place(run))),
        (None, Some(note)) => output::say(format!("queued: {}", note.why)),
        (None, None) => output::say(job.summary()),
    }
    Ok(())
}

fn dry_run(context: &Context, spec: &Spec, patience: Patience) -> Result<()> {
    if context.is_slurm() {
        let (script, start) = slurm::rehearse(context, spec)?;
        output::say(format!("Slurm would start it at {start}"));
        return match context.json {
            true => output::json(
                &json!({"dry_run": true, "would_queue": true, "job_name": spec.job_name, "script": script}),
            ),
            false => script.lines().try_for_each(output::line),
        };
    }
    let launch::Rehearsal { choice, reasons } = launch::rehearse(context, spec, patience)?;
    let would_queue =
        patience != Patience::Refuse && choice.as_ref().is_err_and(|failure| failure.kind == Kind::NoGpuNow);
    if context.json {
        let (host, gpus) = choice.as_ref().ok().map(|(host, offer)| (host, &offer.gpus)).unzip();
        output::json(&json!({
            "dry_run": true,
            "would_queue": would_queue,
            "job_name": spec.job_name,
            "host": host,
            "gpu_index": gpus.and_then(|gpus| gpus.first()).map(|gpu| gpu.index),
            "gpu_indices": gpus.map(|gpus| gpus.iter().map(|gpu| gpu.index).collect::<Vec<_>>()),
            "gpu_uuids": gpus.map(|gpus| gpus.iter().map(|gpu| &gpu.uuid).collect::<Vec<_>>()),
            "hosts": reasons.iter().map(|(host, reason)| json!({"host": host, "reason": reason})).collect::<Vec<_>>(),
        }))?;
        return if would_queue { Ok(()) } else { choice.map(drop) };
    }
    output::line(match choice {
        Ok((host, Offer { gpus, .. })) => format!(
            "would start on {}",
            describe_place(&host, gpus.iter().map(|gpu| (gpu.index, gpu.model(), gpu.memory_free_mb)))
        ),
        Err(failure) if would_queue => format!("would queue: {}", failure.message),
        Err(failure) => return Err(failure),
    })?;
    output::by_host(reasons).iter().try_for_each(|line| output::line(format!("  {line}")))
}
