//! `gpudibs requeue`

use gpudibs_client::failure::Result;
use gpudibs_client::job::JobList;
use gpudibs_client::requeue::requeue_own_job;
use gpudibs_client::selection::{Reading, Selected, Selection};

use crate::output;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// An id, a start of its hex part, a name, `last`, or batch:NAME [default: the job that runs this command]
    #[arg(value_name = "JOB")]
    pub jobs: Vec<String>,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let selection = Selection { jobs: args.jobs.clone(), ..Selection::default() };
    let (Selected { mut jobs, in_groups }, mut code) =
        (selection.resolve_mine(session, Reading::BeyondDoubt)?, 0);
    jobs.retain(|job| !in_groups.contains(job.id()) || !(job.is_queued() || job.is_finished()));
    if jobs.is_empty() {
        output::say("no such job is running");
    }
    session.requeue(&mut jobs, |job, outcome| match outcome {
        Ok(()) => output::say(format!("requeued {}", job.label())),
        Err(failure) => {
            output::report(&failure);
            code = failure.exit_code();
        }
    })?;
    if session.json {
        session.add_notes(&mut jobs);
        output::json(&JobList::of(&jobs))?;
    }
    Ok(code)
}

pub fn run_inside_a_job(json: bool) -> Result<u8> {
    let job = requeue_own_job()?;
    if json { output::json(&JobList::of([&job])).map(|()| 0) } else { Ok(0) }
}
