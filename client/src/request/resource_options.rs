//! What a job asks for beside its cards, and the nodes and GPUs that follow from that.

use std::ffi::OsString;
use std::path::PathBuf;

use gpudibs_policy::{Needs, count, parse_size};

use super::gpu_options::parse_count;
use crate::failure::{Failure, Result};

/// Each field is the option of `gpudibs submit` that has its name.
#[derive(Clone, Default, PartialEq)]
pub struct ResourceOptions {
    /// `None` leaves it as it was for the job's last attempt.
    pub preemptible: Option<bool>,
    pub partition: Option<String>,
    pub qos: Option<String>,
    pub account: Option<String>,
    pub cpus: Option<OsString>,
    pub mem: Option<OsString>,
    pub nodes: Option<OsString>,
    pub total_gpus: Option<OsString>,
    pub sbatch_option: Vec<String>,
    pub sbatch_template: Option<PathBuf>,
}

impl ResourceOptions {
    /// Those that may hold a sweep's placeholders.
    pub fn templates(&mut self) -> impl Iterator<Item = &mut OsString> {
        [&mut self.cpus, &mut self.mem, &mut self.nodes, &mut self.total_gpus].into_iter().flatten()
    }

    pub fn name_templates(&mut self) -> impl Iterator<Item = &mut String> {
        [&mut self.partition, &mut self.qos, &mut self.account]
            .into_iter()
            .flatten()
            .chain(&mut self.sbatch_option)
    }

    /// For a back end other than Slurm: sets the processors and the memory that the job asks for.
    pub(crate) fn apply_to_each_host(&self, needs: &mut Needs) -> Result<()> {
        let for_slurm = ResourceOptions {
            preemptible: None,
            cpus: None,
            mem: None,
            total_gpus: None,
            nodes: None,
            ..self.clone()
        };
        if for_slurm != ResourceOptions::default() {
            return Err(Failure::usage("--partition, --qos, --account and --sbatch-… need a Slurm pool")
                .hint("leave them out here"));
        }
        needs.cpus =
            self.cpus.as_deref().map(|text| parse_count(text, "processors", 0)).transpose()?.or(needs.cpus);
        needs.memory_mb = self
            .mem
            .as_ref()
            .map(|text| parse_size(&text.to_string_lossy()))
            .transpose()?
            .or(needs.memory_mb);

        Ok(())
    }

    pub(crate) fn nodes_and_total_gpus(&self) -> Result<(Option<u32>, Option<u32>)> {
        let number =
            |text: &Option<OsString>, of| text.as_deref().map(|text| parse_count(text, of, 1)).transpose();
        Ok((number(&self.nodes, "nodes")?, number(&self.total_gpus, "GPUs")?))
    }
}

/// The nodes, and the GPUs on each.
pub fn shape(
    total: u32,
    nodes: Option<u32>,
    gpus: Option<u32>,
    most: impl FnOnce() -> Result<u32>,
) -> Result<(u32, u32)> {
    let (per_node, cause) = match (nodes, gpus) {
        (Some(nodes), Some(gpus)) if nodes.checked_mul(gpus) != Some(total) => {
            return Err(Failure::usage(format!(
                "--nodes {nodes} with --gpus {gpus} is not --total-gpus {total}"
            ))
            .hint("give two of the three"));
        }
        (_, Some(gpus)) => (gpus, format!("nodes of {gpus}, by --gpus")),
        (Some(nodes), None) => (total / nodes, count(nodes as usize, "node")),
        (None, None) => most().map(|most| (most.min(total), format!("nodes of {most}")))?,
    };
    match total
        .checked_div(per_node)
        .filter(|&found| found * per_node == total && nodes.is_none_or(|nodes| nodes == found))
    {
        Some(nodes) => Ok((nodes, per_node)),
        None => Err(Failure::usage(format!("{total} GPUs do not divide among {cause}"))
            .hint("choose the split with --nodes, or with --gpus for each node")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_total_takes_as_few_nodes_as_hold_it_and_must_divide() {
        let of = |total, nodes, gpus| shape(total, nodes, gpus, || Ok(8)).ok();
        assert_eq!(
            [3, 8, 12, 16].map(|total| of(total, None, None)),
            [Some((1, 3)), Some((1, 8)), None, Some((2, 8))]
        );
        assert_eq!([2, 5, 24].map(|nodes| of(12, Some(nodes), None)), [Some((2, 6)), None, None]);
        assert_eq!(
            [of(12, None, Some(4)), of(12, Some(2), Some(4)), of(12, None, Some(0))],
            [Some((3, 4)), None, None]
        );
    }
}
