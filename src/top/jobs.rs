//! Reading the queue and one job's log again and again, and acting on a job.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, JobId, Status, Stream, history};
use gpudibs_pool::{account, text};

use super::News;
use crate::context::Context;
use crate::failure::Result;
use crate::job::{Job, job_row};
use crate::table::Cell;
use crate::tend::Vigil;
use crate::{follow, notes, select};

const RECENT: usize = 10;
/// A long queue is read less often, so that it takes no more than this share of the time.
const THRIFT: u32 = 50;

pub struct Row {
    pub id: JobId,
    pub label: String,
    pub is_mine: bool,
    pub status: Status,
    pub cells: Vec<Cell>,
}

pub enum Wish {
    Log(JobId),
    Refresh,
}

pub fn watch(
    context: &Context,
    interval: Duration,
    wishes: &Receiver<Wish>,
    news: &Sender<News>,
) -> Result<()> {
    let (mut due, mut shown, mut vigil) = (Instant::now(), None, Vigil::new());
    loop {
        if Instant::now() >= due {
            let began = Instant::now();
            let _ = news.send(match read(context) {
                Ok(jobs) => {
                    vigil.check(context, &jobs);
                    News::Jobs(jobs.iter().map(row).collect())
                }
                Err(failure) => News::Message(failure.message),
            });
            due = began + (began.elapsed() * THRIFT).min(Duration::from_secs(30)).max(interval);
        }
        if let Some(id) = &shown {
            let _ = news.send(News::Log(JobId::clone(id), log(context, id).unwrap_or_default()));
        }
        let first = match wishes.recv_timeout(due.saturating_duration_since(Instant::now()).min(interval)) {
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            first => first.ok(),
        };
        for wish in first.into_iter().chain(wishes.try_iter()) {
            match wish {
                Wish::Log(id) => shown = Some(id),
                Wish::Refresh => due = Instant::now(),
            }
        }
    }
}

/// Everyone's running jobs, then the queue, then the user's own that ended last.
fn read(context: &Context) -> Result<Vec<Job>> {
    let mut jobs = select::current(context, None, 0)?;
    let mut recent = history::recent(&context.pool, &account::my_name())?;
    recent.truncate(RECENT);
    recent.retain(|id| jobs.iter().all(|job| job.id() != id));
    jobs.extend(
        select::load(&context.pool.jobs()?, &recent).into_iter().rev().filter(|job| !job.is_withdrawn()),
    );
    jobs.sort_by_key(|job| (job.is_finished(), job.is_queued()));
    notes::add_to(&context.pool, &mut jobs);
    Ok(jobs)
}

fn row(job: &Job) -> Row {
    let [id, user, name, _, state, place, time, why] = job_row(job);
    Row {
        id: job.id().clone(),
        label: text::printable(&job.label()),
        is_mine: job.attempt.is_mine(),
        status: job.status(),
        cells: vec![id, user, name, state, place, time, why],
    }
}

/// The ends of both streams. The one that was written last comes last.
fn log(context: &Context, id: &JobId) -> Option<Vec<String>> {
    let attempt = Attempt::last_of(&context.pool.jobs().ok()?, id).ok()??;
    let mut streams = Stream::BOTH;
    streams.sort_by_key(|stream| attempt.dir.touched_at(stream.file()).ok().flatten());
    Some(streams.iter().flat_map(|&stream| follow::last_lines(&attempt.tail(stream), 100)).collect())
}

/// As the user would type it. It goes on even if `top` ends. Returns what it had to say.
pub fn act(pool: &Path, verb: &str, job: &JobId) -> String {
    let run = || {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([verb, job.as_str(), "--pool"]).arg(pool).stdin(Stdio::null());
        gpudibs_remote::sys::in_new_session(&mut command).output()
    };
    run().map_or_else(
        |error| format!("cannot {verb} it: {error}"),
        |output| {
            let said = String::from_utf8_lossy(&output.stderr).into_owned();
            let line = said.lines().find(|line| line.starts_with("error")).or(said.lines().last());
            text::printable(line.unwrap_or_default())
        },
    )
}
