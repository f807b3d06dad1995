//! `changes.json`: what a job's user has changed about an attempt since it was submitted.
//!
//! `job.json` never changes, and a ticket is gone once its job runs. So each change is recorded here, and then
//! copied into the ticket, where runners read it. A retry takes the changes over into its own `job.json`.

use gpudibs_pool::{Pool, Result, record};
use serde::{Deserialize, Serialize};

use crate::{Attempt, Spec, Ticket, Tickets, files};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Hold,
    Release,
    Priority(i32),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Changes {
    priority: Option<i32>,
    held: Option<bool>,
}

impl Attempt {
    /// The spec, with the changes that have been made to it.
    pub fn current_spec(&self) -> Result<Spec> {
        let spec = self.spec()?;
        Ok(Spec { priority: self.changed_priority().unwrap_or(spec.priority), ..spec })
    }

    pub fn changed_priority(&self) -> Option<i32> {
        self.changes().priority
    }

    /// Builds a ticket to replace one that is missing or damaged.
    pub fn rebuilt_ticket(&self) -> Result<Ticket> {
        let spec = self.current_spec()?;
        Ok(Ticket { held: self.changes().held.unwrap_or(spec.submitted_on_hold), ..Ticket::of(&spec) })
    }

    /// Makes a change to an attempt that waits with this ticket.
    pub fn change(&self, pool: &Pool, ticket: &mut Ticket, change: Change) -> Result<()> {
        match change {
            Change::Hold => ticket.held = true,
            Change::Release => ticket.held = false,
            Change::Priority(priority) => ticket.priority = priority,
        }
        let changes = Changes { priority: Some(ticket.priority), held: Some(ticket.held) };
        self.dir.replace(files::CHANGES, &record::encode(&changes))?;
        Tickets::mine(pool)?.replace(&self.id, ticket)
    }

    /// If the file cannot be read, the job stays as it was submitted.
    fn changes(&self) -> Changes {
        record::read(&self.dir, files::CHANGES).ok().flatten().unwrap_or_default()
    }
}
