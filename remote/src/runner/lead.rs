//! Which of a host's runners looks when a card comes free.
//!
//! One of them, the lead, works out whose turn it is, and calls that user's runner. The others leave the card alone for
//! a moment, and so make no call to the file server for a hand-off that is not theirs. If the card is still free then,
//! each acts by itself. So a lead that is stopped, or mistaken, only delays.

use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use gpudibs_locks::LINGER;
use gpudibs_queue::HostSockets;

/// How long a change is left to the lead. A card that was released is known as such for just as long.
const LEFT_TO_LEAD: Duration = LINGER;

pub struct Lead {
    pub sockets: HostSockets,
    /// Whether this runner hears calls. One that does not must not wait for them.
    pub is_listening: bool,
    role: Option<UnixDatagram>,

    /// The first change to a card's lock that has not been looked at.
    changed_at: Option<Instant>,
}

impl Lead {
    pub fn new(sockets: HostSockets) -> Lead {
        Lead { sockets, is_listening: false, role: None, changed_at: None }
    }

    /// Takes the role if it is free, or gives it up. Only a runner that probes the cards can have it.
    pub fn set_able(&mut self, is_able: bool) {
        self.role = is_able.then(|| self.role.take().or_else(|| self.sockets.take_role("lead"))).flatten();
    }

    pub fn is_mine(&self) -> bool {
        self.role.is_some()
    }

    pub fn note_change(&mut self) {
        self.changed_at.get_or_insert_with(Instant::now);
    }

    /// Whether this runner waits to be called.
    pub fn is_followed(&self) -> bool {
        self.is_listening && !self.is_mine()
    }

    /// Whether it waits to be called, and has no change to come back to.
    pub fn is_idle_follower(&self) -> bool {
        self.is_followed() && self.changed_at.is_none()
    }

    /// Whether the locks are to be read now. If so, the changes so far count as seen.
    pub fn takes_look(&mut self, follows: bool) -> bool {
        self.changed_at.take_if(|at| !follows || at.elapsed() > LEFT_TO_LEAD);
        self.changed_at.is_none()
    }
}
