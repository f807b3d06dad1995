//! The options that say what a job's environment is: its variables, its setup, and conda or a venv.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gpudibs_jobs::Activation;
use gpudibs_jobs::environment::{self, Environment};
use gpudibs_pool::{OsText, variables};

use crate::failure::{Failure, Result};
use crate::paths::absolute;

/// Each field is the option of `gpudibs submit` that has its name.
#[derive(Clone, Default)]
pub struct EnvironmentOptions {
    pub conda: Option<OsString>,
    pub venv: Option<PathBuf>,
    pub conda_activate: Option<OsString>,
    pub setup: Option<OsString>,
    pub env: Vec<OsString>,
    pub clean_env: bool,
}

impl EnvironmentOptions {
    /// Those that may hold a sweep's placeholders: the plain ones, and those that may be shell text.
    pub fn templates(
        &mut self,
    ) -> (impl Iterator<Item = &mut OsString>, impl Iterator<Item = &mut OsString>) {
        (
            self.env
                .iter_mut()
                .chain(&mut self.conda)
                .chain(self.venv.as_mut().map(PathBuf::as_mut_os_string)),
            self.setup.iter_mut().chain(&mut self.conda_activate),
        )
    }

    /// The setup text and the activation.
    pub fn activation(&self) -> Result<(Option<OsText>, Option<Activation>)> {
        let mut setup = self.setup.clone();
        let mut conda = self.conda.clone();
        if let Some(text) = &self.conda_activate {
            conda = conda_named_in(text);
            if conda.is_none() {
                setup = Some(setup.iter().chain([text]).cloned().collect::<Vec<_>>().join(OsStr::new("\n")));
            }
        }
        let activation = match (conda, &self.venv) {
            (Some(name), _) if name.is_empty() => {
                return Err(Failure::usage("the conda environment's name is empty"));
            }
            (Some(prefix), _) if prefix.as_bytes().contains(&b'/') => {
                Some(Activation::Conda(OsText::new(absolute(Path::new(&prefix))?)))
            }
            (Some(name), _) => Some(Activation::Conda(OsText(name))),
            (None, Some(venv)) => {
                // It may exist only on the host, so the name must tell a script from a folder.
                let venv = absolute(venv)?;
                let is_script = venv.is_file() || venv.ends_with("bin/activate");
                Some(Activation::Venv(OsText::new(if is_script { venv } else { venv.join("bin/activate") })))
            }
            (None, None) => None,
        };
        Ok((setup.map(OsText), activation))
    }

    pub fn variables(&self, inherited: &Environment, activates: bool) -> Result<Environment> {
        let mut environment = if self.clean_env { Environment::new() } else { inherited.clone() };
        if activates {
            leave_venv(&mut environment);
        }
        add_variables(&mut environment, &self.env).map(|()| environment)
    }
}

/// From the values of `--env`.
pub fn add_variables(environment: &mut Environment, entries: &[OsString]) -> Result<()> {
    for entry in entries {
        let given = || std::env::var_os([OsStr::new(variables::VALUE_PREFIX), entry].join(OsStr::new("")));
        let own = || Some((entry.clone(), given().or_else(|| std::env::var_os(entry))?));
        let (name, value) = environment::split(entry).or_else(own).ok_or_else(|| {
            Failure::usage(format!("--env {} has no value, and is not set here", entry.display()))
                .hint("write --env KEY=VALUE, or export it first")
        })?;
        if name.is_empty() {
            return Err(Failure::usage("--env needs a name before the ="));
        }
        if environment::SET_BY_GPUDIBS.iter().any(|reserved| name == *reserved) {
            return Err(Failure::usage(format!("gpudibs sets {} itself", name.display()))
                .hint("to choose cards, use --gpus or --gpu-ids"));
        }
        environment.insert(name, value);
    }
    Ok(())
}

pub fn variable_names(entries: &[OsString]) -> Vec<String> {
    let name_in = |entry: &OsString| environment::split(entry).map_or(entry.clone(), |(name, _)| name);
    entries.iter().map(|entry| name_in(entry).to_string_lossy().into()).collect()
}

/// The environment that `--conda-activate` names, unless it is setup text.
fn conda_named_in(text: &OsStr) -> Option<OsString> {
    if !text.as_bytes().iter().any(|byte| b" \t\n;&|$`'\"".contains(byte))
        || Path::new(text).join("conda-meta").is_dir()
    {
        return Some(text.into());
    }
    let words = shlex::split(text.to_str()?)?;
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["conda" | "mamba" | "micromamba", "run", "-n" | "--name" | "-p" | "--prefix", name, "true"]
        | ["conda" | "mamba" | "micromamba", "activate", name] => Some(name.into()),
        _ => None,
    }
}

/// The submitter's venv would stay ahead of a conda environment that is already active under it.
fn leave_venv(environment: &mut Environment) {
    if let Some((venv, path)) =
        environment.remove(OsStr::new("VIRTUAL_ENV")).zip(environment.get_mut(OsStr::new("PATH")))
    {
        let bin = Path::new(&venv).join("bin");
        *path = std::env::join_paths(std::env::split_paths(path).filter(|folder| *folder != bin))
            .unwrap_or_else(|_| path.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conda_activate_takes_a_name_a_prefix_or_a_conda_run_line() {
        for (text, named) in [
            ("torch", Some("torch")),
            ("/envs/torch", Some("/envs/torch")),
            ("conda run -n torch true", Some("torch")),
            ("conda run -p '/my envs/t' true", Some("/my envs/t")),
            ("source ~/conda.sh && conda activate torch", None),
        ] {
            assert_eq!(conda_named_in(OsStr::new(text)), named.map(OsString::from), "{text}");
        }
    }
}
