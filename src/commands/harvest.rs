//! `gpudibs harvest`

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use gpudibs_jobs::artifacts::Search;
use gpudibs_jobs::{Attempt, AttemptId, Stream, files};
use gpudibs_policy::count;
use gpudibs_pool::{WithPath, account, random_hex};
use gpudibs_remote::protocol::{Reply, Request};
use serde::Serialize;

use crate::context::{Context, absolute};
use crate::failure::{Failure, Result};
use crate::job::{Job, JobList};
use crate::select::{self, Selection};
use crate::ssh::Trouble;
use crate::{output, sessions};

/// Not `env`, which may hold secrets.
const RECORDS: [&str; 12] = [
    files::SPEC,
    files::CLAIM,
    files::END,
    files::USAGE,
    files::SENT,
    files::BATCH_SCRIPT,
    files::SLURM_OUTPUT,
    files::STATUS,
    files::EXIT_CODE,
    files::SCRIPT,
    files::CHOICE,
    files::ON_END_LOG,
];

#[derive(clap::Args)]
#[command(mut_arg("jobs", |jobs| jobs.required_unless_present(clap::builder::Resettable::Reset)))]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// The folder to gather into; without it, only fetch what is still on hosts without the shared disk
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
}

#[derive(Default, Serialize)]
struct Report {
    job_id: String,
    dir: String,
    /// How many files were new or had changed.
    copied: usize,
    /// Relative to the workdir.
    artifacts: Vec<String>,
    missing: Vec<String>,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let mut jobs = if args.selection.is_empty() {
        select::history(context, Some(&account::my_name()))?
    } else {
        args.selection.resolve_mine(context)?
    };
    let is_whole = bring_back(context, &mut jobs)?;
    let unfetched = || {
        Failure::failed("some results are still on their hosts")
            .hint("run this again: it goes on where it was")
    };
    let outcome = if is_whole { Ok(0) } else { Err(unfetched()) };
    let Some(to) = args.to.as_deref().map(absolute).transpose()? else {
        if context.json {
            output::json(&JobList::of(&jobs))?;
        } else if is_whole {
            let ended = jobs.iter().filter(|job| job.is_finished()).count();
            output::line(format!("nothing is outstanding for the {} that had ended", count(ended, "job")))?;
            output::hint("to gather their files into a folder, add --to DIR");
        }
        return outcome;
    };
    let reports: Vec<Report> = jobs.iter().map(|job| harvest(context, job, &to)).collect::<Result<_>>()?;
    let mut owners = HashMap::new();
    for (job, report) in
        jobs.iter().zip(&reports).filter(|(job, _)| job.state.run().is_some_and(|run| run.unshared.is_none()))
    {
        for name in &report.artifacts {
            if owners.insert(job.spec.run_dir().as_path().join(name), job.id()).is_some() {
                output::warn(format!(
                    "several jobs have the artifact {name}, and each gets it as the last one left it"
                ));
            }
        }
    }
    if context.json {
        output::json(&serde_json::json!({ "jobs": reports }))?;
        return outcome;
    }
    for (job, report) in jobs.iter().zip(&reports) {
        report
            .missing
            .iter()
            .try_for_each(|what| output::line(format!("{}: missing: {what}", job.label())))?;
    }
    let (copied, lacking) = (
        reports.iter().map(|report| report.copied).sum(),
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

fn harvest(context: &Context, job: &Job, to: &Path) -> Result<Report> {
    let dir = to.join(job.id().as_str());
    let mut report =
        Report { job_id: job.id().to_string(), dir: dir.display().to_string(), ..Report::default() };
    let folder = context.pool.jobs()?;
    let mut next = Attempt::open(&folder, &job.id().attempt(1))?;
    while let Some(attempt) = next {
        next = attempt.successor(&folder)?;
        let into =
            if next.is_some() { dir.join(format!("attempt-{}", attempt.id.number)) } else { dir.clone() };
        for name in RECORDS.into_iter().chain(Stream::BOTH.map(Stream::file)) {
            match attempt.dir.open_file(name)? {
                Some(file) => report.copied += usize::from(copy(file, &into.join(name))?),
                // It was an earlier attempt's, from an earlier harvest.
                None => drop(fs::remove_file(into.join(name))),
            }
        }
    }
    if !job.is_finished() || (job.state.run().is_none() && !job.spec.artifacts.is_empty()) {
        report.missing.push(format!("its results, as it is {}", job.status()));
        return Ok(report);
    }
    let (brought_back, into) = (job.attempt.dir.join(files::ARTIFACTS), dir.join(files::ARTIFACTS));
    let (workdir, original) = match job.state.run().is_some_and(|run| run.unshared.is_some()) {
        true => (brought_back.as_path(), brought_back.as_path()),
        false => (job.spec.run_dir().as_path(), job.spec.workdir.path.as_path()),
    };
    let found = Search { workdir, original, except: Some(to) }.find(&job.spec.artifacts);
    report.missing =
        job.outstanding().map_or(found.missing, |why| vec![format!("what is still on its host; {why}")]);
    for (name, real) in found.files {
        match File::open(&real) {
            Ok(file) => {
                report.copied += usize::from(copy(file, &into.join(&name))?);
                report.artifacts.push(name.display().to_string());
            }
            Err(error) => report.missing.push(format!("{}: {error}", name.display())),
        }
    }
    Ok(report)
}

/// Fetches what is still on hosts without the shared disk. Returns whether nothing stood in the way.
fn bring_back(context: &Context, jobs: &mut [Job]) -> Result<bool> {
    let mut by_host: BTreeMap<String, Vec<AttemptId>> = BTreeMap::new();
    for job in jobs.iter() {
        let unharvested = job.unharvested()?;
        for attempt in unharvested.iter().chain((!job.is_finished()).then_some(&job.attempt)) {
            if let Some(run) = attempt.state()?.run().filter(|run| run.unshared.is_some()) {
                by_host.entry(run.host.clone()).or_default().push(attempt.id.clone());
            }
        }
    }
    if by_host.is_empty() {
        return Ok(true);
    }
    let question = |(host, attempts): (String, _)| {
        (context.pool.settings.host(&host), Request::Settle { attempts, revive: false })
    };
    let mut is_whole = true;
    for (host, answer) in sessions::ask_all(context, by_host.into_iter().map(question).collect())? {
        let errors = match answer {
            Ok(Reply::Swept(swept)) => swept.errors,
            other => vec![other.err().unwrap_or(Trouble::OffTopic).to_string()],
        };
        errors.iter().for_each(|error| output::warn(format!("{}: {error}", host.name)));
        is_whole &= errors.is_empty();
    }
    jobs.iter_mut().filter(|job| !job.is_finished()).try_for_each(Job::refresh)?;
    Ok(is_whole)
}

/// Leaves either the whole file or the old one. Returns false if the copy was up to date.
fn copy(mut source: File, to: &Path) -> Result<bool> {
    let mut copy = || -> std::io::Result<bool> {
        let about = source.metadata()?;
        if to
            .metadata()
            .is_ok_and(|old| old.len() == about.len() && old.modified().ok() == about.modified().ok())
        {
            return Ok(false);
        }
        let draft = to.with_file_name(format!(".new-{}", random_hex()));
        to.parent().map_or(Ok(()), fs::create_dir_all)?;
        let written = File::create(&draft).and_then(|mut file| {
            file.set_permissions(about.permissions())?;
            std::io::copy(&mut source, &mut file)?;
            file.set_modified(about.modified()?)?;
            file.sync_data()?;
            fs::rename(&draft, to)
        });
        written.inspect_err(|_| drop(fs::remove_file(&draft))).map(|()| true)
    };
    Ok(copy().with_path("write", to)?)
}
