//! From what the user typed to the jobs that they mean.

use std::collections::BTreeSet;

use gpudibs_jobs::{AttemptId, Batch, JobId, Status, Tickets, history, index};
use gpudibs_pool::{Dir, Error, account, side_by_side, text};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::Job;
use crate::output;

/// The jobs that a command acts on.
#[derive(clap::Args)]
pub struct Selection {
    /// An id, a start of its hex part, a name, or `last`
    #[arg(value_name = "JOB", required_unless_present_any = ["status", "batch"])]
    jobs: Vec<String>,
    /// All your jobs in these states; with JOB, only those of them
    #[arg(long, value_name = "S[,S]", value_delimiter = ',')]
    status: Vec<Status>,
    /// The jobs of your newest batch of this name; with --status, only those of them
    #[arg(long, value_name = "B", conflicts_with = "jobs")]
    pub batch: Option<String>,
}

impl Selection {
    pub fn has_states(&self) -> bool {
        !self.status.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.status.is_empty() && self.batch.is_none()
    }

    pub fn resolve(&self, context: &Context) -> Result<Vec<Job>> {
        let mut jobs = if let Some(name) = &self.batch {
            batch_named(context, &account::my_name(), name)?
        } else if self.jobs.is_empty() {
            in_states(context, Some(&account::my_name()), &self.status)?
                .into_iter()
                .filter(|job| !job.is_withdrawn())
                .collect()
        } else {
            let one = |word: &String| {
                let job = one(context, word)?;
                if is_batch_named(&job, word) {
                    output::warn(format!(
                        "`{word}` means only {}; for its whole batch, use --batch {word}",
                        job.label()
                    ));
                }
                Ok(job)
            };
            self.jobs.iter().map(one).collect::<Result<_>>()?
        };
        let mut seen = BTreeSet::new();
        jobs.retain(|job| {
            (self.status.is_empty() || self.status.contains(&job.status())) && seen.insert(job.id().clone())
        });
        Ok(jobs)
    }

    /// For commands that change jobs, which only their own user may.
    pub fn resolve_mine(&self, context: &Context) -> Result<Vec<Job>> {
        let jobs = self.resolve(context)?;
        match jobs.iter().find(|job| !job.attempt.is_mine()) {
            Some(job) => Err(Failure::failed(format!(
                "job {} is {}'s, and only they can change it",
                job.label(),
                job.attempt.user()
            ))),
            None => Ok(jobs),
        }
    }
}

/// The one job that `word` stands for.
pub fn one(context: &Context, word: &str) -> Result<Job> {
    let folder = context.pool.jobs()?;
    let unknown = || {
        let recent = current(context, Some(&account::my_name()), 100).unwrap_or_default();
        let nearest = text::nearest(word, recent.iter().map(|job| job.spec.job_name.as_str()));
        let nearest =
            nearest.map(|name| format!("the nearest name of yours is {name}; ")).unwrap_or_default();
        Failure::usage(format!("there is no job `{word}`"))
            .hint(format!("{nearest}`gpudibs ls --all` lists your jobs, and `ls --everyone` all users'"))
    };
    if let Some(id) = AttemptId::parse(word) {
        return Job::load(&folder, &id.job)?.ok_or_else(unknown);
    }
    let (safe_name, hex) = (JobId::safe_name(word), word.to_lowercase());
    let active = active_ids(context, &account::my_name())?;
    let Search { ids, newest } = match search_index(context, &folder, word, &active)? {
        Some(search) => search,
        None => Search::among(all_ids(&folder)?, &folder, word)?,
    };
    if word == "last" {
        return newest.ok_or_else(|| Failure::usage("you have no job in this pool yet"));
    }
    let named = || ids.iter().filter(|id| id.name() == safe_name);
    let has_name = |job: &Job| is_called(job, word);
    let by_hex = load(&folder, ids.iter().filter(|id| !hex.is_empty() && id.short().starts_with(&hex)));
    let by_name = load(&folder, named().filter(|id| active.contains(id)));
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

fn is_batch_named(job: &Job, word: &str) -> bool {
    job.spec.batch.as_ref().is_some_and(|batch| batch.name == word)
}

fn is_called(job: &Job, word: &str) -> bool {
    job.spec.job_name == word || job.id().name() == word
}

/// The jobs among which a word is looked up.
struct Search {
    ids: BTreeSet<JobId>,
    /// The user's newest that has the word as its name, or for `last`, any name.
    newest: Option<Job>,
}

impl Search {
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

fn ambiguous(word: &str, jobs: &[&Job]) -> Failure {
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
            Err(failure) if user.is_none() => output::warn(failure.message),
            gathered => gathered?,
        }
    }
    let mut jobs = load(&context.pool.jobs()?, &ids);
    jobs.retain(|job| user.is_none_or(|user| job.attempt.user() == user));
    Ok(jobs)
}

/// The jobs of the user's newest batch of that name.
pub fn batch_named(context: &Context, user: &str, name: &str) -> Result<Vec<Job>> {
    let batches = Batch::all(&context.pool, user)?;
    let Some(batch) = batches.iter().find(|batch| batch.about.name == name) else {
        let nearest = text::nearest(name, batches.iter().map(|batch| batch.about.name.as_str()));
        return Err(Failure::usage(format!("there is no batch `{name}`")).hint(
            nearest.map_or("a sweep or `gpudibs batch` makes one".into(), |nearest| {
                format!("the nearest is {nearest}")
            }),
        ));
    };
    members(context, batch, user)
}

fn members(context: &Context, batch: &Batch, user: &str) -> Result<Vec<Job>> {
    let mut jobs = load(&context.pool.jobs()?, &batch.jobs()?);
    jobs.retain(|job| job.counts_in_batch_of(user));
    Ok(jobs)
}

/// Every job, the oldest first.
pub fn history(context: &Context, user: Option<&str>) -> Result<Vec<Job>> {
    let (folder, uid) = (context.pool.jobs()?, user.map(account::uid_of));
    let is_wanted = |id: &&JobId| uid.is_none_or(|uid| uid.is_some_and(|uid| is_owned_by(&folder, id, uid)));
    Ok(load(&folder, all_ids(&folder)?.iter().filter(is_wanted)))
}

/// The signs are read twice, since a job may pass from a sign to a ticket or back meanwhile.
fn active_ids(context: &Context, user: &str) -> Result<BTreeSet<JobId>> {
    let signs = || index::attempts(&context.pool, user);
    let before = signs()?;
    let tickets =
        Tickets::of(&context.pool, user)?.map(|tickets| tickets.ids()).transpose()?.unwrap_or_default();
    Ok(before.into_iter().chain(tickets).chain(signs()?).map(|attempt| attempt.job).collect())
}

fn all_ids(folder: &Dir) -> Result<BTreeSet<JobId>> {
    Ok(folder.names()?.iter().filter_map(|name| JobId::parse(name)).collect())
}

fn is_owned_by(folder: &Dir, id: &JobId, uid: u32) -> bool {
    folder.stat(id.as_str()).ok().flatten().is_some_and(|stat| stat.uid == uid)
}

/// The oldest first. One damaged job is reported, and the rest go on.
pub fn load<'a>(folder: &Dir, ids: impl IntoIterator<Item = &'a JobId>) -> Vec<Job> {
    let load =
        |id: &&JobId| Job::load(folder, id).inspect_err(|error| output::warn(error.to_string())).ok()?;
    let mut jobs: Vec<Job> = side_by_side(&Vec::from_iter(ids), load).into_iter().flatten().collect();
    jobs.sort_by_cached_key(|job| job.spec.submitted_at);
    jobs
}
