//! Reaching into a running job: its terminal, its processes, and a command beside them.

use std::time::{Duration, Instant};

use gpudibs_jobs::Run;
use gpudibs_protocol::{Attach, Exec, JobProcess, ListProcesses, Request};

use super::ssh::Connections;
use crate::backend::Terminal;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::Job;
use crate::link::Link;

pub fn attach(context: &Context, job: &Job, terminal: Terminal) -> Result<()> {
    let Some(run) = (terminal.await_start)()? else { return Ok(()) };
    let mut connections = Connections::new(context)?;
    let pending =
        connections.ask(&context.pool.settings.host(run.host()), Attach(job.reopened()?.attempt.id));
    while !context.is_interrupted() {
        connections.wait(Duration::from_millis(100), None);
        match pending.take() {
            // What the job said as it ended tells more than this error.
            Some(Err(_)) if job.reopened()?.attempt.outcome()?.is_some() => break,
            Some(Err(error)) => {
                return Err(Failure::failed(format!("cannot reach the shell on {}: {error}", run.host())));
            }
            Some(Ok(())) => return connections.into_link().map_or(Ok(()), terminal.relay),
            None => {}
        }
    }
    Ok(())
}

pub fn processes(context: &Context, run: &Run, patience: Duration) -> Result<Vec<JobProcess>> {
    ask(context, run, ListProcesses(run.holder.clone()), patience).map(|(processes, _)| processes)
}

pub fn connect_for_exec(context: &Context, run: &Run) -> Result<Link> {
    let ((), connections) = ask(context, run, Exec(run.holder.clone()), Duration::MAX)?;
    connections
        .into_link()
        .ok_or_else(|| Failure::failed(format!("the connection to {} was lost", run.host())))
}

fn ask<R: Request>(
    context: &Context,
    run: &Run,
    request: R,
    patience: Duration,
) -> Result<(R::Reply, Connections)> {
    let (mut connections, began) = (Connections::new(context)?, Instant::now());
    let pending = connections.ask(&context.pool.settings.host(run.host()), request);
    while began.elapsed() < patience {
        connections.wait(Duration::from_millis(100), None);
        if let Some(answer) = pending.take() {
            let reply = answer.map_err(|error| Failure::failed(format!("{}: {error}", run.host())))?;
            return Ok((reply, connections));
        }
    }
    Err(Failure::failed(format!("{} has not answered in time", run.host())))
}
