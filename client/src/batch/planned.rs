//! The jobs of a batch, before they are submitted.

use std::rc::Rc;

use gpudibs_jobs::placeholders::Point;

use crate::request::JobRequest;

/// One job that is yet to be submitted.
pub struct PlannedJob {
    pub request: Rc<JobRequest>,
    pub point: Point,
    /// Where it was written, such as `jobs.toml, line 12`.
    pub origin: Option<Rc<str>>,
    /// The planned jobs that it depends on, all earlier in the list, each with whether it must complete.
    pub after: Rc<[(usize, bool)]>,
    /// In a job file: the name by which it is known, and a digest of all that was said about it.
    pub identity: Option<(String, String)>,
    /// In a job file: the name of its entry.
    pub entry: Option<Rc<str>>,
}
