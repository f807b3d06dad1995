//! `pool.toml` and `hosts.txt`: what the owner typed, and the settings that follow from it.

mod checks;
mod keys;
mod near_misses;
mod sections;

use std::path::{Path, PathBuf};
use std::time::Duration;

use gpudibs_policy::{Rules, SharingRules, Strategy, Vendor};
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::Deserialize;

use self::keys::KEYS;
pub use self::sections::*;
use crate::{Error, Host, Result, Transport, hosts, toml_file};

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
    pub backend: BackendKind,
    pub slurm: SlurmSettings,
    pub bookings: BookingSettings,
    pub allocator: Option<Allocator>,
    pub sync: SyncSettings,
    pub warnings: Vec<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, expecting = "a table")]
struct TypedSharing {
    #[serde(deserialize_with = "checks::gigabytes")]
    #[schemars(with = "f64")]
    reserve_gb: Option<u64>,
    #[serde(deserialize_with = "checks::sharers")]
    jobs_per_gpu: Option<u32>,
    #[serde(deserialize_with = "checks::some_limit")]
    #[schemars(with = "String")]
    drain_after: Option<Duration>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Typed {
    #[serde(rename = "version", deserialize_with = "checks::version")]
    #[schemars(with = "u64")]
    _version: (),
    #[serde(deserialize_with = "checks::absolute_paths")]
    shared_roots: Vec<PathBuf>,
    transport: Transport,
    ssh: SshSettings,
    probe: ProbeSettings,
    select: TypedSelect,
    jobs: JobSettings,
    #[serde(deserialize_with = "consistent_limits")]
    limits: Limits,
    backend: BackendKind,
    slurm: SlurmSettings,
    sharing: TypedSharing,
    bookings: BookingSettings,
    allocator: Option<Allocator>,
    sync: SyncSettings,
    hosts: Vec<TypedHost>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, expecting = "a table")]
struct TypedSelect {
    #[serde(deserialize_with = "checks::gigabytes")]
    #[schemars(with = "f64")]
    min_free_mem_gb: Option<u64>,
    max_used_mem_mb: Option<u64>,
    #[serde(deserialize_with = "checks::percentage")]
    max_util: Option<u64>,
    tiers_mb: Option<Vec<u64>>,
    strategy: Option<Strategy>,
    vendor: Option<Vendor>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "a [[hosts]] table with a name")]
struct TypedHost {
    #[serde(deserialize_with = "checks::host_names")]
    #[schemars(with = "String")]
    name: Vec<String>,
    #[serde(default, deserialize_with = "checks::destination")]
    ssh_alias: Option<String>,
    address: Option<String>,
    transport: Option<Transport>,
    enabled: Option<bool>,
    note: Option<String>,
    exclude_gpus: Option<Vec<u32>>,
    #[schemars(with = "Option<bool>")]
    shared: Option<toml::Spanned<bool>>,
    #[serde(default, deserialize_with = "checks::remote_folder")]
    remote_root: Option<String>,
    #[serde(default, deserialize_with = "checks::remote_folder")]
    sync_path: Option<String>,
}

impl Settings {
    /// The most jobs that a pool can let share a card.
    pub const MOST_SHARERS: u32 = checks::MOST_SHARERS;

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
        // A near miss is an unknown key, so a file without warnings need not be parsed again.
        if !warnings.is_empty() {
            near_misses::disable_hosts(pool_toml, &mut hosts);
        }
        if let Some(host) = hosts.iter().find(|host| !host.shared && host.transport == Transport::Local) {
            let why = format!("{} has shared = false, and so must be reached by ssh, not locally", host.name);
            let mut details = typed.hosts.iter().rev().filter(|detail| detail.name.contains(&host.name));
            let line = details
                .find_map(|detail| Some(toml_file::line_of(pool_toml, detail.shared.as_ref()?.span())));
            return Err(Error::Settings { path: root.join("pool.toml"), line, why });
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
                vendor: select.vendor,
                arch: default.arch,
                small_vendor: None,
                sharing: SharingRules {
                    reserve_mb: typed.sharing.reserve_gb.unwrap_or(default.sharing.reserve_mb),
                    jobs_per_gpu: typed.sharing.jobs_per_gpu.unwrap_or(default.sharing.jobs_per_gpu),
                    drain_after: typed.sharing.drain_after.unwrap_or(default.sharing.drain_after),
                },
                assumed_time: typed.bookings.assumed_time.unwrap_or(default.assumed_time),
                per_gpu: typed.limits.default_per_gpu(),
            },
            jobs: typed.jobs,
            limits: typed.limits,
            backend: typed.backend,
            slurm: typed.slurm,
            bookings: typed.bookings,
            allocator: typed.allocator,
            sync: typed.sync,
            warnings,
        })
    }

    /// The JSON Schema of `pool.toml`. A field's default is left out, since that is not in the form in which it is typed.
    pub fn schema() -> Schema {
        let without_defaults = RecursiveTransform(|schema: &mut Schema| drop(schema.remove("default")));
        let settings = SchemaSettings::draft2020_12().with(|it| it.inline_subschemas = true);
        settings.with_transform(without_defaults).into_generator().into_root_schema_for::<Typed>()
    }

    /// The hosts without the shared disk.
    pub fn unshared_hosts(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().filter(|host| !host.shared)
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
        host.address = self.address.as_ref().map(|address| address.trim().into()).or(host.address.take());
        host.enabled = self.enabled.unwrap_or(host.enabled);
        host.note = self.note.clone().or(host.note.take());
        host.exclude_gpus.extend(self.exclude_gpus.iter().flatten());
        host.shared = self.shared.as_ref().map_or(host.shared, |shared| *shared.get_ref());
        self.remote_root.iter().for_each(|path| host.remote_root = path.clone());
        self.sync_path.iter().for_each(|path| host.sync_path = path.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(pool_toml: &str) -> Result<Settings> {
        Settings::parse(Path::new("/p"), pool_toml, "a\nlocalhost\n")
    }

    #[test]
    fn the_list_of_keys_has_all_that_the_types_have() {
        fn add_keys(schema: &serde_json::Value, prefix: &str, keys: &mut Vec<String>) {
            for (name, inner) in
                schema.get("items").unwrap_or(schema)["properties"].as_object().into_iter().flatten()
            {
                keys.push(format!("{prefix}{name}"));
                add_keys(inner, &format!("{prefix}{name}."), keys);
            }
        }
        let (mut keys, mut listed) = (Vec::new(), KEYS.to_vec());
        add_keys(Settings::schema().as_value(), "", &mut keys);
        keys.sort();
        listed.sort();
        assert_eq!(keys, listed);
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
            ("[[hosts]]\nremote_root = 'dibs'\nname = 'a'", "starting with / or ~/"),
            ("[[hosts]]\nshared = false\nname = 'localhost'", "must be reached by ssh"),
            ("[[hosts]]\nshared = 'no'\nname = 'a'", "expected a boolean"),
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
