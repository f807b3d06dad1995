//! The launcher's side of a pool with `backend = "slurm"`.
//!
//! A job is published and gets its ticket as in any pool, and is then sent to `sbatch` in place of a host. No
//! runner serves the ticket: it only leads commands to the job. Nothing has to stay alive here, unless Slurm limits
//! how many jobs a user may have submitted. The others are then **deferred**, until the [`sender`] finds room for them.

pub mod batch_script;
pub mod nodes;
mod order;
mod outbox;
pub mod sender;
pub mod shell;

use std::collections::{BTreeSet, HashMap};

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{Attempt, AttemptId, End, Spec, Status, Tickets, index};
use gpudibs_locks::Life;
use gpudibs_pool::{Pool, account};
use gpudibs_remote::settle;
use gpudibs_remote::slurm::{self, CallError, Listing};
pub use outbox::Outbox;

use self::batch_script::Unit;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::{Job, Note};
use crate::output;
use crate::publish::{self, Patience};

impl From<CallError> for Failure {
    fn from(error: CallError) -> Failure {
        match error {
            CallError::Refused(why) => Failure::usage(format!("Slurm refuses: {why}")),
            CallError::SubmitLimit(_) => Failure::failed(error.to_string()),
            CallError::NoProgram(..) => Failure::failed(error.to_string())
                .hint("a Slurm pool is used from a login node of its cluster"),
            CallError::Silent(_) => {
                Failure::failed(error.to_string()).hint("`scontrol ping` tells whether its controller is up")
            }
        }
    }
}

/// What Slurm would be sent, and what it says to that. Nothing is submitted.
pub fn rehearse(context: &Context, spec: &Spec) -> Result<(String, String)> {
    let unit = Unit { spec, attempts: vec![spec.id()], is_held: false, dependencies: Vec::new() };
    let arguments =
        [vec!["--test-only".into()], unit.options(&context.pool), vec!["--wrap=true".into()]].concat();
    let forecast = match slurm::call(&context.pool, "sbatch", &arguments) {
        Err(error @ CallError::SubmitLimit(_)) => Some(format!("a later time: {error}")),
        said => said?.stderr.lines().find_map(|line| Some(line.split_once(" to start at ")?.1.to_owned())),
    };
    Ok((
        String::from_utf8_lossy(&unit.script(context)?).into(),
        forecast.unwrap_or("a time that it does not tell".into()),
    ))
}

/// Returns once Slurm has the job, or it is deferred.
pub fn launch(context: &Context, spec: &Spec, environment: &Environment, patience: Patience) -> Result<Job> {
    let job = publish::enqueue_unsent(&context.pool, spec, environment, patience)?;
    let mut outbox = Outbox::new(context);
    let mut jobs = if spec.interactive {
        vec![job]
    } else {
        [outbox.push(job)?, outbox.flush()?].into_iter().flatten().collect()
    };
    let mut job = jobs.pop().ok_or_else(|| Failure::failed("the job was not sent"))?;
    let why = why_deferred(&job).or_else(|| Some(format!("it is Slurm's job {}", job.slurm_job_id()?)));
    let why = why.unwrap_or("Slurm is to find it a node".into());
    let why = if patience == Patience::Hold { format!("{why}, on hold") } else { why };
    job.note = job.is_queued().then(|| Note { why, ..Note::default() });
    Ok(job)
}

/// Whether it is time to ask Slurm about this user's jobs.
pub fn is_sync_due(pool: &Pool) -> bool {
    Listing::is_due(pool) && active(pool).is_ok_and(|attempts| !attempts.is_empty())
}

/// Ends the user's jobs that Slurm is done with, and sends those that it lacks. Returns the ends.
pub fn sync(context: &Context) -> Result<Vec<(AttemptId, End)>> {
    sync_and_send(context, Deferred::LeaveToSender)
}

#[derive(Clone, Copy, PartialEq)]
enum Deferred {
    Send,
    LeaveToSender,
}

fn sync_and_send(context: &Context, deferred: Deferred) -> Result<Vec<(AttemptId, End)>> {
    let (pool, folder) = (&context.pool, context.pool.jobs()?);
    let (mut open, mut unsent) = (Vec::new(), Vec::new());
    for id in active(pool)? {
        let Some(mut attempt) = Attempt::open(&folder, &id)?.filter(Attempt::is_mine) else { continue };
        attempt.dir.park();
        match (attempt.outcome(), attempt.sent()) {
            (Ok(Some(end)), _) if end.finished_at.age() > index::STALE => settle::audit_ticket(pool, &id)?,
            (Ok(Some(_)), _) => {}
            (Ok(None), Ok(None)) if !attempt.has_claim()? => unsent.push(attempt),
            (Ok(None), _) => open.push(attempt),
            (Err(error), _) => output::warn(error.to_string()),
        }
    }
    let ids: Vec<AttemptId> = open.iter().map(|attempt| attempt.id.clone()).collect();
    Listing::announce(pool)?;
    let mut jobs: Vec<Job> = slurm::sync(pool, open, |listing| listing.keep(pool))??
        .into_iter()
        .filter_map(|attempt| Job::of(attempt).ok())
        .collect();
    for job in unsent.into_iter().filter_map(|attempt| Job::of(attempt).ok()) {
        let has_ticket = Tickets::mine(pool)?.has(&job.attempt.id)?;
        if job.spec.interactive && job.spec.launcher.life() == Life::Dead {
            settle::forestall(
                pool,
                &job.attempt,
                End::declared(Status::Cancelled, "its `gpudibs shell` is gone"),
            )?;
        } else if has_ticket
            && !job.spec.interactive
            && (job.spec.is_abandoned() || job.attempt.deferral().is_some())
        {
            jobs.push(job);
        }
    }
    if deferred == Deferred::LeaveToSender && jobs.iter().any(|job| is_due_to_be_sent(pool, &job.attempt)) {
        sender::ensure(context);
    }
    jobs.retain(|job| {
        job.attempt.deferral().is_none() || (deferred == Deferred::Send && !is_held(pool, &job.attempt))
    });
    jobs.sort_by_key(|job| job.spec.submitted_at);
    Outbox::for_accepted(context).send_all(jobs)?;
    let end = |id: AttemptId| Some((id.clone(), Attempt::open(&folder, &id).ok()??.outcome().ok()??));
    Ok(ids.into_iter().filter_map(end).collect())
}

/// The oldest first, so that a job has its end before those that wait for it are judged.
fn active(pool: &Pool) -> Result<BTreeSet<AttemptId>> {
    Ok(Tickets::mine(pool)?.ids()?.into_iter().chain(index::attempts(pool, &account::my_name())?).collect())
}

/// Says why each job waits, by what its user last heard from Slurm.
pub fn explain<'a>(pool: &Pool, jobs: impl Iterator<Item = &'a mut Job>) {
    let mut listings = HashMap::new();
    for job in jobs {
        let listing: &Listing = listings
            .entry(job.attempt.user())
            .or_insert_with_key(|user| Listing::last(pool, user).unwrap_or_default());
        let id =
            job.slurm_job_id().or_else(|| listing.find(&slurm::comment(&job.attempt.id)).map(Into::into));
        let row = id.as_ref().and_then(|id| listing.jobs.get(id));
        let is_held = job.is_queued() && is_held(pool, &job.attempt);
        let deferral = why_deferred(job);
        let why = match (row, &listing.error) {
            (_, Some(error)) => error.clone(),
            (Some(row), _) if !job.is_queued() && ["SUSPENDED", "STOPPED"].contains(&row.state.as_str()) => {
                "suspended in Slurm".into()
            }
            _ if !job.is_queued() => continue,
            _ if is_held => format!("on hold, until `gpudibs release {}`", job.id().short()),
            _ if deferral.is_some() => deferral.unwrap_or_default(),
            (Some(row), _) if row.reason != "None" => format!("waits in Slurm: {}", row.reason),
            _ if id.is_some() => "waits in Slurm".into(),
            _ => "being sent to Slurm".into(),
        };
        job.note.take_if(|_| job.state.run().is_none());
        let note = job.note.get_or_insert_default();
        (note.why, note.ticket) =
            (if note.why.is_empty() { why } else { format!("{}; {why}", note.why) }, Some((0, is_held)));
    }
}

fn why_deferred(job: &Job) -> Option<String> {
    job.attempt.deferral().map(|why| format!("waits in the pool: {why}"))
}

fn is_held(pool: &Pool, attempt: &Attempt) -> bool {
    let ticket = || Tickets::of(pool, &attempt.user()).ok()??.read(&attempt.id).ok()?;
    ticket().is_some_and(|ticket| ticket.held)
}

/// A deferred job on hold stays in the pool, where it takes up none of the user's room in Slurm.
fn is_due_to_be_sent(pool: &Pool, attempt: &Attempt) -> bool {
    attempt.deferral().is_some()
        && !is_held(pool, attempt)
        && attempt.has_claim().is_ok_and(|has_claim| !has_claim)
}

/// The cancel is recorded already. If Slurm misses this, the jobs find that record when they start or look.
pub fn cancel(pool: &Pool, ids: &[String]) {
    for some in ids.chunks(1000) {
        if let Err(error) = slurm::call(pool, "scancel", &[&["--quiet".into()], some].concat()) {
            output::warn(format!(
                "{error}; the cancel holds, but a job on hold stays in Slurm's queue until `scancel`"
            ));
        }
        Listing::forget(pool);
    }
}

pub fn set_held(pool: &Pool, jobs: &[&Job], is_held: bool) -> Result<()> {
    let in_slurm = jobs.iter().filter(|job| job.attempt.deferral().is_none());
    let ids: Vec<String> = in_slurm.filter_map(|job| job.slurm_job_id()).collect();
    for some in ids.chunks(1000) {
        slurm::call(pool, "scontrol", &[if is_held { "uhold" } else { "release" }, &some.join(",")])?;
    }
    Listing::forget(pool);
    Ok(())
}

/// The error for what has no meaning in a Slurm pool.
pub fn refuse(what: &str, why: &str) -> Failure {
    Failure::usage(format!("{what} has no meaning in a Slurm pool: {why}"))
}

pub fn refuse_priority() -> Failure {
    refuse("a priority", "Slurm orders its queue").hint("--sbatch-option=--nice=N lets a job go later")
}
