//! `gpudibs tend`: what other commands start in the background, to ask hosts that have gone quiet.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, AttemptId, Claimant, End, Launcher, Status, Ticket, Tickets, index};
use gpudibs_pool::{Dir, Hints, Lapse, Pool, account, digest, scratch};
use gpudibs_remote::protocol::Request;
use gpudibs_remote::queue::{Book, presence};
use gpudibs_remote::settle;

use crate::context::Context;
use crate::failure::Result;
use crate::sessions::Sessions;
use crate::{output, overview, runners, slurm};

const TURN_PATIENCE: Duration = Duration::from_secs(5);
const LOGIN_PAUSE: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Args {
    /// Attempts to look into, besides those with an old sign of life
    attempts: Vec<String>,
    /// A host to probe, for the hints
    #[arg(long)]
    learn: Vec<String>,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    context.tended.set(true);
    let pool = &context.pool;
    let stale =
        index::signs(pool, &account::my_name())?.into_iter().filter(|(_, shown)| shown.age() > index::STALE);
    let attempts = args
        .attempts
        .iter()
        .filter_map(|name| AttemptId::parse(name))
        .chain(stale.map(|(sign, _)| sign.attempt));
    let mut by_host = triage(pool, attempts.collect(), false).by_host;
    if context.is_slurm() {
        let mut turns = Turns::new(pool);
        let is_due = turns.take("sync", "") && slurm::is_sync_due(pool);
        return is_due.then(|| slurm::sync(context)).transpose().map(|_| 0);
    }
    let unmanned = unmanned_hosts(pool)?;
    by_host.extend(
        unmanned
            .iter()
            .filter(|host| !by_host.contains_key(*host))
            .map(|host| (host.clone(), Vec::new()))
            .collect::<Vec<_>>(),
    );

    let (mut hints, mut turns) = (Hints::load(pool), Turns::new(pool));
    let refuses = |host: &str| {
        hints.lapse(host).is_some_and(|(lapse, at)| lapse == Lapse::LoginRefused && at.age() < LOGIN_PAUSE)
    };
    by_host.retain(|host, _| !refuses(host));
    let (mut sessions, began) = (Sessions::new(context)?, Instant::now());
    while sessions.is_waiting() || (!by_host.is_empty() && began.elapsed() < TURN_PATIENCE) {
        // What another `tend` is asking a host may not be what this one has to ask.
        for (host, attempts) in by_host.extract_if(.., |host, _| turns.take("settle", host)) {
            sessions.ask(
                &pool.settings.host(&host),
                Request::Settle { attempts, revive: unmanned.contains(&host) },
            );
        }
        let Some((host, answer)) = sessions.next(Duration::from_millis(50)) else { continue };
        turns.give_back("settle", &host);
        match answer {
            Ok(_) => hints.note_answer(&host),
            Err(trouble) => hints.note_lapse(&host, trouble.lapse()),
        }
    }
    drop(sessions);
    hints.save(pool);
    overview::survey(
        context,
        args.learn
            .iter()
            .filter(|host| turns.take("learn", host))
            .map(|host| pool.settings.host(host))
            .collect(),
    )?;
    Ok(0)
}

/// The hosts that need a runner started. Forgets the quiet runners that nothing needs.
pub fn unmanned_hosts(pool: &Pool) -> Result<BTreeSet<String>> {
    let me = account::my_name();
    let _ = pool.in_my_home(|home| home.touch(crate::tend::RUNNERS_CHECKED));
    let book = Book::read(pool, &me);
    let missing = runners::missing(pool, &Hints::load(pool), book.entries.iter().map(|entry| &entry.ticket));
    let quiet = presence::sightings(pool).into_iter().filter(presence::Runner::is_quiet);
    quiet.filter(|runner| !missing.contains(&runner.host)).try_for_each(|runner| runner.forget(pool))?;
    Ok(missing)
}

#[derive(Default)]
pub struct Triage {
    /// The attempts that only their host can judge.
    pub by_host: BTreeMap<String, Vec<AttemptId>>,
    /// Those that never started, and that nobody was going to start.
    pub stranded: Vec<(AttemptId, End)>,
}

/// Deals with the attempts that need no host, and sorts the rest by theirs.
pub fn triage(pool: &Pool, attempts: BTreeSet<AttemptId>, dry_run: bool) -> Triage {
    let mut triage = Triage::default();
    for id in attempts {
        if let Err(error) = triage.sort(pool, &id, dry_run) {
            output::warn(error.to_string());
        }
    }
    triage
}

impl Triage {
    fn sort(&mut self, pool: &Pool, id: &AttemptId, dry_run: bool) -> gpudibs_pool::Result<()> {
        let Some(attempt) = Attempt::open(&pool.jobs()?, id)?.filter(Attempt::is_mine) else {
            return if dry_run {
                Ok(())
            } else {
                withdraw_signs(pool, id, |_, age| age > Launcher::PATIENCE)
            };
        };
        match attempt.claim()?.map(|claim| claim.by) {
            Some(Claimant::Run(run)) => {
                self.by_host.entry(run.host.clone()).or_default().push(id.clone());
                if !dry_run {
                    // A launcher's, or that of a supervisor that lost the claim and died.
                    let token = attempt.claim()?.map(|claim| claim.token).unwrap_or_default();
                    withdraw_signs(pool, id, |sign, age| sign.token != token && age > index::STALE)?;
                }
            }
            Some(Claimant::End(end)) if !dry_run => drop(settle::declare(pool, &attempt, &end)?),
            Some(Claimant::End(_)) => {}
            None => {
                let spec = attempt.spec()?;
                let is_abandoned = spec.is_abandoned();
                // Looked for only now: a launcher writes the ticket before it exits.
                let tickets = Tickets::mine(pool)?;
                let end = End::declared(
                    Status::Cancelled,
                    "not started: its submit died before it had found a host",
                );
                match (tickets.has(id)?, spec.is_automatic_retry()) {
                    (true, _) | (_, true) if dry_run => {}
                    (true, _) => withdraw_signs(pool, id, |sign, age| {
                        age > if sign.host.is_some() { Launcher::PATIENCE } else { index::STALE }
                    })?,
                    // Whoever published this automatic retry died before its ticket was written.
                    (false, true) => tickets.issue(id, &Ticket::of(&spec))?,
                    // A batch that was cut short goes on where it was.
                    (false, false) if is_abandoned && spec.batch.is_some() && !dry_run => {
                        crate::launch::enrol(pool, &spec)?;
                        tickets.issue(id, &Ticket::of(&spec))?;
                    }
                    (false, false)
                        if is_abandoned
                            && (dry_run || settle::forestall(pool, &attempt, end.clone())?.is_none()) =>
                    {
                        self.stranded.push((id.clone(), end))
                    }
                    (false, false) => {}
                }
            }
        }
        Ok(())
    }
}

fn withdraw_signs(
    pool: &Pool,
    id: &AttemptId,
    is_idle: impl Fn(&index::Sign, Duration) -> bool,
) -> gpudibs_pool::Result<()> {
    let signs = index::signs(pool, &account::my_name())?;
    signs
        .iter()
        .filter(|(sign, shown)| sign.attempt == *id && is_idle(sign, shown.age()))
        .try_for_each(|(sign, _)| sign.withdraw(pool))
}

/// Keeps a loop of commands from piling up questions on a host that does not answer.
struct Turns {
    scratch: Option<Dir>,
    pool: String,
    held: BTreeMap<String, File>,
}

impl Turns {
    fn new(pool: &Pool) -> Turns {
        Turns { scratch: scratch::open(), pool: pool.path().display().to_string(), held: BTreeMap::new() }
    }

    fn take(&mut self, purpose: &str, host: &str) -> bool {
        let name = self.name(purpose, host);
        let Some(file) = self.scratch.as_ref().and_then(|scratch| scratch.append(&name).ok()) else {
            return true;
        };
        let is_mine = file.try_lock().is_ok();
        self.held.extend(is_mine.then_some((name, file)));
        is_mine
    }

    fn give_back(&mut self, purpose: &str, host: &str) {
        self.held.remove(&self.name(purpose, host));
    }

    fn name(&self, purpose: &str, host: &str) -> String {
        format!("{purpose}-{}", digest(format!("{} {host}", self.pool).as_bytes()))
    }
}
