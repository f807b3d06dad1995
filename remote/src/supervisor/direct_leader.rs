//! The leader of a job that runs without `launch.sh`.
//!
//! Like that script, it starts the command, outlives a signal to the group, and records the exit code even if the
//! supervisor is gone. It also stands in for the [watchdog](super::watchdog), and starts one only if the supervisor dies.

use std::fs;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::files;
use gpudibs_process::child::exit_code;
use gpudibs_process::{programs, roles, sys};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;

use super::watchdog::{Watchdog, Watched};
use crate::job_processes;
use crate::script::{DID_NOT_START, Direct};

/// How often the supervisor is sent CONT, in case it has been stopped.
const CONTINUE_MS: u16 = 2000;
/// As a shell has it, for a program that cannot be run.
const CANNOT_EXECUTE: i32 = 126;
/// The signals that are for the command.
const OUTLIVED: [Signal; 6] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2];

pub struct DirectLeader<'a> {
    pub pool: &'a Path,
    /// The attempt's.
    pub folder: &'a Path,
    pub supervisor: Pid,
    /// It is closed when the supervisor dies.
    pub supervisor_link: UnixStream,
    /// What a watchdog takes over. Empty once one has.
    pub descriptors: Vec<OwnedFd>,
}

impl DirectLeader<'_> {
    /// Returns the exit code that it has recorded.
    pub fn run(mut self, steps: Direct, environment: Environment, input: Option<OwnedFd>) -> io::Result<i32> {
        let ends = SigSet::from(Signal::SIGCHLD);
        ends.thread_block()?;
        let ends = SignalFd::with_flags(&ends, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let code = self.take_steps(steps, environment, input, &ends).unwrap_or_else(|(why, code)| {
            // If standard error cannot be written, the exit code still tells that the job did not start.
            let _ = writeln!(io::stderr(), "gpudibs: {why}");
            code
        });
        // Without the record, a live supervisor still has this process's own exit code.
        let _ = self.record(code);
        // A supervisor that is stopped now would otherwise stay so, with the job's cards.
        self.continue_supervisor();
        self.start_watchdog_if_orphaned(Pid::parent() != self.supervisor);
        Ok(code)
    }

    /// Returns the command's exit code, or else why it has not started and the code for that.
    fn take_steps(
        &mut self,
        steps: Direct,
        mut environment: Environment,
        input: Option<OwnedFd>,
        ends: &SignalFd,
    ) -> Result<i32, (String, i32)> {
        let unstarted = |error: io::Error| (error.to_string(), DID_NOT_START);
        if steps.needs_preparing {
            let mut helper = programs::helper_command(roles::PREPARE).map_err(unstarted)?;
            let (errors, to_errors) = io::pipe().map_err(unstarted)?;
            helper.arg(self.folder).env_clear().envs(&environment).stdout(io::stderr()).stderr(to_errors);
            if self.run_child(helper, ends).map_err(unstarted)? != 0 {
                let why = io::read_to_string(errors).map_err(unstarted)?;
                let why = Some(why.trim_end()).filter(|why| !why.is_empty());
                return Err((why.unwrap_or("the helper that prepares it was killed").into(), DID_NOT_START));
            }
        }
        std::env::set_current_dir(steps.workdir.as_path())
            .map_err(|_| (format!("cannot enter the workdir {}", steps.workdir), DID_NOT_START))?;
        environment.extend(steps.exports.into_iter().map(|(name, value)| (name.into(), value.0)));
        let _variables = job_processes::show_variables(&environment).map_err(unstarted)?;
        let (mut command, mut words) =
            (Command::new(&steps.program.0), steps.words.iter().map(|word| &word.0));
        command.arg0(words.next().unwrap_or(&steps.program.0)).args(words).env_clear().envs(environment);
        command.stdin(input.map_or_else(Stdio::inherit, Stdio::from));
        SigSet::from_iter(OUTLIVED).thread_block().map_err(|errno| unstarted(errno.into()))?;
        self.run_child(command, ends).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                (format!("cannot run {}: its interpreter is missing", steps.program), 127)
            }
            _ => (format!("cannot run {}: {error}", steps.program), CANNOT_EXECUTE),
        })
    }

    /// Returns its exit code, with death by signal N as 128+N.
    fn run_child(&mut self, mut command: Command, ends: &SignalFd) -> io::Result<i32> {
        let mut child = sys::with_default_signals(&mut command).spawn()?;
        drop(command);
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(exit_code(status));
            }
            let supervisor_link = (!self.descriptors.is_empty()).then(|| self.supervisor_link.as_fd());
            let mut sources = Vec::from_iter(
                [ends.as_fd()]
                    .into_iter()
                    .chain(supervisor_link)
                    .map(|it| PollFd::new(it, PollFlags::POLLIN)),
            );
            let ready = poll(&mut sources, CONTINUE_MS)
                .or_else(|errno| if errno == Errno::EINTR { Ok(1) } else { Err(errno) })?;
            let is_orphaned =
                sources.get(1).is_some_and(|supervisor_link| supervisor_link.any() == Some(true));
            if ready == 0 {
                self.continue_supervisor();
            }
            ends.read_signal()?;
            self.start_watchdog_if_orphaned(is_orphaned);
        }
    }

    fn continue_supervisor(&self) {
        if Pid::parent() == self.supervisor {
            // It may have died just now.
            let _ = kill(self.supervisor, Signal::SIGCONT);
        }
    }

    /// Starts the watchdog, which takes over at once.
    fn start_watchdog_if_orphaned(&mut self, is_orphaned: bool) {
        if !is_orphaned || self.descriptors.is_empty() {
            return;
        }
        let (descriptors, folder) = (std::mem::take(&mut self.descriptors), self.folder);
        let job = Watched { pool: self.pool, attempt: folder, rank: 0, folder, leader: Pid::this() };
        // Without a watchdog, the job runs on until it next writes to its closed pipes.
        let _ = Watchdog::start(&job, &Vec::from_iter(descriptors.iter().map(AsFd::as_fd)));
    }

    /// A live supervisor publishes the draft itself.
    fn record(&self, code: i32) -> io::Result<()> {
        let draft = self.folder.join(files::DRAFT_EXIT_CODE);
        umask(Mode::from_bits_truncate(0o022));
        fs::write(&draft, format!("{code}\n"))?;
        if Pid::parent() == self.supervisor {
            Ok(())
        } else {
            fs::rename(draft, self.folder.join(files::EXIT_CODE))
        }
    }
}
