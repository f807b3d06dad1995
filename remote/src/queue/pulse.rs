//! The two threads beside a runner's own: one wakes it, and one shows that it lives.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpudibs_jobs::Tickets;
use gpudibs_jobs::index::HEARTBEAT;
use gpudibs_locks::LockName;
use gpudibs_pool::{Dir, Pool, Result};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};

use super::presence::{Notice, Post};

/// How stale the figures in a runner's notice may get. They never stand still.
const FIGURES: Duration = Duration::from_secs(300);

/// What this machine has done in the pool. What other machines do is found by polling.
pub enum Change {
    Lock(LockName),
    Inbox,
    Tickets,
    /// Events were lost.
    Anything,
}

/// Watches until it is dropped.
pub struct Alarm {
    inotify: Arc<Inotify>,
    watches: [WatchDescriptor; 3],
    is_off: Arc<AtomicBool>,
}

impl Alarm {
    /// `None` where inotify cannot be had, and the runner must then poll everything.
    pub fn new(pool: &Pool, inbox: &Dir, ring: impl Fn(Change) + Send + 'static) -> Result<Option<Alarm>> {
        let (locks, tickets) = (pool.locks()?, Tickets::mine(pool)?.dir);
        let start = || {
            let inotify = Arc::new(Inotify::init(InitFlags::IN_CLOEXEC).ok()?);
            let watch = |folder: &Path, flags| inotify.add_watch(folder, flags).ok();
            let names = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVE;
            let watches @ [locks, inbox, _] = [
                watch(locks.path(), names | AddWatchFlags::IN_DELETE)?,
                watch(inbox.path(), AddWatchFlags::IN_CREATE)?,
                watch(tickets.path(), names | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_ATTRIB)?,
            ];
            let meaning = move |event: InotifyEvent| match event.name.and_then(|name| name.into_string().ok())
            {
                Some(name) if name.starts_with('.') => None,
                // The last write of a booking makes it count on its other cards too.
                Some(name) if name.ends_with(".bookings") => Some(Change::Anything),
                Some(name) if event.wd == locks => LockName::subject_of(&name).map(Change::Lock),
                Some(_) if event.wd == inbox => Some(Change::Inbox),
                _ if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) => Some(Change::Anything),
                _ => Some(Change::Tickets),
            };
            let is_off = Arc::new(AtomicBool::new(false));
            let (listener, leaves) = (inotify.clone(), is_off.clone());
            let listen = move || {
                while let Some(events) = listener.read_events().ok().filter(|_| !leaves.load(SeqCst)) {
                    events.into_iter().filter_map(meaning).for_each(&ring);
                }
            };
            thread::Builder::new().spawn(listen).ok().map(|_| Alarm { inotify, watches, is_off })
        };
        Ok(start())
    }
}

impl Drop for Alarm {
    /// Each of these is an event too, which wakes the thread.
    fn drop(&mut self) {
        self.is_off.store(true, SeqCst);
        self.watches.iter().for_each(|&watch| _ = self.inotify.rm_watch(watch));
    }
}

/// Writes the runner's notice, so that no start waits for that.
pub struct Heartbeat {
    notices: Sender<Notice>,
    thread: JoinHandle<()>,
}

impl Heartbeat {
    pub fn start(pool: Arc<Pool>, post: Post) -> std::io::Result<Heartbeat> {
        let (notices, news) = mpsc::channel::<Notice>();
        let beat = move || {
            let (mut notice, mut due) = (Notice::blank(), Instant::now() + HEARTBEAT);
            // The gist of what the file says, since when, and its folder.
            let mut shown: Option<(Notice, Instant, Dir)> = None;
            loop {
                match news.recv_timeout(due.saturating_duration_since(Instant::now())) {
                    Err(RecvTimeoutError::Disconnected) => return,
                    Ok(new) => {
                        if new.keeps != notice.keeps || (notice.view.is_none() && new != notice) {
                            due = Instant::now();
                        }
                        notice = new;
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                }
                if Instant::now() < due {
                    continue;
                }
                let stands = shown
                    .as_ref()
                    .filter(|(gist, since, _)| *gist == notice.gist() && since.elapsed() < FIGURES);
                if !stands.is_some_and(|(.., folder)| post.touch(folder)) {
                    shown = match post.show(&pool, &notice) {
                        Ok(Some(folder)) => Some((notice.gist(), Instant::now(), folder)),
                        Ok(None) => return,
                        Err(_) => None,
                    };
                }
                due = Instant::now() + HEARTBEAT;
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
