//! `users/<user>/tickets.json`: copies of a user's tickets in one file.
//!
//! A runner that wakes after a long sleep may find thousands of tickets that it has not read. The listing still says
//! which tickets exist. A copy counts only for the same inode, and only while no ticket has been replaced.

use std::collections::HashMap;
use std::time::Duration;

use gpudibs_pool::{Pool, Timestamp, account, record};
use serde::{Deserialize, Serialize};

use crate::Ticket;

const FILE: &str = "tickets.json";
/// While a sweep is being submitted, the file is written anew at most this often.
const PAUSE: Duration = Duration::from_secs(10);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct TicketCopies {
    /// When a ticket had last been replaced, before any of these was read.
    changed_at: Option<Timestamp>,
    written_at: Timestamp,
    /// The tickets of a sweep differ only in their times, so each kind is written once.
    kinds: Vec<Ticket>,
    /// By the ticket's name: its inode, its kind, and its time in microseconds.
    tickets: HashMap<String, (u64, usize, i64)>,
}

impl TicketCopies {
    pub fn read(pool: &Pool, user: &str, changed_at: Option<Timestamp>) -> TicketCopies {
        let read = || record::read::<TicketCopies>(&pool.users().ok()?.child(user).ok()??, FILE).ok()?;
        read()
            .filter(|copies| copies.changed_at == changed_at)
            .unwrap_or(TicketCopies { changed_at, ..TicketCopies::default() })
    }

    pub fn get(&self, name: &str, inode: u64) -> Option<Ticket> {
        let &(_, kind, micros) = self.tickets.get(name).filter(|(known, ..)| *known == inode)?;
        Some(Ticket { submitted_at: Timestamp::from_micros(micros), ..self.kinds.get(kind)?.clone() })
    }

    pub fn add(&mut self, name: &str, inode: u64, ticket: &Ticket) {
        let kind = Ticket { submitted_at: Timestamp::default(), ..ticket.clone() };
        let recent =
            self.kinds.iter().enumerate().rev().take(8).find(|(_, known)| **known == kind).map(|(at, _)| at);
        let at = recent.unwrap_or_else(|| {
            self.kinds.push(kind);
            self.kinds.len() - 1
        });
        self.tickets.insert(name.into(), (inode, at, ticket.submitted_at.micros()));
    }

    /// Saves the copies of the tickets that still exist, if they are the caller's.
    pub fn save(self, pool: &Pool, user: &str, exists: impl Fn(&str) -> bool) {
        if user != account::my_name() || self.written_at.age() < PAUSE {
            return;
        }
        let mut left = Vec::from_iter(self.tickets.iter().filter(|(name, _)| exists(name)));
        left.sort_by_key(|(_, (_, kind, _))| *kind);
        let mut new = TicketCopies {
            changed_at: self.changed_at,
            written_at: Timestamp::now(),
            ..TicketCopies::default()
        };
        for (name, &(inode, ..)) in left {
            self.get(name, inode).inspect(|ticket| new.add(name, inode, ticket));
        }
        // Without the copies, the next reader only reads more tickets.
        let _ = pool.in_my_home(|home| home.replace_unsynced(FILE, &record::encode(&new)));
    }
}
