//! `gpudibs gpus`

use gpudibs_policy::{Card, Criteria, Gpu, Hold, HostView, Needs, Obstacle, count, gigabytes};
use gpudibs_pool::{Hints, Host};
use gpudibs_remote::protocol::{Reply, Request};
use serde::Serialize;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::output::{self, BAD, CAUTION, FAINT, GOOD, PLAIN};
use crate::ssh::{self, Trouble};
use crate::table::{Table, cell, styled};

#[derive(clap::Args)]
pub struct Args {
    /// Only these hosts
    #[arg(long, value_name = "H[,H]")]
    host: Vec<String>,
}

#[derive(Serialize)]
struct Report {
    hosts: Vec<HostReport>,
}

#[derive(Serialize)]
struct HostReport {
    host: String,
    enabled: bool,
    note: Option<String>,
    error: Option<String>,
    gpus: Vec<GpuReport>,
}

#[derive(Serialize)]
struct GpuReport {
    #[serde(flatten)]
    gpu: Gpu,
    free: bool,
    reason: Option<String>,
    job_id: Option<String>,
    user: Option<String>,
    #[serde(skip)]
    style: anstyle::Style,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let needs = Needs { hosts: context.hosts_named(&args.host)?, ..Needs::default() };
    let hosts = context.hosts()?.iter().filter(|host| needs.allows_host(&host.name));
    let (views, hints) = survey(context, hosts.cloned().collect())?;
    let rules = hints.rules(&context.pool.settings);
    let criteria = Criteria { needs: &needs, rules: &rules };
    let report = |(host, view): (Host, Result<HostView, Trouble>)| HostReport {
        gpus: view.iter().flat_map(|view| &view.cards).map(|card| judge(&host, card, criteria)).collect(),
        error: view.err().map(|trouble| trouble.to_string()),
        host: host.name,
        enabled: host.enabled,
        note: host.note,
    };
    let report = Report { hosts: views.into_iter().map(report).collect() };
    if context.json { output::json(&report) } else { print(&report.hosts) }?;
    if report.hosts.iter().all(|host| host.error.is_some()) {
        return Err(Failure::failed("no host could be used").hint("`gpudibs doctor` gives the fix for each"));
    }
    Ok(0)
}

type Views = Vec<(Host, Result<HostView, Trouble>)>;

/// Probes the hosts, and brings the hints up to date.
pub fn survey(context: &Context, hosts: Vec<Host>) -> Result<(Views, Hints)> {
    let questions = hosts
        .into_iter()
        .map(|host| {
            (host, Request::Survey { probe: true, workdir: None, newcomer: None, expects_start: false })
        })
        .collect();
    let mut hints = Hints::load(&context.pool);
    let mut views = Vec::new();
    for (host, answer) in ssh::ask_all(context, questions)? {
        let view = answer
            .and_then(|reply| if let Reply::View(view) = reply { Ok(view) } else { Err(Trouble::OffTopic) });
        match &view {
            Ok(view) => hints.note_view(&host.name, view),
            Err(trouble) => hints.note_lapse(&host.name, trouble.lapse()),
        }
        views.push((host, view));
    }
    hints.save(&context.pool);
    Ok((views, hints))
}

fn judge(host: &Host, card: &Card, criteria: Criteria) -> GpuReport {
    // Who is on a card says more than that it is small.
    let any_size = Needs { min_free_mem_mb: Some(0), ..Needs::default() };
    let obstacle =
        card.obstacle(Criteria { needs: &any_size, ..criteria }).or_else(|| card.obstacle(criteria));
    let style = match &obstacle {
        None if host.enabled => GOOD,
        Some(Obstacle::Held(_)) => PLAIN,
        Some(Obstacle::Fault(_) | Obstacle::Wedged { .. } | Obstacle::UnknownMemory) => BAD,
        Some(Obstacle::Processes { .. } | Obstacle::MemoryInUse { .. } | Obstacle::Load { .. }) => CAUTION,
        _ => FAINT,
    };
    let reason = obstacle
        .map(|obstacle| obstacle.to_string())
        .or_else(|| (!host.enabled).then(|| host.disabled_reason()));
    let (job_id, user) = match &card.hold {
        Some(Hold::Job { job_id, user, .. }) => (Some(job_id.clone()), Some(user.clone())),
        _ => (None, None),
    };
    GpuReport { gpu: card.gpu.clone(), free: reason.is_none(), reason, job_id, user, style }
}

fn print(hosts: &[HostReport]) -> Result<()> {
    let mut table = Table::new(&["HOST", "GPU", "MODEL", "MEMORY", "LOAD", "STATE"]);
    for host in hosts {
        if host.gpus.is_empty() {
            table.row([cell(&host.host), styled(BAD, host.error.as_deref().unwrap_or("has no GPU"))]);
        }
        for GpuReport { gpu, reason, style, .. } in &host.gpus {
            let memory = gpu
                .memory_used_mb
                .zip(gpu.memory_total_mb)
                .map(|(used, total)| format!("{:>2.0}/{}", used as f64 / 1024.0, gigabytes(total)));
            table.row([
                cell(&host.host),
                cell(gpu.index.to_string()),
                cell(gpu.model()),
                cell(memory.unwrap_or("?".into())),
                cell(gpu.utilization_gpu.map_or("   ?".into(), |load| format!("{load:>3}%"))),
                styled(*style, reason.as_deref().unwrap_or("free")),
            ]);
        }
    }
    table.print()?;
    let gpus = || hosts.iter().flat_map(|host| &host.gpus);
    let unknown = hosts.iter().filter(|host| host.error.is_some()).count();
    let caveat = if unknown > 0 {
        format!(", not counting {} that could not be probed", count(unknown, "host"))
    } else {
        String::new()
    };
    output::line(format!(
        "{} of {} free{caveat}",
        gpus().filter(|gpu| gpu.free).count(),
        count(gpus().count(), "GPU")
    ))
}
