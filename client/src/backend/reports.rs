//! What back ends return, beside their lists of GPUs and their findings.

use std::time::Duration;

use gpudibs_jobs::{AttemptId, End};
use gpudibs_locks::Booking;
use gpudibs_policy::{Card, Offer, Preemption};
use gpudibs_pool::Timestamp;
use gpudibs_protocol::CleanedLock;
use schemars::JsonSchema;
use serde::Serialize;

use crate::Status;
use crate::failure::Result;

/// A host, and the indices of cards on it.
pub type Place = (String, Vec<u32>);

/// What a submit would do.
pub enum DryRun {
    /// The job would end like this, since a dependency has failed.
    Skipped(End),
    /// gpudibs would choose the cards.
    Choice {
        /// A failure of the kind `NoGpuNow` means that the job could not start now. It has a host for each node.
        choice: Result<Vec<(String, Offer)>>,
        /// Without free cards: the host on which pre-emptible jobs would give way to the job.
        preemption: Option<(String, Preemption)>,
        /// Each host's name, with what it has free or why it has nothing.
        reasons: Vec<(String, String)>,
        latest_start: Option<Timestamp>,
    },
    /// Another scheduler would be sent this script.
    Script { script: String, forecast: String, latest_start: Option<Timestamp> },
}

/// Something to ask about: an attempt, or else the queue.
#[derive(Default)]
pub struct Overdue {
    pub attempt: Option<AttemptId>,
    pub host: Option<String>,
    /// The question is due by the clock, and is no sign of a fault.
    pub is_routine: bool,
}

#[derive(Default)]
pub struct CleanOptions {
    pub dry_run: bool,
    /// The hosts on which locks in doubt are removed too, and whose jobs are given up if they cannot be reached.
    pub force: Vec<String>,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct CleanReport {
    pub dry_run: bool,
    pub removed: Vec<CleanedLockReport>,
    /// Locks in doubt, which only `--force` removes.
    pub kept: Vec<CleanedLockReport>,
    pub settled: Vec<SettledJob>,
    /// The hosts on which a runner was started.
    pub revived: Vec<String>,
    pub errors: Vec<HostFailure>,
    /// No host has answered.
    #[serde(skip)]
    pub has_failed: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct CleanedLockReport {
    pub host: String,
    pub path: String,
    pub job_id: Option<String>,
    pub user: Option<String>,
    pub reason: String,
}

#[derive(Serialize, JsonSchema)]
pub struct SettledJob {
    pub job_id: String,
    pub status: Status,
    pub reason: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct HostFailure {
    pub host: String,
    pub error: String,
}

impl CleanReport {
    pub(crate) fn add_lock(&mut self, host: &str, lock: CleanedLock) {
        let list = if lock.stale { &mut self.removed } else { &mut self.kept };
        // Two names for one machine both see it.
        if list.iter().all(|known| known.path != lock.path) {
            list.push(CleanedLockReport {
                host: host.into(),
                path: lock.path,
                job_id: lock.job_id,
                user: lock.user,
                reason: lock.why,
            });
        }
    }

    pub(crate) fn add_settled(&mut self, ends: Vec<(AttemptId, End)>) {
        self.settled.extend(ends.into_iter().map(|(id, end)| SettledJob {
            job_id: id.job.to_string(),
            status: end.status,
            reason: end.reason,
        }));
    }
}

#[derive(Default, Serialize, JsonSchema)]
pub struct LockReport {
    pub path: String,
    pub host: Option<String>,
    pub gpu_index: Option<u32>,
    pub gpu_uuid: String,
    pub job_id: Option<String>,
    pub user: Option<String>,
    pub supervisor_pid: Option<i32>,
    pub locked_at: Option<Timestamp>,
    pub share_mb: Option<u64>,
    /// Why the lock cannot be understood.
    pub error: Option<String>,
}

pub struct Ranked {
    pub host: String,
    pub card: Card,
    pub obstacle: Option<String>,
}

pub struct Ranking {
    pub cards: Vec<Ranked>,
    pub choice: Result<(String, Offer)>,
    /// The hosts that have shown no cards, with why.
    pub unheard: Vec<(String, String)>,
    pub allocator: Option<String>,
}

#[derive(Clone, Copy)]
pub struct BookingTime {
    /// `None` for the earliest slot.
    pub at: Option<Timestamp>,
    pub length: Duration,
}

pub struct NewBooking {
    pub booking: Booking,
    /// What is on its cards now, and may go on into the booking.
    pub warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct AutostartReport {
    pub host: String,
    /// Whether the host has the line in its crontab now. `None` after an error.
    pub autostart: Option<bool>,
    pub error: Option<String>,
}
