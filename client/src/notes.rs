//! What there is to say about a job that has not ended: why it waits, or what is amiss with it.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use gpudibs_jobs::index::{self, Heartbeat};
use gpudibs_jobs::{Run, Usage};
use gpudibs_policy::gigabytes;
use gpudibs_pool::duration::format_elapsed;
use gpudibs_pool::{Pool, Timestamp};

use crate::client::Client;
use crate::job::{Flag, Job, Note};

/// A supervisor that waits for room to write its job's end gives no sign of life.
const FULL_DISK: &str = "the pool's disk is full, so its supervisor cannot record how it stands";

impl Client {
    /// Gives each of these jobs that has not ended its [note](Job::note). No host is asked.
    pub fn add_notes(&self, jobs: &mut [Job]) {
        self.backend.explain(&mut self.note_running(jobs));
    }

    /// The same, with the waiting jobs' latest likely starts.
    pub fn add_notes_with_starts(&self, jobs: &mut [Job]) {
        self.backend.explain_with_starts(&mut self.note_running(jobs));
    }

    /// Returns the jobs that have not ended.
    fn note_running<'j>(&self, jobs: &'j mut [Job]) -> Vec<&'j mut Job> {
        let mut unfinished = Vec::from_iter(jobs.iter_mut().filter(|job| !job.is_finished()));
        let (pool, mut heartbeats) = (&self.pool, BTreeMap::new());
        let is_full = LazyCell::new(|| pool.is_full());
        for job in unfinished.iter_mut().filter(|job| job.state.run().is_some()) {
            let heartbeats = heartbeats
                .entry(job.attempt.user())
                .or_insert_with_key(|user| index::heartbeats(pool, user).unwrap_or_default());
            let (flags, mut remarks): (Vec<_>, Vec<_>) = flags(pool, job).into_iter().unzip();
            remarks.extend(
                silence(job, heartbeats).map(|silence| if *is_full { FULL_DISK.into() } else { silence }),
            );
            remarks.extend(job.outstanding());
            if job.spec.needs.preemptible {
                remarks.push("pre-emptible".into());
            }
            job.note =
                (!remarks.is_empty()).then(|| Note { why: remarks.join("; "), flags, ..Note::default() });
        }
        unfinished
    }
}

fn flags(pool: &Pool, job: &Job) -> Vec<(Flag, String)> {
    let of_part = |(rank, part): (usize, &Run)| {
        let usage = job.attempt.of_rank(rank).ok().and_then(|folder| folder.usage()).unwrap_or_default();
        let place =
            if job.spec.needs.spans_hosts() { format!("on {}: ", part.host()) } else { String::new() };
        flags_of_node(pool, job, &usage)
            .into_iter()
            .map(move |(flag, words)| (flag, format!("{place}{words}")))
    };
    job.unfinished_parts().into_iter().flat_map(of_part).collect()
}

fn flags_of_node(pool: &Pool, job: &Job, usage: &Usage) -> Vec<(Flag, String)> {
    let mut flags = Vec::new();
    let cards = |indices: &[u32]| {
        let list = indices.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        format!("{} {list}", if indices.len() == 1 { "GPU" } else { "GPUs" })
    };
    if !usage.strays.is_empty() {
        flags.push((Flag::Stray, format!("also runs on {}, which it was not given", cards(&usage.strays))));
    }
    if let Some((used, share)) =
        usage.memory_now_mb.zip(job.spec.needs.share_mb).filter(|(used, share)| used > share)
    {
        flags.push((
            Flag::AboveShare,
            format!("uses {}, above its share of {}", gigabytes(used), gigabytes(share)),
        ));
    }
    let (idle, lengths): (Vec<_>, Vec<_>) = usage.idle_cards(pool.settings.jobs.idle_after).unzip();
    if let Some(length) = lengths.into_iter().min() {
        flags.push((Flag::Idle, format!("{} idle for {}", cards(&idle), format_elapsed(length))));
    }
    flags
}

/// An unreachable host proves nothing, so its jobs keep their state, and say this.
fn silence(job: &Job, heartbeats: &[(Heartbeat, Timestamp)]) -> Option<String> {
    let age_on = |host| {
        let own = heartbeats.iter().filter(|(it, _)| {
            it.attempt == job.attempt.id && it.host.as_deref().is_none_or(|own| own == host)
        });
        Some((own.map(|(_, shown)| shown.age()).min()?, host))
    };
    let (age, host) = job.unfinished_parts().into_iter().filter_map(|(_, part)| age_on(part.host())).max()?;
    (age > index::STALE)
        .then(|| format!("last sign of life from its supervisor on {host}: {} ago", format_elapsed(age)))
}
