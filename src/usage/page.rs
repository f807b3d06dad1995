//! The report as one page that needs nothing else, and runs no script.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use gpudibs_policy::{Occupant, Sample, count};
use gpudibs_pool::{Pool, Timestamp, load_history, text};

use super::timeline::{STEPS, Stay, Timeline};
use super::{Figures, Report};
use crate::clock;

const COLOURS: [&str; 10] = [
    "#4477aa", "#ee8833", "#228833", "#aa3377", "#33bbee", "#999933", "#8866cc", "#cc6677", "#009988",
    "#885533",
];
/// The classes of the strip under each card, with what they mean.
const LOADS: [(&str, &str); 5] = [
    ("busy", "busy"),
    ("idle", "held but idle"),
    ("outside", "in use outside gpudibs"),
    ("unused", "unused"),
    ("unknown", "unknown: no sample"),
];
const LABELS: f64 = 130.0;
const ROW: usize = 24;

pub fn write(page: &mut impl Write, pool: &Pool, report: &Report, timeline: &Timeline) -> io::Result<()> {
    let (groups, period) = (report.groups(), clock::span(&report.period));
    let colours: BTreeMap<&str, String> =
        groups[0].1.iter().map(|(user, _)| user.as_str()).zip((0..).map(colour)).collect();
    write!(
        page,
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>GPU usage</title>\n<style>\n{}</style>\n<h1>GPU usage</h1>\n<p>{}: {}, {} GPU-hours.</p>\n<div>",
        include_str!("page.css"),
        escape(&period),
        count(report.total.jobs, "job"),
        report.total.figures().texts()[1],
    )?;
    for (user, _) in &groups[0].1 {
        write!(
            page,
            "<span class=\"key\"><i style=\"background:{}\"></i>{}</span>",
            colours[user.as_str()],
            escape(user)
        )?;
    }
    writeln!(page, "</div>")?;
    chart(page, pool, timeline, &colours)?;
    write!(page, "<p>The strip under each card: ")?;
    LOADS.iter().try_for_each(|(class, word)| {
        write!(page, "<span class=\"key\"><i class=\"{class}\"></i>{word}</span>")
    })?;
    writeln!(page, "</p>")?;
    for (kind, rows) in &groups {
        writeln!(page, "<table><tr><th>{kind}<th>{}", Figures::TITLES.join("<th>"))?;
        for (name, figures) in rows {
            writeln!(page, "<tr><td>{}<td>{}", escape(name), figures.texts().join("<td>"))?;
        }
        writeln!(page, "</table>")?;
    }
    writeln!(page, "</html>")
}

fn chart(
    page: &mut impl Write,
    pool: &Pool,
    timeline: &Timeline,
    colours: &BTreeMap<&str, String>,
) -> io::Result<()> {
    let (height, period) = (ROW * (timeline.cards.len() + 1), &timeline.period);
    writeln!(
        page,
        "<svg role=\"img\" aria-label=\"who had each GPU\" viewBox=\"-{LABELS} 0 {} {height}\">",
        LABELS + STEPS
    )?;
    for (time, label) in clock::ticks(period, 9) {
        let x = timeline.position(time);
        writeln!(
            page,
            "<path class=\"tick\" d=\"M{x:.1} 4V{height}\"/><text x=\"{:.1}\" y=\"14\">{label}</text>",
            x + 3.0
        )?;
    }
    let oldest = period.end.minute() - load_history::DAYS_KEPT * 24 * 60;
    let (minutes, mut history) =
        (period.start.minute().max(oldest)..period.end.minute() + 1, (None, BTreeMap::new()));
    for (((host, index, uuid), stays), y) in timeline.cards.iter().zip((ROW..).step_by(ROW)) {
        // The name comes from a claim, and is about to be part of a path.
        if history.0.replace(host) != Some(host) {
            let is_plain = gpudibs_pool::hosts::check_name(host).is_ok();
            history.1 =
                if is_plain { load_history::read(pool, host, minutes.clone()) } else { BTreeMap::new() };
        }
        let label = escape(&format!("{}:{index}", text::clipped(host, 18)));
        writeln!(
            page,
            "<g transform=\"translate(0 {y})\"><text x=\"-8\" y=\"13\" text-anchor=\"end\">{label}</text>"
        )?;
        for Stay { time, user, name, jobs } in stays {
            let (x, more) = (
                timeline.position(time.start),
                if *jobs > 1 { format!(" and {} more", jobs - 1) } else { String::new() },
            );
            writeln!(
                page,
                "<rect x=\"{x:.1}\" width=\"{:.1}\" height=\"14\" fill=\"{}\"><title>{}</title></rect>",
                (timeline.position(time.end) - x - 0.5).max(0.8),
                colours.get(&**user).map_or("grey", String::as_str),
                escape(&format!("{user}: {name}{more}, {}", clock::span(time))),
            )?;
        }
        strip(page, timeline, minutes.start, history.1.get(uuid).map_or(&[], Vec::as_slice))?;
        writeln!(page, "</g>")?;
    }
    writeln!(page, "</svg>")
}

/// Each step shows what most of its samples say.
fn strip(
    page: &mut impl Write,
    timeline: &Timeline,
    first_minute: i64,
    samples: &[Option<Sample>],
) -> io::Result<()> {
    let mut votes = vec![[0u32; LOADS.len() - 1]; STEPS as usize];
    for (minute, sample) in
        (first_minute..).zip(samples).filter_map(|(minute, sample)| Some((minute, (*sample)?)))
    {
        let class = match sample.occupant {
            Occupant::Job => usize::from(sample.tenths == 0),
            Occupant::Outsider => 2,
            Occupant::Nobody => 3,
        };
        let start = Timestamp::from_micros(minute * 60_000_000);
        let [from, to] = [start, start + Duration::from_secs(60)].map(|time| timeline.position(time));
        votes[from as usize..to.ceil() as usize].iter_mut().for_each(|step| step[class] += 1);
    }
    let winner =
        |step: &[u32; 4]| (0..step.len()).filter(|&class| step[class] > 0).max_by_key(|&class| step[class]);
    let (classes, mut x): (Vec<usize>, _) =
        (votes.iter().map(|step| winner(step).unwrap_or(step.len())).collect(), 0);
    for run in classes.chunk_by(|a, b| a == b) {
        writeln!(
            page,
            "<rect class=\"{}\" x=\"{x}\" y=\"15\" width=\"{}\" height=\"4\"/>",
            LOADS[run[0]].0,
            run.len()
        )?;
        x += run.len();
    }
    Ok(())
}

/// After the first few, hues that lie far apart.
fn colour(rank: usize) -> String {
    COLOURS.get(rank).map_or_else(
        || format!("hsl({} 45% {}%)", rank * 137 % 360, 40 + rank % 3 * 12),
        |&known| known.into(),
    )
}

/// For text between tags. None goes into an attribute.
fn escape(text: &str) -> String {
    text::printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
