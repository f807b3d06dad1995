//! Finding the files that a job's `--artifact` patterns name.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, Metadata};
use std::path::{Component, Path, PathBuf};

use gpudibs_pool::folders;

use crate::placeholders::{self, Medium};
use crate::{AttemptId, Spec, files};

/// What one pattern names.
#[derive(Default)]
pub(super) struct Matched {
    /// By their names, relative to the workdir.
    pub files: BTreeMap<PathBuf, Found>,
    /// Messages about files that the pattern names but that cannot be taken.
    pub problems: Vec<String>,
}

pub(super) struct Found {
    pub real: PathBuf,
    pub about: Metadata,
}

/// Whether the pattern names files in the job's own folder for results, and not in its workdir.
pub fn is_in_output(pattern: &str) -> bool {
    pattern.starts_with("{gpudibs.output}")
}

/// The files that a job's pattern names now. No link is followed out of the workdir, or of the original to which a
/// copy of the code links for what it lacks.
pub(super) fn search(spec: &Spec, jobs: &Path, pattern: &str) -> Matched {
    let (output, in_output) = (spec.output_dir(jobs), is_in_output(pattern));
    let filled = placeholders::fill(pattern.as_ref(), &placeholders::of_job(spec, jobs), Medium::Pattern);
    let filled = filled.map_or(pattern.into(), |filled| filled.to_string_lossy().into_owned());
    let start = if in_output { &output } else { spec.run_dir().as_path() };
    let whole = match in_output {
        true => filled,
        false => format!("{}/{filled}", glob::Pattern::escape(&start.to_string_lossy())),
    };
    let roots = spec.snapshot.iter().flat_map(|it| [it.copy.as_path(), spec.workdir.path.as_path()]);
    let homes: Vec<PathBuf> = roots.chain([start]).filter_map(|home| home.canonicalize().ok()).collect();

    folders::refresh_parents(Path::new(&whole));
    let mut paths: Vec<PathBuf> = matches(&whole).into_iter().flatten().collect();
    let (mut matched, mut entered) = (Matched::default(), HashSet::new());
    while let Some(path) = paths.pop() {
        let (Ok(name), Ok(real)) = (path.strip_prefix(start), path.canonicalize()) else { continue };
        if name.components().any(|part| part == Component::ParentDir) || is_in_a_job_folder(start, name) {
            continue;
        }
        let looked = if !homes.iter().any(|home| real.starts_with(home)) {
            matched.problems.push(format!("{}, which leads outside the workdir", name.display()));
            continue;
        } else if real.is_file() {
            // Only opening a file makes NFS fetch its size and times anew.
            let about = File::open(&real).and_then(|file| file.metadata());
            about.map(|about| drop(matched.files.insert(name.components().collect(), Found { real, about })))
        } else if real.is_dir() && entered.insert(real) {
            fs::read_dir(&path).map(|entries| paths.extend(entries.flatten().map(|entry| entry.path())))
        } else {
            continue;
        };
        matched.problems.extend(looked.err().map(|error| format!("{}: {error}", name.display())));
    }
    matched
}

/// A pool or a harvest inside the workdir holds the results of other jobs.
fn is_in_a_job_folder(workdir: &Path, name: &Path) -> bool {
    name.ancestors().any(|folder| {
        let is_an_id = folder.file_name().and_then(|name| AttemptId::parse(name.to_str()?)).is_some();
        is_an_id && workdir.join(folder).join(files::SPEC).exists()
    })
}

/// The paths that a pattern matches, as a shell with `globstar` would have it.
pub fn matches(pattern: &str) -> Result<impl Iterator<Item = PathBuf> + use<>, glob::PatternError> {
    // A last `**` would match only folders.
    let whole = if pattern.ends_with("**") { format!("{pattern}/*") } else { pattern.into() };
    let names_hidden = pattern.split('/').any(|part| part.starts_with('.') && part.contains(['*', '?', '[']));
    let options =
        glob::MatchOptions { require_literal_leading_dot: !names_hidden, ..glob::MatchOptions::new() };
    Ok(glob::glob_with(&whole, options)?.flatten())
}
