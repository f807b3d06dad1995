//! `changes.d/<n>`: what a job's user has changed about an attempt since it was submitted. The last record has it all.
//!
//! `job.json` never changes, and a ticket is gone once its job runs. So each change is recorded here, and then
//! copied into the ticket, where runners read it. The next attempt takes the changes over into its own `job.json`.
//!
//! A change to how the job runs raises its **revision**, which a claim names. Whoever makes such a change then looks for
//! a claim, and whoever links a claim then looks for changes. So one of the two sees the other.

use gpudibs_policy::Needs;
use gpudibs_pool::{Pool, Result, random_hex};
use serde::{Deserialize, Serialize};

use crate::{Attempt, SlurmAsk, Spec, Ticket, Tickets, files, numbered};

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Hold,
    Release,
    Priority(i32),
    Terms(Box<Terms>),
}

/// The parts of a spec that `update` can change, but for the priority.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub needs: Needs,
    pub slurm: Option<SlurmAsk>,
    pub time_limit_ms: Option<u64>,
    pub idle_timeout_ms: Option<u64>,
    pub max_running: Option<u32>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Changes {
    priority: Option<i32>,
    held: Option<bool>,
    terms: Option<Terms>,
    revision: u32,
    /// Tells two equal changes apart.
    token: String,
}

impl Spec {
    /// Everyone can read changes, so the terms leave out what is private of a job's options for Slurm.
    pub fn terms(&self) -> Terms {
        Terms {
            needs: self.needs.clone(),
            slurm: self.slurm.as_ref().map(SlurmAsk::redacted),
            time_limit_ms: self.time_limit_ms,
            idle_timeout_ms: self.idle_timeout_ms,
            max_running: self.throttle().map(|(_, most)| most),
        }
    }

    pub fn with_terms(mut self, terms: Terms) -> Spec {
        let Terms { needs, slurm, time_limit_ms, idle_timeout_ms, max_running } = terms;
        self.batch.iter_mut().for_each(|batch| batch.max_running = max_running);
        let with_private = |(new, old): (SlurmAsk, SlurmAsk)| SlurmAsk {
            options: old.options,
            template: old.template,
            ..new
        };
        Spec {
            needs,
            slurm: slurm.zip(self.slurm.clone()).map(with_private),
            time_limit_ms,
            idle_timeout_ms,
            ..self
        }
    }
}

impl Changes {
    fn ticket(&self, spec: Spec) -> Ticket {
        Ticket { held: self.held.unwrap_or(spec.submitted_on_hold), ..Ticket::of(&self.applied_to(spec)) }
    }

    fn applied_to(&self, spec: Spec) -> Spec {
        let spec = Spec { priority: self.priority.unwrap_or(spec.priority), revision: self.revision, ..spec };
        match self.terms.clone() {
            Some(terms) => spec.with_terms(terms),
            None => spec,
        }
    }
}

impl Attempt {
    /// The spec, with the changes that have been made to it.
    pub fn current_spec(&self) -> Result<Spec> {
        Ok(self.changes()?.1.applied_to(self.spec()?))
    }

    pub fn revision(&self) -> Result<u32> {
        Ok(self.changes()?.1.revision)
    }

    /// Records a change, and returns the revision that the attempt has with it.
    pub fn record_change(&self, change: &Change) -> Result<u32> {
        loop {
            if let Some(revision) = self.record_change_to(change, None)? {
                return Ok(revision);
            }
        }
    }

    /// As [`Attempt::record_change`], but returns `None` if another change has come first, or if the attempt no longer
    /// has the revision `base`.
    pub fn record_change_to(&self, change: &Change, base: Option<u32>) -> Result<Option<u32>> {
        self.dir.refresh();
        let (count, mut changes) = self.changes()?;
        if base.is_some_and(|base| base != changes.revision) {
            return Ok(None);
        }
        changes.token = random_hex();
        match change {
            Change::Hold | Change::Release => changes.held = Some(*change == Change::Hold),
            Change::Priority(priority) => changes.priority = Some(*priority),
            Change::Terms(terms) => {
                (changes.terms, changes.revision) = (Some(*terms.clone()), changes.revision + 1)
            }
        }
        Ok(numbered::add(&self.dir, files::CHANGES, count, &changes)?.then_some(changes.revision))
    }

    /// Builds a ticket to replace one that is missing or damaged.
    pub fn rebuilt_ticket(&self) -> Result<Ticket> {
        Ok(self.changes()?.1.ticket(self.spec()?))
    }

    /// Copies the changes into the ticket, and returns that. `old` is `None` for a ticket that is damaged.
    pub fn renew_ticket(&self, pool: &Pool, old: Option<&Ticket>) -> Result<Ticket> {
        loop {
            let (count, changes) = self.changes()?;
            let new = changes.ticket(self.spec()?);
            let ticket = old.cloned().map_or(new.clone(), |old| Ticket {
                // The previous release of gpudibs records these two changes only in the ticket.
                held: changes.held.unwrap_or(old.held),
                priority: changes.priority.unwrap_or(old.priority),
                after: old.after,
                after_list: old.after_list,
                workdir_seen_by: old.workdir_seen_by,
                ..new
            });
            Tickets::mine(pool)?.replace(&self.id, &ticket)?;
            // Another command may have written a newer ticket just before this one.
            self.dir.refresh();
            if self.changes()?.0 == count {
                return Ok(ticket);
            }
        }
    }

    /// Renews a ticket that lags behind the changes, as it does if an update has died between its two steps.
    pub fn mend_ticket(&self, pool: &Pool) -> Result<()> {
        match Tickets::mine(pool)?.read(&self.id)? {
            Some(ticket) if ticket.revision < self.revision()? => {
                self.renew_ticket(pool, Some(&ticket)).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// How many records there are, and what the last says.
    fn changes(&self) -> Result<(u32, Changes)> {
        numbered::last(&self.dir, files::CHANGES).map(|(count, last)| (count, last.unwrap_or_default()))
    }
}
