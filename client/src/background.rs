//! Starting `gpudibs background TASK`, for work that must not hold up a command or end with it.

use std::io;
use std::process::{Child, Command, Stdio};

use gpudibs_jobs::AttemptId;
use gpudibs_pool::OrLog;
use gpudibs_process::{logind, programs, roles, sys};

use crate::context::Context;
use crate::failure::Failure;

/// The task that asks about jobs and runners that have gone quiet.
pub const RECONCILE: &str = "reconcile";
/// In that task's arguments, this stands before a host that is to be probed. The other arguments are attempts.
pub const PROBE_PREFIX: &str = "probe=";
const MOST_ATTEMPTS: usize = 1000;

/// Starts the background reconcile. `None` if it cannot be started; the user's next command then tries again.
pub fn reconcile(context: &Context, attempts: &[AttemptId], hosts_to_probe: &[String]) -> Option<Child> {
    context.mark_reconciled();
    let hosts = hosts_to_probe.iter().map(|host| format!("{PROBE_PREFIX}{host}"));
    let arguments = Vec::from_iter(hosts.chain(attempts.iter().take(MOST_ATTEMPTS).map(ToString::to_string)));
    command(context, RECONCILE, &arguments).and_then(spawn_detached).or_log("start the recovery")
}

/// For a back end's own task, which stays while jobs wait, and so must outlive a logout.
pub fn start_service(context: &Context, task: &str, arguments: &[String]) -> io::Result<()> {
    spawn_detached(logind::in_scope(command(context, task, arguments)?)).map(drop)
}

fn command(context: &Context, task: &str, arguments: &[String]) -> io::Result<Command> {
    let mut command = Command::new(programs::launcher()?);
    command.args([roles::BACKGROUND, task, "--pool"]).arg(context.pool.path()).args(arguments);
    Ok(command)
}

/// The user's folder may be deleted while the task runs, and `sbatch` would then fail. So the task starts in `/`.
fn spawn_detached(mut command: Command) -> io::Result<Child> {
    command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    sys::in_new_session(&mut command).spawn()
}

pub fn unknown_task(task: &str) -> Failure {
    Failure::usage(format!("there is no background task `{task}`"))
}
