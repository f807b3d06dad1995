//! `preempts.d/<n>`: the one host on which a waiting attempt has pre-emptible jobs give way. The last record counts.
//!
//! The runners of all hosts see the same ticket, and each might stop a job for it. So a host first links the next record.
//! An attempt that has asked several times and still waits must pause, so that it cannot stop jobs over and over.

use std::time::Duration;

use gpudibs_locks::{KEPT_FOR_ASKER, VICTIMS_SLACK};
use gpudibs_policy::Needs;
use gpudibs_pool::{Pool, Result, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{Attempt, files, numbered};

const TRIES_WITHOUT_PAUSE: u32 = 3;
/// The pause doubles with each further try.
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Preempting {
    host: String,
    /// If the attempt has not started by then, another host may try.
    until: Timestamp,
}

impl Preempting {
    /// `tries` is how many records the attempt has.
    fn keeps_off(&self, host: &str, tries: u32, now: Timestamp) -> bool {
        match tries.checked_sub(TRIES_WITHOUT_PAUSE) {
            None => self.host != host && now < self.until,
            Some(further) => {
                now < self.until + (FIRST_PAUSE * 2u32.saturating_pow(further)).min(LONGEST_PAUSE)
            }
        }
    }
}

impl Attempt {
    /// Whether jobs on this host may be asked to give way to the attempt now.
    pub fn may_preempt_on(&self, host: &str) -> Result<bool> {
        let (tries, last) = numbered::last::<Preempting>(&self.dir, files::PREEMPTS)?;
        Ok(last.is_none_or(|last| !last.keeps_off(host, tries, Timestamp::now())))
    }

    /// Returns whether this is now the one host that may make room for the attempt. The hosts of a job across hosts count as
    /// one, and their tries together as one try.
    pub fn begin_preempting(&self, pool: &Pool, host: &str, needs: &Needs) -> Result<bool> {
        let host = if needs.spans_hosts() { "" } else { host };
        let ((tries, last), now) =
            (numbered::last::<Preempting>(&self.dir, files::PREEMPTS)?, Timestamp::now());
        let until = now + pool.settings.limits.preemption_grace() + VICTIMS_SLACK + KEPT_FOR_ASKER;
        Ok(last.is_none_or(|last| !last.keeps_off(host, tries / needs.host_count().max(1) as u32, now))
            && numbered::add(&self.dir, files::PREEMPTS, tries, &Preempting { host: host.into(), until })?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_three_tries_no_host_may_ask_for_a_pause_that_grows_to_an_hour() {
        let last = Preempting { host: "a".into(), until: Timestamp::now() };
        let minutes_of_pause = |tries| {
            (0..).find(|minutes| !last.keeps_off("a", tries, last.until + Duration::from_secs(60 * minutes)))
        };
        assert_eq!([2, 3, 4, 5, 99].map(minutes_of_pause), [0, 1, 2, 4, 60].map(Some));
    }
}
