//! Gathering jobs' logs, records and results into a folder for each.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;

use gpudibs_jobs::frozen::FrozenTree;
use gpudibs_jobs::results::{self, Results, Standing};
use gpudibs_jobs::{Attempt, Stream, files};
use gpudibs_pool::WithPath;
use gpudibs_pool::folders::{self, IfChanging};
use schemars::JsonSchema;
use serde::Serialize;

use crate::client::Client;
use crate::failure::Result;
use crate::job::Job;

/// Not `env`, which may hold secrets.
const RECORDS: [&str; 17] = [
    files::CHANGES,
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

#[derive(Default, Serialize, JsonSchema)]
pub struct HarvestReport {
    pub job_id: String,
    pub dir: String,
    /// How many files were new or had changed.
    pub copied: usize,
    /// Relative to the workdir.
    pub artifacts: Vec<String>,
    /// All its results, relative to `dir`.
    pub results: Vec<String>,
    pub missing: Vec<String>,
}

impl Client {
    /// Brings in what is still on the jobs' hosts. Returns whether nothing stood in the way.
    pub fn fetch_results(&self, jobs: &mut [Job]) -> Result<bool> {
        self.backend.fetch_results(jobs)
    }
}

pub fn harvest(job: &Job, to: &Path) -> Result<HarvestReport> {
    let (dir, attempts) = (to.join(job.id().as_str()), job.attempts()?);
    let mut report = HarvestReport {
        job_id: job.id().to_string(),
        dir: dir.display().to_string(),
        ..HarvestReport::default()
    };
    for attempt in &attempts {
        let into = if attempt.id == job.attempt.id {
            dir.clone()
        } else {
            dir.join(format!("attempt-{}", attempt.id.number))
        };
        let nodes = attempt.state()?.run().map_or(0, |run| run.node_runs().len());
        for (rank, name) in (1..nodes).flat_map(|rank| Stream::BOTH.map(|stream| (rank, stream.file()))) {
            if let Some(file) = attempt.of_rank(rank)?.dir.open_file(name)? {
                let path = into.join(files::NODES).join(rank.to_string()).join(name);
                report.copied += usize::from(copy(&file, &path, IfChanging::Accept)?);
            }
        }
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
pub fn harvest_snapshots(jobs: &[Job], to: &Path) -> Result<usize> {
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

/// Returns false if the copy was up to date.
fn copy(source: &File, to: &Path, if_changing: IfChanging) -> Result<bool> {
    let is_up_to_date =
        source.metadata().ok().zip(to.metadata().ok()).is_some_and(|(a, b)| folders::are_copies(&a, &b));
    if !is_up_to_date {
        folders::copy_file(source, to, if_changing)?;
    }
    Ok(!is_up_to_date)
}
