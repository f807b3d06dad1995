//! What a job with `--script` keeps of its `#SBATCH` lines, beside the options that they have become.

use gpudibs_pool::{OsText, random_hex};
use serde::{Deserialize, Serialize};

/// The sweep's key that holds the index of an array's task.
pub const ARRAY_KEY: &str = "task";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SlurmScript {
    /// The folder of the submit, where that is not the workdir.
    pub submit_dir: Option<OsText>,
    /// The files that get a copy of the job's output, with Slurm's placeholders such as `%j`.
    pub output: Option<String>,
    pub error: Option<String>,
    /// `--open-mode=append`
    pub appends: bool,
    /// How many copies of a command `srun` starts on each node, if the script says.
    pub tasks_per_node: Option<u32>,
    pub gpus_per_task: Option<u32>,
    /// What the script asks for, even if the job is then given no processors of its own.
    pub cpus_per_task: Option<u32>,
    pub array: Option<TaskArray>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskArray {
    /// The same for all its tasks.
    pub id: u32,
    pub count: u32,
    pub min: u32,
    pub max: u32,
    pub step: u32,
}

impl TaskArray {
    /// A new array. `None` if it has no task.
    pub fn of(indices: &[u32], step: u32) -> Option<TaskArray> {
        let (min, max) = (*indices.iter().min()?, *indices.iter().max()?);
        Some(TaskArray { id: job_number(&random_hex()), count: indices.len() as u32, min, max, step })
    }
}

impl SlurmScript {
    /// The script runs once on the first node, and has these on each for `srun` to use.
    pub fn tasks(&self) -> u32 {
        self.tasks_per_node.unwrap_or(1).max(1)
    }
}

/// A number that stands in for one of Slurm's job ids. Scripts make seeds and ports of those, so it fits in 31 bits.
pub fn job_number(hex: &str) -> u32 {
    hex.get(..8).and_then(|hex| u32::from_str_radix(hex, 16).ok()).unwrap_or_default() >> 1
}
