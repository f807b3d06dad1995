//! Claiming an attempt for a run. For a host without the shared disk, the launcher does this too.

use gpudibs_pool::{Error, OrLog, Pool, Result};

use crate::index::Heartbeat;
use crate::{Attempt, Claim, Claimant, Tickets};

/// Claims the attempt, or returns why it is not to run. After an error the claim may have succeeded all the same, so
/// the heartbeat stays, and leads the next command to the attempt.
pub fn claim_for_run(
    pool: &Pool,
    attempt: &Attempt,
    claim: &Claim,
    heartbeat: &Heartbeat,
) -> Result<Option<ClaimRefused>> {
    heartbeat.show(pool)?;
    // `hold` writes the ticket and then looks for a heartbeat, so it sees this heartbeat or this sees the hold.
    let is_on_hold = match Tickets::mine(pool)?.read(&attempt.id) {
        Ok(ticket) => ticket.is_some_and(|ticket| ticket.held),
        Err(error) => matches!(error, Error::LaterFormat { .. }),
    };
    // Slurm keeps its own holds.
    let refusal = if is_on_hold && matches!(&claim.by, Claimant::Run(run) if run.slurm_job_id.is_none()) {
        ClaimRefused::OnHold
    } else if attempt.try_claim(claim)?.token != claim.token {
        ClaimRefused::AlreadyClaimed
    } else {
        return Ok(None);
    };
    heartbeat.withdraw(pool).or_log("remove a heartbeat");
    Ok(Some(refusal))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClaimRefused {
    OnHold,
    /// Another supervisor, or a cancel, has claimed the attempt.
    AlreadyClaimed,
}
