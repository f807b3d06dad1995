//! How a runner shows that it is there, and how it is handed a ticket.
//!
//! `users/<user>/runners/<host>+<helper>` is its sign of life, and says what it sees. Beside it,
//! `inbox/<host>+<helper>/` holds the ids in its hand. An id is handed over under the guard, and a
//! runner leaves only under the guard, with an empty inbox. So a ticket that arrives as a runner exits
//! is either seen by it, or finds none and starts another.

use std::io;
use std::sync::LazyLock;

use gpudibs_jobs::{AttemptId, Launcher, ProcessLimits, index};
use gpudibs_locks::{Guard, Life};
use gpudibs_policy::{Gpu, HostView};
use gpudibs_pool::{Dir, OsText, Pool, Result, Timestamp, Transport, WithPath, account, hosts, record};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::roll;
use crate::{detach, entry, logind};

const RUNNERS: &str = "runners";
const INBOX: &str = "inbox";

/// Raised by each release whose jobs an earlier release's runner would start wrongly.
const GENERATION: u32 = 1;

/// The attempt for which cards are kept, and the latest start of anyone when that began.
pub type Keeping = (AttemptId, i64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub process: Launcher,
    #[serde(default)]
    generation: u32,
    /// What it can give to the jobs that it starts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    limits: Option<Box<ProcessLimits>>,
    /// `None` until the host has been probed.
    pub view: Option<HostView>,
    /// What keeps the host from starting anything.
    pub fault: Option<String>,
    /// What keeps it from starting jobs that need a GPU.
    pub probe_fault: Option<String>,
    pub keeps: Option<Keeping>,
    /// Some attempts that did not start here, with why.
    pub refused: Vec<(AttemptId, String)>,
}

impl Notice {
    pub fn blank() -> Notice {
        static MYSELF: LazyLock<Launcher> = LazyLock::new(Launcher::myself);
        Notice {
            process: MYSELF.clone(),
            generation: GENERATION,
            limits: Some(ProcessLimits::of_myself().into()),
            view: None,
            fault: None,
            probe_fault: None,
            keeps: None,
            refused: Vec::new(),
        }
    }

    /// Without the figures that change from one probe to the next.
    pub(super) fn gist(&self) -> Notice {
        let mut gist = self.clone();
        for card in gist.view.iter_mut().flat_map(|view| &mut view.cards) {
            card.sharers.iter_mut().for_each(|sharer| sharer.pids.clear());
            card.advice = None;
            let process_count = Some(u64::from(!card.is_idle()));
            (card.gpu, card.just_released) = (Gpu { process_count, ..card.gpu.emptied() }, false);
        }
        gist
    }
}

/// A runner as its file shows it.
pub struct Runner {
    pub host: String,
    pub helper: String,
    pub seen_at: Timestamp,
    pub notice: Option<Notice>,
}

impl Runner {
    pub fn is_live(&self) -> bool {
        self.seen_at.age() <= index::STALE
            && self.notice.as_ref().is_some_and(|notice| notice.process.life() != Life::Dead)
    }

    /// Not the same as not live: a later release's notice cannot be read.
    pub fn is_quiet(&self) -> bool {
        self.seen_at.age() > index::STALE
            || self.notice.as_ref().is_some_and(|notice| notice.process.life() == Life::Dead)
    }

    /// Removes the file of a runner that is no longer wanted. Should it live, it writes another.
    pub fn forget(&self, pool: &Pool) -> Result<()> {
        pool.my_folder(RUNNERS)?.remove(&format!("{}+{}", self.host, self.helper))
    }
}

/// A user's runners, live or not: on one host, or on all.
pub fn runners(pool: &Pool, user: &str, only_on: Option<&str>) -> Vec<Runner> {
    look(pool, user, |host, _| only_on.is_none_or(|only| only == host), |_| true)
}

/// Enough to tell which of the caller's runners are quiet: a notice is read only if this machine
/// could prove its process dead.
pub fn sightings(pool: &Pool) -> Vec<Runner> {
    let name = account::host_name();
    let is_here = |host: &str| {
        let listed = pool.settings.host(host);
        name.split('.').next() == host.split('.').next()
            || listed.transport == Transport::Local
            || !listed.shared
    };
    look(pool, &account::my_name(), |_, _| true, is_here)
}

/// The caller's runners that live, and must be replaced before it publishes a job: those of earlier releases, and
/// those that have inherited narrower limits than its own from another command.
pub fn outdated(pool: &Pool, own_helper: &str) -> Vec<Runner> {
    let mut others = look(pool, &account::my_name(), |_, helper| helper != own_helper, |_| true);
    others.retain(|runner| runner.notice.as_ref().is_some_and(|notice| notice.generation < GENERATION));
    let is_local = |host: &str, helper: &str| {
        helper == own_helper && pool.settings.host(host).transport == Transport::Local
    };
    let is_narrower = |runner: &Runner| {
        let (own, notice) = (
            ProcessLimits::of_myself(),
            runner.notice.as_ref().filter(|notice| notice.process.machine.is_here()),
        );
        notice
            .and_then(|notice| notice.limits.as_ref())
            .is_some_and(|limits| !limits.can_give(&own) && own.can_give(limits))
    };
    if pool.settings.hosts.iter().any(|host| host.transport == Transport::Local) {
        others.extend(look(pool, &account::my_name(), is_local, |_| true).into_iter().filter(is_narrower));
    }
    others.retain(Runner::is_live);
    others
}

/// `lists` is given each runner's host and helper.
fn look(
    pool: &Pool,
    user: &str,
    lists: impl Fn(&str, &str) -> bool,
    reads: impl Fn(&str) -> bool,
) -> Vec<Runner> {
    let Ok(Some(dir)) = pool.user_folder(user, RUNNERS) else { return Vec::new() };
    let runner = |name: &String| {
        let (host, helper) = name
            .split_once('+')
            .filter(|(host, helper)| hosts::check_name(host).is_ok() && lists(host, helper))?;
        let seen_at = dir.touched_at(name).ok()??;
        let notice = reads(host).then(|| record::read(&dir, name).ok()?).flatten();
        Some(Runner { host: host.into(), helper: helper.into(), seen_at, notice })
    };
    dir.names().unwrap_or_default().iter().filter_map(runner).collect()
}

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub pool: OsText,
    pub host: String,
}

/// Puts the ids into the hand of this host's runner, and starts one if there is none.
pub(crate) fn hand_over(pool: &Pool, host: &str, attempts: &[AttemptId]) -> Result<()> {
    if Post::of(host).deliver(pool, attempts)? {
        return Ok(());
    }
    let order = Order { pool: OsText::new(pool.path()), host: host.into() };
    logind::check_host(pool, host).map_err(io::Error::other).with_path("start a runner for", pool.path())?;
    let started = detach::start::<Result<(), String>>(entry::RUNNER, &order)
        .and_then(|answer| answer.map_err(io::Error::other));
    started.with_path("start a runner for", pool.path())
}

/// The place of this release's runner on one host.
#[derive(Clone)]
pub struct Post {
    host: String,
    name: String,
}

impl Post {
    pub(super) fn of(host: &str) -> Post {
        Post::new(host, &entry::helper_name())
    }

    pub fn new(host: &str, helper: &str) -> Post {
        Post { host: host.into(), name: format!("{host}+{helper}") }
    }

    /// Ends the caller's [`outdated`] runners for this host. A runner may die at any step, and its jobs go on.
    fn end_outdated(&self, pool: &Pool) -> Result<()> {
        let own_helper = self.name.split_once('+').map_or("", |(_, helper)| helper);
        for runner in outdated(pool, own_helper).iter().filter(|runner| runner.host == self.host) {
            if let Some(Notice { process, .. }) =
                runner.notice.as_ref().filter(|it| it.process.life() == Life::Alive)
            {
                // It may have left by itself meanwhile.
                let _ = kill(Pid::from_raw(process.process.pid), Signal::SIGKILL);
                runner.forget(pool)?;
            }
        }
        Ok(())
    }

    /// Puts the ids into the inbox. Returns whether a runner on this machine will find them.
    pub fn deliver(&self, pool: &Pool, attempts: &[AttemptId]) -> Result<bool> {
        self.end_outdated(pool)?;
        let _guard = Guard::take(pool)?;
        if !attempts.is_empty() {
            let inbox = self.inbox(pool)?;
            attempts.iter().try_for_each(|id| inbox.touch(&id.to_string()))?;
        }
        Ok(self.occupant(pool)?.is_some())
    }

    pub fn inbox(&self, pool: &Pool) -> Result<Dir> {
        pool.my_folder(INBOX)?.ensure_child(&self.name, 0o755)
    }

    /// Returns false if another runner has the post.
    pub fn take(&self, pool: &Pool) -> Result<bool> {
        let _guard = Guard::take(pool)?;
        if self.occupant(pool)?.is_some() {
            return Ok(false);
        }
        let is_dead = |runner: &Runner| {
            runner.notice.as_ref().is_some_and(|notice| notice.process.life() == Life::Dead)
        };
        runners(pool, &account::my_name(), Some(&self.host))
            .iter()
            .filter(|runner| is_dead(runner))
            .try_for_each(|runner| runner.forget(pool))?;
        pool.my_folder(RUNNERS)?.replace_unsynced(&self.name, &record::encode(&Notice::blank()))?;
        roll::join(pool, &self.host);
        Ok(true)
    }

    /// Writes the notice, and returns its folder. `None` if the file has come to be another runner's.
    pub fn show(&self, pool: &Pool, notice: &Notice) -> Result<Option<Dir>> {
        if self.occupant(pool)?.is_some_and(|shown| shown.process != notice.process) {
            return Ok(None);
        }
        let dir = pool.my_folder(RUNNERS)?;
        dir.replace_unsynced(&self.name, &record::encode(notice)).map(|()| Some(dir))
    }

    /// Shows a sign of life in one call. Returns false if the file is gone.
    pub fn touch(&self, folder: &Dir) -> bool {
        folder.touch_if_there(&self.name).unwrap_or(false)
    }

    /// Returns false, and stays, if an id has been handed over.
    pub fn leave(&self, pool: &Pool) -> Result<bool> {
        let _guard = Guard::take(pool)?;
        // Only an empty folder can be removed, so this does not rest on a listing.
        match std::fs::remove_dir(pool.my_folder(INBOX)?.join(&self.name)) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(false),
            _ => {
                roll::leave(pool, &self.host);
                pool.my_folder(RUNNERS)?.remove(&self.name).map(|()| true)
            }
        }
    }

    /// A second runner does no harm, so one that cannot be proved alive does not count.
    fn occupant(&self, pool: &Pool) -> Result<Option<Notice>> {
        let notice = record::read::<Notice>(&pool.my_folder(RUNNERS)?, &self.name).ok().flatten();
        Ok(notice.filter(|notice| notice.process.life() == Life::Alive))
    }
}

#[cfg(test)]
mod tests {
    use gpudibs_jobs::JobId;

    use super::*;

    #[test]
    fn a_runner_cannot_leave_with_an_id_in_its_hand() {
        let temporary = tempfile::tempdir().unwrap();
        Dir::open(temporary.path()).unwrap().replace("hosts.txt", b"a\n").unwrap();
        let (pool, post) = (Pool::open(temporary.path()).unwrap(), Post::of("a"));
        assert!(post.take(&pool).unwrap() && !post.take(&pool).unwrap());

        let id = JobId::new("late", Timestamp::now()).attempt(1);
        hand_over(&pool, "a", std::slice::from_ref(&id)).unwrap();
        assert!(!post.leave(&pool).unwrap());
        post.inbox(&pool).unwrap().remove(&id.to_string()).unwrap();
        assert!(post.leave(&pool).unwrap());
        assert!(runners(&pool, &account::my_name(), None).is_empty());
    }
}
