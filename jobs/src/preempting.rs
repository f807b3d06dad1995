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
    /// `tries` is how often the attempt has asked.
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
    pub fn may_preempt_on(&self, host: &str, needs: &Needs) -> Result<bool> {
        Ok(self.next_preemption(host, needs)?.is_some())
    }

    /// Returns whether this is now the one host that may make room for the attempt.
    pub fn begin_preempting(&self, pool: &Pool, host: &str, needs: &Needs) -> Result<bool> {
        let Some(number) = self.next_preemption(host, needs)? else { return Ok(false) };
        let until =
            Timestamp::now() + pool.settings.limits.preemption_grace() + VICTIMS_SLACK + KEPT_FOR_ASKER;
        numbered::add(
            &self.dir,
            files::PREEMPTS,
            number,
            &Preempting { host: recorded_host(host, needs).into(), until },
        )
    }

    /// The number of the next record, if this host may link it now.
    fn next_preemption(&self, host: &str, needs: &Needs) -> Result<Option<u32>> {
        let (records, last) = numbered::last::<Preempting>(&self.dir, files::PREEMPTS)?;
        let tries = records / needs.host_count().max(1) as u32;
        let is_kept_off =
            last.is_some_and(|last| last.keeps_off(recorded_host(host, needs), tries, Timestamp::now()));
        Ok((!is_kept_off).then_some(records))
    }
}

/// The hosts of a job across hosts count as one, and their records together as one try.
fn recorded_host<'a>(host: &'a str, needs: &Needs) -> &'a str {
    if needs.spans_hosts() { "" } else { host }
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
