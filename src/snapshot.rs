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

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::launch::Options;
use crate::output;

pub const FOLDER: &str = "snapshots";
const MOST_FILES: usize = 100_000;

/// The copies that one command makes: one for each tree of code.
#[derive(Default)]
pub struct Snapshots {
    trees: BTreeMap<PathBuf, Tree>,
}

struct Tree {
    /// Relative to the root, each folder before what is in it.
    kept: Vec<(PathBuf, fs::FileType)>,
    copy: Option<PathBuf>,
}

impl Snapshots {
    /// Refuses a tree that is too large, before anything is copied or submitted.
    pub fn check(&mut self, context: &Context, options: &Options, spec: &Spec) -> Result<()> {
        let Some((root, _)) = options.snapshot.then(|| locate(spec)).transpose()? else { return Ok(()) };
        if let Entry::Vacant(vacant) = self.trees.entry(root.clone()) {
            vacant.insert(Tree { kept: survey(context, &root)?, copy: None });
        }
        Ok(())
    }

    pub fn take(&mut self, context: &Context, options: &Options, spec: &Spec) -> Result<Option<Snapshot>> {
        self.check(context, options, spec)?;
        let Some((root, inside)) = options.snapshot.then(|| locate(spec)).transpose()? else {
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

/// The tree to copy, which is the workdir's git checkout or else the workdir, and the way from there
/// to the workdir.
fn locate(spec: &Spec) -> Result<(PathBuf, PathBuf)> {
    let given = spec.workdir.path.as_path();
    let real = given.canonicalize().with_path("find", given)?;
    let root = real.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(&real);
    let inside = real.strip_prefix(root).unwrap_or(Path::new(""));
    // The links in the copy must work on the hosts, which know the path as the user gave it.
    let as_given = given
        .ancestors()
        .nth(inside.components().count())
        .filter(|folder| folder.canonicalize().is_ok_and(|folder| folder == root));
    Ok((as_given.unwrap_or(root).into(), inside.into()))
}

fn survey(context: &Context, root: &Path) -> Result<Vec<(PathBuf, fs::FileType)>> {
    let pool = context.pool.path().canonicalize().ok();
    let is_no_code = move |folder: &Path| {
        [".git", "__pycache__"].iter().any(|name| folder.ends_with(name))
            || ["pyvenv.cfg", "conda-meta"].iter().any(|mark| folder.join(mark).exists())
            || (folder.join("locks").exists() && folder.canonicalize().ok() == pool)
    };
    let mut walk = ignore::WalkBuilder::new(root);
    walk.hidden(false).ignore(false).require_git(false).parents(false);
    walk.filter_entry(move |entry| {
        entry.depth() == 0
            || !entry.file_type().is_some_and(|kind| kind.is_dir())
            || !is_no_code(entry.path())
    });

    let (mut kept, mut sizes) = (Vec::new(), Vec::new());
    for entry in walk.build().skip(1) {
        let entry = entry.map_err(|error| {
            Failure::failed(format!("cannot take a snapshot: {error}"))
                .hint("put what cannot be read into .gitignore")
        })?;
        let (path, Some(kind)) =
            (entry.path().strip_prefix(root).unwrap_or(entry.path()).to_owned(), entry.file_type())
        else {
            continue;
        };
        if kind.is_file() {
            sizes.push((entry.metadata().map_or(0, |about| about.len()), path.clone()));
        }
        kept.extend((kind.is_file() || kind.is_dir() || kind.is_symlink()).then_some((path, kind)));
        if kept.len() > MOST_FILES {
            return Err(Failure::usage(format!(
                "a snapshot of {} would have more than {MOST_FILES} files",
                root.display()
            ))
            .hint("put data into .gitignore: it stays reachable"));
        }
    }
    let (total, most_mb) =
        (sizes.iter().map(|(size, _)| size).sum::<u64>(), context.pool.settings.limits.snapshot_mb());
    if total > most_mb.saturating_mul(1 << 20) {
        sizes.sort_by(|a, b| b.cmp(a));
        let largest = sizes
            .iter()
            .take(5)
            .map(|(size, path)| format!("{:>6} MB  {}", size.div_ceil(1 << 20), path.display()));
        let why = format!(
            "a snapshot of {} would take {} MB, and the limit is {most_mb} MB; the largest files are",
            root.display(),
            total.div_ceil(1 << 20)
        );
        return Err(Failure::usage(why)
            .details(largest.collect())
            .hint("put data into .gitignore: it stays reachable"));
    }
    Ok(kept)
}

fn copy_tree(root: &Path, kept: &[(PathBuf, fs::FileType)], copy: &Path) -> Result<()> {
    for (path, kind) in kept {
        let (from, to) = (root.join(path), copy.join(path));
        let copied = match kind {
            kind if kind.is_dir() => fs::create_dir(&to),
            kind if kind.is_file() => fs::copy(&from, &to).map(drop),
            // A link that leaves the tree would lead nowhere from the copy.
            _ => fs::read_link(&from)
                .and_then(|target| symlink(if leaves_tree(path, &target) { &from } else { &target }, &to)),
        };
        copied.with_path("copy", &from)?;
    }
    let copied: HashSet<&Path> = kept.iter().map(|(path, _)| path.as_path()).collect();
    for folder in
        kept.iter().filter(|(_, kind)| kind.is_dir()).map(|(path, _)| path.as_path()).chain([Path::new("")])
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
