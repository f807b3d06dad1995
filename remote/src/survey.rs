//! This host as a launcher needs to see it: the probe's report joined with the locks.

use gpudibs_locks::{Found, LockName, Locks};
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

/// `probed_at` is when the probe began: a slow one must not outlast the waiver on a released card.
pub fn join(pool: &Pool, host: &str, gpus: &[Gpu], probed_at: Timestamp) -> gpudibs_pool::Result<HostView> {
    let (locks, excluded) = (Locks::open(pool)?, pool.settings.host(host).exclude_gpus);
    let card = |gpu: &Gpu| {
        let name = LockName::gpu(&gpu.uuid);
        Card {
            hold: name.as_ref().and_then(|name| locks.read_live(name)).map(hold),
            just_released: name.is_some_and(|name| locks.was_just_released(&name, probed_at)),
            excluded: excluded.contains(&gpu.index),
            gpu: gpu.clone(),
        }
    };
    Ok(HostView { cards: gpus.iter().map(card).collect(), free_cores: 0 })
}

pub fn free_cores(locks: &Locks) -> u32 {
    LockName::cores().filter(|name| locks.read_live(name).is_none()).count() as u32
}

pub fn hold(found: Found) -> Hold {
    match found {
        Found::Lock(lock) => {
            Hold::Job { job_id: lock.job_id, user: lock.user, ends_by: lock.ends_by.map(Timestamp::micros) }
        }
        Found::Unreadable(error) => Hold::Unreadable { why: error.to_string() },
    }
}
