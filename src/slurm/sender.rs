//! The one process that sends a user's deferred jobs to Slurm, as its limit on submitted jobs leaves room.
//!
//! It runs on a login node, and only while such a job waits. Two at once would be safe, since an attempt's claim
//! lets it run once. The record below only keeps them from sending the same jobs.

use std::time::Duration;

use gpudibs_jobs::{Attempt, Launcher};
use gpudibs_locks::Life;
use gpudibs_pool::{Pool, record};
use gpudibs_remote::slurm::OUTPUT_FOLDER;

use super::{Deferred, active, is_due_to_be_sent, sync_and_send};
use crate::context::Context;
use crate::failure::Result;
use crate::output;

pub const VERB: &str = "slurm-sender";
/// In [`OUTPUT_FOLDER`]: which process is the sender. It is touched at each turn.
const RECORD: &str = "sender.json";
/// After this long without a turn, a sender on another login node is taken to be dead.
const SILENCE: Duration = Duration::from_secs(120);
const LEAST_PAUSE: Duration = Duration::from_secs(1);

/// Starts the sender, unless there is one.
pub fn ensure(context: &Context) {
    if !is_alive(&context.pool)
        && let Err(error) = context.start_service(VERB, [""; 0])
    {
        output::warn(format!("cannot start the process that sends your other jobs to Slurm: {error}"));
    }
}

pub fn run(context: &Context) -> Result<u8> {
    context.tended.set(true);
    let (pool, myself) = (&context.pool, Launcher::myself());
    let folder = pool.my_folder(OUTPUT_FOLDER)?;
    // A submit that has seen this sender's record counts on it, so the last look comes after the record has gone.
    while !is_alive(pool) && has_work(pool)? {
        folder.replace_unsynced(RECORD, &record::encode(&myself))?;
        // Of several that start at once, the last to write stays.
        std::thread::sleep(LEAST_PAUSE);
        loop {
            folder.refresh();
            if record::read::<Launcher>(&folder, RECORD)?.as_ref() != Some(&myself) {
                return Ok(0);
            }
            folder.touch(RECORD)?;
            // A job that Slurm refuses gets that as its end, and `ls` tells of a silent Slurm. Neither stops the others.
            let _ = sync_and_send(context, Deferred::Send);
            if !has_work(pool)? {
                break;
            }
            std::thread::sleep(pool.settings.slurm.interval.max(LEAST_PAUSE));
        }
        folder.remove(RECORD)?;
    }
    Ok(0)
}

fn is_alive(pool: &Pool) -> bool {
    let look = || {
        let folder = pool.my_folder(OUTPUT_FOLDER).ok()?;
        Some((record::read::<Launcher>(&folder, RECORD).ok()??.life(), folder.touched_at(RECORD).ok()??))
    };
    match look() {
        Some((Life::Alive, _)) => true,
        Some((Life::InDoubt, touched_at)) => touched_at.age() < SILENCE + pool.settings.slurm.interval,
        Some((Life::Dead, _)) | None => false,
    }
}

fn has_work(pool: &Pool) -> Result<bool> {
    let folder = pool.jobs()?;
    let mut attempts = active(pool)?.into_iter().filter_map(|id| Attempt::open(&folder, &id).ok()?);
    Ok(attempts.any(|attempt| is_due_to_be_sent(pool, &attempt)))
}
