//! Which pool a command uses: the one that the user has named, or else their personal pool on this machine.

use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use gpudibs_pool::{Dir, Pool, WithPath, account, variables};

use crate::events::{Event, Observer, Silent};
use crate::failure::{Failure, Result};
use crate::paths::{absolute, state_folder};
use crate::user_settings::UserSettings;

/// `flag` is the value of `--pool`. Makes the personal pool, if that is the one and it is missing.
pub fn find_or_make(flag: Option<PathBuf>, observer: &dyn Observer) -> Result<PathBuf> {
    named_pool(flag, observer)?.map_or_else(|| make_personal_pool(personal_pool()?, observer), Ok)
}

/// Makes nothing, and reports nothing.
pub fn find(flag: Option<PathBuf>) -> Result<PathBuf> {
    named_pool(flag, &Silent)?.map_or_else(personal_pool, Ok)
}

pub(crate) fn is_personal(pool: &Pool) -> bool {
    personal_pool().is_ok_and(|path| path == pool.path())
}

fn named_pool(flag: Option<PathBuf>, observer: &dyn Observer) -> Result<Option<PathBuf>> {
    let named = match flag.or_else(|| variables::path(variables::POOL)) {
        Some(path) => Some(path),
        None => UserSettings::load(observer)?.pool,
    };
    named.map(|path| absolute(&path)).transpose()
}

fn personal_pool() -> Result<PathBuf> {
    let state = state_folder().ok_or_else(|| {
        Failure::usage("there is no pool, and no home folder to make one in").hint("name one with --pool DIR")
    })?;
    absolute(&state.join(account::host_name()))
}

fn make_personal_pool(path: PathBuf, observer: &dyn Observer) -> Result<PathBuf> {
    if !path.join("hosts.txt").exists() {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&path).with_path("create", &path)?;
        Dir::open(&path)?.publish_once("hosts.txt", b"localhost\n", 0o644)?;
        observer.report(Event::Note(&format!(
            "made a personal pool for this machine alone, in {}",
            path.display()
        )));
        observer.report(Event::Note(&format!(
            "  to use a lab's pool instead, set {}, or make one with `gpudibs init`",
            variables::POOL
        )));
    }
    Ok(path)
}
