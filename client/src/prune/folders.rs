//! Deleting jobs' folders, and what must stay because another job needs it.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use gpudibs_jobs::{Attempt, AttemptId, Batch, JobId, JobOutcome, Tickets, Waitlist, files, index};
use gpudibs_pool::{DRAFT_PREFIX, Dir, Pool, Timestamp, WithPath, account, folders, random_hex, record};

use crate::failure::Result;
use crate::job::Job;

/// A draft of a job's folder that is older than this was left by a crash.
pub const OLDEST_DRAFT: Duration = Duration::from_secs(86_400);
const BEING_DELETED: &str = ".old-";

/// The jobs that anyone's waiting jobs depend on. One's own count until they have ended, since a job is given what
/// its dependencies have left as it starts.
pub fn awaited(pool: &Pool, mine: &[Job]) -> Result<BTreeSet<JobId>> {
    let (jobs, mut awaited, mut lists) = (pool.jobs()?, BTreeSet::new(), BTreeSet::new());
    for spec in mine.iter().filter(|job| !job.is_finished()).map(|job| &job.spec) {
        let is_new = spec.after_list.as_ref().is_some_and(|list| lists.insert(&list.id));
        let after = if is_new { spec.dependencies(&jobs)? } else { spec.after.clone() };
        awaited.extend(after.into_iter().map(|dependency| dependency.job));
    }
    for user in pool.users()?.names()? {
        let Waitlist { entries, damaged, .. } = Waitlist::read(pool, &user);
        awaited.extend(
            entries.into_iter().flat_map(|entry| entry.ticket.after).map(|dependency| dependency.job),
        );
        if let Ok(Some(tickets)) = Tickets::of(pool, &user) {
            let texts = damaged.keys().flat_map(|name| record::mentions(&tickets.dir, name));
            awaited.extend(texts.filter_map(|text| JobId::parse(&text)));
        }
    }
    Ok(awaited)
}

/// A job that is damaged or of a later format stays, and so must its snapshot, batch and helper.
pub fn named_by_unread_jobs(folder: &Dir, read: &[Job]) -> Result<BTreeSet<String>> {
    let read: BTreeSet<&JobId> = read.iter().map(Job::id).collect();
    let mut names = BTreeSet::new();
    for id in folder.names()?.iter().filter_map(|name| AttemptId::parse(name)) {
        if !read.contains(&id.job)
            && is_mine(folder, &id)?
            && let Ok(Some(attempt)) = Attempt::open(folder, &id)
        {
            names.extend(
                [files::SPEC, files::CLAIM].iter().flat_map(|file| record::mentions(&attempt.dir, file)),
            );
        }
    }
    Ok(names)
}

fn is_mine(folder: &Dir, id: &AttemptId) -> Result<bool> {
    Ok(folder.stat(&id.to_string())?.is_some_and(|stat| stat.uid == account::my_uid()))
}

/// Moving the first attempt away makes the whole job vanish in one step. Returns false, having moved
/// it back, if someone is at work on the job after all.
pub fn remove(pool: &Pool, folder: &Dir, job: &Job, attempts: &[Attempt]) -> Result<bool> {
    let is_in_use = || -> Result<bool> {
        let has_heartbeat =
            index::attempts(pool, &account::my_name())?.iter().any(|attempt| attempt.job == *job.id());
        Ok(has_heartbeat
            || job.attempt.next_id(&pool.jobs()?)?.1
            || Tickets::mine(pool)?.has(&job.attempt.id)?)
    };
    let outcome = if is_in_use()? { None } else { JobOutcome::of(attempts)? };
    let Some(outcome) = outcome else { return Ok(false) };
    record_outcome(pool, job, &outcome)?;
    let being_deleted = format!("{BEING_DELETED}{}", random_hex());
    folder.rename(job.id().as_str(), folder, &being_deleted)?;
    if is_in_use()? {
        folder.rename(&being_deleted, folder, job.id().as_str())?;
        return Ok(false);
    }
    let later = attempts.iter().skip(1).map(|attempt| attempt.id.to_string());
    later.chain([being_deleted]).try_for_each(|name| folders::remove_tree(&folder.join(&name)))?;
    Ok(true)
}

fn record_outcome(pool: &Pool, job: &Job, outcome: &JobOutcome) -> gpudibs_pool::Result<()> {
    outcome.write(pool)?;
    // The batch must record the prune, or the job file would submit the job again.
    let batch = job
        .spec
        .batch
        .as_ref()
        .map_or(Ok(None), |batch| Batch::open(pool, &account::my_name(), &batch.id))?;
    batch.map_or(Ok(()), |batch| batch.note_pruned(job.id()))
}

/// A job's outcome is recorded before its folder goes. On a full disk, this makes room for that: it deletes the files
/// of a job that is about to go, but for those that say what the job was and how it ended.
pub fn make_room(job: &Job) -> Result<()> {
    let mut names = vec![files::STDOUT, files::STDERR, files::LOG_ORDER, files::SCRIPT, files::CHOICE];
    // This is all that a job has to spare if it never ran. Its claim says how it ended.
    names.extend(job.state.run().is_none().then_some(files::STATUS));
    for attempt in job.attempts()? {
        names.iter().try_for_each(|name| attempt.dir.remove(name))?;
    }
    Ok(())
}

/// Removes the drafts of tickets and of batches' members that a sweep's submit left when it died.
pub fn remove_staged(pool: &Pool) -> Result<()> {
    let me = account::my_name();
    for (id, _) in Batch::all(pool, &me)? {
        Batch::open(pool, &me, &id)?
            .iter()
            .try_for_each(|batch| batch.members()?.remove_staged(OLDEST_DRAFT))?;
    }
    Ok(Tickets::mine(pool)?.dir.remove_staged(OLDEST_DRAFT)?)
}

/// Removes what a submit or a prune left when it died half-way.
pub fn remove_leftovers(folder: &Dir) -> Result<()> {
    for entry in fs::read_dir(folder.path()).with_path("list", folder.path())?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_headless = AttemptId::parse(&name)
            .is_some_and(|id| id.number > 1 && !folder.has(id.job.as_str()).unwrap_or(true));
        let is_mine_and_old = |about: fs::Metadata| {
            about.uid() == account::my_uid() && Timestamp::of_change(&about).age() > OLDEST_DRAFT
        };
        if (is_headless || name.starts_with(DRAFT_PREFIX) || name.starts_with(BEING_DELETED))
            && entry.metadata().is_ok_and(is_mine_and_old)
        {
            folders::remove_tree(&entry.path())?;
        }
    }
    Ok(())
}
