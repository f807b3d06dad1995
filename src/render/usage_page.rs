//! The report as one page that needs nothing else, and runs no script.

use std::collections::BTreeMap;
use std::time::Duration;

use gpudibs_client::clock;
use gpudibs_client::usage::{Figures, STEPS, Stay, Timeline, UsageReport};
use gpudibs_policy::{Occupant, Sample, count};
use gpudibs_pool::{Pool, Timestamp, hosts, load_history, text};
use maud::{DOCTYPE, Markup, PreEscaped, html};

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

/// All text is escaped by the template.
pub fn render(pool: &Pool, report: &UsageReport, timeline: &Timeline) -> String {
    let groups = report.groups();
    let users = Vec::from_iter(groups[0].1.iter().map(|(user, _)| user.as_str()));
    let colours: BTreeMap<&str, String> = users.iter().copied().zip((0..).map(colour)).collect();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width";
            meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
            title { "GPU usage" }
            style { (PreEscaped(include_str!("usage_page.css"))) }
            h1 { "GPU usage" }
            p {
                (clock::span(&report.period)) ": " (count(report.total.jobs, "job")) ", "
                (report.total.figures().texts()[1]) " GPU-hours."
            }
            div {
                @for user in users {
                    span.key { i style={ "background:" (colours[user]) } {} (text::printable(user)) }
                }
            }
            (chart(pool, timeline, &colours))
            p {
                "The strip under each card: "
                @for (class, word) in LOADS { span.key { i class=(class) {} (word) } }
            }
            @for (kind, rows) in &groups {
                table {
                    tr { th { (kind) } @for title in Figures::TITLES { th { (title) } } }
                    @for (name, figures) in rows {
                        tr { td { (text::printable(name)) } @for figure in figures.texts() { td { (figure) } } }
                    }
                }
            }
        }
    };
    page.into_string() + "\n"
}

fn chart(pool: &Pool, timeline: &Timeline, colours: &BTreeMap<&str, String>) -> Markup {
    let (height, period) = (ROW * (timeline.cards.len() + 1), &timeline.period);
    let oldest = period.end.minute() - load_history::DAYS_KEPT * 24 * 60;
    let minutes = period.start.minute().max(oldest)..period.end.minute() + 1;
    // The name comes from a claim, and is about to be part of a path.
    let history_of = |host: &str| {
        hosts::check_name(host).map(|_| load_history::read(pool, host, minutes.clone())).unwrap_or_default()
    };
    let cards = Vec::from_iter(timeline.cards.iter().zip((ROW..).step_by(ROW)));
    html! {
        svg role="img" aria-label="who had each GPU" viewBox=(format!("-{LABELS} 0 {} {height}", LABELS + STEPS)) {
            @for (time, label) in clock::ticks(period, 9) {
                @let x = timeline.position(time);
                path.tick d=(format!("M{x:.1} 4V{height}")) {}
                text x=(format!("{:.1}", x + 3.0)) y="14" { (label) }
            }
            @for of_host in cards.chunk_by(|((a, _), _), ((b, _), _)| a.0 == b.0) {
                @let history = history_of(&of_host[0].0.0.0);
                @for (((host, index, uuid), stays), y) in of_host {
                    g transform=(format!("translate(0 {y})")) {
                        text x="-8" y="13" text-anchor="end" { (text::clipped(&text::printable(host), 18)) ":" (index) }
                        @for stay in *stays { (bar(timeline, stay, colours)) }
                        (strip(timeline, minutes.start, history.get(uuid).map_or(&[], Vec::as_slice)))
                    }
                }
            }
        }
    }
}

fn bar(
    timeline: &Timeline,
    Stay { time, user, name, jobs }: &Stay,
    colours: &BTreeMap<&str, String>,
) -> Markup {
    let x = timeline.position(time.start);
    let width = (timeline.position(time.end) - x - 0.5).max(0.8);
    let more = if *jobs > 1 { format!(" and {} more", jobs - 1) } else { String::new() };
    html! {
        rect x=(format!("{x:.1}")) width=(format!("{width:.1}")) height="14" fill=(colours.get(&**user).map_or("grey", String::as_str)) {
            title { (text::printable(&format!("{user}: {name}{more}, {}", clock::span(time)))) }
        }
    }
}

/// Each step shows what most of its samples say.
fn strip(timeline: &Timeline, first_minute: i64, samples: &[Option<Sample>]) -> Markup {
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
    let runs = classes.chunk_by(|a, b| a == b).map(|run| {
        x += run.len();
        (LOADS[run[0]].0, x - run.len(), run.len())
    });
    html! { @for (class, x, width) in runs { rect class=(class) x=(x) y="15" width=(width) height="4" {} } }
}

/// After the first few, hues that lie far apart.
fn colour(rank: usize) -> String {
    COLOURS.get(rank).map_or_else(
        || format!("hsl({} 45% {}%)", rank * 137 % 360, 40 + rank % 3 * 12),
        |&known| known.into(),
    )
}
