//! The thread that writes a runner's status and keeps its heartbeat, so that no start waits for that.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpudibs_jobs::index;
use gpudibs_pool::{KeptOpen, OrLog, Pool, account};

use crate::runner_slot::RunnerSlot;
use crate::runner_status::{HEARTBEAT_INTERVAL, RunnerStatus};

/// A change is written once it has lasted this long, so that a hand-off writes the status once at most.
const SETTLING: Duration = Duration::from_secs(1);
/// The least time between two writes, except of what other runners plan by.
const BETWEEN_WRITES: Duration = Duration::from_secs(5);
/// How stale the figures in a runner's status may get. They change all the time, so a change alone is not written.
const FIGURES: Duration = Duration::from_secs(900);

pub struct StatusWriter {
    updates: Sender<Update>,
    thread: JoinHandle<()>,
}

struct Update {
    status: RunnerStatus,
    /// An earlier release takes a runner for dead whose heartbeat is slower than a supervisor's.
    has_old_neighbour: bool,
    /// A job across hosts waits, so the runners of other hosts plan by this one's view.
    is_watched: bool,
}

impl StatusWriter {
    pub fn start(pool: Arc<Pool>, slot: RunnerSlot) -> std::io::Result<StatusWriter> {
        let (updates, received) = mpsc::channel();
        Ok(StatusWriter {
            updates,
            thread: thread::Builder::new().spawn(move || write(&pool, &slot, &received))?,
        })
    }

    /// Passes a new status to the thread. Returns false once another runner has taken the slot.
    pub fn tell(&self, status: RunnerStatus, has_old_neighbour: bool, is_watched: bool) -> bool {
        self.updates.send(Update { status, has_old_neighbour, is_watched }).is_ok()
    }

    pub fn stop(self) {
        drop(self.updates);
        // A panic in that thread has been printed, and the runner is leaving.
        let _ = self.thread.join();
    }
}

fn write(pool: &Pool, slot: &RunnerSlot, updates: &Receiver<Update>) {
    let (mut status, mut interval) = (RunnerStatus::blank(pool), HEARTBEAT_INTERVAL);
    let (mut shown, mut file) = (status.clone(), None::<KeptOpen>);
    let (mut written_at, mut touched_at, mut write_at) = (Instant::now(), Instant::now(), None::<Instant>);
    loop {
        let due = write_at.unwrap_or(touched_at + interval).min(touched_at + interval);
        match updates.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {}
            Ok(update) => {
                interval =
                    if update.has_old_neighbour { index::HEARTBEAT_INTERVAL } else { HEARTBEAT_INTERVAL };
                let is_awaited = update.is_watched && update.status.gist() != shown.gist();
                if (is_awaited || is_urgent(&shown, &update.status)) && update.status != status {
                    write_at = Some(Instant::now());
                } else if update.status.gist() != shown.gist()
                    || (update.status != shown && written_at.elapsed() > FIGURES)
                {
                    write_at.get_or_insert((Instant::now() + SETTLING).max(written_at + BETWEEN_WRITES));
                } else {
                    write_at = None;
                }
                status = update.status;
            }
        }
        let mut is_to_write = write_at.take_if(|at| *at <= Instant::now()).is_some();
        if !is_to_write && touched_at.elapsed() >= interval {
            file = file.or_else(|| slot.open_status(pool).ok()?);
            is_to_write = file.as_ref().and_then(KeptOpen::touch).is_none();
            touched_at = Instant::now();
        }
        if is_to_write {
            drop(file.take());
            (written_at, touched_at) = (Instant::now(), Instant::now());
            match slot.show(pool, &status).or_log("write the runner's status") {
                Some(true) => {
                    if shown.reserved_for.is_some() != status.reserved_for.is_some() {
                        slot.show_reservation(pool, status.reserved_for.is_some());
                    }
                    shown = status.clone();
                }
                Some(false) => return,
                None => {}
            }
        }
    }
}

/// Whether other runners need to know of the change at once.
fn is_urgent(shown: &RunnerStatus, new: &RunnerStatus) -> bool {
    let rests = |status: &RunnerStatus| {
        Vec::from_iter(status.view.iter().flat_map(|view| &view.cards).flat_map(|card| card.rests.clone()))
    };
    let requests = |status: &RunnerStatus| {
        let all = status.view.iter().flat_map(|view| &view.requests);
        Vec::from_iter(
            all.filter(|request| request.user == account::my_name()).map(|request| request.job_id.clone()),
        )
    };
    (&shown.reserved_for, &shown.drains_for) != (&new.reserved_for, &new.drains_for)
        || shown.gatherings != new.gatherings
        || (shown.view.is_none() && new != shown)
        || rests(shown) != rests(new)
        || (!requests(new).is_empty() && requests(shown) != requests(new))
}
