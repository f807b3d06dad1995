//! `preempts.d/<n>`: the one host on which a waiting attempt has pre-emptible jobs give way. The last record counts.
//!
//! The runners of all hosts see the same ticket, and each might stop a job for it. So a host first links the next record.

use gpudibs_locks::{KEPT_FOR_ASKER, VICTIMS_SLACK};
use gpudibs_pool::{Pool, Result, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{Attempt, files, numbered};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Preempting {
    host: String,
    /// If the attempt has not started by then, another host may try.
    until: Timestamp,
}

impl Preempting {
    fn keeps_off(&self, host: &str) -> bool {
        self.host != host && self.until > Timestamp::now()
    }
}

impl Attempt {
    /// Whether a host other than this one is making room for the attempt.
    pub fn preempts_elsewhere(&self, host: &str) -> Result<bool> {
        Ok(numbered::last::<Preempting>(&self.dir, files::PREEMPTS)?
            .1
            .is_some_and(|last| last.keeps_off(host)))
    }

    /// Returns whether this is now the one host that may make room for the attempt.
    pub fn begin_preempting(&self, pool: &Pool, host: &str) -> Result<bool> {
        let (count, last) = numbered::last::<Preempting>(&self.dir, files::PREEMPTS)?;
        let until =
            Timestamp::now() + pool.settings.limits.preemption_grace() + VICTIMS_SLACK + KEPT_FOR_ASKER;
        Ok(last.is_none_or(|last| !last.keeps_off(host))
            && numbered::add(&self.dir, files::PREEMPTS, count, &Preempting { host: host.into(), until })?)
    }
}
