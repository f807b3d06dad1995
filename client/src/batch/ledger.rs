//! What has become of a job file's names, so that running it again submits only what is new.

use std::collections::HashSet;

use gpudibs_jobs::{Attempt, Batch, Claimant, End, JobId, Named, Status, Tickets, settle};
use gpudibs_pool::Dir;

use super::planned::PlannedJob;
use crate::client::Client;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::faults::Faults;
use crate::job::Job;
use crate::select;

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    New,
    Submitted(JobId),
    /// The job's name is reserved, but the command that reserved it has not queued the job, and may have died.
    Unfinished(JobId),
    /// The job that has this name has not started, and no longer matches the file.
    Outdated(JobId),
}

pub struct Ledger {
    /// For each planned job: its standing, and how many jobs have had its name.
    pub planned: Vec<(Standing, u32)>,
    /// The jobs that wait, and whose entry or value is no longer in the file.
    pub dropped: Vec<Job>,
}

impl Ledger {
    /// The jobs that a submit would withdraw.
    pub fn leaving(&self) -> HashSet<&JobId> {
        let outdated = self.planned.iter().filter_map(|(standing, _)| match standing {
            Standing::Outdated(job) => Some(job),
            _ => None,
        });
        outdated.chain(self.dropped.iter().map(Job::id)).collect()
    }

    /// Looks up each planned job's name in the batch. `source` tells this job file from others of the same batch.
    pub fn read(
        context: &Context,
        batch: Option<&Batch>,
        planned: &[PlannedJob],
        source: Option<&str>,
        faults: &mut Faults,
    ) -> Result<Ledger> {
        let pool = &context.pool;
        let dropped = batch
            .zip(source)
            .map_or(Ok(Vec::new()), |(batch, source)| dropped(context, batch, planned, source))?;
        let mut ledger: Vec<(Standing, u32)> = Vec::new();
        for planned_job in planned {
            let Some((batch, (name, fingerprint))) = batch.zip(planned_job.identity.as_ref()) else {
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
                Some(last) if !planned_job.after.is_empty() => {
                    awaits_others(last, planned_job, batch, planned, &ledger, &dropped)?
                }
                _ => false,
            };

            let standing = match (named.fingerprint != *fingerprint, &last) {
                (true, _) if has_started => {
                    faults.add(planned_job.origin.as_deref(), changed_too_late(name, &named.job));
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
        Ok(Ledger { planned: ledger, dropped })
    }

    /// Withdraws the outdated and the dropped jobs: dependants first, or they would be skipped. Fails if an outdated
    /// one has started meanwhile; the next run then submits those already withdrawn.
    pub fn withdraw(&self, client: &Client, planned: &[PlannedJob]) -> Result<()> {
        let pool = &client.pool;
        // The jobs to withdraw, each with its name if the file still has that name.
        let mut jobs: Vec<_> =
            self.dropped.iter().map(|job| Ok((job.reopened()?, None))).collect::<Result<_>>()?;
        for ((standing, _), planned_job) in self.planned.iter().zip(planned) {
            if let (Standing::Outdated(job), Some((name, _))) = (standing, &planned_job.identity) {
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
            match (settle::end_before_start(pool, &job.attempt, end)?, name) {
                (Some(_), Some(name)) => return Err(changed_too_late(name, job.id())),
                (Some(_), None) => continue,
                (None, None) => client.note(format!("withdrew {}: it is no longer in the file", job.label())),
                (None, Some(_)) => {}
            }
            client.backend.withdraw(&job)?;
        }
        Ok(())
    }
}

fn changed_too_late(name: &str, job: &JobId) -> Failure {
    Failure::usage(format!("the job `{name}` has changed since it started, as {}", job.short()))
        .hint("undo the change, or give the job a new name")
}

fn dropped(context: &Context, batch: &Batch, planned: &[PlannedJob], source: &str) -> Result<Vec<Job>> {
    let known = planned.iter().filter_map(|planned_job| Some(planned_job.identity.as_ref()?.0.as_str()));
    // An earlier release recorded no source, but a batch that is known by its file's path has no other.
    let is_of_this_file = |named: &Named| named.source.as_deref().unwrap_or(&batch.id) == source;
    let ids = Vec::from_iter(
        batch.named_otherwise(known)?.into_iter().filter(is_of_this_file).map(|named| named.job),
    );
    let mut jobs = select::load(context, &context.pool.jobs()?, &ids);
    jobs.retain(|job| job.is_queued() && job.retry_after.is_none() && job.attempt.id.number == 1);
    Ok(jobs)
}

/// Whether a waiting job depends on other jobs than the file now says, and so must be replaced.
fn awaits_others(
    job: &Attempt,
    planned_job: &PlannedJob,
    batch: &Batch,
    planned: &[PlannedJob],
    ledger: &[(Standing, u32)],
    dropped: &[Job],
) -> Result<bool> {
    let awaited: HashSet<JobId> = job
        .spec()?
        .dependencies(&Dir::open(job.parent())?)?
        .into_iter()
        .map(|dependency| dependency.job)
        .collect();
    for (at, _) in planned_job.after.iter() {
        let is_awaited = match (&ledger[*at].0, &planned[*at].identity) {
            (Standing::Outdated(_), _) => false,
            // Another run of the file may have submitted both jobs since this name was looked up.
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
