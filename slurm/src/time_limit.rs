//! A job's time limit, as Slurm is asked for it.

use std::time::Duration;

use gpudibs_jobs::Spec;
use gpudibs_pool::Pool;

/// Jobs with a shorter limit ask Slurm for their grace period on top, as a partition's limit is rarely this short.
const SHORT_JOB: Duration = Duration::from_secs(600);

/// The time that Slurm is asked for. At its end Slurm signals every process at once, so the supervisor must be first.
/// A short job asks for its grace period on top. A long one may have asked for all that its partition allows.
pub fn minutes_to_ask_for(pool: &Pool, spec: &Spec) -> Option<u64> {
    let limit = spec.time_limit()?;
    let time = if limit < SHORT_JOB { limit + spec.grace(pool) } else { limit };
    Some(time.as_secs().div_ceil(60).max(1) + u64::from(spec.may_run_again()))
}

/// How long after its start a job's stop begins, so that its grace period is over by Slurm's limit.
pub fn time_until_stop(pool: &Pool, spec: &Spec) -> Option<Duration> {
    let (limit, given) = (spec.time_limit()?, Duration::from_secs(60 * minutes_to_ask_for(pool, spec)?));
    Some(given.saturating_sub(spec.grace(pool)).clamp(limit / 2, limit))
}
