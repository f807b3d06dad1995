//! Deleting old jobs and their code, but no result that exists nowhere else.

mod folders;
mod helpers;
mod report;
mod trees;

pub use report::{PruneReport, ResultReport};

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use gpudibs_jobs::frozen::{self, OnlyCopy, Pruning};
use gpudibs_jobs::results::{self, ResultFile, Results};
use gpudibs_jobs::{Attempt, Batch, JobId, dependency_list, history};
use gpudibs_pool::{OsText, Pool, account};

use self::trees::Trees;
use crate::client::Client;
use crate::failure::Result;
use crate::job::Job;
use crate::{inputs, select};

pub struct PruneOptions {
    pub older_than: Duration,
    /// Also delete results that exist nowhere else.
    pub with_results: bool,
    pub dry_run: bool,
}

impl Client {
    pub fn prune(&self, options: &PruneOptions) -> Result<PruneReport> {
        prune(self, options)
    }
}

fn prune(client: &Client, options: &PruneOptions) -> Result<PruneReport> {
    let (pool, folder) = (&client.pool, client.pool.jobs()?);
    // These are looked at before the jobs are listed, so that whatever a newer job uses is left alone.
    let (snapshots, hosts) = (trees::complete_snapshots(pool)?, client.backend.hosts_with_code()?);
    let jobs = select::history(client, Some(&account::my_name()))?;
    let (awaited, spared) = (folders::awaited(pool, &jobs)?, folders::named_by_unread_jobs(&folder, &jobs)?);
    let mut report = PruneReport {
        dry_run: options.dry_run,
        with_results: options.with_results,
        ..PruneReport::default()
    };
    let mut rule =
        Pruning { with_results: options.with_results, dry_run: options.dry_run, saved: BTreeSet::new() };
    let (mut live, mut freed) = (Trees::default(), Trees::default());
    let (mut may_be_removed, mut lists, mut required) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for job in &jobs {
        let is_old = job.state.end().is_some_and(|end| end.finished_at.age() >= options.older_than);
        if is_old && awaited.contains(job.id()) {
            report.kept.push(job.id().clone());
        } else if is_old && !job.unharvested()?.is_empty() {
            client.warn(format!("kept {}: `gpudibs harvest` has yet to fetch its results", job.label()));
        } else if is_old && may_go(client, job, &job.attempts()?, &mut rule, &mut report) {
            may_be_removed.push(job);
        }
    }
    if !options.dry_run && pool.is_full() {
        may_be_removed
            .iter()
            .filter(|job| job.spec.snapshot.is_none())
            .try_for_each(|job| folders::make_room(job))?;
    }
    let removable = trees::whose_snapshots_may_go(pool, may_be_removed, &mut rule, &mut report)?;
    if !options.dry_run && pool.is_full() {
        jobs.iter().filter(|job| removable.contains(job.id())).try_for_each(folders::make_room)?;
    }
    for job in &jobs {
        let attempts = job.attempts()?;
        let specs: Vec<_> = attempts.iter().map(Attempt::spec).collect::<Result<_, _>>()?;
        let goes = removable.contains(job.id())
            && (options.dry_run || folders::remove(pool, &folder, job, &attempts)?);
        report.removed.extend(goes.then(|| job.id().clone()));
        lists.extend(specs.iter().filter(|_| !goes).filter_map(|spec| Some(spec.after_list.clone()?.id)));
        let paths = job.spec.workdir.requires.iter().filter(|_| !goes);
        required.extend(paths.filter_map(|path| path.as_path().file_name()?.to_str()));
        specs.iter().for_each(|spec| if goes { freed.add(spec) } else { live.add(spec) });
    }
    if !options.dry_run {
        history::forget(pool, &report.removed)?;
        folders::remove_leftovers(&folder)?;
        folders::remove_staged(pool)?;
        dependency_list::prune(pool, &report.removed, |id| lists.contains(id) || spared.contains(id))?;
        inputs::prune(pool, |name| required.contains(name) || spared.contains(name))?;
        forget_batch_variables(pool, &jobs, &report.removed)?;
    }
    let unused = Vec::from_iter(
        snapshots.into_iter().filter(|name| !live.has_snapshot(name) && !spared.contains(name)),
    );
    trees::prune_snapshots(pool, &unused, &freed, &rule, &mut report)?;
    trees::prune_on_hosts(client, hosts, &live, &rule, &mut report)?;
    report.helpers = helpers::unused(client, &spared)?;
    if !options.dry_run {
        report.helpers.iter().try_for_each(|name| pool.my_folder("bin")?.remove(name))?;
    }
    report.results.sort_by(|a, b| (b.bytes, &a.host, &a.path).cmp(&(a.bytes, &b.host, &b.path)));
    report.results.dedup_by(|a, b| (&a.host, &a.path) == (&b.host, &b.path));
    Ok(report)
}

/// Whether the job's results allow it to go. Notes those that exist nowhere else, and the artifacts that do.
fn may_go(
    client: &Client,
    job: &Job,
    attempts: &[Attempt],
    rule: &mut Pruning,
    report: &mut PruneReport,
) -> bool {
    let harvests = attempts.first().map_or(Ok(Vec::new()), results::harvests);
    let (harvests, results) = match harvests.and_then(|harvests| Ok((harvests, Results::of(attempts)?))) {
        Ok(found) => found,
        Err(_) if rule.with_results => return true,
        Err(error) => {
            client.warn(format!("kept {}, since its results cannot be listed: {error}", job.label()));
            return false;
        }
    };
    let (saved, only): (Vec<_>, Vec<_>) =
        results.files.into_iter().partition(|file| file.exists_elsewhere(&harvests, client.pool.path()));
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
