//! Refusing a sweep whose jobs could write to one artifact path at the same time.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;

use gpudibs_jobs::{Spec, artifacts};

use crate::failure::{Failure, Result};

/// Each pattern is matched against this many of the first. Equal patterns are found among all.
const MOST_COMPARED: usize = 200;

/// The artifact patterns of the jobs so far, as whole paths, each with its sweep.
#[derive(Default)]
pub struct ArtifactPaths {
    all: HashSet<(String, PathBuf)>,
    first: Vec<(String, glob::Pattern)>,
}

impl ArtifactPaths {
    pub fn add(&mut self, spec: &Spec) -> Result<()> {
        let Some(sweep) = &spec.sweep else { return Ok(()) };
        let is_shared =
            |pattern: &&String| !artifacts::is_in_output(pattern) && !pattern.contains("{gpudibs.id}");
        let (mut paths, mut patterns) = (BTreeSet::new(), Vec::new());
        for typed in spec.artifacts.iter().filter(is_shared) {
            let path: PathBuf = spec.workdir.path.as_path().join(typed).components().collect();
            let pattern = glob::Pattern::new(&path.to_string_lossy()).ok();
            let meets = |(theirs, other): &(String, glob::Pattern)| {
                theirs == sweep
                    && pattern.as_ref().is_some_and(|own| covers(own, other) || covers(other, own))
            };
            if self.all.contains(&(sweep.clone(), path.clone())) || self.first.iter().any(meets) {
                return Err(Failure::usage(format!("several jobs of the sweep could write the artifact {typed} at the same time"))
                    .hint("have them write into {gpudibs.output}, put {gpudibs.id} or every {KEY} into the path with no wildcard beside it, or add --max-running 1"));
            }
            paths.insert((sweep.clone(), path));
            patterns.extend(pattern.map(|pattern| (sweep.clone(), pattern)));
        }
        self.all.extend(paths);
        self.first.extend(patterns);
        self.first.truncate(MOST_COMPARED);
        Ok(())
    }
}

/// Whether a pattern matches the other's text, as `run1*` does `run10*`.
fn covers(pattern: &glob::Pattern, other: &glob::Pattern) -> bool {
    pattern.matches_with(
        other.as_str(),
        glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() },
    )
}
