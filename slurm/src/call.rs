//! Running one of Slurm's programs, and telling its kinds of failure apart.

use std::ffi::OsStr;

use gpudibs_jobs::Attempt;
use gpudibs_pool::{Pool, Timestamp, duration, text};
use gpudibs_process::child::{Child, ChildError, Input};

use crate::environment::command;

const MOST_OUTPUT: usize = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("cannot run {0}: {1}")]
    NoProgram(String, std::io::Error),
    /// Slurm gave no clear answer. What was asked may have been done all the same.
    #[error("Slurm does not answer: {0}")]
    Silent(String),
    /// A limit on submitted jobs, by its name. Slurm would take the job once others have ended.
    #[error("Slurm takes no more of your jobs ({0})")]
    SubmitLimit(String),
    /// The partition takes no jobs at present, as during maintenance.
    #[error("{0}")]
    Closed(String),
    /// Slurm does not know a job that this one is to wait for, or knows that it has failed.
    #[error("{0}")]
    BadDependency(String),
    #[error("{0}")]
    Refused(String),
}

pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

/// Runs one of Slurm's programs to its end, or for the pool's `slurm.timeout`.
pub fn call(pool: &Pool, program: &str, arguments: &[impl AsRef<OsStr>]) -> Result<Printed, CallError> {
    call_for(None, pool, program, arguments)
}

/// Like [`call`], for a program such as `sbatch` that hands its environment on to `job`.
pub fn call_for(
    job: Option<&Attempt>,
    pool: &Pool,
    program: &str,
    arguments: &[impl AsRef<OsStr>],
) -> Result<Printed, CallError> {
    let mut command = command(program, job);
    command.args(arguments).envs(job.is_none().then_some(("SLURM_TIME_FORMAT", "%s")));
    let timeout = pool.settings.slurm.timeout;
    let mut child = Child::capture(command, Input::EMPTY, MOST_OUTPUT)
        .map_err(|error| CallError::NoProgram(program.into(), error))?;
    let output = child.finish(timeout, || false).map_err(|error| match error {
        ChildError::TimedOut(_) => {
            CallError::Silent(format!("{program} took more than {}", duration::format(timeout)))
        }
        error => CallError::Silent(format!("{program}: {error}")),
    })?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into());
    let printed = Printed { stdout, stderr };
    match output.status.and_then(|status| status.code()) {
        Some(0) => Ok(printed),
        code => Err(failure(program, &printed, code.is_some())),
    }
}

/// A time as [`call`] has Slurm print it. `None` for a word such as `N/A`.
pub fn time_in(text: &str) -> Option<Timestamp> {
    text.trim().parse::<u32>().ok().map(|seconds| Timestamp::from_micros(i64::from(seconds) * 1_000_000))
}

/// Slurm's programs tell their errors apart only by their words.
fn failure(program: &str, printed: &Printed, has_exited: bool) -> CallError {
    const SILENCE: [&str; 6] =
        ["timed out", "Unable to contact", "Zero Bytes", "Connection re", "try again", "receive failure"];
    let prefix = format!("{program}: error: ");
    let lines: Vec<&str> = printed
        .stderr
        .lines()
        .map(|line| line.trim().trim_start_matches(&prefix))
        .filter(|line| !line.is_empty())
        .collect();
    let why = text::clipped(&text::printable(&lines[lines.len().saturating_sub(3)..].join("; ")), 500);
    let why = Some(why).filter(|why| !why.is_empty()).or_else(|| text::last_line(printed.stdout.as_bytes()));
    let why = why.unwrap_or(format!("{program} failed"));
    // Such as AssocMaxSubmitJobLimit or QOSGrpSubmitJobsLimit. The sentence after it is the same for every limit.
    if let Some(limit) = lines.iter().find(|line| line.contains("SubmitJob") && !line.contains(' ')) {
        CallError::SubmitLimit(text::clipped(&text::printable(limit), 100))
    } else if !has_exited || SILENCE.iter().any(|sign| why.contains(sign)) {
        CallError::Silent(why)
    } else if why.contains("inactive or drain") {
        CallError::Closed(why)
    } else if why.contains("ependency") {
        CallError::BadDependency(why)
    } else {
        CallError::Refused(why)
    }
}
