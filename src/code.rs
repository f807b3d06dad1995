//! What counts as a job's code, for a snapshot and for a host without the shared disk.

use std::fs::Metadata;
use std::path::{Path, PathBuf};

use gpudibs_pool::{Pool, WithPath, variables};
use ignore::gitignore::GitignoreBuilder;

use crate::failure::{Failure, Result};

const MOST_FILES: usize = 100_000;

/// A file, a folder or a link.
pub struct Item {
    /// Relative to the root.
    pub path: PathBuf,
    pub about: Metadata,
}

pub struct Rules<'a> {
    /// Such as "a snapshot".
    pub purpose: &'a str,
    pub most_mb: u64,
    /// Patterns beside those in .gitignore.
    pub exclude: &'a [String],
    /// What to do if there is too much.
    pub advice: &'a str,
}

/// The root, which is the workdir's git checkout or else the workdir, and the way from there to the workdir.
pub fn locate(workdir: &Path) -> Result<(PathBuf, PathBuf)> {
    let real = workdir.canonicalize().with_path("find", workdir)?;
    let root = real
        .ancestors()
        .take_while(|folder| !holds_home(folder))
        .find(|folder| folder.join(".git").exists())
        .unwrap_or(&real);
    let inside = real.strip_prefix(root).unwrap_or(Path::new(""));
    // The links in a copy must work on the hosts, which know the path as the user gave it.
    let as_given = workdir
        .ancestors()
        .nth(inside.components().count())
        .filter(|folder| folder.canonicalize().is_ok_and(|folder| folder == root));
    Ok((as_given.unwrap_or(root).into(), inside.into()))
}

/// Of a real path. Such a folder is no project, even if git keeps its dotfiles.
pub fn holds_home(folder: &Path) -> bool {
    variables::path("HOME")
        .and_then(|home| home.canonicalize().ok())
        .is_some_and(|home| home.starts_with(folder))
}

/// Each folder comes before what is in it.
pub fn list(pool: &Pool, root: &Path, rules: &Rules) -> Result<Vec<Item>> {
    let Rules { purpose, advice, .. } = *rules;
    let unreadable = |error: ignore::Error| {
        Failure::failed(format!("cannot make {purpose}: {error}"))
            .hint("put what cannot be read into .gitignore")
    };
    let mut items = Vec::new();
    for entry in walk(pool, root, rules.exclude)?.skip(1) {
        let entry = entry.map_err(unreadable)?;
        let path = entry.path().strip_prefix(root).unwrap_or(entry.path()).to_owned();
        let about = entry.metadata().ok().filter(|it| it.is_file() || it.is_dir() || it.is_symlink());
        items.extend(about.map(|about| Item { path, about }));
        if items.len() > MOST_FILES {
            let why = format!("{purpose} of {} would have more than {MOST_FILES} files", root.display());
            return Err(Failure::usage(why).hint(advice));
        }
    }
    let files = items.iter().filter(|item| item.about.is_file());
    let mut sizes = Vec::from_iter(files.map(|item| (item.about.len(), &item.path)));
    let total: u64 = sizes.iter().map(|(size, _)| size).sum();
    if total <= rules.most_mb.saturating_mul(1 << 20) {
        return Ok(items);
    }
    sizes.sort_by(|a, b| b.cmp(a));
    let largest = sizes
        .iter()
        .take(5)
        .map(|(size, path)| format!("{:>6} MB  {}", size.div_ceil(1 << 20), path.display()));
    let why = format!(
        "{purpose} of {} would take {} MB, and the limit is {} MB; the largest files are",
        root.display(),
        total.div_ceil(1 << 20),
        rules.most_mb
    );
    Err(Failure::usage(why).details(largest.collect()).hint(advice))
}

fn walk(pool: &Pool, root: &Path, exclude: &[String]) -> Result<ignore::Walk> {
    let mut patterns = GitignoreBuilder::new(root);
    let excluded = exclude
        .iter()
        .try_for_each(|line| patterns.add_line(None, line.trim()).map(drop))
        .and_then(|()| patterns.build())
        .map_err(|error| Failure::usage(format!("sync.exclude in pool.toml is wrong: {error}")))?;
    let pool = pool.path().canonicalize().ok();
    let is_no_code = move |folder: &Path| {
        [".git", "__pycache__"].iter().any(|name| folder.ends_with(name))
            || ["pyvenv.cfg", "conda-meta"].iter().any(|mark| folder.join(mark).exists())
            || (folder.join("locks").exists() && folder.canonicalize().ok() == pool)
    };
    let mut walk = ignore::WalkBuilder::new(root);
    walk.hidden(false).ignore(false).require_git(false).parents(false).sort_by_file_name(Ord::cmp);
    walk.filter_entry(move |entry| {
        let (path, is_folder) = (entry.path(), entry.file_type().is_some_and(|kind| kind.is_dir()));
        entry.depth() == 0
            || !(excluded.matched(path, is_folder).is_ignore() || (is_folder && is_no_code(path)))
    });
    Ok(walk.build())
}
