//! `gpudibs tend`: what other commands start in the background, to ask hosts that have gone quiet.

use std::collections::BTreeMap;
use std::fs::File;
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, index};
use gpudibs_pool::{Dir, Hints, Lapse, Pool, account, digest, scratch};
use gpudibs_remote::protocol::Request;

use crate::context::Context;
use crate::failure::Result;
use crate::runners::unmanned_hosts;
use crate::sessions::Sessions;
use crate::triage::triage;
use crate::{overview, slurm};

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
        let Some(file) = self.scratch.as_ref().and_then(|scratch| scratch.append(&name, 0o600).ok()) else {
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
