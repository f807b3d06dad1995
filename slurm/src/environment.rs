//! Which variables Slurm's programs are given, and which a job gets on its node.

use std::ffi::{OsStr, OsString};
use std::process::Command;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{Attempt, Launcher, privacy};
use gpudibs_pool::{digest, variables};
use gpudibs_process::sys;

/// Slurm keeps a job's environment where its administrators can read it, so it is given little. A digest of
/// each value lets the supervisor tell what Slurm and the template have set since.
pub fn command(program: &str, job: Option<&Attempt>) -> Command {
    const KEPT: [&str; 9] =
        ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TERM", "LD_LIBRARY_PATH", "KRB5CCNAME"];
    let is_kept = |name: &str| {
        KEPT.contains(&name)
            || [variables::SCRATCH, variables::FAULTS].contains(&name)
            || is_for_slurm(name)
            || is_for_modules(name)
    };
    let mut kept: Environment =
        std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_kept)).collect();
    // A template's `module load` builds on these, so it must start from the job's, whoever sends it.
    let of_job = job.and_then(|attempt| attempt.environment().ok()).into_iter().flatten();
    let is_the_jobs = |name: &str| {
        ["PATH", "LD_LIBRARY_PATH"].contains(&name)
            || is_for_modules(name)
            || (name.starts_with("SBATCH_") && is_for_slurm(name))
    };
    if job.is_some_and(|attempt| attempt.spec().is_ok_and(|spec| spec.launcher != Launcher::myself())) {
        // Another process submitted the job, so this one's `SBATCH_` defaults are not the job's.
        kept.retain(|name, _| !name.as_encoded_bytes().starts_with(b"SBATCH_"));
    }
    kept.extend(of_job.filter(|(name, _)| name.to_str().is_some_and(is_the_jobs)));
    let marks: Vec<String> = kept.iter().map(|(name, value)| mark(name, value)).collect();
    let mut command = Command::new(which::which(program).unwrap_or_else(|_| program.into()));
    if let Some(attempt) = job {
        // Slurm makes the file of the batch script's output under this mask. The job gets its own.
        sys::with_umask(&mut command, !privacy::executable(attempt.file_mode()) & 0o077);
    }
    command.env_clear().envs(kept).env(variables::SENT_TO_SLURM, marks.join(" "));
    command
}

/// Whether it tells Slurm's programs where the cluster is, or is a default of the user's for them.
fn is_for_slurm(name: &str) -> bool {
    const OF_SRUN: [&str; 6] = [
        "SLURM_CLUSTERS",
        "SLURM_ACCOUNT",
        "SLURM_PARTITION",
        "SLURM_QOS",
        "SLURM_RESERVATION",
        "SLURM_CONSTRAINT",
    ];
    /// The `SBATCH_` variables that are not passed on, since they would change options that gpudibs relies on.
    const TAKEN: [&str; 10] = [
        "ARRAY_INX",
        "CLUSTERS",
        "ERROR",
        "OUTPUT",
        "INPUT",
        "EXPORT",
        "WAIT",
        "REQUEUE",
        "NO_REQUEUE",
        "GET_USER_ENV",
    ];
    name.starts_with("SLURM_CONF")
        || OF_SRUN.contains(&name)
        || name.strip_prefix("SBATCH_").is_some_and(|option| !TAKEN.contains(&option))
}

/// `module` is a shell function. It reaches a batch script only as an exported one, or by `BASH_ENV`.
fn is_for_modules(name: &str) -> bool {
    const STARTS: [&str; 11] = [
        "BASH_ENV",
        "BASH_FUNC_module",
        "BASH_FUNC__module",
        "BASH_FUNC_ml",
        "MODULE",
        "__MODULES",
        "LOADEDMODULES",
        "_LMFILES_",
        "LMOD_",
        "__LMOD_",
        "_ModuleTable",
    ];
    STARTS.iter().any(|start| name.starts_with(start))
}

/// A job's environment: what its user sent, under what Slurm and the template have set.
pub fn job_environment(sent: Environment) -> Environment {
    let marks = std::env::var(variables::SENT_TO_SLURM).unwrap_or_default();
    let own = std::env::vars_os().filter(|(name, _)| name != variables::SENT_TO_SLURM);
    let (unchanged, set): (Vec<(OsString, OsString)>, Vec<_>) = own.partition(|(name, value)| {
        marks.contains(&mark(name, value)) || (name == "TMPDIR" && value == "/tmp")
    });
    let mut environment: Environment = unchanged.into_iter().chain(sent).chain(set).collect();
    environment.retain(|name, value| name != "TMPDIR" || std::path::Path::new(value).is_dir());
    environment
}

fn mark(name: &OsStr, value: &OsStr) -> String {
    digest(&[name.as_encoded_bytes(), b"=", value.as_encoded_bytes()].concat())
}
