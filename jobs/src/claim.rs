//! `claim.json`: who has claimed an attempt, either to run it or to end it before it starts.

use gpudibs_locks::Holder;
use gpudibs_policy::Gpu;
use gpudibs_pool::{OsText, Timestamp};
use serde::{Deserialize, Serialize};

use crate::End;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub token: String,
    #[serde(flatten)]
    pub by: Claimant,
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
    /// `None` for a run of an earlier release, whose supervisor takes no [requests](crate::Request).
    pub terms: Option<Box<RunTerms>>,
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
}

#[derive(Clone, Debug)]
pub struct Node {
    pub host: String,
    /// On Slurm these are known only for the first node. Each other node has as many.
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
}

#[derive(Serialize, Deserialize)]
struct SlurmRecord {
    slurm_job_id: String,
    /// The names of all nodes, the first included.
    nodes: Vec<String>,
}

impl From<RunRecord> for Run {
    fn from(RunRecord { host, gpus, holder, helper, started_at, slurm, unshared, terms }: RunRecord) -> Run {
        let run = Run { started_at, unshared, terms, ..Run::new(Node { host, gpus }, holder, helper) };
        match slurm {
            Some(SlurmRecord { slurm_job_id, nodes }) => run.in_slurm(slurm_job_id, nodes),
            None => run,
        }
    }
}

impl From<Run> for RunRecord {
    fn from(run: Run) -> RunRecord {
        let (Node { host, gpus }, nodes) = (run.nodes[0].clone(), run.hosts().map(String::from).collect());
        let Run { holder, helper, started_at, slurm_job_id, unshared, terms, .. } = run;
        let slurm = slurm_job_id.map(|slurm_job_id| SlurmRecord { slurm_job_id, nodes });
        RunRecord { host, gpus, holder, helper, started_at, slurm, unshared, terms }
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
        }
    }

    /// `hosts` are all nodes of the Slurm job.
    pub fn in_slurm(mut self, slurm_job_id: String, hosts: Vec<String>) -> Run {
        let others = Vec::from_iter(hosts.into_iter().filter(|host| host != self.host()));
        self.nodes.extend(others.into_iter().map(|host| Node { host, gpus: Vec::new() }));
        Run { slurm_job_id: Some(slurm_job_id), ..self }
    }

    pub fn revision(&self) -> u32 {
        self.terms.as_ref().map_or(0, |terms| terms.revision)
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
