//! Taking turns among the processes of one machine.

use std::fs::File;
use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fs4::{FileExt, TryLockError};
use gpudibs_pool::{Pool, Result, WithPath, fault};

use crate::Locks;

const PATIENCE: Duration = Duration::from_secs(15);

/// The turn lasts until this is dropped, or its process dies.
pub struct Guard {
    pub locks: Locks,
    file: File,
}

impl Guard {
    /// Waits for the turn, but not for ever: its holder may be stopped, or stuck on the disk.
    pub fn take(pool: &Pool) -> Result<Guard> {
        let locks = Locks::open(pool)?;
        let (file, dir) = (locks.dir.to_file()?, &locks.dir);
        if !fault::point("guard", dir.path()) {
            return Ok(Guard { locks, file });
        }
        let deadline = Instant::now() + PATIENCE;
        let mut pause = Duration::from_micros(200);
        loop {
            let error = match FileExt::try_lock(&file) {
                Ok(()) => return Ok(Guard { locks, file }),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    sleep(pause);
                    pause = (pause * 2).min(Duration::from_millis(10));
                    continue;
                }
                Err(TryLockError::WouldBlock) => {
                    io::Error::new(io::ErrorKind::TimedOut, "another process on this host does not let go")
                }
                Err(TryLockError::Error(error)) => error,
            };
            return Err(error).with_path("take the guard on", dir.path());
        }
    }
}

impl Drop for Guard {
    /// Closing is not enough while a child that another thread has forked shares the descriptor.
    fn drop(&mut self) {
        let _ = FileExt::unlock(&self.file);
    }
}
