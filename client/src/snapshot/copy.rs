//! Filling a snapshot's frozen tree.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Component, Path};

use gpudibs_jobs::frozen::FrozenTree;
use gpudibs_pool::WithPath;

use super::git_dir;
use crate::code::{self, Item};
use crate::failure::Result;

/// Ignored files are copied up to this, the smallest first, so that a job that writes to one spares the original.
const IGNORED_BYTES: u64 = 256 << 20;
const IGNORED_FILES: usize = 5000;

/// Returns the ignored files that are only linked.
pub fn freeze(original: &Path, items: &[Item], root: &Path) -> Result<Vec<Item>> {
    fs::create_dir(root).with_path("create", root)?;
    for item in items {
        copy(original, item, root).with_path("copy", original.join(&item.path))?;
    }
    let (mut ignored, mut linked, mut bytes) = (code::ignored_files(original, items)?, Vec::new(), 0);
    ignored.sort_by_key(|item| item.about.len());
    for (at, item) in ignored.into_iter().enumerate() {
        bytes += item.about.len();
        // One that cannot be read, or has just been deleted, is no reason to refuse the job.
        if at >= IGNORED_FILES || bytes > IGNORED_BYTES || File::open(original.join(&item.path)).is_err() {
            linked.push(item);
        } else {
            copy(original, &item, root).with_path("copy", original.join(&item.path))?;
        }
    }
    FrozenTree::seal(root)?;
    FrozenTree::around(root)?.link_missing(original)?;
    let folders = items.iter().filter(|item| item.about.is_dir()).map(|item| item.path.as_path());
    for folder in folders.chain([Path::new("")]).filter(|folder| original.join(folder).join(".git").exists())
    {
        git_dir::copy(&original.join(folder), &root.join(folder))?;
    }
    // An accepted job is on disk, and so must its code be.
    nix::unistd::syncfs(File::open(root).with_path("open", root)?).with_path("write", root)?;
    Ok(linked)
}

/// A file keeps its time, for `make` and for git.
fn copy(original: &Path, Item { path, about, .. }: &Item, root: &Path) -> std::io::Result<()> {
    let (from, to) = (original.join(path), root.join(path));
    match about.file_type() {
        kind if kind.is_dir() => fs::create_dir(&to),
        kind if kind.is_file() => {
            fs::copy(&from, &to)?;
            File::open(&to)?.set_modified(from.metadata()?.modified()?)
        }
        _ => {
            let target = fs::read_link(&from)?;
            match target.strip_prefix(original) {
                Ok(inside) => symlink(root.join(inside), &to),
                // A link that leaves the tree may lead nowhere from the copy.
                Err(_) => symlink(if leaves_tree(path, &target) { &from } else { &target }, &to),
            }
        }
    }
}

fn leaves_tree(link: &Path, target: &Path) -> bool {
    let step = |depth: usize, part| match part {
        Component::ParentDir => depth.checked_sub(1),
        Component::Normal(_) => Some(depth + 1),
        _ => Some(depth),
    };
    target.is_relative() && target.components().try_fold(link.components().count() - 1, step).is_none()
}
