//! The cluster's nodes, and who is on them, as Slurm tells it.

use std::collections::BTreeMap;

use gpudibs_jobs::SlurmAsk;
use gpudibs_policy::{Gpu, Needs};
use gpudibs_pool::{Pool, Timestamp, hosts};
use gpudibs_slurm::call;

use crate::backend::{ClusterNode, GpuReport, GpuState, HostReport};
use crate::failure::{Failure, Result};

pub fn all(pool: &Pool) -> Result<Vec<ClusterNode>> {
    let fields = [
        "NodeList",
        "Partition",
        "StateLong",
        "Gres",
        "GresUsed",
        "CPUsState",
        "Memory",
        "AllocMem",
        "Reason",
    ];
    let format = format!("--Format={}", fields.map(|field| format!("{field}:0|")).join(","));
    let mut nodes: Vec<ClusterNode> = Vec::new();
    for node in call(pool, "sinfo", &["--noheader", "--Node", "--sort=N", &format])?
        .stdout
        .lines()
        .filter_map(ClusterNode::parse)
    {
        match nodes.last_mut().filter(|last| last.name == node.name) {
            Some(last) => {
                last.partitions.extend(node.partitions);
                last.partitions.sort();
            }
            None => nodes.push(node),
        }
    }
    Ok(nodes)
}

/// The nodes with GPUs, or all if none has any.
pub fn with_users(pool: &Pool, needs: &Needs) -> Result<Vec<ClusterNode>> {
    let mut nodes = all(pool)?;
    let has_gpus = nodes.iter().any(|node| !node.gpus.is_empty());
    nodes.retain(|node| needs.allows_host(&node.name) && (!has_gpus || !node.gpus.is_empty()));
    let format = "--Format=UserName:0|,NodeList:0|,tres-alloc:0|,tres-per-node:0|";
    for line in call(pool, "squeue", &["--noheader", "--states=running", format])?.stdout.lines() {
        let [user, names, in_all, per_node, ..] = line.split('|').collect::<Vec<_>>()[..] else { continue };
        let names = hosts::expand_list(names).unwrap_or_default();
        // Slurm gives the sum only where the site counts GPUs in its accounts.
        let sum = in_all.split(',').find_map(|part| part.strip_prefix("gres/gpu=")?.parse::<usize>().ok());
        let asked = || gpus_in(per_node).map(|(_, number, _)| number).sum();
        let gpus = sum.and_then(|sum| sum.checked_div(names.len())).unwrap_or_else(asked);
        for node in nodes.iter_mut().filter(|node| names.contains(&node.name)) {
            *node.users.entry(user.trim().into()).or_default() += gpus;
        }
    }
    Ok(nodes)
}

/// The most that a node of the job's partition has.
pub fn gpus_per_node(nodes: &[ClusterNode], ask: &SlurmAsk, needs: &Needs) -> Result<u32> {
    let is_its = |partition: &String| match &ask.partition {
        Some(asked) => asked.split(',').any(|asked| asked == partition.trim_end_matches('*')),
        None => partition.ends_with('*'),
    };
    let suits = |(model, _): &&(Option<String>, bool)| needs.gpu_model.is_none() || *model == needs.gpu_model;
    let nodes = nodes.iter().filter(|node| node.partitions.iter().any(is_its));
    nodes.map(|node| node.gpus.iter().filter(suits).count() as u32).max().filter(|&most| most > 0).ok_or_else(
        || {
            Failure::usage("no node of that partition has such GPUs")
                .hint("`gpudibs gpus` shows what there is")
        },
    )
}

impl ClusterNode {
    fn parse(line: &str) -> Option<ClusterNode> {
        let fields: Vec<&str> = line.split('|').map(str::trim).collect();
        let [name, partition, state, gres, used, cpus, memory, memory_used, reason, ..] = fields[..] else {
            return None;
        };
        let (mut gpus, cpus) =
            (Vec::new(), cpus.split('/').map(|number| number.parse().ok()).collect::<Option<Vec<u64>>>()?);
        for (model, number, _) in gpus_in(gres) {
            gpus.extend(std::iter::repeat_n((model.map(String::from), false), number.min(1024)));
        }
        for (model, number, detail) in gpus_in(used) {
            let listed = hosts::expand(&format!("[{}]", detail.trim_start_matches("IDX:"))).ok();
            let is_listed = |at: usize| listed.as_ref().is_none_or(|listed| listed.contains(&at.to_string()));
            let these = gpus
                .iter_mut()
                .enumerate()
                .filter(|(at, gpu)| is_listed(*at) && (model.is_none() || gpu.0.as_deref() == model));
            these.take(number).for_each(|(_, gpu)| gpu.1 = true);
        }
        Some(ClusterNode {
            name: name.into(),
            partitions: vec![partition.into()],
            state: state.into(),
            reason: Some(reason.to_owned()).filter(|reason| reason != "none"),
            cpus: *cpus.last()?,
            cpus_used: *cpus.first()?,
            memory_total_mb: memory.parse().ok()?,
            memory_used_mb: memory_used.parse().ok()?,
            users: BTreeMap::new(),
            gpus,
        })
    }

    /// A mark after the state says that it does not answer, or is about to go.
    pub fn takes_jobs(&self) -> bool {
        ["idle", "mixed", "allocated", "completing", "planned"]
            .contains(&self.state.trim_end_matches(['~', '#', '+', '-']))
    }
}

/// The type, number and detail of each GPU entry in a list such as `gpu:a100:2(IDX:0,3),shard:8`.
fn gpus_in(list: &str) -> impl Iterator<Item = (Option<&str>, usize, &str)> {
    hosts::split_list(list).filter_map(|entry| {
        let entry = entry
            .trim_start_matches("gres:")
            .trim_start_matches("gres/")
            .strip_prefix("gpu:")?
            .trim_start_matches("(null):");
        let (head, detail) = entry.trim_end_matches(')').split_once('(').unwrap_or((entry, ""));
        let (model, number) =
            head.rsplit_once(':').map_or((None, head), |(model, number)| (Some(model), number));
        Some((model, number.parse().ok()?, detail))
    })
}

impl ClusterNode {
    fn into_report(self) -> HostReport {
        let gpu = |(index, (name, is_used)): (u32, &(Option<String>, bool))| {
            let (state, reason) = match (is_used, self.takes_jobs()) {
                (true, _) => (GpuState::Job, Some("in use by a Slurm job".into())),
                (_, false) => (GpuState::Off, Some(format!("its node is {}", self.state))),
                _ => (GpuState::Free, None),
            };
            GpuReport::bare(Gpu { index, name: name.clone(), ..Gpu::default() }, state, reason)
        };
        HostReport {
            arch: None,
            host: self.name.clone(),
            enabled: self.takes_jobs(),
            note: self.reason.clone(),
            error: None,
            probed_at: Some(Timestamp::now()),
            machine: None,
            gpus: (0..).zip(&self.gpus).map(gpu).collect(),
            node: Some(self),
        }
    }
}

pub fn reports(pool: &Pool, needs: &Needs) -> Result<Vec<HostReport>> {
    Ok(with_users(pool, needs)?.into_iter().map(ClusterNode::into_report).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_read_with_and_without_types_and_indices() {
        let used = |gres: &str, used: &str| {
            let node = ClusterNode::parse(&format!("n|p|mixed|{gres}|{used}|2/6/0/8|100|10|none|")).unwrap();
            node.gpus.iter().map(|(_, is_used)| if *is_used { 'x' } else { '.' }).collect::<String>()
        };
        assert_eq!(
            used("gpu:a100:2(S:0,1),gpu:t4:2,shard:8", "gpu:a100:1(IDX:1),gpu:t4:2(IDX:2-3),shard:0"),
            ".xxx"
        );
        assert_eq!(used("gpu:4", "gpu:(null):2(IDX:0,3)"), "x..x");
        assert_eq!(
            (used("gpu:2", "gpu:1"), used("gpu:2", "gpu:0(IDX:N/A)"), used("(null)", "gpu:0")),
            ("x.".into(), "..".into(), "".into())
        );
    }
}
