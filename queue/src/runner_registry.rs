//! Who has a runner on a host: `hosts/<host>.runners/<user>+<helper>`.
//!
//! It is a hint that spares a look at every user's folder. Whoever finds it missing makes it anew.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;

use gpudibs_pool::{Dir, OrLog, Pool, Result, account};

use crate::runner_status::{RunnerStatus, SeenRunner, runners};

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

/// The statuses of the other users' live runners on a host, by user. Runners that report a fault are left out.
pub fn neighbours(pool: &Pool, host: &str) -> Result<BTreeMap<String, Vec<RunnerStatus>>> {
    let (me, mut neighbours) = (account::my_name(), BTreeMap::<String, Vec<RunnerStatus>>::new());
    for user in users_on(pool, host)?.into_iter().filter(|user| *user != me) {
        let statuses = live_runners(pool, &user, host).filter_map(|runner| runner.status);
        for status in statuses.filter(|status| status.fault.is_none()) {
            neighbours.entry(user.clone()).or_default().push(status);
        }
    }
    Ok(neighbours)
}

fn users_on(pool: &Pool, host: &str) -> Result<BTreeSet<String>> {
    let listed = || -> Result<Option<Vec<String>>> {
        let (hints, mode) = pool.hints_with_mode()?;
        let is_open = |registry: &Dir| registry.metadata().is_ok_and(|about| about.mode() & 0o2777 == mode);
        hints.child(&registry_name(host))?.filter(is_open).map(|registry| registry.names()).transpose()
    };
    match listed() {
        Ok(Some(names)) => {
            Ok(names.iter().filter_map(|name| Some(name.rsplit_once('+')?.0.into())).collect())
        }
        _ => rebuild(pool, host),
    }
}

fn rebuild(pool: &Pool, host: &str) -> Result<BTreeSet<String>> {
    // The registry is made before the scan, so that a runner which starts meanwhile is not missed.
    let (registry, mut users) = (registry(pool, host).ok(), BTreeSet::new());
    for user in pool.users()?.names()? {
        for runner in live_runners(pool, &user, host) {
            // The caller has its answer without the registry.
            let _ = registry.as_ref().map(|registry| registry.touch(&format!("{user}+{}", runner.helper)));
            users.insert(user.clone());
        }
    }
    Ok(users)
}

fn live_runners(pool: &Pool, user: &str, host: &str) -> impl Iterator<Item = SeenRunner> + use<> {
    runners(pool, user, Some(host)).into_iter().filter(SeenRunner::is_live)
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
