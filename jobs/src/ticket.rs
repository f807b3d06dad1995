//! Tickets: `users/<user>/tickets/<attempt>` says that an attempt waits, and what for.
//!
//! A running attempt that may be retried has one too, and the next ticket is written before the last
//! is removed. So while a job may still need starting, its user's runners have a reason to stay.

use std::cmp::Reverse;
use std::time::Duration;

use gpudibs_policy::Needs;
use gpudibs_pool::record::{self, Versioned};
use gpudibs_pool::{Dir, Pool, Result, Staged, Syncing, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{AttemptId, Dependency, DependencyList, Spec};

const FOLDER: &str = "tickets";
const CHANGED: &str = ".changed";
/// In the user's own folder: touched by [`Tickets::wake_runners`].
pub const WAKE: &str = "wake";
/// In the user's own folder: touched whenever a command has compared the runners with the tickets.
const RUNNERS_CHECKED: &str = "runners-checked";

/// All that anyone needs in order to place the attempt in the queue.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    pub submitted_at: Timestamp,
    pub priority: i32,
    pub held: bool,
    pub needs: Needs,
    pub time_limit_ms: Option<u64>,
    /// The dependencies that were not met yet.
    pub after: Vec<Dependency>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after_list: Option<DependencyList>,
    pub not_before: Option<Timestamp>,
    /// The id of its batch, and how many of that may run at once, if that is limited.
    pub throttle: Option<(String, u32)>,
    /// Hosts that have seen the workdir. If it goes, the job fails there instead of waiting for ever.
    pub workdir_seen_by: Vec<String>,
    /// The [revision](crate::Spec::revision) of the job's terms.
    #[serde(default)]
    pub revision: u32,
    /// The job has `--signal` or `--resumes`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_resumable: bool,
    /// The job has `--script`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_script: bool,
}

impl Ticket {
    pub fn of(spec: &Spec) -> Ticket {
        Ticket {
            submitted_at: spec.submitted_at,
            priority: spec.priority,
            held: false,
            needs: spec.needs.clone(),
            time_limit_ms: spec.time_limit_ms,
            after: spec.after.clone(),
            after_list: spec.after_list.clone(),
            not_before: spec.not_before,
            throttle: spec.throttle(),
            workdir_seen_by: Vec::new(),
            revision: spec.revision,
            is_resumable: spec.warning.is_some() || spec.resumes > 0,
            has_script: spec.script.is_some(),
        }
    }

    pub fn has_dependencies(&self) -> bool {
        !self.after.is_empty() || self.after_list.is_some()
    }

    pub fn time_limit(&self) -> Option<Duration> {
        self.time_limit_ms.map(Duration::from_millis)
    }

    /// The sort key among one user's tickets: the smallest goes first.
    pub fn rank(&self) -> (Reverse<i32>, Timestamp) {
        (Reverse(self.priority), self.submitted_at)
    }
}

impl Versioned for Ticket {
    fn version(&self) -> u64 {
        let Needs { preemptible, cpus, memory_mb, .. } = self.needs;
        let has_new_needs = preemptible
            || cpus.is_some()
            || memory_mb.is_some()
            || self.needs.nodes.is_some()
            || self.needs.names_hardware();
        let has_new_terms =
            self.after_list.is_some() || self.revision > 0 || self.is_resumable || self.has_script;
        1 + u64::from(has_new_terms || has_new_needs)
    }
}

/// One user's tickets.
pub struct Tickets {
    pub dir: Dir,
}

impl Tickets {
    pub fn mine(pool: &Pool) -> Result<Tickets> {
        Ok(Tickets { dir: pool.my_folder(FOLDER)? })
    }

    /// Only for removing a ticket that has been read, and for notifying the runners.
    pub fn mine_as_cached(pool: &Pool) -> Result<Tickets> {
        Ok(Tickets { dir: pool.my_cached_folder(FOLDER)? })
    }

    pub fn of(pool: &Pool, user: &str) -> Result<Option<Tickets>> {
        Ok(pool.user_folder(user, FOLDER)?.map(|dir| Tickets { dir }))
    }

    pub fn note_runners_checked(pool: &Pool) -> Result<()> {
        pool.in_my_home(|home| home.touch(RUNNERS_CHECKED))
    }

    pub fn runners_checked_at(pool: &Pool) -> Option<Timestamp> {
        pool.in_my_home(|home| home.touched_at(RUNNERS_CHECKED)).ok()?
    }

    /// Has the caller's next command check that no runner is missing.
    pub fn doubt_runners(pool: &Pool) -> Result<()> {
        pool.in_my_home(|home| home.remove(RUNNERS_CHECKED))
    }

    pub fn ids(&self) -> Result<Vec<AttemptId>> {
        Ok(self.dir.names()?.iter().filter_map(|name| AttemptId::parse(name)).collect())
    }

    pub fn has(&self, id: &AttemptId) -> Result<bool> {
        self.dir.has(&id.to_string())
    }

    pub fn read(&self, id: &AttemptId) -> Result<Option<Ticket>> {
        record::read_versioned(&self.dir, &id.to_string())
    }

    /// Writes a ticket unless the attempt has one. Once this returns, it outlives a power cut.
    pub fn issue(&self, id: &AttemptId, ticket: &Ticket) -> Result<()> {
        self.dir.publish_once(&id.to_string(), &record::encode_versioned(ticket), 0o644)?;
        self.dir.sync()?;
        self.wake_runners_for(ticket)
    }

    /// The first half of [`Tickets::issue_all`].
    pub fn stage(&self, ticket: &Ticket, syncing: Syncing) -> Result<Staged<'_>> {
        self.dir.stage(&record::encode_versioned(ticket), 0o644, syncing)
    }

    /// As [`Tickets::issue`] for each, in this order.
    pub fn issue_all<'a>(
        &self,
        tickets: impl Iterator<Item = (AttemptId, &'a Ticket, Staged<'a>)>,
    ) -> Result<()> {
        let mut must_wake = false;
        for (id, ticket, staged) in tickets {
            staged.publish_once(&id.to_string())?;
            must_wake |= ticket.needs.may_fit_a_full_host();
        }
        self.dir.sync()?;
        if must_wake { self.wake_runners() } else { Ok(()) }
    }

    pub fn replace(&self, id: &AttemptId, ticket: &Ticket) -> Result<()> {
        self.dir.replace(&id.to_string(), &record::encode_versioned(ticket))?;
        self.dir.touch(CHANGED)?;
        self.dir.sync()?;
        self.wake_runners_for(ticket)
    }

    /// When a ticket was last replaced, which a listing does not show.
    pub fn changed_at(&self) -> Option<Timestamp> {
        self.dir.touched_at(CHANGED).ok()?
    }

    /// Tells the user's runners, which watch this folder's time, that a job has ended.
    pub fn notify_runners(&self) -> Result<()> {
        self.dir.touch_if_there(".").map(drop)
    }

    /// Has even the runners of full hosts, which read no tickets otherwise, read them within a minute.
    pub fn wake_runners(&self) -> Result<()> {
        self.dir.touch(&format!("../{WAKE}"))
    }

    fn wake_runners_for(&self, ticket: &Ticket) -> Result<()> {
        if ticket.needs.may_fit_a_full_host() { self.wake_runners() } else { Ok(()) }
    }

    pub fn remove(&self, id: &AttemptId) -> Result<()> {
        self.dir.remove(&id.to_string())
    }
}
