//! Each user's index of the attempts that a launcher or a supervisor is working on.
//!
//! `users/<user>/active/` has an empty file, a **heartbeat**, for each launcher and supervisor at work on an attempt.
//! It is made before the step that could leave the attempt stranded, touched while its process lives, and removed once
//! the attempt is handed over or concluded. So a stale heartbeat points to an attempt that may need settling.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use gpudibs_pool::{Dir, KeptOpen, Pool, Result, Timestamp, account, hosts};

use crate::{Attempt, AttemptId, Claimant, NodeRun, Run, Tickets, history};

/// How often a heartbeat is touched.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
/// A heartbeat this old makes the next command ask its host about the attempt.
pub const STALE: Duration = Duration::from_secs(10);

const FLAGGED: u32 = 0o744;
pub const ACTIVE: &str = "active";

#[derive(Clone, Debug, PartialEq)]
pub struct Heartbeat {
    pub attempt: AttemptId,
    /// The supervisor's host. `None` for a launcher.
    pub host: Option<String>,
    /// Tells apart the processes that compete for one attempt.
    pub token: String,
}

impl Heartbeat {
    pub fn of_node(attempt: &AttemptId, node: &NodeRun) -> Heartbeat {
        Heartbeat { attempt: attempt.clone(), host: Some(node.run.host().into()), token: node.token.clone() }
    }

    fn file_name(&self) -> String {
        format!("{}+{}+{}", self.attempt, self.token, self.host.as_deref().unwrap_or_default())
    }

    fn parse(name: &str) -> Option<Heartbeat> {
        let (attempt, rest) = name.split_once('+')?;
        let (token, host) = rest.split_once('+')?;
        if !host.is_empty() {
            hosts::check_name(host).ok()?;
        }
        Some(Heartbeat {
            attempt: AttemptId::parse(attempt)?,
            token: token.into(),
            host: (!host.is_empty()).then(|| host.into()),
        })
    }

    /// Creates or touches the heartbeat's file. Returns its folder, for [`Heartbeat::renew`].
    pub fn show(&self, pool: &Pool) -> Result<Dir> {
        let folder = pool.my_folder(ACTIVE)?;
        folder.touch(&self.file_name()).map(|()| folder)
    }

    /// Creates the file of a heartbeat whose token is new.
    pub(crate) fn create(&self, pool: &Pool) -> Result<()> {
        pool.my_cached_folder(ACTIVE)?.create_empty(&self.file_name())
    }

    /// Creates the heartbeat by renaming one that is no longer needed, which spares making a file.
    pub fn replace(&self, pool: &Pool, old: &Heartbeat) -> Result<()> {
        let folder = pool.my_folder(ACTIVE)?;
        // If the rename fails, `touch` makes the file. An old heartbeat that is left behind goes in `retire`.
        let _ = folder.rename(&old.file_name(), &folder, &self.file_name());
        folder.touch(&self.file_name())
    }

    /// Creates or touches the heartbeat's file, and keeps it open for [`Heartbeat::beat`].
    pub fn keep_open(&self, pool: &Pool) -> Result<Option<KeptOpen>> {
        self.show(pool)?.keep_open(&self.file_name())
    }

    /// Touches the file, and returns whether it has been [flagged](Heartbeat::flag). `None` if it is gone.
    pub fn beat(file: &KeptOpen) -> Option<bool> {
        file.touch().map(|about| about.mode() & 0o777 == FLAGGED)
    }

    /// Tells the supervisor of the attempt, if it has one, to look into the attempt's folder. The flag is the mode of
    /// its heartbeat, which it learns with each beat at no further call.
    pub fn flag(pool: &Pool, attempt: &Attempt) -> Result<()> {
        let Some(claim) = attempt.claim()? else { return Ok(()) };
        claim.supervisors().into_iter().try_for_each(|(token, host)| {
            let heartbeat =
                Heartbeat { attempt: attempt.id.clone(), host: Some(host.into()), token: token.into() };
            pool.my_folder(ACTIVE)?.set_mode_of(&heartbeat.file_name(), FLAGGED)
        })
    }

    /// When the file was last touched, by the file server's clock. `None` if it is gone.
    pub fn touched_at(&self, pool: &Pool) -> Result<Option<Timestamp>> {
        pool.my_cached_folder(ACTIVE)?.touched_at(&self.file_name())
    }

    /// Touches the heartbeat's file in one call. Returns false if the file is gone.
    pub fn renew(&self, folder: &Dir) -> bool {
        folder.touch_if_there(&self.file_name()).unwrap_or(false)
    }

    pub fn withdraw(&self, pool: &Pool) -> Result<()> {
        pool.my_cached_folder(ACTIVE)?.remove(&self.file_name())
    }
}

/// Makes the user's heartbeats outlive a power cut.
pub fn sync(pool: &Pool) -> Result<()> {
    pool.my_folder(ACTIVE)?.sync()
}

/// A user's heartbeats, each with when it was last touched.
pub fn heartbeats(pool: &Pool, user: &str) -> Result<Vec<(Heartbeat, Timestamp)>> {
    let Some(dir) = pool.user_folder(user, ACTIVE)? else { return Ok(Vec::new()) };
    let entry = |name: &String| Some((Heartbeat::parse(name)?, dir.touched_at(name).ok()??));
    Ok(dir.names()?.iter().filter_map(entry).collect())
}

/// A user's heartbeats. Cheaper than [`heartbeats`], since it reads no file's time.
pub fn listed(pool: &Pool, user: &str) -> Result<Vec<Heartbeat>> {
    let names = pool.user_folder(user, ACTIVE)?.map(|dir| dir.first_names()).transpose()?.unwrap_or_default();
    Ok(names.iter().filter_map(|name| Heartbeat::parse(name)).collect())
}

/// The attempts for which a user has heartbeats.
pub fn attempts(pool: &Pool, user: &str) -> Result<Vec<AttemptId>> {
    Ok(listed(pool, user)?.into_iter().map(|heartbeat| heartbeat.attempt).collect())
}

/// The caller's attempts that a supervisor on this host has begun to work on.
pub fn attempts_on(pool: &Pool, host: &str) -> Result<Vec<AttemptId>> {
    Ok(listed(pool, &account::my_name())?
        .into_iter()
        .filter(|heartbeat| heartbeat.host.as_deref() == Some(host))
        .map(|heartbeat| heartbeat.attempt)
        .collect())
}

/// Everyone's runs on hosts without the shared disk, whose locks cannot be seen from here.
pub fn unshared_runs(pool: &Pool) -> Result<Vec<(Attempt, Run)>> {
    if pool.settings.unshared_hosts().next().is_none() {
        return Ok(Vec::new());
    }
    let (jobs, mut runs) = (pool.jobs()?, Vec::new());
    let is_unshared =
        |heartbeat: &Heartbeat| heartbeat.host.as_ref().is_some_and(|host| !pool.settings.host(host).shared);
    let run = |heartbeat: Heartbeat| {
        let attempt = Attempt::open(&jobs, &heartbeat.attempt).ok()??;
        let claim = attempt.claim().ok()?.filter(|claim| claim.token == heartbeat.token)?;
        let Claimant::Run(run) = claim.by else { return None };
        attempt.end().ok()?.is_none().then_some((attempt, run))
    };
    for user in pool.users()?.names()? {
        let names = pool.user_folder(&user, ACTIVE).ok().flatten().and_then(|dir| dir.names().ok());
        runs.extend(
            names
                .iter()
                .flatten()
                .filter_map(|name| Heartbeat::parse(name))
                .filter(is_unshared)
                .filter_map(run),
        );
    }
    Ok(runs)
}

/// Moves an ended attempt into the [`history`]. Until then, its heartbeat or else its ticket points to it.
pub fn retire(pool: &Pool, tickets: &Tickets, attempt: &AttemptId, ended_at: Timestamp) -> Result<()> {
    let (active, prefix) = (pool.my_folder(ACTIVE)?, format!("{attempt}+"));
    let mut heartbeats: Vec<String> =
        active.first_names()?.into_iter().filter(|name| name.starts_with(&prefix)).collect();
    let Some(last) = heartbeats.pop() else {
        history::enter(pool, &attempt.job, ended_at, None)?;
        return tickets.remove(attempt);
    };
    tickets.remove(attempt)?;
    heartbeats.iter().try_for_each(|name| active.remove(name))?;
    history::enter(pool, &attempt.job, ended_at, Some((&active, &last)))
}
