//! Keeping a job's folder abreast of its run on the host.

use std::time::Instant;

use gpudibs_jobs::index::{ACTIVE, HEARTBEAT, Sign};
use gpudibs_jobs::{Attempt, AttemptId, Claim, Claimant, End, Run, Status, Stream, Usage, files};
use gpudibs_pool::{OsText, Pool, Timestamp};
use gpudibs_remote::settle;
use gpudibs_remote::unshared::{Errand, Progress, Tidings, Watched};

use super::Proxy;
use crate::ssh::Trouble;

/// An attempt that has been claimed for the host, and has not wholly come back.
pub struct Flight {
    pub attempt: Attempt,
    pub run: Run,
    pub watched: Watched,
    file_mode: u32,
    sign: Sign,
    shown_at: Option<Instant>,
    status: Status,
    usage: Option<Usage>,
    /// What its folder says is in the way.
    obstacle: Option<String>,
}

pub enum News {
    Told,
    Quiet,
    Output,
    Over(Fate),
    Unknown(String),
}

pub enum Fate {
    Ended(End),
    NeverStarted,
    Missing,
}

impl Proxy<'_> {
    /// `None` if there is nothing to watch.
    pub(super) fn flight(&self, id: &AttemptId) -> gpudibs_pool::Result<Option<Flight>> {
        let attempt = Attempt::open_mine(self.pool, id)?;
        let Some(Claim { token, by: Claimant::Run(run) }) = attempt.claim()? else { return Ok(None) };
        let Some(place) = run.unshared.as_ref().filter(|_| run.host == self.host.name) else {
            return Ok(None);
        };
        if let Some(end) = attempt.end()?.filter(|_| attempt.outstanding().is_none()) {
            return settle::conclude(self.pool, &attempt, &end).map(|()| None);
        }
        let length =
            |stream: Stream| attempt.dir.stat(stream.file()).ok().flatten().map_or(0, |stat| stat.len);
        let watched = Watched {
            attempt: id.clone(),
            token: token.clone(),
            holder: run.holder.clone(),
            remote_root: place.remote_root.clone(),
            is_cancelled: attempt.is_cancel_requested(),
            offsets: Stream::BOTH.map(length),
        };
        let (sign, status) =
            (Sign { attempt: id.clone(), host: Some(run.host.clone()), token }, attempt.status_word());
        Ok(Some(Flight {
            obstacle: attempt.outstanding(),
            file_mode: attempt.file_mode(),
            attempt,
            run,
            watched,
            sign,
            shown_at: None,
            status: status.unwrap_or(Status::Queued),
            usage: None,
        }))
    }

    /// The news of each, and when a lock last came or went on the host.
    pub(super) fn watch(&mut self, flights: &mut [Flight]) -> Result<(Vec<News>, Timestamp), Trouble> {
        match self.errand(Errand::Watch(flights.iter().map(|flight| flight.watched.clone()).collect()))? {
            Tidings::Watched(progress, locks_changed_at) if progress.len() == flights.len() => {
                let news = flights
                    .iter_mut()
                    .zip(progress)
                    .map(|(flight, progress)| flight.take(self.pool, progress));
                Ok((news.collect(), locks_changed_at))
            }
            _ => Err(Trouble::OffTopic),
        }
    }
}

impl Flight {
    /// Even if the `cancel` file could not be written.
    pub fn cancel(&mut self) {
        self.watched.is_cancelled = true;
    }

    fn take(&mut self, pool: &Pool, progress: Progress) -> News {
        if !matches!(progress, Progress::Unknown(_))
            && self.shown_at.is_none_or(|at| at.elapsed() > HEARTBEAT)
        {
            // A sign that has been retired must not come back.
            let _ = pool.my_folder(ACTIVE).map(|folder| self.sign.renew(&folder));
            self.watched.is_cancelled |= self.attempt.is_cancel_requested();
            self.shown_at = Some(Instant::now());
        }
        match progress {
            Progress::Told => News::Told,
            Progress::Alive { is_running, usage, output } => self
                .mirror(is_running, usage, output)
                .unwrap_or_else(|error| News::Unknown(error.to_string())),
            Progress::Ended(end) => News::Over(Fate::Ended(end)),
            Progress::NeverStarted => News::Over(Fate::NeverStarted),
            Progress::Missing => News::Over(Fate::Missing),
            Progress::Unknown(why) => {
                if self.obstacle.replace(why.clone()).as_ref() != Some(&why) {
                    let _ = self.attempt.set_outstanding(&why);
                }
                News::Unknown(why)
            }
        }
    }

    fn mirror(
        &mut self,
        is_running: bool,
        usage: Option<Usage>,
        output: [OsText; 2],
    ) -> gpudibs_pool::Result<News> {
        let (attempt, status) = (&self.attempt, if is_running { Status::Running } else { Status::Starting });
        self.obstacle.take().map_or(Ok(()), |_| attempt.dir.remove(files::OUTSTANDING))?;
        if status > self.status {
            let _ = Stream::BOTH.map(|stream| attempt.dir.write_at(stream.file(), 0, b"", self.file_mode));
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
        let mut news = News::Quiet;
        for ((stream, bytes), offset) in Stream::BOTH.iter().zip(&output).zip(&mut self.watched.offsets) {
            if !bytes.0.is_empty() {
                attempt.dir.write_at(stream.file(), *offset, bytes.as_bytes(), self.file_mode)?;
                (*offset, news) = (*offset + bytes.0.len() as u64, News::Output);
            }
        }
        Ok(news)
    }
}
