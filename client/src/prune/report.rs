//! What a prune has deleted, and what it has kept.

use gpudibs_jobs::JobId;
use gpudibs_jobs::frozen::OnlyCopy;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Default, Serialize, JsonSchema)]
pub struct PruneReport {
    pub dry_run: bool,
    pub with_results: bool,
    pub removed: Vec<JobId>,
    /// Old enough, but an unfinished job depends on them.
    pub kept: Vec<JobId>,
    /// Old enough, but they have results that exist nowhere else.
    pub kept_for_results: Vec<JobId>,
    /// The results that exist nowhere else. They are kept, unless `with_results` is set.
    pub results: Vec<ResultReport>,
    /// The snapshots, and the versions of the code on hosts, that were removed.
    pub code: Vec<String>,
    pub helpers: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ResultReport {
    /// `None` for output in a frozen tree.
    pub job_id: Option<JobId>,
    /// `None` for a file in the pool.
    pub host: Option<String>,
    pub path: String,
    pub bytes: u64,
}

impl PruneReport {
    pub(super) fn add_results(&mut self, job: Option<&JobId>, host: Option<&str>, files: Vec<OnlyCopy>) {
        let report = |OnlyCopy { path, bytes }| ResultReport {
            job_id: job.cloned(),
            host: host.map(Into::into),
            path: path.to_string(),
            bytes,
        };
        self.results.extend(files.into_iter().map(report));
    }
}
