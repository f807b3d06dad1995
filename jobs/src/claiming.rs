//! Claiming an attempt for a run. For a host without the shared disk, the launcher does this too.

use gpudibs_pool::{Error, OrLog, Pool, Result};

use crate::index::Heartbeat;
use crate::{Attempt, Claim, Claimant, Places, Spec, Tickets};

/// Claims the attempt, or returns why it is not to run. After an error the claim may have succeeded all the same, so
/// the heartbeat stays, and leads the next command to the attempt.
pub fn claim_for_run(
    pool: &Pool,
    attempt: &Attempt,
    spec: &Spec,
    claim: &Claim,
    heartbeat: &Heartbeat,
) -> Result<Option<ClaimRefused>> {
    let is_outside_slurm = matches!(&claim.by, Claimant::Run(run) if run.slurm_job_id.is_none());
    let refusal = prepare_to_claim(pool, attempt, spec, heartbeat, is_outside_slurm)?;
    if refusal.is_some() || attempt.try_claim(claim)?.token == claim.token {
        return Ok(refusal);
    }
    heartbeat.withdraw(pool).or_log("remove a heartbeat");
    Ok(Some(ClaimRefused::AlreadyClaimed))
}

/// Creates the heartbeat and takes a place in the job's batch, or returns why the attempt is not to run. Slurm keeps its
/// own holds and limits.
pub fn prepare_to_claim(
    pool: &Pool,
    attempt: &Attempt,
    spec: &Spec,
    heartbeat: &Heartbeat,
    is_outside_slurm: bool,
) -> Result<Option<ClaimRefused>> {
    heartbeat.create(pool)?;
    // `hold` writes the ticket and then looks for a heartbeat, so it sees this heartbeat or this sees the hold.
    let ticket = Tickets::mine(pool)?.read(&attempt.id);
    let is_on_hold = match &ticket {
        Ok(ticket) => ticket.as_ref().is_some_and(|ticket| ticket.held),
        Err(error) => matches!(error, Error::LaterFormat { .. }),
    };

    let is_outdated = ticket.is_ok_and(|ticket| ticket.is_some_and(|ticket| ticket.revision > spec.revision));
    let refusal = if is_on_hold && is_outside_slurm {
        ClaimRefused::OnHold
    } else if is_outdated && is_outside_slurm {
        ClaimRefused::Outdated
    } else if let Some((batch, most)) = spec.throttle().filter(|_| is_outside_slurm)
        && !Places::take(pool, &batch, most, heartbeat)?
    {
        ClaimRefused::MaxRunning(most)
    } else {
        return Ok(None);
    };
    heartbeat.withdraw(pool).or_log("remove a heartbeat");
    Ok(Some(refusal))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClaimRefused {
    OnHold,
    /// The job has been updated since its start was planned.
    Outdated,
    /// Its batch runs this many jobs already, and may run no more.
    MaxRunning(u32),
    /// Another supervisor, or a cancel, has claimed the attempt.
    AlreadyClaimed,
}
