//! Reusing the heartbeats of jobs that have their tickets, since renaming a file costs less than making one.

use gpudibs_jobs::Spec;
use gpudibs_jobs::index::Heartbeat;
use gpudibs_pool::{OrLog, Pool, Result, random_hex};

/// Dropping it removes those that are left.
pub struct SpareHeartbeats<'a> {
    pool: &'a Pool,
    spare: Vec<Heartbeat>,
}

impl<'a> SpareHeartbeats<'a> {
    pub fn new(pool: &'a Pool) -> SpareHeartbeats<'a> {
        SpareHeartbeats { pool, spare: Vec::new() }
    }

    /// Shows a launcher's heartbeat for a job that is about to be published.
    pub fn show(&mut self, spec: &Spec) -> Result<Heartbeat> {
        let heartbeat = Heartbeat { attempt: spec.id(), host: None, token: random_hex() };
        match self.spare.pop() {
            Some(spare) => heartbeat.replace(self.pool, &spare)?,
            None => drop(heartbeat.show(self.pool)?),
        }
        Ok(heartbeat)
    }

    /// Takes back a heartbeat whose job has its ticket.
    pub fn give_back(&mut self, heartbeat: Heartbeat) {
        self.spare.push(heartbeat);
    }
}

impl Drop for SpareHeartbeats<'_> {
    fn drop(&mut self) {
        for heartbeat in &self.spare {
            heartbeat.withdraw(self.pool).or_log("remove a heartbeat");
        }
    }
}
