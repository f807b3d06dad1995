//! Writing the host's load history, for processes that probe all the time. Only one of them on a host does it.

use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpudibs_policy::HostView;
use gpudibs_pool::load_history::{self, LastProbe};
use gpudibs_pool::{Pool, Timestamp};
use gpudibs_queue::HostSockets;

/// The first probe is written at once, and later ones are collected for this long.
const WRITE_EVERY: Duration = Duration::from_secs(300);

/// Dropping it writes what is left, and lets another process take over.
pub struct LoadRecorder {
    pool: Arc<Pool>,
    host: String,
    sockets: Option<HostSockets>,
    /// Held by the one process that records.
    role: Option<UnixDatagram>,
    unwritten: Vec<LastProbe>,
    last_minute: i64,
    written_at: Option<Instant>,
}

impl LoadRecorder {
    /// Whoever has started this process has just probed, so the present minute is left out.
    pub fn new(pool: Arc<Pool>, host: &str) -> LoadRecorder {
        let (sockets, last_minute) = (HostSockets::of(&pool, host).ok(), Timestamp::now().minute());
        LoadRecorder {
            pool,
            host: host.into(),
            sockets,
            role: None,
            unwritten: Vec::new(),
            last_minute,
            written_at: None,
        }
    }

    /// Takes a probe, unless its minute has one. `view` joins it with the locks.
    pub fn add(&mut self, probed_at: Timestamp, view: impl FnOnce() -> Option<HostView>) {
        self.role = self.role.take().or_else(|| self.sockets.as_ref()?.take_role("load-recorder"));
        if self.role.is_none()
            || std::mem::replace(&mut self.last_minute, probed_at.minute()) == probed_at.minute()
        {
            return;
        }
        self.unwritten.extend(view().map(|view| LastProbe { probed_at, view }));
        if self.written_at.is_none_or(|at| at.elapsed() >= WRITE_EVERY) {
            self.write();
        }
    }

    /// For a process that has stopped probing for now.
    pub fn pause(&mut self) {
        self.write();
        self.role = None;
    }

    fn write(&mut self) {
        if !self.unwritten.is_empty() {
            load_history::record(&self.pool, &self.host, &std::mem::take(&mut self.unwritten));
            self.written_at = Some(Instant::now());
        }
    }
}

impl Drop for LoadRecorder {
    fn drop(&mut self) {
        self.write();
    }
}
