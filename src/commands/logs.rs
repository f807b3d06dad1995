//! `gpudibs logs`

use std::io::IsTerminal;

use gpudibs_jobs::{Attempt, State, files};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::follow::{Follower, Logs};
use crate::job::Job;
use crate::{notes, output, select, tend};

#[derive(clap::Args)]
pub struct Args {
    /// An id, a start of its hex part, a name, or `last`
    job: String,
    /// Keep printing until the job ends, through its wait and its retries
    #[arg(short, long)]
    follow: bool,
    /// Only the last N lines of each stream
    #[arg(short = 'n', long, alias = "tail", value_name = "N")]
    lines: Option<u64>,
    /// That attempt, not the last
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    if context.json {
        return Err(Failure::usage("logs are printed as they are, not as JSON")
            .hint("`gpudibs show --json` gives their paths"));
    }
    let mut job = select::one(context, &args.job)?;
    if !job.attempt.is_mine() && job.attempt.dir.open_file(files::SPEC).is_err() {
        return Err(Failure::failed(format!(
            "the logs of {} are private to {}",
            job.label(),
            job.attempt.user()
        )));
    }
    if let Some(number) = args.attempt {
        let attempt = Attempt::open(&context.pool.jobs()?, &job.id().attempt(number))?
            .filter(|attempt| attempt.user() == job.attempt.user());
        let missing = || {
            Failure::usage(format!(
                "job {} has no attempt {number}; its last is {}",
                job.label(),
                job.attempt.id.number
            ))
        };
        job = Job::of(attempt.ok_or_else(missing)?)?;
    }
    if job.state.run().is_some_and(|run| run.unshared.is_some()) && args.attempt.is_none() {
        tend::before_report(context, std::slice::from_mut(&mut job))?;
    }
    if matches!(job.state, State::Queued | State::Ended(None, _)) && job.retry_after.is_none() {
        notes::add_to(&context.pool, std::slice::from_mut(&mut job));
        output::say(format!("no output{}: {}", if job.is_queued() { " yet" } else { "" }, job.summary()));
    }
    if !args.follow {
        return Logs::open(&job.attempt, args.lines)?.copy(&job.attempt, true).map(|()| 0);
    }
    let catch_up = if args.attempt.is_some() { Follower::catch_up_with_attempt } else { Follower::catch_up };
    let mut follower = Follower::new(job, args.lines, true)?;
    while !catch_up(&mut follower)? {
        follower.pause(context);
    }
    // Elsewhere, standard error is the job's alone.
    if std::io::stderr().is_terminal() {
        output::say(follower.job.summary());
    }
    Ok(0)
}
