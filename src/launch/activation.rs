//! Conda environments and venvs, as a submitter names and leaves them.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpudibs_jobs::environment::Environment;

/// The environment that `--conda-activate` names, unless it is setup text.
pub fn conda_named_in(text: &OsStr) -> Option<OsString> {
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
pub fn leave_venv(environment: &mut Environment) {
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
