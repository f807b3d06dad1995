//! What a job's next attempt takes over from the one that has ended: its counts, its backoff, and the cards to avoid.

use std::time::Duration;

use gpudibs_policy::{Blame, Needs};
use gpudibs_pool::{Pool, Result};

use crate::{Attempt, Batch, Claimant, End, Requeue, Spec, Status};

const LONGEST_BACKOFF: Duration = Duration::from_secs(600);
/// The hosts of a job across hosts are chosen by what their runners last said, and those need a moment
/// to say that its cards are free again. Until then, worse hosts would seem to have room sooner.
const LEAST_BACKOFF_ACROSS_HOSTS: Duration = Duration::from_secs(1);

pub(crate) fn next_spec(pool: &Pool, attempt: &Attempt, end: &End, number: u32) -> Result<Spec> {
    let mut spec = attempt.current_spec()?;
    if let Some(batch) = &mut spec.batch {
        batch.max_running = Batch::changed_max_running(pool, &batch.id)?.or(batch.max_running);
    }
    let delay = if end.requeue.is_some() { Duration::ZERO } else { pool.settings.jobs.retry_delay };
    let backoff = (delay * (1 << spec.retries_used.min(16))).min(LONGEST_BACKOFF.max(delay));
    let backoff = if spec.needs.spans_hosts() && spec.slurm.is_none() {
        backoff.max(LEAST_BACKOFF_ACROSS_HOSTS)
    } else {
        backoff
    };
    Ok(Spec {
        retries_used: spec.retries_used + u32::from(!end.false_start && end.requeue.is_none()),
        resumes_used: spec.resumes_used + u32::from(end.requeue == Some(Requeue::Resume)),
        requeued_for: end.requeue.and(end.reason.clone()),
        driver_failures: spec.driver_failures + u32::from(end.blame == Some(Blame::Driver)),
        not_before: Some(end.finished_at + backoff),
        after: Vec::new(),
        after_list: None,
        needs: Needs {
            outgrown_mb: outgrown_by(attempt, end)?.max(spec.needs.outgrown_mb),
            failed_on: cards_to_avoid(attempt, &spec.needs)?,
            ..spec.needs.clone()
        },
        ..spec.again(number)
    })
}

/// The cards on which this attempt and the last few before it have failed. Running out of memory or time is not a
/// card's doing.
pub fn cards_to_avoid(attempt: &Attempt, needs: &Needs) -> Result<Vec<String>> {
    const MOST: usize = 32;
    let mut uuids = needs.failed_on.clone();
    if let Some(Claimant::Run(run)) = attempt.claimant()?
        && run.slurm_job_id.is_none()
        && let Some(end) = attempt.end()?
        && matches!(end.status, Status::Failed | Status::Lost)
        && end.blame != Some(Blame::Program)
    {
        let gpus = run.nodes().get(end.node.unwrap_or(0)).map_or(&[][..], |node| &node.gpus);
        uuids.retain(|uuid| gpus.iter().all(|gpu| gpu.uuid != *uuid));
        uuids.extend(gpus.iter().map(|gpu| gpu.uuid.clone()));
    }
    Ok(uuids.split_off(uuids.len().saturating_sub(MOST)))
}

/// The size of the smallest of the attempt's cards, if it has run out of memory.
fn outgrown_by(attempt: &Attempt, end: &End) -> Result<Option<u64>> {
    let Some(Claimant::Run(run)) = attempt.claimant()?.filter(|_| end.is_gpu_oom()) else {
        return Ok(None);
    };
    Ok(run
        .nodes()
        .iter()
        .skip(end.node.unwrap_or(0))
        .take(1)
        .flat_map(|node| &node.gpus)
        .filter_map(|gpu| gpu.memory_total_mb)
        .min())
}
