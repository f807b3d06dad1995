//! What counts as a job's code, for a snapshot and for a host without the shared disk.

use std::collections::HashSet;
use std::fs::Metadata;
use std::path::{Path, PathBuf};

use gpudibs_jobs::{Spec, ToSync, frozen, git};
use gpudibs_pool::{Pool, WithPath, digest, variables};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::failure::{Failure, Result};

const MOST_FILES: usize = 100_000;

/// A file, a folder or a link.
pub struct Item {
    /// Relative to the root.
    pub path: PathBuf,
    pub about: Metadata,
    /// Whether git tracks the item.
    pub is_tracked: bool,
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

/// Whether a canonical path holds the home folder. Such a folder is no project, even if git keeps its dotfiles.
pub fn holds_home(folder: &Path) -> bool {
    variables::path("HOME")
        .and_then(|home| home.canonicalize().ok())
        .is_some_and(|home| home.starts_with(folder))
}

/// What git tracks, and what is neither tracked nor ignored. Each folder comes before what is in it.
pub fn list(pool: &Pool, root: &Path, rules: &Rules) -> Result<Vec<Item>> {
    let Rules { purpose, advice, .. } = *rules;
    let unreadable = |error: ignore::Error| {
        Failure::failed(format!("cannot make {purpose}: {error}"))
            .hint("put what cannot be read into .gitignore")
    };
    let (filter, mut items) = (Filter::new(pool, root, rules.exclude)?, Vec::new());
    let tracked: HashSet<PathBuf> = git::tracked_files(root).into_iter().collect();
    for entry in walk(root, filter.clone()).skip(1) {
        let entry = entry.map_err(unreadable)?;
        let path = entry.path().strip_prefix(root).unwrap_or(entry.path()).to_owned();
        let about = entry.metadata().ok().filter(|it| it.is_file() || it.is_dir() || it.is_symlink());
        items.extend(about.map(|about| Item { is_tracked: tracked.contains(&path), path, about }));
        if items.len() > MOST_FILES {
            let why = format!("{purpose} of {} would have more than {MOST_FILES} files", root.display());
            return Err(Failure::usage(why).hint(advice));
        }
    }
    add_tracked(&mut items, root, &tracked, &filter);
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

/// Adds the files that are committed although .gitignore matches them, with their folders.
fn add_tracked(items: &mut Vec<Item>, root: &Path, tracked: &HashSet<PathBuf>, filter: &Filter) {
    let mut listed: HashSet<PathBuf> = items.iter().map(|item| item.path.clone()).collect();
    // Such a file is there only to make git keep an ignored folder, which must stay the original.
    let is_placeholder =
        |name: &Path| [".gitkeep", ".keep", ".gitignore"].iter().any(|known| name.ends_with(known));
    for name in tracked.iter().filter(|name| !is_placeholder(name)) {
        let item = |path: &Path| {
            let about =
                root.join(path).symlink_metadata().ok().filter(|about| about.is_dir() == (path != name))?;
            filter.admits(&root.join(path), about.is_dir()).then(|| Item {
                path: path.into(),
                about,
                is_tracked: true,
            })
        };
        let unlisted =
            name.ancestors().take_while(|path| path.file_name().is_some() && !listed.contains(*path));
        let more: Vec<Item> = unlisted.map(item).collect::<Option<_>>().unwrap_or_default();
        listed.extend(more.iter().map(|item| item.path.clone()));
        items.extend(more);
    }
    items.sort_by(|a, b| a.path.cmp(&b.path));
}

/// The files that are ignored, in folders that are not.
pub fn ignored_files(root: &Path, items: &[Item]) -> Result<Vec<Item>> {
    let (listed, mut ignored): (HashSet<&Path>, _) =
        (items.iter().map(|item| item.path.as_path()).collect(), Vec::new());
    for folder in
        items.iter().filter(|item| item.about.is_dir()).map(|item| item.path.as_path()).chain([Path::new("")])
    {
        for entry in std::fs::read_dir(root.join(folder)).with_path("list", root.join(folder))?.flatten() {
            let path = folder.join(entry.file_name());
            let is_ignored = !listed.contains(path.as_path()) && !path.ends_with(".git");
            let about = is_ignored.then(|| entry.metadata().ok()).flatten().filter(Metadata::is_file);
            ignored.extend(about.map(|about| Item { path, about, is_tracked: false }));
        }
    }
    Ok(ignored)
}

/// Patterns as in .gitignore, from a key of `pool.toml`.
pub fn patterns(root: &Path, key: &str, lines: &[String]) -> Result<Gitignore> {
    let mut patterns = GitignoreBuilder::new(root);
    let built = lines
        .iter()
        .try_for_each(|line| patterns.add_line(None, line.trim()).map(drop))
        .and_then(|()| patterns.build());
    built.map_err(|error| Failure::usage(format!("{key} in pool.toml is wrong: {error}")))
}

/// What is no code, whatever git says.
#[derive(Clone)]
struct Filter {
    excluded: Gitignore,
    pool: Option<PathBuf>,
}

impl Filter {
    fn new(pool: &Pool, root: &Path, exclude: &[String]) -> Result<Filter> {
        Ok(Filter {
            excluded: patterns(root, "sync.exclude", exclude)?,
            pool: pool.path().canonicalize().ok(),
        })
    }

    fn admits(&self, path: &Path, is_folder: bool) -> bool {
        let is_the_pool = || path.join("locks").exists() && path.canonicalize().ok() == self.pool;
        let holds_no_code = || path.ends_with("__pycache__") || frozen::is_environment(path) || is_the_pool();
        !(path.ends_with(".git")
            || self.excluded.matched(path, is_folder).is_ignore()
            || (is_folder && holds_no_code()))
    }
}

fn walk(root: &Path, filter: Filter) -> ignore::Walk {
    let mut walk = ignore::WalkBuilder::new(root);
    walk.hidden(false).ignore(false).require_git(false).parents(false);
    walk.filter_entry(move |entry| {
        entry.depth() == 0 || filter.admits(entry.path(), entry.file_type().is_some_and(|kind| kind.is_dir()))
    });
    walk.build()
}

/// The name by which a host ties the job to its version of the code.
pub fn pin_of(spec: &Spec) -> Option<String> {
    code_of(spec).ok().map(|(root, _)| pin(spec, &root))
}

pub fn pin(spec: &Spec, root: &Path) -> String {
    let push = spec.sync.as_ref().map_or(spec.job_id.as_str(), |sync| &sync.push);
    digest(format!("{push} {}", root.display()).as_bytes())
}

/// The code's root, and the way from there to the workdir.
pub fn code_of(spec: &Spec) -> Result<(PathBuf, PathBuf)> {
    let recorded = |sync: &ToSync| Ok((sync.code_root.as_path().into(), sync.inside.as_path().into()));
    spec.sync.as_ref().map_or_else(|| locate(spec.workdir.path.as_path()), recorded)
}
