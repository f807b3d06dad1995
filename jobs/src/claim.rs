//! `claim.json`: who has claimed an attempt, either to run it or to end it before it starts.

use gpudibs_locks::Holder;
use gpudibs_policy::{Gpu, Interface};
use gpudibs_pool::record::Versioned;
use gpudibs_pool::{OsText, Timestamp};
use serde::{Deserialize, Serialize};

use crate::End;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub token: String,
    #[serde(flatten)]
    pub by: Claimant,
}

/// An earlier release would end a run across hosts as soon as its first node was dead.
impl Versioned for Claim {
    fn version(&self) -> u64 {
        1 + u64::from(matches!(&self.by, Claimant::Run(run) if run.spans_hosts()))
    }
}

impl Claim {
    /// The token and the host of each supervisor that it names, by rank.
    pub fn supervisors(&self) -> Vec<(&str, &str)> {
        match &self.by {
            Claimant::End(_) => Vec::new(),
            Claimant::Run(run) if !run.spans_hosts() => vec![(&self.token, run.host())],
            Claimant::Run(run) => {
                run.node_runs.iter().map(|node| (node.token.as_str(), node.run.host())).collect()
            }
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Claimant {
    /// A supervisor has claimed the attempt to run it.
    Run(Run),
    /// The attempt was ended before it started. This claim serves as its end.
    End(End),
}

/// Where and since when an attempt runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "RunRecord", into = "RunRecord")]
pub struct Run {
    /// The run's nodes, in the order of their ranks. Never empty.
    nodes: Vec<Node>,
    /// The supervisor and the job's process group, on the first node.
    pub holder: Holder,
    /// The file name of the helper that supervises it.
    pub helper: String,
    pub started_at: Timestamp,
    pub slurm_job_id: Option<String>,
    pub unshared: Option<Box<Unshared>>,
    /// `None` for a run of an earlier release, whose supervisor takes no [requests](crate::SupervisorRequest).
    pub terms: Option<Box<RunTerms>>,
    /// Empty, unless the run spans hosts of a lab's own.
    node_runs: Vec<NodeRun>,
}

/// One host's part in a run across hosts, each of which has a supervisor of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeRun {
    /// The token of its locks and its heartbeat.
    pub token: String,
    /// Where the other nodes reach it, and a port that is kept for that.
    pub interface: Interface,
    pub port: u16,
    /// As if the job ran on this host alone.
    #[serde(flatten)]
    pub run: Run,
}

/// What a run was started with, beside its cards.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunTerms {
    /// The [revision](crate::Spec::revision) of the job's terms.
    pub revision: u32,
    pub preemptible: bool,
    /// The processors that the job is pinned to, if any.
    pub cpus: Vec<usize>,
    pub memory_mb: Option<u64>,
    /// `GPUDIBS_PORT`
    pub port: Option<u16>,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub host: String,
    /// On Slurm, only their indices are known for the nodes after the first.
    pub gpus: Vec<GivenGpu>,
}

/// A run as `claim.json` has it.
#[derive(Serialize, Deserialize)]
struct RunRecord {
    host: String,
    gpus: Vec<GivenGpu>,
    holder: Holder,
    helper: String,
    started_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    slurm: Option<SlurmRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unshared: Option<Box<Unshared>>,
    #[serde(default)]
    terms: Option<Box<RunTerms>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    nodes: Vec<NodeRun>,
}

#[derive(Serialize, Deserialize)]
struct SlurmRecord {
    slurm_job_id: String,
    /// The names of all nodes, the first included.
    nodes: Vec<String>,
    /// The indices of each node's GPUs, where Slurm has told them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    gpu_indices: Vec<Vec<u32>>,
}

impl From<RunRecord> for Run {
    fn from(record: RunRecord) -> Run {
        let RunRecord { host, gpus, holder, helper, started_at, slurm, unshared, terms, nodes } = record;
        let run = Run { started_at, unshared, terms, ..Run::new(Node { host, gpus }, holder, helper) };
        match slurm {
            Some(SlurmRecord { slurm_job_id, nodes, gpu_indices }) => {
                let indices = gpu_indices.into_iter().chain(std::iter::repeat(Vec::new()));
                run.in_slurm(slurm_job_id, nodes.into_iter().zip(indices).collect())
            }
            None => run.with_node_runs(nodes),
        }
    }
}

impl From<Run> for RunRecord {
    fn from(run: Run) -> RunRecord {
        let Node { host, gpus } = run.nodes[0].clone();
        let indices = |node: &Node| node.gpus.iter().map(|gpu| gpu.index).collect();
        let slurm = run.slurm_job_id.clone().map(|slurm_job_id| SlurmRecord {
            slurm_job_id,
            nodes: run.hosts().map(String::from).collect(),
            gpu_indices: run.nodes.iter().filter(|_| run.nodes.len() > 1).map(indices).collect(),
        });
        let Run { holder, helper, started_at, unshared, terms, node_runs, .. } = run;
        RunRecord { host, gpus, holder, helper, started_at, slurm, unshared, terms, nodes: node_runs }
    }
}

/// Where it runs on a host without the shared disk, by that host's paths.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unshared {
    pub remote_root: OsText,
    pub workdir: OsText,
}

impl Run {
    /// A run on one node, which starts now.
    pub fn new(node: Node, holder: Holder, helper: String) -> Run {
        Run {
            nodes: vec![node],
            holder,
            helper,
            started_at: Timestamp::now(),
            slurm_job_id: None,
            unshared: None,
            terms: Some(Box::default()),
            node_runs: Vec::new(),
        }
    }

    /// `hosts` are all nodes of the Slurm job, each with the indices of its GPUs. A node without any is taken to have the
    /// same as the first.
    pub fn in_slurm(mut self, slurm_job_id: String, hosts: Vec<(String, Vec<u32>)>) -> Run {
        let first = self.nodes[0].clone();
        for (host, indices) in hosts.into_iter().filter(|(host, _)| *host != first.host) {
            let gpu = |(at, like): (usize, &GivenGpu)| {
                let index = indices.get(at).copied().unwrap_or(like.index);
                GivenGpu {
                    index,
                    ..GivenGpu::of(&Gpu { uuid: format!("unknown-{index}"), ..Gpu::default() })
                }
            };
            self.nodes.push(Node { host, gpus: first.gpus.iter().enumerate().map(gpu).collect() });
        }
        Run { slurm_job_id: Some(slurm_job_id), ..self }
    }

    /// This run of the first node, as the run of all. `node_runs` include the first.
    pub fn with_node_runs(mut self, node_runs: Vec<NodeRun>) -> Run {
        self.nodes.extend(node_runs.iter().skip(1).map(|node| node.run.nodes[0].clone()));
        Run { node_runs, ..self }
    }

    pub fn spans_hosts(&self) -> bool {
        !self.node_runs.is_empty()
    }

    pub fn node_runs(&self) -> &[NodeRun] {
        &self.node_runs
    }

    /// What each of its supervisors runs, by rank. A run has one supervisor, unless it spans hosts.
    pub fn parts(&self) -> Vec<&Run> {
        if self.spans_hosts() { self.node_runs.iter().map(|node| &node.run).collect() } else { vec![self] }
    }

    /// The GPUs of all nodes.
    pub fn all_gpus(&self) -> impl Iterator<Item = &GivenGpu> {
        self.nodes.iter().flat_map(|node| &node.gpus)
    }

    pub fn revision(&self) -> u32 {
        self.terms.as_ref().map_or(0, |terms| terms.revision)
    }

    /// `GPUDIBS_PORT` on the first node. An earlier release recorded none.
    pub fn port(&self) -> Option<u16> {
        self.terms.as_ref()?.port
    }

    pub fn is_preemptible(&self) -> bool {
        self.terms.as_ref().is_some_and(|terms| terms.preemptible)
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn hosts(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().map(|node| node.host.as_str())
    }

    /// The host of the first node.
    pub fn host(&self) -> &str {
        &self.nodes[0].host
    }

    /// The GPUs of the first node.
    pub fn gpus(&self) -> &[GivenGpu] {
        &self.nodes[0].gpus
    }

    /// The indices of the GPUs, such as `0,1`.
    pub fn indices(&self) -> String {
        self.gpus().iter().map(|gpu| gpu.index.to_string()).collect::<Vec<_>>().join(",")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GivenGpu {
    pub index: u32,
    pub uuid: String,
    pub model: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_total_mb: Option<u64>,
    /// The card's free memory when the run started.
    pub memory_free_mb: Option<u64>,
}

impl GivenGpu {
    pub fn of(gpu: &Gpu) -> GivenGpu {
        GivenGpu {
            index: gpu.index,
            uuid: gpu.uuid.clone(),
            model: gpu.model().into(),
            memory_total_mb: gpu.memory_total_mb,
            memory_free_mb: gpu.memory_free_mb,
        }
    }
}
