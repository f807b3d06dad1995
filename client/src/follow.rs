//! Following a job and its logs, through its wait and its retries.

use crate::client::Client;
use crate::failure::Result;
use crate::job::{Job, place};
use crate::logs::{Logs, View};
use crate::recovery::RecoveryPoller;

pub struct Follower {
    pub job: Job,
    client: Client,
    logs: Option<Logs>,
    poller: RecoveryPoller,
    was_queued: bool,
}

impl Follower {
    /// Without a `view`, it only waits.
    pub fn new(client: &Client, job: Job, view: Option<View>) -> Result<Follower> {
        let logs =
            view.map(|view| Logs::open(&job.attempt, job.spec.needs.host_count(), view)).transpose()?;
        Ok(Follower {
            was_queued: job.is_queued(),
            job,
            client: client.clone(),
            logs,
            poller: RecoveryPoller::default(),
        })
    }

    /// Copies what is new. Returns whether the job has ended, and all has been copied.
    pub fn catch_up(&mut self) -> Result<bool> {
        loop {
            let is_over = self.catch_up_with_attempt()?;
            let Some(next) = self.job.retried()? else { return Ok(is_over && self.job.is_finished()) };
            let why = self.job.retry_after.as_ref().and_then(|end| end.reason.as_deref()).unwrap_or_default();
            let is_free = self.job.retry_after.as_ref().is_some_and(|end| end.false_start);
            let is_requeued = self.job.retry_after.as_ref().is_some_and(|end| end.requeue.is_some());
            let how = if is_requeued { "was stopped" } else { "did not succeed" };
            let cost = if is_free { ", at no cost in retries, since the host may be the cause" } else { "" };
            self.client.note(format!(
                "attempt {} {how}: {why}; attempt {} is queued{cost}",
                self.job.attempt.id.number, next.attempt.id.number
            ));
            *self = Follower {
                was_queued: true,
                ..Follower::new(
                    &self.client,
                    next,
                    self.logs.take().map(|logs| View { lines: None, ..logs.view }),
                )?
            };
        }
    }

    /// As [`Follower::catch_up`], for this attempt alone.
    pub fn catch_up_with_attempt(&mut self) -> Result<bool> {
        let job = &mut self.job;
        job.look()?;
        if let Some(run) = job.state.run().filter(|_| self.was_queued) {
            self.client.note(format!("started on {}", place(run)));
            self.was_queued = false;
        }
        let is_over = job.is_finished() || job.retry_after.is_some();
        self.logs.iter_mut().try_for_each(|logs| logs.copy(&job.attempt, is_over))?;
        Ok(is_over)
    }

    pub fn pause(&mut self) {
        self.poller.pause(&self.client, std::slice::from_ref(&self.job));
    }
}
