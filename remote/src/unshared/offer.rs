//! An offer: cards that are locked for an attempt which the launcher has yet to claim.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use std::{fs, io};

use gpudibs_jobs::{Activation, Attempt, AttemptId, Claim, Claimant, Spec, files, history};
use gpudibs_locks::Holder;
use gpudibs_policy::Hold;
use gpudibs_pool::{OsText, Pool, Result, WithPath, folders, record};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::signalfd::SignalFd;

use super::{Cargo, expand, results};
use crate::detach;
use crate::probe::Prober;
use crate::protocol::{Outcome, Start};
use crate::supervisor::{self, Standby, Word};

pub fn make(
    pool: &Pool,
    prober: &Prober,
    cargo: Cargo,
    start: &Start,
    mut standby: Option<Standby>,
) -> Result<Outcome> {
    let (attempt, began) = (publish(pool, cargo)?, Instant::now());
    loop {
        if attempt.has_claim()? {
            return Ok(Outcome::Claimed);
        } else if let Some((claim, _)) = standing(&attempt) {
            return Ok(Outcome::Offered(claim.into()));
        }
        match supervisor::start(pool, prober, start, standby.take()) {
            // The supervisor from a dropped connection is on its way to an offer.
            Outcome::Locked { hold: Hold::Job { job_id, .. }, .. }
                if job_id == attempt.id.job.as_str() && began.elapsed() < pool.settings.probe.timeout =>
            {
                std::thread::sleep(Duration::from_millis(100))
            }
            outcome if standing(&attempt).is_some() || attempt.has_claim()? => return Ok(outcome),
            refusal => return remove_with_files(pool, &attempt).map(|()| refusal),
        }
    }
}

fn publish(pool: &Pool, Cargo { mut spec, environment, activation_paths }: Cargo) -> Result<Attempt> {
    let paths = Vec::from_iter(activation_paths.iter().map(|path| expand(path.as_path())));
    if let Some(found) = paths.iter().find(|path| path.exists()).or(paths.first())
        && let Some(Activation::Conda(path) | Activation::Venv(path)) = &mut spec.activation
    {
        *path = OsText::new(found);
    }
    let has_lapsed =
        |old: &Attempt| !old.has_claim().unwrap_or(true) && !old.dir.has(files::ENVIRONMENT).unwrap_or(true);
    Attempt::open(&pool.jobs()?, &spec.id())?.filter(has_lapsed).iter().try_for_each(remove)?;
    // It may be a folder that .gitignore names.
    fs::create_dir_all(spec.run_dir().as_path()).with_path("create", spec.run_dir().as_path())?;
    let environment = environment.into_iter().map(|(name, value)| (name.0, value.0)).collect();
    results::with_output_folder(pool, &spec.job_id.clone(), |output| {
        Attempt::publish(pool, &Spec { output: Some(output), ..spec }, &environment)
    })
}

/// The supervisor's side. Returns once it has been told that its claim stands.
pub fn await_word(pool: &Pool, attempt: &Attempt, claim: &Claim, signals: &SignalFd) -> io::Result<()> {
    attempt.dir.replace_unsynced(files::OFFER, &record::encode(claim)).map_err(io::Error::other)?;
    detach::answer(&Word::Done(Outcome::Offered(claim.clone().into())));
    let deadline = Instant::now() + 3 * pool.settings.ssh.connect_timeout;
    while !attempt.dir.has(&word_for(&claim.token)).unwrap_or(false) {
        if Instant::now() > deadline || attempt.dir.is_removed() {
            // The folder must stay, to show that nothing has run. The variables need not.
            let _ = attempt.dir.remove(files::ENVIRONMENT);
            return Err(io::ErrorKind::TimedOut.into());
        }
        let _ = poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], 250u8);
        if signals.read_signal()?.is_some_and(|signal| signal.ssi_signo == Signal::SIGTERM as u32) {
            // It may be a cancel, which the claim then deals with.
            if !attempt.is_cancel_requested() {
                return Err(io::ErrorKind::Interrupted.into());
            }
        }
    }
    Ok(())
}

/// Tells a waiting supervisor that its claim stands.
pub fn accept(attempt: &Attempt, token: &str, holder: &Holder) -> Result<()> {
    attempt.dir.touch(&word_for(token)).map(|()| wake(holder))
}

pub fn forget(pool: &Pool, id: &AttemptId, token: &str) -> Result<()> {
    let Some(attempt) = Attempt::open(&pool.jobs()?, id)? else { return Ok(()) };
    match (attempt.claim()?, standing(&attempt)) {
        (Some(_), _) if attempt.outcome()?.is_none() => Ok(()),
        (Some(Claim { token: other, by: Claimant::Run(_) }), _) if other != token => Ok(()),
        (None, Some((claim, _))) if claim.token != token => Ok(()),
        (_, offer) => {
            remove_with_files(pool, &attempt)?;
            offer.iter().for_each(|(_, holder)| wake(holder));
            history::forget(pool, std::slice::from_ref(&id.job))
        }
    }
}

/// The offer of a supervisor that still lives.
fn standing(attempt: &Attempt) -> Option<(Claim, Holder)> {
    let claim: Claim = record::read(&attempt.dir, files::OFFER).ok()??;
    let Claimant::Run(run) = &claim.by else { return None };
    let holder = run.holder.clone();
    holder.supervisor_here().map(|_| (claim, holder))
}

/// A supervisor makes nothing else of a hang-up.
fn wake(holder: &Holder) {
    let _ = holder.supervisor_here().map(|pid| kill(pid, Signal::SIGHUP));
}

fn word_for(token: &str) -> String {
    format!(".stands-{token}")
}

fn remove_with_files(pool: &Pool, attempt: &Attempt) -> Result<()> {
    remove(attempt).and_then(|()| results::remove_files(pool, &attempt.id))
}

/// In one step, or a folder that had lost its claim but not its name would pass for one that never ran.
fn remove(attempt: &Attempt) -> Result<()> {
    let path = attempt.dir.path();
    let doomed = path.with_file_name(format!(".old-{}", gpudibs_pool::random_hex()));
    fs::rename(path, &doomed).with_path("remove", path)?;
    folders::remove_tree(&doomed)
}
