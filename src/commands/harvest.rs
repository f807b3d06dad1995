//! `gpudibs harvest`

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use gpudibs_jobs::{Attempt, Stream, files};
use gpudibs_policy::count;
use gpudibs_pool::{WithPath, account, random_hex};
use serde::Serialize;

use crate::bulk::grid;
use crate::context::{Context, absolute};
use crate::failure::Result;
use crate::job::Job;
use crate::output;
use crate::select::{self, Selection};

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
#[command(mut_arg("jobs", |jobs| jobs.required_unless_present("to")))]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// The folder to gather into; without JOB, --status or --batch, all your jobs go there
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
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
    let jobs = if args.selection.is_empty() {
        select::history(context, Some(&account::my_name()))?
    } else {
        args.selection.resolve_mine(context)?
    };
    let to = absolute(&args.to)?;
    let reports: Vec<Report> = jobs.iter().map(|job| harvest(context, job, &to)).collect::<Result<_>>()?;
    if context.json {
        output::json(&serde_json::json!({ "jobs": reports }))?;
        return Ok(0);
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
    Ok(0)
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
    if !job.is_finished() {
        report.missing.push(format!("its results, as it is {}", job.status()));
        return Ok(report);
    }
    for pattern in &job.spec.artifacts {
        gather(job, pattern, to, &dir.join("artifacts"), &mut report)?;
    }
    Ok(report)
}

fn gather(job: &Job, pattern: &str, harvest: &Path, into: &Path, report: &mut Report) -> Result<()> {
    let workdir = job.spec.run_dir().as_path();
    // A snapshot links to the folders that it did not copy.
    let homes: Vec<PathBuf> = [workdir, job.spec.workdir.path.as_path()]
        .iter()
        .filter_map(|home| home.canonicalize().ok())
        .collect();
    let harvest = harvest.canonicalize().ok();
    let mut paths: Vec<PathBuf> =
        grid::find(&format!("{}/{pattern}", glob::Pattern::escape(&workdir.to_string_lossy())))?.collect();
    let (mut found, mut entered) = (false, std::collections::HashSet::new());
    while let Some(path) = paths.pop() {
        let (Ok(name), Ok(real)) = (path.strip_prefix(workdir), path.canonicalize()) else { continue };
        if name.components().any(|part| part == std::path::Component::ParentDir)
            || harvest.as_ref().is_some_and(|harvest| {
                real.starts_with(harvest) && !homes.iter().any(|home| home.starts_with(harvest))
            })
        {
            continue;
        }
        if !homes.iter().any(|home| real.starts_with(home)) {
            report.missing.push(format!("{}, which leads outside the workdir", name.display()));
            found = true;
        } else if real.is_dir() && entered.insert(real.clone()) {
            paths.extend(fs::read_dir(&path).with_path("list", &path)?.flatten().map(|entry| entry.path()));
        } else if real.is_file() && !report.artifacts.contains(&name.display().to_string()) {
            match File::open(&real) {
                Ok(file) => {
                    report.copied += usize::from(copy(file, &into.join(name))?);
                    report.artifacts.push(name.display().to_string());
                }
                Err(error) => report.missing.push(format!("{}: {error}", name.display())),
            }
        }
        found |= real.is_file();
    }
    report.artifacts.sort();
    report.missing.extend((!found).then(|| pattern.into()));
    Ok(())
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
