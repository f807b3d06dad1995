//! The wrapper around the command on each node of a Slurm job that has several nodes.
//!
//! Slurm can only signal all of a node's processes at once. So the supervisor spares `srun`, and each node stops
//! its own processes in waves when it finds the file `stopping`.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use gpudibs_jobs::{Attempt, files};
use gpudibs_pool::variables;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

use crate::descendants;
use crate::stop::Waves;

const TICK: Duration = Duration::from_millis(500);
/// A node never sends KILL itself. The supervisor's comes at the end of the job's own grace period.
const ENDLESS_GRACE: Duration = Duration::from_secs(86_400);

/// Returns the command's exit code, or 0 after a stop: any other would have `srun` kill the other nodes.
pub(crate) fn run(program: &OsString, arguments: &[OsString]) -> Result<i32, Box<dyn std::error::Error>> {
    let attempt = Attempt::at(&variables::path(variables::JOB_DIR).ok_or("this is no job")?)?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let mut child = Command::new(program).args(arguments).spawn()?;
    // A signal from Slurm is for the command, which must have the time to act on it.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1, Signal::SIGUSR2]).thread_block()?;
    while !attempt.dir.has(files::STOPPING).unwrap_or(false) {
        if let Some(status) = child.try_wait()? {
            return Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1));
        }
        sleep(TICK);
        attempt.dir.refresh();
    }
    let mut waves = Waves::new(Pid::this(), ENDLESS_GRACE);
    loop {
        let members = descendants::of_myself().members;
        if members.is_empty() {
            return Ok(0);
        }
        waves.step(&members);
        sleep(waves.pause());
    }
}
