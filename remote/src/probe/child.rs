//! Running a probe in a child that may print without end, hang, or never die.

use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::ProbeError;
use super::stuck::Marks;

pub const MOST_OUTPUT: usize = 4 << 20;

/// `None` if there was no answer in time.
pub fn run(
    command: &mut Command,
    timeout: Duration,
    caller: Option<BorrowedFd>,
    marks: Option<&Marks>,
) -> Result<Option<Output>, ProbeError> {
    let deadline = Instant::now() + timeout;
    if marks.is_some_and(|marks| !marks.wait_for_earlier(timeout, || has_hung_up(caller, 50))) {
        return Ok(None);
    }
    let ((stdout, stdout_end), (stderr, stderr_end)) = (io::pipe()?, io::pipe()?);
    let mut child =
        command.stdin(Stdio::null()).stdout(stdout_end).stderr(stderr_end).process_group(0).spawn()?;
    // Closes this process's copies of the pipes' writing ends.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mark = marks.and_then(|marks| marks.add(child.id()));

    let output = collect(&mut child, [stdout, stderr], deadline, caller);
    if !matches!(output, Ok(Some(_))) {
        let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
    }
    let dying_since = Instant::now();
    while child.try_wait()?.is_none() {
        if dying_since.elapsed() > Duration::from_millis(500) {
            // It is stuck in the driver. Its mark stays, and keeps others from joining it.
            return output;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    if let Some((marks, mark)) = marks.zip(mark) {
        marks.remove(&mark);
    }
    output
}

/// Ends when the child exits, and not when its pipes close: it may have left something behind.
fn collect(
    child: &mut Child,
    pipes: [PipeReader; 2],
    deadline: Instant,
    caller: Option<BorrowedFd>,
) -> Result<Option<Output>, ProbeError> {
    let mut streams = pipes.map(|pipe| (Some(pipe), Vec::new()));
    let mut pause = Duration::from_micros(50);
    while Instant::now() < deadline && !has_hung_up(caller, 0) {
        let status = child.try_wait()?;
        let mut open: Vec<PollFd> = streams
            .iter()
            .flat_map(|(pipe, _)| pipe)
            .map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN))
            .collect();
        if open.is_empty() && status.is_none() {
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(20));
            continue;
        }
        let _ = poll(&mut open, if status.is_some() { PollTimeout::ZERO } else { PollTimeout::from(20u8) });
        let ready: Vec<bool> = open.iter().map(|fd| fd.any().unwrap_or(true)).collect();
        if let Some(status) = status.filter(|_| !ready.contains(&true)) {
            let [(_, stdout), (_, stderr)] = streams;
            return Ok(Some(Output { status, stdout, stderr }));
        }
        for ((pipe, bytes), _) in
            streams.iter_mut().filter(|(pipe, _)| pipe.is_some()).zip(ready).filter(|(_, ready)| *ready)
        {
            let mut chunk = [0; 16 << 10];
            match pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(&mut chunk))? {
                0 => *pipe = None,
                length if bytes.len() + length > MOST_OUTPUT => return Err(ProbeError::Endless),
                length => bytes.extend(&chunk[..length]),
            }
        }
    }
    Ok(None)
}

fn has_hung_up(caller: Option<BorrowedFd>, wait_ms: u8) -> bool {
    let mut fds: Vec<PollFd> = caller.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    poll(&mut fds, wait_ms).is_ok_and(|ready| ready > 0)
}
