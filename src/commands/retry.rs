//! `gpudibs retry`

use std::ffi::OsString;
use std::time::Duration;

use gpudibs_client::failure::{Failure, Kind, Result};
use gpudibs_client::job::{JobList, count_by_status};
use gpudibs_client::retry::RetryOptions;
use gpudibs_jobs::Status;
use gpudibs_pool::duration;

use crate::options::{AllResourceArgs, GpuArgs, SelectionArgs};
use crate::output;
use crate::render::jobs::announce;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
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
    gpus: GpuArgs,
    #[command(flatten)]
    resources: AllResourceArgs,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let mut jobs = session.jobs_to_retry(&args.selection.get())?;
    if jobs.is_empty() {
        output::say("no job to retry");
    }

    if args.dry_run && session.json {
        return output::json(&JobList::of(&jobs)).map(|()| 0);
    } else if args.dry_run {
        return jobs
            .iter()
            .try_for_each(|job| output::line(format!("would retry {}", job.summary())))
            .map(|()| 0);
    }
    let options = RetryOptions {
        time: args.time,
        env: args.env.clone(),
        resnapshot: args.resnapshot,
        gpus: args.gpus.clone().into(),
        resources: args.resources.clone().into(),
    };
    let (is_alone, mut retried) = (jobs.len() == 1, Vec::new());
    // Each failure, with the hex parts of the jobs that it has befallen.
    let mut failures: Vec<(Failure, Vec<String>)> = Vec::new();
    session.retry(&mut jobs, &options, |old, outcome| {
        match outcome {
            Ok(job) => {
                announce(&job);
                // Whoever reads the ids may stop, and the rest of the jobs are still wanted.
                let _ = (!session.json).then(|| output::line(job.id().as_str()));
                retried.push(job);
            }
            Err(failure) if is_alone || failure.kind == Kind::Interrupted => return Err(failure),
            Err(failure) => match failures.iter_mut().find(|(known, _)| known.message == failure.message) {
                Some((_, others)) => others.push(old.id().short().into()),
                None => failures.push((failure, vec![old.id().short().into()])),
            },
        }
        Ok(())
    })?;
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
    if session.json {
        output::json(&JobList::of(&retried))?;
    }
    Ok(failures.last().map_or(0, |(failure, _)| failure.exit_code()))
}
