//! `gpudibs usage`

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpudibs_client::clock;
use gpudibs_client::failure::{Failure, Result};
use gpudibs_client::paths::absolute;
use gpudibs_client::usage::{self, Figures, Timeline, UsageReport};
use gpudibs_pool::{Timestamp, WithPath, duration, text};
use schemars::JsonSchema;
use serde::Serialize;

use crate::output::{self, FAINT};
use crate::render::table::{Table, cell, styled};
use crate::render::usage_page;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// How far back to look
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = duration::parse_positive)]
    since: Duration,
    /// Print CSV, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Also write a page with a timeline of every GPU
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let now = Timestamp::now();
    let period = now - args.since..now;
    // A wrong path shows before the long read.
    let page = args.html.as_deref().map(open_page).transpose()?;
    let mut timeline = page.as_ref().map(|_| Timeline::new(&session.pool, period.clone()));
    let report = usage::gather(session, period, timeline.as_mut())?;
    if let Some(((mut file, path), mut timeline)) = page.zip(timeline) {
        timeline.tidy();
        file.write_all(usage_page::render(&session.pool, &report, &timeline).as_bytes())
            .with_path("write", &path)?;
        output::say(format!("wrote {}", path.display()));
    }
    match (session.json, args.csv) {
        (true, _) => output::json(&object(&report)),
        (_, true) => output::styled(&csv(&report).map_err(|error| Failure::failed(error.to_string()))?),
        _ => print(&report),
    }
    .map(|()| 0)
}

fn open_page(path: &Path) -> Result<(File, PathBuf)> {
    let path = absolute(path)?;
    Ok((File::create(&path).with_path("write", &path).map_err(Failure::as_usage)?, path))
}

#[derive(Serialize, JsonSchema)]
pub struct UsageObject {
    since: Timestamp,
    until: Timestamp,
    total: Figures,
    users: Vec<UsageRow>,
    hosts: Vec<UsageRow>,
    states: Vec<UsageRow>,
}

#[derive(Serialize, JsonSchema)]
struct UsageRow {
    #[serde(flatten)]
    of: Group,
    #[serde(flatten)]
    figures: Figures,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Group {
    User(String),
    Host(String),
    State(String),
}

fn object(report: &UsageReport) -> UsageObject {
    let [(_, users), (_, hosts), (_, states)] = report.groups();
    let rows = |rows: Vec<(String, Figures)>, group: fn(String) -> Group| {
        rows.into_iter().map(|(name, figures)| UsageRow { of: group(name), figures }).collect()
    };
    UsageObject {
        since: report.period.start,
        until: report.period.end,
        total: report.total.figures(),
        users: rows(users, Group::User),
        hosts: rows(hosts, Group::Host),
        states: rows(states, Group::State),
    }
}

fn csv(report: &UsageReport) -> csv::Result<String> {
    let mut bytes = Vec::new();
    let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(&mut bytes);
    writer.write_record(
        "by,name,jobs,gpu_hours,idle_gpu_hours,unknown_gpu_hours,median_wait_seconds,longest_wait_seconds,preemptible_gpu_hours"
            .split(','),
    )?;
    for (kind, rows) in report.groups() {
        rows.iter().try_for_each(|(name, figures)| writer.serialize((kind, as_text(name), figures)))?;
    }
    writer.serialize(("total", "", report.total.figures()))?;
    drop(writer);
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// A spreadsheet takes what starts otherwise for a formula, a number or a date.
fn as_text(name: &str) -> String {
    let name = text::printable(name);
    if name.starts_with(char::is_alphabetic) { name } else { format!("'{name}") }
}

fn print(report: &UsageReport) -> Result<()> {
    output::line(clock::span(&report.period))?;
    let mut table = Table::default();
    let right = |texts: [String; 7]| {
        texts.into_iter().zip(Figures::TITLES).map(|(text, title)| format!("{text:>0$}", title.len().max(6)))
    };
    for (kind, rows) in report.groups().into_iter().filter(|(_, rows)| !rows.is_empty()) {
        table.row([]);
        let titles = [kind.into()].into_iter().chain(right(Figures::TITLES.map(Into::into)));
        table.row(titles.map(|title| styled(FAINT, title.to_uppercase())));
        for (name, figures) in rows {
            table.row([text::clipped(&name, 20)].into_iter().chain(right(figures.texts())).map(cell));
        }
    }
    table.row([]);
    table.row(["total".into()].into_iter().chain(right(report.total.figures().texts())).map(cell));
    table.print()
}
