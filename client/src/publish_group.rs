//! Putting a sweep's jobs into the queue in groups, so that a few syncs commit many jobs.
//!
//! Each job takes the same steps as [one alone](crate::publish), but the whole group takes each step together. No ticket
//! exists before its job's folder is synced, and no job is returned before its ticket is, or after an error its heartbeat.

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::index;
use gpudibs_jobs::{Attempt, AttemptDraft, Batch, Spec, Ticket, Tickets};
use gpudibs_pool::{Pool, Result, Syncing, parallel_map};

use crate::job::Job;
use crate::publish::with_batch_name;
use crate::spare_heartbeats::SpareHeartbeats;

/// The first groups are small, so that their jobs soon start. Each is twice as large as the last.
const SMALLEST: usize = 8;
/// A group must be published long before its heartbeats are stale.
const LARGEST: usize = 256;
/// The jobs of a group are all in memory, and each may have a large input.
const MOST_BYTES: usize = 8 << 20;

struct Waiting {
    spec: Spec,
    environment: Environment,
    ticket: Ticket,
}

/// For first attempts of one batch, without a key.
pub struct PublishGroup<'a> {
    pool: &'a Pool,
    waiting: Vec<Waiting>,
    bytes: usize,
    size: usize,
    spare_heartbeats: SpareHeartbeats<'a>,
    batch: Option<Batch>,
}

impl<'a> PublishGroup<'a> {
    pub fn new(pool: &'a Pool) -> PublishGroup<'a> {
        PublishGroup {
            pool,
            waiting: Vec::new(),
            bytes: 0,
            size: SMALLEST,
            spare_heartbeats: SpareHeartbeats::new(pool),
            batch: None,
        }
    }

    /// Returns whether the group is full.
    pub fn add(&mut self, spec: &Spec, environment: &Environment, ticket: Ticket) -> bool {
        self.bytes += environment.values().map(|value| value.len()).sum::<usize>();
        let environment = with_batch_name(spec, environment).into_owned();
        self.waiting.push(Waiting { spec: spec.clone(), environment, ticket });
        self.waiting.len() >= self.size || self.bytes > MOST_BYTES
    }

    /// Publishes the group. Returns the jobs that stand, with their tickets, and any error that has cut it short.
    pub fn publish(&mut self) -> (Vec<(Job, Ticket)>, Result<()>) {
        let (group, mut attempts) = (std::mem::take(&mut self.waiting), Vec::new());
        let outcome = self.write(&group, &mut attempts);
        // Recovery queues each job whose folder exists, by its heartbeat. So its user must hear of it, once both are synced.
        if outcome.is_err()
            && self.pool.jobs().and_then(|jobs| jobs.sync()).and(index::sync(self.pool)).is_err()
        {
            attempts.clear();
        }
        let stands = |(job, attempt): (Waiting, _)| (Job::queued(attempt, job.spec), job.ticket);
        (group.into_iter().zip(attempts).map(stands).collect(), outcome)
    }

    /// Adds each job's attempt to `attempts` as soon as its folder exists.
    fn write(&mut self, group: &[Waiting], attempts: &mut Vec<Attempt>) -> Result<()> {
        let Some(member) = group.first().and_then(|job| job.spec.batch.as_ref()) else { return Ok(()) };
        (self.bytes, self.size) = (0, (self.size * 2).min(LARGEST));
        let ensure = || Batch::ensure(self.pool, &member.id, &member.name, member.max_running);
        let batch = self.batch.take().map_or_else(ensure, Ok)?;
        let (jobs, members, tickets) = (self.pool.jobs()?, batch.members()?, Tickets::mine(self.pool)?);

        let syncing = Syncing::of(&jobs, group.len());
        let draft = |job: &Waiting| -> Result<_> {
            let folder = AttemptDraft::write(&jobs, &job.spec, &job.environment, syncing)?;
            let member = Batch::stage_member(&members, &job.spec.id(), syncing)?;
            Ok((folder, member, tickets.stage(&job.ticket, syncing)?))
        };
        let (folders, of_members, of_tickets): (Vec<_>, Vec<_>, Vec<_>) =
            parallel_map(group, draft).into_iter().collect::<Result<_>>()?;
        syncing.finish(&jobs)?;

        let mut heartbeats = Vec::new();
        for (job, folder) in group.iter().zip(folders) {
            heartbeats.push(self.spare_heartbeats.show(&job.spec)?);
            let mut attempt = folder.publish()?;
            attempt.dir.park();
            attempts.push(attempt);
        }
        jobs.sync()?;
        for (attempt, staged) in attempts.iter().zip(of_members) {
            batch.add_staged_member(&members, &staged, &attempt.id)?;
        }
        tickets.issue_all(
            group.iter().zip(of_tickets).map(|(job, staged)| (job.spec.id(), &job.ticket, staged)),
        )?;
        heartbeats.into_iter().for_each(|heartbeat| self.spare_heartbeats.give_back(heartbeat));
        self.batch = Some(batch);
        Ok(())
    }
}
