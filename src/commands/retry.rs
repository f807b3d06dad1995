//! `gpudibs retry`

use std::ffi::OsString;
use std::time::Duration;

use gpudibs_jobs::{Spec, Status, files};
use gpudibs_pool::{Dir, duration};

use super::{harvest, submit};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::job::{Job, JobList, count_by_status};
use crate::publish::Patience;
use crate::request::{self, GpuOptions, Resolver, SlurmOptions};
use crate::selection::{Reading, Selected, Selection};
use crate::snapshot::Snapshots;
use crate::{launch, output, runners, slurm};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// A new time limit
    #[arg(long, value_name = "DURATION", value_parser = duration::parse_positive)]
    time: Option<Duration>,
    /// Set a variable, beside those that the job had
    #[arg(long, value_name = "KEY[=VALUE]")]
    env: Vec<OsString>,
    /// Run from a new snapshot of the code as it is now, with the old output set apart
    #[arg(long)]
    resnapshot: bool,
    /// List the jobs, and retry none
    #[arg(long)]
    dry_run: bool,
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
    let Selected { mut jobs, in_groups } = args.selection.resolve_mine(context, Reading::WholeSweep)?;
    if !args.selection.has_states() {
        jobs.retain(|job| {
            !in_groups.contains(job.id()) || (job.is_finished() && job.status() != Status::Completed)
        });
    }
    if let Some(job) = jobs.iter().find(|job| !job.is_finished()) {
        return Err(Failure::failed(format!(
            "{} is {}, and only a job that has ended can be retried",
            job.label(),
            job.status()
        ))
        .hint("to change what it asks for, cancel it, and then retry it with the new options"));
    }
    if jobs.is_empty() {
        output::say("no job to retry");
    }
    // A job depends only on older ones, which must be waiting again before it looks at them.
    jobs.sort_by_key(|job| job.spec.submitted_at);
    if args.dry_run && context.json {
        return output::json(&JobList::of(&jobs)).map(|()| 0);
    } else if args.dry_run {
        return jobs
            .iter()
            .try_for_each(|job| output::line(format!("would retry {}", job.summary())))
            .map(|()| 0);
    }
    runners::replace_outdated(context)?;
    // The next attempt may run on another host, and is to find what the last one left.
    harvest::bring_back(context, &mut jobs)?;
    if !args.resnapshot && jobs.iter().any(|job| job.spec.snapshot.is_some()) {
        output::say(
            "a retry runs the snapshot that was taken at the submit; for the code as it is now, add --resnapshot",
        );
    }
    let mut snapshots = Snapshots::new(&context.pool);
    let is_alone = jobs.len() == 1;
    let (mut retried, mut resolver) = (Vec::new(), Resolver::new(context));
    // Each with the jobs that it has befallen.
    let mut failures: Vec<(Failure, Vec<&str>)> = Vec::new();
    for job in &jobs {
        match retry(&mut resolver, &mut snapshots, args, job, is_alone) {
            Ok(job) => {
                // Whoever reads the ids may stop, and the rest of the jobs are still wanted.
                let _ = (!context.json).then(|| output::line(job.id().as_str()));
                retried.push(job);
            }
            Err(failure) if jobs.len() == 1 || failure.kind == Kind::Interrupted => return Err(failure),
            Err(failure) => match failures.iter_mut().find(|(known, _)| known.message == failure.message) {
                Some((_, others)) => others.push(job.id().short()),
                None => failures.push((failure, vec![job.id().short()])),
            },
        }
    }
    if retried.len() > 1 {
        output::say(format!("retried {} jobs: {}", retried.len(), Status::tally(&count_by_status(&retried))));
    }
    for (failure, ids) in &failures {
        output::say(format!(
            "{} {} not retried:",
            ids.join(", "),
            if ids.len() == 1 { "was" } else { "were" }
        ));
        output::report(failure);
    }
    if context.json {
        output::json(&JobList::of(&retried))?;
    }
    Ok(failures.last().map_or(0, |(failure, _)| failure.exit_code()))
}

fn retry(
    resolver: &mut Resolver,
    snapshots: &mut Snapshots,
    args: &Args,
    job: &Job,
    is_alone: bool,
) -> Result<Job> {
    let context = resolver.context;
    job.require_files()?;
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
    let (mut environment, added) = (job.attempt.environment()?, request::variable_names(&args.env));
    request::add_variables(&mut environment, &args.env)?;
    spec.env_names
        .extend(Vec::from_iter(added.iter().filter(|name| !spec.env_names.contains(name)).cloned()));
    // As on any host, it runs the code as it is by now.
    let given = spec.sync.take().into_iter().flat_map(|sync| sync.env_names);
    spec.sync = resolver.sync(&spec.workdir, given.chain(added).collect())?;
    // A slip in the new needs, or hosts that are down, must not turn a failed job into a cancelled one.
    launch::vet(context, &spec)?;
    spec.file_mode &= resolver.file_mode(spec.workdir.path.as_path(), spec.umask);
    if args.resnapshot {
        spec.git_commit = resolver.commit(spec.workdir.path.as_path());
        snapshots.take(true, &mut spec, &environment)?;
        spec.snapshot.iter_mut().for_each(|snapshot| snapshot.is_exclusive = is_alone);
        set_output_apart(job)?;
    }
    let mut job = launch::launch(context, &spec, &environment, Patience::Queue)?;
    submit::announce(context, &mut job)?;
    Ok(job)
}

/// The new code must not resume from a checkpoint of the old, nor be credited with its metrics.
fn set_output_apart(job: &Job) -> Result<()> {
    let jobs = Dir::open(job.attempt.parent())?;
    let first = jobs.existing_child(job.id().as_str())?;
    if first.has(files::OUTPUT)? && !job.attempt.dir.has(files::EARLIER_OUTPUT)? {
        first.rename(files::OUTPUT, &job.attempt.dir, files::EARLIER_OUTPUT)?;
        output::say(format!(
            "  its output so far is now in {}",
            job.attempt.dir.join(files::EARLIER_OUTPUT).display()
        ));
    }
    Ok(())
}
