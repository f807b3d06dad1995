//! Many jobs from one command: sweeps and job files.
//!
//! Both become a list of [`Draft`]s, which is checked whole before anything is submitted. A draft is
//! small, and is worked out into a job again when its turn comes, so memory stays low.

mod artifact_paths;
pub mod job_file;
mod ledger;
mod slips;
mod submitter;

use std::rc::Rc;

use gpudibs_jobs::placeholders::Point;
pub use ledger::{Ledger, Standing};
pub use submitter::{BatchPlan, Submitter};

use crate::failure::Result;
use crate::faults::Faults;
use crate::request::Options;
use crate::{output, sweep};

/// One job that is yet to be submitted.
pub struct Draft {
    pub options: Rc<Options>,
    pub point: Point,
    /// Where it was written, such as `jobs.toml, line 12`.
    pub origin: Option<Rc<str>>,
    /// The drafts that it depends on, all earlier in the list, each with whether it must complete.
    pub after: Rc<[(usize, bool)]>,
    /// In a job file: the name by which it is known, and a digest of all that was said about it.
    pub identity: Option<(String, String)>,
    /// In a job file: the name of its entry.
    pub entry: Option<Rc<str>>,
}

/// The jobs of a sweep on the command line.
pub fn drafts_of(options: &Options) -> Result<Vec<Draft>> {
    let mut faults = Faults::default();
    let points = sweep::points(&options.sweep, &mut faults, None, sweep::MOST_JOBS);
    faults.into_result()?;
    slips::check(options, &points)?;
    slips::warnings(options, &points).iter().for_each(output::warn);
    let (options, after) = (Rc::new(options.clone()), Rc::<[_]>::from([]));
    Ok(points
        .into_iter()
        .map(|point| Draft {
            options: options.clone(),
            point,
            origin: None,
            after: after.clone(),
            identity: None,
            entry: None,
        })
        .collect())
}
