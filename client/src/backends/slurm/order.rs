//! Dependencies and `--max-running`, in Slurm's terms.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, Batch, Dependency, JobId, JobState, Sent};
use gpudibs_pool::{Dir, Pool, account};

use crate::failure::Failure;
use crate::job::Job;

/// How long a job that another command is sending gets to have its id.
const BEING_SENT: Duration = Duration::from_secs(10);
/// A job that is cancelled while it waits lets the next of its chain go. So each waits for this many before it.
const LINKS: usize = 50;

/// Why Slurm cannot be told what a job waits for.
pub enum Unordered {
    /// That job is deferred, and so has no id in Slurm.
    Behind(JobId),
    Failed(Failure),
}

impl From<gpudibs_pool::Error> for Unordered {
    fn from(error: gpudibs_pool::Error) -> Unordered {
        Unordered::Failed(error.into())
    }
}

impl From<Unordered> for Failure {
    fn from(cause: Unordered) -> Failure {
        match cause {
            Unordered::Behind(job) => Failure::failed(format!(
                "job {} is not in Slurm yet, so nothing can wait for it",
                job.short()
            ))
            .hint("try again when it is"),
            Unordered::Failed(failure) => failure,
        }
    }
}

type Result<T> = std::result::Result<T, Unordered>;

/// The terms of `--dependency` for a job, or for the array that it is the first of.
pub fn terms(pool: &Pool, job: &Job, after: &[Dependency], is_array: bool) -> Result<Vec<String>> {
    let chains = chains(pool, job, is_array)?;
    Ok(dependencies(pool, after)?.into_iter().chain(chains).collect())
}

/// For the jobs that these wait for, which have not ended.
pub fn dependencies(pool: &Pool, after: &[Dependency]) -> Result<Vec<String>> {
    let (folder, mut groups) = (pool.jobs()?, BTreeMap::<_, Vec<Sent>>::new());
    for Dependency { job, must_complete } in after {
        let Some(sent) =
            Attempt::last_of(&folder, job)?.map(|attempt| unfinished(&attempt)).transpose()?.flatten()
        else {
            continue;
        };
        groups
            .entry((if *must_complete { "afterok" } else { "afterany" }, sent.whole().to_owned()))
            .or_default()
            .push(sent);
    }
    let terms = groups.into_iter().map(|((kind, whole), tasks)| {
        let ids: BTreeSet<&str> = tasks.iter().map(|sent| sent.slurm_job_id.as_str()).collect();
        let is_all = tasks[0].array_size == Some(ids.len());
        format!("{kind}:{}", if is_all { whole.clone() } else { Vec::from_iter(ids).join(":") })
    });
    Ok(terms.collect())
}

/// A batch runs in N chains. An array has a throttle of its own, and so takes up all of them.
///
/// A deferred job may be sent out of its turn, as when an earlier one is on hold. It then waits for all of its chain
/// that are in Slurm, wherever they stand in the batch.
fn chains(pool: &Pool, job: &Job, is_array: bool) -> Result<Option<String>> {
    let (spec, is_deferred) = (&job.spec, job.attempt.deferral().is_some());
    let Some((member, most)) =
        spec.batch.as_ref().and_then(|batch| Some((batch, batch.max_running? as usize)))
    else {
        return Ok(None);
    };
    let Some(batch) = Batch::open(pool, &account::my_name(), &member.id)? else { return Ok(None) };
    let members = batch.attempts()?.collect::<gpudibs_pool::Result<Vec<_>>>()?;
    let (own, folder): (_, Dir) = (members.iter().position(|id| *id == spec.id()).unwrap_or(0), pool.jobs()?);
    let (mut ids, mut links) = (BTreeSet::new(), 0);
    let others = if is_deferred { &members[..] } else { &members[..own] };
    for (at, id) in others.iter().enumerate().rev() {
        // A manual retry has joined again, under a later number.
        let last =
            Attempt::last_of(&folder, &id.job)?.filter(|last| last.id == *id || !members.contains(&last.id));
        let Some(sent) = last
            .filter(|last| last.id.job != spec.job_id)
            .filter(|last| !is_deferred || is_in_slurm(last))
            .map(|last| unfinished(&last))
            .transpose()?
            .flatten()
        else {
            continue;
        };
        if sent.array_size.is_some() {
            ids.insert(sent.whole().to_owned());
        } else if is_array || (at % most == own % most && links < LINKS) {
            links += usize::from(ids.insert(sent.slurm_job_id));
        }
    }
    Ok((!ids.is_empty()).then(|| format!("afterany:{}", Vec::from_iter(ids).join(":"))))
}

fn is_in_slurm(attempt: &Attempt) -> bool {
    attempt.deferral().is_none() && attempt.sent().is_ok_and(|sent| sent.is_some())
}

/// What Slurm calls an attempt, unless the job has ended. Slurm refuses to wait for a job that it has forgotten.
fn unfinished(attempt: &Attempt) -> Result<Option<Sent>> {
    let began = Instant::now();
    loop {
        match (attempt.job_state()?, attempt.sent()?) {
            (JobState::Finished(_), _) => return Ok(None),
            _ if attempt.deferral().is_some() => return Err(Unordered::Behind(attempt.id.job.clone())),
            (_, Some(sent)) => return Ok(Some(sent)),
            _ if began.elapsed() > BEING_SENT => {
                return Err(Unordered::Failed(Unordered::Behind(attempt.id.job.clone()).into()));
            }
            _ => std::thread::sleep(Duration::from_millis(50)),
        }
        attempt.dir.refresh();
    }
}
