//! Reaching the terminal of an interactive job.

use std::time::Duration;

use gpudibs_protocol::Attach;

use super::ssh::Connections;
use crate::backend::Terminal;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::Job;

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
