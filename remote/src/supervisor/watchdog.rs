//! What takes over if a supervisor is killed.
//!
//! The watchdog is a bash that waits on a pipe from the supervisor. When that closes, it copies the job's output
//! until the job has let go of it, and has the helper keep the time limit. It is in the job's process group, so the
//! attempt is not over before its logs are whole. It also holds the job's ports and its machine-wide locks.
//!
//! A job that runs without `launch.sh` has no watchdog until it needs one: its [leader](super::direct_leader) stands guard.
//!
//! Until then it sends the supervisor CONT every two seconds. A stopped supervisor would keep no time limit, copy no
//! output and release no card.

use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use gpudibs_jobs::{Attempt, Claimant, Stop, Stream};
use gpudibs_locks::Life;
use gpudibs_pool::Pool;
use gpudibs_process::programs::{self, find_bash};
use gpudibs_process::sys;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::unistd::Pid;

use super::output::Output;
use crate::hand_over::hand_over;
use crate::{descendants, orphans, warning};

/// The paths come in variables, so that a `pkill -f gpudibs` does not end it with the supervisor.
const SCRIPT: &str = r#"trap '' HUP INT QUIT TERM USR1 USR2; unset TMOUT
while read -r -t 2 _; [ $? -gt 128 ]; do kill -CONT $PPID; done
"$helper" watchdog "$pool" "$attempt" "$rank" &
{ cat <&$1; cat <&$2; } >>"$stdout" & { cat <&$3; cat <&$4; } >>"$stderr"; wait"#;

pub struct Watchdog {
    pub pid: Pid,
    _supervisor_link: PipeWriter,
}

/// The node of a job that a watchdog looks after.
pub struct Watched<'a> {
    pub pool: &'a Path,
    pub attempt: &'a Path,
    pub rank: usize,
    /// Where the node's logs are.
    pub folder: &'a Path,
    pub leader: Pid,
}

/// How many of a watchdog's descriptors are pipes.
const PIPES: usize = 4;

impl Watchdog {
    /// What a watchdog takes over: the job's pipes, and then its ports and its machine-wide locks.
    pub fn descriptors<'a>(output: &'a Output, held: &'a [UnixDatagram]) -> Vec<BorrowedFd<'a>> {
        output.pipes().concat().into_iter().chain(held.iter().map(AsFd::as_fd)).collect()
    }

    /// Call it while this process has one thread: any other child would inherit the descriptors too.
    pub fn start(job: &Watched, inherited: &[BorrowedFd]) -> io::Result<Watchdog> {
        let (input, supervisor_link) = io::pipe()?;
        let mut command = Command::new(find_bash().ok_or_else(|| io::Error::other("bash is not installed"))?);
        command
            .args(["--norc", "-p", "-c", SCRIPT, "watchdog"])
            .args(inherited.iter().take(PIPES).map(|pipe| pipe.as_raw_fd().to_string()));
        command.env("helper", programs::helper()?);
        command.env("pool", job.pool).env("attempt", job.attempt).env("rank", job.rank.to_string());
        command
            .env("stdout", job.folder.join(Stream::Stdout.file()))
            .env("stderr", job.folder.join(Stream::Stderr.file()));
        command.env("PATH", format!("/usr/bin:/bin:{}", std::env::var("PATH").unwrap_or_default()));
        command.stdin(input).stdout(Stdio::null()).stderr(Stdio::null()).process_group(job.leader.as_raw());

        let set_all =
            |flags| inherited.iter().try_for_each(|fd| fcntl(fd, FcntlArg::F_SETFD(flags)).map(drop));
        set_all(FdFlag::empty())?;
        let child = sys::with_default_signals(&mut command).spawn();
        set_all(FdFlag::FD_CLOEXEC)?;
        Ok(Watchdog { pid: Pid::from_raw(child?.id() as i32), _supervisor_link: supervisor_link })
    }
}

/// The helper's part, for a job that has lost its supervisor: it warns the job, and stops it at its time limit. It
/// goes on with a stop that had begun, and stops a pre-emptible job at once, since nobody else would have that give way.
/// For a node of a job across hosts it stays to the end, since the other nodes must hear of that, and it of theirs.
pub(crate) fn keep_time_limit(
    pool: &Path,
    job_dir: &Path,
    rank: usize,
) -> Result<(), Box<dyn std::error::Error>> {
    sys::detach()?;
    let (pool, attempt) = (Pool::open(pool)?, Attempt::at(job_dir)?);
    let (Some(Claimant::Run(whole)), spec) = (attempt.claimant()?, attempt.current_spec()?) else {
        return Ok(());
    };
    let (run, folder) = (*whole.parts().get(rank).ok_or("the job has no such node")?, attempt.of_rank(rank)?);
    let is_stop_due = || orphans::stop_due(&attempt, &folder, &spec, run).is_some();
    let goes_on = || run.holder.life() == Life::Alive && !(whole.spans_hosts() && is_stop_due());
    let sleep_until = |age: Duration| {
        while goes_on() && run.started_at.age() <= age {
            let left = age.saturating_sub(run.started_at.age());
            std::thread::sleep(left.clamp(Duration::from_millis(10), Duration::from_secs(1)));
        }
        goes_on()
    };
    // The pipe from the supervisor closes moments before the supervisor is seen to be gone.
    while !run.holder.supervisor.is_gone() {
        std::thread::sleep(Duration::from_millis(10));
    }
    if !is_stop_due() {
        let Some(limit) = spec.time_limit().or(whole.spans_hosts().then_some(Duration::MAX)) else {
            return Ok(());
        };
        if let Some(warning) =
            spec.warning.as_ref().filter(|_| folder.recorded_stop() != Some(Stop::Warned(limit)))
            && sleep_until(limit.saturating_sub(warning.lead()))
        {
            // Without the record, a job that saves and exits with 0 would pass for completed.
            if folder.record_stop(Stop::Warned(limit)).is_ok() {
                warning::send(
                    warning,
                    Pid::from_raw(run.holder.group.pid),
                    &descendants::of_orphans(&run.holder, &[]),
                );
            }
        }
        sleep_until(limit);
    }
    if orphans::settle(&pool, &attempt)?.is_some_and(|end| end.retry) && run.unshared.is_none() {
        hand_over(&pool, run.host(), &[])?;
    }
    Ok(())
}
