//! `gpudibs prune`

mod folders;
mod helpers;
mod trees;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use gpudibs_jobs::frozen::{self, OnlyCopy, Pruning};
use gpudibs_jobs::results::{self, ResultFile, Results};
use gpudibs_jobs::{Attempt, Batch, JobId, history};
use gpudibs_policy::count;
use gpudibs_pool::{OsText, Pool, account, duration};
use indicatif::HumanBytes;
use serde::Serialize;

use self::trees::Trees;
use crate::context::Context;
use crate::failure::Result;
use crate::job::Job;
use crate::{output, select};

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

#[derive(Default, Serialize)]
pub struct Report {
    dry_run: bool,
    with_results: bool,
    removed: Vec<JobId>,
    /// Old enough, but an unfinished job depends on them.
    kept: Vec<JobId>,
    /// Old enough, but they have results that exist nowhere else.
    kept_for_results: Vec<JobId>,
    /// The results that exist nowhere else. They are kept, unless `with_results` is set.
    results: Vec<ResultReport>,
    /// The snapshots, and the versions of the code on hosts, that were removed.
    code: Vec<String>,
    helpers: Vec<String>,
}

#[derive(Serialize)]
struct ResultReport {
    /// `None` for output in a frozen tree.
    job_id: Option<JobId>,
    /// `None` for a file in the pool.
    host: Option<String>,
    path: String,
    bytes: u64,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let (pool, folder) = (&context.pool, context.pool.jobs()?);
    let (snapshots, hosts) = (trees::complete_snapshots(pool)?, trees::hosts_to_prune(context)?);
    let jobs = select::history(context, Some(&account::my_name()))?;
    let (awaited, spared) = (folders::awaited(pool, &jobs)?, folders::named_by_unread_jobs(&folder, &jobs)?);
    let mut report = Report { dry_run: args.dry_run, with_results: args.with_results, ..Report::default() };
    let mut rule = Pruning { with_results: args.with_results, dry_run: args.dry_run, saved: BTreeSet::new() };
    let (mut live, mut freed) = (Trees::default(), Trees::default());
    let mut may_be_removed = Vec::new();
    for job in &jobs {
        let is_old = job.state.end().is_some_and(|end| end.finished_at.age() >= args.older_than);
        if is_old && awaited.contains(job.id()) {
            report.kept.push(job.id().clone());
        } else if is_old && !job.unharvested()?.is_empty() {
            output::warn(format!("kept {}: `gpudibs harvest` has yet to fetch its results", job.label()));
        } else if is_old && may_go(pool, job, &job.attempts()?, &mut rule, &mut report) {
            may_be_removed.push(job);
        }
    }
    let removable = trees::whose_snapshots_may_go(pool, may_be_removed, &mut rule, &mut report)?;
    for job in &jobs {
        let attempts = job.attempts()?;
        let specs: Vec<_> = attempts.iter().map(Attempt::spec).collect::<Result<_, _>>()?;
        let goes =
            removable.contains(job.id()) && (args.dry_run || folders::remove(pool, &folder, job, &attempts)?);
        report.removed.extend(goes.then(|| job.id().clone()));
        specs.iter().for_each(|spec| if goes { freed.add(spec) } else { live.add(spec) });
    }
    if !args.dry_run {
        history::forget(pool, &report.removed)?;
        folders::remove_leftovers(&folder)?;
        forget_batch_variables(pool, &jobs, &report.removed)?;
    }
    let unused = Vec::from_iter(
        snapshots.into_iter().filter(|name| !live.has_snapshot(name) && !spared.contains(name)),
    );
    trees::prune_snapshots(pool, &unused, &freed, &rule, &mut report)?;
    trees::prune_on_hosts(context, hosts, &live, &rule, &mut report)?;
    report.helpers = helpers::unused(context, &spared)?;
    if !args.dry_run {
        report.helpers.iter().try_for_each(|name| pool.my_folder("bin")?.remove(name))?;
    }
    report.results.sort_by(|a, b| (b.bytes, &a.host, &a.path).cmp(&(a.bytes, &b.host, &b.path)));
    report.results.dedup_by(|a, b| (&a.host, &a.path) == (&b.host, &b.path));
    if context.json { output::json(&report) } else { report.print() }?;
    Ok(0)
}

/// Whether the job's results allow it to go. Notes those that exist nowhere else, and the artifacts that do.
fn may_go(pool: &Pool, job: &Job, attempts: &[Attempt], rule: &mut Pruning, report: &mut Report) -> bool {
    let harvests = attempts.first().map_or(Ok(Vec::new()), results::harvests);
    let (harvests, results) = match harvests.and_then(|harvests| Ok((harvests, Results::of(attempts)?))) {
        Ok(found) => found,
        Err(_) if rule.with_results => return true,
        Err(error) => {
            output::warn(format!("kept {}, since its results cannot be listed: {error}", job.label()));
            return false;
        }
    };
    let (saved, only): (Vec<_>, Vec<_>) =
        results.files.into_iter().partition(|file| file.exists_elsewhere(&harvests, pool.path()));
    rule.saved.extend(
        saved.iter().filter_map(|file| Some(frozen::content_key(&name_in_code(job, file)?, &file.about))),
    );
    let goes = only.is_empty() || rule.with_results;
    report.kept_for_results.extend((!goes).then(|| job.id().clone()));
    report.add_results(
        Some(job.id()),
        None,
        only.into_iter()
            .map(|file| OnlyCopy { bytes: file.about.len(), path: OsText::new(file.path) })
            .collect(),
    );
    goes
}

/// Where the job wrote a result, from the root of its frozen tree.
fn name_in_code(job: &Job, file: &ResultFile) -> Option<std::path::PathBuf> {
    let in_snapshot =
        |path: &Path| Some(path.strip_prefix(job.spec.snapshot.as_ref()?.copy.as_path()).ok()?.to_owned());
    let Some((artifact, written_to)) = &file.origin else { return in_snapshot(&file.path) };
    in_snapshot(written_to)
        .or_else(|| Some(job.spec.sync.as_ref()?.inside.as_path().join(artifact.name.as_path())))
}

/// A batch outlives its jobs, to say how they ended. The variables for its `--on-batch-end` go with the last.
fn forget_batch_variables(pool: &Pool, jobs: &[Job], removed: &[JobId]) -> Result<()> {
    let removed = BTreeSet::from_iter(removed);
    let batches = |are_gone: bool| {
        BTreeSet::from_iter(
            jobs.iter()
                .filter(|job| removed.contains(job.id()) == are_gone)
                .filter_map(|job| Some(&job.spec.batch.as_ref()?.id)),
        )
    };
    for id in &batches(true) - &batches(false) {
        Batch::open(pool, &account::my_name(), id)?
            .filter(|batch| !batch.is_known_by_source())
            .iter()
            .try_for_each(Batch::unseal)?;
    }
    Ok(())
}

impl Report {
    fn add_results(&mut self, job: Option<&JobId>, host: Option<&str>, files: Vec<OnlyCopy>) {
        let report = |OnlyCopy { path, bytes }| ResultReport {
            job_id: job.cloned(),
            host: host.map(Into::into),
            path: path.to_string(),
            bytes,
        };
        self.results.extend(files.into_iter().map(report));
    }

    fn print(&self) -> Result<()> {
        if self.dry_run {
            self.removed
                .iter()
                .map(JobId::as_str)
                .chain(self.code.iter().map(String::as_str))
                .try_for_each(output::line)?;
        }
        let verb = if self.dry_run { "would delete" } else { "deleted" };
        output::line(format!(
            "{verb} {}, {} of the code and {}",
            count(self.removed.len(), "job"),
            count(self.code.len(), "version"),
            count(self.helpers.len(), "unused helper")
        ))?;
        self.kept
            .iter()
            .try_for_each(|job| output::line(format!("kept {job}: a waiting job depends on it")))?;
        if self.results.is_empty() {
            return Ok(());
        }
        let (files, size) =
            (count(self.results.len(), "file"), HumanBytes(self.results.iter().map(|file| file.bytes).sum()));
        let verb = match (self.with_results, self.dry_run) {
            (true, _) => verb,
            (false, true) => "would keep",
            (false, false) => "kept",
        };
        output::line(format!("{verb} the results that exist nowhere else: {files}, {size}"))?;
        for ResultReport { host, path, bytes, .. } in self.results.iter().take(MOST_NAMED) {
            let host = host.as_ref().map(|host| format!("{host}:")).unwrap_or_default();
            output::line(format!("{:>12}  {host}{path}", HumanBytes(*bytes).to_string()))?;
        }
        if self.results.len() > MOST_NAMED {
            output::line(format!(
                "{:>12}  and {} smaller ones, which --json lists",
                "",
                self.results.len() - MOST_NAMED
            ))?;
        }
        if !self.with_results {
            let on_hosts = self.results.iter().any(|file| file.host.is_some());
            let which = if on_hosts { "those in the pool, but none on a host" } else { "a job's results" };
            output::hint(&format!(
                "`gpudibs harvest --to DIR` saves {which}, and --with-results deletes them"
            ));
        }
        Ok(())
    }
}
