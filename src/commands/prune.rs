//! `gpudibs prune`

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use gpudibs_jobs::{Attempt, AttemptId, Batch, JobId, Tickets, Waitlist, files, history, index};
use gpudibs_policy::count;
use gpudibs_pool::{Dir, Pool, WithPath, account, duration, random_hex, record};
use gpudibs_remote::queue::presence;
use serde::Serialize;

use crate::context::Context;
use crate::failure::Result;
use crate::job::Job;
use crate::tally::Tally;
use crate::{output, select, snapshot};

/// A draft of a job's folder that is older than this was left by a crash.
const OLDEST_DRAFT: Duration = Duration::from_secs(86_400);

#[derive(clap::Args)]
pub struct Args {
    /// Delete your jobs that ended longer ago than this, such as 30d
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    older_than: Duration,
    /// Say what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Default, Serialize)]
struct Report {
    dry_run: bool,
    removed: Vec<JobId>,
    /// Old enough, but a waiting job depends on them.
    kept: Vec<JobId>,
    helpers: Vec<String>,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let (pool, folder) = (&context.pool, context.pool.jobs()?);
    let jobs = select::history(context, Some(&account::my_name()))?;
    let (awaited, mut attempts) = (awaited(pool, &jobs)?, my_attempts(&folder)?);
    let spared = named_by_unread_jobs(&folder, &jobs)?;
    let mut report = Report { dry_run: args.dry_run, ..Report::default() };
    for job in
        jobs.iter().filter(|job| job.state.end().is_some_and(|end| end.finished_at.age() >= args.older_than))
    {
        if awaited.contains(job.id()) {
            report.kept.push(job.id().clone());
        } else if !job.unharvested()?.is_empty() {
            output::warn(format!("kept {}: `gpudibs harvest` has yet to fetch its results", job.label()));
        } else if args.dry_run || remove(pool, &folder, job, &attempts.remove(job.id()).unwrap_or_default())?
        {
            report.removed.push(job.id().clone());
        }
    }
    if !args.dry_run {
        history::forget(pool, &report.removed)?;
        remove_leftovers(&folder, &attempts)?;
        let removed: BTreeSet<&JobId> = report.removed.iter().collect();
        let (gone, left): (Vec<&Job>, Vec<&Job>) = jobs.iter().partition(|job| removed.contains(job.id()));
        remove_shared(pool, &gone, &left, &spared)?;
    }
    report.helpers = unused_helpers(context, &spared)?;
    if !args.dry_run {
        report.helpers.iter().try_for_each(|name| pool.my_folder("bin")?.remove(name))?;
    }
    if context.json { output::json(&report) } else { report.print() }?;
    Ok(0)
}

/// The jobs that anyone's waiting jobs depend on. One's own count even if their tickets are damaged.
fn awaited(pool: &Pool, mine: &[Job]) -> Result<BTreeSet<JobId>> {
    let specs = mine.iter().filter(|job| job.is_queued()).flat_map(|job| &job.spec.after);
    let mut awaited: BTreeSet<JobId> = specs.map(|dependency| dependency.job.clone()).collect();
    for user in pool.users()?.names()? {
        let Waitlist { entries, damaged, .. } = Waitlist::read(pool, &user);
        awaited.extend(
            entries.into_iter().flat_map(|entry| entry.ticket.after).map(|dependency| dependency.job),
        );
        if let Ok(Some(tickets)) = Tickets::of(pool, &user) {
            let texts = damaged.keys().flat_map(|name| record::mentions(&tickets.dir, name));
            awaited.extend(texts.filter_map(|text| JobId::parse(&text)));
        }
    }
    Ok(awaited)
}

/// A job that is damaged or of a later format stays, and so must its snapshot, batch and helper.
fn named_by_unread_jobs(folder: &Dir, read: &[Job]) -> Result<BTreeSet<String>> {
    let read: BTreeSet<&JobId> = read.iter().map(Job::id).collect();
    let mut names = BTreeSet::new();
    for id in folder.names()?.iter().filter_map(|name| AttemptId::parse(name)) {
        if !read.contains(&id.job)
            && is_mine(folder, &id)?
            && let Ok(Some(attempt)) = Attempt::open(folder, &id)
        {
            names.extend(
                [files::SPEC, files::CLAIM].iter().flat_map(|file| record::mentions(&attempt.dir, file)),
            );
        }
    }
    Ok(names)
}

fn is_mine(folder: &Dir, id: &AttemptId) -> Result<bool> {
    Ok(folder.stat(&id.to_string())?.is_some_and(|stat| stat.uid == account::my_uid()))
}

fn my_attempts(folder: &Dir) -> Result<BTreeMap<JobId, Vec<AttemptId>>> {
    let mut attempts: BTreeMap<JobId, Vec<AttemptId>> = BTreeMap::new();
    for id in folder.names()?.iter().filter_map(|name| AttemptId::parse(name)).filter(|id| id.number > 1) {
        if is_mine(folder, &id)? {
            attempts.entry(id.job.clone()).or_default().push(id);
        }
    }
    Ok(attempts)
}

/// Moving the first attempt away makes the whole job vanish in one step. Returns false, having moved
/// it back, if someone is at work on the job after all.
fn remove(pool: &Pool, folder: &Dir, job: &Job, later_attempts: &[AttemptId]) -> Result<bool> {
    let is_in_use = || -> Result<bool> {
        let has_sign =
            index::signs(pool, &account::my_name())?.iter().any(|(sign, _)| sign.attempt.job == *job.id());
        Ok(has_sign || job.attempt.next_id(&pool.jobs()?)?.1 || Tickets::mine(pool)?.has(&job.attempt.id)?)
    };
    if is_in_use()? {
        return Ok(false);
    }
    // Or its job file would submit it again.
    if let Some(batch) = job
        .spec
        .batch
        .as_ref()
        .map(|batch| Batch::open(pool, &account::my_name(), &batch.id))
        .transpose()?
        .flatten()
    {
        batch.note_pruned(job.id())?;
        Tally::forget(&batch)?;
    }
    let doomed = format!(".old-{}", random_hex());
    folder.rename(job.id().as_str(), folder, &doomed)?;
    if is_in_use()? {
        folder.rename(&doomed, folder, job.id().as_str())?;
        return Ok(false);
    }
    later_attempts
        .iter()
        .map(ToString::to_string)
        .chain([doomed])
        .try_for_each(|name| remove_tree(folder, &name))?;
    Ok(true)
}

/// Snapshots and sweeps' batches go with the last of their jobs, unless more may be on their way.
fn remove_shared(pool: &Pool, gone: &[&Job], left: &[&Job], spared: &BTreeSet<String>) -> Result<()> {
    let me = account::my_name();
    if index::signs(pool, &me)?.iter().any(|(sign, _)| sign.host.is_none()) {
        return Ok(());
    }
    let copies = |jobs: &[&Job]| {
        jobs.iter()
            .filter_map(|job| {
                Some(job.spec.snapshot.as_ref()?.copy.as_path().file_name()?.to_str()?.to_owned())
            })
            .collect::<BTreeSet<_>>()
    };
    let (snapshots, freed, used) = (pool.my_folder(snapshot::FOLDER)?, copies(gone), copies(left));
    freed
        .difference(&used)
        .filter(|name| !spared.contains(*name) && snapshots.has(name).unwrap_or(false))
        .try_for_each(|name| remove_tree(&snapshots, name))?;
    let batches = |jobs: &[&Job]| {
        jobs.iter().filter_map(|job| Some(job.spec.batch.as_ref()?.id.clone())).collect::<BTreeSet<_>>()
    };
    for id in batches(gone).difference(&batches(left)).filter(|id| !spared.contains(*id)) {
        if let Some(batch) = Batch::open(pool, &me, id)?.filter(|batch| !batch.is_known_by_source()) {
            fs::remove_dir_all(batch.dir.path()).with_path("remove", batch.dir.path())?;
        }
    }
    Ok(())
}

/// What a submit or a prune left when it died half-way.
fn remove_leftovers(folder: &Dir, later_attempts: &BTreeMap<JobId, Vec<AttemptId>>) -> Result<()> {
    let is_mine_and_old = |name: &str| {
        let about = folder.join(name).symlink_metadata().ok();
        let changed = about
            .filter(|about| about.uid() == account::my_uid())
            .map(|about| gpudibs_pool::Timestamp::from_micros(about.ctime().saturating_mul(1_000_000)));
        changed.is_some_and(|time| time.age() > OLDEST_DRAFT)
    };
    let names = fs::read_dir(folder.path())
        .with_path("list", folder.path())?
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    let drafts = names.filter(|name| name.starts_with(".new-") || name.starts_with(".old-"));
    let headless = later_attempts
        .iter()
        .filter(|(job, _)| !folder.has(job.as_str()).unwrap_or(true))
        .flat_map(|(_, ids)| ids)
        .map(ToString::to_string);
    drafts
        .chain(headless)
        .filter(|name| is_mine_and_old(name))
        .try_for_each(|name| remove_tree(folder, &name))
}

fn remove_tree(folder: &Dir, name: &str) -> Result<()> {
    Ok(fs::remove_dir_all(folder.join(name)).with_path("remove", folder.join(name))?)
}

/// Deleting a program from another machine kills those who run it, so in doubt all are kept.
fn unused_helpers(context: &Context, spared: &BTreeSet<String>) -> Result<Vec<String>> {
    let (pool, me) = (&context.pool, account::my_name());
    // A runner whose notice is late or unreadable may have been forgotten, and still be at work.
    let tickets = Waitlist::read(pool, &me);
    // The script of a job on hold in Slurm names its helper.
    if !tickets.damaged.is_empty()
        || tickets.entries.iter().any(|entry| !entry.ticket.held || context.is_slurm())
    {
        return Ok(Vec::new());
    }
    let mut used = spared.clone();
    used.extend(presence::runners(pool, &me, None).into_iter().map(|runner| runner.helper));
    used.extend(context.helper()?.file_name().map(|name| name.to_string_lossy().into()));
    for (sign, _) in index::signs(pool, &me)? {
        let attempt = Attempt::open(&pool.jobs()?, &sign.attempt)?;
        match attempt.and_then(|attempt| attempt.state().ok()).as_ref().and_then(|state| state.run()) {
            Some(run) => drop(used.replace(run.helper.clone())),
            None => return Ok(Vec::new()),
        }
    }
    Ok(pool.my_folder("bin")?.names()?.into_iter().filter(|name| !used.contains(name)).collect())
}

impl Report {
    fn print(&self) -> Result<()> {
        if self.dry_run {
            self.removed.iter().try_for_each(|job| output::line(job.as_str()))?;
        }
        let verb = if self.dry_run { "would delete" } else { "deleted" };
        output::line(format!(
            "{verb} {} and {}",
            count(self.removed.len(), "job"),
            count(self.helpers.len(), "unused helper")
        ))?;
        self.kept.iter().try_for_each(|job| output::line(format!("kept {job}: a waiting job depends on it")))
    }
}
