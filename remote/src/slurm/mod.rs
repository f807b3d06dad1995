//! What both a login node and a compute node need of Slurm: calling it, and reading how it ended a job.
//!
//! Slurm owns the GPUs, so there are no locks. The batch script runs the same supervisor, which claims the
//! attempt and writes the same files. An automatic retry is the same Slurm job, requeued, so that what depends
//! on it keeps waiting.

mod listing;
mod state;
mod sync;

use std::ffi::{OsStr, OsString};
use std::process::Command;
use std::time::{Duration, Instant};

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{Attempt, Launcher, Spec, Stop, files, privacy};
use gpudibs_pool::{Pool, digest, duration, text, variables};

use crate::child::{Answer, Child};
use crate::sys;

pub use listing::{Listing, comment};
pub use state::SlurmState;
pub use sync::sync;

/// Under `users/<user>/`. Slurm writes there, since the tasks of an array cannot each name a folder.
pub const OUTPUT_FOLDER: &str = "slurm";
const STARTS_AGAIN: &str = "gpudibs: Slurm has started the script again";
const MOST_OUTPUT: usize = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("cannot run {0}: {1}")]
    NoProgram(String, std::io::Error),
    /// What was asked may have been done all the same.
    #[error("Slurm does not answer: {0}")]
    Silent(String),
    /// The limit's name. The job would be taken once others have ended.
    #[error("Slurm takes no more of your jobs for now ({0})")]
    SubmitLimit(String),
    #[error("{0}")]
    Refused(String),
}

pub struct Said {
    pub stdout: String,
    pub stderr: String,
}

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
        // This process has the defaults of whichever shell has started it.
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
    /// These would change what gpudibs relies on.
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
pub(crate) fn job_environment(sent: Environment) -> Environment {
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

/// A partition's own limit is hardly shorter than this.
const SHORT_JOB: Duration = Duration::from_secs(600);

/// The time that Slurm is asked for. At its end Slurm signals every process at once, so the supervisor must be first.
/// A short job asks for its grace period on top. A long one may have asked for all that its partition allows.
pub fn minutes_to_ask_for(pool: &Pool, spec: &Spec) -> Option<u64> {
    let limit = spec.time_limit()?;
    let time = if limit < SHORT_JOB { limit + spec.grace(pool) } else { limit };
    Some(time.as_secs().div_ceil(60).max(1) + u64::from(spec.may_retry()))
}

/// How long after its start a job's stop begins, so that its grace period is over by Slurm's limit.
pub(crate) fn time_until_stop(pool: &Pool, spec: &Spec) -> Option<Duration> {
    let (limit, given) = (spec.time_limit()?, Duration::from_secs(60 * minutes_to_ask_for(pool, spec)?));
    Some(given.saturating_sub(spec.grace(pool)).clamp(limit / 2, limit))
}

/// Runs one of Slurm's programs to its end, or for the pool's `slurm.timeout`.
pub fn call(pool: &Pool, program: &str, arguments: &[impl AsRef<OsStr>]) -> Result<Said, CallError> {
    call_for(None, pool, program, arguments)
}

/// The same, for a program that hands its environment on to that job.
pub fn call_for(
    job: Option<&Attempt>,
    pool: &Pool,
    program: &str,
    arguments: &[impl AsRef<OsStr>],
) -> Result<Said, CallError> {
    let mut command = command(program, job);
    command.args(arguments);
    let cannot_run = |error| CallError::NoProgram(program.into(), error);
    let (mut child, timeout) =
        (Child::start(command, false, MOST_OUTPUT).map_err(cannot_run)?, pool.settings.slurm.timeout);
    let why = match child.hear(Instant::now() + timeout, None) {
        Ok(Some(Answer { status: Some(status), stdout, stderr })) => {
            let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
            let said = Said { stdout, stderr };
            return if status.success() {
                Ok(said)
            } else {
                Err(failure(program, &said, status.code().is_some()))
            };
        }
        Ok(_) => format!("{program} took more than {}", duration::format(timeout)),
        Err(error) => format!("{program}: {error}"),
    };
    child.end();
    Err(CallError::Silent(why))
}

fn failure(program: &str, said: &Said, has_exited: bool) -> CallError {
    const SILENCE: [&str; 6] =
        ["timed out", "Unable to contact", "Zero Bytes", "Connection re", "try again", "receive failure"];
    let prefix = format!("{program}: error: ");
    let lines: Vec<&str> = said
        .stderr
        .lines()
        .map(|line| line.trim().trim_start_matches(&prefix))
        .filter(|line| !line.is_empty())
        .collect();
    let why = text::clipped(&text::printable(&lines[lines.len().saturating_sub(3)..].join("; ")), 500);
    let why = Some(why).filter(|why| !why.is_empty()).or_else(|| text::last_line(said.stdout.as_bytes()));
    let why = why.unwrap_or(format!("{program} failed"));
    // Such as AssocMaxSubmitJobLimit or QOSGrpSubmitJobsLimit. The sentence after it is the same for every limit.
    if let Some(limit) = lines.iter().find(|line| line.contains("SubmitJob") && !line.contains(' ')) {
        CallError::SubmitLimit(text::clipped(&text::printable(limit), 100))
    } else if !has_exited || SILENCE.iter().any(|sign| why.contains(sign)) {
        CallError::Silent(why)
    } else {
        CallError::Refused(why)
    }
}

/// Moves what Slurm and the batch script have printed into the attempt's folder.
pub fn collect_output(pool: &Pool, attempt: &Attempt, slurm_job_id: &str) {
    let name = format!("{slurm_job_id}.out");
    // Slurm may never have started the script, or this has been done before.
    let _ = pool
        .my_folder(OUTPUT_FOLDER)
        .and_then(|folder| folder.rename(&name, &attempt.dir, files::SLURM_OUTPUT));
}

/// Why Slurm has stopped the attempt, by what it printed then. That outlasts the controller's memory.
pub fn stop_in_output(attempt: &Attempt) -> Option<Stop> {
    let output = attempt.tail_of(files::SLURM_OUTPUT);
    SlurmState::in_output(String::from_utf8_lossy(&output).rsplit(STARTS_AGAIN).next()?)?.stop()
}

/// What the batch script has printed of a module that it could not load. bash goes on after that.
pub(crate) fn module_fault(attempt: &Attempt) -> Option<String> {
    const SIGNS: [&str; 4] = [
        "module: command not found",
        "ml: command not found",
        "Lmod has detected the following error",
        "Unable to locate a modulefile",
    ];
    let output = attempt.tail_of(files::SLURM_OUTPUT);
    String::from_utf8_lossy(&output)
        .lines()
        .find(|line| SIGNS.iter().any(|sign| line.contains(sign)))
        .map(|line| text::clipped(&text::printable(line), 300))
}

/// Slurm may have stopped the batch script before it got to the attempt, and has then started it again.
pub(crate) fn disown_earlier_stop(attempt: &Attempt) {
    if stop_in_output(attempt).is_some() {
        eprintln!("{STARTS_AGAIN}");
    }
}
