//! What a runner believes about its host's cards and locks, without asking the driver or the disk.
//!
//! A card that a job has left since the last probe is taken to be empty: the supervisor of the next
//! job probes it anyway, and so a hand-off wakes the driver only once. Only this host changes its
//! locks, so each is read once, and again when inotify says so.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use gpudibs_locks::machine_wide::MachineLocks;
use gpudibs_locks::{CardLocks, Found, Life, Lock, LockName, Locks};
use gpudibs_policy::{Advice, Card, Gpu, HostView};
use gpudibs_pool::{Pool, Result, Timestamp, account};

use crate::probe::ProbeError;
use crate::survey;

/// The shortest pause between probes, used after a start found the cards changed: memory may just be slow to free.
const SOONEST: Duration = Duration::from_millis(200);
const LATEST: Duration = Duration::from_secs(5);

pub struct Cards {
    /// The cards as last probed, with the time at which that probe began.
    reading: Option<(Vec<Gpu>, Timestamp)>,
    pub fault: Option<String>,
    pub is_probing: bool,
    pub advice: BTreeMap<String, Advice>,
    probed_at: Instant,
    pause: Duration,
    locks: Option<Locks>,
    slots: HashMap<LockName, CardLocks>,
    cores: Vec<LockName>,
    /// The UUIDs of cards that a start has found held by another pool of this machine. No file tells when those are free.
    pub in_other_pools: Vec<String>,
}

impl Cards {
    pub fn new() -> Cards {
        Cards {
            reading: None,
            fault: None,
            is_probing: false,
            advice: BTreeMap::new(),
            probed_at: Instant::now(),
            pause: Duration::ZERO,
            locks: None,
            slots: HashMap::new(),
            cores: LockName::cores().collect(),
            in_other_pools: Vec::new(),
        }
    }

    pub fn is_known(&self) -> bool {
        self.reading.is_some()
    }

    /// Whether it is one of this host's cards. Several hosts of a pool can be one machine.
    pub fn has_card(&self, name: &LockName) -> bool {
        self.reading.iter().flat_map(|(gpus, _)| gpus).any(|gpu| name.gpu_uuid() == Some(&gpu.uuid))
    }

    /// Drops a lock from the cache.
    pub fn forget_lock(&mut self, name: &LockName) {
        self.slots.remove(name);
        // Whether a booking lapses depends on all its cards.
        self.slots.retain(|_, slot| slot.bookings.is_empty());
    }

    /// Notes a release, which spares reading that the card has no lock. Returns the token of the lock, if that was
    /// known.
    pub fn note_release(&mut self, name: &LockName) -> Option<String> {
        let old = self.slots.remove(name);
        self.forget_lock(name);
        let old = old.filter(|old| old.bookings.is_empty() && old.damage.is_none())?;
        self.slots
            .insert(name.clone(), CardLocks { released_at: Some(Timestamp::now()), ..CardLocks::default() });
        match old.lock? {
            Found::Lock(lock) => Some(lock.token),
            Found::Unreadable(_) => None,
        }
    }

    pub fn has_lock_with(&self, token: &str) -> bool {
        self.my_locks().any(|lock| lock.token == token)
    }

    /// Notes a lock that a supervisor of this runner's has taken, which spares reading it.
    pub fn note_lock(&mut self, name: &LockName, lock: Lock) {
        match self.slots.get_mut(name).filter(|slot| slot.bookings.is_empty()) {
            Some(slot) => slot.lock = Some(Found::Lock(lock.into())),
            None => self.forget_lock(name),
        }
    }

    pub fn forget_locks(&mut self) {
        (self.locks, self.slots) = (None, HashMap::new());
    }

    /// The last probe, with the locks as they are now. A host whose probe fails shows no cards.
    pub fn view(&mut self, pool: &Pool, host: &str, counts_cores: bool) -> Result<HostView> {
        let locks = self.locks.take().map_or_else(|| Locks::open_own(pool), Ok)?;
        let locks = self.locks.insert(locks);
        // Locks and bookings that could not be read are not cached: the fault may pass, or be fixed from elsewhere.
        self.slots.retain(|_, slot| {
            slot.damage.is_none() && slot.locks().all(|found| matches!(found, Found::Lock(_)))
        });
        let (mut view, excluded) = (survey::blank_view(), pool.settings.host(host).exclude_gpus);
        for name in self.cores.iter().filter(|_| counts_cores) {
            let slot = self.slots.entry(name.clone()).or_insert_with(|| CardLocks::read(locks, name));
            view.free_cores += u32::from(slot.lock.as_ref().is_none_or(|lock| lock.life() == Life::Dead));
        }
        let Some((gpus, read_at)) = &self.reading else { return Ok(view) };
        self.in_other_pools.retain(|uuid| {
            MachineLocks::of(pool).ok().flatten().is_some_and(|locks| locks.is_held_by_another_pool(uuid))
        });
        for (gpu, name) in gpus.iter().filter_map(|gpu| Some((gpu, LockName::gpu(&gpu.uuid)?))) {
            let slot = self.slots.entry(name).or_insert_with_key(|name| CardLocks::read(locks, name));
            let gpu = if slot.released_at > Some(*read_at) { gpu.emptied() } else { gpu.clone() };
            let advice = self.advice.get(&gpu.uuid).copied();
            let elsewhere = self.in_other_pools.contains(&gpu.uuid).then(survey::hold_of_another_pool);
            let card = slot.card(gpu, &excluded, Timestamp::now());
            view.cards.push(Card { advice, hold: card.hold.or(elsewhere), ..card });
        }
        Ok(view)
    }

    /// This user's locks, dead or alive, as of the last view.
    pub fn my_locks(&self) -> impl Iterator<Item = &Lock> {
        let me = account::my_name();
        self.slots.values().flat_map(CardLocks::locks).filter_map(move |found| match found {
            Found::Lock(lock) if lock.user == me => Some(&**lock),
            _ => None,
        })
    }

    /// How long until the next probe is due. `None` while this pool has locked every card, or a probe is under way.
    pub fn next_probe(&self, view: &HostView) -> Option<Duration> {
        ((has_unlocked_card(view) || !self.in_other_pools.is_empty()) && !self.is_probing)
            .then(|| self.pause.saturating_sub(self.probed_at.elapsed()))
    }

    pub fn end_probe(&mut self, outcome: Result<Vec<Gpu>, ProbeError>, began: Timestamp) {
        (self.is_probing, self.fault) = (false, outcome.as_ref().err().map(ToString::to_string));
        self.reading = outcome.ok().map(|gpus| (gpus, began));
        (self.probed_at, self.pause) = (Instant::now(), (self.pause * 2).clamp(SOONEST, LATEST));
    }

    /// Replaces the last probe with the cards as a supervisor saw them when it refused to start a job.
    pub fn correct(&mut self, seen: Vec<Gpu>, began: Timestamp) {
        self.reading = Some((seen, began));
        (self.probed_at, self.pause) = (Instant::now(), SOONEST);
    }
}

/// Whether the host has a usable card without a lock, or with a pre-emptible job. Also true if its cards are not known.
fn has_unlocked_card(view: &HostView) -> bool {
    view.cards.is_empty()
        || view.cards.iter().any(|card| (card.hold.is_none() || card.is_preemptible) && !card.excluded)
}
