//! Deleting the frozen trees that no job runs in any more: snapshots, and versions of the code on hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use gpudibs_jobs::frozen::{FrozenTree, Pruning, content_key};
use gpudibs_jobs::{JobId, JobOutcome, Launcher, Spec, results};
use gpudibs_locks::Life;
use gpudibs_pool::folders::{Listed, are_copies};
use gpudibs_pool::{Dir, Host, Pool, Timestamp, account, record};
use gpudibs_remote::protocol::{Reply, Request};
use gpudibs_remote::unshared::{CodePruning, Errand, Tidings};

use super::Report;
use super::folders::OLDEST_DRAFT;
use crate::context::Context;
use crate::failure::Result;
use crate::job::Job;
use crate::ssh::Trouble;
use crate::{output, sessions, snapshot, unshared};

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
        self.pins.extend(spec.sync.as_ref().and_then(|_| unshared::pin_of(spec)));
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
    report: &mut Report,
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
    let rehearsal = Pruning { dry_run: true, ..rule.clone() };
    for (tree, original, jobs) in trees {
        let (ids, only_copies) =
            (jobs.iter().map(|job| job.id().clone()), tree.prune(&rehearsal, Some(original))?);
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
    report: &mut Report,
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
    if rule.dry_run { Ok(()) } else { Ok(FrozenTree::clear_doomed(all.path())?) }
}

/// The hosts without the shared disk that answer, each with the time on its clock. Ask before the jobs are listed.
pub fn hosts_to_prune(context: &Context) -> Result<Vec<(Host, Timestamp)>> {
    let used =
        context.pool.settings.unshared_hosts().filter(|host| unshared::has_been_used(&context.pool, host));
    let answers = ask(context, used.map(|host| (host.clone(), Errand::ReadClock)))?.into_iter();
    Ok(answers
        .filter_map(
            |(host, answer)| if let Tidings::Clock(time) = answer { Some((host, time)) } else { None },
        )
        .collect())
}

pub fn prune_on_hosts(
    context: &Context,
    hosts: Vec<(Host, Timestamp)>,
    live: &Trees,
    rule: &Pruning,
    report: &mut Report,
) -> Result<()> {
    let question = |(host, listed_at): (Host, Timestamp)| {
        let request = CodePruning {
            sync_path: host.sync_path.clone(),
            user: account::my_name(),
            live_pins: live.pins.clone(),
            listed_at,
            rule: rule.clone(),
        };
        (host, Errand::PruneCode(request))
    };
    for (host, answer) in ask(context, hosts.into_iter().map(question))? {
        if let Tidings::Pruned(pruned) = answer {
            report.code.extend(pruned.removed.iter().map(|path| format!("{}:{path}", host.name)));
            report.add_results(None, Some(&host.name), pruned.only_copies);
        }
    }
    Ok(())
}

/// A host that does not answer keeps its versions until the next time.
fn ask(context: &Context, errands: impl Iterator<Item = (Host, Errand)>) -> Result<Vec<(Host, Tidings)>> {
    let questions = Vec::from_iter(errands.map(|(host, errand)| (host, Request::Unshared(errand.into()))));
    let mut answers = Vec::new();
    for (host, answer) in
        if questions.is_empty() { Vec::new() } else { sessions::ask_all(context, questions)? }
    {
        match answer {
            Ok(Reply::Unshared(tidings)) => answers.push((host, tidings)),
            other => output::warn(format!(
                "{}: {}; its versions of the code stay",
                host.name,
                other.err().unwrap_or(Trouble::OffTopic)
            )),
        }
    }
    Ok(answers)
}
