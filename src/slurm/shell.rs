//! `shell` on Slurm: `srun` waits for the node and brings the terminal there.

use std::time::Duration;

use gpudibs_jobs::End;
use gpudibs_remote::settle;
use gpudibs_remote::slurm::{self, CallError, Listing};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::batch_script::resources;
use super::order;
use crate::context::Context;
use crate::failure::Result;
use crate::interrupt;
use crate::job::Job;

/// Returns once `srun` has.
pub fn attach(context: &Context, job: &Job) -> Result<()> {
    let (pool, mut srun) = (&context.pool, slurm::command("srun", Some(&job.attempt)));
    let dependencies = order::dependencies(pool, &job.spec.after)?.join(",");
    srun.arg("--pty")
        .args((!dependencies.is_empty()).then(|| format!("--dependency={dependencies}")))
        .args(resources(&context.pool, &job.spec));
    srun.arg(context.helper()?)
        .arg(gpudibs_remote::SLURM_JOB)
        .arg(pool.path())
        .arg(job.attempt.id.to_string());
    let mut srun = srun.spawn().map_err(|error| CallError::NoProgram("srun".into(), error))?;
    let mut is_told = false;
    while srun.try_wait().is_ok_and(|status| status.is_none()) {
        let is_cancelled =
            || job.attempt.state().is_ok_and(|state| state.end().is_some() && state.run().is_none());
        if !is_told && (interrupt::is_pressed() || is_cancelled()) {
            let _ = settle::cancel(pool, &job.attempt);
            is_told = kill(Pid::from_raw(srun.id() as i32), Signal::SIGTERM).is_ok();
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    Listing::forget(pool);
    settle::forestall(pool, &job.attempt, End::unstarted("srun ended first"))?;
    Ok(())
}
