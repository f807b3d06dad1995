//! `--snapshot`: a copy of the code as it is now, in `users/<user>/snapshots/`.
//!
//! What .gitignore names is not copied but linked, so data and environments stay where the code
//! expects them.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use gpudibs_jobs::{Snapshot, Spec};
use gpudibs_pool::{OsText, Timestamp, WithPath, random_hex};

use crate::code::{self, Item, Rules};
use crate::context::Context;
use crate::failure::Result;
use crate::output;

pub const FOLDER: &str = "snapshots";

/// The copies that one command makes: one for each tree of code.
#[derive(Default)]
pub struct Snapshots {
    trees: BTreeMap<PathBuf, Tree>,
}

struct Tree {
    kept: Vec<Item>,
    copy: Option<PathBuf>,
}

impl Snapshots {
    /// Refuses a tree that is too large, before anything is copied or submitted.
    pub fn check(&mut self, context: &Context, is_wanted: bool, spec: &Spec) -> Result<()> {
        let Some((root, _)) = is_wanted.then(|| code::locate(spec.workdir.path.as_path())).transpose()?
        else {
            return Ok(());
        };
        if let Entry::Vacant(vacant) = self.trees.entry(root.clone()) {
            let most_mb = context.pool.settings.limits.snapshot_mb();
            let rules = Rules {
                purpose: "a snapshot",
                most_mb,
                exclude: &[],
                advice: "put data into .gitignore: it stays reachable",
            };
            vacant.insert(Tree { kept: code::list(&context.pool, &root, &rules)?, copy: None });
        }
        Ok(())
    }

    pub fn take(&mut self, context: &Context, is_wanted: bool, spec: &Spec) -> Result<Option<Snapshot>> {
        self.check(context, is_wanted, spec)?;
        let Some((root, inside)) =
            is_wanted.then(|| code::locate(spec.workdir.path.as_path())).transpose()?
        else {
            return Ok(None);
        };
        let Some(tree) = self.trees.get_mut(&root) else { return Ok(None) };
        let copy = match &tree.copy {
            Some(copy) => copy.clone(),
            None => {
                // Closed to others, since the code may have been so by its parent folder.
                let folder = context
                    .pool
                    .my_folder(FOLDER)?
                    .make_child(&format!("{}_{}", Timestamp::now().compact(), &random_hex()[..8]), 0o700)?;
                copy_tree(&root, &tree.kept, folder.path())
                    .inspect_err(|_| drop(fs::remove_dir_all(folder.path())))?;
                output::say(format!(
                    "running from a snapshot of {}, in {}",
                    root.display(),
                    folder.path().display()
                ));
                output::say(
                    "  relative output goes there too, except into ignored folders that exist already, which are linked",
                );
                tree.copy.insert(folder.path().into()).clone()
            }
        };
        Ok(Some(Snapshot {
            workdir: OsText::new(copy.join(inside).components().collect::<PathBuf>()),
            copy: OsText::new(copy),
            original: OsText::new(root),
        }))
    }
}

fn copy_tree(root: &Path, kept: &[Item], copy: &Path) -> Result<()> {
    for Item { path, about } in kept {
        let (from, to) = (root.join(path), copy.join(path));
        let copied = match about.file_type() {
            kind if kind.is_dir() => fs::create_dir(&to),
            kind if kind.is_file() => fs::copy(&from, &to).map(drop),
            // A link that leaves the tree would lead nowhere from the copy.
            _ => fs::read_link(&from)
                .and_then(|target| symlink(if leaves_tree(path, &target) { &from } else { &target }, &to)),
        };
        copied.with_path("copy", &from)?;
    }
    let copied: HashSet<&Path> = kept.iter().map(|item| item.path.as_path()).collect();
    for folder in
        kept.iter().filter(|item| item.about.is_dir()).map(|item| item.path.as_path()).chain([Path::new("")])
    {
        for entry in fs::read_dir(root.join(folder)).with_path("list", root.join(folder))?.flatten() {
            let path = folder.join(entry.file_name());
            // Shared compiled code could be of another version of the source.
            if !copied.contains(path.as_path()) && entry.file_name() != "__pycache__" {
                symlink(root.join(&path), copy.join(&path)).with_path("create", copy.join(&path))?;
            }
        }
    }
    // An accepted job is on disk, and so must its code be.
    Ok(nix::unistd::syncfs(fs::File::open(copy).with_path("open", copy)?).with_path("write", copy)?)
}

fn leaves_tree(link: &Path, target: &Path) -> bool {
    let step = |depth: usize, part| match part {
        Component::ParentDir => depth.checked_sub(1),
        Component::Normal(_) => Some(depth + 1),
        _ => Some(depth),
    };
    target.is_relative() && target.components().try_fold(link.components().count() - 1, step).is_none()
}
