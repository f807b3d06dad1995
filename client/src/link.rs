//! One ssh process, or one local helper, and the bytes to and from it. Nothing here blocks.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use gpudibs_pool::text;
use gpudibs_process::frames::{self, LONGEST_FRAME};
use gpudibs_protocol::shell_lines::HELLO;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags};

const ERRORS_KEPT: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Local,
    /// Through a connection that is already open.
    Warm,
    /// Over a new connection, which stays open if it can.
    Cold,
    /// Around an open connection that seems frozen.
    Bypass,
}

pub struct Link {
    pub route: Route,
    pub opened_at: Instant,
    /// The far end has said hello, and will now read what it is sent.
    pub greeted: bool,
    pub outbox: Vec<u8>,
    child: Child,
    stdin: ChildStdin,
    stdout: Option<ChildStdout>,
    stderr: Option<ChildStderr>,
    inbox: Vec<u8>,
    errors: Vec<u8>,
    closed_at: Option<Instant>,
}

pub enum Received {
    /// With the host's processor type.
    Hello(String),
    /// A line that is a frame.
    Frame(Vec<u8>),
    /// It prints without a line break.
    Endless,
    /// With the exit code, and the end of standard error.
    Closed(Option<i32>, Vec<u8>),
}

impl Link {
    pub fn open(mut command: Command, route: Route) -> io::Result<Link> {
        // In a group of its own, so that Ctrl-C reaches only us, and we can still see things through.
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(io::Error::other("its pipes are missing"));
        };
        for pipe in [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()] {
            fcntl(pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        Ok(Link {
            route,
            opened_at: Instant::now(),
            greeted: route == Route::Local,
            outbox: Vec::new(),
            child,
            stdin,
            stdout: Some(stdout),
            stderr: Some(stderr),
            inbox: Vec::new(),
            errors: Vec::new(),
            closed_at: None,
        })
    }

    /// What to wait on before the next [`Link::pump`].
    pub fn pipes(&self) -> impl Iterator<Item = PollFd<'_>> {
        let readable = self.stdout.iter().map(AsFd::as_fd).chain(self.stderr.iter().map(AsFd::as_fd));
        let writable = (!self.outbox.is_empty()).then(|| PollFd::new(self.stdin.as_fd(), PollFlags::POLLOUT));
        readable.map(|pipe| PollFd::new(pipe, PollFlags::POLLIN)).chain(writable)
    }

    pub fn pump(&mut self) {
        if !self.outbox.is_empty() {
            match self.stdin.write(&self.outbox) {
                Ok(length) => drop(self.outbox.drain(..length)),
                Err(error) if is_passing(&error) => {}
                Err(_) => self.outbox.clear(),
            }
        }
        read_some(&mut self.stdout, &mut self.inbox);
        read_some(&mut self.stderr, &mut self.errors);
        self.errors.drain(..self.errors.len().saturating_sub(ERRORS_KEPT));
    }

    /// The next thing that it has said. A reply counts at once, whatever keeps the pipes open.
    pub fn hear(&mut self) -> Option<Received> {
        let mut taken = 0;
        let heard = self
            .inbox
            .split_inclusive(|&byte| byte == b'\n')
            .take_while(|line| line.ends_with(b"\n"))
            .find_map(|line| {
                taken += line.len();
                match self.greeted {
                    true => frames::is_frame(line).then(|| Received::Frame(line.into())),
                    false => line
                        .trim_ascii()
                        .strip_prefix(HELLO)
                        .map(|rest| Received::Hello(text::printable(&text::decode(rest.trim_ascii())))),
                }
            });
        self.inbox.drain(..taken);
        if heard.is_some() {
            return heard;
        }
        if self.inbox.len() > LONGEST_FRAME {
            return Some(Received::Endless);
        }
        if self.stdout.is_some() {
            return None;
        }
        let closed_at = *self.closed_at.get_or_insert_with(Instant::now);
        let status = self.child.try_wait().ok().flatten();
        (status.is_some() || closed_at.elapsed() > Duration::from_secs(1)).then(|| {
            self.pump();
            Received::Closed(status.and_then(|status| status.code()), std::mem::take(&mut self.errors))
        })
    }
}

impl Drop for Link {
    /// A local helper ends by itself when its input closes, once it has finished what it was doing.
    /// So does a remote one, but its ssh may be hung.
    fn drop(&mut self) {
        if self.route != Route::Local && self.child.kill().is_ok() {
            // This only reaps the process.
            let _ = self.child.wait();
        }
    }
}

fn read_some(pipe: &mut Option<impl Read>, into: &mut Vec<u8>) {
    let mut chunk = [0; 64 << 10];
    match pipe.as_mut().map(|pipe| pipe.read(&mut chunk)) {
        Some(Ok(length @ 1..)) => into.extend(&chunk[..length]),
        Some(Err(error)) if is_passing(&error) => {}
        _ => *pipe = None,
    }
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
