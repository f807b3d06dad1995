//! The two threads beside a runner's own: one wakes it, and one shows that it lives.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpudibs_jobs::index::HEARTBEAT;
use gpudibs_pool::Pool;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::presence::{Notice, Post};

/// How stale a runner's account of its cards may get.
const NEWS: Duration = Duration::from_secs(1);

/// Tells at once of what this machine does in the pool. What other machines do is found by polling.
pub struct Alarm(Option<Arc<Inotify>>);

impl Alarm {
    /// `ring` returns false when nobody listens any more.
    pub fn new(ring: impl Fn() -> bool + Send + 'static) -> Alarm {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC).ok().map(Arc::new);
        if let Some(inotify) = inotify.clone() {
            let _ = thread::Builder::new().spawn(move || {
                while let Ok(events) = inotify.read_events() {
                    let is_temporary = |name: &std::ffi::OsString| name.as_encoded_bytes().starts_with(b".");
                    if events.iter().any(|event| !event.name.as_ref().is_some_and(is_temporary)) && !ring() {
                        return;
                    }
                }
            });
        }
        Alarm(inotify)
    }

    pub fn on_arrival_in(&self, folder: PathBuf) {
        self.watch(folder, AddWatchFlags::IN_CREATE);
    }

    pub fn on_change_in(&self, folder: PathBuf) {
        self.watch(folder, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE);
    }

    fn watch(&self, folder: PathBuf, flags: AddWatchFlags) {
        // Without it the runner is only slower.
        let _ = self.0.as_ref().map(|inotify| inotify.add_watch(&folder, flags));
    }
}

/// Writes the runner's notice. On NFS 4 that can block for a whole lease, after a machine that had read
/// the file has crashed, and jobs must start meanwhile.
pub struct Heartbeat {
    notices: Sender<Notice>,
    thread: JoinHandle<()>,
}

impl Heartbeat {
    pub fn start(pool: Arc<Pool>, post: Post) -> std::io::Result<Heartbeat> {
        let (notices, news) = mpsc::channel::<Notice>();
        let beat = move || {
            let (mut notice, mut due) = (Notice::blank(), Instant::now() + HEARTBEAT);
            loop {
                match news.recv_timeout(due.saturating_duration_since(Instant::now())) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    Ok(new) if new != notice => {
                        let is_urgent = new.keeps != notice.keeps || notice.view.is_none();
                        due = due.min(Instant::now() + if is_urgent { Duration::ZERO } else { NEWS });
                        notice = new;
                    }
                    _ => {}
                }
                if Instant::now() >= due {
                    if matches!(post.show(&pool, &notice), Ok(false)) {
                        return;
                    }
                    due = Instant::now() + HEARTBEAT;
                }
            }
        };
        Ok(Heartbeat { notices, thread: thread::Builder::new().spawn(beat)? })
    }

    /// Returns false once another runner has taken the post.
    pub fn tell(&self, notice: Notice) -> bool {
        self.notices.send(notice).is_ok()
    }

    pub fn stop(self) {
        drop(self.notices);
        let _ = self.thread.join();
    }
}
