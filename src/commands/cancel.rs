//! `gpudibs cancel`

use gpudibs_client::failure::{Failure, Result};
use gpudibs_client::job::{Job, JobList};
use gpudibs_client::selection::Reading;
use gpudibs_jobs::Status;

use crate::options::SelectionArgs;
use crate::output;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let mut jobs = args.selection.get().resolve_mine(session, Reading::BeyondDoubt)?.jobs;
    let left_out = session.leave_out_later_formats(&mut jobs);
    left_out.iter().for_each(output::report);
    let code = left_out.last().map_or(0, Failure::exit_code);
    let was_over: Vec<bool> = jobs.iter().map(Job::is_finished).collect();
    let outcome = session.cancel(&mut jobs);
    if session.json {
        output::json(&JobList::of(&jobs))?;
    } else if jobs.is_empty() && code == 0 {
        output::say("no job to cancel");
    } else {
        for (job, was_over) in jobs.iter().zip(was_over).filter(|(job, _)| job.is_finished()) {
            match job.status() {
                Status::Cancelled if !was_over => output::say(format!("cancelled {}", job.label())),
                status => output::say(format!("{} had already ended: {status}", job.label())),
            }
        }
    }
    outcome.map(|()| code)
}
