//! The host's side of `book` and `unbook`: deciding whether a booking fits, and recording it.

use gpudibs_locks::{Booking, Guard, LockName, Locks, MOST_BOOKINGS};
use gpudibs_policy::{Card, Criteria, Gpu, Needs, count};
use gpudibs_pool::{Pool, Result, Timestamp};
use gpudibs_protocol::BookOutcome;

/// Books the cards if they are available. `gpus` are those cards as this host reported them. Safe to repeat.
pub fn book(pool: &Pool, booking: &Booking, gpus: &[Gpu]) -> Result<BookOutcome> {
    let (settings, needs) = (&pool.settings, Needs { share_mb: booking.share_mb, ..Needs::default() });
    let (time, guard) = (booking.starts_at.micros()..booking.ends_at.micros(), Guard::take(pool)?);
    let mut fits = true;
    for (name, gpu) in booking.cards().zip(gpus) {
        let others = guard.remove_ended_bookings(&name)?;
        if let Some(granted) = others.iter().find(|other| other.booking_id == booking.booking_id) {
            return Ok(BookOutcome::Booked(granted.starts_at));
        } else if others.len() >= MOST_BOOKINGS {
            return Ok(BookOutcome::OverLimit(format!("a card can have {MOST_BOOKINGS} bookings at most")));
        }
        let card = Card {
            gpu: gpu.clone(),
            bookings: others.iter().map(Booking::to_booked).collect(),
            ..Card::default()
        };
        fits &= card.can_be_booked(&time, Criteria::new(&needs, &settings.select));
    }
    // The limit on bookings spans hosts, and the guard does not. So it is best effort, like the limit on GPUs.
    if let Some(most) = settings.bookings.per_user {
        let (all, _) = Locks::open(pool)?.all_bookings()?;
        if all.iter().filter(|other| other.user == booking.user).count() >= most as usize {
            return Ok(BookOutcome::OverLimit(format!(
                "the pool allows {} per user",
                count(most as usize, "booking")
            )));
        }
    }
    if !fits {
        return Ok(BookOutcome::Taken);
    }
    // A booking cannot start in the past: the ended bookings that it might overlap have been removed.
    let starts_at = booking.starts_at.max(Timestamp::now()).min(booking.ends_at);
    guard.book(&Booking { starts_at, ..booking.clone() }).map(|()| BookOutcome::Booked(starts_at))
}

pub fn unbook(pool: &Pool, booking: &Booking) -> Result<()> {
    let guard = Guard::take(pool)?;
    booking.cards().try_for_each(|card: LockName| guard.unbook(&card, booking))
}
