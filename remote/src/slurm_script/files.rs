//! What a job with `--script` has in its folder: the script's copy, and the stand-ins for Slurm's programs.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gpudibs_jobs::{Attempt, Spec, files, privacy};
use gpudibs_pool::Result;
use gpudibs_pool::text::quote;
use gpudibs_process::roles;

const COPY: &str = "script";
const STAND_INS: &str = "bin";

/// The folder that has the stand-ins.
pub fn stand_ins(job_dir: &Path) -> PathBuf {
    job_dir.join(files::SLURM_SCRIPT).join(STAND_INS)
}

pub struct ScriptCopy<'a> {
    pub text: &'a OsStr,
}

impl ScriptCopy<'_> {
    /// Without `helper` it makes no stand-ins.
    pub fn write(&self, attempt: &Attempt, spec: &Spec, helper: Option<&Path>) -> Result<()> {
        let mode = privacy::executable(spec.file_mode);
        let folder = attempt.dir.ensure_child(files::SLURM_SCRIPT, mode)?;
        folder.replace_with_mode(COPY, self.text.as_bytes(), mode)?;
        let Some(helper) = helper else { return Ok(()) };
        let programs = folder.ensure_child(STAND_INS, mode)?;
        [roles::SRUN, roles::SCONTROL].into_iter().try_for_each(|role| {
            let text =
                [b"#!/bin/sh\nexec ", &quote(helper)[..], format!(" {role} \"$@\"\n").as_bytes()].concat();
            programs.replace_with_mode(role, &text, mode)
        })
    }

    /// The words that run the copy: its interpreter, which is bash unless the first line names one, and its path.
    pub fn command(&self, job_dir: &Path) -> Vec<OsString> {
        self.interpreter().chain([job_dir.join(files::SLURM_SCRIPT).join(COPY).into()]).collect()
    }

    /// A login shell sets its own `PATH`.
    pub fn has_login_shell(&self) -> bool {
        self.interpreter().any(|word| word == "--login" || word.as_bytes().starts_with(b"-l"))
    }

    fn interpreter(&self) -> impl Iterator<Item = OsString> {
        let text = self.text.to_string_lossy();
        let first_line = text.trim_start().lines().next().and_then(|line| line.strip_prefix("#!"));
        let named = first_line.filter(|line| !line.trim().is_empty()).unwrap_or("bash");
        Vec::from_iter(named.split_whitespace().map(OsString::from)).into_iter()
    }
}
