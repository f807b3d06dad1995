//! The job's first process. It exists before any record names it, and even before its supervisor knows the job. It does
//! nothing until told. It then becomes `launch.sh`, or [starts the command itself](super::direct_leader).

use std::fs::File;
use std::io::{self, BufReader, PipeReader, PipeWriter, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use gpudibs_jobs::environment::{self, Environment};
use gpudibs_jobs::{Input, ProcessLimits, Spec, files};
use gpudibs_locks::{Holder, Machine, ProcessId, capacity};
use gpudibs_pool::{OsText, variables};
use gpudibs_process::programs::find_bash;
use gpudibs_process::{descriptors, frames, sys};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{self, ForkResult, Pid};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::direct_leader::DirectLeader;
use super::output::Output;
use crate::script::{DID_NOT_START, Direct};

/// The job's first process, waiting to be released. Dropping this makes it exit without having run anything.
pub struct Leader {
    pub pid: Pid,
    /// The leader and its supervisor, as locks and claims name them.
    pub holder: Holder,
    /// The supervisor's ends of the job's two output pipes.
    pub output: [PipeReader; 2],
    gate: Option<UnixStream>,
}

/// What the leader learns of its job, once the attempt is claimed.
#[derive(Serialize, Deserialize)]
pub struct Release {
    /// Where `launch.sh` and the node's records are.
    pub folder: OsText,
    /// What to do in place of `launch.sh`, if that need not run.
    pub direct: Option<Direct>,
    /// The job's whole environment. Of two variables with one name, the later counts.
    pub variables: Vec<(OsText, OsText)>,
    pub umask: u32,
    pub limits: Option<Box<ProcessLimits>>,
    pub is_in_slurm: bool,
    /// The processors to pin the job to, if any.
    pub cpus: Vec<usize>,
}

impl Leader {
    pub fn fork(pool: &Path) -> io::Result<Leader> {
        let bash = find_bash().ok_or_else(|| io::Error::other("bash is not installed"))?;
        let ((waiting, gate), (output, writers)) = (UnixStream::pair()?, Output::make_pipes()?);
        let supervisor = Pid::this();
        let ForkResult::Parent { child } = sys::fork()? else {
            drop((gate, output));
            std::process::exit(wait_then_run(pool, supervisor, &bash, waiting, writers).unwrap_or_else(
                |error| {
                    // If standard error cannot be written, the exit code still tells that the job did not start.
                    let _ = writeln!(io::stderr(), "gpudibs: cannot start the job: {error}");
                    DID_NOT_START
                },
            ));
        };
        let holder = Holder {
            machine: Machine::this().clone(),
            supervisor: ProcessId::myself(),
            group: ProcessId::of(child.as_raw()),
        };
        let leader = Leader { pid: child, holder, output, gate: Some(gate) };
        unistd::setpgid(child, child)?;
        Ok(leader)
    }

    pub fn has_died(&self) -> bool {
        waitpid(self.pid, Some(WaitPidFlag::WNOHANG)) != Ok(WaitStatus::StillAlive)
    }

    /// Lets the leader go. If it starts the command itself, it keeps `for_watchdog`, and takes the closing of the
    /// returned socket for the supervisor's death.
    pub fn release(
        mut self,
        release: &Release,
        input: Option<OwnedFd>,
        for_watchdog: &[BorrowedFd],
    ) -> Option<UnixStream> {
        let (mut gate, is_direct) = (self.gate.take()?, release.direct.is_some());
        let mut send = || {
            descriptors::send(&gate, input.as_ref().map(AsFd::as_fd).as_slice())?;
            descriptors::send(&gate, if is_direct { for_watchdog } else { &[] })?;
            frames::send(&mut gate, release)
        };
        // A leader that has not got its orders exits once the socket is closed, and the supervisor learns that as it reaps it.
        (send().is_ok() && is_direct).then_some(gate)
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        if self.gate.take().is_some() {
            // The leader exits now that its socket is closed. This only reaps it, and its status is of no use.
            let _ = waitpid(self.pid, None);
        }
    }
}

/// What the leader does. Returns its exit code, unless it has become `launch.sh`.
fn wait_then_run(
    pool: &Path,
    supervisor: Pid,
    bash: &Path,
    gate: UnixStream,
    output: [PipeWriter; 2],
) -> io::Result<i32> {
    sys::hang_up();
    // A `pkill -f gpudibs` is to end the supervisor, and not the job.
    sys::rename_process("job-leader");
    let (input, descriptors) = (descriptors::receive(&gate)?.pop(), descriptors::receive(&gate)?);
    let Some(release) = frames::receive::<Release>(&mut BufReader::new(&gate))? else {
        return Ok(DID_NOT_START);
    };
    unistd::dup2_stdout(&output[0])?;
    unistd::dup2_stderr(&output[1])?;
    umask(Mode::from_bits_truncate(release.umask));
    release.limits.iter().for_each(|limits| limits.apply(release.is_in_slurm));
    if !release.cpus.is_empty() {
        capacity::pin_to(&release.cpus)?;
    }
    let environment =
        Environment::from_iter(release.variables.into_iter().map(|(name, value)| (name.0, value.0)));
    let folder = release.folder.as_path();
    if let Some(steps) = release.direct {
        let leader = DirectLeader { pool, folder, supervisor, supervisor_link: gate, descriptors };
        return leader.run(steps, environment, input);
    }
    let mut script = Command::new(bash);
    script.arg(folder.join(files::SCRIPT)).env_clear().envs(environment);
    script.env(variables::SUPERVISED, supervisor.to_string());
    if let Some(input) = input {
        script.stdin(input);
    }
    sys::restore_signals();
    Err(script.exec())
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
