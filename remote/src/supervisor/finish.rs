//! Recording a job's end, and giving its GPUs back.

use std::io;
use std::thread::sleep;
use std::time::Duration;

use gpudibs_jobs::index::Heartbeat;
use gpudibs_jobs::{
    Attempt, End, Evidence, HostUse, NodeEnd, Run, Spec, Status, Stop, end_node, rests, settle,
};
use gpudibs_locks::Held;
use gpudibs_pool::{OrLog, Pool, Timestamp, account};
use gpudibs_queue::HostSockets;

use super::running_job::RunningJob;
use super::watch::Exit;
use crate::hand_over::hand_over;

pub fn finish(job: RunningJob, exit: Exit) {
    let finished_at = Timestamp::now();
    // A full disk may show only here, and other machines must have all output before the end.
    let unsynced = job.output.used_logs().find_map(|log| log.sync_data().err());
    let unsaved = exit.unsaved.or(unsynced);
    // Slurm signals every process at once, so the job may be gone before this one has heard.
    let by_slurm = job
        .run
        .slurm_job_id
        .as_ref()
        .filter(|_| matches!(exit.stop, None | Some(Stop::Signal | Stop::Warned(_))));
    let stop = by_slurm.and_then(|_| gpudibs_slurm::stop_in_output(&job.attempt)).or(exit.stop);
    let recorded = job.attempt.evidence(job.folder(), Some(&job.spec));
    let evidence = Evidence {
        stop: stop.map(|stop| if job.attempt.is_cancel_requested() { Stop::Cancel } else { stop }),
        exit_code: recorded.exit_code.or(Some(exit.code)),
        killed_for_memory: exit.killed_for_memory,
        ..recorded
    };
    if job.membership.is_some() {
        return finish_node(job, &evidence, exit.host_use, unsaved);
    }
    let mut end = End { host_use: exit.host_use, ..End::judge(&evidence, finished_at) }
        .with_output_error(unsaved)
        .with_artifact_error(settle::secure_results(&job.pool, &job.attempt, &job.spec, None).err());
    // Slurm minds its own nodes. For a host without the shared disk, the machine that fetches the end does this.
    let minds_cards = job.run.slurm_job_id.is_none() && job.run.unshared.is_none();
    if minds_cards {
        end = end.with_free_rerun(&job.attempt, &job.spec, &job.run);
        rests::note_end(&job.pool, &job.spec, &job.run, &end).or_log("note how a job did on its cards");
    }
    drop(job.reserved);
    record(&job.pool, &job.attempt, &job.spec, &end, job.held);
    if minds_cards {
        tell_runner(&job.pool, job.run.host(), &end);
    }
}

/// For one host of a job across hosts.
fn finish_node(job: RunningJob, evidence: &Evidence, host_use: Option<HostUse>, unsaved: Option<io::Error>) {
    let Some(membership) = &job.membership else { return };
    let mut node = NodeEnd::judge(membership.rank, evidence, Timestamp::now());
    node.end = End { host_use, ..node.end }.with_output_error(unsaved).with_free_rerun(
        &job.attempt,
        &job.spec,
        &job.run,
    );
    if !node.has_lost_touch {
        rests::note_end(&job.pool, &job.spec, &job.run, &node.end).or_log("note how a job did on its cards");
    }
    drop(job.reserved);
    let end = record_node(&job.pool, &job.attempt, &membership.whole, &node, job.held, &job.heartbeat);
    end.inspect(|end| tell_runner(&job.pool, job.run.host(), end));
}

fn tell_runner(pool: &Pool, host: &str, end: &End) {
    if end.false_start || end.requeue.is_some() {
        hand_over(pool, host, &[]).or_log("start a runner");
    } else if end.status != Status::Completed {
        // The job's dependants may have to be skipped, even while the host stays full.
        HostSockets::of(pool, host).map(|sockets| sockets.call(&account::my_name())).or_log("call a runner");
    }
}

/// Releases the GPUs and then writes the node's end, so that all are free by the time that another host ends the attempt.
/// Returns the attempt's end if this node is the last.
pub fn record_node(
    pool: &Pool,
    attempt: &Attempt,
    run: &Run,
    node: &NodeEnd,
    held: Option<Held>,
    heartbeat: &Heartbeat,
) -> Option<End> {
    // If releasing fails, the locks become stale when this process exits.
    let _ = held.map(|held| held.release(pool));
    let end = persist(attempt, || end_node(pool, attempt, run, node, false))?;
    if end.is_none() {
        heartbeat.withdraw(pool).or_log("remove a heartbeat");
    }
    end
}

/// Writes the end and releases the GPUs. On a full disk they are released anyway, and the write is retried.
pub fn record(pool: &Pool, attempt: &Attempt, spec: &Spec, end: &End, held: Option<Held>) {
    let mut written = Some(attempt.publish_end(end));
    // If releasing fails, the locks become stale when this process exits.
    let _ = held.map(|held| held.release(pool));
    persist(attempt, || {
        let end = written.take().unwrap_or_else(|| attempt.publish_end(end))?;
        attempt.set_status(end.status)?;
        settle::conclude_after_status(pool, attempt, Some(spec), &end)
    });
}

/// Repeats the writes while their error may pass. `None` if it gives up.
fn persist<T>(attempt: &Attempt, mut write: impl FnMut() -> gpudibs_pool::Result<T>) -> Option<T> {
    let mut pause = Duration::from_millis(100);
    loop {
        match write() {
            Err(error) if is_passing(&error) && !attempt.dir.is_removed() => sleep(pause),
            outcome => return outcome.ok(),
        }
        pause = (pause * 2).min(Duration::from_secs(5));
    }
}

/// Whether the write is worth retrying. After any other error, whoever settles the attempt finds its exit code.
fn is_passing(error: &gpudibs_pool::Error) -> bool {
    error.io_kind().is_some_and(|kind| kind != io::ErrorKind::NotFound)
}
