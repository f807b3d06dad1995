//! How a job is tied to others: by depending on them, and by being in a batch.

use serde::{Deserialize, Serialize};

use crate::JobId;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dependency {
    pub job: JobId,
    /// `--after-ok`, as against `--after-any`.
    pub must_complete: bool,
}

/// A job's place in a batch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub id: String,
    pub name: String,
    pub max_running: Option<u32>,
}

/// A reference to a [list](crate::dependency_list) of many dependencies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DependencyList {
    pub id: String,
    pub length: usize,
}

impl DependencyList {
    /// The id may come from another user's ticket.
    pub(crate) fn has_plain_id(&self) -> bool {
        !self.id.is_empty() && self.id.bytes().all(|byte| byte.is_ascii_hexdigit())
    }
}
