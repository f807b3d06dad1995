//! `gpudibs logs`

use gpudibs_jobs::{Attempt, State};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::follow::Logs;
use crate::job::Job;
use crate::tend::Vigil;
use crate::{output, select};

#[derive(clap::Args)]
pub struct Args {
    /// An id, a start of its hex part, a name, or `last`
    job: String,
    /// Keep printing until the job ends
    #[arg(short, long)]
    follow: bool,
    /// Only the last N lines of each stream
    #[arg(short = 'n', long, value_name = "N")]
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
    if matches!(job.state, State::Queued | State::Ended(None, _)) {
        output::say(format!("no output: {}", job.summary()));
    }
    let (mut logs, mut vigil) = (Logs::open(&job.attempt, args.lines)?, Vigil::new());
    loop {
        let is_last_look = job.is_finished() || !args.follow;
        logs.copy(&job.attempt, is_last_look)?;
        if is_last_look {
            return Ok(0);
        }
        vigil.pause(context, std::slice::from_ref(&job));
        job.refresh()?;
    }
}
