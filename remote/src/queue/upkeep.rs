//! What every runner does to keep its own list true, wherever its host is.

use std::time::Duration;

use gpudibs_jobs::{Attempt, AttemptId, Entry, Ticket, Tickets};
use gpudibs_pool::{Pool, Result, Timestamp};

use super::Desk;
use super::presence::Post;
use crate::protocol::Outcome;
use crate::settle;

impl Desk {
    pub fn tickets(&self) -> impl Iterator<Item = &Ticket> {
        self.lists[0].entries.iter().map(|entry| &entry.ticket)
    }

    /// Reads the tickets that were handed over. Returns whether there were any.
    pub fn empty_inbox(&mut self, pool: &Pool, post: &Post) -> Result<bool> {
        let inbox = post.inbox(pool)?;
        let names = inbox.names()?;
        for name in &names {
            // Removed first, so that a second hand-over of this id is not lost with it.
            inbox.remove(name)?;
            if let Some(id) = AttemptId::parse(name) {
                let _ = settle::audit_ticket(pool, &id);
                self.mine().load(&Tickets::mine(pool)?, &id);
            }
        }
        Ok(!names.is_empty())
    }

    /// Ends the jobs whose dependencies can no longer be met. Returns whether there were any.
    pub fn skip_doomed(&mut self, pool: &Pool) -> Result<bool> {
        let mut skipped = false;
        for (id, end) in self.mine().check_conditions(pool)? {
            match Attempt::open_mine(pool, &id).and_then(|attempt| settle::forestall(pool, &attempt, end)) {
                Ok(None) => {
                    self.mine().entries.retain(|entry| entry.id != id);
                    skipped = true;
                }
                Ok(Some(_)) => {}
                Err(_) => self.doubt_conditions(),
            }
        }
        Ok(skipped)
    }

    /// Notes what a start has meant for its job. What it says of the cards is the caller's to note.
    pub fn note_outcome(&mut self, id: &AttemptId, outcome: &Outcome) {
        self.mine().find(id).into_iter().for_each(|entry| entry.is_starting = false);
        match outcome {
            Outcome::Started { .. } | Outcome::Claimed => {
                self.mine().find(id).into_iter().for_each(|entry| entry.is_struck_off = true);
                self.refused.retain(|(other, _)| other != id);
                self.suspects.extend(matches!(outcome, Outcome::Claimed).then(|| id.clone()));
            }
            Outcome::Withheld => self.back_off(id, None),
            Outcome::Failed(why) => self.back_off(id, Some(format!("could not start it: {why}"))),
            Outcome::OverLimit(_) => self.doubt_conditions(),
            Outcome::Offered(_) | Outcome::Changed(_) | Outcome::Locked { .. } | Outcome::NoFreeCore => {}
        }
    }

    /// With why, if the host is the cause.
    pub(super) fn back_off(&mut self, id: &AttemptId, why: Option<String>) {
        self.mine().find(id).into_iter().for_each(Entry::back_off);
        self.refused.retain(|(other, _)| other != id);
        self.refused.extend(why.map(|why| (id.clone(), why)));
        // Enough to explain the first jobs of a sweep.
        self.refused.truncate(20);
    }

    /// The pause, cut short where a job's time comes or the tickets are to be listed.
    pub fn at_most(&self, pause: Duration) -> Duration {
        let now = Timestamp::now();
        let brakes = self.tickets().filter_map(|ticket| ticket.not_before).filter(|&time| time > now);
        brakes.map(|time| time.since(now)).chain(self.lists[0].next_listing()).fold(pause, Duration::min)
    }
}
