//! Reaching the helper on a running job's first node, as a step of its Slurm job. That needs no ssh to the node.

use std::time::{Duration, Instant};

use gpudibs_jobs::Run;
use gpudibs_pool::{OsText, text};
use gpudibs_process::{frames, roles};
use gpudibs_protocol::{Envelope, Exec, HostFault, JobProcess, ListProcesses, Request};
use gpudibs_slurm::CallError;
use nix::poll::poll;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::link::{Link, Received, Route};

pub fn processes(context: &Context, run: &Run, patience: Duration) -> Result<Vec<JobProcess>> {
    ask(context, run, ListProcesses(run.holder.clone()), patience).map(|(processes, _)| processes)
}

pub fn connect_for_exec(context: &Context, run: &Run) -> Result<Link> {
    ask(context, run, Exec(run.holder.clone()), context.pool.settings.slurm.timeout).map(|((), link)| link)
}

fn ask<R: Request>(context: &Context, run: &Run, request: R, patience: Duration) -> Result<(R::Reply, Link)> {
    let mut srun = gpudibs_slurm::command("srun", None);
    srun.args(["--overlap", "--nodes=1", "--ntasks=1", "--chdir=/", "--quiet", "--job-name=gpudibs"]);
    srun.arg(format!("--jobid={}", plain_id(context, run)?)).arg(format!("--nodelist={}", run.host()));
    srun.arg(format!("--immediate={}", patience.as_secs().max(1))).arg(context.helper()?).arg(roles::SERVE);
    let mut link =
        Link::open(srun, Route::Local).map_err(|error| CallError::NoProgram("srun".into(), error))?;
    let (pool, host) = (OsText::new(context.pool.path()), run.host().into());
    link.outbox = frames::frame(&Envelope { pool, pool_toml: None, host, request: request.into() });

    let (began, failure) = (Instant::now(), |why: String| Failure::failed(format!("{}: {why}", run.host())));
    while began.elapsed() < patience {
        // `poll` only sleeps.
        let _ = poll(&mut Vec::from_iter(link.pipes()), 25u8);
        link.pump();
        match link.hear() {
            Some(Received::Frame(frame)) => {
                let reply = frames::unframe::<Result<R::Reply, HostFault>>(&frame).and_then(Result::ok);
                let reply = reply.ok_or_else(|| failure("its reply is garbled".into()))?;
                return reply.map(|reply| (reply, link)).map_err(|fault| failure(fault.to_string()));
            }
            Some(Received::Closed(_, errors)) => {
                return Err(failure(text::last_line(&errors).unwrap_or("srun has ended".into())));
            }
            _ => {}
        }
    }
    Err(failure("srun has not answered in time".into()))
}

/// `srun` does not take the id of an array's task in the form `7_2`.
fn plain_id(context: &Context, run: &Run) -> Result<String> {
    let id = run.slurm_job_id.clone().unwrap_or_default();
    if !id.contains('_') {
        return Ok(id);
    }
    let printed =
        gpudibs_slurm::call(&context.pool, "squeue", &["--noheader", "--format=%A", "--jobs", &id])?;
    let plain = printed.stdout.lines().map(str::trim).find(|line| line.parse::<u64>().is_ok());
    Ok(plain.ok_or_else(|| Failure::failed(format!("Slurm no longer has the job {id}")))?.into())
}
