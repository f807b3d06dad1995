//! `--on-end` and `--on-batch-end`: shell text that runs once, in a process of its own.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{Attempt, AttemptId, Batch, Claimant, End, Status, files, privacy};
use gpudibs_pool::{Dir, OsText, Pool, Result, WithPath, account, duration, random_hex, variables};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::supervisor::job_environment;
use crate::{detach, entry, script, sys};

#[derive(Serialize, Deserialize)]
enum Occasion {
    Job(AttemptId, End),
    Batch(String),
}

/// Returns once the text has been given its one chance to run. Nothing that it does is an error.
pub(crate) fn after_job(pool: &Pool, attempt: &Attempt, end: &End) {
    if !attempt.dir.has(files::ON_END_MARK).unwrap_or(false) {
        start(pool, Occasion::Job(attempt.id.clone(), end.clone()));
    }
}

/// The same for a batch, if all of it has ended. Each job writes its end before it looks at the
/// others, so of two last ones at least one sees both.
pub fn after_batch(pool: &Pool, id: &str) {
    let is_due = |batch: Batch| Ok(batch.seal()?.is_some() && batch.has_ended(&pool.jobs()?)?);
    if Batch::open(pool, &account::my_name(), id)
        .and_then(|batch| batch.map_or(Ok(false), is_due))
        .unwrap_or(false)
    {
        start(pool, Occasion::Batch(id.into()));
    }
}

fn start(pool: &Pool, occasion: Occasion) {
    let _ = detach::start::<()>(entry::ON_END, &(OsText::new(pool.path()), occasion));
}

pub fn main() -> io::Result<()> {
    let (pool, occasion): (OsText, Occasion) = detach::take_order()?;
    sys::allow_waiting();
    let _ = Pool::open(pool.as_path()).and_then(|pool| match occasion {
        Occasion::Job(id, end) => for_job(&pool, &Attempt::open_mine(&pool, &id)?, &end),
        Occasion::Batch(id) => {
            Batch::open(&pool, &account::my_name(), &id)?.map_or(Ok(()), |batch| for_batch(&pool, batch))
        }
    });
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
        Some(Claimant::Run(run)) => run.host,
        _ => String::new(),
    };
    let environment = job_environment(&spec, attempt.environment()?, pool.settings.host(&host).transport);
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

/// A batch that has grown since it last ended is told of again.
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
    let mut command = Command::new(script::find_bash().unwrap_or_else(|| "bash".into()));
    // The text may hold a secret, such as a webhook's address, and argument lists are public.
    command.args(["-c", &format!("eval \"${}\"", variables::ON_END)]).process_group(0);
    command.env_clear().envs(environment).env_remove(variables::INPUT).env("CUDA_VISIBLE_DEVICES", "");
    command.current_dir(if workdir.is_dir() { workdir } else { Path::new("/") });
    command
}

/// Several processes may find the same end. As with a claim, the link decides.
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
    let _ = dir.sync();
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

fn run_within(mut command: Command, limit: Duration) -> io::Result<()> {
    let (mut child, began) = (command.spawn()?, Instant::now());
    while began.elapsed() < limit {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(io::Error::other(format!("the text failed ({status})"))),
            None => std::thread::sleep(Duration::from_millis(20)),
        }
    }
    killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL)?;
    child.wait()?;
    Err(io::Error::other(format!("the text was killed after {}", duration::format(limit))))
}
