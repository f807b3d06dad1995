//! A host's share of `clean-locks`.

use std::collections::BTreeSet;

use gpudibs_jobs::{Attempt, AttemptId, End};
use gpudibs_locks::{Found, Guard, Life, LockName, Locks};
use gpudibs_pool::{Pool, Result, Timestamp, load_history};

use crate::probe::Prober;
use crate::protocol::{Sweep, Swept, SweptLock};
use crate::queue::presence;
use crate::{diskless, settle, survey};

pub fn sweep(pool: &Pool, prober: &Prober, request: &Sweep) -> Result<Swept> {
    let (probed_at, probed) = (Timestamp::now(), prober.probe().ok());
    if let Some(report) = probed.as_ref().filter(|_| !request.dry_run) {
        load_history::record_if_due(pool, prober.host, probed_at, || {
            survey::join(pool, prober.host, report, probed_at).ok()
        });
    }
    let report_of_host = probed.unwrap_or_default();
    diskless::sweep_if_any(pool, &report_of_host, |_| !request.dry_run)?;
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
            let removed = Guard::take(pool)?.sweep(name, |found| request.force && is_own(found))?;
            reports.extend(removed.map(|found| report(&locks, name, found, true)));
        } else {
            reports.push(report(&locks, name, found, stale));
        }
    }
    for card in &cards {
        reports.extend(tidy(pool, card, request)?);
    }
    let settled = if request.dry_run {
        for_each(pool, &request.attempts, settle::verdict)
    } else {
        settle_all(pool, prober.host, &request.attempts, request.revive)
    };
    Ok(Swept { locks: reports, ..settled })
}

/// Clears away what sharers and bookings have left. Reports a list of bookings that cannot be read.
fn tidy(pool: &Pool, card: &LockName, request: &Sweep) -> Result<Option<SweptLock>> {
    let guard = Guard::take(pool)?;
    let damage = guard.locks.bookings(card).err();
    if !request.dry_run {
        guard.sweep_sharers(card)?;
        match damage {
            None => drop(guard.sweep_bookings(card)?),
            Some(_) if request.force => guard.drop_bookings(card)?,
            Some(_) => {}
        }
    }
    let path = guard.locks.path(card).with_extension("bookings").display().to_string();
    Ok(damage.map(|error| SweptLock {
        path,
        job_id: None,
        user: None,
        why: error.to_string(),
        stale: request.force,
    }))
}

/// Settling may make a retry due, which then needs a runner too.
pub fn settle_all(pool: &Pool, host: &str, attempts: &[AttemptId], revive: bool) -> Swept {
    let mut swept = for_each(pool, attempts, |attempt| settle::settle(pool, attempt));
    if revive || swept.settled.iter().any(|(_, end)| end.retry) {
        swept.errors.extend(presence::hand_over(pool, host, &[]).err().map(|error| error.to_string()));
    }
    swept
}

fn for_each(pool: &Pool, attempts: &[AttemptId], settle: impl Fn(&Attempt) -> Result<Option<End>>) -> Swept {
    let mut swept = Swept::default();
    for id in attempts {
        match Attempt::open_mine(pool, id).and_then(|attempt| settle(&attempt)) {
            Ok(end) => swept.settled.extend(end.map(|end| (id.clone(), end))),
            Err(error) => swept.errors.push(error.to_string()),
        }
    }
    swept
}

fn report(locks: &Locks, name: &LockName, found: Found, stale: bool) -> SweptLock {
    let path = locks.path(name).display().to_string();
    let life = found.life();
    match found {
        Found::Unreadable(error) => {
            SweptLock { path, job_id: None, user: None, why: error.to_string(), stale }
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
            SweptLock { path, job_id: Some(lock.job_id), user: Some(lock.user), why, stale }
        }
    }
}
