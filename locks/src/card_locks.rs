//! What the locks and bookings say of one card, in the terms of the policy.

use gpudibs_policy::{Booked, Card, Gpu, Hold, Sharer};
use gpudibs_pool::Timestamp;

use crate::{Booking, Found, LINGER, Life, Lock, LockName, Locks};

/// What the pool says of one card or core.
#[derive(Default)]
pub struct CardLocks {
    pub lock: Option<Found>,
    pub sharers: Vec<Found>,
    /// The card's bookings, each with when it ends or lapses.
    pub bookings: Vec<(Booking, Timestamp)>,
    /// Why its bookings cannot be read.
    pub damage: Option<String>,
    pub released_at: Option<Timestamp>,
}

impl CardLocks {
    pub fn read(locks: &Locks, name: &LockName) -> CardLocks {
        let mut slot = CardLocks::read_holders(locks, name);
        if name.gpu_uuid().is_none() {
            return slot;
        }
        slot.released_at = slot.lock.is_none().then(|| locks.released_at(name)).flatten();
        match locks.bookings(name) {
            Ok(bookings) => slot.bookings = bookings,
            Err(error) => slot.damage = Some(error.to_string()),
        }
        slot
    }

    /// Reads only who has the card now, and neither its bookings nor its last release.
    pub fn read_holders(locks: &Locks, name: &LockName) -> CardLocks {
        let mut slot = CardLocks { lock: locks.read(name), ..CardLocks::default() };
        if name.gpu_uuid().is_some() && slot.lock.as_ref().is_none_or(|lock| lock.life() == Life::Dead) {
            slot.sharers = locks.sharers(name).into_iter().map(|(_, found)| found).collect();
        }
        slot
    }

    /// All of the card's locks, whether their holders are dead or alive.
    pub fn locks(&self) -> impl Iterator<Item = &Found> {
        self.lock.iter().chain(&self.sharers)
    }

    /// Builds the policy's view of the card. `probed_at` is when the probe began, so that a card still counts as just
    /// released after a slow probe.
    pub fn card(&self, gpu: Gpu, excluded: &[u32], probed_at: Timestamp) -> Card {
        let lives = Vec::from_iter(self.locks().map(|found| (found, found.life())));
        let mut card = Card {
            hold: self.damage.clone().map(|why| Hold::Unreadable { why }),
            bookings: self
                .bookings
                .iter()
                .filter(|(_, end)| *end > Timestamp::now())
                .map(|(it, _)| it.to_booked())
                .collect(),
            just_released: self.released_at.is_some_and(|time| probed_at.since(time) < LINGER),
            excluded: excluded.contains(&gpu.index),
            is_locked_in_doubt: lives.iter().any(|(_, life)| *life == Life::InDoubt),
            gpu,
            ..Card::default()
        };
        let live =
            Vec::from_iter(lives.into_iter().filter(|(_, life)| *life != Life::Dead).map(|(found, _)| found));
        card.is_preemptible =
            self.damage.is_none() && !live.is_empty() && live.iter().all(|found| found.is_preemptible());
        for found in live {
            if let Found::Lock(lock) = found {
                card.taken_at = card.taken_at.into_iter().chain([lock.locked_at.micros()]).min();
            }
            match found {
                Found::Lock(lock) if lock.share_mb.is_some() => card.sharers.push(sharer(lock, &card.gpu)),
                _ => card.hold = Some(found.to_hold()),
            }
        }
        card
    }
}

fn sharer(lock: &Lock, gpu: &Gpu) -> Sharer {
    Sharer {
        job_id: lock.job_id.clone(),
        user: lock.user.clone(),
        share_mb: lock.share_mb.unwrap_or_default(),
        ends_by: lock.ends_by.map(Timestamp::micros),
        pids: gpu
            .processes
            .iter()
            .map(|process| process.pid)
            .filter(|&pid| lock.holder.has_process(pid))
            .collect(),
    }
}

impl Booking {
    pub fn to_booked(&self) -> Booked {
        let time = self.starts_at.micros()..self.ends_at.micros();
        Booked { user: self.user.clone(), time, share_mb: self.share_mb }
    }
}

impl Found {
    pub fn to_hold(&self) -> Hold {
        match self {
            Found::Lock(lock) => Hold::Job {
                job_id: lock.job_id.clone(),
                user: lock.user.clone(),
                ends_by: lock.ends_by.map(Timestamp::micros),
            },
            Found::Unreadable(error) => Hold::Unreadable { why: error.to_string() },
        }
    }
}
