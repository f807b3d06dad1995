//! What a job with `--nodes` is told of its nodes, the same on Slurm and on a lab's own hosts.

use std::ffi::OsString;
use std::path::Path;

use gpudibs_jobs::{Attempt, Run, files};
use gpudibs_pool::{Result, variables};

pub struct Ranks {
    pub rank: usize,
    /// Each node's address or name, by rank. The first is where they all meet.
    pub addresses: Vec<String>,
    pub per_node: u32,
    /// The name of this node's interface towards the others, where gpudibs has chosen it.
    pub interface: Option<String>,
}

impl Ranks {
    /// For one host of a job across hosts.
    pub fn of(run: &Run, rank: usize) -> Ranks {
        Ranks {
            rank,
            addresses: run.node_runs().iter().map(|node| node.interface.address.to_string()).collect(),
            per_node: run.gpus().len().max(1) as u32,
            interface: run.node_runs()[rank].interface.name.clone(),
        }
    }

    /// For `--nodes 1`.
    pub fn alone(gpus: u32) -> Ranks {
        Ranks { rank: 0, addresses: vec!["127.0.0.1".into()], per_node: gpus.max(1), interface: None }
    }

    /// gpudibs's own variables.
    pub fn variables(&self, job_dir: &Path) -> Vec<(String, OsString)> {
        let hostfile = (variables::HOSTFILE.into(), job_dir.join(files::NODES).join(files::HOSTFILE).into());
        let interface = self.interface.iter().map(|name| (variables::INTERFACE.into(), name.into()));
        interface.chain([hostfile]).collect()
    }

    /// Under their usual names, and under the `PET_` names that torchrun reads.
    pub fn for_launchers(&self) -> Vec<(String, OsString)> {
        let options = [
            ("MASTER_ADDR", self.addresses[0].clone()),
            ("NNODES", self.addresses.len().to_string()),
            ("NPROC_PER_NODE", self.per_node.to_string()),
            ("NODE_RANK", self.rank.to_string()),
        ];
        let both = options.into_iter().flat_map(|(name, value)| {
            [(name.into(), value.clone().into()), (format!("PET_{name}"), value.into())]
        });
        let world_size = self.addresses.len() * self.per_node as usize;
        both.chain([("WORLD_SIZE".into(), world_size.to_string().into())]).collect()
    }

    /// Left to itself, gloo listens where the host's name leads, which is often 127.0.1.1.
    pub fn interface_defaults(&self) -> impl Iterator<Item = (&'static str, String)> {
        let both = |name: &String| {
            [("GLOO_SOCKET_IFNAME", name.clone()), ("NCCL_SOCKET_IFNAME", format!("={name}"))]
        };
        self.interface.iter().flat_map(both)
    }

    pub fn lightning_default(&self) -> Option<(&'static str, String)> {
        (self.addresses.len() > 1).then(|| ("PL_TRAINER_NUM_NODES", self.addresses.len().to_string()))
    }

    /// The first node's address as it stands before a port.
    pub fn master_host(&self) -> String {
        let address = &self.addresses[0];
        if address.contains(':') { format!("[{address}]") } else { address.clone() }
    }

    /// Writes the list of nodes as DeepSpeed and Open MPI read it, unless another node has.
    pub fn write_hostfile(&self, attempt: &Attempt) -> Result<()> {
        let lines = String::from_iter(
            self.addresses.iter().map(|address| format!("{address} slots={}\n", self.per_node)),
        );
        attempt
            .dir
            .ensure_child(files::NODES, 0o755)?
            .publish_once(files::HOSTFILE, lines.as_bytes(), 0o644)
            .map(drop)
    }
}
