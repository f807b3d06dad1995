//! A Slurm pool's share of `doctor`.

use gpudibs_policy::{Needs, count};
use gpudibs_remote::slurm::call;

use crate::context::Context;
use crate::overview::nodes;
use crate::request::{Resolver, SlurmOptions};
use crate::slurm::batch_script;

const PROGRAMS: [&str; 6] = ["sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"];

/// Each check's finding, or its fault with the fix. It ends at the first fault, which would cause the next.
pub fn checkup(context: &Context) -> Vec<Result<String, (String, &'static str)>> {
    let pool = &context.pool;
    let programs = || match PROGRAMS.into_iter().find(|program| which::which(program).is_err()) {
        Some(program) => Err((
            format!("{program} is not on the PATH"),
            "work on a login node of the cluster, or load its module",
        )),
        None => Ok("Slurm's programs are there".into()),
    };
    let gpus = || {
        let reports = nodes::reports(pool, &Needs::default())
            .map_err(|failure| (failure.message, "`scontrol ping` tells whether its controller is up"))?;
        match reports.iter().map(|node| node.gpus.len()).sum() {
            0 => Err(("no node has a GPU".into(), "the site must set GresTypes=gpu, and each node's Gres")),
            gpus => Ok(format!("{} on {}", count(gpus, "GPU"), count(reports.len(), "node"))),
        }
    };
    let defaults = || {
        let (mut needs, fix) = (Needs::default(), "correct the defaults under [slurm] in pool.toml");
        let ask = SlurmOptions::default().applied_to(None, &mut needs, false, &mut Resolver::new(context));
        let asked =
            batch_script::asked(ask.map_err(|failure| (failure.message, fix))?.unwrap_or_default(), &needs);
        let arguments = [vec!["--test-only".into(), "--wrap=true".into()], asked].concat();
        call(pool, "sbatch", &arguments)
            .map_err(|error| (format!("a job of one GPU is refused: {error}"), fix))?;
        Ok("it takes a job of one GPU".into())
    };
    let accounts = || match call(pool, "sacct", &["--noheader", "--starttime=now", "--allocations"]) {
        Ok(_) => Ok("accounting is on".into()),
        Err(_) => Ok("accounting is off, which gpudibs does without".into()),
    };
    let (checks, mut is_sound): ([&dyn Fn() -> _; 4], _) = ([&programs, &gpus, &defaults, &accounts], true);
    checks
        .into_iter()
        .map_while(|check| is_sound.then(check).inspect(|finding| is_sound = finding.is_ok()))
        .collect()
}
