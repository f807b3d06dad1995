//! What fair share goes by: how many GPUs each user holds, and when each last had a start.

use std::collections::HashSet;

use gpudibs_locks::{Found, Life, LockName, Locks};
use gpudibs_policy::Needs;
use gpudibs_pool::{Pool, Result, account};
use serde::{Deserialize, Serialize};

use crate::{Attempt, JobId, index};

const LAST_START: &str = "last-start";

/// Each locked card's UUID, with each user on it. No lock is opened, but for the caller's own under a limit.
#[derive(Default)]
pub struct Holdings {
    held: HashSet<(String, String)>,
    /// The cards of pre-emptible jobs, which count only among those.
    borrowed: HashSet<(String, String)>,
}

/// `limits.gpus_per_user`, as it keeps one user from taking more.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("the pool allows {} per user, and {user} holds {holds}", gpudibs_policy::count(*.most as usize, "GPU"))]
pub struct GpuLimit {
    pub user: String,
    pub holds: u32,
    pub most: u32,
}

impl Holdings {
    pub fn look(pool: &Pool) -> Result<Holdings> {
        Holdings::look_without(pool, None)
    }

    /// Under a limit, this leaves out what one of the caller's jobs has locked already, on its other hosts.
    fn look_without(pool: &Pool, job: Option<&JobId>) -> Result<Holdings> {
        let is_its = |found: &Found| matches!(found, Found::Lock(lock) if job.is_some_and(|job| job.as_str() == lock.job_id));
        let locks = Locks::open(pool)?;
        // A dead lock of one's own must not use up one's limit.
        let counts = |name: &LockName, uid| {
            uid != account::my_uid()
                || pool.settings.limits.gpus_per_user.is_none()
                || locks.read_live(name).is_some_and(|found| !is_its(&found) && !is_given_up(pool, &found))
        };
        let mut holdings = Holdings::default();
        for name in locks.names()? {
            if let Some(uuid) = name.gpu_uuid()
                && let Some((uid, is_preemptible)) = locks.owner(&name).filter(|(uid, _)| counts(&name, *uid))
            {
                holdings.add(uuid, account::name_of(uid), is_preemptible);
            }
        }
        for (attempt, run) in index::unshared_runs(pool)? {
            run.gpus().iter().for_each(|gpu| holdings.add(&gpu.uuid, attempt.user(), run.is_preemptible()));
        }
        Ok(holdings)
    }

    fn add(&mut self, uuid: &str, user: String, is_preemptible: bool) {
        if is_preemptible { &mut self.borrowed } else { &mut self.held }.insert((uuid.into(), user));
    }

    /// Counts a card that the caller is about to lock.
    pub fn add_mine(&mut self, uuid: &str) {
        self.add(uuid, account::my_name(), false);
    }

    pub fn of(&self, user: &str) -> u32 {
        self.held.iter().filter(|(_, owner)| owner == user).count() as u32
    }

    pub fn borrowed_by(&self, user: &str) -> u32 {
        self.borrowed.iter().filter(|(_, owner)| owner == user).count() as u32
    }

    /// Why the caller may not take this job's GPUs now, if the pool's limit forbids it.
    pub fn over_limit(pool: &Pool, job: &JobId, needs: &Needs) -> Result<Option<GpuLimit>> {
        let gpus = needs.counted_gpus();
        let Some(most) = pool.settings.limits.gpus_per_user.filter(|_| gpus > 0) else { return Ok(None) };
        Ok(Holdings::look_without(pool, needs.spans_hosts().then_some(job))?.exceeds(
            &account::my_name(),
            gpus,
            most,
        ))
    }

    pub fn exceeds(&self, user: &str, gpus: u32, most: u32) -> Option<GpuLimit> {
        let holds = self.of(user);

        (gpus > 0 && holds.saturating_add(gpus) > most).then(|| GpuLimit { user: user.into(), holds, most })
    }
}

/// Whether the lock's holder is in doubt and its attempt has ended. `clean-locks --force` ends the jobs of a host that
/// is gone, and must leave their locks.
fn is_given_up(pool: &Pool, found: &Found) -> bool {
    let (Found::Lock(lock), Life::InDoubt) = (found, found.life()) else { return false };
    let has_ended =
        || {
            let jobs = pool.jobs().ok()?;
            let first = Attempt::open(&jobs, &JobId::parse(&lock.job_id)?.attempt(1)).ok()?;
            let mut attempts = std::iter::successors(first, |attempt| attempt.successor(&jobs).ok()?);
            attempts
                .find(|attempt| {
                    attempt.claim().ok().flatten().is_some_and(|claim| {
                        claim.supervisors().iter().any(|(token, _)| *token == lock.token)
                    })
                })?
                .end()
                .ok()?
        };
    has_ended().is_some()
}

/// When the user last had a job start, in microseconds by the file server's clock. Zero if there was none.
pub fn last_start(pool: &Pool, user: &str) -> i64 {
    let touched = || pool.cached_home(user).ok()??.touched_at(LAST_START).ok()?;
    touched().map_or(0, |time| time.micros())
}

pub fn note_start(pool: &Pool) -> Result<()> {
    pool.in_my_home(|home| home.touch(LAST_START))
}
