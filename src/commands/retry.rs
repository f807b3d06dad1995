//! `gpudibs retry`

use std::time::Duration;

use gpudibs_jobs::{Spec, Status};
use gpudibs_pool::duration;

use super::submit;
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::job::{Job, JobList};
use crate::launch;
use crate::output;
use crate::publish::Patience;
use crate::request::{self, GpuOptions, Resolver, SlurmOptions};
use crate::select::Selection;
use crate::slurm;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// A new time limit
    #[arg(long, value_name = "DURATION", value_parser = duration::parse_positive)]
    time: Option<Duration>,
    #[command(flatten)]
    gpus: GpuOptions,
    #[command(flatten)]
    slurm: SlurmOptions,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    if context.is_slurm() {
        // Jobs that Slurm has dropped get their ends, and so are among those to retry.
        slurm::sync(context)?;
    }
    let mut jobs = args.selection.resolve_mine(context)?;
    if args.selection.batch.is_some() && !args.selection.has_states() {
        jobs.retain(|job| job.is_finished() && job.status() != Status::Completed);
    }
    if let Some(job) = jobs.iter().find(|job| !job.is_finished()) {
        return Err(Failure::failed(format!(
            "{} is {}, and only a job that has ended can be retried",
            job.label(),
            job.status()
        )));
    }
    if jobs.is_empty() {
        output::say("no job to retry");
    }
    // A job depends only on older ones, which must be waiting again before it looks at them.
    jobs.sort_by_key(|job| job.spec.submitted_at);
    let (mut retried, mut code, mut resolver) = (Vec::new(), 0, Resolver::new(context));
    for job in &jobs {
        match retry(&mut resolver, args, job) {
            Ok(job) => {
                if !context.json {
                    output::line(job.id().as_str())?;
                }
                retried.push(job);
            }
            Err(failure) if jobs.len() == 1 || failure.kind == Kind::Interrupted => return Err(failure),
            Err(failure) => {
                output::say(format!("{} was not retried:", job.label()));
                output::report(&failure);
                code = failure.exit_code();
            }
        }
    }
    if context.json {
        output::json(&JobList::of(&retried))?;
    }
    Ok(code)
}

fn retry(resolver: &mut Resolver, args: &Args, job: &Job) -> Result<Job> {
    let context = resolver.context;
    if job.spec.interactive {
        return Err(
            Failure::usage(format!("{} needs a terminal", job.label())).hint("run `gpudibs shell` again")
        );
    }
    let folder = context.pool.jobs()?;
    let mut spec = Spec {
        needs: args.gpus.applied_to(&job.spec.needs, context)?,
        time_limit_ms: request::time_limit(context, args.time.or(job.spec.time_limit()))?,
        ..job.spec.again(job.attempt.next_id(&folder)?.0.number)
    };
    spec.slurm =
        args.slurm.applied_to(job.spec.slurm.as_ref(), &mut spec.needs, args.gpus.has_count(), resolver)?;
    if job.state.run().is_some() {
        spec.after.retain(|dependency| folder.has(dependency.job.as_str()).unwrap_or(true));
    }
    // The folder may have been cloned anew since.
    spec.workdir = spec
        .workdir
        .renewed()
        .map_err(|error| Failure::usage(format!("the workdir is unusable: {error}")))?;
    // As on any host, it runs the code as it is by now.
    spec.sync =
        resolver.sync(&spec.workdir, spec.sync.take().map(|sync| sync.env_names).unwrap_or_default())?;
    // A slip in the new needs, or hosts that are down, must not turn a failed job into a cancelled one.
    launch::vet(context, &spec)?;
    let mut job = launch::launch(context, &spec, &job.attempt.environment()?, Patience::Queue)?;
    submit::announce(context, &mut job)?;
    Ok(job)
}
