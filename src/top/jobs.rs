//! Reading the queue and one job's log again and again, and acting on a job.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use gpudibs_client::failure::Result;
use gpudibs_client::job::Job;
use gpudibs_client::recovery::RecoveryPoller;
use gpudibs_client::retry::RetryOptions;
use gpudibs_client::selection::{Reading, Selection};
use gpudibs_client::{Client, select};
use gpudibs_jobs::{Attempt, JobId, Stream, history};
use gpudibs_pool::{account, text};

use super::update::{JobRow, Update};
use crate::render::jobs::{announcement, job_row, last_lines_of};

const RECENT: usize = 10;
/// A long queue is read less often, so that it takes no more than this share of the time.
const IDLE_PER_BUSY: u32 = 50;

pub enum Order {
    Log(JobId),
    Refresh,
}

pub fn watch(
    client: &Client,
    interval: Duration,
    orders: &Receiver<Order>,
    updates: &Sender<Update>,
) -> Result<()> {
    let (mut due, mut shown, mut poller) = (Instant::now(), None, RecoveryPoller::default());
    loop {
        if Instant::now() >= due {
            let began = Instant::now();
            // Sending fails only once the screen has gone.
            let _ = updates.send(match read(client) {
                Ok(jobs) => {
                    poller.check(client, &jobs);
                    Update::Jobs(jobs.iter().map(row).collect())
                }
                Err(failure) => Update::Message(failure.message),
            });
            due = began + (began.elapsed() * IDLE_PER_BUSY).min(Duration::from_secs(30)).max(interval);
        }
        if let Some(id) = &shown {
            // Sending fails only once the screen has gone.
            let _ = updates.send(Update::Log(JobId::clone(id), log(client, id).unwrap_or_default()));
        }
        let first = match orders.recv_timeout(due.saturating_duration_since(Instant::now()).min(interval)) {
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            first => first.ok(),
        };
        for order in first.into_iter().chain(orders.try_iter()) {
            match order {
                Order::Log(id) => shown = Some(id),
                Order::Refresh => due = Instant::now(),
            }
        }
    }
}

/// Everyone's running jobs, then the queue, then the user's own that ended last.
fn read(client: &Client) -> Result<Vec<Job>> {
    let mut jobs = select::current(client, None, 0)?;
    let mut recent = history::recent(&client.pool, &account::my_name())?;
    recent.truncate(RECENT);
    recent.retain(|id| jobs.iter().all(|job| job.id() != id));
    jobs.extend(
        select::load(client, &client.pool.jobs()?, &recent)
            .into_iter()
            .rev()
            .filter(|job| !job.is_withdrawn()),
    );
    jobs.sort_by_key(|job| (job.is_finished(), job.is_queued()));
    client.add_notes(&mut jobs);
    Ok(jobs)
}

fn row(job: &Job) -> JobRow {
    let [id, user, name, _, state, place, time, why] = job_row(job);
    JobRow {
        id: job.id().clone(),
        label: text::printable(&job.label()),
        is_mine: job.attempt.is_mine(),
        status: job.status(),
        cells: vec![id, user, name, state, place, time, why],
    }
}

/// The ends of both streams. The one that was written last comes last.
fn log(client: &Client, id: &JobId) -> Option<Vec<String>> {
    let attempt = Attempt::last_of(&client.pool.jobs().ok()?, id).ok()??;
    let mut streams = Stream::BOTH;
    streams.sort_by_key(|stream| attempt.dir.touched_at(stream.file()).ok().flatten());
    Some(streams.iter().flat_map(|&stream| last_lines_of(&attempt.tail(stream), 100)).collect())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Cancel,
    Retry,
}

/// Returns the line that tells how it went.
pub fn act(client: &Client, verb: Verb, job: &JobId) -> String {
    let selection = Selection { jobs: vec![job.to_string()], ..Selection::default() };
    let outcome = match verb {
        Verb::Cancel => cancel(client, &selection),
        Verb::Retry => retry(client, &selection),
    };
    outcome.unwrap_or_else(|failure| format!("error: {failure}"))
}

fn cancel(client: &Client, selection: &Selection) -> Result<String> {
    let mut jobs = selection.resolve_mine(client, Reading::OneJob)?.jobs;
    client.leave_out_later_formats(&mut jobs).pop().map_or(Ok(()), Err)?;
    client.cancel(&mut jobs)?;
    Ok(jobs.iter().map(|job| format!("{} {}", job.status(), job.label())).collect())
}

fn retry(client: &Client, selection: &Selection) -> Result<String> {
    let mut line = String::new();
    client.retry(&mut client.jobs_to_retry(selection)?, &RetryOptions::default(), |_, next| {
        next.map(|job| line = announcement(&job))
    })?;
    Ok(line)
}
