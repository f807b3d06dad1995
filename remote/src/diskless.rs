//! Proving a reboot on a host that gets a new machine id at each boot.
//!
//! The proof is the same host name, another boot id, and the holder's card here with no process on it. Another machine
//! with the same name would have other cards.

use gpudibs_jobs::Run;
use gpudibs_locks::{Found, Guard, Life, LockName, Locks};
use gpudibs_policy::{Gpu, ProbeReport};
use gpudibs_pool::{Pool, Result};

use crate::probe;

fn is_of_earlier_boot(found: &Found) -> bool {
    matches!(found, Found::Lock(lock) if lock.holder.machine.may_have_rebooted())
}

fn is_empty(gpu: &Gpu) -> bool {
    gpu.process_count == Some(0) && gpu.processes.is_empty()
}

/// Removes the locks of an earlier boot from the empty ones of these cards, which must be this host's.
fn remove_locks<'a>(pool: &Pool, gpus: impl IntoIterator<Item = &'a Gpu>) -> Result<()> {
    for card in gpus.into_iter().filter(|gpu| is_empty(gpu)).filter_map(|gpu| LockName::gpu(&gpu.uuid)) {
        let guard = Guard::take(pool)?;
        for name in guard.locks.slots(&card).iter().chain([&card]) {
            guard.remove_stale(name, is_of_earlier_boot)?;
        }
    }
    Ok(())
}

/// Removes the locks of an earlier boot from the empty cards that `is_taken` selects. Returns whether any had one.
pub fn remove_locks_of_earlier_boot(
    pool: &Pool,
    report: &ProbeReport,
    is_taken: impl Fn(&Gpu) -> bool,
) -> Result<bool> {
    let mut suspects = Vec::from_iter(report.gpus.iter().filter(|gpu| is_empty(gpu) && is_taken(gpu)));
    if !suspects.is_empty() {
        let locks = Locks::open(pool)?;
        let has_such_lock = |card: LockName| {
            locks.read(&card).map_or_else(
                || locks.sharers(&card).iter().any(|(_, found)| is_of_earlier_boot(found)),
                |found| is_of_earlier_boot(&found),
            )
        };
        suspects.retain(|gpu| LockName::gpu(&gpu.uuid).is_some_and(has_such_lock));
    }
    remove_locks(pool, suspects.iter().copied()).map(|()| !suspects.is_empty())
}

/// Whether this host has rebooted since it started that run. If so, the run's locks are removed.
pub fn proves_reboot(pool: &Pool, run: &Run) -> Result<bool> {
    if run.gpus().is_empty() || run.holder.life() != Life::InDoubt || !run.holder.machine.may_have_rebooted()
    {
        return Ok(false);
    }
    let (report, locks) =
        (probe::once(&pool.settings.probe, run.host()).unwrap_or_default(), Locks::open(pool)?);
    // A card that has been given out since was empty then.
    let is_given_out = |gpu: &Gpu| {
        LockName::gpu(&gpu.uuid)
            .and_then(|name| locks.read(&name))
            .is_some_and(|found| found.life() == Life::Alive)
    };
    let own = Vec::from_iter(
        report.gpus.iter().filter(|gpu| run.gpus().iter().any(|given| given.uuid == gpu.uuid)),
    );
    let is_proved = own.len() == run.gpus().len() && own.iter().all(|gpu| is_empty(gpu) || is_given_out(gpu));
    remove_locks(pool, own.into_iter().filter(|_| is_proved)).map(|()| is_proved)
}
