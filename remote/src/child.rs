//! A child that may print without end, hang, or never die. It takes no thread, since a supervisor has yet to fork.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

#[derive(Debug, thiserror::Error)]
pub enum HearError {
    #[error("it printed more than {} MB", .0 >> 20)]
    Endless(usize),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Child {
    process: process::Child,
    /// For one that stays, and prints a line whenever it is asked.
    questions: Option<PipeWriter>,
    pipes: [Option<PipeReader>; 2],
    /// What has come through them since the last answer.
    streams: [Vec<u8>; 2],
    most_output: usize,
}

#[derive(Clone)]
pub struct Answer {
    /// `None` if it has printed its line, and awaits the next question.
    pub status: Option<ExitStatus>,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Child {
    pub fn start(mut command: Command, stays: bool, most_output: usize) -> io::Result<Child> {
        let ((stdout, stdout_end), (stderr, stderr_end)) = (io::pipe()?, io::pipe()?);
        let (stdin, questions) = stays.then(io::pipe).transpose()?.unzip();
        command.stdin(stdin.map_or_else(Stdio::null, Stdio::from)).stdout(stdout_end).stderr(stderr_end);
        Ok(Child {
            process: command.process_group(0).spawn()?,
            questions,
            pipes: [Some(stdout), Some(stderr)],
            streams: Default::default(),
            most_output,
        })
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Returns false if it is gone.
    pub fn ask_again(&mut self) -> bool {
        self.questions.as_mut().is_some_and(|pipe| pipe.write_all(b"\n").is_ok())
    }

    /// `None` if there was no answer in time. Its exit counts, and not the closing of its pipes: it may
    /// have left something behind.
    pub fn hear(
        &mut self,
        deadline: Instant,
        caller: Option<BorrowedFd>,
    ) -> Result<Option<Answer>, HearError> {
        let mut pause = Duration::from_micros(20);
        while Instant::now() < deadline && !has_hung_up(caller, 0) {
            let status = self.process.try_wait()?;
            let mut open: Vec<PollFd> = self
                .pipes
                .iter()
                .flatten()
                .map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN))
                .collect();
            if open.is_empty() && status.is_none() {
                std::thread::sleep(pause);
                pause = (pause * 2).min(Duration::from_millis(20));
                continue;
            }
            let _ =
                poll(&mut open, if status.is_some() { PollTimeout::ZERO } else { PollTimeout::from(20u8) });
            let ready: Vec<bool> = open.iter().map(|fd| fd.any().unwrap_or(true)).collect();
            let open = self.pipes.iter_mut().zip(&mut self.streams).filter(|(pipe, _)| pipe.is_some());
            for ((pipe, bytes), _) in open.zip(&ready).filter(|(_, ready)| **ready) {
                let mut chunk = [0; 16 << 10];
                match pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(&mut chunk))? {
                    0 => *pipe = None,
                    length if bytes.len() + length > self.most_output => {
                        return Err(HearError::Endless(self.most_output));
                    }
                    length => bytes.extend(&chunk[..length]),
                }
            }
            let has_its_line = self.questions.is_some() && self.streams[0].ends_with(b"\n");
            if has_its_line || (status.is_some() && !ready.contains(&true)) {
                let [stdout, stderr] = std::mem::take(&mut self.streams);
                return Ok(Some(Answer { status, stdout, stderr }));
            }
        }
        Ok(None)
    }

    /// For one that has not exited by itself. Returns false if it outlives KILL, stuck in the driver.
    pub fn end(mut self) -> bool {
        let _ = killpg(Pid::from_raw(self.process.id() as i32), Signal::SIGKILL);
        (0..250).any(|_| {
            std::thread::sleep(Duration::from_millis(2));
            self.process.try_wait().map_or(true, |status| status.is_some())
        })
    }
}

pub fn has_hung_up(caller: Option<BorrowedFd>, wait_ms: u8) -> bool {
    let mut fds: Vec<PollFd> = caller.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    poll(&mut fds, wait_ms).is_ok_and(|ready| ready > 0)
}
