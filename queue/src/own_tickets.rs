//! How a runner keeps the list of its own user's tickets up to date, on either kind of host.

use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, Entry, Ticket, Tickets, settle};
use gpudibs_pool::{OrLog, Pool, Result, Timestamp, error_log};
use gpudibs_protocol::StartOutcome;

use crate::HostScheduler;
use crate::runner_slot::RunnerSlot;

impl HostScheduler {
    pub fn tickets(&self) -> impl Iterator<Item = &Ticket> {
        self.mine.entries.iter().map(|entry| &entry.ticket)
    }

    pub fn needs_gpus(&self) -> bool {
        self.tickets().any(|ticket| !ticket.held && ticket.needs.gpus > 0)
    }

    /// Reads the tickets that were handed over. Returns whether there were any.
    pub fn empty_inbox(&mut self, pool: &Pool, slot: &RunnerSlot) -> Result<bool> {
        let inbox = slot.inbox(pool)?;
        let names = inbox.names()?;
        for name in &names {
            // Removed first, so that a second hand-over of this id is not lost with it.
            inbox.remove(name)?;
            if let Some(id) = AttemptId::parse(name) {
                settle::audit_ticket(pool, &id).or_log("check a ticket");
                self.mine().load(&Tickets::mine(pool)?, &id);
            }
        }
        Ok(!names.is_empty())
    }

    /// Notes what a start has meant for its job. What it says of the cards is the caller's to note.
    pub fn note_outcome(&mut self, id: &AttemptId, outcome: &StartOutcome) {
        self.mine().find(id).into_iter().for_each(|entry| entry.is_starting = false);
        self.mark_conditions_stale();
        match outcome {
            StartOutcome::Started { .. } | StartOutcome::Claimed => {
                self.mine().find(id).into_iter().for_each(|entry| entry.is_claimed = true);
                self.refused.retain(|(other, _)| other != id);
                self.suspects.extend(matches!(outcome, StartOutcome::Claimed).then(|| id.clone()));
            }
            StartOutcome::OnHold | StartOutcome::MaxRunning(_) | StartOutcome::Outdated => {
                self.back_off(id, None)
            }
            StartOutcome::Failed(why) => {
                error_log::write(format_args!("cannot start job {}: {why}", id.job.short()));
                self.back_off(id, Some(format!("could not start it: {why}")));
            }
            StartOutcome::OverLimit(_)
            | StartOutcome::NotGathered
            | StartOutcome::Offered(_)
            | StartOutcome::Changed(_)
            | StartOutcome::Locked { .. }
            | StartOutcome::Lacks(_)
            | StartOutcome::NoFreeCore => {}
        }
    }

    /// Delays the attempt's next start. `why` is given if the host is the cause, and goes into the runner's status.
    pub(crate) fn back_off(&mut self, id: &AttemptId, why: Option<String>) {
        self.mine().find(id).into_iter().for_each(Entry::back_off);
        self.refused.retain(|(other, _)| other != id);
        self.refused.extend(why.map(|why| (id.clone(), why)));
        // Enough to explain the first jobs of a sweep.
        self.refused.truncate(20);
    }

    /// Shortens `pause` so that it ends when a job's start time comes or its backoff ends, or when the tickets are due
    /// to be listed.
    pub fn at_most(&self, pause: Duration) -> Duration {
        let now = Timestamp::now();
        let start_times = self.tickets().filter_map(|ticket| ticket.not_before).filter(|&time| time > now);
        let backoffs = self.mine.entries.iter().filter_map(|entry| {
            entry.backoff_until.or(entry.awaits_victims_until)?.checked_duration_since(Instant::now())
        });
        start_times
            .map(|time| time.since(now))
            .chain(backoffs)
            .chain(self.mine.next_listing())
            .fold(pause, Duration::min)
    }
}
