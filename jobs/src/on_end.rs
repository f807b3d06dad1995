//! `--on-end` and `--on-batch-end`: shell text that runs once, in a process of its own.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use gpudibs_pool::{
    Dir, OrLog, OsText, Pool, Result, WithPath, account, duration, error_log, random_hex, variables,
};
use gpudibs_process::child::{Child, ChildError, Output};
use gpudibs_process::{detach, programs, roles, sys};
use serde::{Deserialize, Serialize};

use crate::environment::{self, Environment};
use crate::{Attempt, AttemptId, Batch, Claimant, End, Status, files, privacy};

#[derive(Serialize, Deserialize)]
enum Occasion {
    Job(AttemptId, End),
    Batch(String),
}

/// Runs a job's `--on-end` text, at most once. A failure of the text is not an error.
pub fn after_job(pool: &Pool, attempt: &Attempt, end: &End) {
    if !attempt.dir.has(files::ON_END_MARK).unwrap_or(false) {
        start(pool, Occasion::Job(attempt.id.clone(), end.clone()));
    }
}

/// Runs a batch's `--on-batch-end` text if all its jobs have ended. Each job writes its end before it looks at the
/// others, so of two that end together, at least one sees both ends.
pub fn after_batch(pool: &Pool, id: &str) {
    let is_due = |batch: Batch| batch.has_ended(&pool.jobs()?);
    if Batch::if_sealed(pool, id).and_then(|batch| batch.map_or(Ok(false), is_due)).unwrap_or(false) {
        start(pool, Occasion::Batch(id.into()));
    }
}

fn start(pool: &Pool, occasion: Occasion) {
    detach::start::<()>(roles::ON_END, &(OsText::new(pool.path()), occasion))
        .or_log("start the --on-end text");
}

pub fn main() -> io::Result<()> {
    let (pool, occasion): (OsText, Occasion) = detach::take_order()?;
    sys::allow_waiting();
    error_log::start(roles::ON_END, pool.as_path());
    Pool::open(pool.as_path())
        .and_then(|pool| match occasion {
            Occasion::Job(id, end) => for_job(&pool, &Attempt::open_mine(&pool, &id)?, &end),
            Occasion::Batch(id) => {
                Batch::open(&pool, &account::my_name(), &id)?.map_or(Ok(()), |batch| for_batch(&pool, batch))
            }
        })
        .or_log("run the --on-end text");
    if is_in_slurm() {
        detach::answer(&());
    }
    Ok(())
}

/// Slurm kills what a job leaves behind, so there the caller is kept waiting until the text has run.
fn is_in_slurm() -> bool {
    std::env::var_os(variables::SENT_TO_SLURM).is_some()
}

fn for_job(pool: &Pool, attempt: &Attempt, end: &End) -> Result<()> {
    let spec = attempt.spec()?;
    let host = match attempt.claimant()? {
        Some(Claimant::Run(run)) => run.host().into(),
        _ => String::new(),
    };
    let environment =
        environment::for_job(&spec, attempt.environment()?, pool.settings.host(&host).transport);
    let (mut command, log_mode) = (shell(environment, spec.run_dir().as_path()), spec.file_mode);
    command.env(variables::OUTPUT, spec.output_dir(attempt.parent()));
    command.env(variables::JOB_DIR, attempt.dir.path()).envs([
        (variables::JOB_ID, spec.job_id.to_string()),
        (variables::JOB_NAME, spec.job_name),
        (variables::ATTEMPT, spec.attempt.to_string()),
        (variables::HOST, host),
        (variables::STATUS, end.status.to_string()),
        (variables::EXIT_CODE, end.exit_code.map(|code| code.to_string()).unwrap_or_default()),
        (variables::REASON, end.reason.clone().unwrap_or_default()),
    ]);
    run_once(pool, &attempt.dir, [files::ON_END_MARK, files::ON_END_LOG], log_mode, command)
}

/// Runs the `--on-batch-end` text. It runs again for a batch that has gained jobs since it last ended.
fn for_batch(pool: &Pool, batch: Batch) -> Result<()> {
    let Some(seal) = batch.seal()? else { return Ok(()) };
    let mut counts = BTreeMap::new();
    batch
        .outcomes(pool)?
        .into_iter()
        .for_each(|status| *counts.entry(status.unwrap_or(Status::Queued)).or_insert(0) += 1);
    let status = if counts.keys().all(|&status| status == Status::Completed) {
        Status::Completed
    } else {
        Status::Failed
    };
    let Some(environment) = batch.sealed_environment(&seal)? else { return Ok(()) };
    let mut command = shell(environment, seal.workdir.as_path());
    command.envs([
        (variables::BATCH, batch.about.name.clone()),
        (variables::STATUS, status.to_string()),
        (variables::REASON, Status::tally(&counts)),
    ]);
    let size = batch.jobs()?.len();
    run_once(
        pool,
        &batch.dir.mine_alone()?,
        [&format!("on_end.{size}.started"), &format!("on_end.{size}.log")],
        privacy::OWNER,
        command,
    )
}

fn shell(environment: Environment, workdir: &Path) -> Command {
    let mut command = Command::new(programs::find_bash().unwrap_or_else(|| "bash".into()));
    // The text may hold a secret, such as a webhook's address, and argument lists are public.
    command.args(["-c", &format!("eval \"${}\"", variables::ON_END)]);
    command
        .env_clear()
        .envs(environment)
        .env_remove(variables::INPUT)
        .env_remove(variables::SCRIPT)
        .envs([variables::CUDA_MASK, variables::ROCR_MASK].map(|mask| (mask, "")));
    command.current_dir(if workdir.is_dir() { workdir } else { Path::new("/") });
    command
}

/// Several processes may find the same end. Only the one that links the marker file runs the text.
fn run_once(
    pool: &Pool,
    dir: &Dir,
    [mark, log_name]: [&str; 2],
    log_mode: u32,
    mut command: Command,
) -> Result<()> {
    let token = random_hex();
    dir.publish_once(mark, token.as_bytes(), 0o644)?;
    let is_mine = dir.read(mark, 64)?.is_some_and(|stands| stands == token.as_bytes());
    dir.sync().or_log("save the mark of --on-end");
    if !is_in_slurm() {
        detach::answer(&());
    }
    sys::restore_signals();
    if !is_mine {
        return Ok(());
    }
    let mut log = dir.append(log_name, log_mode)?;
    let outcome = log.try_clone().and_then(|output| {
        command.stdin(Stdio::null()).stderr(output.try_clone()?).stdout(output);
        run_within(command, pool.settings.jobs.on_end_timeout)
    });
    outcome.or_else(|error| writeln!(log, "gpudibs: {error}")).with_path("write", dir.join(log_name))
}

fn run_within(command: Command, limit: Duration) -> io::Result<()> {
    match Child::spawn(command)?.finish(limit, || false) {
        Ok(Output { status: Some(status), .. }) if !status.success() => {
            Err(io::Error::other(format!("the text failed ({status})")))
        }
        Ok(_) => Ok(()),
        Err(ChildError::TimedOut(_)) => {
            Err(io::Error::other(format!("the text was killed after {}", duration::format(limit))))
        }
        Err(error) => Err(io::Error::other(error)),
    }
}
