//! Why a job waits in a Slurm pool.

use std::collections::HashMap;

use gpudibs_pool::{Pool, Timestamp};
use gpudibs_slurm::Listing;

use super::deferred::{is_held, why_deferred};
use crate::job::Job;

/// Says why each job waits, by what its user last heard from Slurm.
pub fn explain(pool: &Pool, jobs: &mut [&mut Job]) {
    let mut listings = HashMap::new();
    for job in jobs {
        let listing: &Listing = listings
            .entry(job.attempt.user())
            .or_insert_with_key(|user| Listing::last(pool, user).unwrap_or_default());
        let id = job
            .slurm_job_id()
            .or_else(|| listing.find(&gpudibs_slurm::comment(&job.attempt.id)).map(Into::into));
        let row = id.as_ref().and_then(|id| listing.jobs.get(id));
        let is_held = job.is_queued() && is_held(pool, &job.attempt);
        let deferral = why_deferred(job);
        let why = match (row, &listing.error) {
            (_, Some(error)) => error.clone(),
            (Some(row), _) if !job.is_queued() && ["SUSPENDED", "STOPPED"].contains(&row.state.as_str()) => {
                "suspended in Slurm".into()
            }
            _ if !job.is_queued() => continue,
            _ if is_held => format!("on hold, until `gpudibs release {}`", job.id().short()),
            _ if deferral.is_some() => deferral.unwrap_or_default(),
            (Some(row), _) if row.reason != "None" => format!("waits in Slurm: {}", row.reason),
            _ if id.is_some() => "waits in Slurm".into(),
            _ => "being sent to Slurm".into(),
        };
        job.note.take_if(|_| job.state.run().is_none());
        let start = row
            .and_then(|row| row.start)
            .filter(|start| job.is_queued() && !is_held && *start > Timestamp::now());
        let note = job.note.get_or_insert_default();
        note.latest_start = start;
        (note.why, note.ticket) =
            (if note.why.is_empty() { why } else { format!("{}; {why}", note.why) }, Some((0, is_held)));
    }
}
