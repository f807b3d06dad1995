//! `gpudibs gpus`

use gpudibs_client::backend::{GpuReport, GpuState, HostReport};
use gpudibs_client::clock;
use gpudibs_client::failure::{Failure, Result};
use gpudibs_jobs::JobId;
use gpudibs_policy::{Arch, Gpu, gigabytes};
use gpudibs_pool::duration::format_elapsed;
use schemars::JsonSchema;
use serde::Serialize;

use crate::output::{self, BAD};
use crate::render::gpus::{load_of, style_of_gpu};
use crate::render::table::{Table, cell, styled};
use crate::render::{grid, nodes};
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// Only these hosts
    #[arg(long, value_name = "H[,H]")]
    host: Vec<String>,
    /// A row for each GPU, with its model, versions, temperature, job and reason
    #[arg(short, long)]
    long: bool,
    /// Only what can be had
    #[arg(long)]
    free: bool,
    /// Ask no host: answer from the last probes, with their age
    #[arg(long)]
    cached: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct HostList<'a> {
    hosts: &'a [HostReport],
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let mut reports = session.gpus(&args.host, args.cached)?;
    let has_nodes = reports.iter().any(|host| host.node.is_some());
    let (total, is_blind) =
        (grid::total(&reports), !reports.is_empty() && reports.iter().all(|host| host.error.is_some()));
    if args.free {
        reports.iter_mut().for_each(|host| {
            host.gpus.retain(|gpu| gpu.free || gpu.state == GpuState::Preemptible || gpu.room_mb.is_some())
        });
        reports.retain(|host| !host.gpus.is_empty());
    }
    let (is_grid, width) = (!args.long && !args.free && !session.json, output::width());
    if session.json {
        output::json(&HostList { hosts: &reports })?;
    } else if has_nodes {
        let mut table = Table::new(&nodes::TITLES);
        reports
            .iter()
            .filter_map(|host| Some(nodes::cells(host.node.as_ref()?, host)))
            .for_each(|cells| table.row(cells));
        table.print()?;
    } else if is_grid {
        grid::draw(&reports, width, args.cached).print()?;
        output::line("")?;
        grid::summary(&reports, width).print()?;
    } else if !reports.is_empty() {
        if args.long { long(&reports, args.cached) } else { free(&reports, args.cached) }.print()?;
    }
    if !session.json {
        output::line(total)?;
    }
    match (is_blind, args.cached) {
        (true, true) => Err(Failure::failed("no host has been probed yet").hint("leave out --cached")),
        (true, false) => {
            Err(Failure::failed("no host could be used").hint("`gpudibs doctor` gives the fix for each"))
        }
        _ => Ok(0),
    }
}

fn long(hosts: &[HostReport], with_age: bool) -> Table {
    let titles =
        ["HOST", "GPU", "MODEL", "COMPUTE", "CUDA", "ARCH", "MEMORY", "LOAD", "TEMP", "JOB", "STATE"];
    let gpus = || hosts.iter().flat_map(|host| &host.gpus).map(|report| &report.gpu);
    let has_versions = gpus().any(|gpu| compute_of(gpu).is_some() || gpu.cuda_version.is_some());
    let has_other_arch = hosts.iter().any(|host| host.arch.is_some_and(|arch| arch != Arch::own()));
    let is_shown = |title: &&str| match *title {
        "COMPUTE" | "CUDA" => has_versions,
        "ARCH" => has_other_arch,
        _ => true,
    };
    let mut table = Table::new(&Vec::from_iter(titles.into_iter().filter(is_shown)));
    for host in hosts {
        if host.gpus.is_empty() {
            table.row([cell(&host.host), styled(BAD, host.error.as_deref().unwrap_or("has no GPU"))]);
        }
        for report in &host.gpus {
            let gpu = &report.gpu;
            let memory = gpu.memory_used_mb.zip(gpu.memory_total_mb);
            let job = report.job_id.as_deref().and_then(JobId::parse);
            let cells = [
                cell(&host.host),
                cell(gpu.label()),
                cell(gpu.model()),
                cell(compute_of(gpu).unwrap_or("?".into())),
                cell(gpu.cuda_version.map_or("-".into(), String::from)),
                cell(host.arch.map_or("?".into(), |arch| arch.to_string())),
                cell(memory.map_or("?".into(), |(used, all)| {
                    format!("{:>2.0}/{}", used as f64 / 1024.0, gigabytes(all))
                })),
                cell(format!("{:>4}", load_of(report))),
                cell(gpu.temperature_c.map_or("-".into(), |degrees| format!("{degrees}C"))),
                cell(job.as_ref().map_or("-".into(), |job| gpudibs_pool::text::clipped(job.name(), 12))),
                styled(
                    style_of_gpu(report.state),
                    report.reason.clone().unwrap_or_else(|| free_until(report)) + &age(host, with_age),
                ),
            ];
            table.row(titles.iter().zip(cells).filter(|(title, _)| is_shown(title)).map(|(_, cell)| cell));
        }
    }
    table
}

fn compute_of(gpu: &Gpu) -> Option<String> {
    gpu.compute_capability.map(String::from).or_else(|| gpu.gfx_target.clone())
}

/// A row for each kind of card on each host.
fn free(hosts: &[HostReport], with_age: bool) -> Table {
    let mut table = Table::new(&["HOST", "FREE", "MODEL", "MEMORY", "GPUS"]);
    for host in hosts {
        for alike in
            host.gpus.chunk_by(|a, b| a.gpu.name == b.gpu.name && a.state == b.state && a.room_mb.is_none())
        {
            let indices: Vec<String> = alike.iter().map(|report| report.gpu.label()).collect();
            let is_preemptible = alike[0].state == GpuState::Preemptible;
            let memory = |report: &GpuReport| {
                if is_preemptible {
                    report.gpu.ceiling_mb()
                } else {
                    report.room_mb.or(report.gpu.memory_free_mb)
                }
            };
            let least = alike.iter().filter_map(memory).min();
            table.row([
                cell(&host.host),
                cell(match alike[0].state {
                    GpuState::Free => alike.len().to_string(),
                    GpuState::Preemptible => format!("{} pre-emptible", alike.len()),
                    _ => "share".into(),
                }),
                cell(alike[0].gpu.model()),
                cell(least.map_or("?".into(), gigabytes)),
                cell(indices.join(",") + &age(host, with_age)),
            ]);
        }
    }
    table
}

fn free_until(report: &GpuReport) -> String {
    report.booking.as_ref().map_or("free".into(), |it| {
        format!("free; booked by {}, {}", it.user, clock::span(&(it.starts_at..it.ends_at)))
    })
}

fn age(host: &HostReport, is_wanted: bool) -> String {
    let at = host.probed_at.filter(|_| is_wanted);
    at.map(|at| format!(" ({} ago)", format_elapsed(at.age()))).unwrap_or_default()
}
