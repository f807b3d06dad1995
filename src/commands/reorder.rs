//! `gpudibs hold`, `release` and `priority`: changing a waiting job's ticket.

use gpudibs_client::Change;
use gpudibs_client::failure::Result;
use gpudibs_client::job::JobList;
use gpudibs_client::selection::{Reading, Selection};

use crate::options::SelectionArgs;
use crate::output;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
}

#[derive(clap::Args)]
pub struct PriorityArgs {
    /// Among your own jobs, higher goes first; the default is 0
    #[arg(value_name = "N", allow_negative_numbers = true)]
    priority: i32,
    #[command(flatten)]
    selection: SelectionArgs,
}

pub fn hold(session: &Session, args: &Args) -> Result<u8> {
    run(session, &args.selection.get(), Change::Hold)
}

pub fn release(session: &Session, args: &Args) -> Result<u8> {
    run(session, &args.selection.get(), Change::Release)
}

pub fn priority(session: &Session, args: &PriorityArgs) -> Result<u8> {
    run(session, &args.selection.get(), Change::Priority(args.priority))
}

fn run(session: &Session, selection: &Selection, change: Change) -> Result<u8> {
    let (mut jobs, mut code) = (selection.resolve_mine(session, Reading::OneJob)?.jobs, 0);
    session.change(&mut jobs, &change, |job, outcome| match (outcome, &change) {
        (Ok(()), Change::Hold) => output::say(format!("{} is on hold", job.label())),
        (Ok(()), Change::Release) => output::say(format!("{} is released", job.label())),
        (Ok(()), _) => output::say(format!("{} has priority {}", job.label(), job.spec.priority)),
        (Err(failure), _) => {
            output::report(&failure);
            code = failure.exit_code();
        }
    })?;
    if jobs.is_empty() {
        output::say("no such job is waiting");
    }
    if session.json {
        session.add_notes(&mut jobs);
        output::json(&JobList::of(&jobs))?;
    }
    Ok(code)
}
