//! Times as people read and type them: local, and with their zone.

use std::ops::Range;
use std::time::Duration;

use gpudibs_policy::InvalidValue;
use gpudibs_pool::{Timestamp, duration};
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{Span, ZonedDateTime};

use crate::failure::{Failure, Result};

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

/// As [`parse_future`] reads it back. The offset comes along only where the time of day would be unclear.
pub fn typed(time: Timestamp) -> String {
    let time = local(time);
    let is_clear = !time.time_zone().to_ambiguous_timestamp(time.datetime()).is_ambiguous();
    time.strftime(if is_clear { "%F %H:%M" } else { "%F %H:%M%:z" }).to_string()
}

pub fn parse_future(text: &str) -> Result<Timestamp> {
    parse(text, &local(Timestamp::now())).map_err(|why| {
        Failure::usage(why)
            .hint("write a time as 'tomorrow 09:00', 'mon 14:00', '2027-01-15 09:00' or 'in 2h'")
    })
}

fn parse(text: &str, now: &ZonedDateTime) -> Result<Timestamp, InvalidValue> {
    let (words, unclear) = (text.trim().to_lowercase(), || format!("`{text}` is not a clear time"));
    if let Some(length) =
        words.strip_prefix("in ").or(words.strip_prefix('+')).or((words == "now").then_some("0s"))
    {
        return Ok(instant(now) + duration::parse(length)?);
    }
    let words = words.split_whitespace().collect::<Vec<_>>().join(" ");
    let time = match words.parse::<jiff::Timestamp>() {
        Ok(exact) => exact.to_zoned_datetime(now.time_zone().clone()),
        Err(_) => {
            let wall = on_the_wall(&words, now).ok_or_else(unclear)?;
            let found = now.time_zone().to_ambiguous_timestamp(wall);
            match found.offset() {
                AmbiguousOffset::Unambiguous { .. } => {
                    wall.to_zoned_datetime(now.time_zone().clone()).map_err(|_| unclear())?
                }
                AmbiguousOffset::Gap { .. } => {
                    return Err(format!("there is no {text}: the clocks skip it for summer time").into());
                }
                AmbiguousOffset::Fold { before, after } => {
                    let with = |offset| {
                        ZonedDateTime::new(jiff::Timestamp::UNIX_EPOCH, TimeZone::fixed(offset))
                            .strftime("%:z")
                            .to_string()
                    };
                    let wall = wall.strftime("%F %H:%M");
                    return Err(format!(
                        "{text} comes twice as summer time ends: write '{wall}{}' or '{wall}{}'",
                        with(before),
                        with(after)
                    )
                    .into());
                }
            }
        }
    };
    // The minute that has begun is now.
    if instant(&time) + Duration::from_secs(60) <= instant(now) {
        return Err(format!("{} is in the past", time.strftime("%a %F %H:%M %Z")).into());
    }
    if instant(&time).since(instant(now)) > Duration::from_secs(3650 * 86_400) {
        return Err(format!("{text} is more than ten years ahead").into());
    }
    Ok(instant(&time).max(instant(now)))
}

/// A day and a time of day. `01/02` could be either of two days, and a bare `9` either of two hours.
fn on_the_wall(words: &str, now: &ZonedDateTime) -> Option<DateTime> {
    let joined = || words.split_once('t').filter(|(day, _)| day.parse::<Date>().is_ok());
    let (day, time) = words.split_once(' ').or_else(joined).unwrap_or(("today", words));
    let time = ["%H:%M", "%H:%M:%S", "%I:%M%p", "%I%p"]
        .iter()
        .find_map(|form| Time::strptime(form, time.replace(' ', "")).ok())?;
    let is_called =
        |date: &Date| day.len() >= 3 && date.strftime("%A").to_string().to_lowercase().starts_with(day);
    let date = match day {
        "today" => now.date(),
        "tomorrow" => now.date().tomorrow().ok()?,
        _ if day.len() == "YYYY-mm-dd".len() => day.parse().ok()?,
        _ => now
            .date()
            .series(Span::new().days(1))
            .take(8)
            .find(|date| is_called(date) && date.to_datetime(time) > now.datetime())?,
    };
    Some(date.to_datetime(time))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In central Europe, at noon on the Saturday before a change of the clocks.
    fn read(text: &str, today: &str) -> String {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = today.parse::<Date>().unwrap().at(12, 0, 30, 0).to_zoned_datetime(zone).unwrap();
        parse(text, &now).map_or_else(String::from, |time| time.to_seconds())
    }

    #[test]
    fn times_are_local_and_right_across_a_change_of_summer_time() {
        for (text, utc) in [
            ("14:00", "03-27 13:00:00"),
            ("12:00", "03-27 11:00:30"),
            (" Tomorrow  9:00 ", "03-28 07:00:00"),
            ("tomorrow 01:30", "03-28 00:30:00"),
            ("mon 2:30 pm", "03-29 12:30:00"),
            ("saturday 9am", "04-03 07:00:00"),
            ("2027-03-29T09:00", "03-29 07:00:00"),
            ("2027-03-29 09:00-05:00", "03-29 14:00:00"),
            ("in 1d", "03-28 11:00:30"),
        ] {
            assert_eq!(read(text, "2027-03-27"), format!("2027-{utc}"), "{text}");
        }
        assert_eq!(read("2027-10-31 02:30+01:00", "2027-10-30"), "2027-10-31 01:30:00");
    }

    #[test]
    fn what_is_past_or_could_mean_two_things_is_refused() {
        assert_eq!(read("09:00", "2027-03-27"), "Sat 2027-03-27 09:00 CET is in the past");
        assert!(read("tomorrow 02:30", "2027-03-27").contains("the clocks skip it"));
        assert!(
            read("tomorrow 02:30", "2027-10-30")
                .ends_with("'2027-10-31 02:30+02:00' or '2027-10-31 02:30+01:00'")
        );
        for text in [
            "01/02/2028 09:00",
            "tomorrow",
            "tomorrow 9",
            "2028-02-30 09:00",
            "2028-02-01",
            "t 09:00",
            "25:00",
            "",
        ] {
            assert!(read(text, "2027-03-27").contains("not a clear time"), "{text}");
        }
    }
}
