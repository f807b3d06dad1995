//! Many jobs from one command: sweeps and job files.
//!
//! Both become a list of [`Draft`]s, which is checked whole before anything is submitted. A draft is
//! small, and is worked out into a job again when its turn comes, so memory stays low.

mod batch_options;
pub mod fields;
pub mod grid;
pub mod job_file;
mod ledger;
pub mod placeholders;
mod submitter;
mod table;

use std::rc::Rc;

pub use batch_options::BatchOptions;
pub use gpudibs_jobs::placeholders::Point;
pub use ledger::{Ledger, Standing};
pub use submitter::{BatchPlan, Submitter};

use crate::failure::{Failure, Result};
use crate::launch::Options;
use crate::output;

pub const MOST_JOBS: usize = 100_000;
/// How many faults are listed.
const MOST_FAULTS: usize = 50;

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
}

/// All that is wrong, so that one run of the command shows it.
#[derive(Default)]
pub struct Faults(Vec<Failure>);

impl Faults {
    pub fn add(&mut self, origin: Option<&str>, failure: Failure) {
        let message =
            origin.map_or_else(|| failure.message.clone(), |origin| format!("{origin}: {}", failure.message));
        if self.0.len() <= MOST_FAULTS && self.0.iter().all(|known| known.message != message) {
            self.0.push(failure.saying(message));
        }
    }

    pub fn note<T>(&mut self, origin: Option<&str>, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|failure| self.add(origin, failure)).ok()
    }

    pub fn into_result(mut self) -> Result<()> {
        if self.0.len() < 2 {
            return self.0.pop().map_or(Ok(()), Err);
        }
        let more = if self.0.len() > MOST_FAULTS { "over " } else { "" };
        self.0.truncate(MOST_FAULTS);
        Err(Failure::usage(format!("{more}{} faults, so nothing was submitted", self.0.len()))
            .details(self.0.iter().flat_map(Failure::lines).collect()))
    }
}

/// `lr=0.1 seed=2`
pub fn describe<K: AsRef<str>, V: AsRef<str>>(point: &[(K, V)]) -> String {
    point
        .iter()
        .map(|(key, value)| format!("{}={}", key.as_ref(), value.as_ref()))
        .collect::<Vec<_>>()
        .join(" ")
}

/// The jobs of a sweep on the command line.
pub fn drafts_of(options: &Options) -> Result<Vec<Draft>> {
    let mut faults = Faults::default();
    let points = grid::points(&options.sweep, &mut faults, None, MOST_JOBS);
    faults.into_result()?;
    placeholders::unused(options, &points).for_each(output::warn);
    let (options, after) = (Rc::new(options.clone()), Rc::<[_]>::from([]));
    Ok(points
        .into_iter()
        .map(|point| Draft {
            options: options.clone(),
            point,
            origin: None,
            after: after.clone(),
            identity: None,
        })
        .collect())
}
