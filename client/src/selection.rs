//! Which jobs a command is to act on.

use std::collections::BTreeSet;

use gpudibs_jobs::Status;
use gpudibs_pool::account;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::Job;
use crate::{refusals, select};

/// The jobs that a command acts on.
#[derive(Clone, Default)]
pub struct Selection {
    /// Each is an id, a start of its hex part, a name, `last`, or `batch:NAME`.
    pub jobs: Vec<String>,
    /// Only jobs in these states. Without other words, all of the user's jobs in them.
    pub status: Vec<Status>,
    pub batch: Option<String>,
}

/// What a sweep's name, or `last` after a sweep, stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    WholeSweep,
    OneJob,
    /// One job, and only if the word can mean no other. For a command that ends work.
    BeyondDoubt,
}

/// The jobs that were named.
pub struct Selected {
    pub jobs: Vec<Job>,
    /// Those that were named only as part of a batch or a sweep.
    pub in_groups: BTreeSet<gpudibs_jobs::JobId>,
}

impl Selection {
    pub fn has_states(&self) -> bool {
        !self.status.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.status.is_empty() && self.batch.is_none()
    }

    pub fn resolve(&self, context: &Context, reading: Reading) -> Result<Selected> {
        let (me, mut jobs, mut named_alone) = (account::my_name(), Vec::new(), BTreeSet::new());
        if let Some(name) = &self.batch {
            jobs = select::batch_named(context, &me, name)?;
        } else if self.jobs.is_empty() {
            jobs = select::in_states(context, Some(&me), &self.status)?;
            jobs.retain(|job| !job.is_withdrawn());
            named_alone.extend(jobs.iter().map(|job| job.id().clone()));
        }
        for word in &self.jobs {
            let found = jobs_named(context, word, reading)?;
            if let ([job], None) = (&found[..], word.strip_prefix(select::BATCH_PREFIX)) {
                named_alone.insert(job.id().clone());
            }
            jobs.extend(found);
        }
        let mut seen = BTreeSet::new();
        jobs.retain(|job| {
            (self.status.is_empty() || self.status.contains(&job.status())) && seen.insert(job.id().clone())
        });
        Ok(Selected { jobs, in_groups: &seen - &named_alone })
    }

    /// For commands that change jobs, which only their own user may.
    pub fn resolve_mine(&self, context: &Context, reading: Reading) -> Result<Selected> {
        let selected = self.resolve(context, reading)?;
        match selected.jobs.iter().find(|job| !job.attempt.is_mine()) {
            Some(job) => Err(Failure::failed(format!(
                "job {} is {}'s, and only they can change it",
                job.label(),
                job.attempt.user()
            ))),
            None => Ok(selected),
        }
    }
}

fn jobs_named(context: &Context, word: &str, reading: Reading) -> Result<Vec<Job>> {
    if reading == Reading::WholeSweep || word.starts_with(select::BATCH_PREFIX) {
        return select::job_or_sweep(context, word);
    }
    let job = select::one(context, word)?;
    if reading == Reading::BeyondDoubt {
        refuse_doubt(context, word, &job)?;
    }
    select::warning_of_batch(&job, word).inspect(|warning| context.warn(warning));
    Ok(vec![job])
}

/// The fewest digits of an id's hex part by which a job may be ended. Fewer may be a typing mistake.
const FEWEST_DIGITS: usize = 4;

fn refuse_doubt(context: &Context, word: &str, job: &Job) -> Result<()> {
    let by_id = format!("to end {}, name it by its hex part", job.label());
    let is_named = select::is_called(job, word);
    if word == "last" && refusals::has_any_since(&context.pool, job.spec.submitted_at) {
        return Err(
            Failure::usage("your last submit was refused, so `last` would be the job before it").hint(by_id)
        );
    } else if word != "last" && !is_named && word.len() < FEWEST_DIGITS {
        return Err(Failure::usage(format!(
            "`{word}` is too short to end a job by: give {FEWEST_DIGITS} digits or more"
        ))
        .hint(by_id));
    }
    let batch = job.spec.batch.as_ref().filter(|_| word == "last" && job.sweep().is_some());
    if batch.is_none() && !(is_named && job.is_finished()) {
        return Ok(());
    }
    let unfinished = select::current(context, Some(&account::my_name()), 0)?;
    let is_rival = |other: &&Job| match batch {
        Some(batch) => {
            other.sweep() == job.sweep()
                && other.spec.batch.as_ref().is_some_and(|theirs| theirs.id == batch.id)
        }
        None => select::is_called(other, word) || other.id().short().starts_with(word),
    };
    let rivals =
        unfinished.iter().filter(|other| other.id() != job.id() && !other.is_finished()).filter(is_rival);
    let meant = Vec::from_iter(rivals.chain([job]));
    match batch {
        _ if meant.len() == 1 => Ok(()),
        Some(batch) => Err(select::ambiguous(word, &meant).hint(format!(
            "name one by the hex part of its id; to end them all, use --batch {}",
            batch.name
        ))),
        None => Err(select::ambiguous(word, &meant)),
    }
}
