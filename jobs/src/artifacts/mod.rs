//! Taking an attempt's artifacts when it ends, before another job can write to the same paths.
//!
//! A file is the attempt's if its inode, size or change time has moved since the attempt began, and no other job
//! that ran at the same time names it too. Small ones are copied into `artifacts/`. Larger ones stay where they
//! are, with a record by which a later change is noticed.

mod overlap;
mod search;

pub use search::{is_in_output, matches};

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpudibs_pool::folders::{self, IfChanging};
use gpudibs_pool::{OsText, Pool, Result, Timestamp, WithPath, digest, record};
use serde::{Deserialize, Serialize};

use self::search::{Found, search};
use crate::{Attempt, JobId, Spec, files, privacy};

/// The most that is copied for one attempt, the smallest files first. The next job waits for it.
const COPIED_BYTES: u64 = 100 << 20;
const COPIED_FILES: usize = 1000;
/// The most files that a record lists.
const MOST_FILES: usize = 50_000;
/// Two changes this close together can leave a file with the same change time.
const FINE_TICK: Duration = Duration::from_millis(11);
const COARSE_TICK: Duration = Duration::from_secs(1);

/// `artifacts.json`: the record of an attempt's artifacts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Taken {
    pub files: Vec<Artifact>,
    /// The patterns that name no file of this attempt, each with why.
    pub unmatched: BTreeMap<String, String>,
    /// Messages about files that a pattern names but that cannot be taken.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Artifact {
    /// Relative to the workdir.
    pub name: OsText,
    pub size: u64,
    pub changed_at: Timestamp,
    pub is_copied: bool,
    /// A job that ran at the same time, and may have written it. Then it is credited to neither.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overlaps: Option<JobId>,
}

impl Artifact {
    /// Whether the file in the workdir is still as the attempt left it.
    pub fn is_unchanged(&self, about: &Metadata) -> bool {
        about.len() == self.size && Timestamp::of_change(about) == self.changed_at
    }
}

/// Notes what the patterns match before the attempt's command runs.
pub fn note_baseline(attempt: &Attempt, spec: &Spec) -> Result<()> {
    let (mut digests, mut pause) = (String::new(), Duration::ZERO);
    for pattern in spec.artifacts.iter().filter(|pattern| !is_in_output(pattern)) {
        for (name, Found { about, .. }) in search(spec, attempt.parent(), pattern).files {
            digests += &format!("{}\n", state_of(&name, &about));
            let tick = if about.ctime_nsec() == 0 { COARSE_TICK } else { FINE_TICK };
            pause = pause.max(tick.saturating_sub(Timestamp::of_change(&about).age()));
        }
    }
    std::thread::sleep(pause);
    attempt.dir.replace_synced_with_mode(files::BASELINE, digests.as_bytes(), privacy::OWNER)
}

fn state_of(name: &Path, about: &Metadata) -> String {
    digest(format!("{name:?} {:?}", (about.ino(), about.len(), about.ctime(), about.ctime_nsec())).as_bytes())
}

/// Takes the artifacts of an attempt whose processes are gone. Safe to repeat. If that was a while ago,
/// `ended_at` keeps later changes from counting.
pub fn take(pool: &Pool, attempt: &Attempt, spec: &Spec, ended_at: Option<Timestamp>) -> Result<()> {
    if spec.artifacts.is_empty() || attempt.dir.has(files::TAKEN)? {
        return Ok(());
    }
    let Some(baseline) = attempt.dir.read(files::BASELINE, 1 << 30)? else { return Ok(()) };
    let baseline: HashSet<&[u8]> = baseline.split(|&byte| byte == b'\n').collect();
    let (mut taken, own) = find(attempt, spec, |name, about| {
        !baseline.contains(state_of(name, about).as_bytes())
            && ended_at.is_none_or(|end| Timestamp::of_change(about) <= end)
    });
    copy_the_small(attempt, &mut taken, &own);

    // A job that starts after this look cannot have written what has been copied by now.
    let overlaps = overlap::find(pool, attempt, &own)?;
    for artifact in &mut taken.files {
        artifact.overlaps = overlaps.get(artifact.name.as_path()).cloned();
        if artifact.overlaps.is_some() && artifact.is_copied {
            let copy = attempt.dir.join(files::ARTIFACTS).join(artifact.name.as_path());
            let apart =
                attempt.dir.ensure_child(files::OVERLAPPED, 0o700)?.path().join(artifact.name.as_path());
            let moved =
                apart.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::rename(copy, &apart));
            moved.with_path("write", &apart)?;
        }
    }
    attempt.dir.publish_once(files::TAKEN, &record::encode(&taken), privacy::OWNER).map(drop)
}

/// Lists the files for which `is_own` holds, with none copied yet.
fn find(
    attempt: &Attempt,
    spec: &Spec,
    is_own: impl Fn(&Path, &Metadata) -> bool,
) -> (Taken, BTreeMap<PathBuf, Found>) {
    let (mut taken, mut own) = (Taken::default(), BTreeMap::new());
    for pattern in &spec.artifacts {
        let mut matched = search(spec, attempt.parent(), pattern);
        let why = if matched.files.is_empty() {
            "no file matches"
        } else {
            "what matches was not written while the job ran"
        };
        matched.files.retain(|name, found| is_in_output(pattern) || is_own(name, &found.about));
        if matched.files.is_empty() && matched.problems.is_empty() {
            taken.unmatched.insert(pattern.clone(), why.into());
        }
        taken.problems.extend(matched.problems.into_iter().take(100));
        own.extend(matched.files.into_iter().filter(|_| !is_in_output(pattern)));
    }
    if own.len() > MOST_FILES {
        taken.problems.push(format!(
            "all but {MOST_FILES} of its {} artifacts; write them into $GPUDIBS_OUTPUT",
            own.len()
        ));
    }
    let artifact = |(name, found): (&PathBuf, &Found)| Artifact {
        name: OsText::new(name),
        size: found.about.len(),
        changed_at: Timestamp::of_change(&found.about),
        is_copied: false,
        overlaps: None,
    };
    taken.files = own.iter().take(MOST_FILES).map(artifact).collect();
    (taken, own)
}

/// A file that cannot be copied, as on a full disk, is left in place like a large one.
fn copy_the_small(attempt: &Attempt, taken: &mut Taken, own: &BTreeMap<PathBuf, Found>) {
    let mut by_size = Vec::from_iter(&mut taken.files);
    by_size.sort_by_key(|artifact| artifact.size);
    let mut room = COPIED_BYTES;
    for artifact in by_size.into_iter().take(COPIED_FILES) {
        let Some(left) = room.checked_sub(artifact.size) else { break };
        let copy = || {
            let source = File::open(&own.get(artifact.name.as_path())?.real).ok()?;
            source.metadata().ok().filter(|about| artifact.is_unchanged(about))?;
            let folder = attempt.dir.ensure_child(files::ARTIFACTS, 0o700).ok()?;
            folders::copy_file(&source, &folder.path().join(artifact.name.as_path()), IfChanging::Fail).ok()
        };
        (artifact.is_copied, room) = (copy().is_some(), left);
    }
}

/// The record of an attempt that has run and ended. One that lacks it, as after `clean-locks --force` or from an
/// earlier release, has the files that were last changed between its claim and its end.
pub fn taken_by(attempt: &Attempt, spec: &Spec) -> Result<Taken> {
    if let Some(taken) = record::read_final(&attempt.dir, files::TAKEN)? {
        return Ok(taken);
    }
    let run = attempt.written_at(files::CLAIM).zip(attempt.written_at(files::END));
    let is_own = |_: &Path, about: &Metadata| {
        run.is_some_and(|(start, end)| (start..=end).contains(&Timestamp::of_change(about)))
    };
    Ok(find(attempt, spec, is_own).0)
}
