//! `gpudibs book`

use std::time::Duration;

use gpudibs_client::backend::{BookingTime, NewBooking};
use gpudibs_client::clock;
use gpudibs_client::failure::Result;
use gpudibs_pool::duration;

use super::bookings::{describe, object};
use crate::options::GpuArgs;
use crate::output;
use crate::session::Session;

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
    gpus: GpuArgs,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let time =
        BookingTime { at: args.at.as_deref().map(clock::parse_future).transpose()?, length: args.length };
    let NewBooking { booking, warnings } =
        session.book(&args.gpus.clone().into(), time, args.note.as_deref())?;
    output::say(format!("booked {}", describe(&booking)));
    warnings.iter().for_each(output::warn);
    if let Some(after) = session.pool.settings.bookings.lapse_after {
        output::say(format!("  it lapses if its cards stand unused for {}", duration::format(after)));
    }
    if session.json { output::json(&object(&booking)) } else { output::line(&booking.booking_id) }.map(|()| 0)
}
