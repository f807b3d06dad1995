//! The one process that sends a user's deferred jobs to Slurm, as its limit on submitted jobs leaves room.
//!
//! It runs on a login node, and only while such a job waits. Two at once would be safe, since an attempt's claim
//! lets it run once. The record below only keeps them from sending the same jobs.

use std::time::Duration;

use gpudibs_jobs::Launcher;
use gpudibs_pool::{OrLog, record};
use gpudibs_slurm::OUTPUT_FOLDER;

use super::deferred::{RECORD, has_sender, has_work};
use super::sync::{Deferred, sync_and_send};
use crate::context::Context;
use crate::failure::Result;

const LEAST_PAUSE: Duration = Duration::from_secs(1);

pub fn run(context: &Context) -> Result<()> {
    let (pool, myself) = (&context.pool, Launcher::myself());
    let folder = pool.my_folder(OUTPUT_FOLDER)?;
    // A submit that has seen this sender's record counts on it, so the last look comes after the record has gone.
    while !has_sender(pool) && has_work(pool)? {
        folder.replace_unsynced(RECORD, &record::encode(&myself))?;
        // Of several that start at once, the last to write stays.
        std::thread::sleep(LEAST_PAUSE);
        loop {
            folder.refresh();
            if record::read::<Launcher>(&folder, RECORD)?.as_ref() != Some(&myself) {
                return Ok(());
            }
            folder.touch(RECORD)?;
            // A job that Slurm refuses gets that as its end, and `ls` tells of a silent Slurm. Neither stops the others.
            sync_and_send(context, Deferred::Send).or_log("send jobs to Slurm");
            if !has_work(pool)? {
                break;
            }
            std::thread::sleep(pool.settings.slurm.interval.max(LEAST_PAUSE));
        }
        folder.remove(RECORD)?;
    }
    Ok(())
}
