//! Finding the jobs that ran at the same time as an attempt, and name one of its artifacts too.
//!
//! Of two such jobs, the one that ends first finds the other by its heartbeat, and leaves it a note before it writes
//! its own record. The other looks for heartbeats first and for notes last, so it finds one or the other. No note can
//! be left for another user's job, which looks among the jobs that ended lately instead.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpudibs_pool::{OsText, Pool, Result, account, record};
use serde::{Deserialize, Serialize};

use super::search::{Found, is_in_output, search};
use crate::{Attempt, AttemptId, Claimant, JobId, Run, files, history, index, privacy};

/// A note of shared paths. It lies in the folder of the attempt that still runs, under the id of the one that ended.
#[derive(Serialize, Deserialize)]
struct Note {
    /// Relative to the workdir of the attempt that still runs.
    names: Vec<OsText>,
}

/// For each of the attempt's files that another job may have written: that job.
pub(super) fn find(
    pool: &Pool,
    attempt: &Attempt,
    own: &BTreeMap<PathBuf, Found>,
) -> Result<HashMap<PathBuf, JobId>> {
    let mut overlaps = HashMap::new();
    let Some(Claimant::Run(run)) = attempt.claimant()?.filter(|_| !own.is_empty()) else {
        return Ok(overlaps);
    };
    let names: HashMap<&Path, &PathBuf> =
        own.iter().map(|(name, found)| (found.real.as_path(), name)).collect();
    for other in contemporaries(pool, &run, own.values().any(others_can_write))? {
        // A job that cannot be read has no patterns that could be compared.
        let Some(spec) = other.spec().ok().filter(|spec| spec.job_id != attempt.id.job) else { continue };
        let patterns = spec.artifacts.iter().filter(|pattern| !is_in_output(pattern));
        let mut note = Note { names: Vec::new() };
        for (theirs, found) in patterns.flat_map(|pattern| search(&spec, other.parent(), pattern).files) {
            if let Some(&mine) = names.get(found.real.as_path()) {
                overlaps.insert(mine.clone(), other.id.job.clone());
                note.names.push(OsText::new(theirs));
            }
        }
        if other.is_mine() && !note.names.is_empty() {
            let notes = other.dir.ensure_child(files::OVERLAP_NOTES, 0o700)?;
            notes.replace_synced_with_mode(
                &attempt.id.to_string(),
                &record::encode(&note),
                privacy::OWNER,
            )?;
        }
    }

    attempt.dir.refresh();
    if let Some(notes) = attempt.dir.child(files::OVERLAP_NOTES)? {
        for other in notes.names()?.iter().filter_map(|name| AttemptId::parse(name)) {
            let names =
                record::read::<Note>(&notes, &other.to_string())?.into_iter().flat_map(|note| note.names);
            overlaps.extend(names.map(|name| (name.0.into(), other.job.clone())));
        }
    }
    Ok(overlaps)
}

fn others_can_write(found: &Found) -> bool {
    let folder = found.real.parent().and_then(|folder| folder.metadata().ok());
    let is_open = |about: &std::fs::Metadata| about.mode() & 0o022 != 0 || about.uid() != account::my_uid();
    is_open(&found.about) || folder.as_ref().is_some_and(is_open)
}

/// The attempts that have run beside this run on the same disk, less those that have left their notes already.
fn contemporaries(pool: &Pool, run: &Run, of_everyone: bool) -> Result<Vec<Attempt>> {
    let me = account::my_name();
    let mut ids = BTreeSet::from_iter(index::attempts(pool, &me)?);
    let jobs = pool.jobs()?;
    for user in
        if of_everyone { pool.users()?.names()? } else { Vec::new() }.iter().filter(|user| **user != me)
    {
        // Another user's folder may be damaged, which must not cost this job its results.
        ids.extend(index::attempts(pool, user).unwrap_or_default());
        let ended = history::ended_since(pool, user, run.started_at).unwrap_or_default();
        ids.extend(ended.iter().filter_map(|job| Some(Attempt::last_of(&jobs, job).ok()??.id)));
    }
    let contemporary = |id: &AttemptId| {
        let mut other = Attempt::open(&jobs, id).ok()??;
        let Claimant::Run(theirs) = other.claimant().ok()?? else { return None };
        let is_accounted_for = match other.end().ok()? {
            _ if other.is_mine() && other.dir.has(files::TAKEN).ok()? => true,
            end => end.is_some_and(|end| end.finished_at < run.started_at),
        };
        other.dir.park();
        (theirs.unshared.is_some() == run.unshared.is_some() && !is_accounted_for).then_some(other)
    };
    Ok(ids.iter().filter_map(contemporary).collect())
}
