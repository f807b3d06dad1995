//! Running a command whose input and output are frames on a socket.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use gpudibs_jobs::files;
use gpudibs_pool::OsText;
use gpudibs_process::child::exit_code;
use gpudibs_process::{frames, sys};
use gpudibs_protocol::terminal::{Input, Output};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use rustix::termios::{Winsize, tcsetwinsize};

/// How long a terminal may be silent before it counts as hung up.
pub const SILENCE: Duration = Duration::from_secs(120);
/// More than a pipe holds. After a command's exit, anything further comes from processes that it has left behind.
const LEFT_IN_A_PIPE: usize = 2 << 20;

/// A `.bashrc` may well activate another environment, or choose GPUs.
const BASHRC: &str = r#"gpudibs_environment=$(export -p)
[ ! -f ~/.bashrc ] || . ~/.bashrc
eval "$gpudibs_environment" 2>/dev/null
unset gpudibs_environment
PS1="[gpu ${ROCR_VISIBLE_DEVICES:-${CUDA_VISIBLE_DEVICES:-none}}] $PS1"
"#;

/// If the command is a bare bash, has it keep the job's variables, whatever `.bashrc` does.
pub fn keep_variables_in_bash(command: &mut Command, job_dir: &Path) -> io::Result<()> {
    if command.get_args().len() == 0 && Path::new(command.get_program()).ends_with("bash") {
        std::fs::write(job_dir.join(files::BASHRC), BASHRC)?;
        command.arg("--rcfile").arg(job_dir.join(files::BASHRC));
    }
    Ok(())
}

/// One of the command's outputs, and the message that carries it.
type Source = (File, fn(OsText) -> Output);

pub struct Served {
    child: Child,
    socket: UnixStream,
    sources: Vec<Source>,
}

impl Served {
    /// Starts the command on a pseudo-terminal, once the launcher has sent its size.
    pub fn on_terminal(mut command: Command, mut inputs: BufReader<UnixStream>) -> io::Result<Served> {
        inputs.get_ref().set_read_timeout(Some(SILENCE))?;
        let pty = nix::pty::openpty(None, None)?;
        // Unlike the originals, the clones are closed at `exec`.
        let (screen, slave) = (File::from(pty.master).try_clone()?, File::from(pty.slave).try_clone()?);
        let mut keyboard = Some(screen.try_clone()?);
        pass_on(&mut inputs, &mut keyboard)?;
        command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);
        Served::start(
            sys::on_its_terminal(&mut command).spawn()?,
            inputs,
            keyboard,
            vec![(screen, Output::Stdout)],
        )
    }

    pub fn on_pipes(mut command: Command, inputs: BufReader<UnixStream>) -> io::Result<Served> {
        let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
        command.stdin(stdin.0).stdout(stdout.1).stderr(stderr.1);
        let [keyboard, stdout, stderr] =
            [OwnedFd::from(stdin.1), stdout.0.into(), stderr.0.into()].map(File::from);
        let sources: Vec<Source> = vec![(stdout, Output::Stdout), (stderr, Output::Stderr)];
        Served::start(sys::in_new_session(&mut command).spawn()?, inputs, Some(keyboard), sources)
    }

    fn start(
        child: Child,
        mut inputs: BufReader<UnixStream>,
        mut keyboard: Option<File>,
        sources: Vec<Source>,
    ) -> io::Result<Served> {
        let socket = inputs.get_ref().try_clone()?;
        std::thread::spawn(move || {
            while pass_on(&mut inputs, &mut keyboard).is_ok() {}
            inputs.get_ref().shutdown(std::net::Shutdown::Both)
        });
        Ok(Served { child, socket, sources })
    }

    /// Returns the command's exit code. `None` if the launcher has hung up or `is_over` has come true; the command then
    /// gets HUP.
    pub fn finish(mut self, is_over: impl Fn() -> bool) -> Option<i32> {
        let code = self.copy_until_exit(is_over);
        if code.is_none() {
            // The command may have just exited.
            let _ = killpg(Pid::from_raw(self.child.id() as i32), Signal::SIGHUP);
        }
        code
    }

    fn copy_until_exit(&mut self, is_over: impl Fn() -> bool) -> Option<i32> {
        let status = loop {
            match self.child.try_wait().ok()? {
                Some(status) => break status,
                None if is_over() => return None,
                None => self.copy_some(if self.sources.is_empty() { 5 } else { 200 })?,
            };
        };
        let mut drained = 0;
        while !self.sources.is_empty()
            && drained < LEFT_IN_A_PIPE
            && let length @ 1.. = self.copy_some(50)?
        {
            drained += length;
        }
        let code = exit_code(status);
        frames::send(&mut self.socket, &Output::Exited(code)).ok().map(|()| code)
    }

    /// Waits for output, and returns how many bytes it has sent. `None` after a hang-up.
    fn copy_some(&mut self, longest_ms: u8) -> Option<usize> {
        let sources = self.sources.iter().map(|(file, _)| PollFd::new(file.as_fd(), PollFlags::POLLIN));
        // The thread that reads the socket may be stuck on input that the command does not take.
        let mut fds = Vec::from_iter(sources.chain([PollFd::new(self.socket.as_fd(), PollFlags::empty())]));
        // If `poll` is interrupted, nothing is marked as ready and the caller tries again.
        let _ = poll(&mut fds, longest_ms);
        let mut are_ready = Vec::from_iter(fds.iter().map(|fd| fd.any() == Some(true)));
        are_ready.pop().filter(|has_hung_up| !has_hung_up)?;
        let (mut buffer, mut sent) = ([0; 16 << 10], 0);
        for (at, _) in are_ready.iter().enumerate().rev().filter(|(_, is_ready)| **is_ready) {
            let (file, message) = &mut self.sources[at];
            match file.read(&mut buffer) {
                Ok(length @ 1..) => {
                    frames::send(&mut self.socket, &message(OsText::of_bytes(&buffer[..length]))).ok()?;
                    sent += length;
                }
                _ => drop(self.sources.remove(at)),
            }
        }
        Some(sent)
    }
}

fn pass_on(inputs: &mut BufReader<UnixStream>, keyboard: &mut Option<File>) -> io::Result<()> {
    let input = frames::receive(inputs)?.ok_or_else(|| io::Error::other("its terminal has hung up"))?;
    match (input, &mut *keyboard) {
        (Input::Size { columns, rows }, Some(terminal)) => {
            tcsetwinsize(terminal, Winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 })?
        }
        // This fails only once the command has closed its input, which is no hang-up.
        (Input::Bytes(bytes), Some(file)) => drop(file.write_all(bytes.as_bytes())),
        (Input::End, _) | (_, None) => *keyboard = None,
    }
    Ok(())
}
