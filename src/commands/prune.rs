//! `gpudibs prune`

use std::time::Duration;

use gpudibs_client::failure::Result;
use gpudibs_client::prune::{PruneOptions, PruneReport, ResultReport};
use gpudibs_jobs::JobId;
use gpudibs_policy::count;
use gpudibs_pool::duration;
use indicatif::HumanBytes;

use crate::output;
use crate::session::Session;

/// How many files the text names, the largest first. The JSON has them all.
const MOST_NAMED: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    /// Delete your jobs that ended longer ago than this, such as 30d
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    older_than: Duration,
    /// Also delete results that exist nowhere else
    #[arg(long)]
    with_results: bool,
    /// Say what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let report = session.prune(&PruneOptions {
        older_than: args.older_than,
        with_results: args.with_results,
        dry_run: args.dry_run,
    })?;
    if session.json { output::json(&report) } else { print(&report) }.map(|()| 0)
}

fn print(report: &PruneReport) -> Result<()> {
    if report.dry_run {
        report
            .removed
            .iter()
            .map(JobId::as_str)
            .chain(report.code.iter().map(String::as_str))
            .try_for_each(output::line)?;
    }
    let verb = if report.dry_run { "would delete" } else { "deleted" };
    output::line(format!(
        "{verb} {}, {} of the code and {}",
        count(report.removed.len(), "job"),
        count(report.code.len(), "version"),
        count(report.helpers.len(), "unused helper")
    ))?;
    report
        .kept
        .iter()
        .try_for_each(|job| output::line(format!("kept {job}: a waiting job depends on it")))?;
    if report.results.is_empty() {
        return Ok(());
    }
    let (files, size) =
        (count(report.results.len(), "file"), HumanBytes(report.results.iter().map(|file| file.bytes).sum()));
    let verb = match (report.with_results, report.dry_run) {
        (true, _) => verb,
        (false, true) => "would keep",
        (false, false) => "kept",
    };
    output::line(format!("{verb} the results that exist nowhere else: {files}, {size}"))?;
    for ResultReport { host, path, bytes, .. } in report.results.iter().take(MOST_NAMED) {
        let host = host.as_ref().map(|host| format!("{host}:")).unwrap_or_default();
        output::line(format!("{:>12}  {host}{path}", HumanBytes(*bytes).to_string()))?;
    }
    if report.results.len() > MOST_NAMED {
        output::line(format!(
            "{:>12}  and {} smaller ones, which --json lists",
            "",
            report.results.len() - MOST_NAMED
        ))?;
    }
    if !report.with_results {
        let on_hosts = report.results.iter().any(|file| file.host.is_some());
        let which = if on_hosts { "those in the pool, but none on a host" } else { "a job's results" };
        output::hint(&format!("`gpudibs harvest --to DIR` saves {which}, and --with-results deletes them"));
    }
    Ok(())
}
