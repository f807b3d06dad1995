//! Each user's index of the attempts that someone is at work on.
//!
//! `users/<user>/active/` has an empty file, a **sign of life**, for each launcher and supervisor at
//! work on an attempt. It is made before the step that could leave the attempt stranded, touched
//! while its process lives, and removed once the attempt is in other hands or concluded. So an old
//! sign leads to whatever needs settling.

use std::time::Duration;

use gpudibs_pool::{Dir, Pool, Result, Timestamp, hosts};

use crate::{Attempt, AttemptId, Claimant, Run, Tickets, history};

/// How often a sign of life is touched.
pub const HEARTBEAT: Duration = Duration::from_secs(3);
/// A sign this old makes the next command ask its host.
pub const STALE: Duration = Duration::from_secs(10);

pub const ACTIVE: &str = "active";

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

    /// Returns its folder, for [`Sign::renew`].
    pub fn show(&self, pool: &Pool) -> Result<Dir> {
        let folder = pool.my_folder(ACTIVE)?;
        folder.touch(&self.file_name()).map(|()| folder)
    }

    /// Shows it in place of one that has served its purpose, which spares making a file.
    pub fn replace(&self, pool: &Pool, old: &Sign) -> Result<()> {
        let folder = pool.my_folder(ACTIVE)?;
        let _ = folder.rename(&old.file_name(), &folder, &self.file_name());
        folder.touch(&self.file_name())
    }

    /// Shows it again in one call. Returns false if it is gone.
    pub fn renew(&self, folder: &Dir) -> bool {
        folder.touch_if_there(&self.file_name()).unwrap_or(false)
    }

    pub fn withdraw(&self, pool: &Pool) -> Result<()> {
        pool.my_folder(ACTIVE)?.remove(&self.file_name())
    }
}

/// A user's signs of life, each with when it was last shown.
pub fn signs(pool: &Pool, user: &str) -> Result<Vec<(Sign, Timestamp)>> {
    let Some(dir) = pool.user_folder(user, ACTIVE)? else { return Ok(Vec::new()) };
    let entry = |name: &String| Some((Sign::parse(name)?, dir.touched_at(name).ok()??));
    Ok(dir.names()?.iter().filter_map(entry).collect())
}

/// The attempts that those signs are for, which takes no call for each.
pub fn attempts(pool: &Pool, user: &str) -> Result<Vec<AttemptId>> {
    let names = pool.user_folder(user, ACTIVE)?.map(|dir| dir.names()).transpose()?.unwrap_or_default();
    Ok(names.iter().filter_map(|name| Some(Sign::parse(name)?.attempt)).collect())
}

/// The caller's attempts that a supervisor on this host has begun to work on.
pub fn attempts_on(pool: &Pool, host: &str) -> Result<Vec<AttemptId>> {
    let signs = pool.my_folder(ACTIVE)?.names()?.into_iter().filter_map(|name| Sign::parse(&name));
    Ok(signs.filter(|sign| sign.host.as_deref() == Some(host)).map(|sign| sign.attempt).collect())
}

/// Everyone's runs on hosts without the shared disk, whose locks cannot be seen from here.
pub fn unshared_runs(pool: &Pool) -> Result<Vec<(Attempt, Run)>> {
    if pool.settings.unshared_hosts().next().is_none() {
        return Ok(Vec::new());
    }
    let (jobs, mut runs) = (pool.jobs()?, Vec::new());
    let is_unshared = |sign: &Sign| sign.host.as_ref().is_some_and(|host| !pool.settings.host(host).shared);
    let run = |sign: Sign| {
        let attempt = Attempt::open(&jobs, &sign.attempt).ok()??;
        let claim = attempt.claim().ok()?.filter(|claim| claim.token == sign.token)?;
        let Claimant::Run(run) = claim.by else { return None };
        attempt.end().ok()?.is_none().then_some((attempt, run))
    };
    for user in pool.users()?.names()? {
        let names = pool.user_folder(&user, ACTIVE).ok().flatten().and_then(|dir| dir.names().ok());
        runs.extend(
            names.iter().flatten().filter_map(|name| Sign::parse(name)).filter(is_unshared).filter_map(run),
        );
    }
    Ok(runs)
}

/// Moves an attempt that has ended into the [`history`]. Until that is done, a sign or else its ticket leads to it.
pub fn retire(pool: &Pool, tickets: &Tickets, attempt: &AttemptId, ended_at: Timestamp) -> Result<()> {
    let (active, prefix) = (pool.my_folder(ACTIVE)?, format!("{attempt}+"));
    let mut signs: Vec<String> =
        active.names()?.into_iter().filter(|name| name.starts_with(&prefix)).collect();
    let Some(last) = signs.pop() else {
        history::enter(pool, &attempt.job, ended_at, None)?;
        return tickets.remove(attempt);
    };
    tickets.remove(attempt)?;
    signs.iter().try_for_each(|name| active.remove(name))?;
    history::enter(pool, &attempt.job, ended_at, Some((&active, &last)))
}
