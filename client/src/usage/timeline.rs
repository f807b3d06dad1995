//! Who had each card when, at the resolution of a picture.

use std::collections::BTreeMap;
use std::ops::Range;

use gpudibs_jobs::Run;
use gpudibs_pool::{Hints, Pool, Timestamp, text};

/// How many parts the period is drawn in.
pub const STEPS: f64 = 1000.0;

pub struct Timeline {
    pub period: Range<Timestamp>,
    /// By host, index and UUID.
    pub cards: BTreeMap<(String, u32, String), Vec<Stay>>,
}

pub struct Stay {
    pub time: Range<Timestamp>,
    pub user: Box<str>,
    /// Of the first job, if short ones have been joined.
    pub name: Box<str>,
    pub jobs: usize,
}

impl Timeline {
    /// With every card that the pool is known to have, used or not.
    pub fn new(pool: &Pool, period: Range<Timestamp>) -> Timeline {
        let (hints, mut cards) = (Hints::load(pool), BTreeMap::new());
        for host in &pool.settings.hosts {
            cards.extend(
                hints.gpus(&host.name).map(|gpu| ((host.name.clone(), gpu.index, gpu.uuid), Vec::new())),
            );
        }
        Timeline { period, cards }
    }

    pub fn add(&mut self, run: &Run, time: &Range<Timestamp>, user: &str, name: &str) {
        for (host, gpu) in
            run.nodes().iter().flat_map(|node| node.gpus.iter().map(move |gpu| (&node.host, gpu)))
        {
            let stay =
                Stay { time: time.clone(), user: user.into(), name: text::clipped(name, 40).into(), jobs: 1 };
            // Slurm tells no UUIDs, so only a job's first node knows them. A card must still have one row.
            let uuid = if run.slurm_job_id.is_some() { String::new() } else { gpu.uuid.clone() };
            self.cards.entry((host.clone(), gpu.index, uuid)).or_default().push(stay);
        }
    }

    /// Joins the neighbouring stays of one user that are too short to see.
    pub fn tidy(&mut self) {
        let step = self.period.end.since(self.period.start).div_f64(STEPS);
        for stays in self.cards.values_mut() {
            stays.sort_by_key(|stay| stay.time.start);
            stays.dedup_by(|next, last| {
                let is_short = |stay: &Stay| stay.jobs > 1 || stay.time.end.since(stay.time.start) < step * 2;
                let joins = next.user == last.user
                    && is_short(next)
                    && is_short(last)
                    && next.time.start.since(last.time.end) < step;
                if joins {
                    (last.time.end, last.jobs) = (last.time.end.max(next.time.end), last.jobs + 1);
                }
                joins
            });
        }
    }

    /// From 0 to [`STEPS`].
    pub fn position(&self, time: Timestamp) -> f64 {
        (time.since(self.period.start).div_duration_f64(self.period.end.since(self.period.start)) * STEPS)
            .min(STEPS)
    }
}
