//! Jobs that wait for other jobs.

use std::collections::{HashMap, HashSet};

use gpudibs_pool::{Dir, Pool, Result};

use crate::{Attempt, Dependency, End, JobId, JobOutcome, JobState, Status};

#[derive(Clone, Copy)]
enum DependencyState {
    Unfinished,
    Ended(Status),
    Missing,
}

/// Checks dependencies, and caches how each job has ended. A job can be retried, so use a new check for each pass.
pub struct DependencyCheck<'a> {
    pool: &'a Pool,
    jobs: &'a Dir,
    known: HashMap<JobId, DependencyState>,
    /// Whose unfinished jobs were looked at. `None` stands for those that could not be read.
    pub awaited_users: HashSet<Option<String>>,
}

impl<'a> DependencyCheck<'a> {
    pub fn new(pool: &'a Pool, jobs: &'a Dir) -> DependencyCheck<'a> {
        DependencyCheck { pool, jobs, known: HashMap::new(), awaited_users: HashSet::new() }
    }

    /// Spares the look at a job that the caller knows to be unfinished.
    pub fn assume_unfinished(&mut self, job: &JobId) {
        self.known.insert(job.clone(), DependencyState::Unfinished);
    }

    /// Removes the dependencies that are met. If one never can be, returns the end that follows.
    pub fn remove_met(&mut self, after: &mut Vec<Dependency>) -> Option<End> {
        let mut broken = None;
        after.retain(|Dependency { job, must_complete }| {
            let why = match self.state(job) {
                DependencyState::Unfinished => return true,
                DependencyState::Ended(status) if status == Status::Completed || !must_complete => {
                    return false;
                }
                DependencyState::Ended(status) => format!("ended as {status}"),
                DependencyState::Missing => "no longer exists".into(),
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

    fn state(&mut self, job: &JobId) -> DependencyState {
        if let Some(&state) = self.known.get(job) {
            return state;
        }
        let mut user = None;
        let mut look = || -> Result<DependencyState> {
            let Some(last) = Attempt::last_of(self.jobs, job)? else {
                let pruned = JobOutcome::find(self.pool, job)?;
                return Ok(pruned.map_or(DependencyState::Missing, |(_, outcome)| {
                    DependencyState::Ended(outcome.last.end.status)
                }));
            };
            let state = last.job_state()?;
            user = Some(last.user());
            Ok(match state {
                JobState::Finished(end) => DependencyState::Ended(end.status),
                JobState::Unfinished | JobState::RetryDue(_) => DependencyState::Unfinished,
            })
        };
        // What cannot be read now proves nothing.
        let state = look().unwrap_or(DependencyState::Unfinished);
        self.awaited_users.extend(matches!(state, DependencyState::Unfinished).then_some(user));
        self.known.insert(job.clone(), state);
        state
    }
}
