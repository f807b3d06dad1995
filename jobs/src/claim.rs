//! `claim.json`: whose the attempt is.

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
    /// A supervisor, to run it.
    Run(Run),
    /// Someone who saw to it that it never runs. This claim is the end.
    End(End),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub host: String,
    pub gpus: Vec<GivenGpu>,
    pub holder: Holder,
    /// The file name of the helper that supervises it.
    pub helper: String,
    pub started_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slurm: Option<Box<InSlurm>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unshared: Option<Box<Unshared>>,
}

/// Where it runs on a host without the shared disk, by that host's paths.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unshared {
    pub remote_root: OsText,
    pub workdir: OsText,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InSlurm {
    pub slurm_job_id: String,
    /// Each has as many GPUs as the first, where the supervisor is.
    pub nodes: Vec<String>,
}

impl Run {
    pub fn nodes(&self) -> &[String] {
        self.slurm
            .as_ref()
            .map(|place| &place.nodes[..])
            .filter(|nodes| !nodes.is_empty())
            .unwrap_or(std::slice::from_ref(&self.host))
    }

    /// `0,1`
    pub fn indices(&self) -> String {
        self.gpus.iter().map(|gpu| gpu.index.to_string()).collect::<Vec<_>>().join(",")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GivenGpu {
    pub index: u32,
    pub uuid: String,
    pub model: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_total_mb: Option<u64>,
    /// At the start.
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
