//! `gpudibs run`

use gpudibs_jobs::Status;

use super::{cancel, submit};
use crate::context::Context;
use crate::failure::{RUN_FAULT, Result};
use crate::follow::Logs;
use crate::tend::Vigil;
use crate::{interrupt, output};

pub fn run(context: &Context, args: &submit::Args) -> Result<u8> {
    let Some(job) = submit::submit(context, args)? else { return Ok(0) };
    let mut jobs = [job];
    let (mut logs, mut vigil, mut cancelled) = (Logs::open(&jobs[0].attempt, None)?, Vigil::new(), false);
    loop {
        let [job] = &mut jobs;
        job.refresh()?;
        // With --json, standard output is for the one object.
        if !context.json {
            logs.copy(&job.attempt, job.is_finished())?;
        }
        if job.is_finished() {
            break;
        }
        if interrupt::is_pressed() && !cancelled {
            output::say(format!("cancelling {}; press Ctrl-C again to leave at once", job.label()));
            cancel::cancel(context, &mut jobs)?;
            cancelled = true;
        }
        vigil.pause(context, &jobs);
    }
    let [job] = jobs;
    if context.json {
        output::json(&job.object())?;
    } else if job.status() != Status::Completed {
        output::say(job.summary());
    }
    let code = job.state.end().and_then(|end| end.exit_code).and_then(|code| u8::try_from(code).ok());
    Ok(match (job.status(), code) {
        (Status::Completed, _) => 0,
        _ if cancelled => 130,
        (_, Some(code @ 1..)) => code,
        _ => RUN_FAULT,
    })
}
