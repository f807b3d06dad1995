//! Gathering all that is wrong with a list of jobs, so that one run of the command shows it.

use crate::context::Context;
use crate::failure::{Failure, Result};

/// How many faults are listed.
const MOST_FAULTS: usize = 50;

#[derive(Default)]
pub struct Faults {
    failures: Vec<Failure>,
    warnings: Vec<String>,
}

impl Faults {
    pub fn add(&mut self, origin: Option<&str>, failure: Failure) {
        if self.failures.len() > MOST_FAULTS {
            return;
        }
        let message =
            origin.map_or_else(|| failure.message.clone(), |origin| format!("{origin}: {}", failure.message));
        if self.failures.iter().all(|known| known.message != message) {
            self.failures.push(failure.saying(message));
        }
    }

    pub fn note<T>(&mut self, origin: Option<&str>, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|failure| self.add(origin, failure)).ok()
    }

    pub fn warn(&mut self, message: String) {
        self.warnings.push(message);
    }

    /// Reports the warnings, and fails if there is any fault.
    pub fn report(self, context: &Context) -> Result<()> {
        self.warnings.iter().for_each(|warning| context.warn(warning));
        self.into_result()
    }

    pub fn into_result(mut self) -> Result<()> {
        if self.failures.len() < 2 {
            return self.failures.pop().map_or(Ok(()), Err);
        }
        let more = if self.failures.len() > MOST_FAULTS { "over " } else { "" };
        self.failures.truncate(MOST_FAULTS);
        Err(Failure::usage(format!("{more}{} faults, so nothing was submitted", self.failures.len()))
            .details(self.failures.iter().flat_map(Failure::lines).collect()))
    }
}
