//! Who has a runner on a host: `hosts/<host>.runners/<user>+<helper>`.
//!
//! It is a hint that spares a look at every user's folder. Whoever finds it missing makes it anew.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;

use gpudibs_pool::{Dir, Pool, Result, account};

use super::presence::{Notice, Runner, runners};
use crate::entry;

pub fn join(pool: &Pool, host: &str) {
    if !pool.hints().and_then(|hints| hints.has(&roll_name(host))).unwrap_or(false) {
        let _ = rebuild(pool, host);
    }
    let _ = roll(pool, host).and_then(|roll| roll.touch(&my_entry()));
}

pub fn leave(pool: &Pool, host: &str) {
    let _ = roll(pool, host).and_then(|roll| roll.remove(&my_entry()));
}

/// The notices of the other users' runners that are at work on a host.
pub fn neighbours(pool: &Pool, host: &str) -> Result<BTreeMap<String, Vec<Notice>>> {
    let (me, mut neighbours) = (account::my_name(), BTreeMap::<String, Vec<Notice>>::new());
    for user in users_on(pool, host)?.into_iter().filter(|user| *user != me) {
        let notices = live_runners(pool, &user, host).filter_map(|runner| runner.notice);
        for notice in notices.filter(|notice| notice.fault.is_none()) {
            neighbours.entry(user.clone()).or_default().push(notice);
        }
    }
    Ok(neighbours)
}

fn users_on(pool: &Pool, host: &str) -> Result<BTreeSet<String>> {
    let listed = || -> Result<Option<Vec<String>>> {
        let (hints, mode) = pool.hints_with_mode()?;
        let is_open = |roll: &Dir| roll.metadata().is_ok_and(|about| about.mode() & 0o2777 == mode);
        hints.child(&roll_name(host))?.filter(is_open).map(|roll| roll.names()).transpose()
    };
    match listed() {
        Ok(Some(names)) => {
            Ok(names.iter().filter_map(|name| Some(name.rsplit_once('+')?.0.into())).collect())
        }
        _ => rebuild(pool, host),
    }
}

fn rebuild(pool: &Pool, host: &str) -> Result<BTreeSet<String>> {
    // It is made before the look, so that no runner falls between the two.
    let (roll, mut users) = (roll(pool, host).ok(), BTreeSet::new());
    for user in pool.users()?.names()? {
        for runner in live_runners(pool, &user, host) {
            let _ = roll.as_ref().map(|roll| roll.touch(&format!("{user}+{}", runner.helper)));
            users.insert(user.clone());
        }
    }
    Ok(users)
}

fn live_runners(pool: &Pool, user: &str, host: &str) -> impl Iterator<Item = Runner> + use<> {
    runners(pool, user, Some(host)).into_iter().filter(Runner::is_live)
}

fn roll_name(host: &str) -> String {
    format!("{host}.runners")
}

fn roll(pool: &Pool, host: &str) -> Result<Dir> {
    let (hints, mode) = pool.hints_with_mode()?;
    hints.ensure_child(&roll_name(host), mode)
}

fn my_entry() -> String {
    format!("{}+{}", account::my_name(), entry::helper_name())
}
