//! Finding the user's helpers that no job or runner uses.

use std::collections::BTreeSet;

use gpudibs_jobs::{Attempt, Waitlist, files, index};
use gpudibs_pool::account;
use gpudibs_process::programs;
use gpudibs_queue::runner_status;

use crate::context::Context;
use crate::failure::Result;

/// Deleting a program from another machine kills those who run it, so in doubt all are kept.
pub fn unused(context: &Context, spared: &BTreeSet<String>) -> Result<Vec<String>> {
    let (pool, me) = (&context.pool, account::my_name());
    // A runner whose status is late or unreadable may have been forgotten, and still be at work.
    let tickets = Waitlist::read(pool, &me);
    // A job that has a batch script names its helper there, even while it is on hold.
    let jobs = pool.jobs()?;
    let has_script = |id| {
        Attempt::open(&jobs, id)
            .ok()
            .flatten()
            .is_none_or(|attempt| attempt.dir.has(files::BATCH_SCRIPT).unwrap_or(true))
    };
    if !tickets.damaged.is_empty()
        || tickets.entries.iter().any(|entry| !entry.ticket.held || has_script(&entry.id))
    {
        return Ok(Vec::new());
    }
    let mut used = spared.clone();
    used.extend(
        programs::PROCESSORS.iter().filter_map(|processor| programs::current_release(pool, processor)),
    );
    used.extend(runner_status::runners(pool, &me, None).into_iter().map(|runner| runner.helper));
    used.insert(context.helper_name()?);
    for (heartbeat, _) in index::heartbeats(pool, &me)? {
        let attempt = Attempt::open(&pool.jobs()?, &heartbeat.attempt)?;
        match attempt.and_then(|attempt| attempt.state().ok()).as_ref().and_then(|state| state.run()) {
            Some(run) => drop(used.replace(run.helper.clone())),
            None => return Ok(Vec::new()),
        }
    }
    Ok(pool
        .my_folder("bin")?
        .names()?
        .into_iter()
        .filter(|name| !used.contains(programs::release_of(name)))
        .collect())
}
