//! Paths as users type them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpudibs_pool::{WithPath, variables};

use crate::failure::{Failure, Result};

/// Keeps links in the path as the user knows them, since they may lead elsewhere on another host.
pub fn absolute(path: &Path) -> Result<PathBuf> {
    let path = expand_home(path);
    if path.is_absolute() {
        return Ok(path.components().collect());
    }
    let physical =
        std::env::current_dir().with_path("find", "the current folder").map_err(Failure::as_usage)?;
    let identity = |path: &Path| path.metadata().ok().map(|about| (about.dev(), about.ino()));
    let logical =
        variables::path("PWD").filter(|pwd| pwd.is_absolute() && identity(pwd) == identity(&physical));
    Ok(logical.unwrap_or(physical).join(path).components().collect())
}

pub fn in_home(name: impl AsRef<Path>) -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(name))
}

/// Where gpudibs keeps what belongs to this user and to no pool.
pub fn state_folder() -> Option<PathBuf> {
    Some(variables::path("XDG_STATE_HOME").or_else(|| in_home(".local/state"))?.join("gpudibs"))
}

/// A shell leaves `~` alone in `--venv=~/env`, and TOML always does.
pub fn expand_home(path: &Path) -> PathBuf {
    path.strip_prefix("~").ok().and_then(in_home).unwrap_or_else(|| path.into())
}
