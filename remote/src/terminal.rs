//! The host's side of `gpudibs shell`.
//!
//! Such a job is like any other, but `launch.sh` runs its command through [`run`], which gives it a
//! pseudo-terminal and serves that on a socket. The launcher's helper then [`attach`]es: [`Input`]
//! frames go one way, and the screen's bytes the other.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, files};
use gpudibs_pool::{account, digest, variables};
use gpudibs_process::{frames, sys};
use gpudibs_protocol::terminal::Input;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{getsockopt, sockopt};
use rustix::termios::{OptionalActions, Winsize, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize};

const SILENCE: Duration = Duration::from_secs(120);
/// The exit code after a hang-up, as if SIGHUP had killed the command.
const HUNG_UP: i32 = 129;

/// A `.bashrc` may well activate another environment, or choose GPUs.
const BASHRC: &str = r#"gpudibs_environment=$(export -p)
[ ! -f ~/.bashrc ] || . ~/.bashrc
eval "$gpudibs_environment" 2>/dev/null
unset gpudibs_environment
PS1="[gpu ${CUDA_VISIBLE_DEVICES:-none}] $PS1"
"#;

/// Runs the command on a pseudo-terminal, once `gpudibs shell` has connected. Returns its exit code.
pub(crate) fn run(program: &OsString, arguments: &[OsString]) -> io::Result<i32> {
    let job_dir = variables::path(variables::JOB_DIR).ok_or_else(|| io::Error::other("this is no job"))?;
    let mut socket = accept(&UnixListener::bind_addr(&address(&job_dir)?)?)?;
    socket.set_read_timeout(Some(SILENCE))?;
    let pty = nix::pty::openpty(None, None)?;
    // Unlike the originals, the clones are closed at `exec`.
    let (mut screen, slave) = (File::from(pty.master).try_clone()?, File::from(pty.slave).try_clone()?);
    let (mut inputs, mut keyboard) = (BufReader::new(socket.try_clone()?), screen.try_clone()?);
    pass_on(&mut inputs, &mut keyboard)?;

    let mut command = Command::new(program);
    if arguments.is_empty() && Path::new(program).ends_with("bash") {
        std::fs::write(job_dir.join(files::BASHRC), BASHRC)?;
        command.arg("--rcfile").arg(job_dir.join(files::BASHRC));
    }
    command.args(arguments).stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);
    let mut child = sys::on_its_terminal(&mut command).spawn()?;
    drop(command);
    std::thread::spawn(move || {
        while pass_on(&mut inputs, &mut keyboard).is_ok() {}
        hang_up()
    });
    show(&mut screen, &mut socket, &mut child)?;
    let status = child.wait()?;
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(HUNG_UP))
}

/// Exiting closes the terminal, which hangs up on the command.
fn hang_up() -> ! {
    // If standard error cannot be written, the exit code still tells of the hang-up.
    let _ = writeln!(io::stderr(), "gpudibs: its terminal has hung up");
    std::process::exit(HUNG_UP)
}

fn pass_on(inputs: &mut BufReader<UnixStream>, keyboard: &mut File) -> io::Result<()> {
    match frames::receive(inputs)?.ok_or_else(|| io::Error::other("its terminal has hung up"))? {
        Input::Size { columns, rows } => {
            Ok(tcsetwinsize(keyboard, Winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 })?)
        }
        // These fail only once the command has gone, which is no hang-up.
        Input::Keys(keys) => keyboard.write_all(&keys).or(Ok(())),
    }
}

/// Copies the screen to the socket until the command exits. Processes that it leaves may keep the terminal open.
fn show(screen: &mut File, socket: &mut UnixStream, child: &mut Child) -> io::Result<()> {
    let (mut buffer, mut exited_at) = ([0; 16 << 10], None);
    while exited_at.is_none_or(|at: Instant| at.elapsed() < Duration::from_secs(1)) {
        exited_at = exited_at.or(child.try_wait()?.map(|_| Instant::now()));
        let mut fds =
            [PollFd::new(screen.as_fd(), PollFlags::POLLIN), PollFd::new(socket.as_fd(), PollFlags::empty())];
        // If `poll` is interrupted, nothing is marked as ready and the loop tries again.
        let _ = poll(&mut fds, 200u8);
        // The thread that reads the socket may be stuck on keys that the command does not take.
        if fds[1].any() == Some(true) {
            hang_up();
        } else if fds[0].any() != Some(true) {
            continue;
        }
        let Ok(length @ 1..) = screen.read(&mut buffer) else { break };
        socket.write_all(&buffer[..length]).unwrap_or_else(|_| hang_up());
    }
    Ok(())
}

fn accept(listener: &UnixListener) -> io::Result<UnixStream> {
    let began = Instant::now();
    while began.elapsed() < SILENCE {
        if poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], 1000u16) == Ok(1)
            && let Ok(socket) = listener.accept().and_then(|(socket, _)| mine(socket))
        {
            return Ok(socket);
        }
    }
    Err(io::Error::other("the `gpudibs shell` that asked for it is gone"))
}

/// Connects to a job's terminal. It retries, since the socket appears a moment after the job has started.
pub(crate) fn connect(attempt: &Attempt) -> io::Result<UnixStream> {
    let (address, began) = (address(attempt.dir.path())?, Instant::now());
    loop {
        match UnixStream::connect_addr(&address) {
            Err(_)
                if began.elapsed() < Duration::from_secs(30)
                    && !attempt.dir.has(files::END).unwrap_or(true) =>
            {
                std::thread::sleep(Duration::from_millis(10));
            }
            connected => return mine(connected?),
        }
    }
}

/// Joins this process's standard input and output to the socket, until the job has let go of it.
pub(crate) fn attach(mut socket: UnixStream) -> io::Result<()> {
    let mut inputs = socket.try_clone()?;
    std::thread::spawn(move || {
        // Writing fails once the job has closed the socket. The socket is shut down either way.
        let _ = relay(&mut io::stdin(), &mut inputs);
        inputs.shutdown(std::net::Shutdown::Both)
    });
    relay(&mut socket, &mut io::stdout())
}

/// As [`attach`], where this process has the user's terminal itself. The thread ends with the job's command.
pub(crate) fn attach_own(attempt: Attempt) -> Option<JoinHandle<io::Result<()>>> {
    let serve = move || {
        let (mut socket, stdin) = (connect(&attempt)?, io::stdin());
        let mut modes = tcgetattr(&stdin)?;
        modes.make_raw();
        tcsetattr(&stdin, OptionalActions::Now, &modes)?;
        let mut inputs = socket.try_clone()?;
        std::thread::spawn(move || {
            // An error means that the terminal or the job has gone. The socket is shut down either way.
            let _ = send_keys(&mut inputs);
            inputs.shutdown(std::net::Shutdown::Both)
        });
        relay(&mut socket, &mut io::stdout())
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
            frames::send(socket, &Input::Keys(keys[..length].into()))?;
        }
    }
}

fn relay(from: &mut impl Read, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        to.write_all(&buffer[..length]).and_then(|()| to.flush())?;
    }
    Ok(())
}

/// The abstract address of a job's terminal. It has no file permissions, so each end checks the other's user.
fn address(job_dir: &Path) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("gpudibs-{}", digest(job_dir.as_os_str().as_encoded_bytes())))
}

fn mine(socket: UnixStream) -> io::Result<UnixStream> {
    let is_mine = getsockopt(&socket, sockopt::PeerCredentials)?.uid() == account::my_uid();
    is_mine
        .then_some(socket)
        .ok_or_else(|| io::Error::other("another user is at the other end of its socket"))
}
