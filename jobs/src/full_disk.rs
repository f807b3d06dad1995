//! Ending a waiting attempt on a full disk, where no new file can have any content.
//!
//! The attempt's ticket has room on the disk already. So it is rewritten into the claim, which also serves as the end.

use gpudibs_pool::{Pool, Result, draft_name, random_hex, record};

use crate::index::Heartbeat;
use crate::{Attempt, Claim, Claimant, End, Tickets, files};

/// As [`Attempt::end_before_start`]. The caller must have made the file `cancel`, which keeps the attempt from running
/// should this fail half-way.
pub(crate) fn end_before_start(pool: &Pool, attempt: &Attempt, end: End) -> Result<Option<Claimant>> {
    let (tickets, spare) = (Tickets::mine(pool)?, draft_name());
    if attempt.has_claim()? || !tickets.has(&attempt.id)? {
        return attempt.claimant();
    }
    // An empty heartbeat leads commands to the attempt in place of its ticket.
    let heartbeat = Heartbeat { attempt: attempt.id.clone(), host: None, token: random_hex() };
    heartbeat.show(pool)?;
    tickets.dir.rename(&attempt.id.to_string(), &attempt.dir, &spare)?;
    let claim = Claim { token: heartbeat.token, by: Claimant::End(end) };
    attempt.dir.overwrite(&spare, &record::encode(&claim))?;
    attempt.dir.link(&spare, files::CLAIM)?;
    attempt.dir.remove(&spare)?;
    let claimant = attempt.claimant()?;
    if let Some(Claimant::End(end)) = &claimant {
        attempt.dir.link(files::CLAIM, files::END)?;
        attempt.dir.overwrite(files::STATUS, format!("{}\n", end.status).as_bytes())?;
    }
    attempt.dir.sync().map(|()| claimant)
}
