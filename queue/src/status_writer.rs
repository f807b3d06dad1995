//! The thread that writes a runner's status and keeps its heartbeat, so that no start waits for that.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpudibs_jobs::index::HEARTBEAT_INTERVAL;
use gpudibs_pool::{Dir, Pool, error_log};

use crate::runner_slot::RunnerSlot;
use crate::runner_status::RunnerStatus;

/// How stale the figures in a runner's status may get. They change all the time, so a change alone is not written.
const FIGURES: Duration = Duration::from_secs(300);

/// Writes the runner's status in a thread, so that no start waits for the disk.
pub struct StatusWriter {
    statuses: Sender<RunnerStatus>,
    thread: JoinHandle<()>,
}

impl StatusWriter {
    pub fn start(pool: Arc<Pool>, slot: RunnerSlot) -> std::io::Result<StatusWriter> {
        let (statuses, news) = mpsc::channel::<RunnerStatus>();
        let beat = move || {
            let (mut status, mut due) = (RunnerStatus::blank(&pool), Instant::now() + HEARTBEAT_INTERVAL);
            // The gist of what the file says, since when, and its folder.
            let mut shown: Option<(RunnerStatus, Instant, Dir)> = None;
            loop {
                match news.recv_timeout(due.saturating_duration_since(Instant::now())) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    Ok(new) => {
                        if new.reserved_for != status.reserved_for || (status.view.is_none() && new != status)
                        {
                            due = Instant::now();
                        }
                        status = new;
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                }
                if Instant::now() < due {
                    continue;
                }
                let stands = shown
                    .as_ref()
                    .filter(|(gist, since, _)| *gist == status.gist() && since.elapsed() < FIGURES);
                if !stands.is_some_and(|(.., folder)| slot.touch(folder)) {
                    shown = match slot.show(&pool, &status) {
                        Ok(Some(folder)) => Some((status.gist(), Instant::now(), folder)),
                        Ok(None) => return,
                        Err(error) => {
                            error_log::write(format_args!("cannot write the runner's status: {error}"));
                            None
                        }
                    };
                }
                due = Instant::now() + HEARTBEAT_INTERVAL;
            }
        };
        Ok(StatusWriter { statuses, thread: thread::Builder::new().spawn(beat)? })
    }

    /// Passes a new status to the thread. Returns false once another runner has taken the slot.
    pub fn tell(&self, status: RunnerStatus) -> bool {
        self.statuses.send(status).is_ok()
    }

    pub fn stop(self) {
        drop(self.statuses);
        // A panic in that thread has been printed, and the runner is leaving.
        let _ = self.thread.join();
    }
}
