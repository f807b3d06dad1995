//! `gpudibs shell`. Such a job is like any other, but `launch.sh` runs its command through [`run`].

use std::ffi::OsString;
use std::io::{self, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::thread::JoinHandle;
use std::time::Instant;

use gpudibs_jobs::{Attempt, files};
use gpudibs_pool::OsText;
use gpudibs_process::frames;
use gpudibs_protocol::terminal::{Input, Output};
use nix::poll::{PollFd, PollFlags, poll};
use rustix::termios::{OptionalActions, Winsize, tcgetattr, tcgetwinsize, tcsetattr};

use super::serving::{self, SILENCE, Served};
use super::socket;

/// The exit code after a hang-up, as if SIGHUP had killed the command.
const HUNG_UP: i32 = 129;

/// Runs the command on a pseudo-terminal, once `gpudibs shell` has connected. Returns its exit code.
pub fn run(job_dir: &Path, program: &OsString, arguments: &[OsString]) -> io::Result<i32> {
    let socket = accept(&UnixListener::bind_addr(&address(job_dir)?)?)?;
    let mut command = Command::new(program);
    serving::keep_variables_in_bash(command.args(arguments), job_dir)?;
    let served = Served::on_terminal(command, BufReader::new(socket))?;
    Ok(served.finish(|| false).unwrap_or_else(|| {
        // If standard error cannot be written, the exit code still tells of the hang-up.
        let _ = writeln!(io::stderr(), "gpudibs: its terminal has hung up");
        HUNG_UP
    }))
}

fn accept(listener: &UnixListener) -> io::Result<UnixStream> {
    let began = Instant::now();
    while began.elapsed() < SILENCE {
        if poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], 1000u16) == Ok(1)
            && let Ok(socket) = listener.accept().and_then(|(socket, _)| socket::mine(socket))
        {
            return Ok(socket);
        }
    }
    Err(io::Error::other("the `gpudibs shell` that asked for it is gone"))
}

pub fn connect(attempt: &Attempt) -> io::Result<UnixStream> {
    socket::connect(&address(attempt.dir.path())?, || !attempt.dir.has(files::END).unwrap_or(true))
}

/// On Slurm, the supervisor has the user's terminal itself. The thread ends with the job's command.
pub fn attach_own_terminal(attempt: Attempt) -> Option<JoinHandle<io::Result<()>>> {
    let serve = move || {
        let (socket, stdin) = (connect(&attempt)?, io::stdin());
        let mut modes = tcgetattr(&stdin)?;
        modes.make_raw();
        tcsetattr(&stdin, OptionalActions::Now, &modes)?;
        let mut inputs = socket.try_clone()?;
        std::thread::spawn(move || {
            // An error means that the terminal or the job has gone. The socket is shut down either way.
            let _ = send_keys(&mut inputs);
            inputs.shutdown(std::net::Shutdown::Both)
        });
        let mut outputs = BufReader::new(socket);
        while let Some(Output::Stdout(bytes)) = frames::receive(&mut outputs)? {
            io::stdout().write_all(bytes.as_bytes()).and_then(|()| io::stdout().flush())?;
        }
        Ok(())
    };
    std::thread::Builder::new().spawn(serve).ok()
}

fn send_keys(socket: &mut UnixStream) -> io::Result<()> {
    let (stdin, mut keys) = (io::stdin(), [0; 4096]);
    loop {
        let Winsize { ws_col: columns, ws_row: rows, .. } = tcgetwinsize(&stdin)?;
        frames::send(socket, &Input::Size { columns, rows })?;
        if poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], 250u8) == Ok(1) {
            let length @ 1.. = nix::unistd::read(&stdin, &mut keys)? else { return Ok(()) };
            frames::send(socket, &Input::Bytes(OsText::of_bytes(&keys[..length])))?;
        }
    }
}

fn address(job_dir: &Path) -> io::Result<SocketAddr> {
    socket::address(job_dir.as_os_str().as_encoded_bytes())
}
