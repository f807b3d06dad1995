//! `--on-end`: shell text that runs once when a job has ended, in a process of its own.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, AttemptId, Claimant, End, files};
use gpudibs_pool::{OsText, Pool, Result, WithPath, duration, random_hex, variables};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::supervisor::job_environment;
use crate::{detach, entry, script, sys};

#[derive(Serialize, Deserialize)]
struct Order {
    pool: OsText,
    attempt: AttemptId,
    end: End,
}

/// Returns once the text has been given its one chance to run. Nothing that it does is an error.
pub(crate) fn start(pool: &Pool, attempt: &Attempt, end: &End) {
    if !attempt.dir.has(files::ON_END_MARK).unwrap_or(false) {
        let _ = detach::start::<()>(
            entry::ON_END,
            &Order { pool: OsText::new(pool.path()), attempt: attempt.id.clone(), end: end.clone() },
        );
    }
}

pub fn main() -> io::Result<()> {
    let order: Order = detach::take_order()?;
    sys::allow_waiting();
    let _ = run(&order);
    Ok(())
}

fn run(Order { pool, attempt, end }: &Order) -> Result<()> {
    let pool = Pool::open(pool.as_path())?;
    let attempt = Attempt::open_mine(&pool, attempt)?;
    // Several processes may conclude one attempt. As with a claim, the link decides.
    let token = random_hex();
    attempt.dir.publish_once(files::ON_END_MARK, token.as_bytes(), 0o644)?;
    let is_mine = attempt.dir.read(files::ON_END_MARK, 64)?.is_some_and(|stands| stands == token.as_bytes());
    let _ = attempt.dir.sync();
    detach::answer(&());
    sys::restore_signals();
    if !is_mine {
        return Ok(());
    }
    let (path, mut log) = (attempt.dir.join(files::ON_END_LOG), attempt.dir.append(files::ON_END_LOG)?);
    let mut command = command(&pool, &attempt, end)?;
    let outcome = log.try_clone().and_then(|output| {
        command.stdin(Stdio::null()).stderr(output.try_clone()?).stdout(output);
        run_within(command, pool.settings.jobs.on_end_timeout)
    });
    outcome.or_else(|error| writeln!(log, "gpudibs: {error}")).with_path("write", path)
}

fn command(pool: &Pool, attempt: &Attempt, end: &End) -> Result<Command> {
    let spec = attempt.spec()?;
    let host = match attempt.claim()?.map(|claim| claim.by) {
        Some(Claimant::Run(run)) => run.host,
        _ => String::new(),
    };
    let mut command = Command::new(script::find_bash().unwrap_or_else(|| "bash".into()));
    // The text may hold a secret, such as a webhook's address, and argument lists are public.
    command.args(["-c", &format!("eval \"${}\"", variables::ON_END)]).process_group(0);
    command.env_clear().envs(job_environment(
        &spec,
        attempt.environment()?,
        pool.settings.host(&host).transport,
    ));
    command.env(variables::JOB_DIR, attempt.dir.path()).envs([
        ("CUDA_VISIBLE_DEVICES", String::new()),
        (variables::JOB_ID, spec.job_id.to_string()),
        (variables::JOB_NAME, spec.job_name.replace('\0', "")),
        (variables::ATTEMPT, spec.attempt.to_string()),
        (variables::HOST, host),
        (variables::STATUS, end.status.to_string()),
        (variables::EXIT_CODE, end.exit_code.map(|code| code.to_string()).unwrap_or_default()),
        (variables::REASON, end.reason.clone().unwrap_or_default()),
    ]);
    let workdir = spec.workdir.path.as_path();
    command.current_dir(if workdir.is_dir() { workdir.as_os_str() } else { OsStr::new("/") });
    Ok(command)
}

fn run_within(mut command: Command, limit: Duration) -> io::Result<()> {
    let (mut child, began) = (command.spawn()?, Instant::now());
    while began.elapsed() < limit {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(io::Error::other(format!("the --on-end text failed ({status})"))),
            None => std::thread::sleep(Duration::from_millis(20)),
        }
    }
    killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL)?;
    child.wait()?;
    Err(io::Error::other(format!("the --on-end text was killed after {}", duration::format(limit))))
}
