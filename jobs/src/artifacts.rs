//! Finding the files that a job's `--artifact` patterns name.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};

#[derive(Default)]
pub struct Artifacts {
    /// Each file's real path, by its name relative to the workdir.
    pub files: BTreeMap<PathBuf, PathBuf>,
    /// The patterns that name nothing, and what cannot be had.
    pub missing: Vec<String>,
}

pub struct Search<'a> {
    pub workdir: &'a Path,
    /// The folder to which a copy of the code links for what it lacks. No other link is followed out.
    pub original: &'a Path,
    /// A folder of earlier results, which are not gathered again.
    pub except: Option<&'a Path>,
}

impl Search<'_> {
    pub fn find(&self, patterns: &[String]) -> Artifacts {
        let homes: Vec<PathBuf> =
            [self.workdir, self.original].iter().filter_map(|home| home.canonicalize().ok()).collect();
        let except = self.except.and_then(|folder| folder.canonicalize().ok());
        let except = except.filter(|folder| !homes.iter().any(|home| home.starts_with(folder)));
        let mut artifacts = Artifacts::default();
        for pattern in patterns {
            if !self.add(pattern, &homes, except.as_deref(), &mut artifacts) {
                artifacts.missing.push(pattern.clone());
            }
        }
        artifacts
    }

    /// Returns whether the pattern names anything.
    fn add(
        &self,
        pattern: &str,
        homes: &[PathBuf],
        except: Option<&Path>,
        artifacts: &mut Artifacts,
    ) -> bool {
        let whole = format!("{}/{pattern}", glob::Pattern::escape(&self.workdir.to_string_lossy()));
        let mut paths: Vec<PathBuf> = matches(&whole).into_iter().flatten().collect();
        let (mut found, mut entered) = (false, HashSet::new());
        while let Some(path) = paths.pop() {
            let (Ok(name), Ok(real)) = (path.strip_prefix(self.workdir), path.canonicalize()) else {
                continue;
            };
            if name.components().any(|part| part == Component::ParentDir)
                || except.is_some_and(|folder| real.starts_with(folder))
            {
                continue;
            }
            let is_inside = homes.iter().any(|home| real.starts_with(home));
            found |= real.is_file() || !is_inside;
            let outcome = if !is_inside {
                artifacts.missing.push(format!("{}, which leads outside the workdir", name.display()));
                continue;
            } else if real.is_file() {
                File::open(&real).map(|_| drop(artifacts.files.insert(name.components().collect(), real)))
            } else if real.is_dir() && entered.insert(real) {
                fs::read_dir(&path).map(|entries| paths.extend(entries.flatten().map(|entry| entry.path())))
            } else {
                continue;
            };
            artifacts.missing.extend(outcome.err().map(|error| format!("{}: {error}", name.display())));
        }
        found
    }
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
