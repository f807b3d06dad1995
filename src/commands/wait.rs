//! `gpudibs wait`

use std::time::Duration;

use gpudibs_client::Job;
use gpudibs_client::failure::{Failure, Kind, Result};
use gpudibs_client::job::{JobList, count_by_status};
use gpudibs_client::selection::{Reading, Selected};
use gpudibs_jobs::Status;
use gpudibs_policy::count;
use gpudibs_pool::{duration, text};
use indicatif::ProgressBar;

use crate::options::SelectionArgs;
use crate::output;
use crate::render::jobs::advise_after_oom;
use crate::session::Session;

/// For each of a batch's failures.
const LONGEST_LINE: usize = 140;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
    /// Give up after this long, and leave the jobs as they are
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    timeout: Option<Duration>,
    /// Return as soon as one has ended, and print the ids of those that have
    #[arg(long)]
    any: bool,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let Selected { mut jobs, in_groups } = args.selection.get().resolve(session, Reading::WholeSweep)?;

    if args.any {
        return wait_for_any(session, jobs, args.timeout);
    }
    let is_batch = args.selection.get().batch.is_some() || !in_groups.is_empty();
    let progress = if is_batch { output::progress("waiting", jobs.len()) } else { ProgressBar::hidden() };
    let mut failures = 0;
    session.wait(&mut jobs, args.timeout, |job| {
        let is_bad = job.status() != Status::Completed;
        if !session.json && (is_bad || !is_batch) {
            let line = if is_batch { text::clipped(&job.summary(), LONGEST_LINE) } else { job.summary() };
            progress.suspend(|| output::say(line));
        }
        if is_bad {
            failures += 1;
            progress.set_message(format!("{failures} did not complete"));
        }
        progress.inc(1);
    })?;
    progress.finish_and_clear();
    if is_batch && !session.json {
        output::line(Status::tally(&count_by_status(&jobs)))?;
    }
    if session.json {
        output::json(&JobList::of(&jobs))?;
    } else {
        advise_after_oom(&jobs);
    }
    match jobs.iter().filter(|job| !job.is_finished()).count() {
        0 => Ok(u8::from(jobs.iter().any(|job| job.status() != Status::Completed))),
        left => Err(timed_out(left)),
    }
}

fn wait_for_any(session: &Session, mut jobs: Vec<Job>, timeout: Option<Duration>) -> Result<u8> {
    session.wait_for_any(&mut jobs, timeout)?;
    let ended = Vec::from_iter(jobs.iter().filter(|job| job.is_finished()));
    if session.json {
        output::json(&JobList::of(&jobs))?;
    } else {
        ended.iter().for_each(|job| output::say(job.summary()));
        ended.iter().try_for_each(|job| output::line(job.id().as_str()))?;
    }
    if ended.is_empty() && !jobs.is_empty() {
        return Err(timed_out(jobs.len()));
    }
    Ok(u8::from(ended.iter().any(|job| job.status() != Status::Completed)))
}

fn timed_out(unfinished: usize) -> Failure {
    Failure::new(Kind::TimedOut, format!("timed out, with {} unfinished", count(unfinished, "job")))
}
