//! Dependencies on many jobs. They are written once, and each dependant has a reference in place of a copy.
//!
//! | under `users/<user>/dependencies/` | holds |
//! |---|---|
//! | `<id>` | a list of the user's own jobs, named by its content |
//! | `<id>.progress` | how many of them, from the first on, are not known to be met |
//! | `failed/<job>` | nothing. The job has ended without completing, which is found so without reading every job |
//! | `retried` | a new token after each manual retry, which voids all progress |
//!
//! Only the list is needed. The others spare each runner a look at every job.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;

use gpudibs_pool::record::{self, Versioned};
use gpudibs_pool::{Dir, Error, Pool, Result, Timestamp, account, digest, random_hex};
use serde::{Deserialize, Serialize};

use crate::{Attempt, Dependency, DependencyCheck, DependencyList, End, JobId, Launcher, Spec, Ticket};

const FOLDER: &str = "dependencies";
const FAILED: &str = "failed";
const RETRIED: &str = "retried";
/// A job has this many dependencies in its own files. More go into a list.
const MOST_INLINE: usize = 16;

#[derive(Serialize, Deserialize)]
struct Listed {
    after: Vec<Dependency>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Progress {
    left: usize,
    /// The content of `retried` before the jobs were looked at.
    retried: String,
}

/// An earlier release would take a job with a list for one without those dependencies, and run a job across hosts or
/// a script for Slurm as a plain command.
impl Versioned for Spec {
    fn version(&self) -> u64 {
        1 + u64::from(self.after_list.is_some() || self.needs.spans_hosts() || self.script.is_some())
    }
}

impl Spec {
    pub fn has_dependencies(&self) -> bool {
        !self.after.is_empty() || self.after_list.is_some()
    }

    /// All that it depends on, given `jobs/`.
    pub fn dependencies(&self, jobs: &Dir) -> Result<Vec<Dependency>> {
        let Some(list) = &self.after_list else { return Ok(self.after.clone()) };
        let users = jobs.sibling("users")?.ok_or_else(|| missing(jobs, "../users"))?;
        let folder = users.existing_child(&account::my_name())?.existing_child(FOLDER)?;
        Ok([read_list(&folder, list)?, self.after.clone()].concat())
    }
}

/// Moves long dependencies into lists. It remembers the last, which the jobs of a sweep share.
#[derive(Default)]
pub struct ListWriter {
    last: Option<Split>,
}

/// A job's dependencies, as they were given and as they are published.
struct Split {
    all: Vec<Dependency>,
    inline: Vec<Dependency>,
    list: Option<DependencyList>,
}

impl ListWriter {
    /// The spec as it is to be published, if that differs. Other users' jobs stay in it, where their `prune` looks for
    /// them.
    pub fn shorten(&mut self, pool: &Pool, spec: &Spec) -> Result<Option<Spec>> {
        if spec.after.len() <= MOST_INLINE {
            return Ok(None);
        }
        let known = self.last.take().filter(|last| last.all == spec.after);
        let split = self.last.insert(known.map_or_else(|| write_list(pool, &spec.after), Ok)?);
        Ok(Some(Spec { after: split.inline.clone(), after_list: split.list.clone(), ..spec.clone() }))
    }
}

fn write_list(pool: &Pool, all: &[Dependency]) -> Result<Split> {
    let (jobs, folder) = (pool.jobs()?, pool.my_folder(FOLDER)?);
    let is_anothers = |it: &Dependency| {
        jobs.stat(it.job.as_str()).ok().flatten().is_some_and(|stat| stat.uid != account::my_uid())
    };
    let (others, own): (Vec<_>, Vec<_>) = all.iter().cloned().partition(is_anothers);
    // From here on, whoever ends a job notes its failure. One that has failed before is noted now.
    let (failed, mut check) = (folder.ensure_child(FAILED, 0o755)?, DependencyCheck::new(pool, &jobs));
    if let Some(dependency) = own.iter().find(|it| check.remove_met(&mut vec![(*it).clone()]).is_some()) {
        failed.touch(dependency.job.as_str())?;
    }
    let (length, bytes) = (own.len(), record::encode(&Listed { after: own }));
    let list = DependencyList { id: digest(&bytes), length };
    // A list that exists is touched, so that `prune` leaves it to this submit.
    if !folder.touch_if_there(&list.id)? {
        folder.publish_once(&list.id, &bytes, 0o644)?;
        folder.sync()?;
    }
    Ok(Split { all: all.to_vec(), inline: others, list: Some(list).filter(|_| length > 0) })
}

#[derive(Clone)]
pub enum ListState {
    Met,
    Waits,
    /// A dependency can no longer be met, so the dependants are to end like this.
    Never(End),
}

impl ListState {
    /// Takes a list that is met out of its dependant's ticket. Returns the end that follows if it never can be.
    pub(crate) fn apply_to(&self, ticket: &mut Ticket) -> Option<End> {
        match self {
            ListState::Met => ticket.after_list.take().and(None),
            ListState::Waits => None,
            ListState::Never(end) => Some(End { finished_at: Timestamp::now(), ..end.clone() }),
        }
    }
}

/// The lists that have been read. They never change.
#[derive(Default)]
pub struct ListReader {
    lists: HashMap<String, Known>,
}

struct Known {
    after: Vec<Dependency>,
    progress: Option<Progress>,
    /// The notes of failures that have been compared with the list.
    seen_failures: HashSet<String>,
}

impl ListReader {
    /// A list that cannot be read now is not met.
    pub fn state(&mut self, pool: &Pool, user: &str, list: &DependencyList) -> ListState {
        self.look(pool, user, list).unwrap_or(ListState::Waits)
    }

    pub fn keep_only(&mut self, is_wanted: impl Fn(&str) -> bool) {
        self.lists.retain(|id, _| is_wanted(id));
    }

    fn look(&mut self, pool: &Pool, user: &str, list: &DependencyList) -> Result<ListState> {
        let Some(folder) = pool.user_folder(user, FOLDER)?.filter(|_| list.has_plain_id()) else {
            return Ok(lost(list));
        };
        let (name, retried) =
            (format!("{}.progress", list.id), folder.read(RETRIED, 64)?.unwrap_or_default());
        let retried = String::from_utf8_lossy(&retried).into_owned();
        let saved =
            record::read::<Progress>(&folder, &name).ok().flatten().filter(|it| it.retried == retried);
        if saved.as_ref().is_some_and(|saved| saved.left == 0) {
            return Ok(ListState::Met);
        }
        if !self.lists.contains_key(&list.id) {
            let after = match read_list(&folder, list) {
                Err(error) if error.io_kind() == Some(ErrorKind::NotFound) => return Ok(lost(list)),
                read => read?,
            };
            self.lists
                .insert(list.id.clone(), Known { after, progress: None, seen_failures: HashSet::new() });
        }
        let (Some(known), jobs) = (self.lists.get_mut(&list.id), pool.jobs()?) else {
            return Ok(ListState::Waits);
        };
        let remembered = known.progress.take().filter(|it| it.retried == retried);
        if remembered.is_none() {
            known.seen_failures.clear();
        }
        let mut left = remembered.iter().chain(&saved).map(|it| it.left).fold(known.after.len(), usize::min);
        let mut check = DependencyCheck::new(pool, &jobs);
        // Jobs end in about the order of the list, so from its end an unfinished one is soon found.
        while left > 0 {
            let mut last = vec![known.after[left - 1].clone()];
            match check.remove_met(&mut last) {
                Some(end) => return Ok(ListState::Never(end)),
                None if last.is_empty() => left -= 1,
                None => break,
            }
        }
        let progress = known.progress.insert(Progress { left, retried });
        let saved_left = saved.map_or(known.after.len(), |saved| saved.left);
        if user == account::my_name() && (left == 0 || left + MOST_INLINE < saved_left) {
            // Without this record, other runners only look at more jobs.
            let _ = folder.replace_unsynced(&name, &record::encode(progress));
        }
        let mut failures =
            HashSet::<String>::from_iter(folder.child(FAILED)?.map_or(Ok(Vec::new()), |it| it.names())?);
        failures.retain(|job| !known.seen_failures.contains(job));
        if !failures.is_empty() {
            let has_failed = |it: &&Dependency| it.must_complete && failures.contains(it.job.as_str());
            let mut suspects = Vec::from_iter(known.after[..left].iter().filter(has_failed).cloned());
            if let Some(end) = check.remove_met(&mut suspects) {
                return Ok(ListState::Never(end));
            }
            // A job that has been retried may fail again, under the same note.
            suspects.iter().for_each(|it| _ = failures.remove(it.job.as_str()));
            known.seen_failures.extend(failures);
        }
        Ok(if left == 0 { ListState::Met } else { ListState::Waits })
    }
}

fn lost(list: &DependencyList) -> ListState {
    ListState::Never(End::unstarted(format!(
        "the list of the {} jobs that it depends on is gone",
        list.length
    )))
}

/// Called for each of the caller's jobs that has ended for good without completing.
pub(crate) fn note_failure(pool: &Pool, attempt: &Attempt) -> Result<()> {
    let failed =
        pool.user_folder(&account::my_name(), FOLDER)?.map(|folder| folder.child(FAILED)).transpose()?;
    failed.flatten().map_or(Ok(()), |failed| failed.touch(attempt.id.job.as_str()))
}

/// Called once a job has been retried by hand, and so is unfinished again.
pub fn note_retry(pool: &Pool) -> Result<()> {
    let folder = pool.user_folder(&account::my_name(), FOLDER)?;
    folder.map_or(Ok(()), |folder| folder.replace(RETRIED, random_hex().as_bytes()))
}

/// Deletes the notes on jobs that have been pruned, and the lists that `is_used` denies, unless they were just written.
pub fn prune(pool: &Pool, pruned: &[JobId], is_used: impl Fn(&str) -> bool) -> Result<()> {
    let Some(folder) = pool.user_folder(&account::my_name(), FOLDER)? else { return Ok(()) };
    if let Some(failed) = folder.child(FAILED)? {
        pruned.iter().try_for_each(|job| failed.remove(job.as_str()))?;
    }
    let is_old =
        |name: &str| folder.touched_at(name).ok().flatten().is_some_and(|at| at.age() > Launcher::PATIENCE);
    for id in folder.names()?.iter().filter(|name| name.bytes().all(|byte| byte.is_ascii_hexdigit())) {
        if !is_used(id) && is_old(id) {
            folder.remove(&format!("{id}.progress")).and_then(|()| folder.remove(id))?;
        }
    }
    Ok(())
}

fn read_list(folder: &Dir, list: &DependencyList) -> Result<Vec<Dependency>> {
    let listed = list.has_plain_id().then(|| record::read::<Listed>(folder, &list.id)).transpose()?.flatten();
    listed.map(|listed| listed.after).ok_or_else(|| missing(folder, &list.id))
}

fn missing(folder: &Dir, name: &str) -> Error {
    Error::Io { action: "open", path: folder.join(name), source: nix::errno::Errno::ENOENT.into() }
}
