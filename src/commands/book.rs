//! `gpudibs book`

use std::time::Duration;

use gpudibs_locks::Booking;
use gpudibs_policy::{Asker, Criteria, HostView, Needs, Opening, count, earliest_opening, shortage};
use gpudibs_pool::text::quote;
use gpudibs_pool::{Host, Timestamp, account, duration, random_hex};
use gpudibs_remote::protocol::{BookOutcome, Reply, Request};

use super::bookings::{describe, object};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::request::GpuOptions;
use crate::sessions;
use crate::ssh::Trouble;
use crate::{clock, output, overview};

/// Each one lost means that someone else has won.
const MOST_RACES: usize = 100;

#[derive(clap::Args)]
#[command(mut_args(|option| if ["max_util", "allow_proc", "sync"].contains(&option.get_id().as_str()) { option.hide(true) } else { option }))]
pub struct Args {
    /// When it begins, such as 'tomorrow 09:00', 'mon 14:00' or '2027-01-15 09:00' [default: the earliest slot]
    #[arg(long, value_name = "TIME")]
    at: Option<String>,
    /// How long it lasts
    #[arg(long = "for", alias = "time", value_name = "DURATION", value_parser = duration::parse_positive)]
    length: Duration,
    /// What it is for, for others to read
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    #[command(flatten)]
    gpus: GpuOptions,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let (settings, at) = (&context.pool.settings, args.at.as_deref().map(clock::parse_future).transpose()?);
    let needs = args.gpus.applied_to(&Needs::default(), context)?;
    if needs.gpus == 0 {
        return Err(Failure::usage("a booking needs at least one GPU"));
    }
    if let Some(most) = settings.bookings.max_length.filter(|&most| args.length > most) {
        let [asked, most] = [args.length, most].map(duration::format);
        return Err(Failure::usage(format!("a booking of {asked} is above the pool's limit of {most}")));
    }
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
        let (views, hints) = overview::survey(context, hosts.clone())?;
        let (rules, now) = (hints.rules(settings), Timestamp::now());
        let criteria =
            Criteria::new(&needs, &rules).by(Asker { user: &me, now: now.micros(), time_limit: None });
        let (host, view, opening) = best_opening(&views, criteria, at, now, args.length)?;
        let starts_at = Timestamp::from_micros(opening.start);
        if at.is_some_and(|at| at != starts_at) {
            return Err(taken(&needs, host, starts_at, args.length));
        }
        let booking = Booking {
            booking_id: booking_id.clone(),
            user: me.clone(),
            host: host.name.clone(),
            gpu_indices: opening.gpus.iter().map(|gpu| gpu.index).collect(),
            gpu_uuids: opening.gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
            starts_at,
            ends_at: starts_at + args.length,
            share_mb: needs.share_mb,
            note: args.note.as_deref().map(|note| gpudibs_pool::text::clipped(note, 200)),
        };
        if let Some(starts_at) = ask(context, host, &booking, &opening)? {
            return announce(context, &Booking { starts_at, ..booking }, view, criteria).map(|()| 0);
        }
    }
    Err(Failure::failed("others keep booking the same cards").hint("try again"))
}

fn best_opening<'a>(
    views: &'a [(Host, Result<HostView, Trouble>)],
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
        let why = |(host, view): &(Host, Result<HostView, Trouble>)| {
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
            .details(output::by_host(views.iter().map(why)))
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
    let request = || vec![(host.clone(), Request::Book(booking.clone().into(), opening.gpus.clone()))];
    let mut answers = sessions::ask_all(context, request())?;
    if answers.iter().any(|(_, answer)| answer.as_ref().is_err_and(Trouble::is_unclear)) {
        answers = sessions::ask_all(context, request())?;
    }
    match answers.pop().map_or(Err(Trouble::OffTopic), |(_, answer)| answer) {
        Ok(Reply::Book(BookOutcome::Booked(starts_at))) => Ok(Some(starts_at)),
        Ok(Reply::Book(BookOutcome::Taken)) => Ok(None),
        Ok(Reply::Book(BookOutcome::OverLimit(why))) => {
            Err(Failure::usage(why).hint("`gpudibs unbook` gives one back"))
        }
        other => Err(Failure::failed(format!("{}: {}", host.name, other.err().unwrap_or(Trouble::OffTopic)))
            .hint("`gpudibs bookings` shows whether it was booked all the same")),
    }
}

/// Nothing is ever ended for a booking, so its user must know what may be in the way.
fn announce(context: &Context, booking: &Booking, view: &HostView, criteria: Criteria) -> Result<()> {
    output::say(format!("booked {}", describe(booking)));
    // A job may have started since the look.
    let fresh = overview::survey(context, vec![context.pool.settings.host(&booking.host)])?.0.pop();
    let view = fresh.as_ref().and_then(|(_, view)| view.as_ref().ok()).unwrap_or(view);
    let now = Timestamp::now().max(booking.starts_at).micros();
    for card in view.cards.iter().filter(|card| booking.gpu_uuids.contains(&card.gpu.uuid)) {
        let why =
            card.obstacle(Criteria { asker: None, ..criteria }).filter(|_| card.busy_until(criteria) > now);
        why.inspect(|why| {
            output::warn(format!(
                "GPU {} is {why}, which may go on into the booking; nothing is ended for it",
                card.gpu.label()
            ))
        });
    }
    if let Some(after) = context.pool.settings.bookings.lapse_after {
        output::say(format!("  it lapses if its cards stand unused for {}", duration::format(after)));
    }
    if context.json { output::json(&object(booking)) } else { output::line(&booking.booking_id) }
}
