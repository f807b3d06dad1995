//! Writing many new files so that one sync commits them all.

use std::time::Duration;

use super::Dir;
use crate::{DRAFT_PREFIX, Result, WithPath, draft_name};

/// Fewer files than this are synced one by one, which does not wait for what other programs have written.
const FEWEST_FOR_ONE_SYNC: usize = 8;

/// How new files are made to outlive a power cut.
#[derive(Clone, Copy, PartialEq)]
pub enum Syncing {
    Each,
    /// By [`Syncing::finish`].
    Together,
}

impl Syncing {
    /// For so many files on that folder's disk. A network file system commits each file as it is closed anyway.
    pub fn of(dir: &Dir, files: usize) -> Syncing {
        if dir.is_local() && files >= FEWEST_FOR_ONE_SYNC { Syncing::Together } else { Syncing::Each }
    }

    /// Call it when all are written, and before any is published.
    pub fn finish(self, dir: &Dir) -> Result<()> {
        if self == Syncing::Each {
            return Ok(());
        }
        dir.step("sync", "", |fd| nix::unistd::syncfs(fd)).with_path("write", dir.path())
    }
}

/// A file that is written under a hidden name, and can be linked to its real one. Dropping it removes the hidden name.
pub struct Staged<'a> {
    dir: &'a Dir,
    hidden: String,
}

impl Staged<'_> {
    /// As [`Dir::publish_once`].
    pub fn publish_once(&self, name: &str) -> Result<bool> {
        self.dir.link_raw(&self.hidden, name).with_path("write", self.dir.join(name))
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        // A file that is left behind is hidden from listings.
        let _ = self.dir.remove(&self.hidden);
    }
}

impl Dir {
    pub fn stage(&self, bytes: &[u8], mode: u32, syncing: Syncing) -> Result<Staged<'_>> {
        let staged = Staged { dir: self, hidden: draft_name() };
        self.create_with(&staged.hidden, bytes, mode, syncing).map(|()| staged)
    }

    /// Removes the staged files of more than this age, whose writers must have died.
    pub fn remove_staged(&self, age: Duration) -> Result<()> {
        for entry in std::fs::read_dir(self.path()).with_path("list", self.path())?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(DRAFT_PREFIX)
                && self.stat(&name)?.is_some_and(|stat| stat.modified.age() > age)
            {
                self.remove(&name)?;
            }
        }
        Ok(())
    }

    /// As [`Dir::create`].
    pub fn create_with(&self, name: &str, bytes: &[u8], mode: u32, syncing: Syncing) -> Result<()> {
        self.write_new(name, bytes, mode, syncing == Syncing::Each).with_path("write", self.join(name))
    }
}
