//! From what the user typed to the jobs that they mean.

use std::collections::BTreeSet;

use gpudibs_jobs::{AttemptId, Batch, JobId, JobOutcome, Status, Tickets, history, index};
use gpudibs_pool::{Dir, Error, account, parallel_map, text};

use crate::context::Context;
use crate::failure::{Cause, Failure, Result};
use crate::job::Job;

/// Before a batch's name, wherever a job can be named.
pub const BATCH_PREFIX: &str = "batch:";

/// The job that `word` stands for, or all the jobs of the sweep or the batch. They may have been pruned.
pub fn job_or_sweep(context: &Context, word: &str) -> Result<Vec<Job>> {
    let (pool, me) = (&context.pool, account::my_name());
    if let Some(name) = word.strip_prefix(BATCH_PREFIX) {
        return batch_named(context, &me, name);
    }
    if is_id(word) {
        return Ok(vec![one_or_pruned(context, word)?]);
    }
    let newest = Search::of(context, &pool.jobs()?, word, &active_ids(context, &me)?)?.newest;
    let batch = if word == "last" { None } else { Batch::newest(pool, &me, word)? };
    let is_newer = |batch: &Batch| {
        let is_part = |job: &Job| job.spec.batch.as_ref().is_some_and(|own| own.id == batch.id);
        newest.as_ref().is_none_or(|job| job.spec.submitted_at < batch.about.created_at && !is_part(job))
    };
    if let Some(batch) = batch.filter(is_newer) {
        return members(context, &batch, &me);
    }
    if let Some((name, batch)) = newest.as_ref().and_then(|job| job.sweep().zip(job.spec.batch.as_ref()))
        && let Some(batch) = Batch::open(pool, &me, &batch.id)?
    {
        let mut sweep = members(context, &batch, &me)?;
        sweep.retain(|job| job.sweep() == Some(name));
        if word == "last" || word == name || sweep.iter().all(|job| is_called(job, word)) {
            return Ok(sweep);
        }
    }
    Ok(vec![one_or_pruned(context, word)?])
}

/// Whether the word is a whole id, or the whole hex part of one.
fn is_id(word: &str) -> bool {
    AttemptId::parse(word).is_some()
        || (word.len() == JobId::HEX && word.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// The one job that `word` stands for.
pub fn one(context: &Context, word: &str) -> Result<Job> {
    let job = one_or_pruned(context, word)?;
    job.require_files().map(|()| job)
}

fn one_or_pruned(context: &Context, word: &str) -> Result<Job> {
    let folder = context.pool.jobs()?;
    let unknown = || {
        let recent = current(context, Some(&account::my_name()), 100).unwrap_or_default();
        let nearest = text::nearest(
            word,
            recent.iter().filter(|job| !job.is_withdrawn()).map(|job| job.spec.job_name.as_str()),
        );
        let nearest =
            nearest.map(|name| format!("the nearest name of yours is {name}; ")).unwrap_or_default();
        Failure::usage(format!("there is no job `{word}`"))
            .caused_by(Cause::NoSuchJob)
            .hint(format!("{nearest}`gpudibs ls --all` lists your jobs, and `ls --everyone` all users'"))
    };
    if let Some(id) = AttemptId::parse(word) {
        return Job::load_or_pruned(&context.pool, &id.job)?.ok_or_else(unknown);
    }
    let (safe_name, hex) = (JobId::safe_name(word), word.to_lowercase());
    let active = active_ids(context, &account::my_name())?;
    let Search { ids, newest } = Search::of(context, &folder, word, &active)?;
    if word == "last" {
        return newest
            .ok_or_else(|| Failure::usage("you have no job in this pool yet").caused_by(Cause::NoSuchJob));
    }
    let named = || ids.iter().filter(|id| id.name() == safe_name);
    let has_name = |job: &Job| is_called(job, word);
    // A short name such as `a` is also the start of many ids, by chance.
    let may_be_hex = hex.len() >= 4 || (!hex.is_empty() && newest.is_none());
    let by_hex = load(context, &folder, ids.iter().filter(|id| may_be_hex && id.short().starts_with(&hex)));
    let by_name = load(context, &folder, named().filter(|id| active.contains(id)));
    let mut unfinished: Vec<&Job> =
        by_name.iter().filter(|job| has_name(job)).chain(&by_hex).filter(|job| !job.is_finished()).collect();
    unfinished.dedup_by_key(|job| job.id());
    if unfinished.len() > 1 {
        return Err(ambiguous(word, &unfinished));
    }
    if let Some(job) = newest {
        return Ok(job);
    }
    if by_hex.len() > 1 && unfinished.is_empty() {
        return Err(ambiguous(word, &by_hex.iter().collect::<Vec<_>>()));
    }
    by_hex.into_iter().min_by_key(Job::is_finished).ok_or_else(unknown)
}

pub fn is_batch_named(job: &Job, word: &str) -> bool {
    job.spec.batch.as_ref().is_some_and(|batch| batch.name == word)
}

/// A warning if `word` has selected this one job, although it is also the name of the job's whole batch.
pub fn warning_of_batch(job: &Job, word: &str) -> Option<String> {
    is_batch_named(job, word)
        .then(|| format!("`{word}` means only {}; for its whole batch, use --batch {word}", job.label()))
}

pub fn is_called(job: &Job, word: &str) -> bool {
    job.spec.job_name == word || job.id().name() == word
}

/// The jobs among which a word is looked up.
struct Search {
    ids: BTreeSet<JobId>,
    /// The user's newest that has the word as its name, or for `last`, any name.
    newest: Option<Job>,
}

impl Search {
    fn of(context: &Context, folder: &Dir, word: &str, active: &BTreeSet<JobId>) -> Result<Search> {
        let mut search = match search_index(context, folder, word, active)? {
            Some(search) => search,
            None => Search::among(all_ids(folder)?, folder, word)?,
        };
        // `prune` keeps some jobs and deletes later ones, whose name must not come to mean an earlier job.
        let name = (word != "last").then(|| JobId::safe_name(word));
        let pruned = JobOutcome::newest(&context.pool, name.as_deref())?
            .map(|it| Job::pruned(folder, &account::my_name(), it));
        let pruned = pruned.filter(|job| !job.is_withdrawn() && (word == "last" || is_called(job, word)));
        search.newest = pruned.into_iter().chain(search.newest).max_by_key(|job| job.spec.submitted_at);
        Ok(search)
    }

    fn among(ids: BTreeSet<JobId>, folder: &Dir, word: &str) -> Result<Search> {
        let safe_name = JobId::safe_name(word);
        let named = ids.iter().filter(|id| word == "last" || id.name() == safe_name);
        Ok(Search { newest: newest(folder, named, |job| word == "last" || is_called(job, word))?, ids })
    }
}

/// Searches the user's unfinished and recent jobs, if they settle what the word means. That spares listing
/// all of `jobs/`.
fn search_index(
    context: &Context,
    folder: &Dir,
    word: &str,
    active: &BTreeSet<JobId>,
) -> Result<Option<Search>> {
    let (pool, hex) = (&context.pool, word.to_lowercase());
    let is_hex = hex.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_hex && (hex.len() < 2 || history::older_may_be_named(pool, &JobId::safe_name(word))?) {
        return Ok(None);
    }
    let mut ids: BTreeSet<JobId> =
        active.iter().cloned().chain(history::recent(pool, &account::my_name())?).collect();
    if is_hex {
        ids.extend(history::older_with_hex(pool, &hex)?);
        if !ids.iter().any(|id| id.short().starts_with(&hex) || id.name() == word) {
            return Ok(None);
        }
        // A mere start could also mean another user's unfinished job.
        for user in if hex.len() < JobId::HEX { pool.users()?.names()? } else { Vec::new() } {
            ids.extend(
                active_ids(context, &user)
                    .unwrap_or_default()
                    .into_iter()
                    .filter(|id| id.short().starts_with(&hex)),
            );
        }
        return Search::among(ids, folder, word).map(Some);
    }
    let (older, search) = (history::newest_of_older(pool)?, Search::among(ids, folder, word)?);
    let is_newer = |job: &Job| older.is_none_or(|older| older.time() < job.id().time());
    Ok(search.newest.as_ref().is_some_and(is_newer).then_some(search))
}

pub fn ambiguous(word: &str, jobs: &[&Job]) -> Failure {
    let lines =
        jobs.iter().take(20).map(|job| format!("{}  {}  {}", job.id(), job.attempt.user(), job.status()));
    Failure::usage(format!("`{word}` could mean {} jobs", jobs.len())).details(lines.collect()).hint(
        match jobs.iter().any(|job| is_batch_named(job, word)) {
            true => format!("name one by the hex part of its id; to act on them all, use --batch {word}"),
            false => "name one by the hex part of its id".into(),
        },
    )
}

/// An id tells the time to the second, so only jobs of the same second need comparing.
fn newest<'a>(
    folder: &Dir,
    ids: impl DoubleEndedIterator<Item = &'a JobId>,
    wanted: impl Fn(&Job) -> bool,
) -> Result<Option<Job>> {
    let mut best: Option<Job> = None;
    for id in ids.rev() {
        if best.as_ref().is_some_and(|best| best.id().time() != id.time()) {
            break;
        }
        let found = match is_owned_by(folder, id, account::my_uid()).then(|| Job::load(folder, id)) {
            // Passing over it would aim the command at an older job.
            Some(Err(error @ Error::LaterFormat { .. })) => return Err(error.into()),
            Some(Ok(job)) => job.filter(|job| !job.is_withdrawn() && wanted(job)),
            _ => None,
        };
        best = best.into_iter().chain(found).max_by_key(|job| job.spec.submitted_at);
    }
    Ok(best)
}

/// Jobs of one user or of all, among which are all those in these states.
pub fn in_states(context: &Context, user: Option<&str>, states: &[Status]) -> Result<Vec<Job>> {
    if states.iter().any(|status| status.is_final()) {
        history(context, user)
    } else {
        current(context, user, 0)
    }
}

/// Unfinished jobs, and for each user the `recent` that ended last; the oldest first.
pub fn current(context: &Context, user: Option<&str>, recent: usize) -> Result<Vec<Job>> {
    let mut ids = BTreeSet::new();
    for name in user.map_or_else(|| context.pool.users()?.names(), |user| Ok(vec![user.into()]))? {
        let mut gather = || -> Result<()> {
            ids.extend(active_ids(context, &name)?);
            if recent > 0 {
                ids.extend(history::recent(&context.pool, &name)?.into_iter().take(recent));
            }
            Ok(())
        };
        match gather() {
            Err(failure) if user.is_none() => context.warn(failure.message),
            gathered => gathered?,
        }
    }
    let mut jobs = load(context, &context.pool.jobs()?, &ids);
    jobs.retain(|job| user.is_none_or(|user| job.attempt.user() == user));
    Ok(jobs)
}

/// The jobs of the user's newest batch of that name. An earlier batch is named by the id of one of its jobs.
pub fn batch_named(context: &Context, user: &str, name: &str) -> Result<Vec<Job>> {
    let of_job = || {
        let job = is_id(name).then(|| one_or_pruned(context, name))?.ok()?;
        Batch::open(&context.pool, user, &job.spec.batch?.id).ok()?
    };
    let Some(batch) = Batch::newest(&context.pool, user, name)?.or_else(of_job) else {
        let batches = Batch::all(&context.pool, user)?;
        let nearest = text::nearest(name, batches.iter().map(|(_, about)| about.name.as_str()));
        return Err(Failure::usage(format!("there is no batch `{name}`")).caused_by(Cause::NoSuchJob).hint(
            nearest.map_or("a sweep or `gpudibs batch` makes one".into(), |nearest| {
                format!("the nearest is {nearest}")
            }),
        ));
    };
    members(context, &batch, user)
}

pub fn members(context: &Context, batch: &Batch, user: &str) -> Result<Vec<Job>> {
    let mut jobs = load_or_recall(context, user, &batch.jobs()?)?;
    jobs.retain(|job| job.counts_in_batch_of(user));
    Ok(jobs)
}

/// Every job, the oldest first.
pub fn history(context: &Context, user: Option<&str>) -> Result<Vec<Job>> {
    let (folder, uid) = (context.pool.jobs()?, user.map(account::uid_of));
    let is_wanted = |id: &&JobId| uid.is_none_or(|uid| uid.is_some_and(|uid| is_owned_by(&folder, id, uid)));
    Ok(load(context, &folder, all_ids(&folder)?.iter().filter(is_wanted)))
}

/// The heartbeats are read twice, since a job may pass from a heartbeat to a ticket or back meanwhile.
pub(crate) fn active_ids(context: &Context, user: &str) -> Result<BTreeSet<JobId>> {
    let heartbeats = || index::attempts(&context.pool, user);
    let before = heartbeats()?;
    let tickets =
        Tickets::of(&context.pool, user)?.map(|tickets| tickets.ids()).transpose()?.unwrap_or_default();
    Ok(before.into_iter().chain(tickets).chain(heartbeats()?).map(|attempt| attempt.job).collect())
}

fn all_ids(folder: &Dir) -> Result<BTreeSet<JobId>> {
    Ok(folder.names()?.iter().filter_map(|name| JobId::parse(name)).collect())
}

fn is_owned_by(folder: &Dir, id: &JobId, uid: u32) -> bool {
    folder.stat(id.as_str()).ok().flatten().is_some_and(|stat| stat.uid == uid)
}

/// As [`load`], with the outcomes of those of the user's jobs that have been pruned.
pub fn load_or_recall(context: &Context, user: &str, ids: &[JobId]) -> Result<Vec<Job>> {
    let (pool, folder) = (&context.pool, context.pool.jobs()?);
    let mut jobs = load(context, &folder, ids);
    let loaded: BTreeSet<JobId> = jobs.iter().map(|job| job.id().clone()).collect();
    for id in ids.iter().filter(|id| !loaded.contains(id) && !folder.has(id.as_str()).unwrap_or(true)) {
        jobs.extend(JobOutcome::read(pool, user, id)?.map(|outcome| Job::pruned(&folder, user, outcome)));
    }
    jobs.sort_by_key(|job| job.spec.submitted_at);
    Ok(jobs)
}

/// The oldest first. One damaged job is reported, and the rest go on.
pub fn load<'a>(context: &Context, folder: &Dir, ids: impl IntoIterator<Item = &'a JobId>) -> Vec<Job> {
    let load =
        |id: &&JobId| Job::load(folder, id).inspect_err(|error| context.warn(error.to_string())).ok()?;
    // A job is large, so it is boxed until it has its place.
    let mut jobs =
        Vec::from_iter(parallel_map(&Vec::from_iter(ids), |id| load(id).map(Box::new)).into_iter().flatten());
    jobs.sort_by_key(|job| job.spec.submitted_at);
    jobs.into_iter().map(|job| *job).collect()
}
