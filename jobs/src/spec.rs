//! `job.json`: what was asked, by whom and from where.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpudibs_locks::{Life, Machine, ProcessId};
use gpudibs_policy::{Needs, parse_size};
use gpudibs_pool::{OsText, Pool, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    AttemptId, Dependency, DependencyList, JobId, Membership, ProcessLimits, SlurmScript, Warning, Workdir,
    files, privacy,
};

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
    /// For `--script`. The command is then the script's path and its arguments, and a copy runs in its place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<Box<SlurmScript>>,
    /// `--key`
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    pub workdir: Workdir,
    pub git_commit: Option<String>,
    pub setup: Option<OsText>,
    pub activation: Option<Activation>,
    pub needs: Needs,
    pub time_limit_ms: Option<u64>,
    /// The job is ended once all its GPUs have been idle for this long.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_timeout_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<Warning>,
    /// How often the job is queued again after its time limit, and how often it has been.
    #[serde(default)]
    pub resumes: u32,
    #[serde(default)]
    pub resumes_used: u32,
    /// Why the last attempt was stopped, if this one follows without a failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requeued_for: Option<String>,
    /// How many [changes](crate::Terms) of its terms have been applied to this copy of `job.json`.
    #[serde(skip)]
    pub revision: u32,
    /// From TERM to KILL, where it is not the pool's `kill_grace`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grace_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input: Option<Input>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limits: Option<Box<ProcessLimits>>,
    /// The command runs on a terminal, for `gpudibs shell`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub interactive: bool,
    /// It was submitted with `--hold`. Whether it is on hold by now is in its ticket.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub submitted_on_hold: bool,
    /// Start from the host's own environment, not the submitter's.
    pub clean_env: bool,
    /// The names of the job's variables. Their values are in the private file `env`.
    pub env_names: Vec<String>,
    pub umask: u32,
    /// The mode of the files that tell what the job runs and what it prints. See [`crate::privacy`].
    #[serde(default = "open_to_everyone")]
    pub file_mode: u32,
    pub priority: i32,
    pub after: Vec<Dependency>,
    /// Further dependencies. [`Spec::dependencies`] has all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after_list: Option<DependencyList>,
    pub retries: u32,
    /// How many automatic retries have led to this attempt.
    pub retries_used: u32,
    /// How many attempts since the last manual one have ended because the driver would not start.
    #[serde(default)]
    pub driver_failures: u32,
    /// The earliest start, from `--at` or the backoff of an automatic retry.
    pub not_before: Option<Timestamp>,
    /// Whether the job has `--on-end` text, which is kept in the private file `env`.
    pub has_on_end: bool,
    pub batch: Option<Membership>,
    /// A sweep's keys, with this job's values.
    pub params: Vec<(String, String)>,
    /// The name of the sweep that the job is part of. A job file's batch may have several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sweep: Option<String>,
    /// Patterns, relative to the workdir, for the job's results.
    pub artifacts: Vec<String>,
    pub snapshot: Option<Snapshot>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slurm: Option<SlurmAsk>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sync: Option<ToSync>,
    /// Only in the copy that a host without the shared disk has: the job's folder for results there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<OsText>,
    /// Also only in that copy: what earlier jobs and attempts have left for the job, which that host cannot work out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inheritance: Option<Box<Inheritance>>,
    pub launcher: Launcher,
}

/// A job's standard input, where that is not simply empty.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// The input is in the private file `env`.
    Given,
    /// Something was piped to `gpudibs run`, and not handed on. A read fails, so that it is not taken for empty.
    Withheld,
}

fn open_to_everyone() -> u32 {
    privacy::EVERYONE
}

/// What a job's dependencies and its earlier attempts have left outside the folder in which it runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inheritance {
    pub files: Vec<LeftFiles>,
    /// The roots of frozen trees on the host without the shared disk that is to run the job.
    pub trees_on_host: Vec<OsText>,
    pub out_of_reach: Vec<OutOfReach>,
    /// Code or settings that changed in the checkout while a dependency ran there. The job keeps its own.
    pub edited: Vec<OsText>,
    /// A copy of the job's own folder for results, as its last attempt left it.
    pub output: Option<LeftFiles>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeftFiles {
    pub folder: OsText,
    /// What that folder stands for, relative to the code's root.
    pub inside: OsText,
    pub names: Vec<OsText>,
    /// They are artifacts of a dependency.
    pub are_declared: bool,
}

/// Files that lie on another host, named from the code's root.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutOfReach {
    /// `host:path`
    pub place: String,
    pub names: Vec<OsText>,
}

/// What goes along to a host without the shared disk. A job has it if its pool has such a host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ToSync {
    /// Identifies the push. The jobs of one command share it, and so get the same code.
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
    /// No other job runs in the copy, so what is written there is this job's.
    #[serde(default)]
    pub is_exclusive: bool,
    /// The attempt for which `retry --resnapshot` has made the copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since_attempt: Option<u32>,
}

impl Snapshot {
    /// Where the copy has what an absolute path names in the original. `None` if it lacks that, or only links to it.
    pub fn counterpart(&self, path: &Path) -> Option<PathBuf> {
        let (original, copy) = (self.original.as_path(), self.copy.as_path());
        let real_copy = copy.canonicalize().ok().filter(|_| path.is_absolute())?;
        let copied = |inside: &Path| {
            let there: PathBuf = copy.join(inside).components().collect();
            there.canonicalize().ok()?.starts_with(&real_copy).then_some(there)
        };
        let through_links =
            || copied(path.canonicalize().ok()?.strip_prefix(original.canonicalize().ok()?).ok()?);
        path.strip_prefix(original).ok().and_then(copied).or_else(through_links)
    }
}

impl Spec {
    /// Whether the attempt's launcher is dead, or has had longer than [`Launcher::PATIENCE`] to start it.
    pub fn is_abandoned(&self) -> bool {
        self.launcher.life() == Life::Dead || self.created_at.age() > Launcher::PATIENCE
    }

    /// The folder in which the command runs.
    pub fn run_dir(&self) -> &OsText {
        self.snapshot.as_ref().map_or(&self.workdir.path, |snapshot| &snapshot.workdir)
    }

    /// The first of the attempts that run the same snapshot as this one.
    pub fn first_with_this_code(&self) -> u32 {
        self.snapshot.as_ref().and_then(|snapshot| snapshot.since_attempt).unwrap_or(1)
    }

    /// `GPUDIBS_OUTPUT`, given the path of `jobs/`.
    pub fn output_dir(&self, jobs: &Path) -> PathBuf {
        let in_first_attempt = || jobs.join(self.job_id.as_str()).join(files::OUTPUT);
        self.output.as_ref().map_or_else(in_first_attempt, |path| path.as_path().into())
    }

    pub fn is_private(&self) -> bool {
        self.file_mode != privacy::EVERYONE
    }

    /// What other users may know of any job: its name, its needs and its times.
    pub fn redacted(&self) -> Spec {
        Spec {
            command: Command::Argv(Vec::new()),
            workdir: Workdir::unidentified(OsText::new("")),
            script: self.script.as_ref().map(|_| Box::default()),
            key: None,
            git_commit: None,
            setup: None,
            activation: None,
            limits: None,
            env_names: Vec::new(),
            params: Vec::new(),
            artifacts: Vec::new(),
            snapshot: None,
            slurm: self.slurm.as_ref().map(SlurmAsk::redacted),
            sync: None,
            output: None,
            inheritance: None,
            ..self.clone()
        }
    }

    pub fn id(&self) -> AttemptId {
        self.job_id.attempt(self.attempt)
    }

    pub fn may_retry(&self) -> bool {
        self.retries_used < self.retries
    }

    pub fn may_resume(&self) -> bool {
        self.resumes_used < self.resumes
    }

    /// Whether another attempt may follow without any command of its user. The attempt then keeps its ticket while it
    /// runs, and with that its runners. A job across hosts needs them after any requeue, and to settle a node that dies.
    pub fn may_run_again(&self) -> bool {
        self.may_retry() || self.may_resume() || self.needs.preemptible || self.needs.spans_hosts()
    }

    /// The id of its batch and how many of that may run at once, if that is limited.
    pub fn throttle(&self) -> Option<(String, u32)> {
        self.batch.as_ref().and_then(|batch| Some((batch.id.clone(), batch.max_running?)))
    }

    /// An automatic retry has a backoff in `not_before`. A manual retry does not.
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
            driver_failures: 0,
            resumes_used: 0,
            requeued_for: None,
            revision: 0,
            not_before: None,
            submitted_on_hold: false,
            ..self.clone()
        }
    }

    pub fn grace(&self, pool: &Pool) -> Duration {
        let grace = self.grace_ms.map_or(pool.settings.jobs.kill_grace, Duration::from_millis);
        if self.needs.preemptible { grace.min(pool.settings.limits.preemption_grace()) } else { grace }
    }

    /// The processors that it asks for on each node.
    pub fn cpus(&self) -> Option<u32> {
        self.needs.cpus.or_else(|| self.slurm.as_ref()?.cpus).filter(|&cpus| cpus > 0)
    }

    /// Those, divided among the tasks of its `--script`.
    pub fn cpus_per_task(&self) -> Option<u32> {
        Some((self.cpus()? / self.script.as_ref().map_or(1, |script| script.tasks())).max(1))
    }

    /// The RAM that it asks for on each node.
    pub fn memory_mb(&self) -> Option<u64> {
        self.needs
            .memory_mb
            .or_else(|| parse_size(self.slurm.as_ref()?.mem.as_ref()?).ok())
            .filter(|&mb| mb > 0)
    }

    pub fn node_count(&self) -> u32 {
        self.needs.nodes.or_else(|| self.slurm.as_ref()?.nodes).unwrap_or(1)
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
    /// After this long, an attempt counts as abandoned even if its launcher cannot be proved dead.
    pub const PATIENCE: Duration = Duration::from_secs(600);

    pub fn myself() -> Launcher {
        Launcher { machine: Machine::this().clone(), process: ProcessId::myself() }
    }

    pub fn life(&self) -> Life {
        self.machine.judge(|| self.process.is_gone())
    }
}

/// In `job.json`, with the pool's defaults filled in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SlurmAsk {
    pub partition: Option<String>,
    pub qos: Option<String>,
    pub account: Option<String>,
    /// On each node, as are the memory and the job's GPUs.
    pub cpus: Option<u32>,
    pub mem: Option<String>,
    /// If it is set, even to 1, each node is told its rank.
    pub nodes: Option<u32>,
    pub options: Vec<String>,
    /// The text around the batch script's one command.
    pub template: Option<String>,
}

impl SlurmAsk {
    pub(crate) fn redacted(&self) -> SlurmAsk {
        SlurmAsk { options: Vec::new(), template: None, ..self.clone() }
    }
}
