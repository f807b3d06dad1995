//! Bookings. Like locks, they are changed only on their card's own host, under the guard.
//!
//! `<uuid>.bookings` lists those of one card. A booking counts only while every one of its cards lists it. So
//! the last write commits it, the first removal ends it, and a crash in between leaves nothing that counts.

use std::collections::{BTreeMap, HashMap};

use gpudibs_pool::{OrLog, Result, Timestamp, record};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::name::{BOOKINGS, USED};
use crate::{Guard, LockName, Locks};

pub const MOST_BOOKINGS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Booking {
    pub booking_id: String,
    pub user: String,
    pub host: String,
    pub gpu_indices: Vec<u32>,
    pub gpu_uuids: Vec<String>,
    pub starts_at: Timestamp,
    pub ends_at: Timestamp,
    /// The memory that is booked on each card. `None` books the whole cards.
    pub share_mb: Option<u64>,
    pub note: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Listed {
    bookings: Vec<Booking>,
}

impl Booking {
    pub fn cards(&self) -> impl Iterator<Item = LockName> {
        self.gpu_uuids.iter().filter_map(|uuid| LockName::gpu(uuid))
    }
}

impl Locks {
    /// The card's bookings that count now, each with when it ends or, as things stand, lapses. A list that
    /// cannot be understood is an error, and the card counts as held.
    pub fn bookings(&self, card: &LockName) -> Result<Vec<(Booking, Timestamp)>> {
        Ok(self.that_count(self.listed(card)?, card))
    }

    /// Lists the bookings of the whole pool, the earliest first, and an error for each list that cannot be read.
    pub fn all_bookings(&self) -> Result<(Vec<Booking>, Vec<gpudibs_pool::Error>)> {
        let (mut all, mut errors) = (BTreeMap::new(), Vec::new());
        for (card, _) in self.glance()?.into_iter().filter(|(_, glance)| glance.is_booked) {
            let bookings = self.bookings(&card).map_err(|error| errors.push(error)).unwrap_or_default();
            all.extend(bookings.into_iter().map(|(it, _)| ((it.starts_at, it.booking_id.clone()), it)));
        }
        Ok((all.into_values().collect(), errors))
    }

    fn that_count(&self, listed: Vec<Booking>, card: &LockName) -> Vec<(Booking, Timestamp)> {
        let (now, mut lists) = (Timestamp::now(), HashMap::new());
        let mut is_on = |other: LockName, booking: &Booking| {
            let list = lists.entry(other).or_insert_with_key(|other| self.listed(other).ok());
            list.as_ref().is_none_or(|list: &Vec<Booking>| list.contains(booking))
        };
        let whole = listed.into_iter().filter(|booking| {
            booking.ends_at > now && booking.cards().all(|other| other == *card || is_on(other, booking))
        });
        let with_end = |booking: Booking| {
            let lapse = self.lapse_after.and_then(|after| Some(self.unused_since(&booking, now)? + after));
            let end = lapse.map_or(booking.ends_at, |lapse| lapse.min(booking.ends_at));
            (end > now).then_some((booking, end))
        };
        whole.filter_map(with_end).collect()
    }

    /// Since when the booking's cards have stood unused. Another user's job that runs on into the booking counts as
    /// use, since it keeps the booker out. A pre-emptible job does not.
    fn unused_since(&self, booking: &Booking, now: Timestamp) -> Option<Timestamp> {
        // A dead lock's card was in use until a time that is noted when the lock goes.
        let is_in_use = |card: LockName| {
            let sharers = self.sharers(&card).into_iter().map(|(_, found)| found);
            self.read(&card).into_iter().chain(sharers).any(|found| !found.is_preemptible())
        };
        if booking.starts_at > now {
            return Some(booking.starts_at);
        }
        let released = || booking.cards().filter_map(|card| self.dir.touched_at(&card.beside(USED)).ok()?);
        (!booking.cards().any(is_in_use)).then(|| released().fold(booking.starts_at, Ord::max))
    }

    fn listed(&self, card: &LockName) -> Result<Vec<Booking>> {
        let mut bookings =
            record::read::<Listed>(&self.dir, &card.beside(BOOKINGS))?.unwrap_or_default().bookings;
        bookings.truncate(MOST_BOOKINGS);
        Ok(bookings)
    }
}

impl Guard {
    /// Removes what no longer counts from the card's list, and returns the rest. Whoever locks a card does
    /// this first, or its lock would revive a booking that has lapsed.
    pub fn remove_ended_bookings(&self, card: &LockName) -> Result<Vec<Booking>> {
        let listed = self.locks.listed(card)?;
        let before = listed.len();
        let live: Vec<Booking> = self.locks.that_count(listed, card).into_iter().map(|(it, _)| it).collect();
        if live.len() < before {
            self.write_bookings(card, live.clone())?;
        }
        Ok(live)
    }

    /// Adds a booking to each of its cards. The caller must have checked that it fits.
    pub fn book(&self, booking: &Booking) -> Result<()> {
        booking.cards().try_for_each(|card| {
            let mut bookings = self.locks.listed(&card)?;
            bookings.push(booking.clone());
            self.write_bookings(&card, bookings)
        })
    }

    pub fn unbook(&self, card: &LockName, booking: &Booking) -> Result<()> {
        let (gone, left): (Vec<_>, Vec<_>) =
            self.locks.listed(card)?.into_iter().partition(|other| other == booking);
        if gone.is_empty() { Ok(()) } else { self.write_bookings(card, left) }
    }

    /// Records that a booked card was in use until now, so that its booking does not lapse. Called before a lock goes.
    pub(crate) fn note_use(&self, card: &LockName) {
        let dir = &self.locks.dir;
        if self.locks.lapse_after.is_some() && dir.has(&card.beside(BOOKINGS)).unwrap_or(false) {
            // The lock must go even if this fails. The booking may then lapse early, as if the card had stood unused.
            dir.replace_unsynced(&card.beside(USED), b"").or_log("note that a booked card was used");
        }
    }

    /// Removes all of the card's bookings, for when their list cannot be read.
    pub fn drop_bookings(&self, card: &LockName) -> Result<()> {
        self.write_bookings(card, Vec::new())
    }

    fn write_bookings(&self, card: &LockName, bookings: Vec<Booking>) -> Result<()> {
        let (dir, name) = (&self.locks.dir, card.beside(BOOKINGS));
        if bookings.is_empty() {
            dir.remove(&name).and(dir.remove(&card.beside(USED)))
        } else {
            dir.replace(&name, &record::encode(&Listed { bookings }))
        }?;
        dir.sync()
    }
}
