//! On which host a waiting job reserves cards. The file `reserved.json` in its attempt's folder names that host.
//!
//! Whenever a card comes free on another host, its runners compare the two. So no runner reads more than one other
//! host's state, and a full host needs no runner to be awake.

use std::time::Duration;

use gpudibs_jobs::{Attempt, AttemptId, Tickets, files};
use gpudibs_policy::{Criteria, HostView, fits_in, is_worth_moving};
use gpudibs_pool::{Pool, Result, Timestamp, record};
use serde::{Deserialize, Serialize};

use crate::runner_registry;

/// How long a runner may take to show a reservation in its status.
const TIME_TO_SHOW: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
pub struct Reserved {
    host: String,
    since: Timestamp,
    /// How often the reservation has been moved to a host where the job would fit sooner.
    moves: u32,
}

pub enum Where {
    Elsewhere,
    Here,
    /// Here from now on. The job's own runner is to record that.
    MovesHere(Reserved),
}

/// Where one of `user`'s attempts is to reserve cards, or to drain shared ones.
pub fn decide(pool: &Pool, host: &str, view: &HostView, id: &AttemptId, criteria: Criteria) -> Where {
    let now = Timestamp::now();
    let (Some(here), Some(asker)) = (fits_in(view, criteria, now.micros()), criteria.asker) else {
        return Where::Elsewhere;
    };
    if pool.settings.hosts.len() == 1 {
        return Where::Here;
    }
    let moves_here = |moves| Where::MovesHere(Reserved { host: host.into(), since: now, moves });
    let read = || {
        record::read::<Reserved>(&Attempt::open(&pool.jobs().ok()?, id).ok()??.dir, files::RESERVED).ok()?
    };
    let reserved = match read() {
        None => return moves_here(0),
        Some(reserved) if reserved.host == host => return Where::Here,
        Some(reserved) => reserved,
    };
    let is_new = reserved.since.age() < TIME_TO_SHOW;
    let status = runner_registry::status_on(pool, &reserved.host, asker.user)
        .filter(|status| status.fault.is_none() && (is_new || status.holds_cards_for(id)));
    match status.and_then(|status| status.view).map(|view| fits_in(&view, criteria, now.micros())) {
        None if is_new => Where::Elsewhere,
        None | Some(None) => moves_here(reserved.moves),
        Some(Some(there)) if is_worth_moving(here, there, reserved.moves) => {
            moves_here(reserved.moves.saturating_add(1))
        }
        Some(Some(_)) => Where::Elsewhere,
    }
}

impl Reserved {
    /// Records the move, and tells the runner on the host that has lost the reservation.
    pub fn write(&self, pool: &Pool, id: &AttemptId) -> Result<()> {
        Attempt::open_mine(pool, id)?.dir.replace_unsynced(files::RESERVED, &record::encode(self))?;
        Tickets::mine(pool)?.notify_runners()
    }
}
