//! `pool.toml` and `hosts.txt`: what the owner typed, and the settings that follow from it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use gpudibs_policy::{Rules, SharingRules, Strategy};
use serde::{Deserialize, Deserializer, de};

use crate::record::FORMAT_VERSION;
use crate::{Host, Result, Transport, duration, hosts, toml_file};

const KEYS: &[&str] = &[
    "version",
    "shared_roots",
    "transport",
    "ssh",
    "ssh.command",
    "ssh.connect_timeout",
    "ssh.host_keys",
    "ssh.keep_warm",
    "probe",
    "probe.command",
    "probe.timeout",
    "probe.interval",
    "select",
    "select.min_free_mem_gb",
    "select.max_used_mem_mb",
    "select.max_util",
    "select.tiers_mb",
    "select.strategy",
    "jobs",
    "jobs.kill_grace",
    "jobs.conda",
    "jobs.idle_after",
    "jobs.retry_delay",
    "jobs.on_end_timeout",
    "limits",
    "limits.gpus_per_user",
    "limits.default_time",
    "limits.max_time",
    "limits.snapshot_mb",
    "sharing",
    "sharing.reserve_gb",
    "sharing.jobs_per_gpu",
    "sharing.drain_after",
    "bookings",
    "bookings.assumed_time",
    "bookings.max_length",
    "bookings.per_user",
    "bookings.lapse_after",
    "allocator",
    "allocator.command",
    "allocator.timeout",
    "allocator.weight",
    "backend",
    "slurm",
    "slurm.partition",
    "slurm.qos",
    "slurm.account",
    "slurm.cpus",
    "slurm.mem",
    "slurm.options",
    "slurm.template",
    "slurm.array_size",
    "slurm.interval",
    "slurm.timeout",
    "hosts",
    "hosts.name",
    "hosts.ssh_alias",
    "hosts.transport",
    "hosts.enabled",
    "hosts.note",
    "hosts.exclude_gpus",
];

#[derive(Clone, Debug)]
pub struct Settings {
    pub hosts: Vec<Host>,
    pub shared_roots: Vec<PathBuf>,
    pub transport: Transport,
    pub ssh: SshSettings,
    pub probe: ProbeSettings,
    pub select: Rules,
    pub jobs: JobSettings,
    pub limits: Limits,
    pub backend: Backend,
    pub slurm: SlurmSettings,
    pub bookings: BookingSettings,
    pub allocator: Option<Allocator>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, expecting = "a table")]
pub struct SshSettings {
    #[serde(deserialize_with = "program")]
    pub command: Vec<String>,
    #[serde(deserialize_with = "limit")]
    pub connect_timeout: Duration,
    pub host_keys: HostKeys,
    /// How long an unused connection stays open; zero keeps none.
    #[serde(deserialize_with = "length")]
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

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HostKeys {
    AcceptNew,
    Strict,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, expecting = "a table")]
pub struct ProbeSettings {
    pub command: Option<String>,
    #[serde(deserialize_with = "limit")]
    pub timeout: Duration,
    /// Between two samples of a running job's cards.
    #[serde(deserialize_with = "limit")]
    pub interval: Duration,
}

impl Default for ProbeSettings {
    fn default() -> Self {
        ProbeSettings { command: None, timeout: Duration::from_secs(30), interval: Duration::from_secs(30) }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, expecting = "a table")]
pub struct JobSettings {
    #[serde(deserialize_with = "length")]
    pub kill_grace: Duration,
    /// The conda, mamba or micromamba program, where the search would miss it.
    pub conda: Option<PathBuf>,
    /// The pause before the first automatic retry. It doubles with each further one.
    #[serde(deserialize_with = "length")]
    pub retry_delay: Duration,
    #[serde(deserialize_with = "limit")]
    pub on_end_timeout: Duration,
    /// How long a job may hold a card idle before it is flagged.
    #[serde(deserialize_with = "limit")]
    pub idle_after: Duration,
}

impl Default for JobSettings {
    fn default() -> Self {
        JobSettings {
            kill_grace: Duration::from_secs(35),
            conda: None,
            retry_delay: Duration::from_secs(5),
            on_end_timeout: Duration::from_secs(60),
            idle_after: Duration::from_secs(1800),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, expecting = "a table")]
pub struct Limits {
    #[serde(deserialize_with = "at_least_one")]
    pub gpus_per_user: Option<u32>,
    #[serde(deserialize_with = "some_limit")]
    pub default_time: Option<Duration>,
    #[serde(deserialize_with = "some_limit")]
    pub max_time: Option<Duration>,
    snapshot_mb: Option<u64>,
}

impl Limits {
    pub fn snapshot_mb(&self) -> u64 {
        self.snapshot_mb.unwrap_or(500)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, expecting = "a table")]
pub struct BookingSettings {
    #[serde(deserialize_with = "some_limit")]
    assumed_time: Option<Duration>,
    #[serde(deserialize_with = "some_limit")]
    pub max_length: Option<Duration>,
    #[serde(deserialize_with = "at_least_one")]
    pub per_user: Option<u32>,
    /// A booking is over once its cards have stood unused for this long.
    #[serde(deserialize_with = "some_limit")]
    pub lapse_after: Option<Duration>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(expecting = "a table with a command")]
pub struct Allocator {
    #[serde(deserialize_with = "program")]
    pub command: Vec<String>,
    #[serde(default = "two_seconds", deserialize_with = "limit")]
    pub timeout: Duration,
    /// How far its order counts against the built-in one, from 0 to 1.
    #[serde(default = "one", deserialize_with = "fraction")]
    pub weight: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    #[default]
    Ssh,
    Slurm,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, expecting = "a table")]
pub struct SlurmSettings {
    pub partition: Option<String>,
    pub qos: Option<String>,
    pub account: Option<String>,
    #[serde(deserialize_with = "at_least_one")]
    pub cpus: Option<u32>,
    pub mem: Option<String>,
    pub options: Vec<String>,
    pub template: Option<PathBuf>,
    /// Where a site allows fewer tasks than its configuration shows.
    #[serde(deserialize_with = "at_least_one")]
    pub array_size: Option<u32>,
    /// Between two calls of `squeue` for one user.
    #[serde(deserialize_with = "limit")]
    pub interval: Duration,
    #[serde(deserialize_with = "limit")]
    pub timeout: Duration,
}

impl Default for SlurmSettings {
    fn default() -> Self {
        let (partition, qos, account, cpus, mem, options, template, array_size) = Default::default();
        let (interval, timeout) = (Duration::from_secs(10), Duration::from_secs(60));
        SlurmSettings { partition, qos, account, cpus, mem, options, template, array_size, interval, timeout }
    }
}

fn two_seconds() -> Duration {
    Duration::from_secs(2)
}

fn one() -> f64 {
    1.0
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a table")]
struct TypedSharing {
    #[serde(deserialize_with = "gigabytes")]
    reserve_gb: Option<u64>,
    #[serde(deserialize_with = "sharers")]
    jobs_per_gpu: Option<u32>,
    #[serde(deserialize_with = "some_limit")]
    drain_after: Option<Duration>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Typed {
    #[serde(rename = "version", deserialize_with = "version")]
    _version: (),
    #[serde(deserialize_with = "absolute_paths")]
    shared_roots: Vec<PathBuf>,
    transport: Transport,
    ssh: SshSettings,
    probe: ProbeSettings,
    select: TypedSelect,
    jobs: JobSettings,
    #[serde(deserialize_with = "consistent")]
    limits: Limits,
    backend: Backend,
    slurm: SlurmSettings,
    sharing: TypedSharing,
    bookings: BookingSettings,
    allocator: Option<Allocator>,
    hosts: Vec<TypedHost>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a table")]
struct TypedSelect {
    #[serde(deserialize_with = "gigabytes")]
    min_free_mem_gb: Option<u64>,
    max_used_mem_mb: Option<u64>,
    #[serde(deserialize_with = "percentage")]
    max_util: Option<u64>,
    tiers_mb: Option<Vec<u64>>,
    strategy: Option<Strategy>,
}

#[derive(Deserialize)]
#[serde(expecting = "a [[hosts]] table with a name")]
struct TypedHost {
    #[serde(deserialize_with = "host_names")]
    name: Vec<String>,
    #[serde(default, deserialize_with = "destination")]
    ssh_alias: Option<String>,
    transport: Option<Transport>,
    enabled: Option<bool>,
    note: Option<String>,
    exclude_gpus: Option<Vec<u32>>,
}

impl Settings {
    /// The most jobs that a pool can let share a card.
    pub const MOST_SHARERS: u32 = 64;

    /// From the texts of the two files in the pool at `root`.
    pub fn parse(root: &Path, pool_toml: &str, hosts_txt: &str) -> Result<Settings> {
        let (typed, warnings): (Typed, _) = toml_file::parse(pool_toml, &root.join("pool.toml"), KEYS)?;
        let listed = hosts::parse_list(hosts_txt, &root.join("hosts.txt"))?;
        let mut hosts: Vec<Host> = listed.iter().map(|name| Host::new(name, typed.transport)).collect();
        for detail in &typed.hosts {
            for name in &detail.name {
                let at = hosts.iter().position(|host| host.name == *name).unwrap_or_else(|| {
                    hosts.push(Host::new(name, typed.transport));
                    hosts.len() - 1
                });
                detail.apply(&mut hosts[at]);
            }
        }
        let (select, default) = (typed.select, Rules::default());
        Ok(Settings {
            hosts,
            shared_roots: typed.shared_roots,
            transport: typed.transport,
            ssh: typed.ssh,
            probe: typed.probe,
            select: Rules {
                min_free_mem_mb: select.min_free_mem_gb,
                max_used_mem_mb: select.max_used_mem_mb.unwrap_or(default.max_used_mem_mb),
                max_util: select.max_util.unwrap_or(default.max_util),
                tiers_mb: select.tiers_mb.unwrap_or(default.tiers_mb),
                strategy: select.strategy.unwrap_or(default.strategy),
                sharing: SharingRules {
                    reserve_mb: typed.sharing.reserve_gb.unwrap_or(default.sharing.reserve_mb),
                    jobs_per_gpu: typed.sharing.jobs_per_gpu.unwrap_or(default.sharing.jobs_per_gpu),
                    drain_after: typed.sharing.drain_after.unwrap_or(default.sharing.drain_after),
                },
                assumed_time: typed.bookings.assumed_time.unwrap_or(default.assumed_time),
            },
            jobs: typed.jobs,
            limits: typed.limits,
            backend: typed.backend,
            slurm: typed.slurm,
            bookings: typed.bookings,
            allocator: typed.allocator,
            warnings,
        })
    }

    /// The host of that name. One that has left the list is disabled, so that its jobs can still
    /// be reached.
    pub fn host(&self, name: &str) -> Host {
        let listed = self.hosts.iter().find(|host| host.name == name).cloned();
        listed.unwrap_or_else(|| Host { enabled: false, ..Host::new(name, self.transport) })
    }
}

impl TypedHost {
    fn apply(&self, host: &mut Host) {
        if let Some(alias) = &self.ssh_alias {
            host.destination = alias.clone();
        }
        if host.name != "localhost" {
            host.transport = self.transport.unwrap_or(host.transport);
        }
        host.enabled = self.enabled.unwrap_or(host.enabled);
        host.note = self.note.clone().or(host.note.take());
        host.exclude_gpus.extend(self.exclude_gpus.iter().flatten());
    }
}

/// Checks a value while it is being read, so that the error knows its line.
fn checked<'de, D: Deserializer<'de>, Raw: Deserialize<'de>, T>(
    input: D,
    check: impl FnOnce(Raw) -> Result<T, String>,
) -> Result<T, D::Error> {
    check(Raw::deserialize(input)?).map_err(de::Error::custom)
}

/// A bare number gets the same advice as it does in quotes.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a length of time in quotes, such as \"10s\"")]
enum Length {
    Text(String),
    Number(u64),
}

impl Length {
    fn text(self) -> String {
        match self {
            Length::Text(text) => text,
            Length::Number(number) => number.to_string(),
        }
    }
}

fn length<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    checked(input, |length: Length| duration::parse(&length.text()))
}

fn limit<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    checked(input, |length: Length| duration::parse_positive(&length.text()))
}

fn some_limit<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    limit(input).map(Some)
}

fn at_least_one<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    checked(input, |number: u32| {
        if number > 0 {
            Ok(Some(number))
        } else {
            Err("it must be at least 1; leave it out for no limit".into())
        }
    })
}

fn sharers<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    checked(input, |number: u32| match number {
        1..=Settings::MOST_SHARERS => Ok(Some(number)),
        _ => Err(format!("it must be from 1 to {}", Settings::MOST_SHARERS)),
    })
}

fn fraction<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    checked(input, |number: f64| match number {
        0.0..=1.0 => Ok(number),
        _ => Err(format!("{number} is not from 0 to 1")),
    })
}

fn consistent<'de, D: Deserializer<'de>>(input: D) -> Result<Limits, D::Error> {
    checked(input, |limits: Limits| match limits.default_time.zip(limits.max_time) {
        Some((default, most)) if default > most => Err("default_time is longer than max_time".into()),
        _ => Ok(limits),
    })
}

fn version<'de, D: Deserializer<'de>>(input: D) -> Result<(), D::Error> {
    checked(input, |version: u64| match version {
        FORMAT_VERSION => Ok(()),
        _ => Err(format!("this release of gpudibs reads version {FORMAT_VERSION}, not {version}")),
    })
}

fn program<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    checked(input, |words: Vec<String>| match words.first() {
        Some(program) if !program.is_empty() => Ok(words),
        _ => Err("the command must name a program, as in [\"ssh\"]".into()),
    })
}

fn absolute_paths<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<PathBuf>, D::Error> {
    checked(input, |paths: Vec<PathBuf>| match paths.iter().find(|path| path.is_relative()) {
        Some(path) => Err(format!("`{}` must start with /", path.display())),
        None => Ok(paths),
    })
}

fn gigabytes<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    checked(input, |gb: f64| gpudibs_policy::megabytes_in(gb).map(Some))
}

fn percentage<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    checked(input, |percent: i64| match percent {
        0..=100 => Ok(Some(percent as u64)),
        _ => Err(format!("{percent} is not a percentage from 0 to 100")),
    })
}

fn host_names<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    checked(input, |pattern: String| hosts::expand(pattern.trim()))
}

fn destination<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    checked(input, |name: String| hosts::check_name(name.trim()).map(|()| Some(name.trim().into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(pool_toml: &str) -> Result<Settings> {
        Settings::parse(Path::new("/p"), pool_toml, "a\nlocalhost\n")
    }

    #[test]
    fn host_tables_add_hosts_and_detail() {
        let text = "[[hosts]]\nname = 'a'\nssh_alias = 'a.lab'\nexclude_gpus = [1]\n[[hosts]]\nname = 'b[1-2]'\nenabled = false";
        let hosts = parse(text).unwrap().hosts;
        let summary: Vec<_> =
            hosts.iter().map(|host| (host.destination.as_str(), host.transport, host.enabled)).collect();
        use Transport::{Local, Ssh};
        assert_eq!(
            summary,
            [("a.lab", Ssh, true), ("localhost", Local, true), ("b1", Ssh, false), ("b2", Ssh, false)]
        );
        assert_eq!(hosts[0].exclude_gpus, [1]);
    }

    #[test]
    fn an_unknown_key_names_the_nearest_known_one() {
        let warnings =
            parse("kill_grace = '1s'\n[select]\nmax_utl = 5\n[[hosts]]\nname = 'a'\nenabeld = true")
                .unwrap()
                .warnings;
        for (key, nearest) in [
            ("kill_grace", "jobs.kill_grace"),
            ("select.max_utl", "select.max_util"),
            ("hosts.enabeld", "hosts.enabled"),
        ] {
            let expected = format!("/p/pool.toml: unknown key `{key}`; did you mean `{nearest}`?");
            assert!(warnings.contains(&expected), "{warnings:?}");
        }
    }

    #[test]
    fn a_wrong_value_names_its_line_and_cause() {
        let cases = [
            ("[jobs]\nkill_grace = 35", "35 is unclear"),
            ("[select]\nmax_util = 101", "percentage"),
            ("[select]\nmin_free_mem_gb = -1", "gigabytes"),
            ("[select]\nstrategy = 'best'", "`capacity`"),
            ("[ssh]\ncommand = []", "must name a program"),
            ("[probe]\ntimeout = '0s'", "longer than zero"),
            ("[[hosts]]\nname = '-x'", "starts with `-`"),
            ("\nshared_roots = ['nfs']", "must start with /"),
            ("\nversion = 2", "reads version 1"),
            ("[limits]\ngpus_per_user = 0", "at least 1"),
            ("\n[limits]\ndefault_time = '2h'\nmax_time = '1h'", "longer than max_time"),
            ("\n[probe", "expected `]`"),
        ];
        for (text, cause) in cases {
            let message = parse(text).unwrap_err().to_string();
            assert!(message.starts_with("/p/pool.toml, line 2: ") && message.contains(cause), "{message}");
        }
    }
}
