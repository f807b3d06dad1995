//! Noticing which of many jobs have changed, without reading them all.
//!
//! An attempt that starts gets a heartbeat, and one that ends loses it and enters its user's history. So each round
//! lists those two folders, and reads only the jobs whose entries have come or gone. A few others are read in turn,
//! since a process may die before it has moved its entry.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use gpudibs_jobs::{JobId, Status, history, index};
use gpudibs_pool::account;

use crate::client::Client;
use crate::failure::{Cause, Failure, Result};
use crate::job::Job;
use crate::recovery::RecoveryPoller;
use crate::select;

const PAUSE_ON_LOCAL_DISK: Duration = Duration::from_millis(30);
const PAUSE_ON_NETWORK: Duration = Duration::from_millis(400);
/// How often some jobs are read in turn, and how many.
const TURN: Duration = Duration::from_secs(1);
const READ_IN_TURN: usize = 8;
/// How long a job may be unreadable before it is given up.
const PATIENCE: Duration = Duration::from_secs(60);

pub enum JobEvent<'a> {
    /// The job has just been added, or has another state or attempt. A finished job is watched no further.
    State(&'a Job),
    /// The job has been deleted or cannot be read, and is watched no further.
    Unreadable(&'a JobId, Failure),
}

pub struct JobWatch<'a> {
    client: &'a Client,
    /// The unfinished jobs.
    jobs: HashMap<JobId, Job>,
    /// The same, by whose turn is next. It may still name some that have ended.
    turns: VecDeque<JobId>,
    turned_at: Instant,
    users: HashMap<String, Listing>,
    failing_since: HashMap<JobId, Instant>,
    poller: RecoveryPoller,
    pause: Duration,
}

/// One user's index, as it was last listed.
#[derive(Default)]
struct Listing {
    /// With each attempt's number.
    active: HashSet<(JobId, u32)>,
    ended: HashSet<JobId>,
}

impl Listing {
    fn read(client: &Client, user: &str) -> Result<Listing> {
        let active = index::attempts(&client.pool, user)?.into_iter().map(|id| (id.job, id.number)).collect();
        Ok(Listing { active, ended: history::recent(&client.pool, user)?.into_iter().collect() })
    }
}

impl<'a> JobWatch<'a> {
    pub fn new(client: &'a Client) -> Result<JobWatch<'a>> {
        Ok(JobWatch {
            client,
            jobs: HashMap::new(),
            turns: VecDeque::new(),
            turned_at: Instant::now(),
            users: HashMap::new(),
            failing_since: HashMap::new(),
            poller: RecoveryPoller::default(),
            pause: if client.pool.jobs()?.is_local() { PAUSE_ON_LOCAL_DISK } else { PAUSE_ON_NETWORK },
        })
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// How long to wait between two calls of [`JobWatch::look`].
    pub fn pause(&self) -> Duration {
        self.pause
    }

    /// The job must have been read since the last call of [`JobWatch::look`].
    pub fn add(&mut self, job: Job, on_event: &mut impl FnMut(JobEvent) -> Result<()>) -> Result<()> {
        if self.jobs.contains_key(job.id()) {
            return Ok(());
        }
        on_event(JobEvent::State(&job))?;
        if !job.is_finished() {
            self.users.entry(job.attempt.user()).or_default();
            self.turns.push_back(job.id().clone());
            self.jobs.insert(job.id().clone(), job);
        }
        Ok(())
    }

    pub fn look(&mut self, on_event: &mut impl FnMut(JobEvent) -> Result<()>) -> Result<()> {
        let mut due = self.moved_jobs();
        let is_turn = self.turned_at.elapsed() >= TURN;
        let in_turn = if is_turn { self.next_in_turn() } else { Vec::new() };
        due.extend(in_turn.iter().cloned());
        due.iter().try_for_each(|id| self.read(id, on_event))?;
        if is_turn {
            let jobs = Vec::from_iter(in_turn.iter().filter_map(|id| self.jobs.remove(id)));
            self.poller.check(self.client, &jobs);
            self.jobs.extend(jobs.into_iter().map(|job| (job.id().clone(), job)));
        }
        Ok(())
    }

    /// The jobs that the indexes say may have changed.
    fn moved_jobs(&mut self) -> BTreeSet<JobId> {
        let mut moved = BTreeSet::new();
        for (user, old) in &mut self.users {
            // The jobs are still read in turn.
            let Ok(new) = Listing::read(self.client, user) else { continue };
            let is_on_its_way =
                |id: &JobId| self.jobs.get(id).is_some_and(|job| job.status() != Status::Running);
            moved.extend(new.active.symmetric_difference(&old.active).map(|(id, _)| id.clone()));
            moved.extend(new.active.iter().map(|(id, _)| id).filter(|id| is_on_its_way(id)).cloned());
            moved.extend(new.ended.difference(&old.ended).cloned());
            // The history keeps only the latest ends, so if all are new, some may have been missed.
            if new.ended.len() >= history::RECENT_KEPT && new.ended.is_disjoint(&old.ended) {
                moved.extend(self.jobs.keys().cloned());
            }
            *old = new;
        }
        moved
    }

    fn next_in_turn(&mut self) -> Vec<JobId> {
        self.turned_at = Instant::now();
        self.turns.retain(|id| self.jobs.contains_key(id));
        let count = self.turns.len().min(READ_IN_TURN);
        let ids = self.turns.iter().take(count).cloned().collect();
        self.turns.rotate_left(count);
        ids
    }

    fn read(&mut self, id: &JobId, on_event: &mut impl FnMut(JobEvent) -> Result<()>) -> Result<()> {
        let Some(old) = self.jobs.get(id) else { return Ok(()) };
        match select::job_or_sweep(self.client, id.as_str()).map(|mut found| found.remove(0)) {
            Ok(job) => {
                self.failing_since.remove(id);
                if (job.status(), job.attempt.id.number) != (old.status(), old.attempt.id.number) {
                    on_event(JobEvent::State(&job))?;
                }
                if job.is_finished() {
                    self.jobs.remove(id)
                } else {
                    self.jobs.insert(id.clone(), job)
                };
            }
            Err(failure) => {
                let since = self.failing_since.entry(id.clone()).or_insert_with(Instant::now);
                if failure.cause == Some(Cause::NoSuchJob) || since.elapsed() > PATIENCE {
                    self.jobs.remove(id);
                    on_event(JobEvent::Unreadable(id, failure))?;
                }
            }
        }
        Ok(())
    }
}

/// Finds the user's jobs that are unfinished at first, and after that each one that is submitted or retried.
pub struct NewJobs {
    active: BTreeSet<JobId>,
    ended: HashSet<JobId>,
}

impl NewJobs {
    pub fn from_now(client: &Client) -> Result<NewJobs> {
        let ended = history::recent(&client.pool, &account::my_name())?.into_iter().collect();
        Ok(NewJobs { active: BTreeSet::new(), ended })
    }

    /// Those that have appeared since the last call. A short job may have come and gone meanwhile.
    pub fn take(&mut self, client: &Client) -> Result<Vec<Job>> {
        let active = select::active_ids(client, &account::my_name())?;
        let ended = HashSet::from_iter(history::recent(&client.pool, &account::my_name())?);
        let seen = active.iter().chain(ended.difference(&self.ended));
        let new = BTreeSet::from_iter(seen.filter(|id| !self.active.contains(id)));
        let jobs = select::load(client, &client.pool.jobs()?, new);
        (self.active, self.ended) = (active, ended);
        Ok(jobs)
    }
}
