//! Telling a launcher what has become of its attempts on this host.

use std::ffi::OsString;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStringExt;

use gpudibs_jobs::{Attempt, Change, Claimant, End, State, Status, Stream};
use gpudibs_pool::{OrLog, OsText, Pool, Result, folders};
use gpudibs_protocol::synced::{Progress, Watched, WatchedRun};

use super::offer;
use crate::orphans;

/// The most bytes of logs in one reply. In JSON, one byte can take six.
const MOST_OUTPUT: u64 = 2 << 20;

pub fn all(pool: &Pool, watched: &[WatchedRun]) -> Result<Watched> {
    let most_output = MOST_OUTPUT / (2 * watched.len().max(1) as u64);
    let progress =
        |it| one(pool, it, most_output).unwrap_or_else(|error| Progress::Unknown(error.to_string()));
    Ok(Watched {
        runs: watched.iter().map(progress).collect(),
        locks_changed_at: pool.locks()?.changed_at()?,
    })
}

fn one(pool: &Pool, watched: &WatchedRun, most_output: u64) -> Result<Progress> {
    let WatchedRun { token, holder, remote_root, .. } = watched;
    if pool.remote_root() != Some(remote_root.as_path()) {
        return Ok(Progress::Unknown(format!(
            "it runs under {remote_root}, which is not its remote_root now"
        )));
    }
    let Some(attempt) = Attempt::open(&pool.jobs()?, &watched.attempt)? else { return Ok(Progress::Missing) };
    // On a full disk the `cancel` file cannot be written, and the signal below must suffice.
    let _ = watched.is_cancelled.then(|| attempt.request_cancel());
    if !attempt.has_claim()? {
        if holder.supervisor_here().is_some() {
            if watched.is_outdated {
                // The supervisor looks for changes once it has its claim, and then runs nothing.
                attempt.record_change(&Change::Terms(attempt.spec()?.terms().into()))?;
            }
            return offer::accept(&attempt, token, holder).map(|()| Progress::Told);
        }
        attempt.end_before_start(End::declared(Status::Lost, "its supervisor has given up"))?;
    }
    if !attempt.claim()?.is_some_and(|claim| claim.token == *token && matches!(claim.by, Claimant::Run(_))) {
        return Ok(Progress::NeverStarted);
    }
    if watched.is_cancelled {
        orphans::hasten_cancel(pool, &attempt)?;
    } else if attempt.state()?.end().is_none() {
        orphans::settle(pool, &attempt)?;
    }
    Ok(match attempt.state()? {
        State::Ended(_, end) => Progress::Ended(end),
        _ if holder.group.is_gone() && folders::free_bytes(pool.path()) == Some(0) => Progress::Unknown(
            format!("its end cannot be recorded until there is room on the host's disk, in {remote_root}"),
        ),
        state => Progress::Alive {
            is_running: matches!(state, State::Running(_)),
            usage: attempt.usage(),
            output: [0, 1].map(|at| output(&attempt, Stream::BOTH[at], watched.offsets[at], most_output)),
        },
    })
}

fn output(attempt: &Attempt, stream: Stream, offset: u64, most: u64) -> OsText {
    let mut bytes = Vec::new();
    if let Ok(Some(mut log)) = attempt.dir.open_file(stream.file()) {
        log.seek(SeekFrom::Start(offset))
            .and_then(|_| log.take(most).read_to_end(&mut bytes))
            .or_log("read a job's log");
    }
    OsText(OsString::from_vec(bytes))
}
