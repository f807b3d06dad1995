//! The host's side of `prune`: removing the versions of the code that only deleted jobs have used.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::Path;

use gpudibs_jobs::files;
use gpudibs_jobs::frozen::{FrozenTree, TREES};
use gpudibs_pool::{Dir, OsText, Pool, Result, account, record};
use gpudibs_protocol::synced::{PruneCode, PrunedCode};

use super::code::{GIT_STATE, PINS, take_turn};
use super::paths::expand;

/// The most that a reply lists of one tree.
const MOST_LISTED: usize = 1000;

pub fn prune(pool: &Pool, request: &PruneCode) -> Result<PrunedCode> {
    let (mut pruned, pins) = (PrunedCode::default(), pool.my_folder(PINS)?);
    // A user who has sent no code here has no such folder.
    let projects = fs::read_dir(expand(Path::new(&request.sync_path)).join(&request.user))
        .into_iter()
        .flatten()
        .flatten();
    for trees in projects.filter_map(|project| Dir::open(&project.path().join(TREES)).ok()) {
        let _turn = take_turn(&trees)?;
        let (mut unused, mut in_use) = (BTreeMap::<String, Vec<String>>::new(), used_by_others(pool)?);
        for (pin, tree) in pinned(&pins)? {
            let is_new = pins.stat(&pin)?.is_some_and(|stat| stat.modified >= request.listed_at);
            if is_new || request.live_pins.contains(&pin) {
                in_use.insert(tree);
            } else {
                unused.entry(tree).or_default().push(pin);
            }
        }
        for (name, its_pins) in
            unused.iter().filter(|(name, _)| !in_use.contains(*name) && trees.join(name).is_dir())
        {
            let only_copies = FrozenTree::open(&trees.join(name))?.prune(&request.rule, None)?;
            if only_copies.is_empty() || request.rule.with_results {
                pruned.removed.push(OsText::new(trees.join(name)));
                for pin in its_pins.iter().filter(|_| !request.rule.dry_run) {
                    pins.remove(&format!("{pin}{GIT_STATE}")).and(pins.remove(pin))?;
                }
            }
            pruned.only_copies.extend(only_copies.into_iter().take(MOST_LISTED));
        }
        if !request.rule.dry_run {
            FrozenTree::finish_deletions(trees.path())?;
        }
    }
    Ok(pruned)
}

/// Each pin, with the name of its tree.
fn pinned(pins: &Dir) -> Result<Vec<(String, String)>> {
    let mut found = Vec::new();
    for pin in pins.names()?.into_iter().filter(|name| !name.ends_with(GIT_STATE)) {
        found.extend(pins.read(&pin, 256)?.map(|tree| (pin, String::from_utf8_lossy(&tree).into())));
    }
    Ok(found)
}

/// The trees of the jobs that are still on this host, and those that the user's other pools have pinned.
fn used_by_others(pool: &Pool) -> Result<HashSet<String>> {
    let (mut used, account) = (HashSet::new(), Dir::open(pool.path().parent().unwrap_or(pool.path()))?);
    for small_pool in account.names()?.iter().map(|name| account.join(name)) {
        if let Ok(jobs) = Dir::open(&small_pool.join("jobs")) {
            for name in jobs.names()? {
                used.extend(
                    jobs.child(&name)?.iter().flat_map(|attempt| record::mentions(attempt, files::SPEC)),
                );
            }
        }
        if let Ok(pins) = Dir::open(&small_pool.join("users").join(account::my_name()).join(PINS))
            && small_pool != pool.path()
        {
            used.extend(pinned(&pins)?.into_iter().map(|(_, tree)| tree));
        }
    }
    Ok(used)
}
