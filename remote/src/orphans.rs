//! Ending an attempt whose supervisor is gone. Only its own host can prove that, and stop what is left of it.

use std::thread::sleep;
use std::time::Duration;

use gpudibs_jobs::index::Heartbeat;
use gpudibs_jobs::{
    Attempt, Claimant, End, Evidence, NodeEnd, NodeFolder, Run, Spec, Stop, Warning, end_node, settle,
};
use gpudibs_locks::{Guard, Life, LockName};
use gpudibs_pool::{Pool, Result, Timestamp};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::stop::Waves;
use crate::{descendants, diskless};

/// Settles the attempt, or its nodes, as far as this machine can prove that nobody else will. Returns the attempt's end
/// if it has one by then.
pub fn settle(pool: &Pool, attempt: &Attempt) -> Result<Option<End>> {
    attempt.dir.refresh();
    let run = match attempt.claimant_after_go()? {
        Some(Claimant::Run(run)) => run,
        Some(Claimant::End(end)) => return settle::declare(pool, attempt, &end).map(Some),
        None => return Ok(None),
    };
    if run.spans_hosts() {
        return settle_nodes(pool, attempt, &run);
    }
    let Some(evidence) = evidence_if_dead(pool, attempt, attempt, &run)? else { return Ok(None) };
    settle::secure_results_late(pool, attempt);
    let end =
        attempt.publish_end(&End::judge(&evidence, attempt.exited_at().unwrap_or_else(Timestamp::now)))?;
    free_cards(pool, &run)?;
    settle::conclude(pool, attempt, &end)?;
    Ok(Some(end))
}

fn settle_nodes(pool: &Pool, attempt: &Attempt, run: &Run) -> Result<Option<End>> {
    let mut end = None;
    for rank in attempt.unfinished_ranks(run)? {
        let (Some(node), folder) = (run.node_runs().get(rank), attempt.of_rank(rank)?) else { continue };
        let Some(evidence) = evidence_if_dead(pool, attempt, &folder, &node.run)? else { continue };
        free_cards(pool, &node.run)?;
        let node_end = NodeEnd::judge(rank, &evidence, folder.exited_at().unwrap_or_else(Timestamp::now));
        end = end.or(end_node(pool, attempt, run, &node_end, true)?);
        Heartbeat::of_node(&attempt.id, node).withdraw(pool)?;
    }
    Ok(end)
}

/// Stops what one supervisor has left running, if that is due. Returns how it went, once this machine proves it dead.
fn evidence_if_dead(
    pool: &Pool,
    attempt: &Attempt,
    folder: &NodeFolder,
    run: &Run,
) -> Result<Option<Evidence>> {
    let mut stop = None;
    if is_orphaned(run) {
        let spec = attempt.current_spec()?;
        stop = stop_due(attempt, folder, &spec, run);
        if let Some(stop) = &stop {
            // A job whose stop had begun has had its warning.
            let warning = spec
                .warning
                .as_ref()
                .filter(|_| stop.opens_with_warning() && folder.recorded_stop().as_ref() != Some(stop));
            if *stop != Stop::Cancel {
                // On a full disk the job is stopped without the record.
                let _ = folder.record_stop(stop.clone());
            }
            end_orphans(run, spec.grace(pool), warning);
        }
    }
    let has_rebooted = run.holder.machine.has_rebooted() || diskless::proves_reboot(pool, run)?;
    let is_dead = has_rebooted || run.holder.life() == Life::Dead;
    Ok(is_dead.then(|| settle::evidence_left(attempt, folder, has_rebooted, stop)))
}

fn free_cards(pool: &Pool, run: &Run) -> Result<()> {
    let guard = Guard::take(pool)?;
    for name in run.gpus().iter().filter_map(|gpu| LockName::gpu(&gpu.uuid)) {
        guard.remove_stale(&name, |_| false)?;
        guard.remove_stale_sharers(&name)?;
    }
    guard.change_promises(|_| ())
}

/// Why a job, or a node of one, that has lost its supervisor is to be stopped now, if it is.
pub fn stop_due(attempt: &Attempt, folder: &NodeFolder, spec: &Spec, run: &Run) -> Option<Stop> {
    let begun = || folder.begun_stop().filter(|stop| !matches!(stop, Stop::Warned(_)));
    let of_another_node = || {
        spec.needs
            .spans_hosts()
            .then(|| attempt.first_stop().ok()?)
            .flatten()
            .map(|first| first.cause.into_stop())
    };
    let overdue = spec.time_limit().filter(|&limit| run.started_at.age() > limit).map(Stop::TimeLimit);
    let unable_to_give_way = run.is_preemptible().then(|| Stop::Preempted("its supervisor has died".into()));
    attempt
        .is_cancel_requested()
        .then_some(Stop::Cancel)
        .or_else(begun)
        .or_else(of_another_node)
        .or(overdue)
        .or(unable_to_give_way)
}

/// The end that [`settle`] would write now, without writing it.
pub fn verdict(attempt: &Attempt) -> Result<Option<End>> {
    let Some(Claimant::Run(run)) = attempt.claimant()? else { return Ok(None) };
    let (parts, ranks) = (run.parts(), attempt.unfinished_ranks(&run)?);
    if ranks.iter().any(|&rank| parts[rank].holder.life() != Life::Dead) {
        return Ok(None);
    } else if let Some(end) = attempt.end()? {
        return Ok(Some(end));
    } else if !run.spans_hosts() {
        return Ok(Some(settle::judge(attempt, run.holder.machine.has_rebooted(), None)));
    }
    let mut ends = attempt.node_ends()?;
    for rank in ranks {
        let (folder, has_rebooted) = (attempt.of_rank(rank)?, parts[rank].holder.machine.has_rebooted());
        let evidence = settle::evidence_left(attempt, &folder, has_rebooted, None);
        if ends.iter().all(|end| end.rank != rank) {
            ends.push(NodeEnd::judge(rank, &evidence, folder.exited_at().unwrap_or_else(Timestamp::now)));
        }
    }
    attempt.end_of_nodes(&run, &ends).map(Some)
}

/// Acts on a requested cancel now: signals the supervisor, which would find the `cancel` file only later, or settles
/// the attempt if the supervisor is dead.
pub fn hasten_cancel(pool: &Pool, attempt: &Attempt) -> Result<()> {
    let run = if let Some(Claimant::Run(run)) = attempt.claimant()? { Some(run) } else { None };
    let supervisors =
        Vec::from_iter(run.iter().flat_map(Run::parts).map(|part| part.holder.supervisor_here()));
    for &supervisor in supervisors.iter().flatten() {
        // The supervisor may have just exited. One that lives finds the `cancel` file even without the signal.
        let _ = kill(supervisor, Signal::SIGTERM).and(kill(supervisor, Signal::SIGCONT));
    }
    if let [Some(_)] = supervisors[..] { Ok(()) } else { settle(pool, attempt).map(drop) }
}

/// Whether the job still runs on this machine although its supervisor is gone.
fn is_orphaned(run: &Run) -> bool {
    run.holder.life() == Life::Alive && run.holder.supervisor.is_gone()
}

/// Stops the processes of a job without a supervisor. With no subreaper above them, they leave the process tree as
/// their parents die, so every process that was once seen in it is remembered.
fn end_orphans(run: &Run, grace: Duration, warning: Option<&Warning>) {
    /// A process stuck in the driver outlives KILL, and then keeps its lock.
    const AFTER_KILL: Duration = Duration::from_secs(10);
    let mut waves = Waves::new(Pid::from_raw(run.holder.group.pid), grace).opened_by(warning);
    let mut known = descendants::of_orphans(&run.holder, &[]);
    while !known.is_empty() && waves.elapsed() < grace + AFTER_KILL {
        waves.step(&known);
        sleep(waves.pause());
        known = descendants::of_orphans(&run.holder, &known);
    }
}
