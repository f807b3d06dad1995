//! Which GPUs Slurm has given a job on each of its nodes.

use std::collections::HashMap;

use gpudibs_pool::{Pool, hosts};

/// The indices of the GPUs, by node. It is empty if Slurm does not say.
pub fn gpus_of_nodes(pool: &Pool, slurm_job_id: &str) -> HashMap<String, Vec<u32>> {
    let said = crate::call(pool, "scontrol", &["--details", "show", "job", slurm_job_id]);
    said.map(|said| said.stdout.lines().filter_map(read_line).flatten().collect()).unwrap_or_default()
}

/// A line is like `Nodes=n[1-2] CPU_IDs=0 Mem=100 GRES=gpu:a100:3(IDX:0-1,3)`.
fn read_line(line: &str) -> Option<Vec<(String, Vec<u32>)>> {
    let nodes = hosts::expand_list(line.trim().strip_prefix("Nodes=")?.split(' ').next()?).ok()?;
    let list = line.split_once("(IDX:")?.1.split_once(')')?.0;
    let indices = Vec::from_iter(
        hosts::expand(&format!("[{list}]")).ok()?.iter().filter_map(|index| index.parse().ok()),
    );
    Some(nodes.into_iter().map(|node| (node, indices.clone())).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_line_may_have_several_nodes_and_ranges_of_cards() {
        let read = super::read_line("     Nodes=n[1-2] CPU_IDs=0 Mem=100 GRES=gpu:a100:3(IDX:0-1,3)");
        assert_eq!(read, Some(vec![("n1".into(), vec![0, 1, 3]), ("n2".into(), vec![0, 1, 3])]));
        assert_eq!(super::read_line("   NumNodes=2 NumCPUs=2"), None);
    }
}
