//! `gpudibs submit`

use std::path::PathBuf;

use gpudibs_client::JobRequest;
use gpudibs_client::batch::BatchPlan;
use gpudibs_client::defaults::{Defaults, OptionOrigin, Purpose};
use gpudibs_client::failure::{Failure, Result};
use gpudibs_client::job::Job;

use super::{batch, dry_run};
use crate::options::{JobArgs, MANY, read_input, read_jobs};
use crate::output;
use crate::render::jobs::announce;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// Never queue: exit with 75, and say for each host why not
    #[arg(long, conflicts_with_all = ["hold", "at", "sweep", "each", "table"])]
    now: bool,
    /// Show the choice and the reasons, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Read standard input now, and hand it to the job. Implied if the command is only a shell or an interpreter
    #[arg(long)]
    stdin: bool,
    /// Run a copy of this script for Slurm, as its #SBATCH lines ask. Its arguments take the program's place
    #[arg(long, value_name = "FILE", conflicts_with = "cmd")]
    script: Option<PathBuf>,
    /// If a job or a sweep of yours has this key, return that and submit no second one
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key: Option<String>,
    #[command(flatten)]
    job: JobArgs,
}

/// A request with its defaults, and where each of its values came from.
pub struct Asked {
    pub request: JobRequest,
    pub origins: Vec<OptionOrigin>,
}

impl Args {
    /// Reads standard input too, if the job is to have it.
    pub fn resolve(&self, session: &Session, purpose: Purpose) -> Result<Asked> {
        let (now, script, key) = (self.now, self.script.clone(), self.key.clone());
        let mut request = JobRequest { now, script, key, ..self.job.clone().into() };
        let origins = Defaults::new(session).apply(&mut request, purpose)?;
        match purpose {
            Purpose::Shell if self.stdin => {
                return Err(Failure::usage("a shell reads its terminal, and takes no --stdin"));
            }
            Purpose::Shell => request = request.for_a_terminal()?,
            Purpose::Submit | Purpose::Run => {
                request.input = read_input(self.stdin, request.runs_its_input(), purpose == Purpose::Run)?
            }
            Purpose::Listed => {}
        }
        Ok(Asked { request, origins })
    }
}

/// The options of `submit` alone, which `run` and `shell` lack.
#[derive(clap::Args)]
pub struct ManyArgs {
    #[command(flatten)]
    common: Args,
    /// For programs: one job for each line of JSON, with its parameters and its input; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["now", "stdin", "sweep", "each", "table"], help_heading = MANY)]
    jobs_from: Option<PathBuf>,
    /// Add the sweep to this job's batch, and make no new one
    #[arg(long, value_name = "JOB", conflicts_with_all = ["batch", "key"], help_heading = MANY)]
    join: Option<String>,
}

pub fn run(session: &Session, ManyArgs { common: args, jobs_from, join }: &ManyArgs) -> Result<u8> {
    let asked = args.resolve(session, if jobs_from.is_some() { Purpose::Listed } else { Purpose::Submit })?;
    let request = &asked.request;
    session.warn_of_logout();
    let plan = match jobs_from {
        Some(file) => Some(BatchPlan::of_job_lines(request, &read_jobs(file)?, "--jobs-from")?),
        None => (!request.sweep.is_empty()).then(|| BatchPlan::of_sweep(session, request)).transpose()?,
    };
    if let Some(mut plan) = plan {
        join.iter().try_for_each(|job| plan.join(session, job))?;
        let done = if args.dry_run {
            batch::dry_run(session, plan, usize::MAX, &asked.origins)
        } else {
            batch::submit(session, plan, usize::MAX).map(drop)
        };
        return done.map(|()| 0).map_err(|failure| OptionOrigin::add_to(&asked.origins, failure));
    } else if join.is_some() {
        return Err(Failure::usage("--join is for a sweep").hint("one job joins a batch with --batch NAME"));
    }
    let Some(job) = submit(session, args, &asked)? else { return Ok(0) };
    if session.json {
        output::json(&job.object())?;
    } else {
        output::say(format!("  follow it: gpudibs logs -f {}", job.id().short()));
        output::line(job.id().as_str())?;
    }
    Ok(0)
}

/// Submits the job and says where it has gone. `None` after a dry run.
pub fn submit(session: &Session, args: &Args, asked: &Asked) -> Result<Option<Job>> {
    let done = if args.dry_run {
        dry_run::run(session, &asked.request, &asked.origins).map(|()| None)
    } else {
        session.submit(&asked.request).inspect(announce).map(Some)
    };
    done.map_err(|failure| OptionOrigin::add_to(&asked.origins, failure))
}
