//! The line in the user's crontab that starts their runner after a reboot, and what that line runs.

use std::io;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use gpudibs_jobs::{Tickets, index};
use gpudibs_pool::text::{self, quote};
use gpudibs_pool::{Pool, digest, error_log};
use gpudibs_process::child::{Child, ChildError, Input, Output};
use gpudibs_process::{programs, roles};
use gpudibs_protocol::{HostFault, Settle};

use crate::clean_locks;

const TIMEOUT: Duration = Duration::from_secs(20);
const MOST_CRONTAB_BYTES: usize = 4 << 20;
/// cron may start before the shared disk is mounted, so this waits for up to an hour. It runs only a helper that is the
/// user's own, since anyone may have been able to write into the empty mount point.
const SCRIPT: &str = r#"for i in $(seq 720); do [ -O "$0" ] && exec "$0" "$@"; sleep 5; done"#;
/// The cron of Debian and of Red Hat cut a longer command short.
const LONGEST_LINE: usize = 990;

/// Installs or removes the line for this pool and host. The user's other lines stay as they are.
pub fn set(pool: &Pool, host: &str, is_on: bool) -> Result<(), HostFault> {
    let (old, mark) = (read()?, mark(pool, host));
    let lines = old.split_inclusive(|&byte| byte == b'\n');
    let mut new =
        lines.filter(|line| !line.trim_ascii_end().ends_with(mark.as_bytes())).collect::<Vec<_>>().concat();
    if is_on {
        new.extend((!new.is_empty() && !new.ends_with(b"\n")).then_some(b'\n'));
        new.extend(line(&programs::current_helper(pool)?, pool.path(), host, &mark)?);
    }
    if new != old {
        let output = crontab("-", new)?;
        output.is_success().then_some(()).ok_or_else(|| refusal(&output))?;
    }
    Ok(())
}

/// False also where the user can have no crontab.
pub fn is_on(pool: &Pool, host: &str) -> bool {
    read().is_ok_and(|lines| String::from_utf8_lossy(&lines).contains(&mark(pool, host)))
}

/// The `autostart` role: settles the jobs that the reboot has ended, and starts the runner if jobs wait.
pub fn main(pool: &Path, host: &str) -> gpudibs_pool::Result<()> {
    error_log::start(roles::AUTOSTART, pool);
    let pool = Pool::open(pool)?;
    let request = Settle {
        attempts: index::attempts_on(&pool, host)?,
        revive: !Tickets::mine(&pool)?.ids()?.is_empty(),
    };
    clean_locks::settle_all(&pool, host, &request).errors.iter().for_each(error_log::write);
    Ok(())
}

/// The comment at the end of the line, by which it is found again.
fn mark(pool: &Pool, host: &str) -> String {
    let path = pool.path().canonicalize().unwrap_or_else(|_| pool.path().into());
    format!(
        "# gpudibs autostart {}",
        digest(&[path.as_os_str().as_encoded_bytes(), b" ", host.as_bytes()].concat())
    )
}

fn line(helper: &Path, pool: &Path, host: &str, mark: &str) -> Result<Vec<u8>, HostFault> {
    let words =
        [quote(SCRIPT), quote(helper), roles::AUTOSTART.into(), quote(pool), quote(host), mark.into()];
    let mut line = b"@reboot /bin/sh -c ".to_vec();
    for byte in words.join(&b' ') {
        // cron takes a bare % for the end of the command, and drops the backslash before one.
        line.extend((byte == b'%').then_some(b'\\').into_iter().chain([byte]));
    }
    if line.len() > LONGEST_LINE || line.windows(3).any(|bytes| bytes == br"\\%") {
        return Err(HostFault::Other(
            "cron cannot take the pool's path: it is too long, or has \\% in it".into(),
        ));
    }
    line.push(b'\n');
    Ok(line)
}

/// The user's crontab. One that cannot be read must not pass for an empty one, which would then replace it.
fn read() -> Result<Vec<u8>, HostFault> {
    match crontab("-l", Vec::new())? {
        output if output.is_success() => Ok(output.stdout),
        // `crontab` tells this from a fault by its words alone.
        output if output.stderr.starts_with(b"no crontab for") => Ok(Vec::new()),
        output => Err(refusal(&output)),
    }
}

fn crontab(argument: &str, input: Vec<u8>) -> Result<Output, HostFault> {
    let mut command = Command::new("crontab");
    command.arg(argument).env("LC_ALL", "C");
    let child = Child::capture(command, Input::Bytes(input), MOST_CRONTAB_BYTES).map_err(ChildError::from);
    child.and_then(|mut child| child.finish(TIMEOUT, || false)).map_err(|error| match error {
        ChildError::Io(error) if error.kind() == io::ErrorKind::NotFound => {
            HostFault::Other("cron is not installed".into())
        }
        error => HostFault::Other(format!("cannot run crontab: {error}")),
    })
}

fn refusal(output: &Output) -> HostFault {
    HostFault::Other(format!(
        "crontab failed: {}",
        text::clipped(&text::printable(text::decode(&output.stderr).trim()), 300)
    ))
}
