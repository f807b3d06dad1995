//! The end of an attempt: what follows it, and bringing it about when no supervisor will.

use std::thread::sleep;
use std::time::Duration;

use gpudibs_jobs::{
    Attempt, AttemptId, Claimant, End, Evidence, Run, Sent, Spec, State, Status, Stop, Ticket, Tickets,
    artifacts, files, index, results,
};
use gpudibs_locks::{Guard, Life, LockName};
use gpudibs_policy::Needs;
use gpudibs_pool::{Pool, Result, Timestamp};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::slurm::{self, SlurmState};
use crate::stop::Waves;
use crate::{descendants, diskless, on_end};

const LONGEST_BRAKE: Duration = Duration::from_secs(600);

/// The last steps of every attempt, whoever ended it. Safe to repeat.
pub fn conclude(pool: &Pool, attempt: &Attempt, end: &End) -> Result<()> {
    if attempt.status_word() != Some(end.status) {
        attempt.set_status(end.status)?;
    }
    let tickets = Tickets::mine(pool)?;
    if end.retry {
        retry(pool, attempt, end, &tickets)?;
    } else if let Ok(spec) = attempt.spec() {
        if spec.has_on_end && !end.withdrawn {
            on_end::after_job(pool, attempt, end);
        }
        spec.batch.iter().for_each(|batch| on_end::after_batch(pool, &batch.id));
    }
    tickets.ring()?;
    index::retire(pool, &tickets, &attempt.id, end.finished_at)
}

/// Publishes the next attempt, and gives it its ticket.
fn retry(pool: &Pool, attempt: &Attempt, end: &End, tickets: &Tickets) -> Result<()> {
    let old = tickets.read(&attempt.id).ok().flatten();
    let next = match attempt.next_id(&pool.jobs()?)? {
        (id, true) => Attempt::open_mine(pool, &id)?,
        (id, false) => {
            let spec = attempt.spec()?;
            let delay = pool.settings.jobs.retry_delay;
            let brake = (delay * (1 << spec.retries_used.min(16))).min(LONGEST_BRAKE.max(delay));
            let spec = Spec {
                retries_used: spec.retries_used + u32::from(!end.false_start),
                not_before: Some(end.finished_at + brake),
                priority: old.as_ref().map_or(spec.priority, |ticket| ticket.priority),
                after: Vec::new(),
                needs: Needs {
                    outgrown_mb: outgrown_by(attempt, end)?.max(spec.needs.outgrown_mb),
                    ..spec.needs.clone()
                },
                ..spec.again(id.number)
            };
            Attempt::publish(pool, &spec, &attempt.environment()?)?
        }
    };
    // A cancel writes its file and then looks for the next attempt, so one of us sees the other.
    if attempt.is_cancel_requested() {
        return cancel(pool, &next).map(drop);
    }
    if next.claim()?.is_none() {
        if let Some(sent) = attempt.sent()?.filter(|_| !next.dir.has(files::SENT).unwrap_or(true)) {
            // One that was sent twice goes on in the twin that ran it.
            let ran_as = attempt.state_as_opened()?.run().and_then(|run| run.slurm.clone());
            let slurm_job_id = ran_as.map_or(sent.slurm_job_id, |place| place.slurm_job_id);
            let _ =
                std::fs::hard_link(attempt.dir.join(files::BATCH_SCRIPT), next.dir.join(files::BATCH_SCRIPT));
            next.set_sent(&Sent { slurm_job_id, send_again: true, ..sent })?;
        }
        let workdir_seen_by = old.map(|ticket| ticket.workdir_seen_by).unwrap_or_default();
        tickets.issue(&next.id, &Ticket { workdir_seen_by, ..Ticket::of(&next.spec()?) })?;
    }
    Ok(())
}

/// The size of the smallest of the attempt's cards, if it has run out of memory.
fn outgrown_by(attempt: &Attempt, end: &End) -> Result<Option<u64>> {
    let Some(Claimant::Run(run)) = attempt.claimant()?.filter(|_| end.status == Status::Oom) else {
        return Ok(None);
    };
    Ok(run.gpus.iter().filter_map(|gpu| gpu.memory_total_mb).min())
}

/// Records a cancel, and ends the attempt unless it has started. If it has, returns that run.
pub fn cancel(pool: &Pool, attempt: &Attempt) -> Result<Option<Run>> {
    attempt.request_cancel()?;
    match attempt.claimant()? {
        Some(Claimant::Run(run)) => Ok(Some(run)),
        _ => forestall(pool, attempt, End::cancelled()),
    }
}

/// Removes a ticket that has outlived its purpose, as one does when a process dies between two steps.
pub fn audit_ticket(pool: &Pool, id: &AttemptId) -> Result<()> {
    let jobs = pool.jobs()?;
    // Where file times are whole seconds, NFS may deny a name until this machine itself changes the folder.
    let look_again = || jobs.touch_if_there(".").and_then(|_| Attempt::open(&jobs, id));
    let found = Attempt::open(&jobs, id)?.map_or_else(look_again, |attempt| Ok(Some(attempt)))?;
    let Some(attempt) = found.filter(Attempt::is_mine) else {
        return Tickets::mine(pool)?.remove(id);
    };
    match attempt.state()? {
        State::Queued if attempt.is_cancel_requested() => cancel(pool, &attempt).map(drop),
        State::Starting(_) | State::Running(_) if !attempt.spec()?.may_retry() => {
            Tickets::mine(pool)?.remove(id)
        }
        State::Ended(None, end) => declare(pool, &attempt, &end).map(drop),
        State::Ended(_, end) => conclude(pool, &attempt, &end),
        _ => Ok(()),
    }
}

/// Ends an attempt before it starts. If it has started after all, returns that run instead.
pub fn forestall(pool: &Pool, attempt: &Attempt, end: End) -> Result<Option<Run>> {
    match attempt.forestall(end)? {
        Claimant::Run(run) => Ok(Some(run)),
        Claimant::End(end) => declare(pool, attempt, &end).map(|_| None),
    }
}

/// Writes an end and concludes. Returns the end that stands.
pub fn declare(pool: &Pool, attempt: &Attempt, end: &End) -> Result<End> {
    let end = attempt.publish_end(end)?;
    conclude(pool, attempt, &end)?;
    Ok(end)
}

/// Settles the attempt if this machine can prove that nobody else will, and says how it ended.
pub fn settle(pool: &Pool, attempt: &Attempt) -> Result<Option<End>> {
    attempt.dir.refresh();
    let run = match attempt.claimant()? {
        Some(Claimant::Run(run)) => run,
        Some(Claimant::End(end)) => return declare(pool, attempt, &end).map(Some),
        None => return Ok(None),
    };
    let mut stop = None;
    if is_orphaned(&run) {
        let spec = attempt.spec()?;
        let overdue = spec.time_limit().filter(|&limit| run.started_at.age() > limit);
        stop = attempt.is_cancel_requested().then_some(Stop::Cancel).or(overdue.map(Stop::TimeLimit));
        if let Some(Stop::TimeLimit(_)) = stop {
            // Another process may be first to find the job gone. On a full disk, the limit must act all the same.
            let _ = attempt.dir.touch(files::OVERDUE);
        }
        if stop.is_some() {
            end_orphans(&run, spec.grace(pool));
        }
    }
    let has_rebooted = run.holder.machine.has_rebooted() || diskless::proves_reboot(pool, &run)?;
    if !has_rebooted && run.holder.life() != Life::Dead {
        return Ok(None);
    }
    secure_results_late(pool, attempt);
    let end = attempt.publish_end(&judge(attempt, has_rebooted, stop))?;
    let guard = Guard::take(pool)?;
    for name in run.gpus.iter().filter_map(|gpu| LockName::gpu(&gpu.uuid)) {
        guard.sweep(&name, |_| false)?;
        guard.sweep_sharers(&name)?;
    }
    drop(guard);
    conclude(pool, attempt, &end)?;
    Ok(Some(end))
}

/// Settles an attempt whose Slurm job has left it, in that state.
pub fn settle_after_slurm(pool: &Pool, attempt: &Attempt, state: SlurmState) -> Result<End> {
    // What Slurm printed at the time says more than a mere cancel or requeue does.
    let printed = || slurm::stop_in_output(attempt);
    let stop = match state {
        SlurmState::Requeued if attempt.exit_code().is_some() => printed(),
        SlurmState::Requeued | SlurmState::Cancelled => printed().or(state.stop()),
        _ => state.stop().or_else(printed),
    };
    secure_results_late(pool, attempt);
    declare(pool, attempt, &judge(attempt, false, stop))
}

/// Takes the artifacts of an attempt whose processes are gone, and closes what it has written into its folder.
pub(crate) fn secure_results(
    pool: &Pool,
    attempt: &Attempt,
    spec: &Spec,
    ended_at: Option<Timestamp>,
) -> Result<()> {
    artifacts::take(pool, attempt, spec, ended_at).and(results::close_own_files(attempt, spec))
}

/// The same for a job that has outlived its supervisor. If this fails the attempt must still end, and its artifacts
/// are then judged by their times.
fn secure_results_late(pool: &Pool, attempt: &Attempt) {
    if attempt.dir.has(files::END).is_ok_and(|has_ended| !has_ended) {
        let _ = attempt.spec().and_then(|spec| secure_results(pool, attempt, &spec, attempt.exited_at()));
    }
}

/// The end that [`settle`] would write now, without writing it.
pub(crate) fn verdict(attempt: &Attempt) -> Result<Option<End>> {
    Ok(match attempt.claimant()? {
        Some(Claimant::Run(run)) if run.holder.life() == Life::Dead => {
            Some(attempt.end()?.unwrap_or_else(|| judge(attempt, run.holder.machine.has_rebooted(), None)))
        }
        _ => None,
    })
}

/// The supervisor would find the `cancel` file by itself. This spares the wait, and stands in for
/// a supervisor that is dead.
pub(crate) fn hasten_cancel(pool: &Pool, attempt: &Attempt) -> Result<()> {
    if let Some(Claimant::Run(Run { holder, .. })) = attempt.claimant()?
        && let Some(supervisor) = holder.supervisor_here()
    {
        let _ = kill(supervisor, Signal::SIGTERM);
        return Ok(());
    }
    settle(pool, attempt).map(drop)
}

/// The job lives on here without its supervisor.
fn is_orphaned(run: &Run) -> bool {
    run.holder.life() == Life::Alive && run.holder.supervisor.is_gone()
}

fn judge(attempt: &Attempt, host_rebooted: bool, stop: Option<Stop>) -> End {
    let overdue = || {
        attempt.dir.has(files::OVERDUE).ok()?.then(|| attempt.spec().ok()?.time_limit())?.map(Stop::TimeLimit)
    };
    let stop = attempt.is_cancel_requested().then_some(Stop::Cancel).or(stop).or_else(overdue);
    let recorded = attempt.evidence(attempt.spec().is_ok_and(|spec| spec.may_retry()));
    // Only `lost` goes without an exit code, and only a kill keeps `launch.sh` from leaving one.
    let killed = (stop.is_some() && recorded.command_ran).then_some(128 + Signal::SIGKILL as i32);
    let evidence = Evidence { stop, host_rebooted, exit_code: recorded.exit_code.or(killed), ..recorded };
    End::judge(&evidence, attempt.exited_at().unwrap_or_else(Timestamp::now))
}

/// With no subreaper above them, processes leave the tree as their parents die. So every process
/// that was once seen in it is remembered.
fn end_orphans(run: &Run, grace: Duration) {
    /// A process stuck in the driver outlives KILL, and then keeps its lock.
    const AFTER_KILL: Duration = Duration::from_secs(10);
    let mut waves = Waves::new(Pid::from_raw(run.holder.group.pid), grace);
    let mut known = descendants::of_orphans(&run.holder, &[]);
    while !known.is_empty() && waves.elapsed() < grace + AFTER_KILL {
        waves.step(&known);
        sleep(waves.pause());
        known = descendants::of_orphans(&run.holder, &known);
    }
}
