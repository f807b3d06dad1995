//! Asking Slurm about a user's jobs, all in one call, and ending those that it is done with.
//!
//! Our own records come first. Only a listing that was taken after an attempt was read can end it, and a
//! controller that does not answer has forgotten nothing.

use std::collections::BTreeMap;

use gpudibs_jobs::{Attempt, AttemptId, Claimant, End, Fates, Sent, Status, Stop, files};
use gpudibs_pool::{Pool, Result, Timestamp, account, hosts, record, text};
use serde::{Deserialize, Serialize};

use super::{CallError, OUTPUT_FOLDER, SlurmState, call, collect_output};
use crate::settle;

/// In [`OUTPUT_FOLDER`]. It only explains, and its time paces the asking.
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
}

/// What tells a job or an array that was sent for this attempt first, should its id never arrive.
pub fn comment(first: &AttemptId) -> String {
    format!("gpudibs:{first}")
}

impl Listing {
    pub fn ask(pool: &Pool) -> Result<Listing, CallError> {
        let user = format!("--user={}", account::my_uid());
        let said = call(
            pool,
            "squeue",
            &["--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%k|%r", &user],
        )?;
        Ok(Listing::parse(&said.stdout))
    }

    fn parse(output: &str) -> Listing {
        let mut jobs = BTreeMap::new();
        for line in output.lines() {
            let [ids, state, comment, reason] = line.trim().splitn(4, '|').collect::<Vec<_>>()[..] else {
                continue;
            };
            // Tasks that have never run may come as `7_[2-9%4]`.
            let ids = ids.split_once('%').map_or(ids.into(), |(start, _)| format!("{start}]"));
            let row = || Row { state: state.into(), reason: reason.into(), comment: comment.into() };
            jobs.extend(hosts::expand(&ids).unwrap_or_default().into_iter().map(|id| (id, row())));
        }
        Listing { error: None, jobs }
    }

    /// What the user's last command heard.
    pub fn last(pool: &Pool, user: &str) -> Option<Listing> {
        record::read(&pool.user_folder(user, OUTPUT_FOLDER).ok()??, FILE).ok()?
    }

    pub fn is_due(pool: &Pool) -> bool {
        let asked_at =
            pool.my_folder(OUTPUT_FOLDER).and_then(|folder| folder.touched_at(FILE)).ok().flatten();
        asked_at
            .is_none_or(|time| time.age().max(time.since(Timestamp::now())) >= pool.settings.slurm.interval)
    }

    /// For the user's other commands, which then do not ask for an interval.
    pub fn keep(&self, pool: &Pool) -> Result<()> {
        pool.my_folder(OUTPUT_FOLDER)?.replace_unsynced(FILE, &record::encode(self))
    }

    /// Tells them that an answer is on its way.
    pub fn announce(pool: &Pool) -> Result<()> {
        pool.my_folder(OUTPUT_FOLDER)?.touch(FILE)
    }

    fn has_unfinished(&self, sent: &Sent) -> bool {
        let state = self.jobs.get(&sent.slurm_job_id).map(|row| SlurmState::named(&row.state));
        matches!(state, Some(SlurmState::Waiting | SlurmState::Active))
    }

    /// For when Slurm has been told something new.
    pub fn forget(pool: &Pool) {
        let _ = pool.my_folder(OUTPUT_FOLDER).and_then(|folder| folder.remove(FILE));
    }

    /// The id of the job or array with that comment.
    pub fn find(&self, comment: &str) -> Option<&str> {
        let found = self.jobs.iter().find(|(_, row)| {
            row.comment == comment && SlurmState::named(&row.state) != SlurmState::Cancelled
        });
        found.and_then(|(id, _)| id.split('_').next())
    }
}

/// Settles those of these attempts that Slurm is done with. Returns those that have to be sent again.
pub fn sync(
    pool: &Pool,
    attempts: Vec<Attempt>,
    heard: impl FnOnce(&Listing) -> Result<()>,
) -> Result<Result<Vec<Attempt>, CallError>> {
    let known: Vec<(Attempt, Known)> = attempts
        .into_iter()
        .filter_map(|attempt| Known::of(&attempt).map(|known| (attempt, known)))
        .collect();
    let listing = match Listing::ask(pool) {
        Ok(listing) => listing,
        Err(error) => {
            let listing = Listing { error: Some(error.to_string()), ..Listing::default() };
            return heard(&listing).map(|()| Err(error));
        }
    };
    heard(&listing)?;
    let forgotten = known
        .iter()
        .map(|(_, known)| &known.sent)
        .filter(|sent| !listing.jobs.contains_key(&sent.slurm_job_id));
    let (accounted, mut unsent) = (accounting(pool, forgotten.map(Sent::whole).collect()), Vec::new());
    for (attempt, Known { sent, has_run }) in known {
        let row = listing.jobs.get(&sent.slurm_job_id).or(accounted.jobs.get(&sent.slurm_job_id));
        let state = match row.map_or(SlurmState::Exited, |row| SlurmState::named(&row.state)) {
            SlurmState::Waiting if has_run => SlurmState::Requeued,
            // The accounts may lag behind a job that the controller has forgotten.
            SlurmState::Waiting | SlurmState::Active if !listing.jobs.contains_key(&sent.slurm_job_id) => {
                SlurmState::Exited
            }
            SlurmState::Waiting | SlurmState::Active => continue,
            state => state,
        };
        attempt.dir.refresh();
        if has_run {
            settle::settle_after_slurm(pool, &attempt, state)?;
        } else if attempt.has_claim()? {
            continue;
        } else if sent.send_again && state != SlurmState::Cancelled {
            unsent.push(attempt);
        } else {
            match Parents::of(pool, &attempt, &sent, &listing)? {
                Parents::InDoubt => {}
                Parents::SentAnew => unsent.push(attempt),
                Parents::AsTheyWere => {
                    collect_output(pool, &attempt, &sent.slurm_job_id);
                    settle::forestall(pool, &attempt, end_unstarted(pool, &attempt, state)?)?;
                }
            }
        }
    }
    Ok(Ok(unsent))
}

/// Slurm drops a job when one that it waits for fails there, though that one may go on as another Slurm job.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Parents {
    AsTheyWere,
    SentAnew,
    /// One of them has yet to be settled, or sent again.
    InDoubt,
}

impl Parents {
    fn of(pool: &Pool, attempt: &Attempt, own: &Sent, listing: &Listing) -> Result<Parents> {
        let (jobs, mut found) = (pool.jobs()?, Parents::AsTheyWere);
        let number = |sent: &Sent| sent.whole().parse::<u64>().ok();
        for dependency in attempt.spec()?.after.iter().filter(|dependency| dependency.must_complete) {
            let Some(parent) = Attempt::last_of(&jobs, &dependency.job)?.filter(Attempt::is_mine) else {
                continue;
            };
            found = found.max(match parent.sent()? {
                Some(sent) if number(&sent) > number(own) => Parents::SentAnew,
                Some(sent) if !listing.has_unfinished(&sent) && parent.outcome()?.is_none() => {
                    Parents::InDoubt
                }
                _ => Parents::AsTheyWere,
            });
        }
        Ok(found)
    }
}

struct Known {
    sent: Sent,
    has_run: bool,
}

impl Known {
    /// One that was sent twice is the job that has its claim.
    fn of(attempt: &Attempt) -> Option<Known> {
        match attempt.claim().ok()?.map(|claim| claim.by) {
            Some(Claimant::Run(run)) => {
                let sent =
                    Sent { slurm_job_id: run.slurm?.slurm_job_id, array_size: None, send_again: false };
                Some(Known { sent, has_run: true })
            }
            Some(Claimant::End(_)) => None,
            None => Some(Known { sent: attempt.sent().ok()??, has_run: false }),
        }
    }
}

/// Empty where accounting is off.
fn accounting(pool: &Pool, mut ids: Vec<&str>) -> Listing {
    ids.dedup();
    let ask = |ids: &[&str]| {
        let arguments = [
            "--noheader",
            "--parsable2",
            "--allocations",
            "--format=JobID,State,Partition,Reason",
            "--jobs",
            &ids.join(","),
        ];
        call(pool, "sacct", &arguments).ok().map(|said| said.stdout)
    };
    Listing::parse(&ids.chunks(1000).map_while(ask).collect::<String>())
}

fn end_unstarted(pool: &Pool, attempt: &Attempt, state: SlurmState) -> Result<End> {
    let (spec, said) = (attempt.spec()?, text::last_line(&attempt.tail_of(files::SLURM_OUTPUT)));
    if let Some(end) = Fates::new(&pool.jobs()?).strike_off(&mut spec.after.clone()) {
        return Ok(end);
    }
    Ok(match (state.stop(), said) {
        (Some(Stop::Slurm(status, reason)), _) => End {
            retry: spec.may_retry() && status.is_failure(),
            ..End::declared(status, format!("{reason}, before it started"))
        },
        (_, Some(line)) => End::declared(Status::Failed, format!("did not start: {line}")),
        _ if attempt.dir.has(files::SLURM_OUTPUT)? => {
            End::declared(Status::Failed, "did not start: its batch script ended first")
        }
        _ => End::declared(
            Status::Lost,
            "Slurm is done with it, and it never started: it was cancelled there, or its node does not see the pool",
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_is_read_among_banners_and_with_its_ranges() {
        let listing =
            Listing::parse("Welcome!\n5|RUNNING|gpudibs:a|None\n7_[2-3,9%4]|PENDING|gpudibs:b|a|b\n");
        assert_eq!(Vec::from_iter(listing.jobs.keys()), ["5", "7_2", "7_3", "7_9"]);
        assert_eq!((listing.find("gpudibs:b"), listing.jobs["7_9"].reason.as_str()), (Some("7"), "a|b"));
    }
}
