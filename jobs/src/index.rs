//! Each user's index of jobs, so that no everyday command has to open all of `jobs/`.
//!
//! `users/<user>/active/` has an empty file, a **sign of life**, for each launcher and supervisor at
//! work on an attempt. It is made before the step that could leave the attempt stranded, touched
//! while its process lives, and removed once the attempt is in other hands or concluded. So an old
//! sign leads to whatever needs settling. `users/<user>/recent/` names the jobs that ended last.

use std::time::Duration;

use gpudibs_pool::{Pool, Result, Timestamp, account, hosts};

use crate::{AttemptId, JobId};

/// How often a sign of life is touched.
pub const HEARTBEAT: Duration = Duration::from_secs(3);
/// A sign this old makes the next command ask its host.
pub const STALE: Duration = Duration::from_secs(10);

const ACTIVE: &str = "active";
const RECENT: &str = "recent";
const RECENT_KEPT: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub struct Sign {
    pub attempt: AttemptId,
    /// `None` for a launcher.
    pub host: Option<String>,
    /// Tells apart those who compete for one attempt.
    pub token: String,
}

impl Sign {
    fn file_name(&self) -> String {
        format!("{}+{}+{}", self.attempt, self.token, self.host.as_deref().unwrap_or_default())
    }

    fn parse(name: &str) -> Option<Sign> {
        let (attempt, rest) = name.split_once('+')?;
        let (token, host) = rest.split_once('+')?;
        if !host.is_empty() {
            hosts::check_name(host).ok()?;
        }
        Some(Sign {
            attempt: AttemptId::parse(attempt)?,
            token: token.into(),
            host: (!host.is_empty()).then(|| host.into()),
        })
    }

    pub fn show(&self, pool: &Pool) -> Result<()> {
        pool.my_folder(ACTIVE)?.touch(&self.file_name())
    }

    pub fn withdraw(&self, pool: &Pool) -> Result<()> {
        pool.my_folder(ACTIVE)?.remove(&self.file_name())
    }
}

/// A user's signs of life, each with when it was last shown.
pub fn signs(pool: &Pool, user: &str) -> Result<Vec<(Sign, Timestamp)>> {
    dated(pool, user, ACTIVE, Sign::parse)
}

/// The caller's attempts that a supervisor on this host has begun to work on.
pub fn attempts_on(pool: &Pool, host: &str) -> Result<Vec<AttemptId>> {
    let signs = pool.my_folder(ACTIVE)?.names()?.into_iter().filter_map(|name| Sign::parse(&name));
    Ok(signs.filter(|sign| sign.host.as_deref() == Some(host)).map(|sign| sign.attempt).collect())
}

/// A user's jobs that ended last, the latest first.
pub fn recent(pool: &Pool, user: &str) -> Result<Vec<JobId>> {
    let mut jobs = dated(pool, user, RECENT, JobId::parse)?;
    jobs.sort_by(|a, b| (b.1, &b.0).cmp(&(a.1, &a.0)));
    let older = jobs.split_off(RECENT_KEPT.min(jobs.len()));
    if !older.is_empty() && user == account::my_name() {
        let dir = pool.my_folder(RECENT)?;
        older.iter().try_for_each(|(job, _)| dir.remove(job.as_str()))?;
    }
    Ok(jobs.into_iter().map(|(job, _)| job).collect())
}

/// Moves an attempt that has ended from the active to the recent ones.
pub fn retire(pool: &Pool, attempt: &AttemptId) -> Result<()> {
    pool.my_folder(RECENT)?.touch(attempt.job.as_str())?;
    let (active, prefix) = (pool.my_folder(ACTIVE)?, format!("{attempt}+"));
    active.names()?.iter().filter(|name| name.starts_with(&prefix)).try_for_each(|name| active.remove(name))
}

pub fn forget(pool: &Pool, job: &JobId) -> Result<()> {
    pool.my_folder(RECENT)?.remove(job.as_str())
}

fn dated<T>(
    pool: &Pool,
    user: &str,
    folder: &str,
    parse: fn(&str) -> Option<T>,
) -> Result<Vec<(T, Timestamp)>> {
    let Some(dir) = pool.user_folder(user, folder)? else {
        return Ok(Vec::new());
    };
    let entry = |name: &String| Some((parse(name)?, dir.touched_at(name).ok()??));
    Ok(dir.names()?.iter().filter_map(entry).collect())
}
