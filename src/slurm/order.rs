//! Dependencies and `--max-running`, in Slurm's terms.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, Batch, Dependency, Sent, Spec};
use gpudibs_pool::{Dir, Pool, account};

use crate::failure::{Failure, Result};

/// How long a job that another command is sending gets to have its id.
const BEING_SENT: Duration = Duration::from_secs(10);
/// A job that is cancelled while it waits lets the next of its chain go. So each waits for this many before it.
const LINKS: usize = 50;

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
pub fn chains(pool: &Pool, spec: &Spec, is_array: bool) -> Result<Option<String>> {
    let Some((member, most)) =
        spec.batch.as_ref().and_then(|batch| Some((batch, batch.max_running? as usize)))
    else {
        return Ok(None);
    };
    let Some(batch) = Batch::open(pool, &account::my_name(), &member.id)? else { return Ok(None) };
    let members = batch.attempts()?.collect::<gpudibs_pool::Result<Vec<_>>>()?;
    let (own, folder): (_, Dir) = (members.iter().position(|id| *id == spec.id()).unwrap_or(0), pool.jobs()?);
    let (mut ids, mut links) = (BTreeSet::new(), 0);
    for (at, id) in members[..own].iter().enumerate().rev() {
        // A manual retry has joined again, under a later number.
        let last =
            Attempt::last_of(&folder, &id.job)?.filter(|last| last.id == *id || !members.contains(&last.id));
        let Some(sent) = last
            .filter(|last| last.id.job != spec.job_id)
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

/// What Slurm calls an attempt, unless the job has ended. Slurm refuses to wait for a job that it has forgotten.
fn unfinished(attempt: &Attempt) -> Result<Option<Sent>> {
    let began = Instant::now();
    loop {
        match (attempt.outcome()?, attempt.sent()?) {
            (Some(end), _) if !end.retry => return Ok(None),
            (_, Some(sent)) => return Ok(Some(sent)),
            _ if began.elapsed() > BEING_SENT => {
                return Err(Failure::failed(format!(
                    "job {} is not in Slurm yet, so nothing can wait for it",
                    attempt.id.job.short()
                ))
                .hint("try again in a moment"));
            }
            _ => std::thread::sleep(Duration::from_millis(50)),
        }
        attempt.dir.refresh();
    }
}
