//! A job as users see it: by its last attempt.

mod object;
mod words;

use std::collections::BTreeMap;
use std::time::Duration;

use gpudibs_jobs::{
    Attempt, CodeState, End, HostUse, JobId, JobOutcome, JobState, Run, Spec, State, Status, Usage,
};
use gpudibs_pool::{Dir, Pool, Timestamp, account, hosts};
use schemars::JsonSchema;
use serde::Serialize;

use crate::failure::{Failure, Result};
use crate::reasons;

pub use object::{JobList, JobObject, NodeProcess};
pub use words::{
    command_line, describe_params, describe_place, describe_start_estimate, describe_wait,
    describe_wait_for_victims, place, short_place,
};

pub struct Job {
    pub attempt: Attempt,
    pub spec: Spec,
    pub state: State,
    /// The attempt has ended like this, and the job is queued for the next, which does not exist yet.
    pub retry_after: Option<End>,
    pub note: Option<Note>,
    /// Only its outcome is left.
    pub is_pruned: bool,
}

/// What there is to say until a job has ended.
#[derive(Default)]
pub struct Note {
    pub why: String,
    /// What each host lacks, for a job that waits for room.
    pub hosts: Vec<(String, String)>,
    /// Its priority, and whether it is on hold.
    pub ticket: Option<(i32, bool)>,
    pub flags: Vec<Flag>,
    /// When a waiting job is likely to start at the latest.
    pub latest_start: Option<Timestamp>,
}

/// What is amiss with a job.
#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Flag {
    Idle,
    /// It runs on a card that it was not given.
    Stray,
    AboveShare,
    /// It has run other code than was checked out at its submit.
    CodeChanged,
}

impl Job {
    /// As of when its folder was opened or refreshed.
    pub fn of(attempt: Attempt) -> gpudibs_pool::Result<Job> {
        // In this order, a folder that is being deleted does not pass for a job without a claim.
        let state = attempt.state_as_opened();
        let mut job = Job {
            spec: attempt.current_spec()?,
            state: State::Queued,
            retry_after: None,
            note: None,
            is_pruned: false,
            attempt,
        };
        job.take(state?);
        job.attempt.dir.park();
        Ok(job)
    }

    /// A job that the caller has just published, with its ticket.
    pub(crate) fn queued(attempt: Attempt, spec: Spec) -> Job {
        Job { attempt, spec, state: State::Queued, retry_after: None, note: None, is_pruned: false }
    }

    pub fn pruned(jobs: &Dir, user: &str, JobOutcome { spec, last, .. }: JobOutcome) -> Job {
        let attempt = Attempt::pruned(jobs, spec.id(), account::uid_of(user).unwrap_or(u32::MAX));
        Job {
            attempt,
            spec,
            state: State::Ended(last.run, last.end),
            retry_after: None,
            note: None,
            is_pruned: true,
        }
    }

    pub fn require_files(&self) -> Result<()> {
        match self.is_pruned {
            true => Err(Failure::usage(format!(
                "job {} has been pruned; it ended as {}",
                self.label(),
                self.status()
            ))),
            false => Ok(()),
        }
    }

    /// The name of the sweep that it is part of. An earlier release recorded none.
    pub fn sweep(&self) -> Option<&str> {
        self.spec.sweep.as_deref().or((!self.spec.params.is_empty()).then_some(&self.spec.job_name))
    }

    /// All the job's attempts, the oldest first.
    pub fn attempts(&self) -> Result<Vec<Attempt>> {
        Ok(Attempt::all_of(&self.folder()?, self.id())?)
    }

    /// The state of git when this attempt started. A snapshot's commit is known from its submit on.
    pub fn code(&self) -> CodeState {
        let recorded =
            self.state.run().and(self.spec.git_commit.as_ref()).and_then(|_| self.attempt.code_state());
        recorded.unwrap_or_else(|| CodeState {
            commit: self.spec.snapshot.as_ref().and(self.spec.git_commit.clone()),
            ..CodeState::default()
        })
    }

    /// What is worth telling of a job that has just been queued.
    pub(crate) fn note_why_queued(&mut self, note: Option<Note>) {
        self.note = note.filter(|_| self.is_queued());
    }

    pub fn load(jobs: &Dir, id: &JobId) -> gpudibs_pool::Result<Option<Job>> {
        Attempt::last_of(jobs, id)?.map(Job::of).transpose()
    }

    pub fn load_or_pruned(pool: &Pool, id: &JobId) -> gpudibs_pool::Result<Option<Job>> {
        let jobs = pool.jobs()?;
        match Job::load(&jobs, id)? {
            None => Ok(JobOutcome::find(pool, id)?.map(|(user, outcome)| Job::pruned(&jobs, &user, outcome))),
            found => Ok(found),
        }
    }

    /// Reads this attempt's state again.
    pub fn look(&mut self) -> gpudibs_pool::Result<()> {
        if self.is_pruned { Ok(()) } else { self.attempt.state().map(|state| self.take(state)) }
    }

    fn take(&mut self, state: State) {
        (self.state, self.retry_after) = match JobState::after(state.end().cloned()) {
            JobState::RetryDue(end) => (State::Queued, Some(end)),
            JobState::Unfinished | JobState::Finished(_) => (state, None),
        };
    }

    /// As [`Job::look`], moving on through automatic retries.
    pub fn refresh(&mut self) -> Result<()> {
        self.look()?;
        while let Some(next) = self.retried()? {
            *self = next;
        }
        Ok(())
    }

    /// The automatic retry of this attempt, once it exists.
    pub fn retried(&self) -> Result<Option<Job>> {
        if self.retry_after.is_none() {
            return Ok(None);
        }
        Ok(self.attempt.successor(&self.folder()?)?.map(Job::of).transpose()?)
    }

    /// A second handle on the job, as it is now.
    pub fn reopened(&self) -> Result<Job> {
        Job::load(&self.folder()?, self.id())?
            .ok_or_else(|| Failure::failed(format!("job {} no longer exists", self.id())))
    }

    fn folder(&self) -> gpudibs_pool::Result<Dir> {
        Dir::open(self.attempt.parent())
    }

    /// It was never accepted, so no name or state should select it.
    pub fn is_withdrawn(&self) -> bool {
        self.attempt.id.number == 1 && self.state.end().is_some_and(|end| end.withdrawn)
    }

    /// Whether the job is this user's and counts in its batch. A withdrawn job does not.
    pub fn counts_in_batch_of(&self, user: &str) -> bool {
        self.attempt.user() == user && !self.is_withdrawn()
    }

    pub fn is_queued(&self) -> bool {
        matches!(self.state, State::Queued)
    }

    pub fn id(&self) -> &JobId {
        &self.attempt.id.job
    }

    pub fn status(&self) -> Status {
        self.state.status()
    }

    pub fn is_finished(&self) -> bool {
        self.status().is_final()
    }

    pub fn reason(&self) -> Option<String> {
        if let Some(end) = self.state.end() {
            return end.reason.clone();
        }
        let Note { why, hosts, .. } = self.note.as_ref()?;
        let grouped = reasons::by_reason(hosts.iter().cloned());
        let lack = |(hosts, lack): &(Vec<String>, String)| {
            format!("{}: {lack}", hosts::fold(hosts.iter().map(String::as_str)).join(","))
        };
        let mut lacks: Vec<String> = grouped.iter().take(3).map(lack).collect();
        lacks.extend(
            (grouped.len() > 3).then(|| format!("`gpudibs show {}` has the other hosts", self.id().short())),
        );
        Some([vec![why.clone()], lacks].concat().join("; "))
    }

    pub fn latest_start(&self) -> Option<Timestamp> {
        self.note.as_ref()?.latest_start
    }

    /// Its priority, and whether it is on hold.
    pub fn standing(&self) -> (i32, bool) {
        self.note.as_ref().and_then(|note| note.ticket).unwrap_or((self.spec.priority, false))
    }

    /// `train 9f3c1a2b`
    pub fn label(&self) -> String {
        let label = format!("{} {}", self.spec.job_name, self.id().short());
        if self.spec.params.is_empty() {
            label
        } else {
            format!("{label} ({})", describe_params(&self.spec.params))
        }
    }

    /// `train 9f3c1a2b failed: exit code 1`
    pub fn summary(&self) -> String {
        match self.reason() {
            Some(reason) if reason.starts_with(self.status().word()) => format!("{} {reason}", self.label()),
            Some(reason) => format!("{} {}: {reason}", self.label(), self.status()),
            None => format!("{} {}", self.label(), self.status()),
        }
    }

    /// How long it has run.
    pub fn run_time(&self) -> Option<Duration> {
        let until = self.state.end().map_or_else(Timestamp::now, |end| end.finished_at);
        Some(until.since(self.state.run()?.started_at))
    }

    pub fn slurm_job_id(&self) -> Option<String> {
        self.spec.slurm.as_ref()?;
        let ran_as = self.state.run().and_then(|run| run.slurm_job_id.clone());
        ran_as.or_else(|| Some(self.attempt.sent().ok()??.slurm_job_id))
    }

    /// Why results are still on its host.
    pub fn outstanding(&self) -> Option<String> {
        self.state.run()?.unshared.as_ref().and_then(|_| self.attempt.outstanding())
    }

    /// Its attempts that have left results on a host without the shared disk.
    pub fn unharvested(&self) -> Result<Vec<Attempt>> {
        if self.spec.sync.is_none() && self.outstanding().is_none() {
            return Ok(Vec::new());
        }
        Ok(self.attempts()?.into_iter().filter(|attempt| attempt.outstanding().is_some()).collect())
    }

    /// What it has used of its host: in all once it has ended, and until then as of the last sample.
    pub fn host_use(&self, usage: &Usage) -> Option<HostUse> {
        self.state.end().and_then(|end| end.host_use).or(usage.host_use)
    }

    pub fn usage(&self) -> Option<Usage> {
        self.attempt.usage_of(self.state.run()?)
    }

    /// What each of its supervisors runs that has not recorded an end, with its rank.
    pub fn unfinished_parts(&self) -> Vec<(usize, &Run)> {
        let Some(run) = self.state.run() else { return Vec::new() };
        // The ends of the nodes of another user's private job cannot be read.
        let ranks = self.attempt.unfinished_ranks(run).ok();
        let is_unfinished = |rank: &usize| ranks.as_ref().is_none_or(|ranks| ranks.contains(rank));
        run.parts().into_iter().enumerate().filter(|(rank, _)| is_unfinished(rank)).collect()
    }
}

pub fn count_by_status<'a>(jobs: impl IntoIterator<Item = &'a Job>) -> BTreeMap<Status, usize> {
    let mut counts = BTreeMap::new();
    jobs.into_iter().for_each(|job| *counts.entry(job.status()).or_insert(0) += 1);
    counts
}
