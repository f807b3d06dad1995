//! What is kept of a job once `prune` has deleted its folders: `users/<user>/outcomes/<two digits>/<job>`.
//!
//! Dependants, batches and `usage` read it. Everyone can, so it holds nothing private.

use std::path::PathBuf;

use gpudibs_pool::{Dir, OsText, Pool, Result, Timestamp, account, record};
use serde::{Deserialize, Serialize};

use crate::{Attempt, End, JobId, Run, Spec, State, Usage, privacy};

const FOLDER: &str = "outcomes";
/// A file in `outcomes/` with the id of the pruned job that was submitted last. `newest.<name>` is the same for the
/// jobs of one name.
const NEWEST: &str = "newest";
/// Beside an outcome, and private: the checkout's files of which the job wrote another version into its snapshot.
const REWRITTEN: &str = "rewritten";

#[derive(Serialize, Deserialize)]
struct Rewritten {
    /// Each with the time at which the job's version was written.
    files: Vec<(OsText, Timestamp)>,
}

#[derive(Serialize, Deserialize)]
pub struct JobOutcome {
    /// The spec of the last attempt, without its command.
    pub spec: Spec,
    pub earlier: Vec<PastAttempt>,
    pub last: PastAttempt,
}

#[derive(Serialize, Deserialize)]
pub struct PastAttempt {
    pub number: u32,
    /// Since when it could have started.
    pub ready_at: Timestamp,
    pub run: Option<Run>,
    pub end: End,
    pub usage: Option<Usage>,
}

impl PastAttempt {
    /// `None` unless it has ended.
    fn of(attempt: &Attempt, spec: &Spec) -> Result<Option<PastAttempt>> {
        let State::Ended(run, end) = attempt.state()? else { return Ok(None) };
        Ok(Some(PastAttempt {
            number: attempt.id.number,
            ready_at: spec.not_before.unwrap_or(spec.created_at),
            usage: run.as_ref().and_then(|run| attempt.usage_of(run)),
            run,
            end: if spec.is_private() { end.redacted() } else { end },
        }))
    }
}

impl JobOutcome {
    /// `None` unless the last of the attempts has ended.
    pub fn of(attempts: &[Attempt]) -> Result<Option<JobOutcome>> {
        let Some((last, earlier)) = attempts.split_last() else { return Ok(None) };
        let spec = last.current_spec()?;
        let earlier =
            earlier.iter().filter_map(|it| it.spec().and_then(|spec| PastAttempt::of(it, &spec)).transpose());
        let earlier = earlier.collect::<Result<_>>()?;
        let params = if spec.is_private() { Vec::new() } else { spec.params.clone() };
        let sweep = spec.sweep.clone().or_else(|| (!spec.params.is_empty()).then(|| spec.job_name.clone()));
        let brief = Spec { params, sweep, after: Vec::new(), after_list: None, ..spec.redacted() };
        Ok(PastAttempt::of(last, &spec)?.map(|last| JobOutcome { spec: brief, earlier, last }))
    }

    /// Once this returns, the record outlives a power cut.
    pub fn write(&self, pool: &Pool) -> Result<()> {
        let (job, all) = (&self.spec.job_id, pool.my_folder(FOLDER)?);
        let shard = all.ensure_child(shard_of(job), 0o755)?;
        shard.replace(job.as_str(), &record::encode(self))?;
        for name in [None, Some(job.name())] {
            if JobOutcome::newest(pool, name)?
                .is_none_or(|known| known.spec.submitted_at <= self.spec.submitted_at)
            {
                all.replace_unsynced(&newest_file(name), job.as_str().as_bytes())?;
            }
        }
        shard.sync().and(all.sync())
    }

    /// The caller's pruned job that was submitted last, of all or of those with a name as an id has it.
    pub fn newest(pool: &Pool, name: Option<&str>) -> Result<Option<JobOutcome>> {
        let me = account::my_name();
        let id = pool
            .user_folder(&me, FOLDER)?
            .map(|all| all.read(&newest_file(name), 256))
            .transpose()?
            .flatten();
        id.and_then(|id| JobId::parse(str::from_utf8(&id).ok()?))
            .map_or(Ok(None), |job| JobOutcome::read(pool, &me, &job))
    }

    pub fn read(pool: &Pool, user: &str, job: &JobId) -> Result<Option<JobOutcome>> {
        open_shard(pool, user, job)?.map_or(Ok(None), |shard| record::read(&shard, job.as_str()))
    }

    /// Notes the checkout's files of which the job has left a newer version in its snapshot, which is about to go.
    pub fn note_rewritten(pool: &Pool, job: &JobId, files: Vec<(OsText, Timestamp)>) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let shard = pool.my_folder(FOLDER)?.ensure_child(shard_of(job), 0o755)?;
        shard.replace_synced_with_mode(
            &format!("{job}.{REWRITTEN}"),
            &record::encode(&Rewritten { files }),
            privacy::OWNER,
        )
    }

    /// Of the files that [`JobOutcome::note_rewritten`] noted, those that are still older in the checkout.
    pub fn outdated_files(pool: &Pool, job: &JobId) -> Result<Vec<PathBuf>> {
        let noted = open_shard(pool, &account::my_name(), job)?
            .map_or(Ok(None), |shard| record::read::<Rewritten>(&shard, &format!("{job}.{REWRITTEN}")))?;
        let is_older = |(path, time): &(OsText, Timestamp)| {
            path.as_path().metadata().is_ok_and(|about| Timestamp::of_change(&about) < *time)
        };
        Ok(noted
            .into_iter()
            .flat_map(|noted| noted.files)
            .filter(is_older)
            .map(|(path, _)| path.0.into())
            .collect())
    }

    /// Finds a job's outcome and its user, looking among the caller's own outcomes and then among everyone's.
    pub fn find(pool: &Pool, job: &JobId) -> Result<Option<(String, JobOutcome)>> {
        let me = account::my_name();
        if let Some(outcome) = JobOutcome::read(pool, &me, job)? {
            return Ok(Some((me, outcome)));
        }
        // Another user's damaged folder must not hold up the caller.
        let of_user = |user: String| JobOutcome::read(pool, &user, job).ok()?.map(|outcome| (user, outcome));
        Ok(pool.users()?.names()?.into_iter().find_map(of_user))
    }

    /// A user's jobs that were pruned at that time or later, among which are all that ended since.
    pub fn pruned_since(pool: &Pool, user: &str, time: Timestamp) -> Result<Vec<JobId>> {
        let Some(all) = pool.user_folder(user, FOLDER)? else { return Ok(Vec::new()) };
        let mut jobs = Vec::new();
        for name in all.names()?.into_iter().filter(|name| !name.starts_with(NEWEST)) {
            let shard = all.existing_child(&name)?;
            let is_recent =
                |name: &&String| shard.stat(name).ok().flatten().is_some_and(|stat| stat.modified >= time);
            jobs.extend(shard.names()?.iter().filter(is_recent).filter_map(|name| JobId::parse(name)));
        }
        Ok(jobs)
    }
}

fn newest_file(name: Option<&str>) -> String {
    name.map_or(NEWEST.into(), |name| format!("{NEWEST}.{name}"))
}

/// The folder that would hold the job's outcome, if there is one.
fn open_shard(pool: &Pool, user: &str, job: &JobId) -> Result<Option<Dir>> {
    pool.user_folder(user, FOLDER)?.map_or(Ok(None), |all| all.child(shard_of(job)))
}

fn shard_of(job: &JobId) -> &str {
    &job.short()[..2]
}
