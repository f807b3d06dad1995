//! The steps of `launch.sh` as data, for a job that needs no shell before its command. Its leader takes them itself,
//! which spares starting bash.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use gpudibs_jobs::Command;
use gpudibs_jobs::environment::Environment;
use gpudibs_pool::OsText;
use gpudibs_process::programs::find_bash;
use serde::{Deserialize, Serialize};

use super::{Script, shell_line};
use crate::prepare;

#[derive(Serialize, Deserialize)]
pub struct Direct {
    /// Whether the helper must prepare the job first.
    pub needs_preparing: bool,
    pub workdir: OsText,
    pub program: OsText,
    /// The program's name as it was given, and its arguments.
    pub words: Vec<OsText>,
    /// What `launch.sh` exports beside the job's variables.
    pub exports: Vec<(String, OsText)>,
}

impl Script<'_> {
    /// `None` if `launch.sh` must run. That also says what is wrong with a workdir or a program.
    pub fn direct(&self, environment: &Environment) -> Option<Direct> {
        let (spec, workdir) = (self.spec, self.spec.run_dir());
        let needs_a_shell = self.has_start_up()
            || spec.snapshot.is_some()
            || spec.interactive
            || self.slurm_script.is_some()
            || self.devices.ranks.is_some()
            || self.run.slurm_job_id.is_some()
            || environment.contains_key(OsStr::new("BASH_ENV"));
        // A cgroup would go with the job's last process, and be gone when it is to be read. A watchdog keeps it.
        let has_memory_limit = self.run.terms.as_ref().is_some_and(|terms| terms.memory_mb.is_some());
        if needs_a_shell || has_memory_limit {
            return None;
        }
        let (program, words) = match &spec.command {
            Command::Argv(words) => (find(&words.first()?.0, environment, workdir.as_path())?, words.clone()),
            Command::Shell(line) => {
                let bash = find_bash()?;
                let words = [bash.clone().into(), "-c".into(), "--".into(), shell_line(line)];
                (bash, words.map(OsText).into())
            }
        };
        Some(Direct {
            needs_preparing: prepare::is_needed(spec),
            workdir: workdir.clone(),
            program: OsText::new(program),
            words,
            exports: self.exports(environment),
        })
    }

    fn exports(&self, environment: &Environment) -> Vec<(String, OsText)> {
        let own = |name: &str| environment.get(OsStr::new(name)).cloned();
        let port = own("MASTER_PORT").or_else(|| own("PET_MASTER_PORT"));
        let port = port.unwrap_or_else(|| self.ports.master.to_string().into());
        let fallbacks = [
            ("MASTER_PORT", Some(port.clone())),
            ("PET_MASTER_PORT", Some(port)),
            ("OMP_NUM_THREADS", self.cpus().map(|cpus| cpus.to_string().into())),
            ("PYTHONUNBUFFERED", Some("1".into())),
        ];
        let unset = fallbacks.into_iter().filter(|(name, _)| own(name).is_none());
        let all = unset.chain([("PWD", Some(self.spec.run_dir().0.clone()))]);
        all.filter_map(|(name, value): (_, Option<OsString>)| Some((name.into(), OsText(value?)))).collect()
    }
}

/// The program's file, if the kernel can run that. bash would take any other file for a script of its own.
fn find(name: &OsStr, environment: &Environment, workdir: &Path) -> Option<PathBuf> {
    let folders = environment.get(OsStr::new("PATH"))?;
    // Such a list has a placeholder, or a folder that starts from the workdir.
    if std::env::split_paths(folders).any(|folder| folder.is_relative())
        || folders.as_encoded_bytes().contains(&b'{')
    {
        return None;
    }
    let (path, mut start) = (which::which_in(name, Some(folders), workdir).ok()?, [0; 4]);
    File::open(&path).and_then(|mut file| file.read_exact(&mut start)).ok()?;
    (start.starts_with(b"#!") || start == *b"\x7fELF").then_some(path)
}
