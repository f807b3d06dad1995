//! `gpudibs harvest`

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use gpudibs_jobs::frozen::FrozenTree;
use gpudibs_jobs::results::{self, Results, Standing};
use gpudibs_jobs::{Attempt, AttemptId, Status, Stream, files};
use gpudibs_policy::count;
use gpudibs_pool::folders::{self, IfChanging};
use gpudibs_pool::{WithPath, account};
use gpudibs_remote::protocol::{Reply, Request};
use serde::Serialize;

use crate::context::{Context, absolute};
use crate::failure::{Failure, Result};
use crate::job::{Job, JobList};
use crate::selection::{Reading, Selection};
use crate::ssh::Trouble;
use crate::{output, select, sessions};

/// Not `env`, which may hold secrets.
const RECORDS: [&str; 16] = [
    files::LOG_ORDER,
    files::SPEC,
    files::CLAIM,
    files::END,
    files::REASON,
    files::CODE,
    files::TAKEN,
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
    /// All its results, relative to `dir`.
    results: Vec<String>,
    missing: Vec<String>,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let mut jobs = if args.selection.is_empty() {
        select::history(context, Some(&account::my_name()))?
    } else {
        args.selection.resolve_mine(context, Reading::WholeSweep)?.jobs
    };
    for job in jobs.extract_if(.., |job| job.is_pruned) {
        output::say(format!("{} has been pruned", job.label()));
    }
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
    let reports: Vec<Report> = jobs.iter().map(|job| harvest(job, &to)).collect::<Result<_>>()?;
    let shared = harvest_snapshots(&jobs, &to)?;
    let lacks_a_result =
        |(job, report): &(&Job, &Report)| job.status() == Status::Completed && !report.missing.is_empty();
    let outcome = outcome.and_then(|code| match jobs.iter().zip(&reports).filter(lacks_a_result).count() {
        0 => Ok(code),
        lacking => Err(Failure::failed(format!(
            "a declared result is missing or has changed, in {}",
            count(lacking, "completed job")
        ))),
    });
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

fn harvest(job: &Job, to: &Path) -> Result<Report> {
    let (dir, attempts) = (to.join(job.id().as_str()), job.attempts()?);
    let mut report =
        Report { job_id: job.id().to_string(), dir: dir.display().to_string(), ..Report::default() };
    for attempt in &attempts {
        let into = if attempt.id == job.attempt.id {
            dir.clone()
        } else {
            dir.join(format!("attempt-{}", attempt.id.number))
        };
        for name in RECORDS.into_iter().chain(Stream::BOTH.map(Stream::file)) {
            match attempt.dir.open_file(name)? {
                Some(file) => {
                    report.copied += usize::from(copy(&file, &into.join(name), IfChanging::Accept)?)
                }
                // It was an earlier attempt's, from an earlier harvest.
                None => drop(fs::remove_file(into.join(name))),
            }
        }
    }
    let has_run = |attempt: &Attempt| attempt.state().is_ok_and(|state| state.run().is_some());
    if !job.is_finished() || (!job.spec.artifacts.is_empty() && !attempts.iter().any(has_run)) {
        report.missing.push(format!("its results, as it is {}", job.status()));
        return Ok(report);
    }

    let Results { files: results, missing } = Results::of(&attempts)?;
    report.missing =
        job.outstanding().map_or(missing, |why| vec![format!("what is still on its host; {why}")]);
    let current: HashSet<&Path> = results.iter().map(|file| file.name.as_path()).collect();
    for file in results.iter().filter(|file| file.standing != Standing::Overlapped) {
        let source = File::open(&file.path)
            .and_then(|source| Ok((folders::are_copies(&source.metadata()?, &file.about), source)));
        match source {
            Ok((true, source)) => {
                report.copied += usize::from(copy(&source, &dir.join(&file.name), IfChanging::Fail)?)
            }
            Ok((false, _)) => {
                report.missing.push(format!("{}: it has just changed", file.name.display()));
                continue;
            }
            Err(error) => {
                report.missing.push(format!("{}: {error}", file.name.display()));
                continue;
            }
        }
        if let Some(earlier) =
            file.earlier_name().filter(|name| !current.contains(name.as_path())).map(|name| dir.join(name))
            && earlier.metadata().is_ok_and(|about| folders::are_copies(&about, &file.about))
        {
            // An earlier harvest put it where it would now pass for a result of the last attempt.
            fs::remove_file(&earlier).with_path("remove", &earlier)?;
        }
        report.results.push(file.name.display().to_string());
        report
            .artifacts
            .extend(file.name.strip_prefix(files::ARTIFACTS).ok().map(|name| name.display().to_string()));
    }
    if let Some(first) = attempts.first().filter(|_| !results.is_empty()) {
        // On a full disk the harvest still counts. `prune` then keeps the job.
        let _ = results::note_harvest(first, &dir);
    }
    Ok(report)
}

/// Copies the output that is no one job's: that of a snapshot which several have shared, and what lies beside a
/// snapshot's root. Returns how many files were new or had changed.
fn harvest_snapshots(jobs: &[Job], to: &Path) -> Result<usize> {
    let (mut seen, mut copied) = (HashSet::new(), 0);
    for job in jobs.iter().filter(|job| job.is_finished()) {
        let Some(snapshot) =
            job.spec.snapshot.as_ref().filter(|it| it.copy.as_path().is_dir() && seen.insert(&it.copy.0))
        else {
            continue;
        };
        let tree = FrozenTree::around(snapshot.copy.as_path())?;
        let mut output = tree.known_output()?;
        output.retain(|file| !snapshot.is_exclusive || !folders::stays_inside(&file.name));
        for file in &output {
            // A job that still runs there may have removed it.
            let Ok(source) = File::open(tree.root.join(&file.name)) else { continue };
            copied +=
                usize::from(copy(&source, &to.join(tree.name_in_harvest(&file.name)), IfChanging::Accept)?);
        }
        if let Some(first) = job.attempts()?.first().filter(|_| !output.is_empty()) {
            // On a full disk the harvest still counts. `prune` then keeps the snapshot.
            let _ = results::note_harvest(first, &to.join(job.id().as_str()));
        }
    }
    Ok(copied)
}

/// Fetches what is still on hosts without the shared disk. Returns whether nothing stood in the way.
pub fn bring_back(context: &Context, jobs: &mut [Job]) -> Result<bool> {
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

/// Returns false if the copy was up to date.
fn copy(source: &File, to: &Path, if_changing: IfChanging) -> Result<bool> {
    let is_up_to_date =
        source.metadata().ok().zip(to.metadata().ok()).is_some_and(|(a, b)| folders::are_copies(&a, &b));
    if !is_up_to_date {
        folders::copy_file(source, to, if_changing)?;
    }
    Ok(!is_up_to_date)
}
