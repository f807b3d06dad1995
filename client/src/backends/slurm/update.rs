//! Changing the jobs that Slurm has, with `scontrol update`.

use gpudibs_jobs::{Answer, Spec, SupervisorRequest, TimeChange};
use gpudibs_policy::parse_size;
use gpudibs_pool::Pool;
use gpudibs_slurm::{Listing, minutes_to_ask_for};

use crate::Job;
use crate::failure::{Failure, Result};

/// Tells Slurm what differs between the job's spec and `new`. Returns false if Slurm does not have the job yet.
pub fn change_terms(pool: &Pool, job: &Job, new: &Spec) -> Result<bool> {
    let Some(id) = job.slurm_job_id().filter(|_| job.attempt.deferral().is_none()) else { return Ok(false) };
    let old_fields = fields(pool, &job.spec)?;
    let changed = Vec::from_iter(fields(pool, new)?.into_iter().filter(|field| !old_fields.contains(field)));
    if changed.is_empty() { Ok(true) } else { update(pool, &id, changed).map(|()| true) }
}

/// What `update` can change of a job, in the words of `scontrol`.
fn fields(pool: &Pool, spec: &Spec) -> Result<Vec<String>> {
    let (ask, needs) = (spec.slurm.clone().unwrap_or_default(), &spec.needs);
    let model = needs.gpu_model.as_ref().map(|model| format!("{model}:")).unwrap_or_default();
    let fields = [
        ("TimeLimit", minutes_to_ask_for(pool, spec).map(|minutes| minutes.to_string())),
        ("Gres", Some(format!("gpu:{model}{}", needs.gpus))),
        ("CPUsPerTask", ask.cpus.map(|cpus| cpus.to_string())),
        ("MinCPUsNode", ask.cpus.map(|cpus| cpus.to_string())),
        ("NumCPUs", ask.cpus.map(|cpus| cpus.saturating_mul(ask.nodes.unwrap_or(1)).to_string())),
        ("MinMemoryNode", ask.mem.as_deref().map(parse_size).transpose()?.map(|mb| mb.to_string())),
        ("QOS", Some(ask.qos.unwrap_or_default())),
        ("ReqNodeList", Some(needs.hosts.join(","))),
        ("ExcNodeList", Some(needs.exclude_hosts.join(","))),
        ("Requeue", Some(u8::from(spec.may_run_again()).to_string())),
    ];
    Ok(fields.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", value?))).collect())
}

/// Slurm can change the limit of an array. Other batches are chains of dependencies, which are fixed.
pub fn limit_batch(pool: &Pool, jobs: &[Job], max_running: u32) -> Result<()> {
    let mut arrays = Vec::new();
    for job in jobs {
        let sent =
            job.attempt.sent()?.filter(|sent| sent.array_size.is_some() && job.attempt.deferral().is_none());
        arrays.push(sent.map(|sent| sent.whole().to_owned()));
    }
    arrays.dedup();
    match &arrays[..] {
        _ if !jobs.iter().any(Job::is_queued) => Ok(()),
        [Some(id)] => update(pool, id, vec![format!("ArrayTaskThrottle={max_running}")]),
        _ => Err(Failure::usage("on Slurm, --max-running can change only for a batch that is one job array")),
    }
}

/// Slurm must have a longer limit before the supervisor does, and a shorter one after.
pub fn ask_supervisor(pool: &Pool, job: &Job, request: SupervisorRequest) -> Result<Answer> {
    let SupervisorRequest::Limits { time: Some(time), idle_timeout_ms } = request else {
        return Ok(job.attempt.ask_supervisor(0, request)?);
    };
    let limit_ms = time.applied_to(&job.spec, pool)?;
    let new = Spec { time_limit_ms: Some(limit_ms), ..job.spec.clone() };
    let is_longer = job.spec.time_limit_ms.is_some_and(|old| limit_ms > old);
    if is_longer {
        let hint = "on most clusters, only an operator can raise the limit of a running job";
        change_terms(pool, job, &new).map_err(|failure| failure.hint(hint))?;
    }
    let answer = job.attempt.ask_supervisor(
        0,
        SupervisorRequest::Limits { time: Some(TimeChange::To(limit_ms)), idle_timeout_ms },
    )?;
    if !is_longer && matches!(answer, Answer::Granted { .. }) {
        // The supervisor keeps the limit anyway. Slurm only plans better with it, and may refuse it.
        let _ = change_terms(pool, job, &new);
    }
    Ok(answer)
}

fn update(pool: &Pool, id: &str, fields: Vec<String>) -> Result<()> {
    gpudibs_slurm::call(pool, "scontrol", &[vec!["update".into(), format!("JobId={id}")], fields].concat())?;
    Listing::forget(pool);
    Ok(())
}
