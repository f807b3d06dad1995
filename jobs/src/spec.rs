//! `job.json`: what was asked, by whom and from where.

use std::fmt;
use std::time::Duration;

use gpudibs_locks::{Life, Machine, ProcessId};
use gpudibs_policy::Needs;
use gpudibs_pool::{OsText, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{AttemptId, JobId, Workdir};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub job_id: JobId,
    pub job_name: String,
    pub attempt: u32,
    pub user: String,
    pub created_at: Timestamp,
    pub command: Command,
    pub workdir: Workdir,
    pub git_commit: Option<String>,
    pub setup: Option<OsText>,
    pub activation: Option<Activation>,
    pub needs: Needs,
    pub time_limit_ms: Option<u64>,
    /// Start from the host's own environment, not the submitter's.
    pub clean_env: bool,
    /// The values are in the private file `env`.
    pub env_names: Vec<String>,
    pub umask: u32,
    pub launcher: Launcher,
}

impl Spec {
    pub fn id(&self) -> AttemptId {
        self.job_id.attempt(self.attempt)
    }

    pub fn time_limit(&self) -> Option<Duration> {
        self.time_limit_ms.map(Duration::from_millis)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// A program and its arguments, with no shell.
    Argv(Vec<OsText>),
    /// Text for bash.
    Shell(OsText),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    /// A name, or an absolute prefix.
    Conda(OsText),
    /// The path of an activate script.
    Venv(OsText),
}

impl fmt::Display for Activation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Activation::Conda(name) => write!(f, "conda environment {name}"),
            Activation::Venv(script) => write!(f, "venv {script}"),
        }
    }
}

/// The process that published the attempt, and is to see it started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launcher {
    #[serde(flatten)]
    pub machine: Machine,
    #[serde(flatten)]
    pub process: ProcessId,
}

impl Launcher {
    pub fn myself() -> Launcher {
        Launcher { machine: Machine::this().clone(), process: ProcessId::myself() }
    }

    pub fn life(&self) -> Life {
        self.machine.judge(|| self.process.is_gone())
    }
}
