//! An offer: cards that are locked for an attempt which the launcher has yet to claim.

use std::fs;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Activation, Attempt, AttemptId, Claim, Claimant, Spec, files, history};
use gpudibs_locks::Holder;
use gpudibs_policy::Hold;
use gpudibs_pool::{OsText, Pool, Result, WithPath, folders, record};
use gpudibs_protocol::synced::JobPayload;
use gpudibs_protocol::{Start, StartOutcome};
use nix::sys::signal::{Signal, kill};

use super::paths::expand;
use super::results;
use crate::probe::Prober;
use crate::supervisor::{self, Standby, acceptance_file};

pub fn make(
    pool: &Pool,
    prober: &Prober,
    payload: JobPayload,
    start: &Start,
    mut standby: Option<Standby>,
) -> Result<StartOutcome> {
    let _turn = take_turn(pool)?;
    let (attempt, began) = (publish(pool, payload)?, Instant::now());
    loop {
        if attempt.has_claim()? {
            return Ok(StartOutcome::Claimed);
        } else if let Some((claim, _)) = standing(&attempt) {
            let is_for_this_host = matches!(&claim.by, Claimant::Run(run) if run.host() == prober.host);
            return Ok(match start.gpus.first() {
                _ if is_for_this_host => StartOutcome::Offered(claim.into()),
                Some(gpu) => StartOutcome::Locked {
                    uuid: gpu.uuid.clone(),
                    hold: Hold::Refused { why: "offered to this job under another name".into() },
                },
                None => StartOutcome::NoFreeCore,
            });
        }
        match supervisor::start(pool, prober, start, standby.take()) {
            // A supervisor from a dropped connection has locked the cards for this job, and will soon offer.
            StartOutcome::Locked { hold, .. }
                if hold.is_lock_of(attempt.id.job.as_str())
                    && began.elapsed() < pool.settings.probe.timeout =>
            {
                std::thread::sleep(Duration::from_millis(100))
            }
            outcome if standing(&attempt).is_some() || attempt.has_claim()? => return Ok(outcome),
            refusal => return remove_with_files(pool, &attempt).map(|()| refusal),
        }
    }
}

fn publish(
    pool: &Pool,
    JobPayload { mut spec, environment, activation_paths }: JobPayload,
) -> Result<Attempt> {
    let paths = Vec::from_iter(activation_paths.iter().map(|path| expand(path.as_path())));
    if let Some(found) = paths.iter().find(|path| path.exists()).or(paths.first())
        && let Some(Activation::Conda(path) | Activation::Venv(path)) = &mut spec.activation
    {
        *path = OsText::new(found);
    }
    let has_lapsed =
        |old: &Attempt| !old.has_claim().unwrap_or(true) && !old.dir.has(files::ENVIRONMENT).unwrap_or(true);
    Attempt::open(&pool.jobs()?, &spec.id())?.filter(has_lapsed).iter().try_for_each(remove)?;
    // The job may run in a folder that was not sent, since .gitignore names it.
    fs::create_dir_all(spec.run_dir().as_path()).with_path("create", spec.run_dir().as_path())?;
    let environment = environment.into_iter().map(|(name, value)| (name.0, value.0)).collect();
    results::with_output_folder(pool, &spec.job_id.clone(), |output| {
        Attempt::publish(pool, &Spec { output: Some(output), ..spec }, &environment)
    })
}

/// Tells a waiting supervisor that its claim has been accepted in the lab's pool.
pub fn accept(attempt: &Attempt, token: &str, holder: &Holder) -> Result<()> {
    attempt.dir.touch(&acceptance_file(token)).map(|()| wake(holder))
}

pub fn forget(pool: &Pool, id: &AttemptId, token: &str) -> Result<()> {
    let _turn = take_turn(pool)?;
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

/// Two requests for one attempt share its folder, and come together when a launcher and a runner race, or when the
/// machine has two names. Without turns, the one that is refused would delete the folder under the other.
fn take_turn(pool: &Pool) -> Result<fs::File> {
    let jobs = pool.jobs()?;
    let folder = jobs.to_file()?;
    folder.lock().with_path("lock", jobs.path()).map(|()| folder)
}

/// The offer of a supervisor that still lives.
fn standing(attempt: &Attempt) -> Option<(Claim, Holder)> {
    let claim: Claim = record::read(&attempt.dir, files::OFFER).ok()??;
    let Claimant::Run(run) = &claim.by else { return None };
    let holder = run.holder.clone();
    holder.supervisor_here().map(|_| (claim, holder))
}

/// Wakes a supervisor that waits on its offer.  At any other time, SIGHUP only has it look into its folder.
fn wake(holder: &Holder) {
    // The supervisor may have just exited. One that waits checks its folder every 250 ms anyway.
    let _ = holder.supervisor_here().map(|pid| kill(pid, Signal::SIGHUP));
}

fn remove_with_files(pool: &Pool, attempt: &Attempt) -> Result<()> {
    remove(attempt).and_then(|()| results::remove_files(pool, &attempt.id))
}

/// Renames the folder first: half deleted and without its claim, it would look like an attempt that never ran.
fn remove(attempt: &Attempt) -> Result<()> {
    let path = attempt.dir.path();
    let being_deleted = path.with_file_name(format!(".old-{}", gpudibs_pool::random_hex()));
    fs::rename(path, &being_deleted).with_path("remove", path)?;
    folders::remove_tree(&being_deleted)
}
