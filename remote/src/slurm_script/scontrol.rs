//! The stand-in for `scontrol`, on a lab's own hosts. It does the two things for which scripts and trainers call that.

use std::error::Error;
use std::ffi::OsString;

use gpudibs_jobs::{Answer, Attempt, Request};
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
        ["requeue", _] => match attempt.ask_supervisor(0, Request::Requeue { is_from_inside: true })? {
            Answer::Refused { why } => Err(format!("the job cannot be requeued: {why}").into()),
            Answer::Granted { .. } | Answer::Withdrawn => Ok(String::new()),
        },
        _ => Err("on these hosts, scontrol can only `show hostnames` and `requeue`".into()),
    }
}
