//! Many jobs from one command: sweeps and job files.
//!
//! Both become a [`BatchPlan`], which is checked whole before anything is submitted. A planned job is small, and is
//! resolved again when its turn comes, so memory stays low.

mod artifact_paths;
mod job_file;
pub mod job_lines;
mod ledger;
mod lints;
mod plan;
mod planned;
mod submitter;

pub use plan::BatchPlan;
pub use submitter::{BatchForecast, BatchOutcome, ForecastJob, Progress, Prospect, Submitter};
