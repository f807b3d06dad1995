//! Ending an attempt, and all that follows its end: the final status, a retry, `--on-end`, and removing its ticket.

use gpudibs_pool::{OrLog, Pool, Result, Timestamp};
use nix::sys::signal::Signal;

use crate::index::{self, Heartbeat};
use crate::next_attempt::next_spec;
use crate::{
    Attempt, AttemptId, Claimant, End, Evidence, NodeFolder, Run, Sent, Spec, State, Status, Stop, Ticket,
    Tickets, artifacts, dependency_list, files, full_disk, on_end, results,
};

/// The last steps of every attempt, whoever ended it. Safe to repeat.
pub fn conclude(pool: &Pool, attempt: &Attempt, end: &End) -> Result<()> {
    if attempt.status_word() != Some(end.status) {
        attempt.set_status(end.status)?;
    }
    conclude_after_status(
        pool,
        attempt,
        attempt.current_spec().or_else(|_| attempt.spec()).ok().as_ref(),
        end,
    )
}

/// The steps of [`conclude`] that follow the final status. `spec` is `None` if it cannot be read.
pub fn conclude_after_status(pool: &Pool, attempt: &Attempt, spec: Option<&Spec>, end: &End) -> Result<()> {
    let tickets = Tickets::mine(pool)?;
    // For a host without the shared disk, the machine that fetches the end publishes the next attempt.
    if end.retry && pool.remote_root().is_none() {
        retry(pool, attempt, end, &tickets)?;
    } else if let Some(spec) = spec {
        if end.status != Status::Completed {
            dependency_list::note_failure(pool, attempt).or_log("note a failure for its dependants");
        }
        if spec.has_on_end && !end.withdrawn {
            on_end::after_job(pool, attempt, end);
        }
        spec.batch.iter().for_each(|batch| on_end::after_batch(pool, &batch.id));
    }
    // A crash must not lose the news, so it goes out while the heartbeat still points to the attempt. Only a job's
    // place in its batch is not free before the heartbeat has gone.
    tickets.notify_runners()?;
    index::retire(pool, &tickets, &attempt.id, end.finished_at)?;
    if spec.is_some_and(|spec| spec.throttle().is_some()) { tickets.notify_runners() } else { Ok(()) }
}

/// Publishes the next attempt, and gives it its ticket.
fn retry(pool: &Pool, attempt: &Attempt, end: &End, tickets: &Tickets) -> Result<()> {
    let old = tickets.read(&attempt.id).ok().flatten();
    let next = match attempt.next_id(&pool.jobs()?)? {
        (id, true) => Attempt::open_mine(pool, &id)?,
        (id, false) => {
            let spec = next_spec(pool, attempt, end, id.number)?;
            // The previous release of gpudibs records a change of priority only in the ticket.
            let priority = old.as_ref().map_or(spec.priority, |ticket| ticket.priority);
            Attempt::publish(pool, &Spec { priority, ..spec }, &attempt.environment()?)?
        }
    };
    // A cancel writes its file and then looks for the next attempt, so either it sees the retry or this sees it.
    if attempt.is_cancel_requested() {
        return cancel(pool, &next).map(drop);
    }
    if next.claim()?.is_none() {
        if let Some(sent) = attempt.sent()?.filter(|_| !next.dir.has(files::SENT).unwrap_or(true)) {
            // If the attempt was sent to Slurm twice, the retry continues in the Slurm job that ran it.
            let ran_as = attempt.state_as_opened()?.run().and_then(|run| run.slurm_job_id.clone());
            let slurm_job_id = ran_as.unwrap_or(sent.slurm_job_id);
            // The link may exist already, since this step can be repeated. Sending the attempt again writes a new
            // script.
            let _ =
                std::fs::hard_link(attempt.dir.join(files::BATCH_SCRIPT), next.dir.join(files::BATCH_SCRIPT));
            next.set_sent(&Sent { slurm_job_id, send_again: true, ..sent })?;
        }
        if old.is_none() {
            // The job had no ticket, so its user may have no runners.
            Tickets::doubt_runners(pool)?;
        }
        let workdir_seen_by = old.map(|ticket| ticket.workdir_seen_by).unwrap_or_default();
        tickets.issue(&next.id, &Ticket { workdir_seen_by, ..Ticket::of(&next.spec()?) })?;
    }
    Ok(())
}

/// Records a cancel, and ends the attempt unless it has started. If it has, returns that run.
pub fn cancel(pool: &Pool, attempt: &Attempt) -> Result<Option<Run>> {
    attempt.request_cancel()?;
    let run = end_unless_started(pool, attempt)?;
    if run.is_some() {
        Heartbeat::flag(pool, attempt).or_log("tell a supervisor of a cancel");
    }
    Ok(run)
}

fn end_unless_started(pool: &Pool, attempt: &Attempt) -> Result<Option<Run>> {
    if let Some(Claimant::Run(run)) = attempt.claimant()? {
        return Ok(Some(run));
    }
    match end_before_start(pool, attempt, End::cancelled()) {
        Err(error) if error.is_disk_full() => {
            match full_disk::end_before_start(pool, attempt, End::cancelled())? {
                Some(Claimant::Run(run)) => Ok(Some(run)),
                Some(Claimant::End(end)) if attempt.end()?.is_some() => {
                    conclude(pool, attempt, &end).map(|()| None)
                }
                _ => Err(error),
            }
        }
        outcome => outcome,
    }
}

/// Removes a ticket that has outlived its purpose, as one does when a process dies between two steps.
pub fn audit_ticket(pool: &Pool, id: &AttemptId) -> Result<()> {
    let jobs = pool.jobs()?;
    // Where file times are whole seconds, NFS may deny a name until this machine itself changes the folder.
    let look_again = || jobs.touch_if_there(".").and_then(|_| Attempt::open(&jobs, id));
    let found = Attempt::open(&jobs, id)?.map_or_else(look_again, |attempt| Ok(Some(attempt)))?;
    let Some(attempt) = found.filter(|attempt| attempt.is_mine()) else {
        return Tickets::mine(pool)?.remove(id);
    };
    match attempt.state()? {
        State::Queued if attempt.is_cancel_requested() => cancel(pool, &attempt).map(drop),
        State::Starting(_) | State::Running(_) if !attempt.current_spec()?.may_run_again() => {
            Tickets::mine(pool)?.remove(id)
        }
        State::Ended(None, end) => declare(pool, &attempt, &end).map(drop),
        State::Ended(_, end) => conclude(pool, &attempt, &end),
        _ => Ok(()),
    }
}

/// Ends an attempt before it starts. If it has started after all, returns that run instead.
pub fn end_before_start(pool: &Pool, attempt: &Attempt, end: End) -> Result<Option<Run>> {
    match attempt.end_before_start(end)? {
        Claimant::Run(run) => Ok(Some(run)),
        Claimant::End(end) => declare(pool, attempt, &end).map(|_| None),
    }
}

/// Publishes an end and concludes the attempt. Returns the end that was published first.
pub fn declare(pool: &Pool, attempt: &Attempt, end: &End) -> Result<End> {
    let end = attempt.publish_end(end)?;
    conclude(pool, attempt, &end)?;
    Ok(end)
}

/// Takes the artifacts of an attempt whose processes are gone, and makes a private job's own files private.
pub fn secure_results(
    pool: &Pool,
    attempt: &Attempt,
    spec: &Spec,
    ended_at: Option<Timestamp>,
) -> Result<()> {
    artifacts::take(pool, attempt, spec, ended_at).and(results::close_own_files(attempt, spec))
}

/// As [`secure_results`], for a job that has outlived its supervisor. If this fails, the job's artifacts are later
/// judged by their times.
pub fn secure_results_late(pool: &Pool, attempt: &Attempt) {
    if attempt.dir.has(files::END).is_ok_and(|has_ended| !has_ended) {
        // The attempt must end even if this fails. A private job's own files may then keep too open a mode.
        attempt
            .spec()
            .and_then(|spec| secure_results(pool, attempt, &spec, attempt.exited_at()))
            .or_log("secure a job's results");
    }
}

/// Works out the end of an attempt that has no `end.json`, from the other files in its folder.
pub fn judge(attempt: &Attempt, host_rebooted: bool, stop: Option<Stop>) -> End {
    End::judge(
        &evidence_left(attempt, attempt, host_rebooted, stop),
        attempt.exited_at().unwrap_or_else(Timestamp::now),
    )
}

/// What a node's folder tells, once its supervisor has died.
pub fn evidence_left(
    attempt: &Attempt,
    node: &NodeFolder,
    host_rebooted: bool,
    stop: Option<Stop>,
) -> Evidence {
    // A cancel wins over any other stop, and a stop that the node's supervisor has begun over one that came later.
    let begun = node.begun_stop();
    let stop = match begun {
        _ if attempt.is_cancel_requested() => Some(Stop::Cancel),
        None | Some(Stop::Warned(_)) => stop.or(begun),
        Some(_) => begun,
    };
    let recorded = attempt.evidence(node, attempt.current_spec().ok().as_ref());
    // Only `lost` goes without an exit code, and only a kill keeps `launch.sh` from leaving one.
    let killed = (stop.is_some() && recorded.command_ran).then_some(128 + Signal::SIGKILL as i32);
    Evidence { stop, host_rebooted, exit_code: recorded.exit_code.or(killed), ..recorded }
}
