//! `gpudibs harvest`

use std::path::PathBuf;

use gpudibs_client::failure::{Failure, Result};
use gpudibs_client::harvest::{HarvestReport, harvest, harvest_snapshots};
use gpudibs_client::job::{Job, JobList};
use gpudibs_client::paths::absolute;
use gpudibs_client::select;
use gpudibs_client::selection::Reading;
use gpudibs_jobs::Status;
use gpudibs_policy::count;
use gpudibs_pool::account;
use schemars::JsonSchema;
use serde::Serialize;

use crate::options::SelectionArgs;
use crate::output;
use crate::session::Session;

#[derive(clap::Args)]
#[command(mut_arg("jobs", |jobs| jobs.required_unless_present(clap::builder::Resettable::Reset)))]
pub struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
    /// The folder to gather into; without it, only fetch what is still on hosts without the shared disk
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
}

#[derive(Serialize, JsonSchema)]
pub struct HarvestList<'a> {
    jobs: &'a [HarvestReport],
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let mut jobs = if args.selection.get().is_empty() {
        select::history(session, Some(&account::my_name()))?
    } else {
        args.selection.get().resolve_mine(session, Reading::WholeSweep)?.jobs
    };
    for job in jobs.extract_if(.., |job| job.is_pruned) {
        output::say(format!("{} has been pruned", job.label()));
    }
    let is_whole = session.fetch_results(&mut jobs)?;
    let unfetched = || {
        Failure::failed("some results are still on their hosts")
            .hint("run this again: it goes on where it was")
    };
    let outcome = if is_whole { Ok(0) } else { Err(unfetched()) };
    let Some(to) = args.to.as_deref().map(absolute).transpose()? else {
        if session.json {
            output::json(&JobList::of(&jobs))?;
        } else if is_whole {
            let ended = jobs.iter().filter(|job| job.is_finished()).count();
            output::line(format!("nothing is outstanding for the {} that had ended", count(ended, "job")))?;
            output::hint("to gather their files into a folder, add --to DIR");
        }
        return outcome;
    };
    let reports: Vec<HarvestReport> = jobs.iter().map(|job| harvest(job, &to)).collect::<Result<_>>()?;
    let shared = harvest_snapshots(&jobs, &to)?;
    let lacks_a_result = |(job, report): &(&Job, &HarvestReport)| {
        job.status() == Status::Completed && !report.missing.is_empty()
    };
    let outcome = outcome.and_then(|code| match jobs.iter().zip(&reports).filter(lacks_a_result).count() {
        0 => Ok(code),
        lacking => Err(Failure::failed(format!(
            "a declared result is missing or has changed, in {}",
            count(lacking, "completed job")
        ))),
    });
    if session.json {
        output::json(&HarvestList { jobs: &reports })?;
        return outcome;
    }
    for (job, report) in jobs.iter().zip(&reports) {
        report
            .missing
            .iter()
            .try_for_each(|what| output::line(format!("{}: missing: {what}", job.label())))?;
    }
    let (copied, lacking) = (
        shared + reports.iter().map(|report| report.copied).sum::<usize>(),
        reports.iter().filter(|report| !report.missing.is_empty()).count(),
    );
    output::line(format!(
        "harvested {} into {}: {} copied, {lacking} incomplete",
        count(jobs.len(), "job"),
        to.display(),
        count(copied, "file")
    ))?;
    outcome
}
