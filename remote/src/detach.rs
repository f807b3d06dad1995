//! Starting this program in a role that outlives its caller: supervisor, runner or hook.
//!
//! The caller gives its orders and waits for the answer. After that the two have nothing in common.

use std::io::{self, BufReader, PipeReader, PipeWriter};
use std::process::{Child, Command, Stdio};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{entry, logind, protocol, sys};

/// The caller's end. A role that has no order yet exits when this is dropped.
pub struct Role {
    input: PipeWriter,
    output: BufReader<PipeReader>,
    /// What the role leaves behind as it detaches.
    parent: Child,
}

impl Role {
    pub fn start(verb: &str) -> io::Result<Role> {
        Role::spawn(logind::in_scope(entry::again_as(verb)?))
    }

    /// For a role that is of no use without its caller.
    pub fn unscoped(verb: &str) -> io::Result<Role> {
        Role::spawn(entry::again_as(verb)?)
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        protocol::send(&mut self.input, message)
    }

    pub fn receive<A: DeserializeOwned>(&mut self) -> io::Result<A> {
        protocol::receive(&mut self.output)?.ok_or_else(|| io::Error::other("it died without an answer"))
    }

    fn spawn(mut command: Command) -> io::Result<Role> {
        let ((stdin, input), (output, stdout)) = (io::pipe()?, io::pipe()?);
        let parent = command.stdin(stdin).stdout(stdout).stderr(Stdio::null()).spawn()?;
        Ok(Role { input, output: BufReader::new(output), parent })
    }
}

impl Drop for Role {
    fn drop(&mut self) {
        let _ = self.parent.wait();
    }
}

/// For a role that takes one order and gives one answer.
pub fn start<A: DeserializeOwned>(verb: &str, order: &impl Serialize) -> io::Result<A> {
    let mut role = Role::start(verb)?;
    role.send(order).and_then(|()| role.receive())
}

/// The role's first step.
pub fn take_order<O: DeserializeOwned>() -> io::Result<O> {
    sys::detach()?;
    next_order()
}

pub fn next_order<O: DeserializeOwned>() -> io::Result<O> {
    protocol::receive(&mut io::stdin().lock())?.ok_or_else(|| io::Error::other("no order came"))
}

/// Whoever asked may be gone. The role goes on all the same.
pub fn answer(answer: &impl Serialize) {
    let _ = protocol::send(&mut io::stdout(), answer);
    sys::hang_up();
}
