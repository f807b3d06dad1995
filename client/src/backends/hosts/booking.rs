//! Booking cards. Only a card's own host writes its bookings.

use std::time::Duration;

use gpudibs_locks::Booking;
use gpudibs_policy::{Asker, Card, Criteria, HostView, Needs, Opening, count, earliest_opening, shortage};
use gpudibs_pool::text::quote;
use gpudibs_pool::{Host, Timestamp, account, random_hex};
use gpudibs_protocol::{Book, BookOutcome, Request, Unbook};

use super::drivers::{Answer, Drivers};
use super::ssh::HostError;
use super::survey::survey_hosts;
use crate::backend::{BookingTime, NewBooking};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::{clock, reasons};

/// How often a booking is tried. Each try that fails means that someone else's has succeeded.
const MOST_RACES: usize = 100;

pub fn book(
    context: &Context,
    needs: &Needs,
    BookingTime { at, length }: BookingTime,
    note: Option<&str>,
) -> Result<NewBooking> {
    let settings = &context.pool.settings;
    let hosts: Vec<Host> = context
        .hosts()?
        .iter()
        .filter(|host| host.enabled && host.shared && needs.allows_host(&host.name))
        .cloned()
        .collect();
    if hosts.is_empty() && settings.unshared_hosts().any(|host| needs.allows_host(&host.name)) {
        return Err(Failure::usage("the cards of a host without the shared disk cannot be booked"));
    }
    let (booking_id, me) = (random_hex()[..8].to_owned(), account::my_name());
    for _ in 0..MOST_RACES {
        let (views, hints) = survey_hosts(context, hosts.clone())?;
        let (rules, now) = (hints.rules(settings), Timestamp::now());
        let criteria =
            Criteria::new(needs, &rules).by(Asker { user: &me, now: now.micros(), time_limit: None });
        let (host, view, opening) = best_opening(&views, criteria, at, now, length)?;
        let starts_at = Timestamp::from_micros(opening.start);
        if at.is_some_and(|at| at != starts_at) {
            return Err(taken(needs, host, starts_at, length));
        }
        let booking = Booking {
            booking_id: booking_id.clone(),
            user: me.clone(),
            host: host.name.clone(),
            gpu_indices: opening.gpus.iter().map(|gpu| gpu.index).collect(),
            gpu_uuids: opening.gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
            starts_at,
            ends_at: starts_at + length,
            share_mb: needs.share_mb,
            note: note.map(|note| gpudibs_pool::text::clipped(note, 200)),
        };
        if let Some(starts_at) = ask(context, host, &booking, &opening)? {
            return with_warnings(context, Booking { starts_at, ..booking }, view, criteria);
        }
    }
    Err(Failure::failed("others keep booking the same cards").hint("try again"))
}

fn best_opening<'a>(
    views: &'a [(Host, Result<HostView, HostError>)],
    criteria: Criteria,
    at: Option<Timestamp>,
    now: Timestamp,
    length: Duration,
) -> Result<(&'a Host, &'a HostView, Opening)> {
    let openings = views.iter().filter_map(|(host, view)| {
        let view = view.as_ref().ok()?;
        Some((
            host,
            view,
            earliest_opening(view, criteria, at.unwrap_or(now).micros(), length, at.is_none())?,
        ))
    });
    openings.min_by_key(|(.., opening)| (opening.start, opening.rank)).ok_or_else(|| {
        let why = |(host, view): &(Host, Result<HostView, HostError>)| {
            (
                host.name.clone(),
                view.as_ref().map_or_else(ToString::to_string, |view| shortage(view, criteria)),
            )
        };
        let wanted = count(criteria.needs.gpus as usize, "suitable GPU");
        let failure = match views.iter().any(|(_, view)| view.is_err()) {
            true => Failure::failed(format!("no host that answered has {wanted}")),
            false => Failure::usage(format!("no host has {wanted}")),
        };
        failure
            .details(reasons::by_host(views.iter().map(why)))
            .hint("`gpudibs gpus --long` shows what there is")
    })
}

fn taken(needs: &Needs, host: &Host, next: Timestamp, length: Duration) -> Failure {
    let at = String::from_utf8_lossy(&quote(clock::typed(next))).into_owned();
    Failure::new(
        Kind::NoGpuNow,
        format!("no host has {} unbooked for that time", count(needs.gpus as usize, "GPU")),
    )
    .details(vec![format!("the next free slot is on {}, {}", host.name, clock::span(&(next..next + length)))])
    .hint(format!("to take it: --at {at}"))
}

/// Returns when it begins. `None` if someone else has just booked one of the cards.
fn ask(context: &Context, host: &Host, booking: &Booking, opening: &Opening) -> Result<Option<Timestamp>> {
    let request = Book { booking: booking.clone(), gpus: opening.gpus.clone() };
    let mut answer = ask_once(context, host, request.clone())?;
    if answer.as_ref().is_err_and(HostError::is_unclear) {
        answer = ask_once(context, host, request)?;
    }
    match answer {
        Ok(BookOutcome::Booked(starts_at)) => Ok(Some(starts_at)),
        Ok(BookOutcome::Taken) => Ok(None),
        Ok(BookOutcome::OverLimit(why)) => Err(Failure::usage(why).hint("`gpudibs unbook` gives one back")),
        Err(error) => Err(Failure::failed(format!("{}: {error}", host.name))
            .hint("`gpudibs bookings` shows whether it was booked all the same")),
    }
}

/// Nothing is ever ended for a booking, so its user must know what may be in the way.
fn with_warnings(
    context: &Context,
    booking: Booking,
    view: &HostView,
    criteria: Criteria,
) -> Result<NewBooking> {
    // A job may have started since the survey.
    let fresh = survey_hosts(context, vec![context.pool.settings.host(&booking.host)])?.0.pop();
    let view = fresh.as_ref().and_then(|(_, view)| view.as_ref().ok()).unwrap_or(view);
    let begins = Timestamp::now().max(booking.starts_at).micros();
    let warning = |card: &Card| {
        let why = card
            .obstacle(Criteria { asker: None, ..criteria })
            .filter(|_| card.busy_until(criteria) > begins)?;
        Some(format!(
            "GPU {} is {why}, which may go on into the booking; nothing is ended for it",
            card.gpu.label()
        ))
    };
    let warnings = view
        .cards
        .iter()
        .filter(|card| booking.gpu_uuids.contains(&card.gpu.uuid))
        .filter_map(warning)
        .collect();
    Ok(NewBooking { booking, warnings })
}

pub fn unbook(context: &Context, booking: &Booking) -> Result<()> {
    // Anyone can write what a booking says, and this name goes to ssh.
    let host = context.hosts()?.iter().find(|host| host.name == booking.host);
    let host = host.ok_or_else(|| Failure::failed(format!("the host {} has left the pool", booking.host)))?;
    ask_once(context, host, Unbook(booking.clone()))?.map_err(|error| {
        Failure::failed(format!("{}: {error}", host.name))
            .hint("only a card's own host can change its bookings")
    })
}

fn ask_once<R: Request>(context: &Context, host: &Host, request: R) -> Result<Answer<R::Reply>> {
    let mut drivers = Drivers::new(context)?;
    let pending = drivers.connections.ask(host, request);
    Ok(drivers.wait_for(pending))
}
