//! `gpudibs submit`

use std::path::PathBuf;

use gpudibs_client::backend::DryRun;
use gpudibs_client::batch::BatchPlan;
use gpudibs_client::failure::{Failure, Kind, Result};
use gpudibs_client::job::{Job, describe_place};
use gpudibs_client::{JobRequest, reasons};
use gpudibs_jobs::JobId;
use serde_json::json;

use super::batch;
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
    #[command(flatten)]
    job: JobArgs,
}

impl Args {
    /// Reads standard input, if the job is to have it. `is_followed` is for `gpudibs run`.
    pub fn request(&self, is_followed: bool) -> Result<JobRequest> {
        let request = JobRequest { now: self.now, ..self.job.clone().into() };
        Ok(JobRequest { input: read_input(self.stdin, request.runs_its_input(), is_followed)?, ..request })
    }

    pub fn request_for_a_terminal(&self) -> Result<JobRequest> {
        if self.stdin {
            return Err(Failure::usage("a shell reads its terminal, and takes no --stdin"));
        }
        JobRequest { now: self.now, ..self.job.clone().into() }.for_a_terminal()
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
    #[arg(long, value_name = "JOB", conflicts_with = "batch", help_heading = MANY)]
    join: Option<String>,
}

pub fn run(session: &Session, ManyArgs { common: args, jobs_from, join }: &ManyArgs) -> Result<u8> {
    let request = if jobs_from.is_some() { args.job.clone().into() } else { args.request(false)? };
    session.warn_of_logout();
    let plan = match jobs_from {
        Some(file) => Some(BatchPlan::of_job_lines(&request, &read_jobs(file)?, "--jobs-from")?),
        None => (!request.sweep.is_empty()).then(|| BatchPlan::of_sweep(session, &request)).transpose()?,
    };
    if let Some(mut plan) = plan {
        join.iter().try_for_each(|job| plan.join(session, job))?;
        let done = if args.dry_run {
            batch::dry_run(session, plan, usize::MAX)
        } else {
            batch::submit(session, plan, usize::MAX).map(drop)
        };
        return done.map(|()| 0);
    } else if join.is_some() {
        return Err(Failure::usage("--join is for a sweep").hint("one job joins a batch with --batch NAME"));
    }
    let Some(job) = submit(session, args, &request)? else { return Ok(0) };
    if session.json {
        output::json(&job.object())?;
    } else {
        output::say(format!("  follow it: gpudibs logs -f {}", job.id().short()));
        output::line(job.id().as_str())?;
    }
    Ok(0)
}

/// Submits the job and says where it has gone. `None` after a dry run.
pub fn submit(session: &Session, args: &Args, request: &JobRequest) -> Result<Option<Job>> {
    if args.dry_run {
        return dry_run(session, request).map(|()| None);
    }
    session.submit(request).inspect(announce).map(Some)
}

fn dry_run(session: &Session, request: &JobRequest) -> Result<()> {
    let (spec, choice, preemption, reasons) = match session.dry_run(request)? {
        (spec, DryRun::Choice { choice, preemption, reasons }) => (spec, choice, preemption, reasons),
        (spec, DryRun::Skipped(end)) if session.json => {
            return output::json(
                &json!({"dry_run": true, "would_queue": false, "would_skip": true, "job_name": spec.job_name, "reason": end.reason}),
            );
        }
        (_, DryRun::Skipped(end)) => {
            return output::line(format!("would be skipped: {}", end.reason.unwrap_or_default()));
        }
        (spec, DryRun::Script { script, forecast }) => {
            output::say(forecast);
            return match session.json {
                true => output::json(
                    &json!({"dry_run": true, "would_queue": true, "would_skip": false, "job_name": spec.job_name, "script": script}),
                ),
                false => script.lines().try_for_each(output::line),
            };
        }
    };
    let victims = Vec::from_iter(
        preemption.iter().flat_map(|(_, it)| &it.victims).filter_map(|victim| JobId::parse(&victim.job_id)),
    );
    let nodes = preemption.map_or(
        choice.map(|hosts| Vec::from_iter(hosts.into_iter().map(|(host, offer)| (host, offer.gpus)))),
        |(host, it)| Ok(vec![(host, it.gpus)]),
    );
    let would_queue = !request.now && nodes.as_ref().is_err_and(|failure| failure.kind == Kind::NoGpuNow);
    if session.json {
        let (host, gpus) = nodes.iter().flatten().next().map(|(host, gpus)| (host, gpus)).unzip();
        output::json(&json!({
            "dry_run": true,
            "would_queue": would_queue,
            "would_skip": false,
            "would_preempt": victims,
            "job_name": spec.job_name,
            "host": host,
            "nodes": nodes.as_ref().ok().map(|nodes| Vec::from_iter(nodes.iter().map(|(host, _)| host))),
            "gpu_index": gpus.and_then(|gpus| gpus.first()).map(|gpu| gpu.index),
            "gpu_indices": gpus.map(|gpus| gpus.iter().map(|gpu| gpu.index).collect::<Vec<_>>()),
            "gpu_uuids": gpus.map(|gpus| gpus.iter().map(|gpu| &gpu.uuid).collect::<Vec<_>>()),
            "hosts": reasons.iter().map(|(host, reason)| json!({"host": host, "reason": reason})).collect::<Vec<_>>(),
        }))?;
        return if would_queue { Ok(()) } else { nodes.map(drop) };
    }
    output::line(match nodes {
        Ok(nodes) => {
            let places = nodes.iter().map(|(host, gpus)| {
                describe_place(host, gpus.iter().map(|gpu| (gpu.index, gpu.model(), gpu.memory_free_mb)))
            });
            let place = Vec::from_iter(places).join("; ");
            match Vec::from_iter(victims.iter().map(JobId::short)).join(", ") {
                none if none.is_empty() => format!("would start on {place}"),
                victims => {
                    format!("would start on {place}, once these pre-emptible jobs have given way: {victims}")
                }
            }
        }
        Err(failure) if would_queue => format!("would queue: {}", failure.message),
        Err(failure) => return Err(failure),
    })?;
    reasons::by_host(reasons).iter().try_for_each(|line| output::line(format!("  {line}")))
}
