//! What there is to say about a job that has not ended.

use std::collections::BTreeMap;

use gpudibs_jobs::index::{self, Sign};
use gpudibs_pool::{Timestamp, duration};

use crate::context::Context;
use crate::job::Job;

pub struct Notes<'a> {
    context: &'a Context,
    signs: BTreeMap<String, Vec<(Sign, Timestamp)>>,
}

impl<'a> Notes<'a> {
    pub fn new(context: &'a Context) -> Notes<'a> {
        Notes { context, signs: BTreeMap::new() }
    }

    pub fn add_to(&mut self, jobs: &mut [Job]) {
        for job in jobs.iter_mut().filter(|job| !job.is_finished()) {
            job.note = self.silence(job);
        }
    }

    /// An unreachable host proves nothing, so its jobs keep their state, and say this.
    fn silence(&mut self, job: &Job) -> Option<String> {
        let host = &job.state.run()?.host;
        let signs = self
            .signs
            .entry(job.attempt.user())
            .or_insert_with_key(|user| index::signs(&self.context.pool, user).unwrap_or_default());
        let age = signs
            .iter()
            .filter(|(sign, _)| sign.attempt == job.attempt.id)
            .map(|(_, shown)| shown.age())
            .min()?;
        (age > index::STALE).then(|| {
            format!("last sign of life from its supervisor on {host}: {} ago", duration::format_elapsed(age))
        })
    }
}
