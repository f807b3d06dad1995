//! `gpudibs exec`. The job's supervisor starts the command, which so counts as the job's own and ends with it.

use std::error::Error;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use gpudibs_jobs::{Attempt, Claimant};
use gpudibs_locks::{Holder, capacity};
use gpudibs_pool::{OrLog, OsText, variables};
use gpudibs_process::{frames, programs, roles, sys};
use gpudibs_protocol::terminal::{ExecCommand, Output};
use nix::sys::signal::Signal;

use super::serving::{self, Served};
use super::socket;
use crate::job_processes;
use crate::script::DID_NOT_START;

/// The supervisor's part: it starts the helper in [`run`] for each caller. Starting that may wait for the disk, so this
/// needs a thread of its own. It returns only on an error.
pub fn listen(holder: Holder, job_dir: PathBuf, rank: usize) -> io::Result<()> {
    let start = |socket: UnixStream| {
        let mut helper = programs::helper_command(roles::EXEC)?;
        helper.arg(&job_dir).arg(rank.to_string()).stdin(OwnedFd::from(socket::mine(socket)?));
        // The supervisor's main thread reaps it.
        helper.stdout(Stdio::null()).stderr(Stdio::null()).process_group(holder.group.pid).spawn().map(drop)
    };
    for socket in UnixListener::bind_addr(&address(&holder)?)?.incoming() {
        start(socket?).or_log("start a command beside a job");
    }
    Ok(())
}

pub fn connect(holder: &Holder) -> io::Result<UnixStream> {
    let is_running = || holder.supervisor_here().is_some();
    if !is_running() {
        return Err(io::Error::other("its supervisor is gone"));
    }
    socket::connect(&address(holder)?, is_running)
}

/// Runs the command that comes on standard input, which is the caller's socket.
pub fn run(job_dir: &Path, rank: usize) -> io::Result<()> {
    sys::restore_signals();
    // Unlike an ignored signal, a caught one is back to its default in the command.
    signal_hook::flag::register(Signal::SIGPIPE as i32, Arc::<AtomicBool>::default())?;
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    if let Err(error) = serve(job_dir, rank, BufReader::new(socket.try_clone()?)) {
        let is_missing = error.downcast_ref::<NoProgram>().is_some();
        frames::send(&mut socket, &Output::Stderr(OsText::new(format!("gpudibs: {error}\r\n"))))?;
        frames::send(&mut socket, &Output::Exited(if is_missing { 127 } else { DID_NOT_START }))?;
    }
    Ok(())
}

#[derive(Debug, thiserror::Error)]
#[error("cannot run {}: {}", .0.display(), .1)]
struct NoProgram(OsString, io::Error);

fn serve(job_dir: &Path, rank: usize, mut inputs: BufReader<UnixStream>) -> Result<(), Box<dyn Error>> {
    let ExecCommand { words, terminal } = frames::receive(&mut inputs)?.ok_or("no command has come")?;
    let attempt = Attempt::at(job_dir)?;
    let (Some(Claimant::Run(whole)), spec) = (attempt.claimant()?, attempt.spec()?) else {
        return Err("the job has not started".into());
    };
    let run = *whole.parts().get(rank).ok_or("the job has no such node")?;
    // While the job's leader lives, the supervisor has yet to look for what is left, and will find this process.
    let main = job_processes::main_program(&run.holder).ok_or("the job has ended")?;

    let shell = main.environment.get(OsStr::new("SHELL")).cloned().unwrap_or("bash".into());
    let mut words = words.into_iter().map(|word| word.0);
    let (program, arguments) = (words.next().unwrap_or(shell), Vec::from_iter(words));
    let mut command = Command::new(&program);
    command.args(arguments);
    if terminal.is_some() {
        serving::keep_variables_in_bash(&mut command, job_dir)?;
    }
    command.env_clear().envs(main.environment).envs(terminal.iter().map(|kind| ("TERM", kind)));
    command.env(variables::PID, main.pid.to_string()).env_remove(variables::SUPERVISED);
    let workdir = spec.run_dir();
    std::env::set_current_dir(workdir.as_path())
        .map_err(|error| format!("cannot enter {workdir}: {error}"))?;
    command.env("PWD", &workdir.0);
    sys::with_umask(&mut command, spec.umask);
    spec.limits.iter().for_each(|limits| limits.apply(spec.slurm.is_some()));
    run.terms
        .iter()
        .filter(|terms| !terms.cpus.is_empty())
        .try_for_each(|terms| capacity::pin_to(&terms.cpus))?;

    let start = if terminal.is_some() { Served::on_terminal } else { Served::on_pipes };
    let served = start(command, inputs).map_err(|error| NoProgram(program, error))?;
    // Without a supervisor, nobody else would end the command with the job.
    served.finish(|| run.holder.supervisor.is_gone() && run.holder.group.is_gone());
    Ok(())
}

fn address(holder: &Holder) -> io::Result<SocketAddr> {
    socket::address(format!("exec {} {:?}", holder.supervisor.pid, holder.supervisor.start_time).as_bytes())
}
