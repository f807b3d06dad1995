//! Who has a runner on a host: `hosts/<host>.runners/<user>+<helper>`.
//!
//! It is a hint that spares a look at every user's folder. Whoever finds it missing makes it anew.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

use gpudibs_pool::{Dir, OrLog, Pool, Result, account, hosts};

use crate::runner_status::{RunnerStatus, SeenRunner, live_status, runners};

pub fn join(pool: &Pool, host: &str, helper: &str) {
    if !pool.hints().and_then(|hints| hints.has(&registry_name(host))).unwrap_or(false) {
        rebuild(pool, host).or_log("list the runners of this host");
    }
    // The registry is a hint, in a folder that anyone can spoil. Whoever cannot use it reads each user's folder.
    let _ = registry(pool, host).and_then(|registry| registry.touch(&my_entry(helper)));
}

pub fn leave(pool: &Pool, host: &str, helper: &str) {
    // An entry that stays is passed over, since it leads to no live runner.
    let _ = registry(pool, host).and_then(|registry| registry.remove(&my_entry(helper)));
}

/// The statuses of the live runners on a host, by user: of all other users, or of one. Runners that report a fault are
/// left out.
pub fn neighbours(
    pool: &Pool,
    host: &str,
    only: Option<&str>,
) -> Result<BTreeMap<String, Vec<RunnerStatus>>> {
    let (me, mut neighbours) = (account::my_name(), BTreeMap::<String, Vec<RunnerStatus>>::new());
    for (user, helper) in entries(pool, host).map_or_else(|| rebuild(pool, host), Ok)? {
        let status = (user != me && only.is_none_or(|only| only == user))
            .then(|| live_status(pool, &user, host, &helper));
        if let Some(status) = status.flatten().filter(|status| status.fault.is_none()) {
            neighbours.entry(user).or_default().push(status);
        }
    }
    Ok(neighbours)
}

/// The status of a user's live runner on a host. This spares listing their runners on all hosts.
pub fn status_on(pool: &Pool, host: &str, user: &str) -> Option<RunnerStatus> {
    hosts::check_name(host).ok()?;
    let mut theirs = entries(pool, host)?.into_iter().filter(|(other, _)| other == user);
    theirs.find_map(|(_, helper)| live_status(pool, user, host, &helper))
}

/// Each runner's user and helper. `None` if the registry is missing, or has been spoilt.
fn entries(pool: &Pool, host: &str) -> Option<Vec<(String, String)>> {
    let (hints, mode) = pool.hints_with_mode().ok()?;
    let is_open = |registry: &Dir| registry.metadata().is_ok_and(|about| about.mode() & 0o2777 == mode);
    let names = hints.child(&registry_name(host)).ok()?.filter(is_open)?.names().ok()?;
    Some(
        names
            .iter()
            .filter_map(|name| name.rsplit_once('+'))
            .map(|(user, helper)| (user.into(), helper.into()))
            .collect(),
    )
}

fn rebuild(pool: &Pool, host: &str) -> Result<Vec<(String, String)>> {
    // The registry is made before the scan, so that a runner which starts meanwhile is not missed.
    let (registry, mut entries) = (registry(pool, host).ok(), Vec::new());
    for user in pool.users()?.names()? {
        for runner in runners(pool, &user, Some(host)).into_iter().filter(SeenRunner::is_live) {
            // The caller has its answer without the registry.
            let _ = registry.as_ref().map(|registry| registry.touch(&format!("{user}+{}", runner.helper)));
            entries.push((user.clone(), runner.helper));
        }
    }
    Ok(entries)
}

fn registry_name(host: &str) -> String {
    format!("{host}.runners")
}

fn registry(pool: &Pool, host: &str) -> Result<Dir> {
    let (hints, mode) = pool.hints_with_mode()?;
    hints.ensure_child(&registry_name(host), mode)
}

fn my_entry(helper: &str) -> String {
    format!("{}+{helper}", account::my_name())
}
