//! `users/<user>/cards/<gpu uuid>`: the user's jobs that have failed early on a card, and whether it rests for that.
//!
//! Whoever ends an attempt writes it before the card is released, so that the next job does not follow the last. It
//! binds only that user, since nobody else can tell their bad program from a bad card.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpudibs_locks::LockName;
use gpudibs_policy::{
    Blame, Criteria, FAILURES_IN_A_ROW, HostView, Rest, Suspicion, Symptoms, most_cards_fail, rest_after,
};
use gpudibs_pool::{Dir, Hints, Pool, Result, Timestamp, account, digest, record};
use serde::{Deserialize, Serialize};

use crate::{Attempt, AttemptId, Claimant, End, GivenGpu, Run, Spec, Status, Tickets, history, index};

const FOLDER: &str = "cards";
/// A job that has run for longer than this has had a card that works.
const EARLY: Duration = Duration::from_secs(600);
/// How often a job runs again, at no cost in retries, because its driver would not start.
const FREE_RERUNS: u32 = 3;
/// How long after a row of failures the batch's next job is expected. A user who mends a bug takes longer.
const NEXT_JOB: Duration = Duration::from_secs(10);
/// How long after its rest a card is still the last choice.
const AFTER_A_REST: Duration = Duration::from_secs(3600);
/// A record is forgotten this long after its last failure or rest.
const REMEMBERED: Duration = Duration::from_secs(24 * 3600);
/// A driver that fails a batch on this many hosts is taken to fail it everywhere.
const ENOUGH_HOSTS: usize = 3;
const MOST_NAMED: usize = 10;
/// How many running jobs, and how many that have just ended, are looked at to find one of the batch that lives.
const MOST_LOOKED_AT: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CardRecord {
    pub host: String,
    pub gpu_index: u32,
    /// What the last failure's error has said.
    pub blame: Option<Blame>,
    /// The last of the attempts that have failed, and how many have in all.
    pub attempts: Vec<AttemptId>,
    pub failed: u32,
    pub rests_until: Option<Timestamp>,
    failed_at: Timestamp,
    /// What the failed jobs have in common. See [`group_of`].
    group: String,
    /// When each of the last few jobs of that group started, of those that have failed since the last rest.
    row: Vec<Timestamp>,
    rests: u32,
}

impl CardRecord {
    fn suspicion(&self) -> Suspicion {
        let has_just_rested = self.rests_until.is_some_and(|until| until.age() < AFTER_A_REST);
        if has_just_rested
            || (self.row.len() >= FAILURES_IN_A_ROW as usize && self.failed_at.age() < NEXT_JOB)
        {
            Suspicion::Strong
        } else if self.rests > 0 || self.failed_at.age() < EARLY {
            Suspicion::Slight
        } else {
            Suspicion::None
        }
    }

    pub fn is_resting(&self) -> bool {
        self.rests_until.is_some_and(|until| until > Timestamp::now())
    }
}

/// The caller's records, by their cards' UUIDs.
#[derive(Clone, Default)]
pub struct CardRecords(pub BTreeMap<String, CardRecord>);

impl CardRecords {
    /// A record that cannot be read rests nothing.
    pub fn all(pool: &Pool) -> CardRecords {
        let folder = pool.user_folder(&account::my_name(), FOLDER).ok().flatten();
        let uuids = folder.iter().flat_map(Dir::names).flatten();
        CardRecords(uuids.filter_map(|uuid| Some((uuid.clone(), read(folder.as_ref()?, &uuid)?))).collect())
    }

    /// Only those of one host's cards.
    pub fn of(pool: &Pool, view: &HostView) -> CardRecords {
        let folder = folder_if_any(pool);
        let uuids = view.cards.iter().map(|card| &card.gpu.uuid);
        CardRecords(uuids.filter_map(|uuid| Some((uuid.clone(), read(folder.as_ref()?, uuid)?))).collect())
    }

    pub fn mark(&self, view: &mut HostView) {
        for card in &mut view.cards {
            let record = self.0.get(&card.gpu.uuid);
            let until = record.filter(|record| record.is_resting()).and_then(|record| record.rests_until);
            card.rests =
                Vec::from_iter(until.map(|until| Rest { user: account::my_name(), until: until.micros() }));
            card.suspicion = record.map_or(Suspicion::None, CardRecord::suspicion);
        }
    }

    /// Forgets these cards' failures, which ends their rests.
    pub fn forget(&self, pool: &Pool) -> Result<()> {
        self.0.keys().try_for_each(|uuid| pool.my_folder(FOLDER)?.remove(uuid))?;
        Tickets::mine(pool)?.notify_runners()
    }
}

impl End {
    /// This end, with a free retry if the driver would not start and the job has had fewer than three such.
    pub fn with_free_rerun(self, attempt: &Attempt, spec: &Spec, run: &Run) -> End {
        let is_due = self.blame == Some(Blame::Driver)
            && self.finished_at.since(run.started_at) < EARLY
            && spec.driver_failures < FREE_RERUNS
            && !run.gpus().is_empty()
            && !spec.interactive
            && !attempt.is_cancel_requested();
        End { retry: self.retry || is_due, false_start: self.false_start || is_due, ..self }
    }
}

/// Notes what one of the caller's attempts, which is about to have this end, says of its cards.
pub fn note_end(pool: &Pool, spec: &Spec, run: &Run, end: &End) -> Result<()> {
    let is_early = end.finished_at.since(run.started_at) < EARLY;
    for gpu in run.gpus().iter().filter(|gpu| LockName::gpu(&gpu.uuid).is_some()) {
        match (end.status, end.blame) {
            (Status::Failed, Some(Blame::Device)) => note_failure(pool, spec, run, gpu, end)?,
            (Status::Failed, Some(Blame::Driver)) if is_early => note_failure(pool, spec, run, gpu, end)?,
            (Status::Failed, None) if is_early && spec.batch.is_some() => {
                note_failure(pool, spec, run, gpu, end)?
            }
            (status, _) if status == Status::Completed || !is_early => {
                let folder = folder_if_any(pool).filter(|folder| folder.has(&gpu.uuid).unwrap_or(false));
                folder.map_or(Ok(()), |folder| folder.remove(&gpu.uuid))?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn note_failure(pool: &Pool, spec: &Spec, run: &Run, gpu: &GivenGpu, end: &End) -> Result<()> {
    let (folder, group) = (pool.my_folder(FOLDER)?, group_of(spec));
    let old = read(&folder, &gpu.uuid);
    let mut row =
        old.as_ref().filter(|old| old.group == group).map(|old| old.row.clone()).unwrap_or_default();
    // A job that has failed on another card too says little of this one.
    let counts = end.blame.is_some() || spec.needs.failed_on.iter().all(|uuid| *uuid == gpu.uuid);
    row.extend(counts.then_some(run.started_at));
    let mut attempts = old.as_ref().map(|old| old.attempts.clone()).unwrap_or_default();
    attempts.push(spec.id());
    let mut record = CardRecord {
        host: run.host().into(),
        gpu_index: gpu.index,
        blame: end.blame,
        attempts: attempts.split_off(attempts.len().saturating_sub(MOST_NAMED)),
        failed: old.as_ref().map_or(1, |old| old.failed.saturating_add(1)),
        rests_until: old.as_ref().and_then(|old| old.rests_until),
        failed_at: end.finished_at,
        row: row.split_off(row.len().saturating_sub(FAILURES_IN_A_ROW as usize)),
        rests: old.as_ref().map_or(0, |old| old.rests),
        group,
    };
    let (is_driver, failures) = (end.blame == Some(Blame::Driver), record.row.len() as u32);
    let is_in_doubt = is_driver || (end.blame.is_none() && failures >= FAILURES_IN_A_ROW);
    let (mut alike, runs) = if is_in_doubt {
        (CardRecords::all(pool).0, living_runs(pool, &record, run)?)
    } else {
        Default::default()
    };
    alike.retain(|_, other| other.group == record.group && other.blame == end.blame);
    alike.insert(gpu.uuid.clone(), record.clone());
    let living = BTreeSet::from_iter(
        runs.iter().flat_map(|run| run.gpus().iter().map(|gpu| (run.host(), &*gpu.uuid))),
    );
    let failing = &BTreeSet::from_iter(alike.iter().map(|(uuid, other)| (&*other.host, &**uuid))) - &living;
    let is_widespread = match is_driver {
        true => living.is_empty() && is_everywhere(pool, spec, &alike),
        false => most_cards_fail(&failing, &living),
    };
    let symptoms = Symptoms {
        blame: end.blame,
        failures,
        rests: record.rests,
        lives_elsewhere: !living.is_empty(),
        is_widespread,
    };
    match rest_after(symptoms) {
        // Jobs that shared the card may fail together, which is one occasion.
        Some(_) if record.is_resting() => {}
        Some(rest) => {
            (record.rests_until, record.row) = (Some(Timestamp::now() + rest), Vec::new());
            record.rests = record.rests.saturating_add(1);
        }
        // The program is to blame after all, so the cards that rest for it are taken back.
        None if is_widespread => {
            for (uuid, other) in alike.into_iter().filter(|(_, other)| other.is_resting()) {
                folder.replace_unsynced(
                    &uuid,
                    &record::encode(&CardRecord { rests_until: None, rests: 0, ..other }),
                )?;
            }
            (record.rests_until, record.rests) = (None, 0);
        }
        None => {}
    }
    folder.replace_unsynced(&gpu.uuid, &record::encode(&record))
}

/// The runs of the group on other cards that have outlived the row of failures: they ran when it began and still do, or
/// have completed since.
fn living_runs(pool: &Pool, record: &CardRecord, failed: &Run) -> Result<Vec<Run>> {
    let (me, jobs, since) = (account::my_name(), pool.jobs()?, record.row[0]);
    let running = index::listed(pool, &me)?.into_iter().filter(|heartbeat| heartbeat.host.is_some());
    let running = running.map(|heartbeat| Attempt::open(&jobs, &heartbeat.attempt)).take(MOST_LOOKED_AT);
    let ended = history::ended_since(pool, &me, since)?.into_iter().take(MOST_LOOKED_AT);
    let if_living = |attempt: Attempt| {
        let Claimant::Run(run) = attempt.claimant().ok()?? else { return None };
        let is_elsewhere = run.gpus().iter().any(|gpu| failed.gpus().iter().all(|own| own.uuid != gpu.uuid));
        // A job that is only as old as the failed ones may be about to fail like them.
        let has_lasted = run.started_at.age() > failed.started_at.age() * 2;
        let does_well = match attempt.end().ok()? {
            None => run.started_at <= since && has_lasted,
            Some(end) => end.status == Status::Completed,
        };
        (is_elsewhere && does_well && group_of(&attempt.spec().ok()?) == record.group).then_some(run)
    };
    Ok(running
        .chain(ended.map(|job| Attempt::last_of(&jobs, &job)))
        .flatten()
        .flatten()
        .filter_map(if_living)
        .collect())
}

/// Whether these cards are on three hosts, or on all that could run the job, or are all the cards of the only one.
fn is_everywhere(pool: &Pool, spec: &Spec, failed: &BTreeMap<String, CardRecord>) -> bool {
    let hints = Hints::load(pool);
    let rules = hints.rules(&pool.settings);
    let criteria = Criteria::new(&spec.needs, &rules);
    let usable = pool.settings.hosts.iter().filter(|host| host.enabled && host.takes(&spec.needs));
    let able = Vec::from_iter(
        usable.filter_map(|host| hints.view(host)).filter(|view| view.could_ever_fit(criteria)),
    );
    match &able[..] {
        [only] => only
            .cards
            .iter()
            .all(|card| card.mismatch(criteria).is_some() || failed.contains_key(&card.gpu.uuid)),
        _ => {
            BTreeSet::from_iter(failed.values().map(|record| &record.host)).len()
                >= able.len().min(ENOUGH_HOSTS)
        }
    }
}

/// Jobs that are taken to run the same program: those of one batch, or else of one name.
fn group_of(spec: &Spec) -> String {
    spec.batch.as_ref().map_or_else(|| digest(spec.job_name.as_bytes()), |batch| batch.id.clone())
}

fn read(folder: &Dir, uuid: &str) -> Option<CardRecord> {
    LockName::gpu(uuid)?;
    let record = record::read::<CardRecord>(folder, uuid).ok()??;
    (record.failed_at.max(record.rests_until.unwrap_or_default()).age() < REMEMBERED).then_some(record)
}

/// Most users have no such folder, which NFS then knows without a call. A card's record is written on the machine that
/// serves the card, so that knowledge is not stale there.
fn folder_if_any(pool: &Pool) -> Option<Dir> {
    pool.in_my_home(|home| if home.has(FOLDER)? { home.child(FOLDER) } else { Ok(None) }).ok()?
}
