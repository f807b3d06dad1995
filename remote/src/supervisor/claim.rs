//! Claiming an attempt for a run. For a host without the shared disk, the launcher does this too.

use gpudibs_jobs::index::Sign;
use gpudibs_jobs::{Attempt, Claim, Claimant, Tickets};
use gpudibs_pool::{Error, Pool, Result};

use crate::protocol::Outcome;

/// Returns why the attempt is not to run, unless the claim stands. After an error it may stand all the
/// same, so the sign of life stays, and leads the next command to it.
pub fn claim(pool: &Pool, attempt: &Attempt, claim: &Claim, sign: &Sign) -> Result<Option<Outcome>> {
    sign.show(pool)?;
    // `hold` writes the ticket and then looks for a sign, so one of us sees the other.
    let is_withheld = match Tickets::mine(pool)?.read(&attempt.id) {
        Ok(ticket) => ticket.is_some_and(|ticket| ticket.held),
        Err(error) => matches!(error, Error::LaterFormat { .. }),
    };
    // Slurm keeps its own holds.
    let refusal = if is_withheld && matches!(&claim.by, Claimant::Run(run) if run.slurm.is_none()) {
        Outcome::Withheld
    } else if attempt.try_claim(claim)?.token != claim.token {
        Outcome::Claimed
    } else {
        return Ok(None);
    };
    let _ = sign.withdraw(pool);
    Ok(Some(refusal))
}
