//! Times as people read them: local, and with their zone.

use std::ops::Range;

use gpudibs_pool::Timestamp;
use jiff::tz::TimeZone;
use jiff::{Span, ZonedDateTime};

pub fn local(time: Timestamp) -> ZonedDateTime {
    jiff::Timestamp::from_microsecond(time.micros()).unwrap_or_default().to_zoned_datetime(TimeZone::system())
}

fn instant(time: &ZonedDateTime) -> Timestamp {
    Timestamp::from_micros(time.timestamp().as_microsecond())
}

/// `Sat 2026-12-26 09:00 CET`
pub fn moment(time: Timestamp) -> String {
    local(time).strftime("%a %F %H:%M %Z").to_string()
}

/// `Sat 2026-12-26 09:00 CET to 17:00 CET`
pub fn span(times: &Range<Timestamp>) -> String {
    let (start, end) = (local(times.start), local(times.end));
    let until =
        if start.date() == end.date() { end.strftime("%H:%M %Z").to_string() } else { moment(times.end) };
    format!("{} to {until}", moment(times.start))
}

/// About `most` round times for an axis, with their labels.
pub fn ticks(times: &Range<Timestamp>, most: u64) -> Vec<(Timestamp, String)> {
    const MINUTES: [u64; 10] = [1, 5, 15, 30, 60, 120, 180, 360, 720, 1440];
    let least = times.end.since(times.start).as_secs().div_ceil(60 * most);
    let step = MINUTES.into_iter().find(|&step| step >= least).unwrap_or(least.next_multiple_of(1440));
    // Steps go by the wall clock, and so stay round across a change of summer time.
    let midnight = local(times.start).date().at(0, 0, 0, 0);
    let all = midnight
        .series(Span::new().minutes(step as i64))
        .filter_map(|time| time.to_zoned_datetime(TimeZone::system()).ok());
    let label = |time: &ZonedDateTime| {
        time.strftime(if time.hour() + time.minute() == 0 { "%a %-d %b" } else { "%H:%M" }).to_string()
    };
    let within = all.map(|time| (instant(&time), label(&time))).take_while(|(time, _)| *time < times.end);
    within.filter(|(time, _)| *time >= times.start).collect()
}
