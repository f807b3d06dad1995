//! The stand-in for `scontrol`, on a lab's own hosts. It does the two things for which scripts and trainers call that.

use std::error::Error;
use std::ffi::OsString;
use std::time::Duration;

use gpudibs_jobs::{Answer, Attempt, Claimant, SupervisorRequest};
use gpudibs_pool::hosts;

/// Returns what to print.
pub fn run(attempt: &Attempt, arguments: &[OsString]) -> Result<String, Box<dyn Error>> {
    let words = Vec::from_iter(arguments.iter().map(|word| word.to_string_lossy()));
    match Vec::from_iter(words.iter().map(AsRef::as_ref))[..] {
        ["show", "hostname" | "hostnames", ref list @ ..] => {
            let list = list
                .first()
                .map_or_else(|| std::env::var("SLURM_JOB_NODELIST"), |list| Ok((*list).into()))?;
            Ok(hosts::expand_list(&list)?.into_iter().map(|name| name + "\n").collect())
        }
        ["requeue", _] => requeue(attempt).map(|()| String::new()),
        _ => Err("on these hosts, scontrol can only `show hostnames` and `requeue`".into()),
    }
}

/// A script that requeues itself on any failure counts on Slurm's pause of two minutes. So an attempt lasts at least a
/// second for each one before it, up to those two minutes.
fn requeue(attempt: &Attempt) -> Result<(), Box<dyn Error>> {
    let least = Duration::from_secs(u64::from(attempt.spec()?.attempt.saturating_sub(1)).min(120));
    if let Some(Claimant::Run(run)) = attempt.claimant()?
        && attempt.recorded_stop().is_none()
    {
        std::thread::sleep(least.saturating_sub(run.started_at.age()));
    }
    match attempt.ask_supervisor(0, SupervisorRequest::Requeue { is_from_inside: true })? {
        Answer::Refused { why } => Err(format!("the job cannot be requeued: {why}").into()),
        Answer::Granted { .. } | Answer::Withdrawn => Ok(()),
    }
}
