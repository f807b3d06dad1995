//! Which job has a key of `submit --key`. `users/<user>/keys/<digest>/<n>` names each job that has had it.
//!
//! A job takes its key after its folder is published, and before it can start. So a key always leads to a job, and of two
//! submits that race, only the one whose `link` wins goes on.

use gpudibs_pool::{Pool, Result, digest};
use serde::{Deserialize, Serialize};

use crate::{JobId, numbered};

const FOLDER: &str = "keys";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Taken {
    job: JobId,
}

/// How many jobs have had the key, and the last of them.
pub fn last_job(pool: &Pool, key: &str) -> Result<(u32, Option<JobId>)> {
    let (count, last) = numbered::last::<Taken>(&pool.my_folder(FOLDER)?, &digest(key.as_bytes()))?;
    Ok((count, last.map(|taken| taken.job)))
}

/// Gives the key to the job, if `count` jobs have had it still. Returns whether it has.
pub fn take(pool: &Pool, key: &str, count: u32, job: &JobId) -> Result<bool> {
    numbered::add(&pool.my_folder(FOLDER)?, &digest(key.as_bytes()), count, &Taken { job: job.clone() })
}
