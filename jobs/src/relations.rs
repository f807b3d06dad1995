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
