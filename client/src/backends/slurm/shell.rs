//! `shell` on Slurm: `srun` waits for the node and brings the terminal there.

use std::time::Duration;

use gpudibs_jobs::{End, State, settle};
use gpudibs_process::roles;
use gpudibs_slurm::{CallError, Listing};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::batch_script::resources;
use super::order;
use crate::backend::Terminal;
use crate::context::Context;
use crate::failure::Result;
use crate::job::Job;

/// Runs the interactive job with `srun`, and returns once `srun` has exited.
pub fn attach(context: &Context, job: &Job, terminal: Terminal) -> Result<()> {
    let (pool, mut srun) = (&context.pool, gpudibs_slurm::command("srun", Some(&job.attempt)));
    let dependencies = order::dependencies(pool, &job.spec.after)?.join(",");
    srun.arg("--pty")
        .args((!dependencies.is_empty()).then(|| format!("--dependency={dependencies}")))
        .args(resources(&context.pool, &job.spec));
    srun.arg(context.helper()?).arg(roles::SLURM_JOB).arg(pool.path()).arg(job.attempt.id.to_string());
    let mut srun = srun.spawn().map_err(|error| CallError::NoProgram("srun".into(), error))?;
    let (mut is_told, mut has_started) = (false, false);
    while srun.try_wait().is_ok_and(|status| status.is_none()) {
        if !has_started && matches!(job.attempt.state(), Ok(State::Running(_))) {
            // It returns at once by now.
            has_started = (terminal.await_start)().is_ok();
        }
        let is_cancelled =
            || job.attempt.state().is_ok_and(|state| state.end().is_some() && state.run().is_none());
        if !is_told && (context.is_interrupted() || is_cancelled()) {
            // Ending `srun` stops the job even if the cancel cannot be recorded.
            let _ = settle::cancel(pool, &job.attempt);
            is_told = kill(Pid::from_raw(srun.id() as i32), Signal::SIGTERM).is_ok();
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    Listing::forget(pool);
    settle::end_before_start(pool, &job.attempt, End::unstarted("srun ended first"))?;
    Ok(())
}
