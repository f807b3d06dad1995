//! Deleting the frozen trees that no job runs in any more: snapshots, and versions of the code on hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use gpudibs_jobs::frozen::{FrozenTree, Pruning, content_key};
use gpudibs_jobs::{JobId, JobOutcome, Launcher, Spec, results};
use gpudibs_locks::Life;
use gpudibs_pool::folders::{Listed, are_copies};
use gpudibs_pool::{Dir, Host, Pool, Timestamp, account, record};
use gpudibs_protocol::synced::PruneCode;

use super::folders::OLDEST_DRAFT;
use super::report::PruneReport;
use crate::client::Client;
use crate::failure::Result;
use crate::job::Job;
use crate::{code, snapshot};

/// What some jobs run in.
#[derive(Default)]
pub struct Trees {
    /// Each snapshot by its name, with its original.
    snapshots: BTreeMap<String, PathBuf>,
    pins: BTreeSet<String>,
}

impl Trees {
    pub fn has_snapshot(&self, name: &str) -> bool {
        self.snapshots.contains_key(name)
    }

    pub fn add(&mut self, spec: &Spec) {
        if let Some(snapshot) = &spec.snapshot {
            let name = FrozenTree::folder_around(snapshot.copy.as_path()).file_name().unwrap_or_default();
            self.snapshots.insert(name.to_string_lossy().into(), snapshot.original.as_path().into());
        }
        self.pins.extend(spec.sync.as_ref().and_then(|_| code::pin_of(spec)));
    }
}

/// The snapshots that no further job will be submitted to. Look before the jobs are listed.
pub fn complete_snapshots(pool: &Pool) -> Result<Vec<String>> {
    let all = pool.my_folder(snapshot::FOLDER)?;
    let mut names = all.names()?;
    names.retain(|name| !is_being_submitted(&all, name));
    Ok(names)
}

fn is_being_submitted(all: &Dir, name: &str) -> bool {
    let file = snapshot::submitter_file(name);
    match record::read::<Launcher>(all, &file).map(|submitter| submitter.map(|it| it.life())) {
        Ok(None | Some(Life::Dead)) => false,
        Ok(Some(Life::Alive)) => true,
        Ok(Some(Life::InDoubt)) | Err(_) => {
            !all.stat(&file).is_ok_and(|stat| stat.is_some_and(|it| it.modified.age() > OLDEST_DRAFT))
        }
    }
}

/// Of jobs that may go otherwise. One stays while its snapshot has output that exists nowhere else, since `harvest`
/// finds that by the job.
pub fn whose_snapshots_may_go(
    pool: &Pool,
    jobs: Vec<&Job>,
    rule: &mut Pruning,
    report: &mut PruneReport,
) -> Result<BTreeSet<JobId>> {
    let (mut removable, mut by_snapshot) = (BTreeSet::new(), BTreeMap::<_, Vec<&Job>>::new());
    for job in jobs {
        match job.spec.snapshot.as_ref().filter(|it| it.copy.as_path().is_dir()) {
            Some(snapshot) => by_snapshot
                .entry((snapshot.copy.as_path(), snapshot.original.as_path()))
                .or_default()
                .push(job),
            None => drop(removable.insert(job.id().clone())),
        }
    }
    let mut trees = Vec::new();
    for ((copy, original), jobs) in by_snapshot {
        let tree = FrozenTree::around(copy)?;
        rule.saved.extend(harvested_from(&tree, &jobs)?);
        trees.push((tree, original, jobs));
    }
    let dry_run = Pruning { dry_run: true, ..rule.clone() };
    for (tree, original, jobs) in trees {
        let (ids, only_copies) =
            (jobs.iter().map(|job| job.id().clone()), tree.prune(&dry_run, Some(original))?);
        if !only_copies.is_empty() && !rule.with_results {
            report.kept_for_results.extend(ids);
            report.add_results(None, None, only_copies);
            continue;
        }
        let rewritten = if rule.dry_run { Vec::new() } else { tree.rewritten_from(original)? };
        jobs.iter().try_for_each(|job| JobOutcome::note_rewritten(pool, job.id(), rewritten.clone()))?;
        removable.extend(ids);
    }
    Ok(removable)
}

/// The content keys of the snapshot's output that a harvest of one of its jobs has.
fn harvested_from(tree: &FrozenTree, jobs: &[&Job]) -> Result<Vec<String>> {
    let mut folders = BTreeSet::new();
    for job in jobs {
        let harvests = job.attempts()?.first().map_or(Ok(Vec::new()), results::harvests)?;
        folders.extend(harvests.iter().filter_map(|own| own.parent()).map(PathBuf::from));
    }
    let is_harvested = |file: &Listed| {
        let mut copies =
            folders.iter().filter_map(|folder| folder.join(tree.name_in_harvest(&file.name)).metadata().ok());
        copies.any(|copy| are_copies(&copy, &file.about))
    };
    Ok(tree
        .output()?
        .into_iter()
        .filter(is_harvested)
        .map(|file| content_key(&file.name, &file.about))
        .collect())
}

/// `unused` are complete snapshots that no job which stays names. `freed` has those of the jobs that went.
pub fn prune_snapshots(
    pool: &Pool,
    unused: &[String],
    freed: &Trees,
    rule: &Pruning,
    report: &mut PruneReport,
) -> Result<()> {
    let all = pool.my_folder(snapshot::FOLDER)?;
    for name in unused {
        let (tree, original) = (FrozenTree::open(&all.join(name))?, freed.snapshots.get(name));
        let was_cut_short = !tree.has_manifest() && all.has(&snapshot::submitter_file(name))?;
        // An earlier release does not show that it is still submitting.
        let is_young =
            || tree.folder.metadata().is_ok_and(|about| Timestamp::of_change(&about).age() < OLDEST_DRAFT);
        if !tree.has_manifest() && !was_cut_short && original.is_none() && is_young() {
            continue;
        }
        // No job has run in a copy that was never finished.
        let only_copies = match was_cut_short {
            true => tree.prune(&Pruning { with_results: true, ..rule.clone() }, None).map(|_| Vec::new())?,
            false => tree.prune(rule, original.map(PathBuf::as_path))?,
        };
        if only_copies.is_empty() || rule.with_results {
            report.code.push(tree.folder.display().to_string());
            if !rule.dry_run {
                all.remove(&snapshot::submitter_file(name))?;
            }
        }
        report.add_results(None, None, only_copies);
    }
    if rule.dry_run { Ok(()) } else { Ok(FrozenTree::finish_deletions(all.path())?) }
}

pub fn prune_on_hosts(
    client: &Client,
    hosts: Vec<(Host, Timestamp)>,
    live: &Trees,
    rule: &Pruning,
    report: &mut PruneReport,
) -> Result<()> {
    let question = |(host, listed_at): (Host, Timestamp)| {
        let request = PruneCode {
            sync_path: host.sync_path.clone(),
            user: account::my_name(),
            live_pins: live.pins.clone(),
            listed_at,
            rule: rule.clone(),
        };
        (host, request)
    };
    for (host, pruned) in client.backend.prune_code(hosts.into_iter().map(question).collect())? {
        report.code.extend(pruned.removed.iter().map(|path| format!("{host}:{path}")));
        report.add_results(None, Some(&host), pruned.only_copies);
    }
    Ok(())
}
