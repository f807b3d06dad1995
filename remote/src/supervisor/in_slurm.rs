//! The supervisor as a Slurm job's one command.

use std::error::Error;
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use gpudibs_jobs::{Attempt, AttemptId, Claimant, Dependency, DependencyCheck, End, Sent, Status, settle};
use gpudibs_pool::{OrLog, Pool, error_log};
use gpudibs_process::{roles, sys};
use gpudibs_protocol::StartOutcome;
use gpudibs_slurm::SlurmState;

use super::allocation::{Allocation, variable};
use super::launch::{self, Placement};
use super::launch_steps::NotStarted;
use super::leader::Leader;
use super::{finish, watch};
use crate::attached;

/// How many times the job's dependencies are checked, a second apart.
const LOOKS: u32 = 10;

/// Returns the exit code, which is what `afterok` goes by.
pub fn main(pool: &Path, tasks: &[OsString]) -> Result<i32, Box<dyn Error>> {
    let task = variable("SLURM_ARRAY_TASK_ID").map_or(Ok(0), |task| task.parse())?;
    let first = &tasks
        .get(task)
        .and_then(|id: &OsString| AttemptId::parse(id.to_str()?))
        .ok_or("it has no such task")?;
    sys::allow_waiting();
    error_log::start(roles::SLURM_JOB, pool);
    let (pool, slurm_job_id) = (Pool::open(pool)?, own_id().ok_or("this is no Slurm job")?);

    let host = variable("SLURMD_NODENAME").ok_or("this is no Slurm node")?;
    let mut attempt = Attempt::open_mine(&pool, first)?;
    // After a requeue, the attempts that this Slurm job has run before come first.
    while let Some(claim) = attempt.claim()? {
        let Claimant::Run(run) = claim.by else { return Ok(1) };
        if run.slurm_job_id.as_ref() != Some(&slurm_job_id) {
            // Another Slurm job runs this attempt. Exiting with 0 is safe: dependants check the attempt itself.
            return Ok(0);
        }
        let end = gpudibs_slurm::settle_after_slurm(&pool, &attempt, SlurmState::Requeued)?;
        let Some(next) = attempt.successor(&pool.jobs()?)?.filter(|_| end.retry) else {
            return Ok((end.status != Status::Completed).into());
        };
        attempt = Attempt::open_mine(&pool, &next.id)?;
    }
    gpudibs_slurm::collect_output(&pool, &attempt, &slurm_job_id);
    let spec = attempt.current_spec()?;
    gpudibs_slurm::disown_earlier_stop(&attempt);
    if let Some(line) = gpudibs_slurm::module_fault(&attempt) {
        return Ok(settle::end_before_start(
            &pool,
            &attempt,
            End::unstarted(format!("its template loads no module: {line}")),
        )
        .map(|_| 1)?);
    }
    let sent = |send_again| {
        let array_size = attempt.sent()?.and_then(|sent| sent.array_size);
        Ok::<_, gpudibs_pool::Error>(Sent { slurm_job_id: slurm_job_id.clone(), array_size, send_again })
    };
    let mut after = spec.after.clone();
    if let Some(end) = await_dependencies(&pool, &mut after)? {
        return Ok(settle::end_before_start(&pool, &attempt, end).map(|_| 1)?);
    } else if !after.is_empty() {
        attempt.set_sent(&sent(!spec.interactive)?)?;
        return Err("a job that it waits for has not ended".into());
    }
    if spec.interactive {
        attempt.set_sent(&sent(false)?)?;
    }
    let allocation = Allocation::read(&pool, &host, &spec, slurm_job_id.clone())?;
    let leader = Leader::fork(pool.path())?;
    match launch::launch(Pool::open(pool.path())?, leader, &host, &attempt.id, Placement::InSlurm(allocation))
    {
        Ok(job) => {
            let relay = spec
                .interactive
                .then(|| attached::shell::attach_own_terminal(Attempt::open_mine(&pool, &attempt.id).ok()?))
                .flatten();
            let exit = watch::watch(&job);
            finish::finish(job, exit);
            relay.map(std::thread::JoinHandle::join);
        }
        Err(NotStarted(StartOutcome::Failed(why))) => return Err(why.into()),
        // An attempt that was updated just as it was starting has a successor, which this Slurm job is to run.
        Err(_) if attempt.outcome()?.is_some_and(|end| end.requeue.is_some()) => {}
        Err(_) => return Ok(attempt.outcome()?.is_some_and(|end| end.status != Status::Completed).into()),
    }

    let end = attempt.end()?.ok_or("its end could not be written")?;
    if end.retry && !attempt.is_cancel_requested() {
        if end.requeue.is_some() {
            // The job may have been sent with `--no-requeue`.
            gpudibs_slurm::call(
                &pool,
                "scontrol",
                &["update", &format!("JobId={slurm_job_id}"), "Requeue=1"],
            )?;
        }
        gpudibs_slurm::call(&pool, "scontrol", &["requeue", &slurm_job_id])?;
        attempt.successor(&pool.jobs()?)?.map(|next| next.set_sent(&sent(false)?)).transpose()?;
    }
    Ok((end.status != Status::Completed).into())
}

/// Waits for the job's dependencies, and returns its end if one has failed. Slurm has waited for them already, unless
/// one was sent twice or retried by hand. That one may need these very GPUs, so the wait is short.
fn await_dependencies(pool: &Pool, after: &mut Vec<Dependency>) -> gpudibs_pool::Result<Option<End>> {
    let jobs = pool.jobs()?;
    for look in 0..LOOKS {
        let failed_dependency = DependencyCheck::new(pool, &jobs).remove_met(after);
        if failed_dependency.is_some() || after.is_empty() {
            return Ok(failed_dependency);
        }
        if look == 0 {
            // A dependency that died with its supervisor has no end until somebody asks Slurm.
            let attempts =
                after.iter().filter_map(|dependency| Attempt::last_of(&jobs, &dependency.job).ok()?);
            gpudibs_slurm::sync(pool, attempts.filter(|attempt| attempt.is_mine()).collect(), |_| Ok(()))
                .or_log("settle the jobs that this one waits for");
        }
        std::thread::sleep(Duration::from_secs(1));
        jobs.refresh();
    }
    Ok(None)
}

fn own_id() -> Option<String> {
    let task = variable("SLURM_ARRAY_JOB_ID").zip(variable("SLURM_ARRAY_TASK_ID"));
    task.map(|(array, task)| format!("{array}_{task}")).or_else(|| variable("SLURM_JOB_ID"))
}
