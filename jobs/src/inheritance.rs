//! What a job's dependencies and its earlier attempts have left for it, where it would not find that by itself.
//!
//! Jobs that run in one checkout see each other's files. A job in a frozen tree is given copies of them before it
//! starts. Where a file cannot be had, the job is told, and is not left to read an older one of that name.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use gpudibs_pool::{Dir, OsText, Result, Timestamp, WithPath, folders, record};

use crate::frozen::{self, FrozenTree};
use crate::results::LeftOnHost;
use crate::{Attempt, Claimant, Inheritance, LeftFiles, OutOfReach, Run, Spec, artifacts, files, git};

/// A file with such an ending is taken for the user's work, and not a job's. So is JSON that git tracks.
const SETTINGS_ENDINGS: [&str; 7] = ["yaml", "yml", "toml", "cfg", "ini", "gin", "lock"];

/// Where the job is about to run.
#[derive(Clone, Copy)]
pub enum Destination<'a> {
    Checkout,
    Snapshot(&'a Path),
    /// On that host without the shared disk.
    Host(&'a str),
}

/// Whether there can be anything to gather.
pub fn is_possible(spec: &Spec) -> bool {
    let has_predecessors = spec.has_dependencies() || spec.attempt > 1;
    spec.inheritance.is_some()
        || (spec.output.is_none() && has_predecessors && (spec.snapshot.is_some() || spec.sync.is_some()))
}

/// `checkout_files` lists the candidates for what a dependency has written into the checkout, from its root.
pub fn gather(
    jobs: &Dir,
    spec: &Spec,
    to: Destination,
    checkout_files: impl FnOnce() -> Vec<PathBuf>,
) -> Result<Inheritance> {
    let mut inheritance = Inheritance::default();
    let Some(root) = code_root(spec).and_then(|root| root.canonicalize().ok()) else {
        return Ok(inheritance);
    };
    let (mut trees, mut in_checkout, mut declared) = (HashSet::new(), Vec::new(), HashSet::new());
    let mut saved = Vec::new();
    for (attempt, run) in predecessors(jobs, spec)? {
        let theirs = attempt.spec()?;
        let workdir = theirs.workdir.path.as_path().canonicalize().unwrap_or_default();
        let Ok(inside) = workdir.strip_prefix(&root) else { continue };
        match &theirs.snapshot {
            _ if run.unshared.is_some() => {
                add_from_host(&mut inheritance, &attempt, &run, inside, to, theirs.job_id != spec.job_id)?
            }
            Some(snapshot) => {
                let tree = snapshot.copy.as_path();
                let is_own = matches!(to, Destination::Snapshot(own) if own == tree);
                if !is_own {
                    saved.extend(saved_artifacts(&attempt, spec, inside, to)?);
                }
                if attempt.is_mine() && !is_own && tree.is_dir() && trees.insert(tree.to_owned()) {
                    inheritance.files.push(output_of(&FrozenTree::around(tree)?)?);
                }
            }
            None if matches!(to, Destination::Checkout) => {}
            None => {
                saved.extend(saved_artifacts(&attempt, spec, inside, to)?);
                let times = attempt.written_at(files::CLAIM).zip(attempt.written_at(files::END));
                in_checkout.extend(times.map(|(start, end)| start..=end));
                let taken = attempt.is_mine().then(|| artifacts::taken_by(&attempt, &theirs)).transpose()?;
                declared.extend(
                    taken.iter().flat_map(|taken| &taken.files).map(|file| inside.join(file.name.as_path())),
                );
            }
        }
    }
    if !in_checkout.is_empty() {
        add_from_checkout(&mut inheritance, &root, &in_checkout, &declared, checkout_files());
    }
    // Where a dependency wrote an artifact, another job may have written since.
    let from_root = |left: &LeftFiles, name: &OsText| left.inside.as_path().join(name.as_path());
    let is_saved: HashSet<PathBuf> =
        saved.iter().flat_map(|left| left.names.iter().map(|name| from_root(left, name))).collect();
    for left in inheritance.files.iter_mut().filter(|left| !left.are_declared) {
        left.names =
            left.names.iter().filter(|name| !is_saved.contains(&from_root(left, name))).cloned().collect();
    }
    inheritance.files.extend(saved);
    inheritance.files.retain(|left| !left.names.is_empty());
    Ok(inheritance)
}

fn code_root(spec: &Spec) -> Option<&Path> {
    let root = spec.snapshot.as_ref().map(|it| &it.original).or(spec.sync.as_ref().map(|it| &it.code_root));
    root.map(OsText::as_path)
}

/// The attempts of its dependencies and then its own, less those that never ran or ran code that was replaced.
fn predecessors(jobs: &Dir, spec: &Spec) -> Result<Vec<(Attempt, Run)>> {
    let own = Attempt::all_of(jobs, &spec.job_id)?;
    // An automatic retry has no dependencies of its own.
    let after = own.first().map_or(Ok(Vec::new()), |first| first.spec()?.dependencies(jobs))?;
    let mut found = Vec::new();
    for attempts in after.iter().map(|it| Attempt::all_of(jobs, &it.job)).chain([Ok(own)]) {
        let attempts = attempts?;
        let first =
            attempts.last().map(Attempt::spec).transpose()?.map_or(1, |last| last.first_with_this_code());
        for attempt in attempts.into_iter().filter(|it| it.id.number >= first && it.id != spec.id()) {
            if let Some(Claimant::Run(run)) = attempt.claimant()? {
                found.push((attempt, run));
            }
        }
    }
    Ok(found)
}

/// The copies that were taken of a dependency's artifacts when it ended.
fn saved_artifacts(
    attempt: &Attempt,
    dependant: &Spec,
    inside: &Path,
    to: Destination,
) -> Result<Option<LeftFiles>> {
    if !attempt.is_mine() || attempt.id.job == dependant.job_id || matches!(to, Destination::Checkout) {
        return Ok(None);
    }
    let folder = attempt.dir.join(files::ARTIFACTS);
    let names =
        folders::files_under(&folder, |_| true)?.into_iter().map(|file| OsText::new(file.name)).collect();
    Ok(Some(LeftFiles {
        folder: OsText::new(folder),
        inside: OsText::new(inside),
        names,
        are_declared: true,
    }))
}

fn output_of(tree: &FrozenTree) -> Result<LeftFiles> {
    let names = tree
        .known_output()?
        .into_iter()
        .filter(|file| folders::stays_inside(&file.name))
        .map(|file| OsText::new(file.name));
    Ok(LeftFiles {
        folder: OsText::new(&tree.root),
        inside: OsText::new(""),
        names: names.collect(),
        are_declared: false,
    })
}

fn add_from_host(
    inheritance: &mut Inheritance,
    attempt: &Attempt,
    run: &Run,
    inside: &Path,
    to: Destination,
    is_dependency: bool,
) -> Result<()> {
    let fetched = attempt.dir.join(files::ARTIFACTS);
    let names = if attempt.is_mine() { folders::files_under(&fetched, |_| true)? } else { Vec::new() };
    let left = attempt
        .is_mine()
        .then(|| record::read::<LeftOnHost>(&attempt.dir, files::LEFT_ON_HOST))
        .transpose()?
        .flatten();
    match left {
        Some(left) if matches!(to, Destination::Host(host) if host == run.host()) => {
            if !inheritance.trees_on_host.contains(&left.root) {
                inheritance.trees_on_host.push(left.root);
            }
            return Ok(());
        }
        Some(LeftOnHost { root, names: mut there }) => {
            let here: HashSet<PathBuf> = names.iter().map(|file| inside.join(&file.name)).collect();
            there.retain(|name| folders::stays_inside(name.as_path()) && !here.contains(name.as_path()));
            inheritance
                .out_of_reach
                .push(OutOfReach { place: format!("{}:{root}", run.host()), names: there });
        }
        None => {}
    }
    let names = names.into_iter().map(|file| OsText::new(file.name)).collect();
    inheritance.files.push(LeftFiles {
        folder: OsText::new(fetched),
        inside: OsText::new(inside),
        names,
        are_declared: is_dependency,
    });
    Ok(())
}

/// The checkout does not show who has written a file. What changed while a dependency ran is taken for its work,
/// unless it is code or settings.
fn add_from_checkout(
    inheritance: &mut Inheritance,
    root: &Path,
    runs: &[RangeInclusive<Timestamp>],
    declared: &HashSet<PathBuf>,
    candidates: Vec<PathBuf>,
) {
    let has_changed = |name: &PathBuf| {
        let about = root.join(name).symlink_metadata().ok().filter(|about| about.is_file() || about.is_dir());
        about.is_some_and(|about| runs.iter().any(|run| run.contains(&Timestamp::of_change(&about))))
    };
    let changed: BTreeSet<PathBuf> =
        candidates.into_iter().chain(declared.iter().cloned()).filter(has_changed).collect();
    let tracked = std::cell::LazyCell::new(|| HashSet::<PathBuf>::from_iter(git::tracked_files(root)));
    let is_the_users = |name: &PathBuf| match name.extension().and_then(|ending| ending.to_str()) {
        _ if declared.contains(name) => false,
        Some("json") => tracked.contains(name),
        ending => frozen::is_source(name) || ending.is_some_and(|ending| SETTINGS_ENDINGS.contains(&ending)),
    };
    let (edited, written): (Vec<_>, Vec<_>) = changed.into_iter().partition(is_the_users);
    inheritance.edited = edited.iter().filter(|name| !frozen::is_source(name)).map(OsText::new).collect();
    let names = written.iter().map(OsText::new).collect();
    inheritance.files.push(LeftFiles {
        folder: OsText::new(root),
        inside: OsText::new(""),
        names,
        are_declared: false,
    });
}

/// The names in the original that a snapshot has a copy of, or lacks. What it links to is up to date anyway.
pub fn not_linked_by(copy: &Path, original: &Path) -> Vec<PathBuf> {
    let (mut names, mut folders) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(original.join(&folder)).into_iter().flatten().flatten() {
            let name = folder.join(entry.file_name());
            match copy.join(&name).symlink_metadata() {
                Ok(about) if about.is_symlink() || name.ends_with(".git") => {}
                Ok(about) if about.is_dir() => folders.push(name),
                _ => names.push(name),
            }
        }
    }
    names
}

/// Puts the files into the job's tree. Returns what the job's user must know.
pub fn apply(inheritance: &Inheritance, tree: &FrozenTree) -> Result<Vec<String>> {
    let mut notes = out_of_reach(inheritance);
    for OutOfReach { names, .. } in &inheritance.out_of_reach {
        names.iter().try_for_each(|name| tree.remove_outdated(name.as_path()))?;
    }
    let others = inheritance
        .trees_on_host
        .iter()
        .map(OsText::as_path)
        .filter(|root| *root != tree.root && root.is_dir());
    let on_host: Vec<LeftFiles> =
        others.map(|root| output_of(&FrozenTree::around(root)?)).collect::<Result<_>>()?;
    for left in on_host.iter().chain(&inheritance.files) {
        for name in left.names.iter().map(OsText::as_path) {
            match tree.inherit(&left.inside.as_path().join(name), &left.folder.as_path().join(name)) {
                // Another job in that tree has removed its temporary file.
                Err(_) if !left.folder.as_path().join(name).exists() => {}
                outcome => outcome?,
            }
        }
    }
    let edited = some_of(&inheritance.edited);
    notes.extend(edited.map(|names| {
        format!(
            "changed while a dependency ran, and read here as at the submit, for want of --artifact: {names}"
        )
    }));
    Ok(notes)
}

/// For a job in the checkout, which is the user's to change. It may not start on an older version of a dependency's
/// artifact. Returns what its user must know of other files.
pub fn check_checkout(inheritance: &Inheritance, spec: &Spec) -> Result<Vec<String>> {
    let (root, mut notes) = (code_root(spec).unwrap_or(Path::new("")), out_of_reach(inheritance));
    for LeftFiles { folder, inside, names, are_declared } in &inheritance.files {
        let is_newer = |name: &&OsText| {
            let written = |folder: &Path| {
                folder.join(name.as_path()).metadata().and_then(|about| about.modified()).ok()
            };
            written(&root.join(inside.as_path())).is_some_and(|here| Some(here) < written(folder.as_path()))
        };
        let Some(newer) = some_of(&Vec::from_iter(names.iter().filter(is_newer).cloned())) else { continue };
        let why = format!("{folder} has a newer {newer}");
        if *are_declared {
            let why = std::io::Error::other(format!("{why}; with --snapshot, the job is given that"));
            return Err(why).with_path("run in", root);
        }
        notes.push(why);
    }
    Ok(notes)
}

fn out_of_reach(inheritance: &Inheritance) -> Vec<String> {
    let note = |OutOfReach { place, names }: &OutOfReach| {
        Some(format!("left in {place}, and not to be had here: {}", some_of(names)?))
    };
    inheritance.out_of_reach.iter().filter_map(note).collect()
}

/// `a, b, c and 4 more`
fn some_of(names: &[OsText]) -> Option<String> {
    let first = Vec::from_iter(names.iter().take(5).map(ToString::to_string)).join(", ");
    match names.len() {
        0 => None,
        1..=5 => Some(first),
        all => Some(format!("{first} and {} more", all - 5)),
    }
}
