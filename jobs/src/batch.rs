//! Batches: `users/<user>/batches/<batch>/`.
//!
//! | file | says |
//! |---|---|
//! | `batch.json` | its name, and when it was made |
//! | `limit.json` | its `--max-running`, once `update` has changed that |
//! | `members/<n>` | the attempt that joined as number n. A manual retry joins again |
//! | `names/<name>-<digest>.<n>` | for a job file: the nth job that was submitted under a name |
//! | `starts/<n>` | under `--max-running`: the jobs that had a [place](crate::Places) at the nth start |
//! | `tally.json` | how its jobs ended, once all have: a copy, for `ls` |
//! | `pruned/<job>` | that a member has been deleted. Its [outcome](crate::JobOutcome) says how it ended |
//! | `seal.json`, `env.<token>` | that no more jobs are being added, and the text to run at the end |
//! | `on_end.<members>.started`, `.log` | that the text has had its run, and its output |
//!
//! Numbers and names are taken by `link`, so submits on several machines agree.

use std::collections::{BTreeMap, HashSet};

use gpudibs_pool::{
    Dir, Entry, Pool, Result, Staged, Syncing, Timestamp, account, digest, random_hex, record,
};
use serde::{Deserialize, Serialize};

use crate::environment::{self, Environment};
use crate::numbered::{MOST_RECORDS, count_numbered};
use crate::{Attempt, AttemptId, JobId, JobOutcome, JobState, Membership, Status};

const FOLDER: &str = "batches";
/// In the user's own folder: a copy of each `batch.json`, so that finding a batch by its name need not open them all.
const COPIES: &str = "batches.json";
/// The copies are written anew once this many batches lack one.
const MOST_UNCOPIED: usize = 8;
const ABOUT: &str = "batch.json";
const SEAL: &str = "seal.json";
const LIMIT: &str = "limit.json";
/// `names/` is closed to other users, since a job's name has its sweep's values in it, which may be private.
const NAMES_MODE: u32 = 0o700;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct About {
    pub name: String,
    pub created_at: Timestamp,
    pub max_running: Option<u32>,
}

#[derive(Serialize, Deserialize)]
struct Limit {
    max_running: u32,
}

#[derive(Default, Serialize, Deserialize)]
struct Copies {
    /// By id, each with the inode of its folder, since a batch that was deleted can come back under the same id.
    batches: BTreeMap<String, (u64, About)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Member {
    attempt: AttemptId,
}

/// The job that was submitted under one of a job file's names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Named {
    pub job: JobId,
    /// A digest of all that the job file said about the job.
    pub fingerprint: String,
    /// A digest of the file's path. Several files, and standard input, can fill one batch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seal {
    /// Names the private file of the `--on-batch-end` text.
    pub token: String,
    pub workdir: gpudibs_pool::OsText,
}

pub struct Batch {
    pub id: String,
    pub about: About,
    pub dir: Dir,
    /// Where the search for a free member number starts: all lower numbers are taken.
    next: std::cell::Cell<u32>,
}

impl Batch {
    /// The id of a batch that is identified by its source, such as its job file's path.
    pub fn id_for(source: &[u8]) -> String {
        format!("file-{}", digest(source))
    }

    pub fn id_for_name(name: &str) -> String {
        Batch::id_for(format!("name {name}").as_bytes())
    }

    /// Whether the id comes from [`Batch::id_for`], so that running a job file again may add to this batch.
    pub fn is_known_by_source(&self) -> bool {
        self.id.starts_with("file-")
    }

    /// Has jobs that join later, and the retries of those that run, keep to a new `--max-running`.
    pub fn set_max_running(&self, max_running: u32) -> Result<()> {
        self.dir.replace(LIMIT, &record::encode(&Limit { max_running }))
    }

    /// What [`Batch::set_max_running`] has last set for one of the caller's batches.
    pub fn changed_max_running(pool: &Pool, id: &str) -> Result<Option<u32>> {
        Batch::folder(pool, &account::my_name(), id)?.map_or(Ok(None), |dir| read_limit(&dir))
    }

    pub fn membership(&self, max_running: Option<u32>) -> Membership {
        Membership {
            id: self.id.clone(),
            name: self.about.name.clone(),
            max_running: max_running.or_else(|| read_limit(&self.dir).ok()?).or(self.about.max_running),
        }
    }

    pub fn new_id() -> String {
        random_hex()
    }

    /// Opens one of the caller's batches, and makes it if it is missing.
    pub fn ensure(pool: &Pool, id: &str, name: &str, max_running: Option<u32>) -> Result<Batch> {
        if let Some(batch) = Batch::open(pool, &account::my_name(), id)? {
            return Ok(Batch { dir: batch.dir.mine_alone()?, ..batch });
        }
        let dir = pool.my_folder(FOLDER)?.ensure_child(id, 0o755)?;
        dir.ensure_child("members", 0o755)?;
        dir.ensure_child("names", NAMES_MODE)?;
        let about = record::publish_once(
            &dir,
            ABOUT,
            &About { name: name.into(), created_at: Timestamp::now(), max_running },
        )?;
        Ok(Batch { id: id.into(), about, dir, next: 0.into() })
    }

    pub fn open(pool: &Pool, user: &str, id: &str) -> Result<Option<Batch>> {
        let Some(dir) = Batch::folder(pool, user, id)? else { return Ok(None) };
        Ok(record::read_final(&dir, ABOUT)?.map(|about| Batch { id: id.into(), about, dir, next: 0.into() }))
    }

    pub(crate) fn folder(pool: &Pool, user: &str, id: &str) -> Result<Option<Dir>> {
        // The id may come from another user's ticket.
        let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let all = pool
            .cached_home(user)?
            .filter(|_| is_plain)
            .map_or(Ok(None), |home| home.cached_child(FOLDER))?;
        all.map_or(Ok(None), |all| all.child(id))
    }

    /// One of the caller's batches, if it has a text to run at its end.
    pub(crate) fn if_sealed(pool: &Pool, id: &str) -> Result<Option<Batch>> {
        match Batch::folder(pool, &account::my_name(), id)? {
            Some(folder) if folder.has(SEAL)? => Batch::open(pool, &account::my_name(), id),
            _ => Ok(None),
        }
    }

    /// The ids of a user's batches, the newest first.
    pub fn all(pool: &Pool, user: &str) -> Result<Vec<(String, About)>> {
        let Some(folder) = pool.user_folder(user, FOLDER)? else { return Ok(Vec::new()) };
        let copied = || record::read::<Copies>(&pool.users().ok()?.child(user).ok()??, COPIES).ok()?;
        let (mut old, mut copies, mut uncopied) = (copied().unwrap_or_default(), Copies::default(), 0);
        for Entry { name: id, inode } in folder.entries()? {
            let copy = old.batches.remove(&id).filter(|(known, _)| *known == inode).map(|(_, about)| about);
            uncopied += usize::from(copy.is_none());
            let about = copy.or_else(|| record::read_final(&folder.child(&id).ok()??, ABOUT).ok()?);
            copies.batches.extend(about.map(|about| (id, (inode, about))));
        }
        if uncopied > MOST_UNCOPIED && user == account::my_name() {
            // Without the copies, the next command only opens more batches.
            let _ = pool.in_my_home(|home| home.replace_unsynced(COPIES, &record::encode(&copies)));
        }
        let mut batches = Vec::from_iter(copies.batches.into_iter().map(|(id, (_, about))| (id, about)));
        batches.sort_by_key(|(_, about)| std::cmp::Reverse(about.created_at));
        Ok(batches)
    }

    /// The user's newest batch of that name.
    pub fn newest(pool: &Pool, user: &str, name: &str) -> Result<Option<Batch>> {
        let found = Batch::all(pool, user)?.into_iter().find(|(_, about)| about.name == name);
        found.map_or(Ok(None), |(id, _)| Batch::open(pool, user, &id))
    }

    /// Gives a published attempt the next number. Joining twice does no harm.
    pub fn add_member(&self, attempt: &AttemptId) -> Result<()> {
        let members = self.members()?;
        self.add_staged_member(&members, &Batch::stage_member(&members, attempt, Syncing::Each)?, attempt)
    }

    /// The first half of [`Batch::add_member`], given [`Batch::members`].
    pub fn stage_member<'a>(members: &'a Dir, attempt: &AttemptId, syncing: Syncing) -> Result<Staged<'a>> {
        members.stage(&record::encode(&Member { attempt: attempt.clone() }), 0o644, syncing)
    }

    pub fn add_staged_member(&self, members: &Dir, staged: &Staged, attempt: &AttemptId) -> Result<()> {
        let is_own = |number: &str| {
            Ok::<_, gpudibs_pool::Error>(
                record::read::<Member>(members, number)?.is_some_and(|it| it.attempt == *attempt),
            )
        };
        if self.next.get() == 0 {
            self.next.set(self.size()?);
        }
        loop {
            let number = self.next.replace(self.next.get() + 1).to_string();
            if !members.has(&number)? && (staged.publish_once(&number)? || is_own(&number)?) {
                return Ok(());
            }
        }
    }

    /// How many members it has.
    pub fn size(&self) -> Result<u32> {
        count_numbered(&self.members()?)
    }

    /// How many more jobs could join and start at once under `max_running`, once those that are `leaving` have ended.
    pub fn room(&self, jobs: &Dir, max_running: u32, leaving: &HashSet<&JobId>) -> Result<u32> {
        let mut unfinished = HashSet::new();
        for attempt in self.attempts()? {
            let attempt = attempt?;
            if unfinished.len() == max_running as usize {
                break;
            } else if !leaving.contains(&attempt.job) && !is_over(jobs, &attempt) {
                unfinished.insert(attempt.job);
            }
        }
        Ok(max_running - unfinished.len() as u32)
    }

    /// The members in the order in which they joined, each read only when it is asked for.
    pub fn attempts(&self) -> Result<impl Iterator<Item = Result<AttemptId>> + use<>> {
        let members = self.members()?;
        Ok((0..MOST_RECORDS).map_while(move |number| member(&members, number).transpose()))
    }

    /// Each job of the batch once, in the order in which they joined.
    pub fn jobs(&self) -> Result<Vec<JobId>> {
        let mut jobs: Vec<JobId> = self.attempts()?.map(|attempt| Ok(attempt?.job)).collect::<Result<_>>()?;
        let mut seen = HashSet::new();
        jobs.retain(|job| seen.insert(job.clone()));
        Ok(jobs)
    }

    /// Whether all members have ended. Looks from both ends of the list, since jobs end in about the order of their
    /// numbers, or are cancelled in the reverse.
    pub fn has_ended(&self, jobs: &Dir) -> Result<bool> {
        let (members, count) = (self.members()?, self.size()?);
        for step in 0..count {
            let number = if step % 2 == 0 { count - 1 - step / 2 } else { step / 2 };
            if member(&members, number)?.is_some_and(|attempt| !is_over(jobs, &attempt)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The last job submitted under a name, with how many there have been.
    pub fn named(&self, name: &str) -> Result<(Option<Named>, u32)> {
        let (names, mut last) = (self.dir.existing_child("names")?, None);
        for count in 0.. {
            match record::read(&names, &name_file(name, count))? {
                Some(named) => last = Some(named),
                None => return Ok((last, count)),
            }
        }
        Ok((last, u32::MAX))
    }

    /// Reserves a name for a job. Returns the job that has the name, which is another if a second submit came first.
    pub fn take_name(&self, name: &str, count: u32, named: &Named) -> Result<Named> {
        record::publish_once(&self.dir.existing_child("names")?, &name_file(name, count), named)
    }

    /// Makes `names/` private, for a batch that an earlier release made.
    pub fn close_names(&self) -> Result<()> {
        self.dir.existing_child("names")?.set_mode(NAMES_MODE)
    }

    /// The last job under each name that is not in `known`.
    pub fn named_otherwise<'a>(&self, known: impl Iterator<Item = &'a str>) -> Result<Vec<Named>> {
        let (names, known): (_, HashSet<String>) =
            (self.dir.existing_child("names")?, known.map(name_stem).collect());
        let mut last = BTreeMap::<String, u32>::new();
        for file in names.names()? {
            if let Some((stem, count)) = file.rsplit_once('.').filter(|(stem, _)| !known.contains(*stem)) {
                let highest = last.entry(stem.into()).or_default();
                *highest = count.parse().unwrap_or(0).max(*highest);
            }
        }
        last.iter()
            .filter_map(|(stem, count)| record::read(&names, &format!("{stem}.{count}")).transpose())
            .collect()
    }

    /// Records that a member was deleted, to tell it from a job that was never published.
    pub fn note_pruned(&self, job: &JobId) -> Result<()> {
        self.dir.ensure_child("pruned", 0o755)?.touch(job.as_str())
    }

    pub fn was_pruned(&self, job: &JobId) -> Result<bool> {
        self.dir.child("pruned")?.map_or(Ok(false), |pruned| pruned.has(job.as_str()))
    }

    pub fn unseal(&self) -> Result<()> {
        self.in_place_of_seal(|| self.dir.remove(SEAL))
    }

    /// Records that no more jobs are being added. `environment` holds the `--on-batch-end` text.
    pub fn set_seal(&self, workdir: gpudibs_pool::OsText, environment: &Environment) -> Result<()> {
        let seal = Seal { token: random_hex(), workdir };
        self.dir.publish_once(&format!("env.{}", seal.token), &environment::encode(environment), 0o600)?;
        self.in_place_of_seal(|| self.dir.replace(SEAL, &record::encode(&seal)))
    }

    /// Replaces or removes the seal with `change`, then deletes the old seal's variables, which may be secret.
    fn in_place_of_seal(&self, change: impl FnOnce() -> Result<()>) -> Result<()> {
        let old = self.seal().ok().flatten();
        change()?;
        old.map_or(Ok(()), |old| self.dir.remove(&format!("env.{}", old.token)))
    }

    pub fn seal(&self) -> Result<Option<Seal>> {
        record::read(&self.dir, SEAL)
    }

    /// The variables that were saved with the seal. `None` if the seal has been replaced meanwhile.
    pub fn sealed_environment(&self, seal: &Seal) -> Result<Option<Environment>> {
        Ok(self
            .dir
            .read(&format!("env.{}", seal.token), environment::CAP)?
            .as_deref()
            .map(environment::decode))
    }

    /// How each job of one of the caller's batches has ended, if it has.
    pub fn outcomes(&self, pool: &Pool) -> Result<Vec<Option<Status>>> {
        let jobs = pool.jobs()?;
        let mut outcomes = Vec::new();
        for job in self.jobs()? {
            let end = match Attempt::last_of(&jobs, &job)? {
                Some(last) => Some(last.outcome()?),
                None => {
                    JobOutcome::read(pool, &account::my_name(), &job)?.map(|outcome| Some(outcome.last.end))
                }
            };
            match end {
                Some(Some(end)) if end.withdrawn => {}
                Some(end) => outcomes.push(end.map(|end| end.status)),
                None => {}
            }
        }
        Ok(outcomes)
    }

    pub fn members(&self) -> Result<Dir> {
        self.dir.existing_child("members")
    }
}

fn read_limit(batch: &Dir) -> Result<Option<u32>> {
    Ok(record::read::<Limit>(batch, LIMIT)?.map(|limit| limit.max_running))
}

fn member(members: &Dir, number: u32) -> Result<Option<AttemptId>> {
    Ok(record::read_final::<Member>(members, &number.to_string())?.map(|member| member.attempt))
}

fn name_file(name: &str, count: u32) -> String {
    format!("{}.{count}", name_stem(name))
}

fn name_stem(name: &str) -> String {
    format!("{}-{}", JobId::safe_name(name), digest(name.as_bytes()))
}

/// Whether the attempt and its automatic retries have ended. One that cannot be read counts as unfinished.
fn is_over(jobs: &Dir, id: &AttemptId) -> bool {
    let look = || -> Result<bool> {
        let Some(mut attempt) = Attempt::open(jobs, id)? else { return Ok(true) };
        loop {
            match attempt.job_state()? {
                JobState::RetryDue(_) => {}
                state => return Ok(state.is_finished()),
            }
            jobs.refresh();
            let Some(next) = attempt.successor(jobs)? else { return Ok(false) };
            attempt = next;
        }
    };
    look().unwrap_or(false)
}
