//! `--dry-run` for one job.

use gpudibs_client::backend::DryRun;
use gpudibs_client::defaults::OptionOrigin;
use gpudibs_client::failure::{Kind, Result};
use gpudibs_client::job::{describe_place, describe_start_estimate};
use gpudibs_client::{JobRequest, reasons};
use gpudibs_jobs::JobId;
use gpudibs_policy::{Gpu, Offer, Preemption};
use gpudibs_pool::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;

use crate::output;
use crate::session::Session;

/// What `submit --dry-run` prints for one job.
#[derive(Default, Serialize, JsonSchema)]
pub struct DryRunObject<'a> {
    dry_run: bool,
    job_name: String,
    would_queue: bool,
    /// A dependency has failed.
    would_skip: bool,
    /// Why it would be skipped.
    reason: Option<String>,
    /// The job that has the `--key` already, and would be returned.
    existing_job_id: Option<JobId>,
    /// The pre-emptible jobs that would give way to it.
    would_preempt: Vec<JobId>,
    /// If it would queue: its latest likely start.
    latest_start_at: Option<Timestamp>,
    /// The first of `nodes`. The cards are that host's.
    host: Option<String>,
    nodes: Option<Vec<String>>,
    gpu_index: Option<u32>,
    gpu_indices: Option<Vec<u32>>,
    gpu_uuids: Option<Vec<String>>,
    hosts: Vec<HostReason>,
    /// On Slurm: what `sbatch` would be sent.
    script: Option<String>,
    options: &'a [OptionOrigin],
}

/// What a host has free, or why it has nothing.
#[derive(Serialize, JsonSchema)]
struct HostReason {
    host: String,
    reason: String,
}

pub fn run(session: &Session, request: &JobRequest, origins: &[OptionOrigin]) -> Result<()> {
    tell_origins(origins);
    let blank = DryRunObject { dry_run: true, options: origins, ..DryRunObject::default() };
    let print = |object: DryRunObject, lines: Vec<String>| match session.json {
        true => output::json(&object),
        false => lines.iter().try_for_each(output::line),
    };
    if let Some(job) = session.job_with_key_of(request)? {
        let line = format!("would return the job that has that key: {}", job.summary());
        return print(
            DryRunObject { existing_job_id: Some(job.id().clone()), job_name: job.spec.job_name, ..blank },
            vec![line],
        );
    }
    let (spec, dry_run) = session.dry_run(request)?;
    let blank = DryRunObject { job_name: spec.job_name, ..blank };
    match dry_run {
        DryRun::Skipped(end) => {
            let line = format!("would be skipped: {}", end.reason.as_deref().unwrap_or_default());
            print(DryRunObject { would_skip: true, reason: end.reason, ..blank }, vec![line])
        }
        DryRun::Script { script, forecast, latest_start } => {
            output::say(forecast);
            let lines = script.lines().map(String::from).collect();
            print(
                DryRunObject {
                    would_queue: true,
                    script: Some(script),
                    latest_start_at: latest_start,
                    ..blank
                },
                lines,
            )
        }
        DryRun::Choice { choice, preemption, reasons, latest_start } => {
            let victims = victims_of(preemption.as_ref());
            let nodes = cards_of(choice, preemption);
            let would_queue =
                !request.now && nodes.as_ref().is_err_and(|failure| failure.kind == Kind::NoGpuNow);
            let latest_start = latest_start.filter(|_| would_queue);
            let first_line = match &nodes {
                Ok(nodes) => Some(describe_start(nodes, &victims)),
                Err(failure) => would_queue.then(|| format!("would queue: {}", failure.message)),
            };
            let estimate = latest_start.map(describe_start_estimate);
            let of_hosts = reasons::by_host(reasons.clone()).into_iter().map(|line| format!("  {line}"));
            let lines =
                first_line.map(|first| Vec::from_iter([first].into_iter().chain(estimate).chain(of_hosts)));
            let hosts = reasons.into_iter().map(|(host, reason)| HostReason { host, reason }).collect();
            let object = DryRunObject {
                would_queue,
                would_preempt: victims,
                latest_start_at: latest_start,
                hosts,
                ..blank
            };
            print(object.on(nodes.as_deref().ok()), lines.unwrap_or_default())?;
            if would_queue { Ok(()) } else { nodes.map(drop) }
        }
    }
}

/// Says where each value came from, unless all are from the command line.
pub fn tell_origins(origins: &[OptionOrigin]) {
    if origins.iter().all(|origin| origin.is_typed) {
        return;
    }
    for OptionOrigin { option, values, from, applies, .. } in origins {
        let value = if values.is_empty() { "true".into() } else { values.join(", ") };
        let unused = if *applies { "" } else { "; it has no meaning in this pool" };
        output::say(format!("{option} = {value}, from {from}{unused}"));
    }
}

/// Each host of the job, with its cards.
type Cards = Vec<(String, Vec<Gpu>)>;

fn cards_of(choice: Result<Vec<(String, Offer)>>, preemption: Option<(String, Preemption)>) -> Result<Cards> {
    match preemption {
        Some((host, preemption)) => Ok(vec![(host, preemption.gpus)]),
        None => Ok(choice?.into_iter().map(|(host, offer)| (host, offer.gpus)).collect()),
    }
}

fn victims_of(preemption: Option<&(String, Preemption)>) -> Vec<JobId> {
    preemption
        .iter()
        .flat_map(|(_, it)| &it.victims)
        .filter_map(|victim| JobId::parse(&victim.job_id))
        .collect()
}

fn describe_start(nodes: &Cards, victims: &[JobId]) -> String {
    let places = nodes.iter().map(|(host, gpus)| {
        describe_place(host, gpus.iter().map(|gpu| (gpu.index, gpu.model(), gpu.memory_free_mb)))
    });
    let (place, victims) =
        (Vec::from_iter(places).join("; "), Vec::from_iter(victims.iter().map(JobId::short)));
    match victims.is_empty() {
        true => format!("would start on {place}"),
        false => format!(
            "would start on {place}, once these pre-emptible jobs have given way: {}",
            victims.join(", ")
        ),
    }
}

impl DryRunObject<'_> {
    fn on(self, nodes: Option<&[(String, Vec<Gpu>)]>) -> Self {
        let Some(nodes @ [(host, gpus), ..]) = nodes else { return self };
        DryRunObject {
            host: Some(host.clone()),
            nodes: Some(nodes.iter().map(|(host, _)| host.clone()).collect()),
            gpu_index: gpus.first().map(|gpu| gpu.index),
            gpu_indices: Some(gpus.iter().map(|gpu| gpu.index).collect()),
            gpu_uuids: Some(gpus.iter().map(|gpu| gpu.uuid.clone()).collect()),
            ..self
        }
    }
}
