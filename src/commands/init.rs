//! `gpudibs init`

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use gpudibs_pool::text::{self, quote};
use gpudibs_pool::{Dir, Pool, WithPath, account, hosts, variables};
use nix::unistd::Group;

use super::doctor::{self, Level};
use crate::context::{Context, absolute};
use crate::failure::{Failure, Result};
use crate::output;
use crate::ssh::aliases;
use crate::user_settings::{UserSettings, expand_home};

const OWN_SSH_CONFIG: &str = "~/.ssh/config";
const HOSTS_HEADER: &str = "# One ssh destination a line. Ranges such as gpu[01-16] work.\n";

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

pub fn run(args: &Args, json: bool) -> Result<u8> {
    let (path, names) = (absolute(&args.dir)?, hosts_given(args)?);
    let typed = args.dir.to_string_lossy();
    if !path.exists() && !typed.contains('/') && hosts::expand(&typed).is_ok_and(|names| names.len() > 1) {
        return Err(Failure::usage(format!("`{typed}` names hosts, and the pool's folder must come first"))
            .hint(format!("as in: gpudibs init /nfs/gpudibs '{typed}'")));
    }
    let group = args.group.as_deref().map(group_id).transpose()?;
    let is_new = make(&path, &names, group, args.ssh_config.as_deref())?;
    if args.slurm {
        Dir::open(&path)?.publish_once("pool.toml", b"version = 1\nbackend = \"slurm\"\n", 0o644)?;
    }
    let context = Context::open(&path, json)?;
    if args.slurm && !context.is_slurm() {
        return Err(Failure::usage("that pool has settings already")
            .hint("put backend = \"slurm\" at the top of its pool.toml"));
    }
    output::say(format!("{} the pool {}", if is_new { "made" } else { "updated" }, path.display()));

    let listed: Vec<&str> = context.pool.settings.hosts.iter().map(|host| host.name.as_str()).collect();
    let is_empty = listed.is_empty() && !context.is_slurm();
    let findings = if is_empty { Vec::new() } else { doctor::examine(&context)? };
    if json {
        output::json(
            &serde_json::json!({"pool": path.display().to_string(), "hosts": listed, "checks": findings}),
        )?;
    } else {
        doctor::print(&findings)?;
    }
    if is_empty {
        output::warn(format!(
            "it has no hosts yet: list them in {}, then run `gpudibs doctor`",
            path.join("hosts.txt").display()
        ));
    }
    say_how_to_join(&path, args.group.as_deref());
    let is_faulty = |host: &&str| {
        findings.iter().any(|finding| finding.host.as_deref() == Some(host) && finding.status == Level::Fault)
    };
    if !listed.is_empty() && listed.iter().all(is_faulty) {
        return Err(Failure::failed("the pool is made, but none of its hosts can be used yet")
            .hint("apply the fixes above, then run `gpudibs doctor`"));
    }
    Ok(0)
}

fn hosts_given(args: &Args) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for pattern in &args.hosts {
        names.extend(hosts::expand(pattern.trim()).map_err(Failure::usage)?);
    }
    let some = |found: Vec<String>, file: &Path| match found.is_empty() {
        true => Err(Failure::usage(format!("found no host in {}", file.display()))),
        false => Ok(found),
    };
    if let Some(file) = &args.hosts_file {
        names.extend(some(hosts::parse_list(&text::read(file).map_err(Failure::as_usage)?, file)?, file)?);
    }
    if let Some(file) = args.ssh_config.as_deref().map(expand_home) {
        let mut found = aliases::read(&file).map_err(Failure::as_usage)?;
        found.retain(|alias| args.pattern.as_ref().is_none_or(|pattern| pattern.matches(alias)));
        names.extend(some(found, &file)?);
    }
    Ok(names)
}

fn group_id(name: &str) -> Result<u32> {
    let group =
        Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw()).or_else(|| name.parse().ok());
    group.ok_or_else(|| Failure::usage(format!("there is no group {name}")).hint("`id` lists yours"))
}

/// Returns whether the pool is new.
fn make(path: &Path, names: &[String], group: Option<u32>, ssh_config: Option<&Path>) -> Result<bool> {
    let is_new_folder = !path.exists();
    fs::DirBuilder::new().recursive(true).mode(0o755).create(path).with_path("create", path)?;
    let root = Dir::open(path)?;
    if root.owner()? != account::my_uid() {
        let owner = account::name_of(root.owner()?);
        return Err(Failure::usage(format!("{} belongs to {owner}", path.display()))
            .hint(format!("to join their pool, set {}; to make one, name a new folder", variables::POOL)));
    }
    let is_new = !root.has("hosts.txt")? && !root.has("pool.toml")?;
    if is_new
        && root
            .names()?
            .iter()
            .any(|name| !["jobs", "users", "locks", "hosts", "lost+found"].contains(&name.as_str()))
    {
        return Err(Failure::usage(format!("{} holds other files", path.display()))
            .hint("name a new or empty folder, since init sets its permissions"));
    }

    let file = root.join("hosts.txt");
    let mut list = if root.has("hosts.txt")? { text::read(&file)? } else { HOSTS_HEADER.into() };
    let mut known: HashSet<String> = hosts::parse_list(&list, &file)?.into_iter().collect();
    let added: Vec<&str> =
        names.iter().filter(|name| known.insert(name.to_string())).map(String::as_str).collect();
    if !added.is_empty() {
        list = format!("{}\n{}\n", list.trim_end(), added.join("\n"));
        hosts::parse_list(&list, &file)?;
    }
    Pool::lay_out(&root, group, is_new_folder)?;
    if !added.is_empty() || !root.has("hosts.txt")? {
        let mode = root.stat("hosts.txt")?.map_or(0o644, |stat| stat.mode & 0o644);
        root.replace_synced_with_mode("hosts.txt", list.as_bytes(), mode)?;
    }
    // The aliases of another config mean nothing to ssh without it.
    if let Some(config) =
        ssh_config.filter(|config| expand_home(config) != expand_home(Path::new(OWN_SSH_CONFIG)))
    {
        let line = format!(
            "command = [\"ssh\", \"-F\", {}]",
            toml::Value::from(absolute(config)?.to_string_lossy().as_ref())
        );
        if root.has("pool.toml")? {
            output::say(format!("for ssh to know these aliases, pool.toml needs under [ssh]: {line}"));
        } else {
            root.replace("pool.toml", format!("version = 1\n\n[ssh]\n{line}\n").as_bytes())?;
        }
    }
    Ok(is_new)
}

fn say_how_to_join(path: &Path, group: Option<&str>) {
    let export = format!("export {}={}", variables::POOL, String::from_utf8_lossy(&quote(path)));
    let chosen = variables::path(variables::POOL)
        .or_else(|| UserSettings::load().map_or(Some(PathBuf::new()), |settings| settings.pool));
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
