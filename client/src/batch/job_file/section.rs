//! One `[[jobs]]` table, or one line of a list of commands.

use std::rc::Rc;

use crate::request::JobRequest;

pub struct Section {
    pub name: String,
    pub origin: Rc<str>,
    pub request: Rc<JobRequest>,
    pub fingerprint: String,
    /// Names of other sections, each with its line and whether it must complete.
    pub after: Vec<(String, usize, bool)>,
}
