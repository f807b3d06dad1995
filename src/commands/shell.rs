//! `gpudibs shell`

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::Instant;

use clap::builder::Resettable;
use gpudibs_client::backend::Terminal;
use gpudibs_client::failure::{Failure, Kind, Result};
use gpudibs_client::follow::Follower;
use gpudibs_client::link::Link;
use gpudibs_jobs::State;
use gpudibs_process::frames;
use gpudibs_protocol;
use gpudibs_protocol::terminal::{HEARTBEAT_INTERVAL, Input};
use nix::poll::{PollFd, PollFlags, poll};
use ratatui::crossterm::terminal;

use super::{run, submit};
use crate::options::MANY;
use crate::session::Session;
use crate::{interrupt, output};

#[derive(clap::Args)]
#[command(mut_arg("argv", |argv| argv.required_unless_present(Resettable::Reset).help("A program to run in place of your $SHELL")))]
#[group(skip)]
#[command(mut_args(hide_if_for_batches))]
pub struct Args {
    #[command(flatten)]
    pub job: submit::Args,
}

fn hide_if_for_batches(option: clap::Arg) -> clap::Arg {
    let is_for_batches = option.get_help_heading() == Some(MANY)
        || ["hold", "retries", "stdin"].contains(&option.get_id().as_str());
    if is_for_batches { option.hide(true) } else { option }
}

pub fn run(session: &Session, args: &submit::Args) -> Result<u8> {
    if session.json || !io::stdin().is_terminal() || !io::stdout().is_terminal() {
        return Err(Failure::usage("a shell needs a terminal").hint("in a script, use `gpudibs run`"));
    }
    interrupt::catch_any_end();
    let Some(job) = submit::submit(session, args, &args.request_for_a_terminal()?)? else { return Ok(0) };
    let mut follower = Follower::new(session, job, Some(output::log_view()))?;
    let job = follower.job.reopened()?;
    let mut await_start = || {
        while !interrupt::is_pressed() {
            if let State::Running(run) = &follower.job.state {
                return Ok(Some(run.clone()));
            } else if follower.catch_up()? {
                break;
            }
            follower.pause();
        }
        Ok(None)
    };
    let attached = session.attach(&job, Terminal { await_start: &mut await_start, relay: &mut relay_raw });
    if attached.is_err() || interrupt::is_pressed() {
        session.cancel(&mut [follower.job.reopened()?])?;
        attached?;
        return Err(Failure::new(Kind::Interrupted, format!("cancelled {}", follower.job.label())));
    }
    run::follow(session, follower)
}

fn relay_raw(link: Link) -> Result<()> {
    let relayed = terminal::enable_raw_mode().and_then(|()| relay(link).and(terminal::disable_raw_mode()));
    // A hang-up of this terminal shows as an error too.
    output::written(relayed).or_else(|failure| interrupt::is_pressed().then_some(()).ok_or(failure))
}

fn relay(mut link: Link) -> io::Result<()> {
    let (stdin, mut told) = (io::stdin(), None);
    while !interrupt::is_pressed() {
        let size @ (columns, rows) = terminal::size()?;
        if told.is_none_or(|(known, at): (_, Instant)| known != size || at.elapsed() > HEARTBEAT_INTERVAL) {
            link.outbox.extend(frames::frame(&Input::Size { columns, rows }));
            told = Some((size, Instant::now()));
        }
        let mut fds: Vec<_> =
            [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)].into_iter().chain(link.pipes()).collect();
        if poll(&mut fds, 100u8).is_ok() && fds[0].any() == Some(true) {
            let mut keys = [0; 4096];
            match nix::unistd::read(&stdin, &mut keys)? {
                0 => return Err(io::ErrorKind::BrokenPipe.into()),
                length => link.outbox.extend(frames::frame(&Input::Keys(keys[..length].into()))),
            }
        }
        link.pump();
        let Some(bytes) = link.take_bytes() else { break };
        io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())?;
    }
    Ok(())
}
