//! The jobs that wait in the pool for room in Slurm, and whether a process is there to send them.

use std::collections::BTreeSet;
use std::time::Duration;

use gpudibs_jobs::{Attempt, AttemptId, Launcher, Tickets, index};
use gpudibs_locks::Life;
use gpudibs_pool::{Pool, account, record};
use gpudibs_slurm::OUTPUT_FOLDER;

use crate::background;
use crate::context::Context;
use crate::failure::Result;
use crate::job::Job;

/// The background task that sends them.
pub const SENDER_TASK: &str = "slurm-sender";

/// In [`OUTPUT_FOLDER`]: which process is the sender. It is touched at each turn.
pub const RECORD: &str = "sender.json";

/// After this long without a turn, a sender on another login node is taken to be dead.
const SILENCE: Duration = Duration::from_secs(120);

/// Starts the sender, unless there is one.
pub fn ensure_sender(context: &Context) {
    if !has_sender(&context.pool)
        && let Err(error) = background::start_service(context, SENDER_TASK, &[])
    {
        context.warn(format!("cannot start the process that sends your other jobs to Slurm: {error}"));
    }
}

pub fn has_sender(pool: &Pool) -> bool {
    let look = || {
        let folder = pool.my_folder(OUTPUT_FOLDER).ok()?;
        Some((record::read::<Launcher>(&folder, RECORD).ok()??.life(), folder.touched_at(RECORD).ok()??))
    };
    match look() {
        Some((Life::Alive, _)) => true,
        Some((Life::InDoubt, touched_at)) => touched_at.age() < SILENCE + pool.settings.slurm.interval,
        Some((Life::Dead, _)) | None => false,
    }
}

pub fn has_work(pool: &Pool) -> Result<bool> {
    let folder = pool.jobs()?;
    let mut attempts = active(pool)?.into_iter().filter_map(|id| Attempt::open(&folder, &id).ok()?);
    Ok(attempts.any(|attempt| is_due_to_be_sent(pool, &attempt)))
}

/// The user's attempts that have a ticket or a heartbeat. The oldest come first, so that a job has its end before
/// those that wait for it are judged.
pub fn active(pool: &Pool) -> Result<BTreeSet<AttemptId>> {
    Ok(Tickets::mine(pool)?.ids()?.into_iter().chain(index::attempts(pool, &account::my_name())?).collect())
}

pub fn why_deferred(job: &Job) -> Option<String> {
    job.attempt.deferral().map(|why| format!("waits in the pool: {why}"))
}

pub fn is_held(pool: &Pool, attempt: &Attempt) -> bool {
    let ticket = || Tickets::of(pool, &attempt.user()).ok()??.read(&attempt.id).ok()?;
    ticket().is_some_and(|ticket| ticket.held)
}

/// A deferred job on hold stays in the pool, where it takes up none of the user's room in Slurm.
pub fn is_due_to_be_sent(pool: &Pool, attempt: &Attempt) -> bool {
    attempt.deferral().is_some()
        && !is_held(pool, attempt)
        && attempt.has_claim().is_ok_and(|has_claim| !has_claim)
}
