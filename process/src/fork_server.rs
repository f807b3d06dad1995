//! Starting many [detached](crate::detach) processes of one role, by forking one that has done their common first steps.
//!
//! That spares each of them loading the program. The caller cannot fork them itself, since it has threads.

use std::io::{self, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use nix::unistd;
use serde::Serialize;

use crate::detach::Detached;
use crate::{descriptors, frames, logind, programs, sys};

/// The caller's connection to a fork server, which exits when this is dropped. The processes that it has forked go on.
pub struct ForkServer(UnixStream);

impl ForkServer {
    /// Starts the role, gives it its first order, and waits until it has called [`serve`]. `None` if it has not, or if
    /// each process needs a systemd scope of its own, which a fork cannot give.
    pub fn start(verb: &str, order: &impl Serialize) -> Option<ForkServer> {
        if logind::needs_scope() {
            return None;
        }
        let (mut socket, servers_end) = UnixStream::pair().ok()?;
        let (input, output) = (OwnedFd::from(servers_end.try_clone().ok()?), OwnedFd::from(servers_end));
        // The process that is started exits as soon as it has detached the server.
        programs::helper_command(verb)
            .ok()?
            .stdin(input)
            .stdout(output)
            .stderr(Stdio::null())
            .status()
            .ok()?;
        frames::send(&mut socket, order).ok()?;
        frames::receive(&mut BufReader::new(&socket)).ok()?.map(|()| ForkServer(socket))
    }

    /// A process that has had the first order, and waits for the second.
    pub fn fork(&self) -> io::Result<Detached> {
        Detached::on_pipes(|stdin, stdout| {
            descriptors::send(&self.0, &[stdin.as_fd(), stdout.as_fd()]).map(|()| None)
        })
    }
}

/// Makes this process a fork server. Returns only in each forked process, which has a session of its own.
pub fn serve() -> io::Result<()> {
    sys::leave_no_zombies();
    frames::send(&mut io::stdout(), &())?;
    while let [stdin, stdout] = &descriptors::receive(io::stdin())?[..] {
        if sys::fork()?.is_child() {
            sys::allow_waiting();
            unistd::setsid()?;
            return Ok(unistd::dup2_stdin(stdin).and_then(|()| unistd::dup2_stdout(stdout))?);
        }
    }
    std::process::exit(0)
}
