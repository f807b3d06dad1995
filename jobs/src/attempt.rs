//! One attempt's folder: publishing it, reading its state, and each step that changes it.

use std::io::ErrorKind;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::time::Duration;

use gpudibs_pool::{Dir, Error, Pool, Result, Syncing, draft_name, random_hex, record};

use crate::environment::{self, Environment};
use crate::{
    AttemptId, Claim, Claimant, End, Evidence, JobId, JobState, NodeFolder, Run, Spec, Status, Stream, Usage,
    files, privacy,
};

/// How long a supervisor may need from taking an attempt up to its claim, with a driver that has to wake.
const STARTING: Duration = Duration::from_secs(5);
/// How long a supervisor gets to release its GPUs after it has written the end.
const ENDING: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub enum State {
    Queued,
    Starting(Run),
    /// The attempt counts as running until its GPUs are free again.
    Running(Run),
    Ended(Option<Run>, End),
}

impl State {
    pub fn status(&self) -> Status {
        match self {
            State::Queued => Status::Queued,
            State::Starting(_) => Status::Starting,
            State::Running(_) => Status::Running,
            State::Ended(_, end) => end.status,
        }
    }

    pub fn run(&self) -> Option<&Run> {
        match self {
            State::Queued => None,
            State::Starting(run) | State::Running(run) => Some(run),
            State::Ended(run, _) => run.as_ref(),
        }
    }

    pub fn end(&self) -> Option<&End> {
        match self {
            State::Ended(_, end) => Some(end),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub struct Attempt {
    pub id: AttemptId,
    folder: NodeFolder,
}

/// An attempt's folder is also that of its first node.
impl Deref for Attempt {
    type Target = NodeFolder;

    fn deref(&self) -> &NodeFolder {
        &self.folder
    }
}

impl DerefMut for Attempt {
    fn deref_mut(&mut self) -> &mut NodeFolder {
        &mut self.folder
    }
}

/// An attempt's folder under a hidden name. Dropping it removes it.
pub struct AttemptDraft<'a> {
    jobs: &'a Dir,
    id: AttemptId,
    hidden: Option<String>,
}

impl<'a> AttemptDraft<'a> {
    pub fn write(jobs: &'a Dir, spec: &Spec, environment: &Environment, syncing: Syncing) -> Result<Self> {
        let hidden = draft_name();
        let draft = AttemptDraft { jobs, id: spec.id(), hidden: Some(hidden.clone()) };
        let dir = jobs.make_child(&hidden, 0o755)?;
        dir.create_with(files::SPEC, &record::encode_versioned(spec), spec.file_mode, syncing)?;
        if spec.is_private() {
            dir.create_with(
                files::PUBLIC_SPEC,
                &record::encode_versioned(&spec.redacted()),
                privacy::EVERYONE,
                syncing,
            )?;
        }
        dir.create_with(files::ENVIRONMENT, &environment::encode(environment), 0o600, syncing)?;
        dir.create_with(files::STATUS, b"queued\n", 0o644, syncing)?;
        if syncing == Syncing::Each {
            dir.sync()?;
        }
        Ok(draft)
    }

    /// Gives the folder its name, or returns the folder that has it. The caller then syncs `jobs/`.
    pub fn publish(mut self) -> Result<Attempt> {
        let (jobs, name) = (self.jobs, self.id.to_string());
        // Renaming onto a folder that is not empty fails, so nothing is replaced.
        let renamed = self.hidden.iter().try_for_each(|hidden| jobs.rename(hidden, jobs, &name));
        self.hidden.take_if(|_| renamed.is_ok());
        match Attempt::open(jobs, &self.id) {
            Ok(Some(attempt)) => Ok(attempt),
            missing => renamed.and(missing).and(Err(no_such(jobs, &name))),
        }
    }
}

impl Drop for AttemptDraft<'_> {
    fn drop(&mut self) {
        // A draft that cannot be removed is hidden from listings.
        let _ = self.hidden.as_ref().map(|hidden| std::fs::remove_dir_all(self.jobs.join(hidden)));
    }
}

impl Attempt {
    /// Publishes the folder, whole. If that name is taken, returns the folder that has it.
    pub fn publish(pool: &Pool, spec: &Spec, environment: &Environment) -> Result<Attempt> {
        let jobs = pool.jobs()?;
        let published =
            AttemptDraft::write(&jobs, spec, environment, Syncing::Each).and_then(AttemptDraft::publish);
        // Another process may have published it, even if this one has found no room to.
        let attempt =
            published.or_else(|error| Attempt::open(&jobs, &spec.id()).ok().flatten().ok_or(error))?;
        jobs.sync().map(|()| attempt)
    }

    pub fn open(jobs: &Dir, id: &AttemptId) -> Result<Option<Attempt>> {
        let Some(dir) = jobs.child(&id.to_string())? else {
            return Ok(None);
        };
        let owner = dir.owner()?;
        Ok(Some(Attempt { id: id.clone(), folder: NodeFolder::new(dir, owner) }))
    }

    /// Opens one of the caller's attempts by the path of its folder.
    pub fn at(path: &Path) -> Result<Attempt> {
        let (jobs, name) = (
            Dir::open(path.parent().unwrap_or(path))?,
            path.file_name().unwrap_or_default().to_string_lossy(),
        );
        let found = AttemptId::parse(&name).map(|id| Attempt::open(&jobs, &id)).transpose()?.flatten();
        found.filter(|attempt| attempt.is_mine()).ok_or_else(|| no_such(&jobs, &name))
    }

    /// A placeholder for an attempt whose folder has been deleted.
    pub fn pruned(jobs: &Dir, id: AttemptId, owner: u32) -> Attempt {
        Attempt { folder: NodeFolder::new(jobs.deleted_child(&id.to_string()), owner), id }
    }

    /// All of the job's attempts, oldest first.
    pub fn all_of(jobs: &Dir, job: &JobId) -> Result<Vec<Attempt>> {
        let (mut attempts, mut next) = (Vec::new(), Attempt::open(jobs, &job.attempt(1))?);
        while let Some(mut attempt) = next {
            next = attempt.successor(jobs)?;
            attempt.dir.park();
            attempts.push(attempt);
        }
        Ok(attempts)
    }

    /// Opens an attempt in order to act on it, which only its own user may.
    pub fn open_mine(pool: &Pool, id: &AttemptId) -> Result<Attempt> {
        let jobs = pool.cached_jobs()?;
        let attempt = Attempt::open(&jobs, id)?.ok_or_else(|| no_such(&jobs, &id.to_string()))?;
        let NodeFolder { dir, owner, .. } = attempt.folder;
        Ok(Attempt { id: attempt.id, folder: NodeFolder::new(dir.mine_alone()?, owner) })
    }

    /// The job's last attempt.
    pub fn last_of(jobs: &Dir, job: &JobId) -> Result<Option<Attempt>> {
        let Some(mut last) = Attempt::open(jobs, &job.attempt(1))? else {
            return Ok(None);
        };
        while let Some(next) = last.successor(jobs)? {
            last = next;
        }
        Ok(Some(last))
    }

    pub fn successor(&self, jobs: &Dir) -> Result<Option<Attempt>> {
        let (id, exists) = self.next_id(jobs)?;
        if exists { Attempt::open(jobs, &id) } else { Ok(None) }
    }

    /// The next attempt's id, passing over names that someone else has taken, and whether it exists.
    pub fn next_id(&self, jobs: &Dir) -> Result<(AttemptId, bool)> {
        let mut id = self.id.clone();
        loop {
            id.number += 1;
            match jobs.stat(&id.to_string())? {
                Some(stat) if stat.uid != self.owner => {}
                found => return Ok((id, found.is_some())),
            }
        }
    }

    /// Reads the spec. For another user's private job, returns only what [`Spec::redacted`] leaves.
    pub fn spec(&self) -> Result<Spec> {
        let spec = match record::read_final_versioned(&self.dir, files::SPEC) {
            Err(closed) if closed.io_kind() == Some(ErrorKind::PermissionDenied) => {
                Some(record::read_final_versioned(&self.dir, files::PUBLIC_SPEC)?.ok_or(closed)?)
            }
            read => read?,
        };
        spec.ok_or_else(|| no_such(&self.dir, files::SPEC))
    }

    /// The file mode of the attempt's logs. If that is unknown, they are private.
    pub fn file_mode(&self) -> u32 {
        self.spec().map_or(privacy::OWNER, |spec| spec.file_mode)
    }

    /// The path of `jobs/`.
    pub fn parent(&self) -> &Path {
        self.dir.path().parent().unwrap_or(self.dir.path())
    }

    pub fn environment(&self) -> Result<Environment> {
        let bytes = self.dir.read(files::ENVIRONMENT, environment::CAP)?;
        Ok(environment::decode(&bytes.ok_or_else(|| no_such(&self.dir, files::ENVIRONMENT))?))
    }

    /// The state now, whatever this machine had cached.
    pub fn state(&self) -> Result<State> {
        self.dir.refresh();
        match self.state_as_opened()? {
            State::Queued if self.dir.is_removed() => Err(no_such(&self.dir, files::SPEC)),
            state => Ok(state),
        }
    }

    /// The state when the folder was opened, or later.
    pub fn state_as_opened(&self) -> Result<State> {
        let run = match self.claimant()? {
            None => return Ok(State::Queued),
            Some(Claimant::End(end)) => return Ok(State::Ended(None, end)),
            Some(Claimant::Run(run)) => run,
        };
        Ok(match self.end()? {
            Some(end) if end.finished_at.age() > ENDING || self.status_word() == Some(end.status) => {
                State::Ended(Some(run), end)
            }
            _ if self.dir.has(files::PID)? => State::Running(run),
            _ => State::Starting(run),
        })
    }

    /// How the attempt ended, as soon as that is decided. Its GPUs may not be free yet.
    pub fn outcome(&self) -> Result<Option<End>> {
        match self.claimant()? {
            None => Ok(None),
            Some(Claimant::End(end)) => Ok(Some(end)),
            Some(Claimant::Run(_)) => self.end(),
        }
    }

    /// The state of its job, if this is the last attempt. The job's GPUs may not be free yet.
    pub fn job_state(&self) -> Result<JobState> {
        self.outcome().map(JobState::after)
    }

    /// Whether the attempt had a claim when its folder was last opened or refreshed.
    pub fn has_claim(&self) -> Result<bool> {
        self.dir.has(files::CLAIM)
    }

    /// Whether a supervisor has taken the attempt up moments ago. It opens the logs before it locks the cards.
    pub fn is_being_started(&self) -> bool {
        self.written_at(files::STDOUT).is_some_and(|at| at.age() < STARTING)
    }

    pub fn claim(&self) -> Result<Option<Claim>> {
        Ok(record::read_final_versioned(&self.dir, files::CLAIM)?.map(|claim| match claim {
            Claim { token, by: Claimant::End(end) } => {
                Claim { token, by: Claimant::End(self.with_full_reason(end)) }
            }
            run => run,
        }))
    }

    pub fn claimant(&self) -> Result<Option<Claimant>> {
        Ok(self.claim()?.map(|claim| claim.by))
    }

    /// Tries to claim the attempt, and returns the winning claim. The caller has won only if that has its token.
    pub fn try_claim(&self, claim: &Claim) -> Result<Claim> {
        let is_linked = self.dir.publish_once(files::CLAIM, &record::encode_versioned(claim), 0o644)?;
        let stands = match claim.by {
            Claimant::Run(_) if is_linked => claim.clone(),
            _ => self.claim()?.ok_or_else(|| no_such(&self.dir, files::CLAIM))?,
        };
        // A claim that a power cut undid would let the attempt run twice.
        self.dir.sync()?;
        Ok(stands)
    }

    /// Ends the attempt unless it has started. Returns the winning claimant.
    pub fn end_before_start(&self, end: End) -> Result<Claimant> {
        Ok(self
            .try_claim(&Claim { token: random_hex(), by: Claimant::End(self.with_public_reason(&end)) })?
            .by)
    }

    pub fn end(&self) -> Result<Option<End>> {
        Ok(record::read_final(&self.dir, files::END)?.map(|end| self.with_full_reason(end)))
    }

    /// Publishes the exit code and then the end. Returns the end that was published first, which may be another's.
    pub fn publish_end(&self, end: &End) -> Result<End> {
        end.exit_code.map_or(Ok(()), |code| self.publish_exit_code(code))?;
        record::publish_once(&self.dir, files::END, &self.with_public_reason(end))
            .map(|end| self.with_full_reason(end))
    }

    /// Everyone can read an end, so a private job's reason goes into a file of its own.
    fn with_public_reason(&self, end: &End) -> End {
        let Some(reason) = end.reason.as_ref().filter(|_| end.may_quote_the_job()) else {
            return end.clone();
        };
        let mode = self.file_mode();
        if mode == privacy::EVERYONE {
            return end.clone();
        }
        // Without this file the job still has its end, and its logs say why.
        let _ = self.dir.publish_once(files::REASON, format!("{reason}\n").as_bytes(), mode);
        End { has_private_reason: true, ..end.redacted() }
    }

    fn with_full_reason(&self, end: End) -> End {
        let read = || self.dir.read_final(files::REASON, 1 << 16).ok()?;
        let full = end
            .has_private_reason
            .then(read)
            .flatten()
            .map(|bytes| String::from_utf8_lossy(&bytes).trim_end().into());
        End { reason: full.or(end.reason.clone()), has_private_reason: false, ..end }
    }

    /// Why results are still on a host without the shared disk, if any are.
    pub fn outstanding(&self) -> Option<String> {
        Some(String::from_utf8_lossy(&self.dir.read(files::OUTSTANDING, 1 << 16).ok()??).trim().into())
    }

    pub fn set_outstanding(&self, why: &str) -> Result<()> {
        self.dir.replace_synced_with_mode(files::OUTSTANDING, format!("{why}\n").as_bytes(), self.file_mode())
    }

    pub fn request_cancel(&self) -> Result<()> {
        self.dir.touch(files::CANCEL)
    }

    pub fn is_cancel_requested(&self) -> bool {
        self.dir.refresh();
        self.dir.has(files::CANCEL).unwrap_or(false)
    }

    /// The usage of all the hosts of this run together. `None` until there has been a sample.
    pub fn usage_of(&self, run: &Run) -> Option<Usage> {
        let further = (1..run.node_runs().len()).filter_map(|rank| self.of_rank(rank).ok()?.usage());
        self.usage().into_iter().chain(further).reduce(Usage::with_other_node)
    }

    /// What a node's folder tells about how the attempt went there. `spec` is `None` if it cannot be read.
    pub fn evidence(&self, node: &NodeFolder, spec: Option<&Spec>) -> Evidence {
        let exit_code = node.exit_code();
        let command_ran = node.dir.has(files::PID).unwrap_or(false);
        let tail = |stream| {
            if exit_code == Some(0) && command_ran { Vec::new() } else { node.tail(stream) }
        };
        let spec = spec.filter(|spec| spec.may_run_again() && !self.is_cancel_requested());
        Evidence {
            may_retry: spec.is_some_and(Spec::may_retry),
            may_resume: spec.is_some_and(Spec::may_resume),
            is_preemptible: spec.is_some_and(|spec| spec.needs.preemptible),
            exit_code,
            command_ran,
            stdout_tail: tail(Stream::Stdout),
            stderr_tail: tail(Stream::Stderr),
            ..Evidence::default()
        }
    }
}

fn no_such(dir: &Dir, name: &str) -> Error {
    Error::Io { action: "open", path: dir.join(name), source: nix::errno::Errno::ENOENT.into() }
}
