//! `gpudibs init`

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpudibs_client::backend::{Finding, Level};
use gpudibs_client::failure::{Failure, Result};
use gpudibs_client::init::{Initialised, NewPool, OWN_SSH_CONFIG};
use gpudibs_client::user_settings::UserSettings;
use gpudibs_pool::text::quote;
use gpudibs_pool::variables;
use schemars::JsonSchema;
use serde::Serialize;

use super::doctor;
use crate::output;
use crate::session::Console;

#[derive(clap::Args)]
pub struct Args {
    /// A folder on the shared disk; if it is a pool already, the hosts are added to it
    dir: PathBuf,
    /// An ssh destination, or a range such as gpu[01-16]
    #[arg(value_name = "HOST")]
    hosts: Vec<String>,
    /// Take hosts from a file with one a line
    #[arg(long, value_name = "FILE")]
    hosts_file: Option<PathBuf>,
    /// Take hosts from the aliases in an ssh config [default: ~/.ssh/config]
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = OWN_SSH_CONFIG)]
    ssh_config: Option<PathBuf>,
    /// Only the aliases that match, such as 'gpu*'
    #[arg(long = "match", value_name = "GLOB", requires = "ssh_config")]
    pattern: Option<glob::Pattern>,
    /// Let Slurm place the jobs, in place of hosts
    #[arg(long, conflicts_with_all = ["hosts", "hosts_file", "ssh_config"])]
    slurm: bool,
    /// Open the pool to this Unix group only [default: to everyone]
    #[arg(long, value_name = "G")]
    group: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct InitObject<'a> {
    pool: String,
    hosts: &'a [&'a str],
    checks: &'a [Finding],
}

pub fn run(args: &Args, json: bool) -> Result<u8> {
    let request = NewPool {
        dir: args.dir.clone(),
        hosts: args.hosts.clone(),
        hosts_file: args.hosts_file.clone(),
        ssh_config: args.ssh_config.clone(),
        pattern: args.pattern.clone(),
        slurm: args.slurm,
        group: args.group.clone(),
    };
    let Initialised { client, is_new, lacks_hosts } =
        gpudibs_client::init::init(&request, Arc::new(Console))?;
    let path = client.pool.path();
    output::say(format!("{} the pool {}", if is_new { "made" } else { "updated" }, path.display()));

    let listed: Vec<&str> = client.pool.settings.hosts.iter().map(|host| host.name.as_str()).collect();

    let findings = if lacks_hosts { Vec::new() } else { client.diagnose(false)? };
    if json {
        output::json(&InitObject { pool: path.display().to_string(), hosts: &listed, checks: &findings })?;
    } else {
        doctor::print(&findings)?;
    }
    if lacks_hosts {
        output::warn(format!(
            "it has no hosts yet: list them in {}, then run `gpudibs doctor`",
            path.join("hosts.txt").display()
        ));
    }
    say_how_to_join(path, args.group.as_deref());
    let is_faulty = |host: &&str| {
        findings.iter().any(|finding| finding.host.as_deref() == Some(host) && finding.status == Level::Fault)
    };
    if !listed.is_empty() && listed.iter().all(is_faulty) {
        return Err(Failure::failed("the pool is made, but none of its hosts can be used yet")
            .hint("apply the fixes above, then run `gpudibs doctor`"));
    }
    Ok(0)
}

fn say_how_to_join(path: &Path, group: Option<&str>) {
    let export = format!("export {}={}", variables::POOL, String::from_utf8_lossy(&quote(path)));
    let chosen = variables::path(variables::POOL)
        .or_else(|| UserSettings::load(&Console).map_or(Some(PathBuf::new()), |settings| settings.pool));
    match chosen {
        Some(chosen) if chosen == path => {}
        Some(_) => output::say(format!(
            "your commands go to another pool; to use this one, change `pool` in ~/.config/gpudibs/config.toml, or: {export}"
        )),
        None => match UserSettings::remember_pool(path) {
            Ok(file) => output::say(format!("it is now your pool, as noted in {}", file.display())),
            Err(failure) => output::warn(format!("{}; to use the pool: {export}", failure.message)),
        },
    }
    if path.metadata().is_ok_and(|about| about.mode() & 0o011 == 0) {
        output::say(format!("the pool is closed to other users; to open it: chmod 755 {}", path.display()));
        return;
    }
    let who = group.map_or("colleagues".into(), |group| format!("members of {group}"));
    output::say(format!(
        "{who} join by installing gpudibs, and putting this in their shell's start-up file:"
    ));
    output::say(format!("  {export}"));
}
