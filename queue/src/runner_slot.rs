//! How a runner takes its slot for a host, is handed tickets, and leaves.
//!
//! `users/<user>/inbox/<host>+<helper>/` holds the ids that have been handed to it. An id is handed over under the
//! guard, and a runner leaves only under the guard, with an empty inbox. So a ticket that arrives as a runner exits is
//! either seen by it, or finds no runner and starts another.

use std::io;

use gpudibs_jobs::AttemptId;
use gpudibs_locks::{Guard, Life};
use gpudibs_pool::{Dir, KeptOpen, Pool, Result, account, record};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::runner_status::{RUNNERS, RunnerStatus, SeenRunner, outdated, runners};
use crate::{HostSockets, runner_registry};

const INBOX: &str = "inbox";

/// The slot of the user's runner for one host and one release. One runner holds it at a time.
#[derive(Clone)]
pub struct RunnerSlot {
    host: String,
    helper: String,
    name: String,
}

impl RunnerSlot {
    pub fn new(host: &str, helper: &str) -> RunnerSlot {
        RunnerSlot { host: host.into(), helper: helper.into(), name: format!("{host}+{helper}") }
    }

    /// Ends those of the caller's runners for this host that are [`outdated`] or stopped, or that have lost the pool
    /// because it was moved. A runner may die at any step, and its jobs go on.
    fn end_unfit(&self, pool: &Pool) -> Result<()> {
        let is_stuck = |runner: &SeenRunner| {
            let has_lost_pool = |status: &RunnerStatus| {
                status.pool.as_ref().is_some_and(|path| pool.has_left(path.as_path()))
            };
            runner.status.as_ref().is_some_and(|status| status.is_halted() || has_lost_pool(status))
        };
        let stuck = runners(pool, &account::my_name(), Some(&self.host)).into_iter().filter(is_stuck);
        for runner in
            outdated(pool, &self.helper).into_iter().filter(|runner| runner.host == self.host).chain(stuck)
        {
            if let Some(RunnerStatus { process, .. }) =
                runner.status.as_ref().filter(|it| it.process.life() == Life::Alive)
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
        self.end_unfit(pool)?;
        let _guard = Guard::take(pool)?;
        if !attempts.is_empty() {
            let inbox = self.inbox(pool)?;
            attempts.iter().try_for_each(|id| inbox.touch(&id.to_string()))?;
        }
        // Even without an id, the runner is to read its tickets.
        HostSockets::of(pool, &self.host)?.call(&account::my_name());
        Ok(self.occupant(pool)?.is_some())
    }

    pub fn inbox(&self, pool: &Pool) -> Result<Dir> {
        pool.my_folder(INBOX)?.ensure_child(&self.name, 0o755)
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub(crate) fn register(&self, pool: &Pool) {
        runner_registry::join(pool, &self.host, &self.helper);
    }

    pub(crate) fn show_reservation(&self, pool: &Pool, has_one: bool) {
        runner_registry::show_reservation(pool, &self.host, &self.helper, has_one);
    }

    /// Takes the slot for this process. Returns false if another runner has it.
    pub fn take(&self, pool: &Pool) -> Result<bool> {
        let _guard = Guard::take(pool)?;
        if self.occupant(pool)?.is_some() {
            return Ok(false);
        }
        let is_dead = |runner: &SeenRunner| {
            runner.status.as_ref().is_some_and(|status| status.process.life() == Life::Dead)
        };
        runners(pool, &account::my_name(), Some(&self.host))
            .iter()
            .filter(|runner| is_dead(runner))
            .try_for_each(|runner| runner.forget(pool))?;
        pool.my_folder(RUNNERS)?.replace_unsynced(&self.name, &record::encode(&RunnerStatus::blank(pool)))?;
        self.register(pool);
        Ok(true)
    }

    /// Writes the runner's status. Returns false if another runner has taken the slot.
    pub fn show(&self, pool: &Pool, status: &RunnerStatus) -> Result<bool> {
        if self.occupant(pool)?.is_some_and(|shown| shown.process != status.process) {
            return Ok(false);
        }
        pool.my_cached_folder(RUNNERS)?.replace_unsynced(&self.name, &record::encode(status)).map(|()| true)
    }

    /// The file of the status, whose time is the runner's heartbeat.
    pub(crate) fn open_status(&self, pool: &Pool) -> Result<Option<KeptOpen>> {
        pool.my_cached_folder(RUNNERS)?.keep_open(&self.name)
    }

    /// Gives up the slot. Returns false, and keeps it, if the inbox still holds an id.
    pub fn leave(&self, pool: &Pool) -> Result<bool> {
        let _guard = Guard::take(pool)?;
        // Only an empty folder can be removed, so this does not rest on a listing.
        match std::fs::remove_dir(pool.my_folder(INBOX)?.join(&self.name)) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(false),
            _ => {
                runner_registry::leave(pool, &self.host, &self.helper);
                pool.my_folder(RUNNERS)?.remove(&self.name).map(|()| true)
            }
        }
    }

    /// The status of the runner in the slot, if it is provably alive. In doubt a second may start, which does no harm.
    fn occupant(&self, pool: &Pool) -> Result<Option<RunnerStatus>> {
        let status = record::read::<RunnerStatus>(&pool.my_folder(RUNNERS)?, &self.name).ok().flatten();
        Ok(status.filter(|status| status.process.life() == Life::Alive))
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
        let (pool, slot) = (Pool::open(temporary.path()).unwrap(), RunnerSlot::new("a", "helper"));
        assert!(slot.take(&pool).unwrap() && !slot.take(&pool).unwrap());

        let id = JobId::new("late", gpudibs_pool::Timestamp::now()).attempt(1);
        assert!(slot.deliver(&pool, std::slice::from_ref(&id)).unwrap());
        assert!(!slot.leave(&pool).unwrap());
        slot.inbox(&pool).unwrap().remove(&id.to_string()).unwrap();
        assert!(slot.leave(&pool).unwrap());
        assert!(runners(&pool, &account::my_name(), None).is_empty());
    }
}
