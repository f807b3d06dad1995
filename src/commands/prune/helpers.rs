//! Which of the user's helpers nothing runs.

use std::collections::BTreeSet;

use gpudibs_jobs::{Attempt, Waitlist, index};
use gpudibs_pool::account;
use gpudibs_remote::queue::presence;

use crate::context::Context;
use crate::failure::Result;

/// Deleting a program from another machine kills those who run it, so in doubt all are kept.
pub fn unused(context: &Context, spared: &BTreeSet<String>) -> Result<Vec<String>> {
    let (pool, me) = (&context.pool, account::my_name());
    // A runner whose notice is late or unreadable may have been forgotten, and still be at work.
    let tickets = Waitlist::read(pool, &me);
    // The script of a job on hold in Slurm names its helper.
    if !tickets.damaged.is_empty()
        || tickets.entries.iter().any(|entry| !entry.ticket.held || context.is_slurm())
    {
        return Ok(Vec::new());
    }
    let mut used = spared.clone();
    used.extend(presence::runners(pool, &me, None).into_iter().map(|runner| runner.helper));
    used.extend(context.helper()?.file_name().map(|name| name.to_string_lossy().into()));
    for (sign, _) in index::signs(pool, &me)? {
        let attempt = Attempt::open(&pool.jobs()?, &sign.attempt)?;
        match attempt.and_then(|attempt| attempt.state().ok()).as_ref().and_then(|state| state.run()) {
            Some(run) => drop(used.replace(run.helper.clone())),
            None => return Ok(Vec::new()),
        }
    }
    Ok(pool.my_folder("bin")?.names()?.into_iter().filter(|name| !used.contains(name)).collect())
}
