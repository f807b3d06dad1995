//! What a sweep may have: how many jobs and values, and which keys.

use gpudibs_jobs::placeholders;

use crate::failure::{Failure, Result};

pub const MOST_JOBS: usize = 100_000;

/// Jobs times keys.
pub const MOST_VALUES: usize = 5_000_000;

pub fn too_many() -> Failure {
    Failure::usage(format!("that is more than {MOST_JOBS} jobs")).hint("split it up, or let each job do more")
}

pub fn too_many_values() -> Failure {
    Failure::usage(format!("that is more than {MOST_VALUES} values in all"))
        .hint("split it up, or leave out the keys that are not used")
}

pub fn check_key(key: &str) -> Result<()> {
    if key.starts_with(placeholders::OWN_PREFIX) {
        return Err(Failure::usage(format!("`{key}` cannot be a key: gpudibs fills in those that start so")));
    }
    if key.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
    {
        return Ok(());
    }
    Err(Failure::usage(format!(
        "`{key}` cannot be a key: start with a letter, and use only a to z, digits and _ - ."
    )))
}
