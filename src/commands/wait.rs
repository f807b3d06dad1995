//! `gpudibs wait`

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gpudibs_jobs::Status;
use gpudibs_policy::count;
use gpudibs_pool::{duration, text};
use indicatif::ProgressBar;

use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::job::{JobList, advise_after_oom, count_by_status};
use crate::output;
use crate::selection::{Reading, Selected, Selection};
use crate::tend::Vigil;

/// How many jobs are polled at a time. The rest makes no difference to when all have ended.
const WATCHED: usize = 32;
/// For each of a batch's failures.
const LONGEST_LINE: usize = 140;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Give up after this long, and leave the jobs as they are
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    timeout: Option<Duration>,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let Selected { mut jobs, in_groups } = args.selection.resolve(context, Reading::WholeSweep)?;
    let order: HashMap<_, _> = jobs.iter().map(|job| job.id().clone()).zip(0..).collect();
    let (began, mut vigil) = (Instant::now(), Vigil::new());
    let is_batch = args.selection.batch.is_some() || !in_groups.is_empty();
    let progress = if is_batch { output::progress("waiting", jobs.len()) } else { ProgressBar::hidden() };
    // The finished ones are moved to the front.
    let (mut done, mut failures) = (0, 0);
    while done < jobs.len() {
        let before = done;
        for at in before..jobs.len().min(before + WATCHED) {
            let job = &mut jobs[at];
            job.refresh()?;
            if !job.is_finished() {
                continue;
            }
            let is_bad = job.status() != Status::Completed;
            if !context.json && (is_bad || !is_batch) {
                progress.suspend(|| {
                    output::say(if is_batch {
                        text::clipped(&job.summary(), LONGEST_LINE)
                    } else {
                        job.summary()
                    })
                });
            }
            failures += usize::from(is_bad);
            jobs[done..=at].rotate_right(1);
            done += 1;
        }
        progress.set_position(done as u64);
        progress.set_message(if failures > 0 {
            format!("{failures} did not complete")
        } else {
            String::new()
        });
        if done == before && args.timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
            jobs[done..].iter_mut().try_for_each(|job| job.refresh())?;
            break;
        } else if done == before {
            vigil.pause(context, &jobs[done..jobs.len().min(done + WATCHED)]);
        }
    }
    progress.finish_and_clear();
    jobs.sort_by_key(|job| order.get(job.id()).copied());
    if is_batch && !context.json {
        output::line(Status::tally(&count_by_status(&jobs)))?;
    }
    if context.json {
        output::json(&JobList::of(&jobs))?;
    } else {
        advise_after_oom(&jobs);
    }
    match jobs.iter().filter(|job| !job.is_finished()).count() {
        0 => Ok(u8::from(jobs.iter().any(|job| job.status() != Status::Completed))),
        left => {
            Err(Failure::new(Kind::TimedOut, format!("timed out, with {} unfinished", count(left, "job"))))
        }
    }
}
