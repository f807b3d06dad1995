//! Cards that rest for the user because their jobs have failed there: saying so, and ending a rest.

use gpudibs_jobs::AttemptId;
use gpudibs_jobs::rests::{CardRecord, CardRecords};
use gpudibs_policy::{Blame, count};
use gpudibs_pool::Timestamp;
use gpudibs_pool::duration::format_elapsed;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Clone, Serialize, JsonSchema)]
pub struct RestReport {
    pub host: String,
    pub gpu_index: u32,
    pub gpu_uuid: String,
    pub until: Timestamp,
    /// The last attempts that have failed on the card, and how many have in all.
    pub attempts: Vec<AttemptId>,
    pub failed: u32,
    pub blame: Option<Blame>,
}

impl RestReport {
    /// The cards among these that rest now.
    pub fn all(records: &CardRecords) -> Vec<RestReport> {
        let report = |(uuid, record): (&String, &CardRecord)| {
            Some(RestReport {
                host: record.host.clone(),
                gpu_index: record.gpu_index,
                gpu_uuid: uuid.clone(),
                until: record.rests_until.filter(|_| record.is_resting())?,
                attempts: record.attempts.clone(),
                failed: record.failed,
                blame: record.blame,
            })
        };
        records.0.iter().filter_map(report).collect()
    }

    /// `resting for another 4m: 3 jobs of yours failed on it with a device error (51be03aa, ...)`
    pub fn describe(&self) -> String {
        let how = match self.blame {
            Some(Blame::Device) => "with a device error",
            Some(Blame::Driver) => "as the driver would not start",
            Some(Blame::Program) | None => "while their batch ran elsewhere",
        };
        let mut ids = Vec::from_iter(self.attempts.iter().map(|attempt| attempt.job.short()));
        ids.dedup();
        let (left, jobs) =
            (format_elapsed(self.until.since(Timestamp::now())), count(self.failed as usize, "job"));
        format!("resting for another {left}: {jobs} of yours failed on it {how} ({})", ids.join(", "))
    }

    pub fn command_to_end(&self) -> String {
        format!("gpudibs end-rest {}", self.host)
    }
}
