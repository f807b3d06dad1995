//! Who has a runner on a host: `hosts/<host>.runners/<user>+<helper>`.
//!
//! It is a hint that spares a look at every user's folder. Whoever finds it missing makes it anew.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;

use gpudibs_pool::{Dir, Pool, Result, account};

use super::presence::{Notice, Runner, runners};
use crate::entry;

pub fn join(pool: &Pool, host: &str) {
    // If the roll has been deleted, this puts the others back on it.
    let is_there = || pool.hints().and_then(|hints| hints.has(&roll_name(host))).unwrap_or(false);
    let _ = (!is_there()).then(|| neighbours(pool, host));
    let _ = roll(pool, host).and_then(|roll| roll.touch(&my_entry()));
}

pub fn leave(pool: &Pool, host: &str) {
    let _ = roll(pool, host).and_then(|roll| roll.remove(&my_entry()));
}

/// The notices of the other users' runners that are at work on a host.
pub fn neighbours(pool: &Pool, host: &str) -> Result<BTreeMap<String, Vec<Notice>>> {
    let listed = || -> Result<Option<Vec<String>>> {
        let (hints, mode) = hints_with_mode(pool)?;
        let is_open = |roll: &Dir| roll.metadata().is_ok_and(|about| about.mode() & 0o2777 == mode);
        hints.child(&roll_name(host))?.filter(is_open).map(|roll| roll.names()).transpose()
    };
    let (users, new_roll): (BTreeSet<String>, _) = match listed() {
        Ok(Some(names)) => {
            (names.iter().filter_map(|name| Some(name.rsplit_once('+')?.0.into())).collect(), None)
        }
        // It is made before the look, so that no runner falls between the two.
        _ => {
            let roll = roll(pool, host).ok();
            (pool.users()?.names()?.into_iter().collect(), roll)
        }
    };
    let (me, mut neighbours) = (account::my_name(), BTreeMap::<String, Vec<Notice>>::new());
    for user in users.into_iter().filter(|user| *user != me || new_roll.is_some()) {
        for runner in runners(pool, &user, Some(host)).into_iter().filter(Runner::is_live) {
            let _ = new_roll.as_ref().map(|roll| roll.touch(&format!("{user}+{}", runner.helper)));
            if let Some(notice) = runner.notice.filter(|notice| notice.fault.is_none() && user != me) {
                neighbours.entry(user.clone()).or_default().push(notice);
            }
        }
    }
    Ok(neighbours)
}

fn roll_name(host: &str) -> String {
    format!("{host}.runners")
}

fn roll(pool: &Pool, host: &str) -> Result<Dir> {
    let (hints, mode) = hints_with_mode(pool)?;
    hints.ensure_child(&roll_name(host), mode)
}

fn hints_with_mode(pool: &Pool) -> Result<(Dir, u32)> {
    let hints = pool.hints()?;
    let mode = hints.metadata()?.mode() & 0o2777;
    Ok((hints, mode))
}

fn my_entry() -> String {
    format!("{}+{}", account::my_name(), entry::helper_name())
}
