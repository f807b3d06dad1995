//! What a runner believes about its host's cards between two probes.
//!
//! A card that a job has left since the last probe is taken to be empty: the supervisor of the next
//! job probes it anyway, and so a hand-off wakes the driver only once.

use std::time::{Duration, Instant};

use gpudibs_locks::{LockName, Locks};
use gpudibs_policy::{Gpu, HostView};
use gpudibs_pool::{Pool, Result, Timestamp};

use crate::survey;

/// After a surprise the next probe comes soon, since the driver may only be slow to free memory.
const SOONEST: Duration = Duration::from_millis(200);
const LATEST: Duration = Duration::from_secs(5);

pub struct Cards {
    /// With the time at which their probe began.
    reading: Option<(Vec<Gpu>, Timestamp)>,
    pub fault: Option<String>,
    pub is_probing: bool,
    probed_at: Instant,
    pause: Duration,
}

impl Cards {
    pub fn new() -> Cards {
        Cards {
            reading: None,
            fault: None,
            is_probing: false,
            probed_at: Instant::now(),
            pause: Duration::ZERO,
        }
    }

    pub fn is_known(&self) -> bool {
        self.reading.is_some()
    }

    /// The last probe, with the locks as they are now. A host whose probe fails shows no cards.
    pub fn view(&self, pool: &Pool, host: &str) -> Result<HostView> {
        let locks = Locks::open(pool)?;
        let free_cores = survey::free_cores(&locks);
        let Some((gpus, read_at)) = &self.reading else {
            return Ok(HostView { cards: Vec::new(), free_cores });
        };
        let mut cards = survey::join(pool, host, gpus, Timestamp::now())?.cards;
        for card in &mut cards {
            if LockName::gpu(&card.gpu.uuid)
                .and_then(|name| locks.released_at(&name))
                .is_some_and(|time| time > *read_at)
            {
                card.gpu = card.gpu.emptied();
            }
        }
        Ok(HostView { cards, free_cores })
    }

    /// How long until a probe is due. None is while every card is locked.
    pub fn next_probe(&self, view: &HostView) -> Option<Duration> {
        let is_useful =
            view.cards.is_empty() || view.cards.iter().any(|card| card.hold.is_none() && !card.excluded);
        (is_useful && !self.is_probing).then(|| self.pause.saturating_sub(self.probed_at.elapsed()))
    }

    pub fn end_probe(&mut self, outcome: Result<Vec<Gpu>, String>, began: Timestamp) {
        (self.is_probing, self.fault) = (false, outcome.as_ref().err().cloned());
        self.reading = outcome.ok().map(|gpus| (gpus, began));
        (self.probed_at, self.pause) = (Instant::now(), (self.pause * 2).clamp(SOONEST, LATEST));
    }

    /// Takes over what a supervisor saw when it would not start.
    pub fn correct(&mut self, seen: HostView, began: Timestamp) {
        self.reading = Some((seen.cards.into_iter().map(|card| card.gpu).collect(), began));
        (self.probed_at, self.pause) = (Instant::now(), SOONEST);
    }
}
