//! Cancelling, holding and releasing the jobs that Slurm has.

use gpudibs_pool::Pool;
use gpudibs_slurm::Listing;

use crate::context::Context;
use crate::failure::Result;
use crate::job::Job;

/// The cancel is recorded already. If Slurm misses this, the jobs find that record when they start or look.
pub fn cancel(context: &Context, ids: &[String]) {
    let pool = &context.pool;
    for some in ids.chunks(1000) {
        if let Err(error) = gpudibs_slurm::call(pool, "scancel", &[&["--quiet".into()], some].concat()) {
            context.warn(format!(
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
        gpudibs_slurm::call(pool, "scontrol", &[if is_held { "uhold" } else { "release" }, &some.join(",")])?;
    }
    Listing::forget(pool);
    Ok(())
}
