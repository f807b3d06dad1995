//! The cards and nodes that Slurm has given a job.

use std::collections::HashMap;
use std::error::Error;

use gpudibs_jobs::{GivenGpu, Spec};
use gpudibs_policy::Gpu;
use gpudibs_pool::{Pool, hosts};
use gpudibs_slurm::options::{Program, parse_options};

use crate::masks::Masks;
use crate::probe;
use crate::ranks::Ranks;
use crate::script::Devices;

pub struct Allocation {
    pub gpus: Vec<GivenGpu>,
    pub slurm_job_id: String,
    /// All nodes of the job, each with the indices of its GPUs where those are known.
    pub hosts: Vec<(String, Vec<u32>)>,
    pub devices: Devices,
}

impl Allocation {
    /// For the Slurm job that the caller runs in.
    pub fn read(
        pool: &Pool,
        host: &str,
        spec: &Spec,
        slurm_job_id: String,
    ) -> Result<Allocation, Box<dyn Error>> {
        let numbers =
            ["SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "CUDA_VISIBLE_DEVICES"].into_iter().find_map(variable);
        let numbers = numbers.filter(|_| spec.needs.gpus > 0).unwrap_or_default();
        let indices: Vec<u32> = numbers.split(',').filter_map(|index| index.parse().ok()).collect();
        let seen = indices
            .first()
            .and_then(|_| probe::once(&pool.settings.probe, host).ok())
            .unwrap_or_default()
            .gpus;
        let given = |(at, &index): (usize, &u32)| {
            // Where Slurm hides the other cards, the driver counts these from 0.
            let gpu = if seen.len() == indices.len() {
                seen.get(at)
            } else {
                seen.iter().find(|gpu| gpu.index == index)
            };
            let unknown = Gpu { uuid: format!("unknown-{index}"), ..Gpu::default() };
            GivenGpu { index, ..GivenGpu::of(gpu.unwrap_or(&unknown)) }
        };
        let nodes = hosts::expand_list(&variable("SLURM_JOB_NODELIST").unwrap_or(host.into()))?;
        let is_ranked = spec.slurm.as_ref().is_some_and(|ask| ask.nodes.is_some());
        let ranks = is_ranked.then(|| Ranks {
            rank: 0,
            addresses: [address_of(pool, host)]
                .into_iter()
                .chain(nodes.iter().filter(|node| *node != host).cloned())
                .collect(),
            per_node: spec.needs.gpus.max(1),
            interface: None,
        });
        // Slurm sets this variable at the submit, and leaves it as it was when the job is updated.
        let cpus = spec.slurm.as_ref().filter(|ask| !names_cpus(&ask.options)).and_then(|ask| ask.cpus);
        let variables = Vec::from_iter(cpus.map(|cpus| ("SLURM_CPUS_PER_TASK".into(), cpus.to_string())));
        let vendor = seen.iter().find(|gpu| !gpu.integrated).map(|gpu| gpu.vendor).unwrap_or_default();
        let masks = Masks::from_slurm((spec.needs.gpus > 0).then_some(vendor));
        let mut of_nodes =
            if nodes.len() > 1 { gpudibs_slurm::gpus_of_nodes(pool, &slurm_job_id) } else { HashMap::new() };
        Ok(Allocation {
            gpus: indices.iter().enumerate().map(given).collect(),
            devices: Devices { masks, variables, ranks },
            slurm_job_id,
            hosts: nodes
                .into_iter()
                .map(|node| (node.clone(), of_nodes.remove(&node).unwrap_or_default()))
                .collect(),
        })
    }
}

/// A node's name in Slurm need not resolve.
fn address_of(pool: &Pool, host: &str) -> String {
    let said = gpudibs_slurm::call(
        pool,
        "sinfo",
        &["--noheader", "--all", "--Node", "--format=%o", "--nodes", host],
    );
    let address = said.ok().and_then(|said| Some(said.stdout.lines().last()?.trim().to_owned()));

    address.unwrap_or_else(gpudibs_pool::account::host_name)
}

/// Whether the user's own options for `sbatch` say how many processors the job gets.
fn names_cpus(words: &[String]) -> bool {
    parse_options(Program::Sbatch, words)
        .is_ok_and(|(options, _)| options.iter().any(|option| option.name.starts_with("cpus-per-")))
}

/// A variable that Slurm has set.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
