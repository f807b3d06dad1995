//! Gathering all that is wrong with a list of jobs, so that one run of the command shows it.

use crate::failure::{Failure, Result};

/// How many faults are listed.
const MOST_FAULTS: usize = 50;

#[derive(Default)]
pub struct Faults(Vec<Failure>);

impl Faults {
    pub fn add(&mut self, origin: Option<&str>, failure: Failure) {
        if self.0.len() > MOST_FAULTS {
            return;
        }
        let message =
            origin.map_or_else(|| failure.message.clone(), |origin| format!("{origin}: {}", failure.message));
        if self.0.iter().all(|known| known.message != message) {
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
