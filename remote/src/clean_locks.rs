//! The host's side of `clean-locks`.

use std::collections::BTreeSet;

use gpudibs_jobs::{Attempt, AttemptId, End};
use gpudibs_locks::{CardLocks, Found, Guard, Life, LockName, Locks, Promise};
use gpudibs_pool::load_history::{self, LastProbe};
use gpudibs_pool::{Pool, Result, Timestamp};
use gpudibs_protocol::{CleanLocks, Cleaned, CleanedLock, Settle, Settled};

use crate::hand_over::hand_over;
use crate::probe::Prober;
use crate::{diskless, orphans, survey};

pub fn clean(pool: &Pool, prober: &Prober, request: &CleanLocks) -> Result<Cleaned> {
    let (probed_at, probed) = (Timestamp::now(), prober.probe().ok());
    if let Some(report) = probed.as_ref().filter(|_| !request.dry_run) {
        load_history::record(
            pool,
            prober.host,
            &[LastProbe {
                probed_at,
                view: survey::join(pool, prober.host, report, probed_at, CardLocks::read)?,
            }],
        );
    }
    let report_of_host = probed.unwrap_or_default();
    diskless::remove_locks_of_earlier_boot(pool, &report_of_host, |_| !request.dry_run)?;
    let gpus = report_of_host.gpus;
    let (locks, cards): (_, Vec<_>) =
        (Locks::open(pool)?, gpus.iter().filter_map(|gpu| LockName::gpu(&gpu.uuid)).collect());
    let slots = cards.iter().flat_map(|card| locks.slots(card));
    let own: BTreeSet<LockName> = slots.chain(cards.clone()).chain(LockName::cores()).collect();
    let mut reports = Vec::new();
    for name in own.iter().chain(&request.names).collect::<BTreeSet<_>>() {
        // A card that has failed or gone is known only by the host that its lock names.
        let is_own = |found: &Found| {
            own.contains(name) || matches!(found, Found::Lock(lock) if lock.host == prober.host)
        };
        let Some(found) = locks.read(name) else {
            continue;
        };
        let stale = match found.life() {
            Life::Dead => true,
            Life::InDoubt if is_own(&found) => request.force,
            Life::Alive | Life::InDoubt => continue,
        };
        if stale && !request.dry_run {
            let removed = Guard::take(pool)?.remove_stale(name, |found| request.force && is_own(found))?;
            reports.extend(removed.map(|found| report(&locks, name, found, true)));
        } else {
            reports.push(report(&locks, name, found, stale));
        }
    }
    for card in &cards {
        reports.extend(tidy(pool, card, request)?);
    }
    if !request.dry_run {
        let is_kept = |job: &Promise| !request.force || job.holder.life() == Life::Alive;
        Guard::take(pool)?.change_promises(|promises| promises.jobs.retain(is_kept))?;
    }
    let settled = if request.dry_run {
        for_each(pool, &request.settle.attempts, orphans::verdict)
    } else {
        settle_all(pool, prober.host, &request.settle)
    };
    Ok(Cleaned { locks: reports, settled })
}

/// Clears away what sharers and bookings have left. Reports a list of bookings that cannot be read.
fn tidy(pool: &Pool, card: &LockName, request: &CleanLocks) -> Result<Option<CleanedLock>> {
    let guard = Guard::take(pool)?;
    let damage = guard.locks.bookings(card).err();
    if !request.dry_run {
        guard.remove_stale_sharers(card)?;
        match damage {
            None => drop(guard.remove_ended_bookings(card)?),
            Some(_) if request.force => guard.drop_bookings(card)?,
            Some(_) => {}
        }
    }
    let path = guard.locks.path(card).with_extension("bookings").display().to_string();
    Ok(damage.map(|error| CleanedLock {
        path,
        job_id: None,
        user: None,
        why: error.to_string(),
        stale: request.force,
    }))
}

/// Settles the attempts. Starts the user's runner if that was asked for, or if a retry has become due.
pub fn settle_all(pool: &Pool, host: &str, Settle { attempts, revive }: &Settle) -> Settled {
    let mut settled = for_each(pool, attempts, |attempt| orphans::settle(pool, attempt));
    if *revive || settled.ends.iter().any(|(_, end)| end.retry) {
        match hand_over(pool, host, &[]) {
            Ok(has_started) => settled.has_started_runner = has_started,
            Err(error) => settled.errors.push(error.to_string()),
        }
    }
    settled
}

fn for_each(
    pool: &Pool,
    attempts: &[AttemptId],
    settle: impl Fn(&Attempt) -> Result<Option<End>>,
) -> Settled {
    let mut settled = Settled::default();
    for id in attempts {
        match Attempt::open_mine(pool, id).and_then(|attempt| settle(&attempt)) {
            Ok(end) => settled.ends.extend(end.map(|end| (id.clone(), end))),
            Err(error) => settled.errors.push(error.to_string()),
        }
    }
    settled
}

fn report(locks: &Locks, name: &LockName, found: Found, stale: bool) -> CleanedLock {
    let path = locks.path(name).display().to_string();
    let life = found.life();
    match found {
        Found::Unreadable(error) => {
            CleanedLock { path, job_id: None, user: None, why: error.to_string(), stale }
        }
        Found::Lock(lock) => {
            let machine = &lock.holder.machine;
            let why = match life {
                Life::Dead if machine.has_rebooted() => "the host has rebooted since".into(),
                Life::Dead => "its supervisor and its job are gone".into(),
                _ => {
                    format!("its holder is on another machine or in a container, named {}", machine.host_name)
                }
            };
            CleanedLock { path, job_id: Some(lock.job_id), user: Some(lock.user), why, stale }
        }
    }
}
