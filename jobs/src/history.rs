//! Each user's index of ended jobs, so that no everyday command has to list all of `jobs/`.
//!
//! | under `users/<user>/` | an empty file for |
//! |---|---|
//! | `recent/<time>+<job>` | each job that ended lately |
//! | `older/<two digits>/<job>` | each of the others, by the start of its hex part |
//! | `older/newest/<job>` | the job among those that was submitted last |
//! | `older/names/<name>` | each of their names that could be taken for a hex part |
//!
//! A job's entry only ever moves from its heartbeat in `active/` to `recent/`, and from there to `older/`. So a reader
//! who looks in that order finds it.

use std::collections::HashSet;

use gpudibs_pool::{Dir, Pool, Result, Timestamp, account};

use crate::JobId;

const RECENT: &str = "recent";
const OLDER: &str = "older";
const NEWEST: &str = "newest";
const NAMES: &str = "names";
/// `recent/` has at least this many of the latest ends.
pub const RECENT_KEPT: usize = 200;

/// Adds an ended job to `recent/`. `spare` is an empty file that can be renamed to become the entry.
pub(crate) fn enter(
    pool: &Pool,
    job: &JobId,
    ended_at: Timestamp,
    spare: Option<(&Dir, &str)>,
) -> Result<()> {
    let (recent, name) = (pool.my_cached_folder(RECENT)?, format!("{:017}+{job}", ended_at.micros()));
    if spare.is_none_or(|(folder, file)| folder.rename(file, &recent, &name).is_err()) {
        recent.touch(&name)?;
        spare.map_or(Ok(()), |(folder, file)| folder.remove(file))?;
    }
    // One job in 64 tidies up. If it fails to, another will.
    if job.short() < "04" {
        // Entries that could not be moved to `older/` stay in `recent/`, where they are still found.
        let _ = pool.my_folder(RECENT).and_then(|recent| age(pool, &recent));
    }
    Ok(())
}

/// A user's jobs that ended last, the latest first.
pub fn recent(pool: &Pool, user: &str) -> Result<Vec<JobId>> {
    let entries = pool.user_folder(user, RECENT)?.map(|dir| entries(&dir)).transpose()?.unwrap_or_default();
    let mut seen = HashSet::new();
    Ok(entries.into_iter().map(|(_, job)| job).filter(|job| seen.insert(job.clone())).collect())
}

/// Those of a user's recent jobs that ended at that time or later.
pub fn ended_since(pool: &Pool, user: &str, time: Timestamp) -> Result<Vec<JobId>> {
    let entries = pool.user_folder(user, RECENT)?.map(|dir| entries(&dir)).transpose()?.unwrap_or_default();
    let earliest = format!("{:017}", time.micros());
    Ok(entries.into_iter().take_while(|(name, _)| *name >= earliest).map(|(_, job)| job).collect())
}

/// The caller's older jobs whose hex part begins with `start`, which must have two digits or more.
pub fn older_with_hex(pool: &Pool, start: &str) -> Result<Vec<JobId>> {
    Ok(older(pool, &start[..2])?.into_iter().filter(|job| job.short().starts_with(start)).collect())
}

/// Whether one of the caller's older jobs may have this name, which is all hex digits.
pub fn older_may_be_named(pool: &Pool, name: &str) -> Result<bool> {
    let older = pool.user_folder(&account::my_name(), OLDER)?;
    older.map(|older| older.child(NAMES)).transpose()?.flatten().map_or(Ok(false), |names| names.has(name))
}

/// The latest submission among the caller's jobs in `older/`.
pub fn newest_of_older(pool: &Pool) -> Result<Option<JobId>> {
    Ok(older(pool, NEWEST)?.into_iter().max())
}

/// Removes the entries of jobs that have been deleted.
pub fn forget(pool: &Pool, jobs: &[JobId]) -> Result<()> {
    let (recent, gone): (_, HashSet<_>) = (pool.my_folder(RECENT)?, jobs.iter().collect());
    entries(&recent)?
        .iter()
        .filter(|(_, job)| gone.contains(job))
        .try_for_each(|(name, _)| recent.remove(name))?;
    let Some(older) = pool.user_folder(&account::my_name(), OLDER)? else { return Ok(()) };
    jobs.iter().try_for_each(|job| {
        older.child(&job.short()[..2])?.map_or(Ok(()), |shard| shard.remove(job.as_str()))
    })
}

fn age(pool: &Pool, recent: &Dir) -> Result<()> {
    let surplus: Vec<_> = entries(recent)?.into_iter().skip(RECENT_KEPT).collect();
    let Some(newest) = surplus.iter().map(|(_, job)| job).max() else { return Ok(()) };
    let older = pool.my_folder(OLDER)?;
    let marks = older.ensure_child(NEWEST, 0o755)?;
    marks.touch(newest.as_str())?;
    marks
        .names()?
        .iter()
        .filter(|name| name.as_str() < newest.as_str())
        .try_for_each(|name| marks.remove(name))?;
    surplus.iter().try_for_each(|(name, job)| {
        if job.name().bytes().all(|byte| byte.is_ascii_hexdigit()) {
            older.ensure_child(NAMES, 0o755)?.touch(job.name())?;
        }
        recent.rename(name, &older.ensure_child(&job.short()[..2], 0o755)?, job.as_str())
    })
}

/// The jobs in `recent/`, the latest first, each with its file's name.
fn entries(recent: &Dir) -> Result<Vec<(String, JobId)>> {
    let parse = |name: String| JobId::parse(name.split_once('+')?.1).map(|job| (name, job));
    let mut entries: Vec<_> = recent.names()?.into_iter().filter_map(parse).collect();
    entries.sort_by(|a, b| b.cmp(a));
    Ok(entries)
}

fn older(pool: &Pool, folder: &str) -> Result<Vec<JobId>> {
    let folder =
        pool.user_folder(&account::my_name(), OLDER)?.map(|older| older.child(folder)).transpose()?;
    let names = folder.flatten().map(|folder| folder.names()).transpose()?.unwrap_or_default();
    Ok(names.iter().filter_map(|name| JobId::parse(name)).collect())
}
