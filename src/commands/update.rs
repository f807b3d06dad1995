//! `gpudibs update`

use std::time::Duration;

use gpudibs_client::failure::Result;
use gpudibs_client::job::JobList;
use gpudibs_client::update::UpdateOptions;
use gpudibs_jobs::TimeChange;
use gpudibs_pool::duration;

use crate::options::{GpuArgs, ResourceArgs, SelectionArgs};
use crate::output;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
    /// A new time limit, such as 20h, or a change to it, such as +12h or -2h. Also for a running job
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    time: Option<TimeChange>,
    /// End the job once all its GPUs have been idle for this long; 0s turns that off. Also for a running job
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    idle_timeout: Option<Duration>,
    /// Among your own waiting jobs, higher goes first
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Run at most N of the job's whole batch at once; those that run go on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_running: Option<u32>,
    #[command(flatten)]
    gpus: GpuArgs,
    #[command(flatten)]
    resources: ResourceArgs,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let options = UpdateOptions {
        time: args.time,
        idle_timeout: args.idle_timeout,
        priority: args.priority,
        max_running: args.max_running,
        gpus: args.gpus.clone().into(),
        resources: args.resources.clone().into(),
    };
    let mut code = 0;
    let mut jobs = session.update(&args.selection.get(), &options, |job, outcome| match outcome {
        Ok(()) => {
            let limit = job.spec.time_limit().filter(|_| args.time.is_some()).map(duration::format_exactly);
            let limit = limit.map(|limit| format!(": its time limit is {limit}")).unwrap_or_default();
            output::say(format!("updated {}{limit}", job.label()));
        }
        Err(failure) => {
            output::report(&failure);
            code = failure.exit_code();
        }
    })?;
    match args.max_running {
        _ if jobs.is_empty() => output::say("no job to update"),
        Some(most) => output::say(format!("the batch now runs at most {most} at once")),
        None => {}
    }
    if session.json {
        session.add_notes(&mut jobs);
        output::json(&JobList::of(&jobs))?;
    }
    Ok(code)
}
