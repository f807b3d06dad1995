//! `gpudibs wait`

use std::time::{Duration, Instant};

use gpudibs_jobs::Status;
use gpudibs_policy::count;
use gpudibs_pool::duration;

use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::job::JobList;
use crate::output;
use crate::select::Selection;
use crate::tend::Vigil;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Give up after this long, and leave the jobs as they are
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    timeout: Option<Duration>,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let mut jobs = args.selection.resolve(context)?;
    let (began, mut vigil) = (Instant::now(), Vigil::new());
    // The order makes no difference to when all have ended, so one job at a time is enough to watch.
    let mut done = 0;
    while let Some(job) = jobs.get_mut(done) {
        job.refresh()?;
        if job.is_finished() {
            if !context.json {
                output::say(job.summary());
            }
            done += 1;
        } else if args.timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
            jobs[done..].iter_mut().try_for_each(|job| job.refresh())?;
            break;
        } else {
            vigil.pause(context, &jobs[done..=done]);
        }
    }
    if context.json {
        output::json(&JobList::of(&jobs))?;
    }
    match jobs.iter().filter(|job| !job.is_finished()).count() {
        0 => Ok(u8::from(jobs.iter().any(|job| job.status() != Status::Completed))),
        left => {
            Err(Failure::new(Kind::TimedOut, format!("timed out, with {} unfinished", count(left, "job"))))
        }
    }
}
