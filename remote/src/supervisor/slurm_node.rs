//! The wrapper around the command on each node of a Slurm job that has several nodes.
//!
//! Slurm can only signal all of a node's processes at once. So the supervisor spares `srun`, and each node stops
//! its own processes in waves when it finds the file `stopping`, and warns them when `stop.json` says so.

use std::ffi::OsString;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use gpudibs_jobs::{Attempt, Stop, files};
use gpudibs_process::child::exit_code;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

use crate::stop::Waves;
use crate::{descendants, warning};

const TICK: Duration = Duration::from_millis(500);
/// In a stop, a node never sends KILL itself. The supervisor's comes at the end of the job's own grace period.
const ENDLESS_GRACE: Duration = Duration::from_secs(86_400);

/// How long the processes get that the command has left behind.
const LEFTOVERS_GRACE: Duration = Duration::from_secs(5);

/// Returns the command's exit code, or 0 after a stop or a warning: any other would have `srun` kill the other nodes.
pub(crate) fn run(
    attempt: &Attempt,
    program: &OsString,
    arguments: &[OsString],
) -> Result<i32, Box<dyn std::error::Error>> {
    nix::sys::prctl::set_child_subreaper(true)?;
    let mut child = Command::new(program).args(arguments).spawn()?;
    // A signal from Slurm is for the command, which must have the time to act on it.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1, Signal::SIGUSR2]).thread_block()?;
    let (warning, mut warned) = (attempt.spec()?.warning, None);
    while !attempt.dir.has(files::STOPPING).unwrap_or(false) {
        if let Some(warning) = &warning
            && let stop @ Some(Stop::Warned(_)) = attempt.recorded_stop()
            && stop != warned
        {
            warning::send(warning, Pid::this(), &descendants::of_myself().members);
            warned = stop;
        }
        if let Some(status) = child.try_wait()? {
            end_all(LEFTOVERS_GRACE);
            return Ok(if warned.is_some() { 0 } else { exit_code(status) });
        }
        sleep(TICK);
        attempt.dir.refresh();
    }
    let warning = warning.filter(|_| attempt.recorded_stop().is_some_and(|stop| stop.opens_with_warning()));
    if warning.is_some_and(|warning| {
        warning::send_if_caught(&warning, Pid::this(), &descendants::of_myself().members)
    }) {
        child.wait()?;
    }
    end_all(ENDLESS_GRACE);
    Ok(0)
}

fn end_all(grace: Duration) {
    let mut waves = Waves::new(Pid::this(), grace);
    while let members @ [_, ..] = &descendants::of_myself().members[..] {
        waves.step(members);
        sleep(waves.pause());
    }
}
