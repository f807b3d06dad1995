//! Reading a job's standard input. That is done only when asked for, so that a `while read` loop around a submit keeps its own.

use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::Path;

use gpudibs_client::failure::{Failure, Result};
use gpudibs_client::request::JobInput;
use gpudibs_pool::{WithPath, text};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::{SFlag, fstat};

use crate::output;

/// `is_implied` says that the command would run its input, and `is_followed` that it is `gpudibs run`.
pub fn read_input(is_asked: bool, is_implied: bool, is_followed: bool) -> Result<JobInput> {
    if !is_asked && !is_implied {
        return Ok(if is_followed && is_piped() { JobInput::Withheld } else { JobInput::Empty });
    }
    let mut bytes = Vec::new();
    if is_asked || !io::stdin().is_terminal() {
        io::stdin()
            .take(JobInput::MOST_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
            .with_path("read", "standard input")?;
    }
    if bytes.is_empty() && !is_asked {
        output::warn(
            "the command is only an interpreter, and has no input to run; name a script or pipe one in, or use `gpudibs shell` to type",
        );
        return Ok(JobInput::Empty);
    }
    JobInput::given(bytes)
}

/// A file of jobs, or for `-` standard input.
pub fn read_jobs(file: &Path) -> Result<String> {
    if file != Path::new("-") {
        return text::read_exactly(file).map_err(Failure::as_usage);
    }
    let mut bytes = Vec::new();
    io::stdin().take(text::JOBS_CAP + 1).read_to_end(&mut bytes).with_path("read", "standard input")?;
    text::decode_exactly(&bytes, Path::new("standard input")).map_err(Failure::as_usage)
}

/// Whether standard input is a file or a pipe that has something in it, or yet may.
fn is_piped() -> bool {
    let stdin = io::stdin();
    let Ok(about) = fstat(&stdin) else { return false };
    let mut pipe = [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)];
    match SFlag::from_bits_truncate(about.st_mode) & SFlag::S_IFMT {
        SFlag::S_IFREG => about.st_size > 0,
        SFlag::S_IFIFO | SFlag::S_IFSOCK => {
            poll(&mut pipe, PollTimeout::ZERO).is_ok() && pipe[0].revents() != Some(PollFlags::POLLHUP)
        }
        _ => false,
    }
}
