//! Starting a job on a host.

use gpudibs_jobs::{AttemptId, Claim, ClaimRefused, GpuLimit};
use gpudibs_locks::Lock;
use gpudibs_policy::{Gpu, Hold, Needs};
use serde::{Deserialize, Serialize};

/// Has a supervisor lock these cards, probe them again, claim the attempt and run it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    pub attempt: AttemptId,
    /// The cards to lock, as the survey showed them.
    pub gpus: Vec<Gpu>,
    pub needs: Needs,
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
    OverLimit(GpuLimit),
    MaxRunning(u32),
    OnHold,
    Failed(String),
}

impl From<ClaimRefused> for StartOutcome {
    fn from(refusal: ClaimRefused) -> StartOutcome {
        match refusal {
            ClaimRefused::OnHold => StartOutcome::OnHold,
            ClaimRefused::MaxRunning(most) => StartOutcome::MaxRunning(most),
            ClaimRefused::AlreadyClaimed => StartOutcome::Claimed,
        }
    }
}
