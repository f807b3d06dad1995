//! What the supervisor of a job across hosts hears of the job's other nodes: that one has failed, or is silent.

use std::time::{Duration, Instant};

use gpudibs_jobs::index::{HEARTBEAT_INTERVAL, Heartbeat};
use gpudibs_jobs::{FirstStop, Stop, StopCause};
use gpudibs_pool::{Result, Timestamp};

use super::gather::Membership;
use super::running_job::RunningJob;

/// How long a node runs on after another has lost touch. If it is the cause, it so gets to fail with its own error.
const AFTER_LOST_TOUCH: Duration = Duration::from_secs(10);

pub struct OtherNodes<'a> {
    job: &'a RunningJob,
    membership: &'a Membership,
    lost_touch_at: Option<Instant>,
    /// The rank of the node whose heartbeat this one watches, that heartbeat's time, and for how many of this node's own
    /// beats it has not changed. Beats are counted since a file server that is down stops them all.
    watched: (usize, Option<Timestamp>, u32),
}

impl<'a> OtherNodes<'a> {
    pub fn of(job: &'a RunningJob) -> Option<OtherNodes<'a>> {
        let membership = job.membership.as_ref()?;
        Some(OtherNodes { job, membership, lost_touch_at: None, watched: (membership.rank, None, 0) })
    }

    /// Has the other nodes stop too.
    pub fn tell_of(&self, stop: Stop) -> Result<()> {
        self.job.attempt.stop_nodes(&FirstStop { rank: self.membership.rank, cause: StopCause::of(stop) })
    }

    /// What this node is to stop for, if another has asked.
    pub fn stop_due(&mut self) -> Result<Option<Stop>> {
        let mut is_due = |cause: &StopCause| {
            *cause != StopCause::LostTouch
                || self.lost_touch_at.get_or_insert_with(Instant::now).elapsed() > AFTER_LOST_TOUCH
        };
        Ok(self
            .job
            .attempt
            .first_stop()?
            .map(|first| first.cause)
            .filter(&mut is_due)
            .map(StopCause::into_stop))
    }

    /// Call it with each of this node's own beats. Each node watches the next that has not ended, in a ring.
    pub fn check_heartbeat(&mut self) -> Result<()> {
        let (job, Membership { rank, whole }) = (self.job, self.membership);
        let (ends, count) = (job.attempt.node_ends()?, whole.node_runs().len());
        let next = (1..count)
            .map(|step| (rank + step) % count)
            .find(|next| ends.iter().all(|end| end.rank != *next));
        let Some(next) = next else { return Ok(()) };
        let heartbeat = Heartbeat::of_node(&job.attempt.id, &whole.node_runs()[next]);
        let (time, (last, last_time, beats)) = (heartbeat.touched_at(&job.pool)?, self.watched);
        self.watched = (next, time, if (last, last_time) == (next, time) { beats + 1 } else { 0 });
        let timeout = job.pool.settings.jobs.node_timeout;
        // Two nodes' beats can drift so that one falls twice between two of the other's.
        if HEARTBEAT_INTERVAL * self.watched.2.saturating_sub(1) >= timeout {
            job.attempt.stop_nodes(&FirstStop { rank: next, cause: StopCause::Silence(timeout) })?;
        }
        Ok(())
    }
}
