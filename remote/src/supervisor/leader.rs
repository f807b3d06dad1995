//! The job's first process. It exists before any record names it, and does nothing until told.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use gpudibs_jobs::environment::{self, Environment};
use gpudibs_jobs::{Input, Spec};
use gpudibs_locks::capacity;
use gpudibs_pool::{OsText, variables};
use gpudibs_process::programs::find_bash;
use gpudibs_process::{frames, sys};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::waitpid;
use nix::unistd::{self, ForkResult, Pid};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::script::DID_NOT_START;

/// The job's first process, waiting to be released. Dropping this makes it exit without having run anything.
pub struct Leader {
    pub pid: Pid,
    gate: Option<PipeWriter>,
}

/// What the leader learns only once the attempt is claimed.
#[derive(Serialize, Deserialize)]
pub struct Release {
    /// The path of `launch.sh`.
    pub script: OsText,
    pub variables: Variables,
    /// The processors to pin the job to, if any.
    pub cpus: Vec<usize>,
}

pub type Variables = Vec<(String, OsText)>;

impl Leader {
    pub fn fork(
        spec: &Spec,
        environment: &Environment,
        input: Option<OwnedFd>,
        output: [PipeWriter; 2],
    ) -> io::Result<Leader> {
        let bash = find_bash().ok_or_else(|| io::Error::other("bash is not installed"))?;
        let ((waiting, gate), supervisor) = (io::pipe()?, std::process::id());
        let ForkResult::Parent { child } = sys::fork()? else {
            drop(gate);
            let mut script = Command::new(bash);
            script
                .env_clear()
                .envs(environment)
                .env_remove(variables::ON_END)
                .env_remove(variables::SCRIPT)
                .env(variables::SUPERVISED, supervisor.to_string());
            if let Some(input) = input {
                script.stdin(input);
            }
            if let Err(error) = wait_then_run(waiting, script, spec, &output) {
                // If standard error cannot be written, the exit code still tells that the job did not start.
                let _ = writeln!(io::stderr(), "gpudibs: cannot start bash: {error}");
            }
            std::process::exit(DID_NOT_START);
        };
        let leader = Leader { pid: child, gate: Some(gate) };
        unistd::setpgid(child, child)?;
        Ok(leader)
    }

    /// Lets the leader run `launch.sh`, and returns its pid.
    pub fn release(mut self, release: &Release) -> Pid {
        if let Some(mut gate) = self.gate.take() {
            // Sending fails only if the leader has died, which the supervisor learns when it reaps it.
            let _ = frames::send(&mut gate, release);
        }
        self.pid
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        if self.gate.take().is_some() {
            // The leader exits now that its pipe is closed. This only reaps it, and its status is of no use.
            let _ = waitpid(self.pid, None);
        }
    }
}

/// Returns only if the job is not to run, or cannot.
fn wait_then_run(
    mut waiting: PipeReader,
    mut script: Command,
    spec: &Spec,
    output: &[PipeWriter; 2],
) -> io::Result<()> {
    sys::hang_up();
    let mut message = Vec::new();
    waiting.read_to_end(&mut message)?;
    let Some(Release { script: path, variables, cpus }) = frames::receive(&mut &message[..])? else {
        return Ok(());
    };
    unistd::dup2_stdout(&output[0])?;
    unistd::dup2_stderr(&output[1])?;
    umask(Mode::from_bits_truncate(spec.umask));
    spec.limits.iter().for_each(|limits| limits.apply(spec.slurm.is_some()));
    if !cpus.is_empty() {
        capacity::pin_to(&cpus)?;
    }
    sys::restore_signals();
    Err(script.arg(path.0).envs(variables.into_iter().map(|(name, value)| (name, value.0))).exec())
}

/// The job's standard input, or `None` if it is empty. Input that was sent in `environment` is removed from there.
pub fn input(spec: &Spec, environment: &mut Environment) -> io::Result<Option<OwnedFd>> {
    if let Some(bytes) = environment::take_input(environment) {
        // glibc 2.17 lacks this call, which rustix makes by itself.
        let mut file = File::from(memfd_create("stdin", MemfdFlags::CLOEXEC)?);
        file.write_all(&bytes).and_then(|()| file.rewind())?;
        return Ok(Some(file.into()));
    }
    // A socket that leads nowhere can neither be read nor be opened as /dev/stdin.
    let unreadable = || socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None);
    Ok((spec.input == Some(Input::Withheld)).then(unreadable).transpose()?)
}
