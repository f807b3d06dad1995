//! Look-ups that turn options into a job.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use gpudibs_jobs::environment::{self, Environment};
use gpudibs_jobs::{JobId, Launcher, ProcessLimits, ToSync, Workdir, git, privacy};
use gpudibs_pool::{OsText, Timestamp, random_hex};

use crate::client::Client;
use crate::failure::Result;
use crate::request::JobRequest;
use crate::{clock, code, select, slurm_script};

/// Remembers the look-ups that the jobs of a sweep would each repeat. That also keeps `last` from
/// coming to mean one of them.
pub struct Resolver<'a> {
    pub client: &'a Client,
    commits: HashMap<PathBuf, Option<String>>,
    jobs: HashMap<String, Vec<JobId>>,
    file_modes: HashMap<PathBuf, u32>,
    times: HashMap<String, Timestamp>,
    sbatch_warnings: HashMap<PathBuf, Option<String>>,
    push: String,
    pub limits: Box<ProcessLimits>,
    pub launcher: Launcher,
    /// What a job inherits of this process's variables.
    pub environment: Environment,
}

impl<'a> Resolver<'a> {
    pub fn new(client: &'a Client) -> Resolver<'a> {
        Resolver {
            client,
            commits: HashMap::new(),
            jobs: HashMap::new(),
            file_modes: HashMap::new(),
            times: HashMap::new(),
            sbatch_warnings: HashMap::new(),
            push: random_hex(),
            limits: ProcessLimits::of_myself().into(),
            launcher: Launcher::myself(),
            environment: environment::portable(),
        }
    }

    pub fn commit(&mut self, workdir: &Path) -> Option<String> {
        let checkout = git::checkout_around(workdir)?;
        self.commits.entry(checkout.into()).or_insert_with(|| git::commit(checkout)).clone()
    }

    pub fn file_mode(&mut self, workdir: &Path, umask: u32) -> u32 {
        *self
            .file_modes
            .entry(workdir.into())
            .or_insert_with(|| privacy::file_mode(&self.client.pool, workdir, umask))
    }

    /// What to send to a host without the shared disk. `None` in a pool that has no such host.
    pub fn sync(&self, workdir: &Workdir, env_names: Vec<String>) -> Result<Option<ToSync>> {
        let located =
            self.client.pool.settings.unshared_hosts().next().map(|_| code::locate(workdir.path.as_path()));
        Ok(located.transpose()?.map(|(root, inside)| ToSync {
            push: self.push.clone(),
            code_root: OsText::new(root),
            inside: OsText::new(inside),
            env_names,
        }))
    }

    /// A warning if the command runs a script for Slurm, whose `#SBATCH` lines are then only comments.
    pub fn ignored_sbatch_lines(&mut self, request: &JobRequest) -> Option<&String> {
        let path = Path::new(request.workdir.as_deref().unwrap_or_default()).join(request.shell_script()?);
        let warning = |path: &PathBuf| {
            slurm_script::has_directives(path).then(|| {
                let name = path.display();
                format!(
                    "the #SBATCH lines of {name} are ignored; `gpudibs submit --script {name}` honours them"
                )
            })
        };
        self.sbatch_warnings.entry(path).or_insert_with_key(warning).as_ref()
    }

    pub fn time(&mut self, text: &str) -> Result<Timestamp> {
        let time = self.times.get(text).copied().map_or_else(|| clock::parse_future(text), Ok)?;
        Ok(*self.times.entry(text.into()).or_insert(time))
    }

    /// The jobs that a word after `--after-ok` stands for.
    pub fn dependencies(&mut self, word: &str) -> Result<&[JobId]> {
        if !self.jobs.contains_key(word) {
            let jobs = select::job_or_sweep(self.client, word).map_err(|failure| {
                let message = format!("the dependency is unknown: {}", failure.message);
                failure.saying(message)
            })?;
            self.jobs.insert(word.into(), jobs.iter().map(|job| job.id().clone()).collect());
        }
        Ok(&self.jobs[word])
    }
}
