//! `--max-running`: which jobs of a batch have one of its places.
//!
//! The limit spans hosts, so counting and then starting would not do. Just before its claim, a supervisor links the
//! batch's next file `starts/<n>`, which lists all that then have a place, its own attempt among them. Of two that have
//! seen the same last place, only one can link that name. A job that waits has no place, and so holds up no other.

use std::collections::{HashMap, HashSet};

use gpudibs_pool::{Dir, OrLog, Pool, Result, account, record};
use serde::{Deserialize, Serialize};

use crate::index::{self, Heartbeat};
use crate::numbered::count_numbered;
use crate::{Attempt, AttemptId, Batch, JobId, Tickets};

const STARTS: &str = "starts";
/// A list with more places than this is emptied once it is [`KEPT`] starts old, since only the last list is read.
const LONG: usize = 32;
const KEPT: u32 = 16;

/// The attempts that have a place, each with the token of the supervisor that took it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Places {
    taken: Vec<(AttemptId, String)>,
}

impl Places {
    /// The places of one of `user`'s batches. A job on `host` has left its place as soon as it has an end, and any
    /// other moments later, when its heartbeat goes. A batch whose folder has been deleted has no places taken.
    pub fn read(pool: &Pool, user: &str, batch: &str, host: &str) -> Result<Places> {
        let starts = Batch::folder(pool, user, batch)?.map(|dir| dir.child(STARTS)).transpose()?.flatten();
        let count = starts.as_ref().map_or(Ok(0), count_numbered)?;
        Places::after(pool, user, batch, host, starts.as_ref().zip(count.checked_sub(1)))
    }

    /// Two supervisors that race for one job take one place.
    pub fn jobs(&self) -> Placed {
        Placed(self.taken.iter().map(|(attempt, _)| attempt.job.clone()).collect())
    }

    /// Takes a place for the supervisor whose heartbeat this is. Returns false if there is none.
    pub(crate) fn take(pool: &Pool, batch: &str, max_running: u32, heartbeat: &Heartbeat) -> Result<bool> {
        let (me, host) = (account::my_name(), heartbeat.host.as_deref().unwrap_or_default());
        let Some(folder) = Batch::folder(pool, &me, batch)? else { return Ok(true) };
        let starts = folder.ensure_child(STARTS, 0o755)?;
        let mut next = count_numbered(&starts)?;
        loop {
            let mut places = Places::after(pool, &me, batch, host, Some(&starts).zip(next.checked_sub(1)))?;
            if !places.jobs().admits(&heartbeat.attempt.job, max_running) {
                return Ok(false);
            }
            places.taken.push((heartbeat.attempt.clone(), heartbeat.token.clone()));
            if record::publish_once(&starts, &next.to_string(), &places)? == places {
                if let Some(old) = next.checked_sub(KEPT).filter(|_| places.taken.len() > LONG) {
                    starts
                        .replace_unsynced(&old.to_string(), b"")
                        .or_log("empty an old list of a batch's jobs");
                }
                return Ok(true);
            }
            next += 1;
        }
    }

    /// Those of the places in the file `last` that are still taken. Before the first such file, the batch's jobs that
    /// run have the places: an earlier release may have started them, or they may have no limit of their own.
    fn after(pool: &Pool, user: &str, batch: &str, host: &str, last: Option<(&Dir, u32)>) -> Result<Places> {
        let listed: Option<Places> =
            last.map_or(Ok(None), |(starts, last)| record::read(starts, &last.to_string()))?;
        // A supervisor has its heartbeat before it takes a place, so the heartbeats are listed second.
        let supervisors: HashMap<(AttemptId, String), String> = index::listed(pool, user)?
            .into_iter()
            .filter_map(|Heartbeat { attempt, token, host }| Some(((attempt, token), host?)))
            .collect();
        let jobs = pool.jobs()?;
        let is_running_member = |(id, _): &&(AttemptId, String)| {
            let claimed = Attempt::open(&jobs, id)
                .ok()
                .flatten()
                .filter(|attempt| attempt.has_claim().unwrap_or(false));
            claimed.and_then(|attempt| attempt.spec().ok()?.batch).is_some_and(|own| own.id == batch)
        };
        let mut places = listed.unwrap_or_else(|| Places {
            taken: supervisors.keys().filter(is_running_member).cloned().collect(),
        });
        // A job that cannot be read keeps its place.
        places.taken.retain(|place| match supervisors.get(place) {
            Some(at) if at != host => true,
            at => keeps_place(pool, &jobs, place, at.is_some()).unwrap_or(true),
        });
        Ok(places)
    }
}

/// The jobs that have a place.
#[derive(Clone)]
pub struct Placed(HashSet<JobId>);

impl Placed {
    pub fn admits(&self, job: &JobId, max_running: u32) -> bool {
        self.0.len() < max_running as usize || self.0.contains(job)
    }

    /// Counts a start that is only planned. Returns false if it gets no place.
    pub(crate) fn give(&mut self, job: &JobId, max_running: u32) -> bool {
        let is_admitted = self.admits(job, max_running);
        self.0.extend(is_admitted.then(|| job.clone()));
        is_admitted
    }
}

/// A job keeps its place through the pause before an automatic retry, unless that retry is put on hold.
fn keeps_place(
    pool: &Pool,
    jobs: &Dir,
    (id, token): &(AttemptId, String),
    has_heartbeat: bool,
) -> Result<bool> {
    let Some(attempt) = Attempt::open(jobs, id)? else { return Ok(false) };
    match attempt.end()? {
        None => Ok(has_heartbeat
            || attempt.claim()?.is_some_and(|claim| claim.supervisors().iter().any(|(own, _)| own == token))),
        Some(end) if end.retry => {
            let Some(next) = attempt.successor(jobs)? else { return Ok(true) };
            let ticket =
                Tickets::of(pool, &next.user())?.map_or(Ok(None), |tickets| tickets.read(&next.id))?;
            Ok(!next.has_claim()? && ticket.is_none_or(|ticket| !ticket.held))
        }
        Some(_) => Ok(false),
    }
}
