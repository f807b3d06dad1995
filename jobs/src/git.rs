//! Asking git about a checkout, without ever changing it or waiting long for it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gpudibs_pool::Timestamp;
use gpudibs_process::child;

use crate::CodeState;

/// `git status` looks at every tracked file, which in a large checkout on NFS takes minutes.
const STATUS_PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(60);
const MOST_OUTPUT: usize = 256 << 20;

/// What git printed. `None` if it is not installed, or has failed.
pub fn output(checkout: &Path, arguments: &[impl AsRef<OsStr>]) -> Option<Vec<u8>> {
    output_within(PATIENCE, checkout, arguments)
}

fn output_within(limit: Duration, checkout: &Path, arguments: &[impl AsRef<OsStr>]) -> Option<Vec<u8>> {
    let mut git = Command::new("git");
    git.args(arguments).current_dir(checkout).env("GIT_OPTIONAL_LOCKS", "0");
    // A git hook that submits a job has these set for its own repository.
    git.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
    let output = child::run(git, limit, MOST_OUTPUT).ok()?;
    output.is_success().then_some(output.stdout)
}

/// The first line that git printed.
pub fn line(checkout: &Path, arguments: &[&str]) -> Option<String> {
    Some(String::from_utf8_lossy(&output(checkout, arguments)?).lines().next()?.into())
}

pub fn checkout_around(folder: &Path) -> Option<&Path> {
    folder.ancestors().find(|folder| folder.join(".git").exists())
}

pub fn commit(checkout: &Path) -> Option<String> {
    line(checkout, &["rev-parse", "--verify", "HEAD"])
}

/// The files that git tracks under a folder, those of submodules included. Outside git there are none.
pub fn tracked_files(root: &Path) -> Vec<PathBuf> {
    let listing = root
        .join(".git")
        .exists()
        .then(|| output(root, &["ls-files", "-z", "--recurse-submodules"]))
        .flatten();
    let names =
        listing.iter().flat_map(|listing| listing.split(|&byte| byte == 0)).filter(|name| !name.is_empty());
    names.map(|name| OsStr::from_bytes(name).into()).collect()
}

/// The checkout's state now. `submitted` is the commit and the time of the submit, unless the code is frozen.
pub fn state(checkout: &Path, submitted: Option<(&str, Timestamp)>) -> CodeState {
    let arguments = [
        "status",
        "--porcelain=v2",
        "--branch",
        "--no-ahead-behind",
        "--no-renames",
        "--untracked-files=no",
        "-z",
    ];
    let status = output_within(STATUS_PATIENCE, checkout, &arguments);
    let entries = || status.iter().flat_map(|status| status.split(|&byte| byte == 0));
    let named =
        entries().find_map(|entry| entry.strip_prefix(b"# branch.oid ")).filter(|id| !id.starts_with(b"("));
    let commit = named.map(|id| String::from_utf8_lossy(id).into()).or_else(|| commit(checkout));
    // The path is the last of an entry's fields, of which a conflict has two more.
    let changed = Vec::from_iter(entries().filter_map(|entry| match entry.first()? {
        b'1' => entry.splitn(9, |&byte| byte == b' ').last(),
        b'u' => entry.splitn(11, |&byte| byte == b' ').last(),
        _ => None,
    }));
    let has_changed = submitted.is_some_and(|(then, time)| {
        let is_newer = |name: &&[u8]| {
            checkout
                .join(OsStr::from_bytes(name))
                .symlink_metadata()
                .is_ok_and(|about| Timestamp::of_change(&about) > time)
        };
        commit.as_ref().is_some_and(|now| now != then) || changed.iter().any(is_newer)
    });
    CodeState { commit, is_dirty: status.is_some().then_some(!changed.is_empty()), has_changed }
}
