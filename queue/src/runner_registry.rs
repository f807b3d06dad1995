//! Who has a runner on a host: `hosts/<host>.runners/<user>+<helper>`, and with `.reserves` after that name for
//! one that has a reservation.
//!
//! It is a hint that spares a look at every user's folder. Whoever finds it missing makes it anew.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use gpudibs_pool::{Dir, OrLog, Pool, Result, account, hosts};

use crate::runner_status::{RunnerStatus, SeenRunner, live_status, runners};

const RESERVES: &str = ".reserves";

pub fn join(pool: &Pool, host: &str, helper: &str) {
    if !pool.hints().and_then(|hints| hints.has(&registry_name(host))).unwrap_or(false) {
        rebuild(pool, host).or_log("list the runners of this host");
    }
    // The registry is a hint, in a folder that anyone can spoil. Whoever cannot use it reads each user's folder.
    let _ =
        registry(pool, host).and_then(|registry| registry.touch(&entry_name(&account::my_name(), helper)));
}

pub fn leave(pool: &Pool, host: &str, helper: &str) {
    // An entry that stays is passed over, since it leads to no live runner.
    let _ = registry(pool, host).and_then(|registry| {
        let name = entry_name(&account::my_name(), helper);
        registry.remove(&format!("{name}{RESERVES}")).and(registry.remove(&name))
    });
}

/// Shows whether the caller's runner has a reservation, so that others need not read every status to find one.
pub fn show_reservation(pool: &Pool, host: &str, helper: &str, has_one: bool) {
    let name = format!("{}{RESERVES}", entry_name(&account::my_name(), helper));
    let show = |registry: Dir| if has_one { registry.touch(&name) } else { registry.remove(&name) };
    registry(pool, host).and_then(show).or_log("show a reservation to other runners");
}

/// A runner as the registry has it. It may be dead.
pub struct Registered {
    pub user: String,
    pub helper: String,
    pub reserves: bool,
}

pub fn all(pool: &Pool, host: &str) -> Result<Vec<Registered>> {
    listed(pool, host).map_or_else(|| rebuild(pool, host), Ok)
}

/// The status of a user's live runner on a host. This spares listing their runners on all hosts.
pub fn status_on(pool: &Pool, host: &str, user: &str) -> Option<RunnerStatus> {
    hosts::check_name(host).ok()?;
    status_among(pool, host, user, &listed(pool, host)?)
}

/// The same, with whether any user's runner has a reservation there. A job across hosts cannot start without this, so it
/// does not rest on the registry.
pub fn status_and_reservation_on(pool: &Pool, host: &str, user: &str) -> Option<(RunnerStatus, bool)> {
    hosts::check_name(host).ok()?;
    let registered = listed(pool, host).unwrap_or_default();
    let unregistered = || runners(pool, user, Some(host)).into_iter().find(SeenRunner::is_live)?.status;
    let status = status_among(pool, host, user, &registered).or_else(unregistered)?;
    Some((status, registered.iter().any(|runner| runner.reserves)))
}

fn status_among(pool: &Pool, host: &str, user: &str, runners: &[Registered]) -> Option<RunnerStatus> {
    runners
        .iter()
        .filter(|runner| runner.user == user)
        .find_map(|runner| live_status(pool, user, host, &runner.helper))
}

/// `None` if the registry is missing, or has been spoilt.
fn listed(pool: &Pool, host: &str) -> Option<Vec<Registered>> {
    let (hints, mode) = pool.hints_with_mode().ok()?;
    let is_open = |registry: &Dir| registry.metadata().is_ok_and(|about| about.mode() & 0o2777 == mode);
    let names =
        BTreeSet::from_iter(hints.child(&registry_name(host)).ok()?.filter(is_open)?.first_names().ok()?);
    let runner = |name: &String| {
        let (user, helper) = name.rsplit_once('+').filter(|_| !name.ends_with(RESERVES))?;
        Some(Registered {
            user: user.into(),
            helper: helper.into(),
            reserves: names.contains(&format!("{name}{RESERVES}")),
        })
    };
    Some(names.iter().filter_map(runner).collect())
}

fn rebuild(pool: &Pool, host: &str) -> Result<Vec<Registered>> {
    // The registry is made before the scan, so that a runner which starts meanwhile is not missed.
    let (registry, mut all) = (registry(pool, host).ok(), Vec::new());
    for user in pool.users()?.names()? {
        for SeenRunner { helper, status, .. } in
            runners(pool, &user, Some(host)).into_iter().filter(SeenRunner::is_live)
        {
            let (name, reserves) =
                (entry_name(&user, &helper), status.is_some_and(|status| status.reserved_for.is_some()));
            for name in [reserves.then(|| format!("{name}{RESERVES}")), Some(name)].into_iter().flatten() {
                // The caller has its answer without the registry.
                let _ = registry.as_ref().map(|registry| registry.touch(&name));
            }
            all.push(Registered { user: user.clone(), helper, reserves });
        }
    }
    Ok(all)
}

fn entry_name(user: &str, helper: &str) -> String {
    format!("{user}+{helper}")
}

fn registry_name(host: &str) -> String {
    format!("{host}.runners")
}

fn registry(pool: &Pool, host: &str) -> Result<Dir> {
    let (hints, mode) = pool.hints_with_mode()?;
    hints.ensure_child(&registry_name(host), mode)
}
