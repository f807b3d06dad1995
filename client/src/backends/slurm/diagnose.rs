//! A Slurm pool's share of `doctor`.

use std::sync::OnceLock;

use gpudibs_policy::{Needs, count};
use gpudibs_slurm::{CallError, call};

use super::{batch_script, nodes, resources};
use crate::backend::{Findings, Level};
use crate::context::Context;
use crate::request::ResourceOptions;

const PROGRAMS: [&str; 6] = ["sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"];

/// The first fault ends the checks, since it would cause the next.
pub fn diagnose(context: &Context, findings: &mut Findings) {
    findings.host = Some("slurm".into());
    for check in [programs, gpus, defaults, accounting] {
        match check(context) {
            Ok(detail) => findings.ok("slurm", detail),
            Err(Fault { detail, fix }) => return findings.problem(Level::Fault, "slurm", detail, fix),
        }
    }
}

struct Fault {
    detail: String,
    fix: &'static str,
}

fn programs(_: &Context) -> Result<String, Fault> {
    match PROGRAMS.into_iter().find(|program| which::which(program).is_err()) {
        Some(program) => Err(Fault {
            detail: format!("{program} is not on the PATH"),
            fix: "work on a login node of the cluster, or load its module",
        }),
        None => Ok("Slurm's programs are there".into()),
    }
}

fn gpus(context: &Context) -> Result<String, Fault> {
    let reports = nodes::reports(&context.pool, &Needs::default()).map_err(|failure| Fault {
        detail: failure.message,
        fix: "`scontrol ping` tells whether its controller is up",
    })?;
    match reports.iter().map(|node| node.gpus.len()).sum() {
        0 => Err(Fault {
            detail: "no node has a GPU".into(),
            fix: "the site must set GresTypes=gpu, and each node's Gres",
        }),
        gpus => Ok(format!("{} on {}", count(gpus, "GPU"), count(reports.len(), "node"))),
    }
}

fn defaults(context: &Context) -> Result<String, Fault> {
    let (mut needs, fix) = (Needs::default(), "correct the defaults under [slurm] in pool.toml");
    let ask =
        resources::resolve(context, &ResourceOptions::default(), None, &mut needs, false, &OnceLock::new())
            .map_err(|failure| Fault { detail: failure.message, fix })?;
    let arguments =
        [vec!["--test-only".into(), "--wrap=true".into()], batch_script::asked(ask, &needs)].concat();
    match call(&context.pool, "sbatch", &arguments) {
        Ok(_) => Ok("it takes a job of one GPU".into()),
        Err(error @ CallError::SubmitLimit(_)) => Ok(format!("{error}, so further ones wait in the pool")),
        Err(error) => Err(Fault { detail: format!("a job of one GPU is refused: {error}"), fix }),
    }
}

fn accounting(context: &Context) -> Result<String, Fault> {
    match call(&context.pool, "sacct", &["--noheader", "--starttime=now", "--allocations"]) {
        Ok(_) => Ok("accounting is on".into()),
        Err(_) => Ok("accounting is off, which gpudibs does without".into()),
    }
}
