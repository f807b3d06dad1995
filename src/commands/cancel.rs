//! `gpudibs cancel`

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, End, Status};
use gpudibs_policy::count;
use gpudibs_pool::duration;
use gpudibs_remote::protocol::Request;
use gpudibs_remote::settle;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::{Job, JobList};
use crate::output;
use crate::select::Selection;
use crate::ssh::Sessions;

/// How long a supervisor gets to find the `cancel` file, and to write the end.
const SLACK: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let mut jobs = args.selection.resolve_mine(context)?;
    let was_over: Vec<bool> = jobs.iter().map(Job::is_finished).collect();
    let outcome = cancel(context, &mut jobs);
    if context.json {
        output::json(&JobList::of(&jobs))?;
    } else if jobs.is_empty() {
        output::say("no job to cancel");
    } else {
        for (job, was_over) in jobs.iter().zip(was_over).filter(|(job, _)| job.is_finished()) {
            match job.status() {
                Status::Cancelled if !was_over => output::say(format!("cancelled {}", job.label())),
                status => output::say(format!("{} had already ended: {status}", job.label())),
            }
        }
    }
    outcome.map(|()| 0)
}

/// Returns once the jobs have ended and their GPUs are free.
pub fn cancel(context: &Context, jobs: &mut [Job]) -> Result<()> {
    let pool = &context.pool;
    let mut by_host: BTreeMap<String, Vec<AttemptId>> = BTreeMap::new();
    for job in jobs.iter_mut().filter(|job| !job.is_finished()) {
        let requested = job.attempt.request_cancel();
        let run = match job.state.run() {
            Some(run) => Some(run.clone()),
            None => settle::forestall(
                pool,
                &job.attempt,
                End::declared(Status::Cancelled, "cancelled by its user"),
            )?,
        };
        // On a full disk even the file may fail, and the host is then the only way.
        if let Err(error) = requested {
            output::warn(error.to_string());
        }
        if let Some(run) = run {
            by_host.entry(run.host).or_default().push(job.attempt.id.clone());
        }
    }
    let mut sessions = Sessions::new(context)?;
    for (host, attempts) in by_host {
        sessions.ask(&pool.settings.host(&host), Request::Cancel(attempts));
    }

    let (began, grace) = (Instant::now(), pool.settings.jobs.kill_grace);
    let (mut troubles, mut warned) = (Vec::new(), false);
    loop {
        jobs.iter_mut().filter(|job| !job.is_finished()).try_for_each(Job::refresh)?;
        let left: Vec<&Job> = jobs.iter().filter(|job| !job.is_finished()).collect();
        if left.is_empty() {
            return Ok(());
        }
        if began.elapsed() > grace + SLACK {
            let hosts = left.iter().filter_map(|job| job.state.run()).map(|run| run.host.as_str());
            return Err(Failure::failed(format!(
                "the cancel is recorded, but {} not ended yet",
                if left.len() == 1 { "the job has".into() } else { format!("{} jobs have", left.len()) }
            ))
            .details(output::by_host(troubles))
            .hint(format!(
                "it acts when the host can; if the host is gone for good: gpudibs clean-locks --force {}",
                hosts.min().unwrap_or("HOST")
            )));
        }
        if !warned && began.elapsed() > Duration::from_secs(2) {
            output::say(format!(
                "waiting for {} to end; KILL follows TERM after {}",
                count(left.len(), "job"),
                duration::format(grace)
            ));
            warned = true;
        }
        if let Some((host, Err(trouble))) =
            sessions.next((began.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(200)))
        {
            troubles.push((host, trouble.to_string()));
        }
    }
}
