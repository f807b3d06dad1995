//! How a batch stands, found without opening each of its jobs where that can be helped.

use std::collections::{BTreeMap, BTreeSet};

use gpudibs_jobs::{Batch, Status};
use gpudibs_pool::{Timestamp, account, record};
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::failure::Result;
use crate::job::{Job, count_by_status};
use crate::select;

/// In the batch's folder, once all of it has ended. It can be worked out again.
const FILE: &str = "tally.json";

#[derive(Serialize, Deserialize)]
pub struct Tally {
    /// How many members the batch had. A retry or a further job makes one more.
    members: u32,
    pub counts: BTreeMap<Status, usize>,
    pub submitted_at: Timestamp,
    /// When the last job ended. `None` until all have ended.
    pub ended_at: Option<Timestamp>,
}

impl Tally {
    /// `known` has all of its unfinished jobs, and perhaps others.
    pub fn of(context: &Context, batch: &Batch, user: &str, known: &[&Job]) -> Result<Tally> {
        let (members, is_over) = (batch.size()?, known.iter().all(|job| job.is_finished()));
        if is_over
            && let Ok(Some(tally)) = record::read::<Tally>(&batch.dir, FILE)
            && tally.members == members
        {
            return Ok(tally);
        }
        // What is to be kept must be no older than the count of members.
        let known = if is_over { &[] } else { known };
        // The others have ended, and so are mostly the first.
        let mut seen: BTreeSet<_> = known.iter().map(|job| job.id().clone()).collect();
        let (mut attempts, mut ids) = (batch.attempts()?.take(members as usize), Vec::new());
        while seen.len() < members as usize
            && let Some(attempt) = attempts.next().transpose()?
        {
            ids.extend(seen.insert(attempt.job.clone()).then_some(attempt.job));
        }
        let folder = context.pool.jobs()?;
        let others = select::load_or_recall(context, user, &ids)?;
        let is_whole = || {
            others.iter().filter(|job| !job.is_pruned).count()
                == ids.iter().filter(|id| folder.has(id.as_str()).unwrap_or(true)).count()
        };
        let jobs = || known.iter().copied().chain(&others).filter(|job| job.counts_in_batch_of(user));
        let ends: Option<Vec<_>> = jobs().map(|job| Some(job.state.end()?.finished_at)).collect();
        let tally = Tally {
            members,
            counts: count_by_status(jobs()),
            submitted_at: jobs().map(|job| job.spec.submitted_at).min().unwrap_or(batch.about.created_at),
            ended_at: ends.and_then(|ends| ends.into_iter().max()),
        };
        if tally.ended_at.is_some() && user == account::my_name() && is_whole() {
            // Without this copy, the tally is only worked out again.
            let _ = batch.dir.replace_unsynced(FILE, &record::encode(&tally));
        }
        Ok(tally)
    }

    /// A batch is running or queued while any job is, and has failed if any has.
    pub fn status(&self) -> Status {
        let has = |status| self.counts.contains_key(&status);
        match () {
            () if has(Status::Running) || has(Status::Starting) => Status::Running,
            () if has(Status::Queued) => Status::Queued,
            () if self.counts.keys().any(|status| status.is_failure()) => Status::Failed,
            () => self.counts.keys().next_back().copied().unwrap_or(Status::Completed),
        }
    }
}
