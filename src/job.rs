//! A job as users see it: its last attempt, and the JSON object that describes it.

use std::collections::BTreeMap;
use std::time::Duration;

use gpudibs_jobs::{Attempt, Command, End, JobId, Spec, State, Status, Stream, Usage};
use gpudibs_pool::{Dir, OsText, Timestamp};
use gpudibs_remote::script::quote;
use serde::Serialize;

use crate::failure::{Failure, Result};
use crate::output;

pub struct Job {
    pub attempt: Attempt,
    pub spec: Spec,
    pub state: State,
    /// The attempt has ended like this, and the job is queued for the next, which does not exist yet.
    pub retry_after: Option<End>,
    pub note: Option<Note>,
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
}

/// What is amiss with a running job.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Flag {
    Idle,
    /// It runs on a card that it was not given.
    Stray,
    AboveShare,
}

/// Scripts rely on these names. What is not known yet is null.
#[derive(Serialize)]
pub struct JobObject {
    job_id: JobId,
    job_name: String,
    job_dir: String,
    batch: Option<String>,
    params: BTreeMap<String, String>,
    user: String,
    status: Status,
    finished: bool,
    reason: Option<String>,
    host: Option<String>,
    gpu_index: Option<u32>,
    gpu_indices: Option<Vec<u32>>,
    gpu_uuids: Option<Vec<String>>,
    remote_pid: Option<i32>,
    slurm_job_id: Option<String>,
    /// All that it runs on, of which `host` is the first.
    hosts: Option<Vec<String>>,
    exit_code: Option<i32>,
    attempt: u32,
    created_at: Timestamp,
    started_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
    stdout_log: String,
    stderr_log: String,
    command: String,
    workdir: String,
    /// On a host without the shared disk.
    remote_workdir: Option<String>,
    priority: i32,
    held: bool,
    share_mb: Option<u64>,
    flags: Vec<Flag>,
    peak_gpu_memory_mb: Option<u64>,
    mean_gpu_memory_mb: Option<u64>,
    peak_gpu_utilization: Option<u64>,
    mean_gpu_utilization: Option<u64>,
}

impl Job {
    /// As of when its folder was opened or refreshed.
    pub fn of(attempt: Attempt) -> gpudibs_pool::Result<Job> {
        // In this order, a folder that is being deleted does not pass for a job without a claim.
        let state = attempt.state_as_opened();
        let mut job =
            Job { spec: attempt.spec()?, state: State::Queued, retry_after: None, note: None, attempt };
        job.take(state?);
        job.attempt.dir.park();
        Ok(job)
    }

    pub fn load(jobs: &Dir, id: &JobId) -> gpudibs_pool::Result<Option<Job>> {
        Attempt::last_of(jobs, id)?.map(Job::of).transpose()
    }

    /// Reads this attempt's state again.
    pub fn look(&mut self) -> gpudibs_pool::Result<()> {
        self.attempt.state().map(|state| self.take(state))
    }

    fn take(&mut self, state: State) {
        (self.state, self.retry_after) = match state {
            State::Ended(_, end) if end.retry => (State::Queued, Some(end)),
            state => (state, None),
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
        let path = self.attempt.dir.path();
        Dir::open(path.parent().unwrap_or(path))
    }

    /// It was never accepted, so no name or state should select it.
    pub fn is_withdrawn(&self) -> bool {
        self.attempt.id.number == 1 && self.state.end().is_some_and(|end| end.withdrawn)
    }

    /// Not if it was replaced before it started.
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
        let mut lacks: Vec<String> =
            hosts.iter().take(3).map(|(host, lack)| format!("{host}: {lack}")).collect();
        lacks.extend(
            (hosts.len() > 3).then(|| format!("`gpudibs show {}` has the other hosts", self.id().short())),
        );
        Some([vec![why.clone()], lacks].concat().join("; "))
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
            format!("{label} ({})", crate::bulk::describe(&self.spec.params))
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
        let ran_as = self.state.run().and_then(|run| Some(run.slurm.as_ref()?.slurm_job_id.clone()));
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
        let folder = self.folder()?;
        let first = Attempt::open(&folder, &self.id().attempt(1))?;
        let attempts = std::iter::successors(first, |attempt| attempt.successor(&folder).ok()?);
        Ok(attempts.filter(|attempt| attempt.outstanding().is_some()).collect())
    }

    pub fn usage(&self) -> Option<Usage> {
        self.state.run().and_then(|_| self.attempt.usage())
    }

    pub fn object(&self) -> JobObject {
        let (run, end, dir) = (self.state.run(), self.state.end(), &self.attempt.dir);
        let Usage { memory_mb, utilization, .. } = self.usage().unwrap_or_default();
        JobObject {
            job_id: self.id().clone(),
            job_name: self.spec.job_name.clone(),
            job_dir: dir.path().display().to_string(),
            batch: self.spec.batch.as_ref().map(|batch| batch.name.clone()),
            params: self.spec.params.iter().cloned().collect(),
            user: self.attempt.user(),
            status: self.status(),
            finished: self.is_finished(),
            reason: self.reason(),
            host: run.map(|run| run.host.clone()),
            gpu_index: run.and_then(|run| Some(run.gpus.first()?.index)),
            gpu_indices: run.map(|run| run.gpus.iter().map(|gpu| gpu.index).collect()),
            gpu_uuids: run.map(|run| run.gpus.iter().map(|gpu| gpu.uuid.clone()).collect()),
            remote_pid: run.map(|run| run.holder.group.pid),
            slurm_job_id: self.slurm_job_id(),
            hosts: run.map(|run| run.nodes().into()),
            exit_code: end.and_then(|end| end.exit_code),
            attempt: self.attempt.id.number,
            created_at: self.spec.created_at,
            started_at: run.map(|run| run.started_at),
            finished_at: end.map(|end| end.finished_at),
            stdout_log: dir.join(Stream::Stdout.file()).display().to_string(),
            stderr_log: dir.join(Stream::Stderr.file()).display().to_string(),
            command: command_line(&self.spec),
            workdir: self.spec.run_dir().to_string(),
            remote_workdir: run.and_then(|run| Some(run.unshared.as_ref()?.workdir.to_string())),
            priority: self.standing().0,
            held: self.standing().1,
            share_mb: self.spec.needs.share_mb,
            flags: self.note.as_ref().map(|note| note.flags.clone()).unwrap_or_default(),
            peak_gpu_memory_mb: memory_mb.map(|gauge| gauge.peak),
            mean_gpu_memory_mb: memory_mb.map(|gauge| gauge.mean.round() as u64),
            peak_gpu_utilization: utilization.map(|gauge| gauge.peak),
            mean_gpu_utilization: utilization.map(|gauge| gauge.mean.round() as u64),
        }
    }
}

/// `{"jobs": [...]}`
#[derive(Serialize)]
pub struct JobList {
    jobs: Vec<JobObject>,
}

impl JobList {
    pub fn of<'a>(jobs: impl IntoIterator<Item = &'a Job>) -> JobList {
        JobList { jobs: jobs.into_iter().map(Job::object).collect() }
    }
}

/// Prints ids, or the same object as [`JobList`], a job at a time.
pub struct JobStream {
    /// What goes before the next job object.
    separator: Option<&'static str>,
}

impl JobStream {
    pub fn open(json: bool) -> Result<JobStream> {
        if json {
            output::styled("{\"jobs\": [")?;
        }
        Ok(JobStream { separator: json.then_some("") })
    }

    pub fn push(&mut self, job: &Job) -> Result<()> {
        match &mut self.separator {
            Some(separator) => output::json_between(std::mem::replace(separator, ",\n"), &job.object(), ""),
            None => output::line(job.id().as_str()),
        }
    }

    pub fn close(self) -> Result<()> {
        self.separator.map_or(Ok(()), |_| output::line("]}"))
    }
}

/// The command as one could type it.
pub fn command_line(spec: &Spec) -> String {
    let quoted = |word: &OsText| {
        Some(word.to_string())
            .filter(|word| crate::bulk::placeholders::is_inert(word))
            .unwrap_or_else(|| String::from_utf8_lossy(&quote(&word.0)).into())
    };
    match &spec.command {
        Command::Argv(words) => words.iter().map(quoted).collect::<Vec<_>>().join(" "),
        Command::Shell(text) => text.to_string(),
    }
}

/// `gpu03:0,1`
pub fn short_place(host: &str, indices: impl IntoIterator<Item = u32>) -> String {
    let indices: Vec<String> = indices.into_iter().map(|index| index.to_string()).collect();
    if indices.is_empty() { host.into() } else { format!("{host}:{}", indices.join(",")) }
}

pub fn count_by_status<'a>(jobs: impl IntoIterator<Item = &'a Job>) -> BTreeMap<Status, usize> {
    let mut counts = BTreeMap::new();
    jobs.into_iter().for_each(|job| *counts.entry(job.status()).or_insert(0) += 1);
    counts
}
