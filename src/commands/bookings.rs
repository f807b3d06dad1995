//! `gpudibs bookings` and `unbook`

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use gpudibs_client::clock;
use gpudibs_client::failure::Result;
use gpudibs_client::job::short_place;
use gpudibs_locks::Booking;
use gpudibs_policy::gigabytes;
use gpudibs_pool::{Timestamp, duration, text};
use schemars::JsonSchema;
use serde::Serialize;

use crate::output::{self, FAINT};
use crate::render::table::{Table, cell, styled};
use crate::session::Session;

const LETTERS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
/// Where a step of the timeline has several bookings.
const SEVERAL: char = '+';

#[derive(clap::Args)]
pub struct Args {
    /// How far ahead the timeline goes [default: to the last booking's end]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse_positive)]
    ahead: Option<Duration>,
}

#[derive(clap::Args)]
pub struct UnbookArgs {
    /// A booking's id, or a start of it
    #[arg(required = true)]
    booking: Vec<String>,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let (bookings, now) = (session.bookings()?, Timestamp::now());
    let Some(last) = bookings.iter().map(|booking| booking.ends_at).max().filter(|_| !session.json) else {
        if session.json {
            print_json(&bookings)?
        } else {
            output::say("no bookings")
        }
        return Ok(0);
    };
    timeline(&bookings, now..args.ahead.map_or(last, |ahead| now + ahead), output::width()).print()?;
    output::line("")?;
    let mut table = Table::new(&["", "BOOKING", "USER", "WHERE", "FROM", "FOR", "NOTE"]);
    for (at, booking) in bookings.iter().enumerate() {
        let share = booking.share_mb.map(|mb| format!("{} share", gigabytes(mb)));
        table.row(
            [
                letter(at).into(),
                booking.booking_id.clone(),
                booking.user.clone(),
                short_place(&booking.host, booking.gpu_indices.iter().copied()),
                clock::moment(booking.starts_at),
                duration::format(booking.ends_at.since(booking.starts_at)),
                share.into_iter().chain(booking.note.clone()).collect::<Vec<_>>().join("; "),
            ]
            .map(cell),
        );
    }
    table.print().map(|()| 0)
}

pub fn unbook(session: &Session, args: &UnbookArgs) -> Result<u8> {
    let bookings = session.bookings_to_give_back(&args.booking)?;
    for booking in &bookings {
        session.unbook(booking)?;
        output::say(format!("gave back {}", describe(booking)));
    }
    if session.json { print_json(&bookings) } else { Ok(()) }.map(|()| 0)
}

#[derive(Serialize, JsonSchema)]
pub struct BookingObject<'a> {
    #[serde(flatten)]
    booking: &'a Booking,
    /// Its time has begun.
    active: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct BookingList<'a> {
    bookings: Vec<BookingObject<'a>>,
}

pub fn object(booking: &Booking) -> BookingObject<'_> {
    BookingObject { booking, active: booking.starts_at <= Timestamp::now() }
}

fn print_json(bookings: &[Booking]) -> Result<()> {
    output::json(&BookingList { bookings: bookings.iter().map(object).collect() })
}

/// `gpu03:0,1, Sat 2026-12-26 09:00 CET to 17:00 CET`
pub fn describe(booking: &Booking) -> String {
    let share = booking.share_mb.map(|mb| format!("{} of ", gigabytes(mb))).unwrap_or_default();
    let place = short_place(&booking.host, booking.gpu_indices.iter().copied());
    format!("{share}{place}, {}", clock::span(&(booking.starts_at..booking.ends_at)))
}

fn letter(at: usize) -> char {
    LETTERS[at % LETTERS.len()].into()
}

/// A row for each booked card. A step shows the booking that has its middle, or one too short to have any.
fn timeline(bookings: &[Booking], times: Range<Timestamp>, width: usize) -> Table {
    let mut cards: BTreeMap<(String, u32, &String), Vec<usize>> = BTreeMap::new();
    for (at, booking) in bookings.iter().enumerate() {
        for (&index, uuid) in booking.gpu_indices.iter().zip(&booking.gpu_uuids) {
            cards.entry((text::clipped(&booking.host, 20), index, uuid)).or_default().push(at);
        }
    }
    let names = cards.keys().map(|(host, index, _)| short_place(host, [*index]).len()).max().unwrap_or(0);
    let steps = width.saturating_sub(names.max(4) + 2).clamp(20, 200);
    let whole = times.end.since(times.start).max(Duration::from_secs(1));
    let position =
        |time: Timestamp| (time.since(times.start).div_duration_f64(whole) * steps as f64).round() as usize;
    let mut axis = String::new();
    for (time, label) in clock::ticks(&times, (steps as u64 / 12).max(1)) {
        if axis.len() <= position(time) && position(time) + label.len() < steps {
            axis = format!("{axis:0$}|{label} ", position(time));
        }
    }
    let mut table = Table::default();
    table.row([
        styled(FAINT, clock::local(times.start).strftime("%Z").to_string()),
        styled(FAINT, axis.trim_end()),
    ]);
    for ((host, index, _), on_card) in cards {
        let mut row = vec!['·'; steps];
        for at in on_card.into_iter().filter(|&at| bookings[at].starts_at < times.end) {
            let first = position(bookings[at].starts_at).min(steps - 1);
            let part = &mut row[first..position(bookings[at].ends_at).clamp(first + 1, steps)];
            part.iter_mut().for_each(|step| *step = if *step == '·' { letter(at) } else { SEVERAL });
        }
        table.row([cell(short_place(&host, [index])), cell(String::from_iter(row))]);
    }
    table
}
