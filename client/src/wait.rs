//! Waiting for jobs to end.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::client::Client;
use crate::failure::Result;
use crate::job::Job;
use crate::recovery::RecoveryPoller;
use crate::watch::{JobEvent, JobWatch};

/// How many jobs are polled at a time. The rest makes no difference to when all have ended.
const WATCHED: usize = 32;

impl Client {
    /// Returns when all the jobs have ended, or after `timeout`. `on_end` is called for each as it is seen to end.
    pub fn wait(
        &self,
        jobs: &mut [Job],
        timeout: Option<Duration>,
        mut on_end: impl FnMut(&Job),
    ) -> Result<()> {
        let order: HashMap<_, _> = jobs.iter().map(|job| job.id().clone()).zip(0..).collect();
        let (began, mut poller) = (Instant::now(), RecoveryPoller::default());
        // The finished ones are moved to the front.
        let mut done = 0;
        while done < jobs.len() {
            let before = done;
            for at in before..jobs.len().min(before + WATCHED) {
                jobs[at].refresh()?;
                if jobs[at].is_finished() {
                    on_end(&jobs[at]);
                    jobs[done..=at].rotate_right(1);
                    done += 1;
                }
            }
            if done == before && timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
                jobs[done..].iter_mut().try_for_each(Job::refresh)?;
                break;
            } else if done == before {
                poller.pause(self, &jobs[done..jobs.len().min(done + WATCHED)]);
            }
        }
        jobs.sort_by_key(|job| order.get(job.id()).copied());
        Ok(())
    }

    /// Returns when one of the jobs has ended, or after `timeout`. All are then as of that moment.
    pub fn wait_for_any(&self, jobs: &mut [Job], timeout: Option<Duration>) -> Result<()> {
        let (began, mut watch, has_end) = (Instant::now(), JobWatch::new(self)?, Cell::new(false));
        let mut on_event = |event: JobEvent| match event {
            JobEvent::State(job) => {
                has_end.set(has_end.get() || job.is_finished());
                Ok(())
            }
            JobEvent::Unreadable(_, failure) => Err(failure),
        };
        if jobs.iter().any(Job::is_finished) {
            return Ok(());
        }
        jobs.iter().try_for_each(|job| watch.add(job.reopened()?, &mut on_event))?;
        while !has_end.get() && !watch.is_empty() && timeout.is_none_or(|timeout| began.elapsed() < timeout) {
            std::thread::sleep(watch.pause());
            watch.look(&mut on_event)?;
        }
        jobs.iter_mut().try_for_each(Job::refresh)
    }
}
