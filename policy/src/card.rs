//! A host's cards with what is on them, and what can keep a job off one.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Advice, Amount, Arch, Gpu, MachineLoad, Resources, Suspicion, Vendor, Version};

/// A host as it sees itself: its probe together with its locks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostView {
    pub cards: Vec<Card>,
    /// How many more jobs without a GPU it would take.
    pub free_cores: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub arch: Option<Arch>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<MachineLoad>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub preemptible: Vec<PreemptibleJob>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<YieldRequest>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub gpu: Gpu,
    pub hold: Option<Hold>,
    /// Its last job ended so recently that the utilisation reading may still be that job's.
    pub just_released: bool,
    /// The pool's owner keeps it out of the pool.
    pub excluded: bool,
    /// It has jobs, and all of them are pre-emptible.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_preemptible: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sharers: Vec<Sharer>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bookings: Vec<Booked>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub advice: Option<Advice>,
    /// When its job, or the earliest of its sharers, took it, in microseconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub taken_at: Option<i64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rests: Vec<Rest>,
    /// For the viewer's own jobs.
    #[serde(default)]
    pub suspicion: Suspicion,
    /// On its own host: it has a lock whose holder that host cannot judge.
    #[serde(skip)]
    pub is_locked_in_doubt: bool,
    /// Its place in the order that the pool's allocator has had its say in.
    #[serde(skip)]
    pub place: u32,
}

/// Why gpudibs itself does not hand a card out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hold {
    /// `ends_by` is when its time limit is up, in microseconds by its host's clock.
    Job { job_id: String, user: String, ends_by: Option<i64> },
    /// For a job that is ahead in the queue.
    Kept { job_id: String, user: String },
    /// Its host has just refused it to this job.
    Refused { why: String },
    /// A lock that cannot be understood.
    Unreadable { why: String },
}

impl Hold {
    /// Whether it is that job's lock.
    pub fn is_lock_of(&self, job: &str) -> bool {
        matches!(self, Self::Job { job_id, .. } if job_id == job)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    Excluded,
    NotAskedFor,
    NotVisible,
    Outgrown { mb: u64 },
    Integrated,
    OtherVendor(Vendor),
    OldCard { has: Option<Version>, needed: Version },
    OldDriver { has: Option<Version>, needed: Version },
    OtherModel,
    TooSmall { ceiling_mb: u64, needed_mb: u64 },
    Mig,
    OneSliceAJob,
    ExclusiveMode,
    Fault(String),
    Held(Hold),
    Resting { ends_in_s: u64 },
    Booked { user: String, begins_in_s: u64, ends_in_s: u64 },
    Shared { jobs: usize },
    NoRoom { left_mb: u64, needed_mb: u64 },
    UnknownMemory,
    Wedged { utilization: u64 },
    Processes { users: Vec<String> },
    MemoryInUse { mb: u64 },
    LowMemory { free_mb: u64, needed_mb: u64 },
    Load { utilization: u64, most: u64 },
}

/// A card gets no job of one user's for a while, since that user's jobs have failed on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rest {
    pub user: String,
    /// In microseconds.
    pub until: i64,
}

/// One card's part in a booking that has neither ended nor lapsed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Booked {
    pub user: String,
    pub time: Range<i64>,
    /// It is for this much of the card, and not for all.
    pub share_mb: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sharer {
    pub job_id: String,
    pub user: String,
    pub share_mb: u64,
    /// When its time limit is up, in microseconds.
    pub ends_by: Option<i64>,
    /// Those of the card's processes that are known to be its own.
    #[serde(default)]
    pub pids: Vec<u32>,
}

/// A running job that gives way when it is asked to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PreemptibleJob {
    /// The token of its locks.
    pub token: String,
    pub job_id: String,
    pub user: String,
    pub gpu_uuids: Vec<String>,
    /// For each of its cards, the memory that was in use before it started, and so is not its own.
    #[serde(default)]
    pub used_before_mb: Vec<u64>,
    /// In microseconds.
    pub started_at: i64,
    pub promised: Amount,
    pub memory_used_mb: u64,
    /// It may run beside processes from outside gpudibs, which stay when it goes.
    pub allow_proc: bool,
    /// It has been asked already, so choosing it stops no further job.
    pub is_leaving: bool,
}

/// An asker for which cards and resources are kept until its victims have gone, and for moments after.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct YieldRequest {
    pub job_id: String,
    pub user: String,
    /// The cards that the asker is to get, those that are free already included.
    pub gpu_uuids: Vec<String>,
    pub amount: Amount,
    /// The victims' tokens.
    pub victims: Vec<String>,
    /// The asker is a job across hosts, which starts only once its other hosts have room too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spans_hosts: bool,
}
