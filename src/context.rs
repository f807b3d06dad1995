//! What every command works with: the pool, found and checked, and how to answer.

use std::cell::{Cell, OnceCell};
use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use gpudibs_pool::{Backend, Dir, Host, Pool, WithPath, account, hosts, text, variables};
use gpudibs_remote::{logind, sys};

use crate::failure::{Failure, Result};
use crate::user_settings::{UserSettings, expand_home, in_home};
use crate::{helper, output};

pub struct Context {
    pub pool: Pool,
    pub json: bool,
    /// This command has already seen to the user's overdue jobs.
    pub tended: Cell<bool>,
    helper: OnceCell<PathBuf>,
}

impl Context {
    pub fn find(flag: Option<PathBuf>, json: bool) -> Result<Context> {
        Context::open(&named_pool(flag)?.map_or_else(|| make_personal_pool(personal_pool()?), Ok)?, json)
    }

    /// The same, but it makes no personal pool.
    pub fn find_existing(flag: Option<PathBuf>) -> Result<Context> {
        Context::open(&named_pool(flag)?.map_or_else(personal_pool, Ok)?, false)
    }

    /// The pool alone, with no word about its settings.
    pub fn find_pool(flag: Option<PathBuf>) -> Result<Pool> {
        Ok(Pool::open(&named_pool(flag)?.map_or_else(personal_pool, Ok)?)?)
    }

    pub fn open(path: &Path, json: bool) -> Result<Context> {
        if path.as_os_str().as_encoded_bytes().contains(&b'\n') {
            return Err(Failure::usage("a pool's path cannot have a line break in it"));
        }
        let pool = Pool::open(path)?;
        pool.settings.warnings.iter().for_each(output::warn);
        Ok(Context { pool, json, tended: Cell::new(false), helper: OnceCell::new() })
    }

    pub fn is_personal(&self) -> bool {
        personal_pool().is_ok_and(|path| path == self.pool.path())
    }

    pub fn is_slurm(&self) -> bool {
        self.pool.settings.backend == Backend::Slurm
    }

    /// This release's helper in the pool, put there if it is missing.
    pub fn helper(&self) -> Result<&Path> {
        if let Some(path) = self.helper.get() {
            return Ok(path);
        }
        let path = helper::install(&self.pool)?;
        Ok(self.helper.get_or_init(|| path))
    }

    /// Starts one of this program's hidden commands, apart from the terminal.
    pub fn in_background(
        &self,
        verb: &str,
        arguments: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> io::Result<Child> {
        spawn_detached(self.own_command(verb, arguments)?)
    }

    /// The same, for a process that stays while jobs wait, and so must outlive a logout.
    pub fn start_service(
        &self,
        verb: &str,
        arguments: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> io::Result<()> {
        spawn_detached(logind::in_scope(self.own_command(verb, arguments)?)).map(drop)
    }

    fn own_command(
        &self,
        verb: &str,
        arguments: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> io::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(verb).arg("--pool").arg(self.pool.path()).args(arguments);
        Ok(command)
    }

    /// Every host, disabled ones too.
    pub fn hosts(&self) -> Result<&[Host]> {
        let list = self.pool.path().join("hosts.txt");
        match &self.pool.settings.hosts[..] {
            [] => Err(Failure::usage("the pool has no hosts")
                .hint(format!("list them in {}, one a line", list.display()))),
            hosts => Ok(hosts),
        }
    }

    /// The hosts in values such as `gpu01,gpu[04-06]`, all of which must be in the pool.
    pub fn hosts_named(&self, values: &[String]) -> Result<Vec<String>> {
        let lists = values.iter().map(|list| hosts::expand_list(list).map_err(Failure::usage));
        let names = lists.collect::<Result<Vec<_>>>()?.concat();
        if self.is_slurm() {
            return Ok(names);
        }
        let known = || self.pool.settings.hosts.iter().map(|host| host.name.as_str());
        if let Some(unknown) = names.iter().find(|name| known().all(|host| host != *name)) {
            self.hosts()?;
            let nearest = text::nearest(unknown, known()).unwrap_or_default();
            return Err(Failure::usage(format!("the pool has no host {unknown}"))
                .hint(format!("the nearest is {nearest}; `gpudibs gpus` lists them all")));
        }
        Ok(names)
    }
}

/// Keeps links in the path as the user knows them, since they may lead elsewhere on another host.
pub fn absolute(path: &Path) -> Result<PathBuf> {
    let path = expand_home(path);
    if path.is_absolute() {
        return Ok(path.components().collect());
    }
    let physical =
        std::env::current_dir().with_path("find", "the current folder").map_err(Failure::as_usage)?;
    let identity = |path: &Path| path.metadata().ok().map(|about| (about.dev(), about.ino()));
    let logical =
        variables::path("PWD").filter(|pwd| pwd.is_absolute() && identity(pwd) == identity(&physical));
    Ok(logical.unwrap_or(physical).join(path).components().collect())
}

fn named_pool(flag: Option<PathBuf>) -> Result<Option<PathBuf>> {
    let named = match flag.or_else(|| variables::path(variables::POOL)) {
        Some(path) => Some(path),
        None => UserSettings::load()?.pool,
    };
    named.map(|path| absolute(&path)).transpose()
}

fn personal_pool() -> Result<PathBuf> {
    let state = variables::path("XDG_STATE_HOME").or_else(|| in_home(".local/state"));
    let state = state.ok_or_else(|| {
        Failure::usage("there is no pool, and no home folder to make one in").hint("name one with --pool DIR")
    })?;
    absolute(&state.join("gpudibs").join(account::host_name()))
}

fn make_personal_pool(path: PathBuf) -> Result<PathBuf> {
    if !path.join("hosts.txt").exists() {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&path).with_path("create", &path)?;
        Dir::open(&path)?.publish_once("hosts.txt", b"localhost\n", 0o644)?;
        output::say(format!("made a personal pool for this machine alone, in {}", path.display()));
        output::say(format!(
            "  to use a lab's pool instead, set {}, or make one with `gpudibs init`",
            variables::POOL
        ));
    }
    Ok(path)
}

fn spawn_detached(mut command: Command) -> io::Result<Child> {
    sys::in_new_session(&mut command).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}
