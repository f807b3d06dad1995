//! Cancelling on Slurm: by the job's own supervisor if it can, and else by `scancel`.

use std::time::Duration;

use gpudibs_jobs::{AttemptId, Run, files};

use super::control;
use crate::backend::Canceller;
use crate::context::Context;
use crate::failure::Failure;
use crate::job::Job;

/// How long a supervisor in Slurm gets to show that it has begun the stop, before `scancel` is called.
const PATIENCE_ON_SLURM: Duration = Duration::from_secs(10);

pub struct SlurmCanceller<'a> {
    pub context: &'a Context,
    /// The positions of the jobs that `scancel` has not been called for. `None` before the first round.
    pub left: Option<Vec<usize>>,
}

impl Canceller for SlurmCanceller<'_> {
    fn notify(&mut self, jobs: &[Job], _running: Vec<(AttemptId, Run)>, waited: Duration) {
        let grace = jobs.iter().map(|job| job.spec.grace(&self.context.pool)).max().unwrap_or_default();
        let left = self.left.get_or_insert_with(|| (0..jobs.len()).collect());
        let for_slurm = left.extract_if(.., |at| !is_left_to_supervisor(&jobs[*at], waited, grace));
        control::cancel(self.context, &Vec::from_iter(for_slurm.filter_map(|at| jobs[at].slurm_job_id())));
    }

    fn slack(&self) -> Duration {
        PATIENCE_ON_SLURM
    }

    fn explain_delay(&mut self, _unfinished: &[&Job], failure: Failure) -> Failure {
        failure.hint("it acts when the node can; `squeue --me` shows what Slurm is doing")
    }
}

/// `scancel` would signal all of a job's processes at once, and its `--on-end` text too. So it is only for a job that
/// waits, or whose supervisor does not stop it.
fn is_left_to_supervisor(job: &Job, waited: Duration, grace: Duration) -> bool {
    let is_stopping =
        || waited < grace + PATIENCE_ON_SLURM && job.attempt.dir.has(files::STOPPING).unwrap_or(false);
    job.state.run().is_some() && (job.is_finished() || waited < PATIENCE_ON_SLURM || is_stopping())
}
