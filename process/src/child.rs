//! Running a child under a deadline. It may print without end, hang, or never die.
//!
//! This takes no thread, since a supervisor has yet to fork when it probes.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitStatus};
use std::time::{Duration, Instant};

use gpudibs_pool::duration;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

/// How much of the end of standard error is kept.
const STDERR_KEPT: usize = 64 << 10;
/// A child that writes more than this to standard error is taken to print without end.
const MOST_STDERR: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ChildError {
    #[error("it did not finish in {}", duration::format(*.0))]
    TimedOut(Duration),
    #[error("it printed more than {} KiB", .0 >> 10)]
    TooMuchOutput(usize),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The exit code as a shell gives it: 128 plus the signal's number, for a process that a signal has ended.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}

/// A child's standard input.
pub enum Input {
    /// These bytes, and then the end of the input.
    Bytes(Vec<u8>),
    /// A line for each [`Child::ask_again`]. The child stays, and answers each with a line.
    Questions,
}

impl Input {
    pub const EMPTY: Input = Input::Bytes(Vec::new());
}

/// A child in a process group of its own.
pub struct Child {
    process: process::Child,
    stdin: Option<PipeWriter>,
    input: Input,
    /// Standard output and standard error, until they close.
    pipes: [Option<PipeReader>; 2],
    /// What has come through them since the last answer.
    received: [Vec<u8>; 2],
    most_output: usize,
    /// How much of standard error has been dropped since the last answer.
    stderr_dropped: usize,
}

#[derive(Clone)]
pub struct Output {
    /// `None` if the child has printed its line, and awaits the next question.
    pub status: Option<ExitStatus>,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Output {
    pub fn is_success(&self) -> bool {
        self.status.is_some_and(|status| status.success())
    }
}

/// Runs a command without input to its end. If it takes too long or prints too much, its process group is killed.
pub fn run(command: Command, timeout: Duration, most_output: usize) -> Result<Output, ChildError> {
    Child::capture(command, Input::EMPTY, most_output)?.finish(timeout, || false)
}

impl Child {
    /// Starts a command and collects its output.
    pub fn capture(mut command: Command, input: Input, most_output: usize) -> io::Result<Child> {
        let ((stdout, stdout_end), (stderr, stderr_end), (stdin_end, stdin)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        fcntl(&stdin, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        command.stdin(stdin_end).stdout(stdout_end).stderr(stderr_end);
        Ok(Child {
            stdin: Some(stdin),
            input,
            pipes: [Some(stdout), Some(stderr)],
            most_output,
            ..Child::spawn(command)?
        })
    }

    /// Starts a command whose three streams the caller has set.
    pub fn spawn(mut command: Command) -> io::Result<Child> {
        let process = command.process_group(0).spawn()?;
        Ok(Child {
            process,
            stdin: None,
            input: Input::EMPTY,
            pipes: [None, None],
            received: Default::default(),
            most_output: 0,
            stderr_dropped: 0,
        })
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Returns false if the child is gone.
    pub fn ask_again(&mut self) -> bool {
        self.stdin.as_mut().is_some_and(|pipe| pipe.write_all(b"\n").is_ok())
    }

    /// Waits for the child's exit. On an error its process group is killed. Giving up counts as a time-out.
    pub fn finish(&mut self, timeout: Duration, gives_up: impl Fn() -> bool) -> Result<Output, ChildError> {
        let outcome = self
            .wait(Instant::now() + timeout, gives_up)
            .and_then(|output| output.ok_or(ChildError::TimedOut(timeout)));
        if outcome.is_err() {
            self.kill();
        }
        outcome
    }

    /// Waits for the child's exit, or for its next line if it takes questions. `None` at the deadline, or on giving up.
    ///
    /// The exit counts, and not the closing of the pipes, which something that the child has left behind may hold.
    pub fn wait(
        &mut self,
        deadline: Instant,
        gives_up: impl Fn() -> bool,
    ) -> Result<Option<Output>, ChildError> {
        let mut pause = Duration::from_micros(20);
        while Instant::now() < deadline && !gives_up() {
            let status = self.process.try_wait()?;
            self.write_input();
            if self.pipes.iter().all(Option::is_none) && status.is_none() {
                std::thread::sleep(pause);
                pause = (pause * 2).min(Duration::from_millis(20));
                continue;
            }
            let has_read =
                self.read_output(if status.is_some() { PollTimeout::ZERO } else { 20u8.into() })?;
            let has_answered = matches!(self.input, Input::Questions) && self.received[0].ends_with(b"\n");
            if has_answered || (status.is_some() && !has_read) {
                let [stdout, stderr] = std::mem::take(&mut self.received);
                self.stderr_dropped = 0;
                return Ok(Some(Output { status, stdout, stderr }));
            }
        }
        Ok(None)
    }

    /// Kills the child's process group. Returns false if the child outlives that, as one does that is stuck in a driver.
    pub fn kill(&mut self) -> bool {
        // That fails only if the group is gone already.
        let _ = killpg(Pid::from_raw(self.process.id() as i32), Signal::SIGKILL);
        (0..250).any(|_| {
            let is_gone = self.process.try_wait().map_or(true, |status| status.is_some());
            if !is_gone {
                std::thread::sleep(Duration::from_millis(2));
            }
            is_gone
        })
    }

    fn write_input(&mut self) {
        let (Some(stdin), Input::Bytes(unsent)) = (&mut self.stdin, &mut self.input) else { return };
        match stdin.write(unsent) {
            Ok(length) => drop(unsent.drain(..length)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // A child need not read its input.
            Err(_) => unsent.clear(),
        }
        if unsent.is_empty() {
            self.stdin = None;
        }
    }

    /// Returns whether a pipe had anything to tell.
    fn read_output(&mut self, timeout: PollTimeout) -> Result<bool, ChildError> {
        let mut open = Vec::from_iter(
            self.pipes.iter().flatten().map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)),
        );
        // After a signal no pipe is marked as ready, and the caller comes back.
        let _ = poll(&mut open, timeout);
        let ready = Vec::from_iter(open.iter().map(|pipe| pipe.any().unwrap_or(true)));
        let open = self.pipes.iter_mut().zip(&mut self.received).filter(|(pipe, _)| pipe.is_some());
        for ((pipe, bytes), _) in open.zip(&ready).filter(|(_, is_ready)| **is_ready) {
            let mut chunk = [0; 16 << 10];
            match pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(&mut chunk))? {
                0 => *pipe = None,
                length => bytes.extend(&chunk[..length]),
            }
        }
        let [stdout, stderr] = &mut self.received;
        self.stderr_dropped += stderr.drain(..stderr.len().saturating_sub(STDERR_KEPT)).len();
        if self.stderr_dropped > MOST_STDERR {
            return Err(ChildError::TooMuchOutput(MOST_STDERR));
        }
        if stdout.len() > self.most_output {
            return Err(ChildError::TooMuchOutput(self.most_output));
        }
        Ok(ready.contains(&true))
    }
}

/// Whether the process at the other end of `caller` has closed it. Waits that long to find out.
pub fn has_hung_up(caller: Option<BorrowedFd>, wait_ms: u8) -> bool {
    let mut fds: Vec<PollFd> = caller.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    poll(&mut fds, wait_ms).is_ok_and(|ready| ready > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    fn shell(text: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", text]);
        command
    }

    #[test]
    fn an_input_larger_than_a_pipe_arrives_whole() {
        let mut child = Child::capture(shell("cat"), Input::Bytes(vec![b'x'; 1 << 20]), 1 << 20).unwrap();
        assert_eq!(child.finish(LONG, || false).unwrap().stdout.len(), 1 << 20);
    }

    #[test]
    fn a_child_that_hangs_or_prints_without_end_is_stopped() {
        assert!(matches!(
            run(shell("sleep 1000"), Duration::from_millis(20), 10),
            Err(ChildError::TimedOut(_))
        ));
        assert!(matches!(run(shell("yes"), LONG, 10), Err(ChildError::TooMuchOutput(10))));
    }
}
