//! What has become of a job file's names, so that running it again submits only what is new.

use std::collections::HashSet;

use gpudibs_jobs::{Attempt, Batch, Claimant, End, JobId, Named, Status, Tickets};
use gpudibs_pool::Pool;
use gpudibs_remote::settle;

use super::Draft;
use crate::failure::{Failure, Result};
use crate::faults::Faults;
use crate::job::Job;
use crate::{output, select};

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    New,
    Submitted(JobId),
    /// Its name is taken, but whoever took it has not seen it into the queue, and may have died.
    Unfinished(JobId),
    /// This job stands under its name, has not started, and is no longer what the file says.
    Outdated(JobId),
}

pub struct Ledger {
    /// For each draft: how it stands, and how many jobs have had its name.
    pub drafts: Vec<(Standing, u32)>,
    /// The jobs that wait, and whose entry or value is no longer in the file.
    pub dropped: Vec<Job>,
}

impl Ledger {
    /// `source` tells the file from others that fill the same batch.
    pub fn read(
        pool: &Pool,
        batch: Option<&Batch>,
        drafts: &[Draft],
        source: Option<&str>,
        faults: &mut Faults,
    ) -> Result<Ledger> {
        let dropped = batch
            .zip(source)
            .map_or(Ok(Vec::new()), |(batch, source)| dropped(pool, batch, drafts, source))?;
        let mut ledger: Vec<(Standing, u32)> = Vec::new();
        for draft in drafts {
            let Some((batch, (name, fingerprint))) = batch.zip(draft.identity.as_ref()) else {
                ledger.push((Standing::New, 0));
                continue;
            };
            let (Some(named), count) = batch.named(name)? else {
                ledger.push((Standing::New, 0));
                continue;
            };
            let last = Attempt::last_of(&pool.jobs()?, &named.job)?;
            let claim = last.as_ref().map(Attempt::claim).transpose()?.flatten().map(|claim| claim.by);
            let was_pruned = last.is_none() && batch.was_pruned(&named.job)?;
            let has_started = was_pruned
                || matches!(claim, Some(Claimant::Run(_)))
                || last.as_ref().is_some_and(|last| last.id.number > 1);
            let is_withdrawn = matches!(&claim, Some(Claimant::End(end)) if end.withdrawn);
            let is_orphaned = match last.as_ref().filter(|_| claim.is_none()) {
                Some(last) if !draft.after.is_empty() => {
                    awaits_others(last, draft, batch, drafts, &ledger, &dropped)?
                }
                _ => false,
            };

            let standing = match (named.fingerprint != *fingerprint, &last) {
                (true, _) if has_started => {
                    faults.add(draft.origin.as_deref(), changed_too_late(name, &named.job));
                    Standing::Submitted(named.job)
                }
                _ if has_started => Standing::Submitted(named.job),
                (is_changed, _) if is_changed || is_withdrawn || is_orphaned => Standing::Outdated(named.job),
                (_, Some(last)) if claim.is_some() || Tickets::mine(pool)?.has(&last.id)? => {
                    Standing::Submitted(named.job)
                }
                _ => Standing::Unfinished(named.job),
            };
            ledger.push((standing, count));
        }
        Ok(Ledger { drafts: ledger, dropped })
    }

    /// Withdraws the outdated and the dropped jobs: dependants first, or they would be skipped. Fails if an outdated
    /// one has started meanwhile; the next run then submits those already withdrawn.
    pub fn withdraw(&self, pool: &Pool, drafts: &[Draft]) -> Result<()> {
        // Each with its name in the file, if that still has it.
        let mut jobs: Vec<_> =
            self.dropped.iter().map(|job| Ok((job.reopened()?, None))).collect::<Result<_>>()?;
        for ((standing, _), draft) in self.drafts.iter().zip(drafts) {
            if let (Standing::Outdated(job), Some((name, _))) = (standing, &draft.identity) {
                jobs.extend(Job::load(&pool.jobs()?, job)?.map(|job| (job, Some(name))));
            }
        }

        jobs.sort_by_key(|(job, _)| std::cmp::Reverse(job.spec.submitted_at));
        for (job, name) in jobs {
            let why = if name.is_some() {
                "replaced, as its job file changed"
            } else {
                "taken out of its job file"
            };
            let end = End { withdrawn: true, ..End::declared(Status::Cancelled, why) };
            match (settle::forestall(pool, &job.attempt, end)?, name) {
                (Some(_), Some(name)) => return Err(changed_too_late(name, job.id())),
                (Some(_), None) => continue,
                (None, None) => output::say(format!("withdrew {}: it is no longer in the file", job.label())),
                (None, Some(_)) => {}
            }
            crate::slurm::cancel(pool, job.attempt.sent()?.map(|sent| sent.slurm_job_id).as_slice());
        }
        Ok(())
    }
}

fn changed_too_late(name: &str, job: &JobId) -> Failure {
    Failure::usage(format!("the job `{name}` has changed since it started, as {}", job.short()))
        .hint("undo the change, or give the job a new name")
}

fn dropped(pool: &Pool, batch: &Batch, drafts: &[Draft], source: &str) -> Result<Vec<Job>> {
    let known = drafts.iter().filter_map(|draft| Some(draft.identity.as_ref()?.0.as_str()));
    // An earlier release recorded no source, but a batch that is known by its file's path has no other.
    let is_of_this_file = |named: &Named| named.source.as_deref().unwrap_or(&batch.id) == source;
    let ids = Vec::from_iter(
        batch.named_otherwise(known)?.into_iter().filter(is_of_this_file).map(|named| named.job),
    );
    let mut jobs = select::load(&pool.jobs()?, &ids);
    jobs.retain(|job| job.is_queued() && job.retry_after.is_none() && job.attempt.id.number == 1);
    Ok(jobs)
}

/// Whether a waiting job depends on other jobs than the file now says, and so must be replaced.
fn awaits_others(
    job: &Attempt,
    draft: &Draft,
    batch: &Batch,
    drafts: &[Draft],
    ledger: &[(Standing, u32)],
    dropped: &[Job],
) -> Result<bool> {
    let awaited: HashSet<JobId> = job.spec()?.after.into_iter().map(|dependency| dependency.job).collect();
    for (at, _) in draft.after.iter() {
        let is_awaited = match (&ledger[*at].0, &drafts[*at].identity) {
            (Standing::Outdated(_), _) => false,
            // Another run of the file may have submitted both since the look at this name.
            (Standing::New, Some((name, _))) => {
                batch.named(name)?.0.is_some_and(|named| awaited.contains(&named.job))
            }
            _ => true,
        };
        if !is_awaited {
            return Ok(true);
        }
    }
    Ok(dropped.iter().any(|job| awaited.contains(job.id())))
}
