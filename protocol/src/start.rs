//! Starting a job on a host.

use std::time::Duration;

use gpudibs_jobs::{AttemptId, Claim, ClaimRefused, GpuLimit};
use gpudibs_locks::Lock;
use gpudibs_policy::{Gpu, Hold, Needs, YieldRequest};
use serde::{Deserialize, Serialize};

/// Has a supervisor lock these cards, probe them again, claim the attempt and run it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    pub attempt: AttemptId,
    /// The cards to lock, as the survey showed them.
    pub gpus: Vec<Gpu>,
    /// The job's needs, with the pool's defaults filled in.
    pub needs: Needs,
    /// The revision of the job's terms for which these cards were chosen.
    pub revision: u32,
    /// For a job across hosts: the round in which to offer the cards, if not whichever is open.
    pub round: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum StartOutcome {
    Started {
        pid: i32,
        /// The lock on the first of its cards, if it has them to itself. The others differ only in their cards.
        lock: Option<Box<Lock>>,
    },
    /// A host without the shared disk has locked the cards, and waits to hear that this claim stands.
    Offered(Box<Claim>),
    /// Someone else has the claim: an earlier try, or a cancel.
    Claimed,
    Locked {
        uuid: String,
        hold: Hold,
    },
    /// The fresh probe disagreed with the survey. These are the cards as they are now.
    Changed(Vec<Gpu>),
    NoFreeCore,
    /// The host no longer has the processors or the memory.
    Lacks(String),
    /// For a job across hosts: its round was called off, or had enough hosts without this one.
    NotGathered,
    Outdated,
    OverLimit(GpuLimit),
    MaxRunning(u32),
    OnHold,
    Failed(String),
}

impl From<ClaimRefused> for StartOutcome {
    fn from(refusal: ClaimRefused) -> StartOutcome {
        match refusal {
            ClaimRefused::OnHold => StartOutcome::OnHold,
            ClaimRefused::Outdated => StartOutcome::Outdated,
            ClaimRefused::MaxRunning(most) => StartOutcome::MaxRunning(most),
            ClaimRefused::AlreadyClaimed => StartOutcome::Claimed,
        }
    }
}

/// Asks pre-emptible jobs to give way, and waits at most so long for them to go. Safe to repeat.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AskToYield {
    pub request: YieldRequest,
    pub patience: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum YieldOutcome {
    Gone,
    Leaving,
    /// Another job has taken or asked for one of the cards meanwhile, so nobody was asked.
    Overtaken,
}
