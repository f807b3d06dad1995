//! Asking Slurm about a user's jobs, all in one call.

use std::collections::BTreeMap;

use gpudibs_jobs::{AttemptId, Sent};
use gpudibs_pool::{OrLog, Pool, Result, Timestamp, account, hosts, record};
use serde::{Deserialize, Serialize};

use crate::call::time_in;
use crate::{CallError, OUTPUT_FOLDER, SlurmState, call};

/// The last listing, in [`OUTPUT_FOLDER`]. It never ends a job. Its time limits how often Slurm is asked.
const FILE: &str = "queue.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Listing {
    /// Why Slurm could not be asked.
    pub error: Option<String>,
    /// By Slurm's id.
    pub jobs: BTreeMap<String, Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub state: String,
    pub reason: String,
    pub comment: String,
    /// When Slurm expects a waiting job to start.
    #[serde(default)]
    pub start: Option<Timestamp>,
}

/// The Slurm comment of the job or array whose first attempt is `first`. It finds the job if its id never arrives.
pub fn comment(first: &AttemptId) -> String {
    format!("gpudibs:{first}")
}

impl Listing {
    pub fn ask(pool: &Pool) -> Result<Listing, CallError> {
        let user = format!("--user={}", account::my_uid());
        let printed = call(
            pool,
            "squeue",
            &["--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%k|%r|%S", &user],
        )?;
        Ok(Listing::parse(&printed.stdout))
    }

    pub fn parse(output: &str) -> Listing {
        let mut jobs = BTreeMap::new();
        for line in output.lines() {
            let [ids, state, comment, rest] = line.trim().splitn(4, '|').collect::<Vec<_>>()[..] else {
                continue;
            };
            let (reason, start) =
                rest.rsplit_once('|').map_or((rest, None), |(reason, start)| (reason, time_in(start)));
            // Tasks that have never run may come as `7_[2-9%4]`.
            let ids = ids.split_once('%').map_or(ids.into(), |(start, _)| format!("{start}]"));
            let row = || Row { state: state.into(), reason: reason.into(), comment: comment.into(), start };
            jobs.extend(hosts::expand(&ids).unwrap_or_default().into_iter().map(|id| (id, row())));
        }
        Listing { error: None, jobs }
    }

    /// The listing that the user's last command saved.
    pub fn last(pool: &Pool, user: &str) -> Option<Listing> {
        record::read(&pool.user_folder(user, OUTPUT_FOLDER).ok()??, FILE).ok()?
    }

    pub fn is_due(pool: &Pool) -> bool {
        let asked_at =
            pool.my_folder(OUTPUT_FOLDER).and_then(|folder| folder.touched_at(FILE)).ok().flatten();
        asked_at
            .is_none_or(|time| time.age().max(time.since(Timestamp::now())) >= pool.settings.slurm.interval)
    }

    /// Saves the listing for the user's other commands, which then do not ask Slurm for `slurm.interval`.
    pub fn keep(&self, pool: &Pool) -> Result<()> {
        pool.my_folder(OUTPUT_FOLDER)?.replace_unsynced(FILE, &record::encode(self))
    }

    /// Touches the saved listing, so that the user's other commands do not ask Slurm while this one does.
    pub fn announce(pool: &Pool) -> Result<()> {
        pool.my_folder(OUTPUT_FOLDER)?.touch(FILE)
    }

    pub fn has_unfinished(&self, sent: &Sent) -> bool {
        let state = self.jobs.get(&sent.slurm_job_id).map(|row| SlurmState::named(&row.state));
        matches!(state, Some(SlurmState::Waiting | SlurmState::Active))
    }

    /// Removes the saved listing, for when Slurm's queue has been changed.
    pub fn forget(pool: &Pool) {
        pool.my_folder(OUTPUT_FOLDER)
            .and_then(|folder| folder.remove(FILE))
            .or_log("remove what Slurm last said");
    }

    /// The id of the job or array with that comment.
    pub fn find(&self, comment: &str) -> Option<&str> {
        let found = self.jobs.iter().find(|(_, row)| {
            row.comment == comment && SlurmState::named(&row.state) != SlurmState::Cancelled
        });
        found.and_then(|(id, _)| id.split('_').next())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_is_read_among_banners_and_with_its_ranges() {
        let listing =
            Listing::parse("Welcome!\n5|RUNNING|gpudibs:a|None\n7_[2-3,9%4]|PENDING|gpudibs:b|a|b|60\n");
        assert_eq!(Vec::from_iter(listing.jobs.keys()), ["5", "7_2", "7_3", "7_9"]);
        assert_eq!((listing.find("gpudibs:b"), listing.jobs["7_9"].reason.as_str()), (Some("7"), "a|b"));
        assert_eq!(listing.jobs["7_9"].start, Some(Timestamp::from_micros(60_000_000)));
    }
}
