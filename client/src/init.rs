//! Making a pool, or adding hosts to one.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpudibs_pool::{BackendKind, Dir, Pool, WithPath, account, hosts, text, variables};
use nix::unistd::Group;

use crate::client::Client;
use crate::events::{Event, Observer};
use crate::failure::{Failure, Result};
use crate::paths::{absolute, expand_home};
use crate::ssh_aliases;

pub const OWN_SSH_CONFIG: &str = "~/.ssh/config";

const HOSTS_HEADER: &str = "# One ssh destination a line. Ranges such as gpu[01-16] work.\n";

/// Each field is the argument of `gpudibs init` that has its name.
#[derive(Default)]
pub struct NewPool {
    pub dir: PathBuf,
    pub hosts: Vec<String>,
    pub hosts_file: Option<PathBuf>,
    pub ssh_config: Option<PathBuf>,
    pub pattern: Option<glob::Pattern>,
    pub slurm: bool,
    pub group: Option<String>,
}

pub struct Initialised {
    pub client: Client,
    pub is_new: bool,
    /// No job can run until hosts are listed.
    pub lacks_hosts: bool,
}

pub fn init(request: &NewPool, observer: Arc<dyn Observer>) -> Result<Initialised> {
    let (path, names) = (absolute(&request.dir)?, hosts_given(request)?);
    let typed = request.dir.to_string_lossy();
    if !path.exists() && !typed.contains('/') && hosts::expand(&typed).is_ok_and(|names| names.len() > 1) {
        return Err(Failure::usage(format!("`{typed}` names hosts, and the pool's folder must come first"))
            .hint(format!("as in: gpudibs init /nfs/gpudibs '{typed}'")));
    }
    let group = request.group.as_deref().map(group_id).transpose()?;
    let is_new = make(&path, &names, group, request.ssh_config.as_deref(), &*observer)?;
    if request.slurm {
        Dir::open(&path)?.publish_once("pool.toml", b"version = 1\nbackend = \"slurm\"\n", 0o644)?;
    }
    let client = Client::open(&path, observer)?;
    let settings = &client.pool.settings;
    if request.slurm && settings.backend != BackendKind::Slurm {
        return Err(Failure::usage("that pool has settings already")
            .hint("put backend = \"slurm\" at the top of its pool.toml"));
    }
    Ok(Initialised {
        is_new,
        lacks_hosts: settings.backend == BackendKind::Ssh && settings.hosts.is_empty(),
        client,
    })
}

fn hosts_given(request: &NewPool) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for pattern in &request.hosts {
        names.extend(hosts::expand(pattern.trim()).map_err(Failure::usage)?);
    }
    let some = |found: Vec<String>, file: &Path| match found.is_empty() {
        true => Err(Failure::usage(format!("found no host in {}", file.display()))),
        false => Ok(found),
    };
    if let Some(file) = &request.hosts_file {
        names.extend(some(hosts::parse_list(&text::read(file).map_err(Failure::as_usage)?, file)?, file)?);
    }
    if let Some(file) = request.ssh_config.as_deref().map(expand_home) {
        let mut found = ssh_aliases::read(&file).map_err(Failure::as_usage)?;
        found.retain(|alias| request.pattern.as_ref().is_none_or(|pattern| pattern.matches(alias)));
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
fn make(
    path: &Path,
    names: &[String],
    group: Option<u32>,
    ssh_config: Option<&Path>,
    observer: &dyn Observer,
) -> Result<bool> {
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
            observer.report(Event::Note(&format!(
                "for ssh to know these aliases, pool.toml needs under [ssh]: {line}"
            )));
        } else {
            root.replace("pool.toml", format!("version = 1\n\n[ssh]\n{line}\n").as_bytes())?;
        }
    }
    Ok(is_new)
}
