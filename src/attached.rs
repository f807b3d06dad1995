//! Passing input and output between this process and a command on a host, for `shell` and `exec`.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::Instant;

use gpudibs_client::failure::Result;
use gpudibs_client::link::{Link, Received};
use gpudibs_pool::OsText;
use gpudibs_process::frames;
use gpudibs_protocol::terminal::{HEARTBEAT_INTERVAL, Input, Output};
use nix::poll::{PollFd, PollFlags, poll};
use ratatui::crossterm::terminal;

use crate::{interrupt, output};

/// No more input is read while this much is on its way.
const MOST_UNSENT: usize = 1 << 20;

pub fn has_terminal() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

/// Returns the command's exit code. `None` if the link has ended without one, or on an interrupt.
pub fn relay(link: Link) -> Result<Option<i32>> {
    let relayed = if has_terminal() {
        terminal::enable_raw_mode().and_then(|()| {
            let code = pass(link, true);
            terminal::disable_raw_mode().and(code)
        })
    } else {
        pass(link, false)
    };
    match relayed {
        Ok(code) => Ok(code),
        // A hang-up of this terminal shows as an error too.
        Err(_) if interrupt::is_pressed() => Ok(None),
        Err(error) => output::written(Err(error)).map(|()| None),
    }
}

fn pass(mut link: Link, has_terminal: bool) -> io::Result<Option<i32>> {
    let (stdin, mut told) = (io::stdin(), None);
    // The keys of a terminal whose output is piped are for the other end of that pipe, such as a pager.
    let mut reads_input = has_terminal || !stdin.is_terminal();
    if !reads_input {
        link.outbox.extend(frames::frame(&Input::End));
    }
    while !interrupt::is_pressed() {
        if let Some(size @ (columns, rows)) = has_terminal.then(terminal::size).transpose()?
            && told.is_none_or(|(known, at): (_, Instant)| known != size || at.elapsed() > HEARTBEAT_INTERVAL)
        {
            link.outbox.extend(frames::frame(&Input::Size { columns, rows }));
            told = Some((size, Instant::now()));
        }
        let wants_input = reads_input && link.outbox.len() < MOST_UNSENT;
        let input = wants_input.then(|| PollFd::new(stdin.as_fd(), PollFlags::POLLIN));
        let mut fds = Vec::from_iter(input.into_iter().chain(link.pipes()));
        if poll(&mut fds, 100u8).is_ok() && wants_input && fds[0].any() == Some(true) {
            let mut bytes = [0; 16 << 10];
            let message = match nix::unistd::read(&stdin, &mut bytes) {
                Ok(length @ 1..) => Input::Bytes(OsText::of_bytes(&bytes[..length])),
                _ if has_terminal => return Err(io::ErrorKind::BrokenPipe.into()),
                _ => Input::End,
            };
            reads_input = !matches!(message, Input::End);
            link.outbox.extend(frames::frame(&message));
        }
        link.pump();
        while let Some(received) = link.hear() {
            let Received::Frame(frame) = received else { return Ok(None) };
            match frames::unframe(&frame).transpose()? {
                Some(Output::Stdout(bytes)) => {
                    io::stdout().write_all(bytes.as_bytes()).and_then(|()| io::stdout().flush())?
                }
                Some(Output::Stderr(bytes)) => io::stderr().write_all(bytes.as_bytes())?,
                Some(Output::Exited(code)) => return Ok(Some(code)),
                None => {}
            }
        }
    }
    Ok(None)
}
