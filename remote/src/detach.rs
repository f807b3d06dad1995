//! Starting this program in a role that outlives its caller: supervisor, runner or hook.
//!
//! The caller sends one order and waits for one answer. After that the two have nothing in common.

use std::io::{self, BufReader};
use std::process::{Command, Stdio};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{entry, logind, protocol, sys};

/// The role must bear being started twice, as happens when a user scope cannot be had.
pub fn start<A: DeserializeOwned>(verb: &str, order: &impl Serialize) -> io::Result<A> {
    let plain = entry::again_as(verb)?;
    logind::in_scope(&plain)
        .and_then(|scoped| exchange(scoped, order).ok())
        .map_or_else(|| exchange(plain, order), Ok)
}

fn exchange<A: DeserializeOwned>(mut command: Command, order: &impl Serialize) -> io::Result<A> {
    let (input, mut to_child) = io::pipe()?;
    let (from_child, output) = io::pipe()?;
    let mut child = command.stdin(input).stdout(output).stderr(Stdio::null()).spawn()?;
    drop(command);
    let sent = protocol::send(&mut to_child, order);
    // This is only the parent that the role leaves behind as it detaches.
    child.wait()?;
    sent?;
    protocol::receive(&mut BufReader::new(from_child))?
        .ok_or_else(|| io::Error::other("it died without an answer"))
}

/// The role's first step.
pub fn take_order<O: DeserializeOwned>() -> io::Result<O> {
    sys::detach()?;
    protocol::receive(&mut io::stdin().lock())?.ok_or_else(|| io::Error::other("no order came"))
}

/// Whoever asked may be gone. The role goes on all the same.
pub fn answer(answer: &impl Serialize) {
    let _ = protocol::send(&mut io::stdout(), answer);
    sys::hang_up();
}
