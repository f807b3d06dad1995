//! `job.json`: what was asked, by whom and from where.

use std::fmt;
use std::time::Duration;

use gpudibs_locks::{Life, Machine, ProcessId};
use gpudibs_policy::Needs;
use gpudibs_pool::{OsText, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{AttemptId, Dependency, JobId, Membership, SlurmAsk, Workdir};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub job_id: JobId,
    pub job_name: String,
    pub attempt: u32,
    pub user: String,
    pub created_at: Timestamp,
    /// When the first attempt was created, which is the job's age in the queue.
    pub submitted_at: Timestamp,
    pub command: Command,
    pub workdir: Workdir,
    pub git_commit: Option<String>,
    pub setup: Option<OsText>,
    pub activation: Option<Activation>,
    pub needs: Needs,
    pub time_limit_ms: Option<u64>,
    /// It is ended once all its GPUs have been idle for this long.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_timeout_ms: Option<u64>,
    /// The command runs on a terminal, for `gpudibs shell`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub interactive: bool,
    /// Start from the host's own environment, not the submitter's.
    pub clean_env: bool,
    /// The values are in the private file `env`.
    pub env_names: Vec<String>,
    pub umask: u32,
    pub priority: i32,
    pub after: Vec<Dependency>,
    pub retries: u32,
    /// How many automatic retries have led to this attempt.
    pub retries_used: u32,
    /// From `--at`, or the brake on an automatic retry.
    pub not_before: Option<Timestamp>,
    /// The text is in the private file `env`.
    pub has_on_end: bool,
    pub batch: Option<Membership>,
    /// A sweep's keys, with this job's values.
    pub params: Vec<(String, String)>,
    /// Patterns, relative to the workdir, for the job's results.
    pub artifacts: Vec<String>,
    pub snapshot: Option<Snapshot>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slurm: Option<SlurmAsk>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sync: Option<ToSync>,
    pub launcher: Launcher,
}

/// What goes along to a host without the shared disk. A job has it if its pool has such a host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ToSync {
    /// The same for the jobs of one command, which so get the same code.
    pub push: String,
    /// The code's root, and the way from there to the workdir.
    pub code_root: OsText,
    pub inside: OsText,
    /// The variables that were given to the job, and not just inherited.
    pub env_names: Vec<String>,
}

/// A copy of the code, in which the job runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub original: OsText,
    pub copy: OsText,
    /// The workdir's counterpart in the copy.
    pub workdir: OsText,
}

impl Spec {
    /// Whether the process that published the attempt will no longer see it started.
    pub fn is_abandoned(&self) -> bool {
        self.launcher.life() == Life::Dead || self.created_at.age() > Launcher::PATIENCE
    }

    /// The folder in which the command runs.
    pub fn run_dir(&self) -> &OsText {
        self.snapshot.as_ref().map_or(&self.workdir.path, |snapshot| &snapshot.workdir)
    }

    pub fn id(&self) -> AttemptId {
        self.job_id.attempt(self.attempt)
    }

    pub fn may_retry(&self) -> bool {
        self.retries_used < self.retries
    }

    /// Only those have a brake.
    pub fn is_automatic_retry(&self) -> bool {
        self.attempt > 1 && self.not_before.is_some()
    }

    /// The same job as another attempt, published now by this process.
    pub fn again(&self, attempt: u32) -> Spec {
        Spec {
            attempt,
            created_at: Timestamp::now(),
            launcher: Launcher::myself(),
            retries_used: 0,
            not_before: None,
            ..self.clone()
        }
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

/// A process that is to see an attempt started: the one that published it, or a runner.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launcher {
    #[serde(flatten)]
    pub machine: Machine,
    #[serde(flatten)]
    pub process: ProcessId,
}

impl Launcher {
    /// After this, one that cannot be proved dead has had its chance.
    pub const PATIENCE: Duration = Duration::from_secs(600);

    pub fn myself() -> Launcher {
        Launcher { machine: Machine::this().clone(), process: ProcessId::myself() }
    }

    pub fn life(&self) -> Life {
        self.machine.judge(|| self.process.is_gone())
    }
}
