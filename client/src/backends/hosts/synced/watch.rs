//! Keeping a job's folder in the pool up to date with its run on the host.

use std::time::Instant;

use gpudibs_jobs::index::{ACTIVE, HEARTBEAT_INTERVAL, Heartbeat};
use gpudibs_jobs::{Attempt, AttemptId, Claim, Claimant, End, Run, Status, Stream, Usage, files, settle};
use gpudibs_pool::{OrLog, OsText, Pool, Timestamp};
use gpudibs_protocol::synced::{Progress, Watch, Watched, WatchedRun};

use super::host::SyncedHost;
use crate::backends::hosts::ssh::HostError;

/// An attempt that has been claimed for the host, and whose end or results have yet to reach the pool.
pub struct RemoteRun {
    pub attempt: Attempt,
    pub run: Run,
    pub watched: WatchedRun,
    file_mode: u32,
    heartbeat: Heartbeat,
    shown_at: Option<Instant>,
    status: Status,
    usage: Option<Usage>,
    /// Why the attempt's state or results cannot be fetched, as last recorded in its folder.
    obstacle: Option<String>,
}

pub enum RunUpdate {
    Told,
    Quiet,
    Output,
    Over(RunEnd),
    Unknown(String),
}

pub enum RunEnd {
    Ended(End),
    NeverStarted,
    Missing,
}

impl SyncedHost {
    /// The attempt's run on this host. `None` if it has none here, or if its end and results are in the pool.
    pub(super) fn remote_run(&self, id: &AttemptId) -> gpudibs_pool::Result<Option<RemoteRun>> {
        let attempt = Attempt::open_mine(&self.pool, id)?;
        let Some(Claim { token, by: Claimant::Run(run) }) = attempt.claim()? else { return Ok(None) };
        let Some(place) = run.unshared.as_ref().filter(|_| run.host() == self.host.name) else {
            return Ok(None);
        };
        if let Some(end) = attempt.end()?.filter(|_| attempt.outstanding().is_none()) {
            return settle::conclude(&self.pool, &attempt, &end).map(|()| None);
        }
        let length =
            |stream: Stream| attempt.dir.stat(stream.file()).ok().flatten().map_or(0, |stat| stat.len);
        let watched = WatchedRun {
            attempt: id.clone(),
            token: token.clone(),
            holder: run.holder.clone(),
            remote_root: place.remote_root.clone(),
            is_cancelled: attempt.is_cancel_requested(),
            is_outdated: attempt.revision()? != run.revision(),
            offsets: Stream::BOTH.map(length),
        };
        let (heartbeat, status) = (
            Heartbeat { attempt: id.clone(), host: Some(run.host().to_owned()), token },
            attempt.status_word(),
        );
        Ok(Some(RemoteRun {
            obstacle: attempt.outstanding(),
            file_mode: attempt.file_mode(),
            attempt,
            run,
            watched,
            heartbeat,
            shown_at: None,
            status: status.unwrap_or(Status::Queued),
            usage: None,
        }))
    }

    /// Polls the host. Returns an update for each run, and when a lock was last taken or released there.
    pub(super) fn watch(
        &mut self,
        remote_runs: &mut [RemoteRun],
    ) -> Result<(Vec<RunUpdate>, Timestamp), HostError> {
        let Watched { runs, locks_changed_at } =
            self.ask(Watch(remote_runs.iter().map(|it| it.watched.clone()).collect()))?;
        if runs.len() != remote_runs.len() {
            return Err(HostError::Nonsense);
        }
        let updates = remote_runs
            .iter_mut()
            .zip(runs)
            .map(|(remote_run, progress)| remote_run.take(&self.pool, progress));
        Ok((updates.collect(), locks_changed_at))
    }
}

impl RemoteRun {
    /// Makes the next poll tell the host to cancel the run, even if the `cancel` file could not be written.
    pub fn cancel(&mut self) {
        self.watched.is_cancelled = true;
    }

    fn take(&mut self, pool: &Pool, progress: Progress) -> RunUpdate {
        if !matches!(progress, Progress::Unknown(_))
            && self.shown_at.is_none_or(|at| at.elapsed() > HEARTBEAT_INTERVAL)
        {
            // A heartbeat that has been removed must not come back.
            pool.my_folder(ACTIVE).map(|folder| self.heartbeat.renew(&folder)).or_log("renew a heartbeat");
            self.watched.is_cancelled |= self.attempt.is_cancel_requested();
            self.shown_at = Some(Instant::now());
        }
        match progress {
            Progress::Told => RunUpdate::Told,
            Progress::Alive { is_running, usage, output } => self
                .mirror(is_running, usage, output)
                .unwrap_or_else(|error| RunUpdate::Unknown(error.to_string())),
            Progress::Ended(end) => RunUpdate::Over(RunEnd::Ended(end)),
            Progress::NeverStarted => RunUpdate::Over(RunEnd::NeverStarted),
            Progress::Missing => RunUpdate::Over(RunEnd::Missing),
            Progress::Unknown(why) => {
                if self.obstacle.replace(why.clone()).as_ref() != Some(&why) {
                    self.attempt.set_outstanding(&why).or_log("note why a job's host is silent");
                }
                RunUpdate::Unknown(why)
            }
        }
    }

    fn mirror(
        &mut self,
        is_running: bool,
        usage: Option<Usage>,
        output: [OsText; 2],
    ) -> gpudibs_pool::Result<RunUpdate> {
        let (attempt, status) = (&self.attempt, if is_running { Status::Running } else { Status::Starting });
        self.obstacle.take().map_or(Ok(()), |_| attempt.dir.remove(files::OUTSTANDING))?;
        if status > self.status {
            for stream in Stream::BOTH {
                attempt.dir.write_at(stream.file(), 0, b"", self.file_mode).or_log("create a log");
            }
            if is_running {
                attempt.set_running(self.run.holder.group.pid)
            } else {
                attempt.set_status(status)
            }?;
            self.status = status;
            // Another process may have brought the end in meanwhile.
            attempt.dir.refresh();
            attempt.end()?.map_or(Ok(()), |end| attempt.set_status(end.status))?;
        }
        if let Some(usage) = usage.filter(|usage| self.usage.as_ref() != Some(usage)) {
            attempt.set_usage(self.usage.insert(usage))?;
        }
        let mut update = RunUpdate::Quiet;
        for ((stream, bytes), offset) in Stream::BOTH.iter().zip(&output).zip(&mut self.watched.offsets) {
            if !bytes.0.is_empty() {
                attempt.dir.write_at(stream.file(), *offset, bytes.as_bytes(), self.file_mode)?;
                (*offset, update) = (*offset + bytes.0.len() as u64, RunUpdate::Output);
            }
        }
        Ok(update)
    }
}
