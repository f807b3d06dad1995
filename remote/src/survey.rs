//! This host as a launcher needs to see it: the probe's report joined with the locks.

use gpudibs_locks::{Found, LINGER, Life, LockName, Locks};
use gpudibs_policy::{Card, Gpu, Hold, HostView};
use gpudibs_pool::{Pool, Timestamp};

use crate::probe::{ProbeError, Prober};

#[derive(Debug, thiserror::Error)]
pub enum SurveyError {
    #[error(transparent)]
    Probe(#[from] ProbeError),
    #[error(transparent)]
    Pool(#[from] gpudibs_pool::Error),
}

pub fn of_gpus(pool: &Pool, prober: &Prober) -> Result<HostView, SurveyError> {
    let probed_at = Timestamp::now();
    Ok(join(pool, prober.host, &prober.probe()?.gpus, probed_at)?)
}

pub fn of_cores(pool: &Pool) -> Result<HostView, SurveyError> {
    Ok(HostView { cards: Vec::new(), free_cores: free_cores(&Locks::open(pool)?) })
}

pub fn join(pool: &Pool, host: &str, gpus: &[Gpu], probed_at: Timestamp) -> gpudibs_pool::Result<HostView> {
    let (locks, excluded) = (Locks::open(pool)?, pool.settings.host(host).exclude_gpus);
    let card = |gpu: &Gpu| {
        Some(Slot::read(&locks, &LockName::gpu(&gpu.uuid)?).card(gpu.clone(), &excluded, probed_at))
    };
    Ok(HostView { cards: gpus.iter().filter_map(card).collect(), free_cores: 0 })
}

/// What the pool says of one card or core.
pub struct Slot {
    pub lock: Option<Found>,
    pub released_at: Option<Timestamp>,
}

impl Slot {
    pub fn read(locks: &Locks, name: &LockName) -> Slot {
        let lock = locks.read(name);
        let is_free_card = lock.is_none() && name.gpu_uuid().is_some();
        Slot { lock, released_at: is_free_card.then(|| locks.released_at(name)).flatten() }
    }

    /// `probed_at` is when the probe began: a slow one must not outlast the waiver on a released card.
    pub fn card(&self, gpu: Gpu, excluded: &[u32], probed_at: Timestamp) -> Card {
        Card {
            hold: self.lock.as_ref().filter(|found| found.life() != Life::Dead).map(hold),
            just_released: self.released_at.is_some_and(|time| probed_at.since(time) < LINGER),
            excluded: excluded.contains(&gpu.index),
            gpu,
        }
    }
}

pub fn free_cores(locks: &Locks) -> u32 {
    LockName::cores().filter(|name| locks.read_live(name).is_none()).count() as u32
}

pub fn hold(found: &Found) -> Hold {
    match found {
        Found::Lock(lock) => Hold::Job {
            job_id: lock.job_id.clone(),
            user: lock.user.clone(),
            ends_by: lock.ends_by.map(Timestamp::micros),
        },
        Found::Unreadable(error) => Hold::Unreadable { why: error.to_string() },
    }
}
