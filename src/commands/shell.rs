//! `gpudibs shell`

use clap::builder::Resettable;
use gpudibs_client::backend::Terminal;
use gpudibs_client::defaults::Purpose;
use gpudibs_client::failure::{Failure, Kind, Result};
use gpudibs_client::follow::Follower;
use gpudibs_jobs::State;

use super::{forward, run, submit};
use crate::options::MANY;
use crate::session::Session;
use crate::{attached, interrupt, output};

#[derive(clap::Args)]
#[command(mut_arg("argv", |argv| argv.required_unless_present(Resettable::Reset).help("A program to run in place of your $SHELL")))]
#[group(skip)]
#[command(mut_args(hide_if_for_batches))]
pub struct Args {
    #[command(flatten)]
    pub run: run::Args,
}

fn hide_if_for_batches(option: clap::Arg) -> clap::Arg {
    let is_for_batches = option.get_help_heading() == Some(MANY)
        || ["hold", "retries", "stdin", "script", "key"].contains(&option.get_id().as_str());
    if is_for_batches { option.hide(true) } else { option }
}

pub fn run(session: &Session, run::Args { forward, job: args }: &run::Args) -> Result<u8> {
    if session.json || !attached::has_terminal() {
        return Err(Failure::usage("a shell needs a terminal").hint("in a script, use `gpudibs run`"));
    }
    let mut forwarder = forward.forwarder(session)?;
    interrupt::catch_any_end();
    let Some(job) = submit::submit(session, args, &args.resolve(session, Purpose::Shell)?)? else {
        return Ok(0);
    };
    let mut follower = Follower::new(session, job, Some(output::log_view()))?;
    let job = follower.job.reopened()?;
    let mut await_start = || {
        while !interrupt::is_pressed() {
            if let State::Running(run) = &follower.job.state {
                forward::follow(&mut forwarder, &follower.job);
                return Ok(Some(run.clone()));
            } else if follower.catch_up()? {
                break;
            }
            follower.pause();
        }
        Ok(None)
    };
    let attached = session.attach(
        &job,
        Terminal { await_start: &mut await_start, relay: &mut |link| attached::relay(link).map(drop) },
    );
    if attached.is_err() || interrupt::is_pressed() {
        session.cancel(&mut [follower.job.reopened()?])?;
        attached?;
        return Err(Failure::new(Kind::Interrupted, format!("cancelled {}", follower.job.label())));
    }
    run::follow(session, follower, None)
}
