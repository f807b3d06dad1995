//! The job's first process. It exists before any record names it, and does nothing until told.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use gpudibs_jobs::environment::{self, Environment};
use gpudibs_jobs::{Attempt, Input, Spec, files};
use gpudibs_pool::{Transport, variables};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::waitpid;
use nix::unistd::{self, ForkResult, Pid};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::script::{DID_NOT_START, find_bash};
use crate::{protocol, sys};

/// Dropping it makes the process exit without having done anything.
pub struct Leader {
    pub pid: Pid,
    gate: Option<PipeWriter>,
}

/// What the leader learns only once the attempt is claimed.
pub type Variables = Vec<(String, gpudibs_pool::OsText)>;

impl Leader {
    pub fn fork(
        attempt: &Attempt,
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
                .arg(attempt.dir.join(files::SCRIPT))
                .env_clear()
                .envs(environment)
                .env_remove(variables::ON_END)
                .env(variables::SUPERVISED, supervisor.to_string());
            if let Some(input) = input {
                script.stdin(input);
            }
            if let Err(error) = wait_then_run(waiting, script, spec, &output) {
                let _ = writeln!(io::stderr(), "gpudibs: cannot start bash: {error}");
            }
            std::process::exit(DID_NOT_START);
        };
        let leader = Leader { pid: child, gate: Some(gate) };
        unistd::setpgid(child, child)?;
        Ok(leader)
    }

    /// Lets it run `launch.sh`. If it has been killed meanwhile, waiting for it will tell.
    pub fn release(mut self, variables: &Variables) -> Pid {
        if let Some(mut gate) = self.gate.take() {
            let _ = protocol::send(&mut gate, variables);
        }
        self.pid
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        if self.gate.take().is_some() {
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
    let Some(variables) = protocol::receive::<Variables>(&mut &message[..])? else {
        return Ok(());
    };
    unistd::dup2_stdout(&output[0])?;
    unistd::dup2_stderr(&output[1])?;
    umask(Mode::from_bits_truncate(spec.umask));
    spec.limits.iter().for_each(|limits| limits.apply(spec.slurm.is_some()));
    sys::restore_signals();
    Err(script.envs(variables.into_iter().map(|(name, value)| (name, value.0))).exec())
}

/// The job's standard input, unless that is empty. What was given is taken out of the environment.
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

/// What the submitter sent, on top of what only this host knows.
pub fn job_environment(spec: &Spec, sent: Environment, transport: Transport) -> Environment {
    let own = |name: &&str| Some((name.into(), std::env::var_os(name)?));
    let mut environment: Environment = match (spec.clean_env, transport) {
        (false, _) => Environment::new(),
        (true, Transport::Ssh) => environment::portable(),
        // No login made this process: its environment is some submitter's.
        (true, Transport::Local) => {
            let path = ("PATH".into(), "/usr/local/bin:/usr/bin:/bin".into());
            ["HOME", "LANG", "LOGNAME", "SHELL", "USER"].iter().filter_map(own).chain([path]).collect()
        }
    };
    environment.extend(["KRB5CCNAME", "CUDA_MPS_PIPE_DIRECTORY"].iter().filter_map(own));
    environment.extend(sent);
    environment.retain(|name, value| name != "TMPDIR" || Path::new(value).is_dir());
    environment
}
