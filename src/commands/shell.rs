//! `gpudibs shell`

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use clap::builder::Resettable;
use gpudibs_jobs::State;
use gpudibs_remote::protocol::{self, Request};
use gpudibs_remote::terminal::{HEARTBEAT, Input};
use nix::poll::{PollFd, PollFlags, poll};
use ratatui::crossterm::terminal;

use super::{cancel, run, submit};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::follow::Follower;
use crate::job::Job;
use crate::logs::View;
use crate::sessions::Sessions;
use crate::ssh::Link;
use crate::{interrupt, output, slurm, sweep};

#[derive(clap::Args)]
#[command(mut_arg("argv", |argv| argv.required_unless_present(Resettable::Reset).help("A program to run in place of your $SHELL")))]
#[group(skip)]
#[command(mut_args(hide_if_for_batches))]
pub struct Args {
    #[command(flatten)]
    pub job: submit::Args,
}

fn hide_if_for_batches(option: clap::Arg) -> clap::Arg {
    let is_for_batches = option.get_help_heading() == Some(sweep::MANY)
        || ["hold", "retries", "stdin"].contains(&option.get_id().as_str());
    if is_for_batches { option.hide(true) } else { option }
}

pub fn run(context: &Context, args: &submit::Args) -> Result<u8> {
    if context.json || !io::stdin().is_terminal() || !io::stdout().is_terminal() {
        return Err(Failure::usage("a shell needs a terminal").hint("in a script, use `gpudibs run`"));
    }
    interrupt::catch_any_end();
    let Some(job) = submit::submit(context, &args.for_a_terminal()?)? else { return Ok(0) };
    let mut follower = Follower::new(job, Some(View::default()))?;
    let mut is_over = false;
    let attached = (|| {
        if context.is_slurm() {
            return slurm::shell::attach(context, &follower.job);
        }
        while !matches!(follower.job.state, State::Running(_)) && !is_over && !interrupt::is_pressed() {
            is_over = follower.catch_up()?;
            follower.pause(context);
        }
        if is_over || interrupt::is_pressed() { Ok(()) } else { attach(context, &follower.job) }
    })();
    if attached.is_err() || interrupt::is_pressed() {
        cancel::cancel(context, &mut [follower.job.reopened()?])?;
        attached?;
        return Err(Failure::new(Kind::Interrupted, format!("cancelled {}", follower.job.label())));
    }
    run::follow(context, follower)
}

/// Returns once the command has exited, or this terminal has hung up.
fn attach(context: &Context, job: &Job) -> Result<()> {
    let Some(run) = job.state.run() else { return Ok(()) };
    let mut sessions = Sessions::new(context)?;
    sessions.ask(&context.pool.settings.host(&run.host), Request::Attach(job.attempt.id.clone()));
    while !interrupt::is_pressed() {
        match sessions.next(Duration::from_millis(100)) {
            // What it said as it ended tells more.
            Some((_, Err(_))) if job.reopened()?.attempt.outcome()?.is_some() => break,
            Some((host, Err(trouble))) => {
                return Err(Failure::failed(format!("cannot reach the shell on {host}: {trouble}")));
            }
            Some((_, Ok(_))) => {
                let relay = |link| {
                    terminal::enable_raw_mode()?;
                    relay(link).and(terminal::disable_raw_mode())
                };
                let relayed = sessions.into_link().map_or(Ok(()), relay);
                return output::written(relayed)
                    .or_else(|failure| interrupt::is_pressed().then_some(()).ok_or(failure));
            }
            None => {}
        }
    }
    Ok(())
}

fn relay(mut link: Link) -> io::Result<()> {
    let (stdin, mut told) = (io::stdin(), None);
    while !interrupt::is_pressed() {
        let size @ (columns, rows) = terminal::size()?;
        if told.is_none_or(|(known, at): (_, Instant)| known != size || at.elapsed() > HEARTBEAT) {
            link.outbox.extend(protocol::frame(&Input::Size { columns, rows }));
            told = Some((size, Instant::now()));
        }
        let mut fds: Vec<_> =
            [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)].into_iter().chain(link.pipes()).collect();
        if poll(&mut fds, 100u8).is_ok() && fds[0].any() == Some(true) {
            let mut keys = [0; 4096];
            match nix::unistd::read(&stdin, &mut keys)? {
                0 => return Err(io::ErrorKind::BrokenPipe.into()),
                length => link.outbox.extend(protocol::frame(&Input::Keys(keys[..length].into()))),
            }
        }
        link.pump();
        let Some(bytes) = link.take_bytes() else { break };
        io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?;
    }
    Ok(())
}
