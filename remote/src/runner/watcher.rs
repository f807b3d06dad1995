//! The thread that wakes a runner when this machine changes a lock, the inbox, a ticket or the settings.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use gpudibs_jobs::{Tickets, WAKE};
use gpudibs_locks::{LockName, promises_file};
use gpudibs_pool::{Dir, Pool, Result};
use gpudibs_queue::HostSockets;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};

/// What this machine has done in the pool. What other machines do is found by polling.
pub enum LocalChange {
    Lock(LockName),
    /// A job has left a card that it had to itself.
    Released(LockName),
    /// The machine's promises, or its requests to give way.
    Promises,
    Inbox,
    Tickets,
    /// The settings have changed, or all runners are to read their tickets.
    Urgent,
    /// Another process has [called](gpudibs_queue::HostSockets::call) the runner.
    Called,
    /// Events were lost.
    Anything,
}

/// Watches until it is dropped.
pub struct Watcher {
    inotify: Arc<Inotify>,
    watches: [WatchDescriptor; 5],
    is_off: Arc<AtomicBool>,
}

impl Watcher {
    /// `None` where inotify cannot be had, and the runner must then poll everything.
    pub fn new(
        pool: &Pool,
        inbox: &Dir,
        ring: impl Fn(LocalChange) + Send + 'static,
    ) -> Result<Option<Watcher>> {
        let (locks, tickets) = (pool.locks()?, Tickets::mine(pool)?.dir);
        let home = pool.in_my_home(|home| Ok(home.path().to_owned()))?;
        let start = || {
            let inotify = Arc::new(Inotify::init(InitFlags::IN_CLOEXEC).ok()?);
            let watch = |folder: &Path, flags| inotify.add_watch(folder, flags).ok();
            let names = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVE;
            let watches @ [locks, inbox, tickets, ..] = [
                watch(locks.path(), names | AddWatchFlags::IN_DELETE)?,
                watch(inbox.path(), AddWatchFlags::IN_CREATE)?,
                watch(tickets.path(), names | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_ATTRIB)?,
                watch(&home, AddWatchFlags::IN_ATTRIB)?,
                watch(pool.path(), names | AddWatchFlags::IN_CLOSE_WRITE)?,
            ];
            let meaning = move |event: InotifyEvent| match event.name.and_then(|name| name.into_string().ok())
            {
                Some(name) if name.starts_with('.') => None,
                Some(name) if name == promises_file() => Some(LocalChange::Promises),
                // The last write of a booking makes it count on its other cards too.
                Some(name) if name.ends_with(".bookings") => Some(LocalChange::Anything),
                Some(name) if event.wd == locks && event.mask.contains(AddWatchFlags::IN_MOVED_FROM) => {
                    LockName::whole_card(&name)
                        .map(LocalChange::Released)
                        .or_else(|| LockName::subject_of(&name).map(LocalChange::Lock))
                }
                Some(name) if event.wd == locks => LockName::subject_of(&name).map(LocalChange::Lock),
                Some(_) if event.wd == inbox => Some(LocalChange::Inbox),
                _ if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) => Some(LocalChange::Anything),
                _ if event.wd == tickets => Some(LocalChange::Tickets),
                Some(name) if [WAKE, "pool.toml", "hosts.txt"].contains(&name.as_str()) => {
                    Some(LocalChange::Urgent)
                }
                _ => None,
            };
            let is_off = Arc::new(AtomicBool::new(false));
            let (listener, leaves) = (inotify.clone(), is_off.clone());
            let listen = move || {
                while let Some(events) = listener.read_events().ok().filter(|_| !leaves.load(SeqCst)) {
                    events.into_iter().filter_map(meaning).for_each(&ring);
                }
            };
            thread::Builder::new().spawn(listen).ok().map(|_| Watcher { inotify, watches, is_off })
        };
        Ok(start())
    }
}

/// Starts the thread that hears calls, which lasts as long as the process. Returns false if there is none.
pub fn listen_for_calls(sockets: &HostSockets, ring: impl Fn(LocalChange) + Send + 'static) -> bool {
    let Some(socket) = sockets.listen() else { return false };
    let listen = move || {
        while socket.recv(&mut [0]).is_ok() {
            ring(LocalChange::Called);
        }
    };
    thread::Builder::new().spawn(listen).is_ok()
}

impl Drop for Watcher {
    /// Ends the thread. Removing a watch is itself an inotify event, which wakes the thread to see `is_off`.
    fn drop(&mut self) {
        self.is_off.store(true, SeqCst);
        // A watch whose folder has been deleted is gone already.
        self.watches.iter().for_each(|&watch| _ = self.inotify.rm_watch(watch));
    }
}
