//! What is known while one job file is read.

use std::rc::Rc;

use crate::failure::Failure;
use crate::faults::Faults;
use crate::request::JobRequest;

/// One `[[jobs]]` table.
pub struct Section {
    pub name: String,
    pub origin: Rc<str>,
    pub request: Rc<JobRequest>,
    pub fingerprint: String,
    /// Names of other sections, each with its line and whether it must complete.
    pub after: Vec<(String, usize, bool)>,
}

pub struct Reader<'a> {
    pub label: &'a str,
    pub line_starts: Vec<usize>,
    pub faults: &'a mut Faults,
}

impl Reader<'_> {
    pub fn line(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset) + 1
    }

    pub fn origin(&self, line: usize) -> String {
        format!("{}, line {line}", self.label)
    }

    pub fn fault(&mut self, line: usize, why: impl Into<String>) {
        self.faults.add(Some(&self.origin(line)), Failure::usage(why));
    }
}
