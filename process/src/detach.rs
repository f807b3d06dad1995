//! Starting this program in a role that outlives its caller: supervisor, runner or hook.
//!
//! The caller gives its orders and waits for the answer. After that the two have nothing in common.

use std::io::{self, BufReader, PipeReader, PipeWriter};
use std::process::{Child, Command, Stdio};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{frames, logind, programs, sys};

/// The caller's connection to a detached process. One that still waits for an order exits when this is dropped.
pub struct Detached {
    input: PipeWriter,
    output: BufReader<PipeReader>,
    /// The process that was spawned, if any. It forks the detached one and exits, and is kept only to be reaped.
    parent: Option<Child>,
}

impl Detached {
    pub fn start(verb: &str) -> io::Result<Detached> {
        Detached::spawn(logind::in_scope(programs::helper_command(verb)?))
    }

    /// Starts the role without a systemd scope of its own, for a role that need not outlive a logout.
    pub fn unscoped(verb: &str) -> io::Result<Detached> {
        Detached::spawn(programs::helper_command(verb)?)
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        frames::send(&mut self.input, message)
    }

    pub fn receive<A: DeserializeOwned>(&mut self) -> io::Result<A> {
        frames::receive(&mut self.output)?.ok_or_else(|| io::Error::other("it died without an answer"))
    }

    fn spawn(mut command: Command) -> io::Result<Detached> {
        Detached::on_pipes(|stdin, stdout| {
            command.stdin(stdin).stdout(stdout).stderr(Stdio::null()).spawn().map(Some)
        })
    }

    /// `start` is given the new process's standard input and output.
    pub(crate) fn on_pipes(
        start: impl FnOnce(PipeReader, PipeWriter) -> io::Result<Option<Child>>,
    ) -> io::Result<Detached> {
        let ((stdin, input), (output, stdout)) = (io::pipe()?, io::pipe()?);
        Ok(Detached { input, output: BufReader::new(output), parent: start(stdin, stdout)? })
    }
}

impl Drop for Detached {
    fn drop(&mut self) {
        // This only reaps the process, and fails only if it has been reaped already.
        let _ = self.parent.as_mut().map(Child::wait);
    }
}

/// Starts a role that takes one order, and returns its one answer.
pub fn start<A: DeserializeOwned>(verb: &str, order: &impl Serialize) -> io::Result<A> {
    let mut role = Detached::start(verb)?;
    role.send(order).and_then(|()| role.receive())
}

/// Detaches this process from its caller, and reads its first order. A detached role calls this first.
pub fn take_order<O: DeserializeOwned>() -> io::Result<O> {
    sys::detach()?;
    next_order()
}

pub fn next_order<O: DeserializeOwned>() -> io::Result<O> {
    frames::receive(&mut io::stdin().lock())?.ok_or_else(|| io::Error::other("no order came"))
}

/// Sends the last answer to the caller and closes the pipes to it. The role goes on even if the caller has gone.
pub fn answer(answer: &impl Serialize) {
    // Sending fails if the caller has gone, and then nobody needs the answer.
    let _ = frames::send(&mut io::stdout(), answer);
    sys::hang_up();
}
