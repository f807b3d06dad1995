//! What has become of a job file's names, so that running it again submits only what is new.

use gpudibs_jobs::{Attempt, Batch, Claimant, End, JobId, Status, Tickets};
use gpudibs_pool::Pool;
use gpudibs_remote::settle;

use super::Draft;
use crate::failure::{Failure, Result};
use crate::faults::Faults;

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    New,
    Submitted(JobId),
    /// Its name is taken, but whoever took it has not seen it into the queue, and may have died.
    Unfinished(JobId),
    /// This job stands under its name, has not started, and is no longer what the file says.
    Outdated(JobId),
}

/// For each draft: how it stands, and how many jobs have had its name.
pub struct Ledger(pub Vec<(Standing, u32)>);

impl Ledger {
    pub fn read(pool: &Pool, batch: Option<&Batch>, drafts: &[Draft], faults: &mut Faults) -> Result<Ledger> {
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
            // It waits for a job that is about to be replaced, so it must be replaced too.
            let is_orphaned = claim.is_none()
                && draft.after.iter().any(|(at, _)| matches!(ledger[*at].0, Standing::Outdated(_)));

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
        Ok(Ledger(ledger))
    }

    /// Withdraws the outdated jobs: dependants first, or they would be skipped. Fails if one has
    /// started meanwhile; the next run then submits those already withdrawn.
    pub fn withdraw_outdated(&self, pool: &Pool, drafts: &[Draft]) -> Result<()> {
        for ((standing, _), draft) in self.0.iter().zip(drafts).rev() {
            let (Standing::Outdated(job), Some((name, _))) = (standing, &draft.identity) else { continue };
            let Some(attempt) = Attempt::open(&pool.jobs()?, &job.attempt(1))? else { continue };
            let end = End {
                withdrawn: true,
                ..End::declared(Status::Cancelled, "replaced, as its job file changed")
            };
            if settle::forestall(pool, &attempt, end)?.is_some() {
                return Err(changed_too_late(name, job));
            }
            crate::slurm::cancel(pool, attempt.sent()?.map(|sent| sent.slurm_job_id).as_slice());
        }
        Ok(())
    }
}

fn changed_too_late(name: &str, job: &JobId) -> Failure {
    Failure::usage(format!("the job `{name}` has changed since it started, as {}", job.short()))
        .hint("undo the change, or give the job a new name")
}
