//! `<machine>.promises`: what a machine has given out beside its cards. Like locks, it is changed only there, under the
//! guard.
//!
//! It lists the jobs that have been promised processors or memory, those that are pre-emptible, and the requests that
//! some of those give way. A job that is none of these only reads it, and on most machines finds no such file.
//!
//! A request is a courtesy. A forged one can cost a pre-emptible job an attempt, and can touch no other job.

use std::time::Duration;

use gpudibs_policy::{Amount, HostView, PreemptibleJob, Resources, YieldRequest};
use gpudibs_pool::{Error, Result, Timestamp, record};
use serde::{Deserialize, Serialize};

use crate::capacity::{self, MemoryReading};
use crate::name::{PROMISES, promises_file};
use crate::{Guard, Holder, Life, Locks, Machine, ProcessId};

/// How long cards stay kept for an asker once its victims have gone.
pub const KEPT_FOR_ASKER: Duration = Duration::from_secs(5);
/// How long a victim's supervisor gets to answer, and to end its job after the grace period. After that, askers turn to
/// other victims.
pub const VICTIMS_SLACK: Duration = Duration::from_secs(10);
/// The most machines whose files a launcher reads, to choose which host to ask.
const MOST_READ: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Promises {
    pub jobs: Vec<Promise>,
    pub requests: Vec<PendingYield>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Promise {
    pub job_id: String,
    pub user: String,
    /// The token of the job's locks.
    pub token: String,
    pub holder: Holder,
    pub since: Timestamp,
    pub gpu_uuids: Vec<String>,
    /// For each of its cards, the memory that was in use before it started.
    pub used_before_mb: Vec<u64>,
    /// The processors that the job is pinned to.
    pub cpus: Vec<usize>,
    pub memory_mb: u64,
    pub allow_proc: bool,
    /// `None` for an ordinary job.
    pub yielding: Option<Yielding>,
}

/// How far a pre-emptible job has come in giving way.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Yielding {
    Unasked,
    AskedAt(Timestamp),
    /// Its supervisor has begun to stop it, and its grace period ends at this time.
    LeavesBy(Timestamp),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PendingYield {
    #[serde(flatten)]
    pub asked: YieldRequest,
    /// The runner or helper that has asked.
    pub machine: Machine,
    pub process: ProcessId,
    /// When it was made, or when one of its victims last left.
    pub renewed_at: Timestamp,
}

impl Promise {
    pub fn amount(&self) -> Amount {
        Amount { cpus: self.cpus.len() as u32, memory_mb: self.memory_mb }
    }

    fn is_leaving(&self) -> bool {
        matches!(self.yielding, Some(Yielding::LeavesBy(time)) if time.age() < VICTIMS_SLACK)
    }

    /// `None` unless the job can be counted on to give way.
    fn to_preemptible(&self, memory_used_mb: u64) -> Option<PreemptibleJob> {
        let answers = match self.yielding? {
            Yielding::Unasked => true,
            Yielding::AskedAt(time) | Yielding::LeavesBy(time) => time.age() < VICTIMS_SLACK,
        };
        answers.then(|| PreemptibleJob {
            token: self.token.clone(),
            job_id: self.job_id.clone(),
            user: self.user.clone(),
            gpu_uuids: self.gpu_uuids.clone(),
            used_before_mb: self.used_before_mb.clone(),
            started_at: self.since.micros(),
            promised: self.amount(),
            memory_used_mb,
            allow_proc: self.allow_proc,
            is_leaving: self.is_leaving(),
        })
    }
}

impl Promises {
    /// Those that still count: the promises to living jobs, and the requests that have not lapsed.
    pub fn standing(&self) -> Promises {
        let jobs = Vec::from_iter(self.jobs.iter().filter(|job| job.holder.life() != Life::Dead).cloned());
        let stands = |request: &&PendingYield| {
            let is_awaited = |job: &Promise| job.is_leaving() && request.asked.victims.contains(&job.token);
            request.renewed_at.age() < KEPT_FOR_ASKER || jobs.iter().any(is_awaited)
        };
        Promises { requests: self.requests.iter().filter(stands).cloned().collect(), jobs }
    }

    /// Adds to a view of this machine its resources, its pre-emptible jobs and the requests to them.
    pub fn mark(&self, view: &mut HostView, memory: &MemoryReading) {
        let Promises { jobs, requests } = self.standing();
        let used_mb = |job: &Promise| memory.used_mb.get(&job.token).copied().unwrap_or(0);
        let unused = jobs.iter().map(|job| job.memory_mb.saturating_sub(used_mb(job)));
        view.resources = Some(Resources {
            total: Amount { cpus: capacity::cpus().len() as u32, memory_mb: memory.total_mb },
            promised: jobs.iter().fold(Amount::default(), |sum, job| sum + job.amount()),
            spare_memory_mb: unused.fold(memory.available_mb as i64, i64::saturating_sub_unsigned),
        });
        view.preemptible = jobs.iter().filter_map(|job| job.to_preemptible(used_mb(job))).collect();
        requests.into_iter().for_each(|request| view.add_request(request.asked));
    }

    /// Whether a job's use of memory is worth reading.
    pub fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }
}

impl Locks {
    /// This machine's file. One that a power cut has left damaged has no living job in it.
    pub fn promises(&self) -> Result<Promises> {
        match record::read(&self.dir, &promises_file()) {
            Err(Error::Damaged { .. }) => Ok(Promises::default()),
            read => read.map(Option::unwrap_or_default),
        }
    }

    /// When this machine's file was last written, which its own cache knows without a call.
    pub fn promises_written_at(&self) -> Option<Timestamp> {
        Some(self.dir.stat(&promises_file()).ok()??.modified)
    }

    /// The pre-emptible jobs on all machines, as a hint for choosing which host to ask.
    pub fn preemptible_jobs(&self) -> Vec<PreemptibleJob> {
        let files = self.dir.names().unwrap_or_default().into_iter().filter(|file| file.ends_with(PROMISES));
        let read =
            files.take(MOST_READ).filter_map(|file| record::read::<Promises>(&self.dir, &file).ok()?);
        read.flat_map(|promises| promises.jobs).filter_map(|job| job.to_preemptible(0)).collect()
    }
}

impl Guard {
    /// Lets `change` work on what still counts, and writes the file if it then differs.
    pub fn change_promises<T>(&self, change: impl FnOnce(&mut Promises) -> T) -> Result<T> {
        let before = self.locks.promises()?;
        let mut promises = before.standing();
        let outcome = change(&mut promises);
        if promises == before {
            return Ok(outcome);
        } else if promises == Promises::default() {
            return self.locks.dir.remove(&promises_file()).map(|()| outcome);
        }
        self.locks.dir.replace_unsynced(&promises_file(), &record::encode(&promises)).map(|()| outcome)
    }

    /// Takes back what a job was promised. Its askers now have their moment to start.
    pub(crate) fn withdraw_promise(&self, token: &str) -> Result<()> {
        self.change_promises(|promises| {
            promises.jobs.retain(|job| job.token != token);
            let askers =
                promises.requests.iter_mut().filter(|it| it.asked.victims.iter().any(|it| it == token));
            askers.for_each(|request| request.renewed_at = Timestamp::now());
        })
    }
}
