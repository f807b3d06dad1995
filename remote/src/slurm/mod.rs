//! What both a login node and a compute node need of Slurm: calling it, and reading how it ended a job.
//!
//! Slurm owns the GPUs, so there are no locks. The batch script runs the same supervisor, which claims the
//! attempt and writes the same files. An automatic retry is the same Slurm job, requeued, so that what depends
//! on it keeps waiting.

mod listing;
mod state;

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{Attempt, Stop, files};
use gpudibs_pool::{Pool, digest, duration, text, variables};
pub use listing::{Listing, comment, sync};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
pub use state::SlurmState;

/// Under `users/<user>/`. Slurm writes there, since the tasks of an array cannot each name a folder.
pub const OUTPUT_FOLDER: &str = "slurm";
const MOST_OUTPUT: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("cannot run {0}: {1}")]
    NoProgram(String, std::io::Error),
    /// What was asked may have been done all the same.
    #[error("Slurm does not answer: {0}")]
    Silent(String),
    #[error("{0}")]
    Refused(String),
}

pub struct Said {
    pub stdout: String,
    pub stderr: String,
}

/// Slurm keeps a job's environment where its administrators can read it, so it is given little. A digest of
/// each value lets the supervisor tell what Slurm and the template have set since.
pub fn command(program: &str) -> Command {
    const KEPT: [&str; 9] =
        ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TERM", "LD_LIBRARY_PATH", "KRB5CCNAME"];
    const FAMILIES: [&str; 9] = [
        "SLURM_CONF",
        "SLURM_CLUSTERS",
        "SBATCH_ACCOUNT",
        "SBATCH_PARTITION",
        "SBATCH_QOS",
        "MODULE",
        "LMOD_",
        variables::SCRATCH,
        "GPUDIBS_FAULTS",
    ];
    let is_kept = |name: &str| KEPT.contains(&name) || FAMILIES.iter().any(|start| name.starts_with(start));
    let kept: Environment =
        std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_kept)).collect();
    let marks: Vec<String> = kept.iter().map(|(name, value)| mark(name, value)).collect();
    let mut command = Command::new(program);
    command.env_clear().envs(kept).env(variables::SENT_TO_SLURM, marks.join(" "));
    command
}

/// A job's environment: what its user sent, under what Slurm and the template have set.
pub(crate) fn job_environment(mut sent: Environment) -> Environment {
    // They describe the job from which this one was submitted.
    sent.retain(|name, _| !name.as_encoded_bytes().starts_with(b"SLURM"));
    let marks = std::env::var(variables::SENT_TO_SLURM).unwrap_or_default();
    let own = std::env::vars_os().filter(|(name, _)| name != variables::SENT_TO_SLURM);
    let (unchanged, set): (Vec<(OsString, OsString)>, Vec<_>) =
        own.partition(|(name, value)| marks.contains(&mark(name, value)));
    let mut environment: Environment = unchanged.into_iter().chain(sent).chain(set).collect();
    environment.retain(|name, value| name != "TMPDIR" || std::path::Path::new(value).is_dir());
    environment
}

fn mark(name: &OsStr, value: &OsStr) -> String {
    digest(&[name.as_encoded_bytes(), b"=", value.as_encoded_bytes()].concat())
}

/// Runs one of Slurm's programs to its end, or for the pool's `slurm.timeout`.
pub fn call(pool: &Pool, program: &str, arguments: &[impl AsRef<OsStr>]) -> Result<Said, CallError> {
    let mut command = command(program);
    command
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0);
    let mut child = command.spawn().map_err(|error| CallError::NoProgram(program.into(), error))?;
    let (group, (done, finished)) = (Pid::from_raw(child.id() as i32), mpsc::channel());
    std::thread::spawn(move || {
        let stderr = child.stderr.take();
        let errors = std::thread::spawn(|| read_all(stderr));
        let said = Said { stdout: read_all(child.stdout.take()), stderr: errors.join().unwrap_or_default() };
        done.send((child.wait(), said))
    });
    let timeout = pool.settings.slurm.timeout;
    let Ok((status, said)) = finished.recv_timeout(timeout) else {
        let _ = killpg(group, Signal::SIGKILL);
        return Err(CallError::Silent(format!("{program} took more than {}", duration::format(timeout))));
    };
    match status {
        Ok(status) if status.success() => Ok(said),
        status => Err(failure(program, &said, status.is_ok_and(|status| status.code().is_some()))),
    }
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
    if !has_exited || SILENCE.iter().any(|sign| why.contains(sign)) {
        CallError::Silent(why)
    } else {
        CallError::Refused(why)
    }
}

fn read_all(pipe: Option<impl Read>) -> String {
    let mut bytes = Vec::new();
    let _ = pipe.map(|pipe| pipe.take(MOST_OUTPUT).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into()
}

/// Moves what Slurm and the batch script have printed into the attempt's folder.
pub fn collect_output(pool: &Pool, attempt: &Attempt, slurm_job_id: &str) {
    let name = format!("{slurm_job_id}.out");
    let _ = pool
        .my_folder(OUTPUT_FOLDER)
        .and_then(|folder| folder.rename(&name, &attempt.dir, files::SLURM_OUTPUT));
}

/// Why Slurm has stopped the attempt, by what it printed then. That outlasts the controller's memory.
pub fn stop_in_output(attempt: &Attempt) -> Option<Stop> {
    SlurmState::in_output(&String::from_utf8_lossy(&attempt.tail_of(files::SLURM_OUTPUT)))?.stop()
}
