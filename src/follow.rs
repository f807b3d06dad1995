//! Copying a job's two logs to this process's two streams, through its wait and its retries.

use gpudibs_pool::text;

use crate::context::Context;
use crate::failure::Result;
use crate::job::{Job, place};
use crate::logs::{Logs, View};
use crate::output;
use crate::tend::Vigil;

pub struct Follower {
    pub job: Job,
    logs: Option<Logs>,
    vigil: Vigil,
    was_queued: bool,
}

impl Follower {
    /// Without a `view`, it only waits.
    pub fn new(job: Job, view: Option<View>) -> Result<Follower> {
        let logs = view.map(|view| Logs::open(&job.attempt, view)).transpose()?;
        Ok(Follower { was_queued: job.is_queued(), job, logs, vigil: Vigil::new() })
    }

    /// Copies what is new. Returns whether the job has ended, and all has been copied.
    pub fn catch_up(&mut self) -> Result<bool> {
        loop {
            let is_over = self.catch_up_with_attempt()?;
            let Some(next) = self.job.retried()? else { return Ok(is_over && self.job.is_finished()) };
            let why = self.job.retry_after.as_ref().and_then(|end| end.reason.as_deref()).unwrap_or_default();
            output::say(format!(
                "attempt {} did not succeed: {why}; attempt {} is queued",
                self.job.attempt.id.number, next.attempt.id.number
            ));
            *self = Follower {
                was_queued: true,
                ..Follower::new(next, self.logs.take().map(|logs| View { lines: None, ..logs.view }))?
            };
        }
    }

    /// As [`Follower::catch_up`], for this attempt alone.
    pub fn catch_up_with_attempt(&mut self) -> Result<bool> {
        let job = &mut self.job;
        job.look()?;
        if let Some(run) = job.state.run().filter(|_| self.was_queued) {
            output::say(format!("started on {}", place(run)));
            self.was_queued = false;
        }
        let is_over = job.is_finished() || job.retry_after.is_some();
        self.logs.iter_mut().try_for_each(|logs| logs.copy(&job.attempt, is_over))?;
        Ok(is_over)
    }

    pub fn pause(&mut self, context: &Context) {
        self.vigil.pause(context, std::slice::from_ref(&self.job));
    }
}

/// The end of a log as lines to show. Of one that a progress bar has rewritten, only the last state is kept.
pub fn last_lines(tail: &[u8], most: usize) -> Vec<String> {
    let tail = anstream::adapter::strip_str(&String::from_utf8_lossy(tail)).to_string();
    let lines: Vec<&str> =
        tail.trim_end().lines().filter_map(|line| line.trim_end_matches('\r').rsplit('\r').next()).collect();
    lines[lines.len().saturating_sub(most)..].iter().map(|line| text::printable(line)).collect()
}
