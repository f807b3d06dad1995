//! Jobs that wait for other jobs.

use std::collections::{HashMap, HashSet};

use gpudibs_pool::{Dir, Pool, Result};
use serde::{Deserialize, Serialize};

use crate::{Attempt, End, JobId, JobOutcome, Status};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dependency {
    pub job: JobId,
    /// `--after-ok`, as against `--after-any`.
    pub must_complete: bool,
}

#[derive(Clone, Copy)]
enum Fate {
    Unfinished,
    Ended(Status),
    Missing,
}

/// One look at how jobs have ended. It remembers, and a job can be retried, so do not keep it.
pub struct Fates<'a> {
    pool: &'a Pool,
    jobs: &'a Dir,
    known: HashMap<JobId, Fate>,
    /// Whose unfinished jobs were looked at. `None` stands for those that could not be read.
    pub awaited_users: HashSet<Option<String>>,
}

impl<'a> Fates<'a> {
    pub fn new(pool: &'a Pool, jobs: &'a Dir) -> Fates<'a> {
        Fates { pool, jobs, known: HashMap::new(), awaited_users: HashSet::new() }
    }

    /// Spares the look at a job that the caller knows to be unfinished.
    pub fn assume_unfinished(&mut self, job: &JobId) {
        self.known.insert(job.clone(), Fate::Unfinished);
    }

    /// Removes the dependencies that are met. If one never can be, returns the end that follows.
    pub fn strike_off(&mut self, after: &mut Vec<Dependency>) -> Option<End> {
        let mut broken = None;
        after.retain(|Dependency { job, must_complete }| {
            let why = match self.fate(job) {
                Fate::Unfinished => return true,
                Fate::Ended(status) if status == Status::Completed || !must_complete => return false,
                Fate::Ended(status) => format!("ended as {status}"),
                Fate::Missing => "no longer exists".into(),
            };
            broken.get_or_insert_with(|| {
                End::declared(
                    Status::Skipped,
                    format!("it waited for {} {}, which {why}", job.name(), job.short()),
                )
            });
            true
        });
        broken
    }

    fn fate(&mut self, job: &JobId) -> Fate {
        if let Some(&fate) = self.known.get(job) {
            return fate;
        }
        let mut user = None;
        let mut look = || -> Result<Fate> {
            let Some(last) = Attempt::last_of(self.jobs, job)? else {
                let pruned = JobOutcome::find(self.pool, job)?;
                return Ok(pruned.map_or(Fate::Missing, |(_, outcome)| Fate::Ended(outcome.last.end.status)));
            };
            let end = last.outcome()?.filter(|end| !end.retry);
            user = Some(last.user());
            Ok(end.map_or(Fate::Unfinished, |end| Fate::Ended(end.status)))
        };
        // What cannot be read now proves nothing.
        let fate = look().unwrap_or(Fate::Unfinished);
        self.awaited_users.extend(matches!(fate, Fate::Unfinished).then_some(user));
        self.known.insert(job.clone(), fate);
        fate
    }
}
