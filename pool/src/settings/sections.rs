//! The tables of `pool.toml` that are used as they were typed, with their defaults.

use std::path::PathBuf;
use std::time::Duration;

use gpudibs_policy::Amount;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use super::checks;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, expecting = "a table")]
pub struct SshSettings {
    #[serde(deserialize_with = "checks::program")]
    pub command: Vec<String>,
    #[serde(deserialize_with = "checks::limit")]
    #[schemars(with = "String")]
    pub connect_timeout: Duration,
    pub host_keys: HostKeys,
    /// How long an unused connection stays open; zero keeps none.
    #[serde(deserialize_with = "checks::length")]
    #[schemars(with = "String")]
    pub keep_warm: Duration,
}

impl Default for SshSettings {
    fn default() -> Self {
        SshSettings {
            command: vec!["ssh".into()],
            connect_timeout: Duration::from_secs(10),
            host_keys: HostKeys::AcceptNew,
            keep_warm: Duration::from_secs(600),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum HostKeys {
    AcceptNew,
    Strict,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, expecting = "a table")]
pub struct ProbeSettings {
    pub command: Option<String>,
    #[serde(deserialize_with = "checks::limit")]
    #[schemars(with = "String")]
    pub timeout: Duration,
    /// The time between two samples of a running job's cards.
    #[serde(deserialize_with = "checks::limit")]
    #[schemars(with = "String")]
    pub interval: Duration,
}

impl Default for ProbeSettings {
    fn default() -> Self {
        ProbeSettings { command: None, timeout: Duration::from_secs(30), interval: Duration::from_secs(30) }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, expecting = "a table")]
pub struct JobSettings {
    #[serde(deserialize_with = "checks::length")]
    #[schemars(with = "String")]
    pub kill_grace: Duration,
    /// The conda, mamba or micromamba program, where the search would miss it.
    pub conda: Option<PathBuf>,
    /// The pause before the first automatic retry. It doubles with each further one.
    #[serde(deserialize_with = "checks::length")]
    #[schemars(with = "String")]
    pub retry_delay: Duration,
    #[serde(deserialize_with = "checks::limit")]
    #[schemars(with = "String")]
    pub on_end_timeout: Duration,
    /// How long one host of a job may be silent before the job's other hosts stop.
    #[serde(deserialize_with = "checks::limit")]
    #[schemars(with = "String")]
    pub node_timeout: Duration,
    /// How long a job may hold a card idle before it is flagged.
    #[serde(deserialize_with = "checks::limit")]
    #[schemars(with = "String")]
    pub idle_after: Duration,
}

impl Default for JobSettings {
    fn default() -> Self {
        JobSettings {
            kill_grace: Duration::from_secs(35),
            conda: None,
            retry_delay: Duration::from_secs(5),
            on_end_timeout: Duration::from_secs(60),
            node_timeout: Duration::from_secs(300),
            idle_after: Duration::from_secs(1800),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, expecting = "a table")]
pub struct Limits {
    #[serde(deserialize_with = "checks::at_least_one")]
    pub gpus_per_user: Option<u32>,
    #[serde(deserialize_with = "checks::some_limit")]
    #[schemars(with = "String")]
    pub default_time: Option<Duration>,
    #[serde(deserialize_with = "checks::some_limit")]
    #[schemars(with = "String")]
    pub max_time: Option<Duration>,
    #[serde(deserialize_with = "checks::some_limit")]
    #[schemars(with = "String")]
    max_grace: Option<Duration>,
    snapshot_mb: Option<u64>,
    #[serde(deserialize_with = "checks::some_limit")]
    #[schemars(with = "String")]
    preemption_grace: Option<Duration>,
    #[serde(deserialize_with = "checks::at_least_one")]
    default_cpus_per_gpu: Option<u32>,
    #[serde(deserialize_with = "checks::size")]
    #[schemars(with = "String")]
    default_mem_per_gpu: Option<u64>,
}

impl Limits {
    /// The most that `--grace` may ask for.
    pub fn max_grace(&self) -> Duration {
        self.max_grace.unwrap_or(Duration::from_secs(600))
    }

    /// The longest that a pre-emptible job may take to give way.
    pub fn preemption_grace(&self) -> Duration {
        self.preemption_grace.unwrap_or(Duration::from_secs(60))
    }

    pub(super) fn default_per_gpu(&self) -> Amount {
        Amount {
            cpus: self.default_cpus_per_gpu.unwrap_or(0),
            memory_mb: self.default_mem_per_gpu.unwrap_or(0),
        }
    }

    pub fn snapshot_mb(&self) -> u64 {
        self.snapshot_mb.unwrap_or(500)
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, expecting = "a table")]
pub struct BookingSettings {
    #[serde(deserialize_with = "checks::some_limit")]
    #[schemars(with = "String")]
    pub(super) assumed_time: Option<Duration>,
    #[serde(deserialize_with = "checks::some_limit")]
    #[schemars(with = "String")]
    pub max_length: Option<Duration>,
    #[serde(deserialize_with = "checks::at_least_one")]
    pub per_user: Option<u32>,
    /// A booking is over once its cards have stood unused for this long.
    #[serde(deserialize_with = "checks::some_limit")]
    #[schemars(with = "String")]
    pub lapse_after: Option<Duration>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(expecting = "a table with a command")]
pub struct Allocator {
    #[serde(deserialize_with = "checks::program")]
    pub command: Vec<String>,
    #[serde(default = "two_seconds", deserialize_with = "checks::limit")]
    #[schemars(with = "String")]
    pub timeout: Duration,
    /// How far the allocator's order counts against the built-in one, from 0 to 1.
    #[serde(default = "one", deserialize_with = "checks::fraction")]
    pub weight: f64,
}

/// Settings for the code that is sent to a host without the shared disk.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, expecting = "a table")]
pub struct SyncSettings {
    /// Patterns as in .gitignore.
    pub exclude: Vec<String>,
    /// Likewise, for files that are sent although they are ignored, or look like secrets.
    pub include: Vec<String>,
    pub max_mb: u64,
}

impl Default for SyncSettings {
    fn default() -> Self {
        SyncSettings { exclude: Vec::new(), include: Vec::new(), max_mb: 2000 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    #[default]
    Ssh,
    Slurm,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, expecting = "a table")]
pub struct SlurmSettings {
    pub partition: Option<String>,
    pub qos: Option<String>,
    /// What `--preemptible` asks for in place of `qos`.
    pub preemptible_qos: Option<String>,
    pub account: Option<String>,
    #[serde(deserialize_with = "checks::at_least_one")]
    pub cpus: Option<u32>,
    pub mem: Option<String>,
    pub options: Vec<String>,
    pub template: Option<PathBuf>,
    /// Where a site allows fewer tasks than its configuration shows.
    #[serde(deserialize_with = "checks::at_least_one")]
    pub array_size: Option<u32>,
    /// The time between two calls of `squeue` for one user.
    #[serde(deserialize_with = "checks::limit")]
    #[schemars(with = "String")]
    pub interval: Duration,
    #[serde(deserialize_with = "checks::limit")]
    #[schemars(with = "String")]
    pub timeout: Duration,
}

impl Default for SlurmSettings {
    fn default() -> Self {
        let (partition, qos, account, cpus, mem, options, template, array_size) = Default::default();
        let preemptible_qos = None;
        let (interval, timeout) = (Duration::from_secs(10), Duration::from_secs(60));
        SlurmSettings {
            partition,
            qos,
            preemptible_qos,
            account,
            cpus,
            mem,
            options,
            template,
            array_size,
            interval,
            timeout,
        }
    }
}

fn two_seconds() -> Duration {
    Duration::from_secs(2)
}

fn one() -> f64 {
    1.0
}

pub(super) fn consistent_limits<'de, D: Deserializer<'de>>(input: D) -> Result<Limits, D::Error> {
    checks::checked(input, |limits: Limits| match limits.default_time.zip(limits.max_time) {
        Some((default, most)) if default > most => Err("default_time is longer than max_time".into()),
        _ => Ok(limits),
    })
}
