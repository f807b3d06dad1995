//! A Slurm cluster's nodes, as `gpus` and `top` show them.

use gpudibs_client::backend::{ClusterNode, GpuState, HostReport};

use super::table::{Cell, cell, styled};
use crate::render::gpus::style_of_gpu;

pub const TITLES: [&str; 8] = ["PARTITION", "NODE", "STATE", "GPUS FREE", "MODEL", "CPUS", "MEMORY", "USERS"];

/// Under [`TITLES`]. Processors and memory are those in use, and all.
pub fn cells(node: &ClusterNode, report: &HostReport) -> [Cell; 8] {
    let mut models: Vec<&str> = node.gpus.iter().filter_map(|(model, _)| model.as_deref()).collect();
    models.dedup();
    let users = node
        .users
        .iter()
        .map(|(user, &gpus)| if gpus > 0 { format!("{user}({gpus})") } else { user.clone() });
    let state = match report.free() {
        _ if !report.enabled => GpuState::Fault,
        0 => GpuState::Job,
        _ => GpuState::Free,
    };
    let gigabytes = |mb: u64| (mb as f64 / 1024.0).round();
    [
        cell(node.partitions.join(",")),
        cell(&node.name),
        styled(style_of_gpu(state), &node.state),
        styled(style_of_gpu(state), format!("{} of {}", report.free(), node.gpus.len())),
        cell(if models.is_empty() { "-".into() } else { models.join(",") }),
        cell(format!("{}/{}", node.cpus_used, node.cpus)),
        cell(format!("{}/{}G", gigabytes(node.memory_used_mb), gigabytes(node.memory_total_mb))),
        cell(users.chain(node.reason.clone()).collect::<Vec<_>>().join(" ")),
    ]
}
