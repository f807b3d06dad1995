//! `gpudibs run`

use gpudibs_client::defaults::Purpose;
use gpudibs_client::failure::{RUN_FAULT, Result};
use gpudibs_client::follow::Follower;
use gpudibs_client::forward::Forwarder;
use gpudibs_jobs::{Input, Status};

use super::{forward, submit};
use crate::options::ForwardArgs;
use crate::session::Session;
use crate::{interrupt, output};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    pub forward: ForwardArgs,
    #[command(flatten)]
    pub job: submit::Args,
}

pub fn run(session: &Session, Args { forward, job: args }: &Args) -> Result<u8> {
    let forwarder = forward.forwarder(session)?;
    let Some(job) = submit::submit(session, args, &args.resolve(session, Purpose::Run)?)? else {
        return Ok(0);
    };
    if job.is_finished() && job.state.run().is_none() && !session.json {
        // The submit has said how it ended.
        return Ok(RUN_FAULT);
    }
    // With --json, standard output is for the one object.
    follow(session, Follower::new(session, job, (!session.json).then(output::log_view))?, forwarder)
}

/// Stays until the job has ended, and returns the exit code that tells how.
pub fn follow(session: &Session, mut follower: Follower, mut forwarder: Option<Forwarder>) -> Result<u8> {
    let mut cancelled = false;
    while !follower.catch_up()? {
        if interrupt::is_pressed() && !cancelled {
            output::say(format!("cancelling {}; press Ctrl-C again to leave at once", follower.job.label()));
            session.cancel(&mut [follower.job.reopened()?])?;
            cancelled = true;
        }
        forward::follow(&mut forwarder, &follower.job);
        follower.pause();
    }
    let job = follower.job;
    if session.json {
        output::json(&job.object())?;
    } else if job.status() != Status::Completed {
        output::say(job.summary());
        if job.spec.input == Some(Input::Withheld) && job.status() == Status::Failed {
            output::hint("the job cannot read what was piped to this command, unless you add --stdin");
        }
    }
    let code = job.state.end().and_then(|end| end.exit_code).and_then(|code| u8::try_from(code).ok());
    Ok(match (job.status(), code) {
        (Status::Completed, _) => 0,
        _ if cancelled => 130,
        (_, Some(code @ 1..)) => code,
        _ => RUN_FAULT,
    })
}
