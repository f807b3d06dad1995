//! Ending an attempt whose supervisor is gone. Only its own host can prove that, and stop what is left of it.

use std::thread::sleep;
use std::time::Duration;

use gpudibs_jobs::{Attempt, Claimant, End, Run, Spec, Stop, Warning, settle};
use gpudibs_locks::{Guard, Life, LockName};
use gpudibs_pool::{Pool, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::stop::Waves;
use crate::{descendants, diskless};

/// Settles the attempt if this machine can prove that nobody else will, and says how it ended.
pub fn settle(pool: &Pool, attempt: &Attempt) -> Result<Option<End>> {
    attempt.dir.refresh();
    let run = match attempt.claimant()? {
        Some(Claimant::Run(run)) => run,
        Some(Claimant::End(end)) => return settle::declare(pool, attempt, &end).map(Some),
        None => return Ok(None),
    };
    let mut stop = None;
    if is_orphaned(&run) {
        let spec = attempt.current_spec()?;
        stop = stop_due(attempt, &spec, &run);
        if let Some(stop) = &stop {
            // A job whose stop had begun has had its warning.
            let warning = spec
                .warning
                .as_ref()
                .filter(|_| stop.opens_with_warning() && attempt.recorded_stop().as_ref() != Some(stop));
            if *stop != Stop::Cancel {
                // On a full disk the job is stopped without the record.
                let _ = attempt.record_stop(stop.clone());
            }
            end_orphans(&run, spec.grace(pool), warning.and_then(Warning::signal));
        }
    }
    let has_rebooted = run.holder.machine.has_rebooted() || diskless::proves_reboot(pool, &run)?;
    if !has_rebooted && run.holder.life() != Life::Dead {
        return Ok(None);
    }
    settle::secure_results_late(pool, attempt);
    let end = attempt.publish_end(&settle::judge(attempt, has_rebooted, stop))?;
    let guard = Guard::take(pool)?;
    for name in run.gpus().iter().filter_map(|gpu| LockName::gpu(&gpu.uuid)) {
        guard.remove_stale(&name, |_| false)?;
        guard.remove_stale_sharers(&name)?;
    }
    guard.change_promises(|_| ())?;
    drop(guard);
    settle::conclude(pool, attempt, &end)?;
    Ok(Some(end))
}

/// Why a job that has lost its supervisor is to be stopped now, if it is.
pub fn stop_due(attempt: &Attempt, spec: &Spec, run: &Run) -> Option<Stop> {
    let begun = || attempt.begun_stop().filter(|stop| !matches!(stop, Stop::Warned(_)));
    let overdue = spec.time_limit().filter(|&limit| run.started_at.age() > limit).map(Stop::TimeLimit);
    let unable_to_give_way = run.is_preemptible().then(|| Stop::Preempted("its supervisor has died".into()));
    attempt.is_cancel_requested().then_some(Stop::Cancel).or_else(begun).or(overdue).or(unable_to_give_way)
}

/// The end that [`settle`] would write now, without writing it.
pub fn verdict(attempt: &Attempt) -> Result<Option<End>> {
    Ok(match attempt.claimant()? {
        Some(Claimant::Run(run)) if run.holder.life() == Life::Dead => Some(
            attempt.end()?.unwrap_or_else(|| settle::judge(attempt, run.holder.machine.has_rebooted(), None)),
        ),
        _ => None,
    })
}

/// Acts on a requested cancel now: signals the supervisor, which would find the `cancel` file only later, or settles
/// the attempt if the supervisor is dead.
pub fn hasten_cancel(pool: &Pool, attempt: &Attempt) -> Result<()> {
    if let Some(Claimant::Run(Run { holder, .. })) = attempt.claimant()?
        && let Some(supervisor) = holder.supervisor_here()
    {
        // The supervisor may have just exited. One that lives finds the `cancel` file even without the signal.
        let _ = kill(supervisor, Signal::SIGTERM).and(kill(supervisor, Signal::SIGCONT));
        return Ok(());
    }
    settle(pool, attempt).map(drop)
}

/// Whether the job still runs on this machine although its supervisor is gone.
fn is_orphaned(run: &Run) -> bool {
    run.holder.life() == Life::Alive && run.holder.supervisor.is_gone()
}

/// Stops the processes of a job without a supervisor. With no subreaper above them, they leave the process tree as
/// their parents die, so every process that was once seen in it is remembered.
fn end_orphans(run: &Run, grace: Duration, warning: Option<Signal>) {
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
