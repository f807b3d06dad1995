//! Taking turns among the processes of one machine.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fs4::{FileExt, TryLockError};
use gpudibs_pool::{Dir, Pool, Result, WithPath, fault};

use crate::{Locks, machine_wide};

const PATIENCE: Duration = Duration::from_secs(15);

/// Excludes the machine's other processes from changing locks, until it is dropped or its process dies.
pub struct Guard {
    pub locks: Locks,
    _turn: Option<Turn>,
}

impl Guard {
    /// Waits for the guard, but not for ever: the process that has it may be stopped, or stuck on the disk.
    pub fn take(pool: &Pool) -> Result<Guard> {
        let locks = Locks::open(pool)?;
        let mut turn = Turn::at(&locks.dir)?;
        if !fault::point("guard", locks.dir.path()) {
            return Ok(Guard { locks, _turn: None });
        }
        let deadline = Instant::now() + PATIENCE;
        let mut pause = Duration::from_micros(200);
        while !turn.try_take().with_path("take the guard on", locks.dir.path())? {
            if Instant::now() >= deadline {
                let error =
                    io::Error::new(io::ErrorKind::TimedOut, "another process on this host does not let go");
                return Err(error).with_path("take the guard on", locks.dir.path());
            }
            sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(10));
        }
        Ok(Guard { locks, _turn: Some(turn) })
    }

    /// Whether a second taker would really have to wait.
    pub fn excludes_others(&self, pool: &Pool) -> Result<bool> {
        // A lock belongs to one opening of the folder, so the second taker needs its own.
        let dir = &Locks::open(pool)?.dir;
        Ok(!Turn::at(dir)?.try_take().with_path("take the guard on", dir.path())?)
    }
}

enum Turn {
    /// An `flock` on the folder `locks/`.
    Flock(File),
    /// Where `flock` spans the cluster, one frozen host would stop all others. An abstract socket's name is the
    /// machine's own.
    Socket { name: String, bound: Option<UnixDatagram> },
}

impl Turn {
    fn at(locks: &Dir) -> Result<Turn> {
        Ok(if locks.has_cluster_wide_flock() {
            // The device number may differ between two mounts of one file system.
            Turn::Socket { name: format!("guard/{:x}", locks.metadata()?.ino()), bound: None }
        } else {
            Turn::Flock(locks.to_file()?)
        })
    }

    fn try_take(&mut self) -> io::Result<bool> {
        match self {
            Turn::Flock(folder) => match FileExt::try_lock(folder) {
                Ok(()) => Ok(true),
                Err(TryLockError::WouldBlock) => Ok(false),
                Err(TryLockError::Error(error)) => Err(error),
            },
            Turn::Socket { name, bound } => {
                *bound = machine_wide::bind(name)?;
                Ok(bound.is_some())
            }
        }
    }
}

impl Drop for Turn {
    /// Unlocks explicitly: closing is not enough while a child that another thread has forked shares the descriptor.
    fn drop(&mut self) {
        if let Turn::Flock(folder) = self {
            // `drop` cannot return an error, and closing the last descriptor releases the lock anyway.
            let _ = FileExt::unlock(folder);
        }
    }
}
