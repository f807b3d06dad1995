//! Making, replacing and removing the files of a folder.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use nix::errno::Errno;
use nix::fcntl::{self, AtFlags, OFlag};
use nix::sys::stat::{self, FchmodatFlags, Mode, UtimensatFlags};
use nix::sys::time::TimeSpec;
use nix::unistd::{self, UnlinkatFlags};

use super::{CAREFUL, Dir, NFS, PUBLIC, found};
use crate::{Result, Timestamp, WithPath, draft_name, fault};

/// A file that is written, and has yet to get its name. Dropping it removes it.
pub struct Draft {
    dir: Dir,
    temporary: Option<String>,
    name: &'static str,
}

impl Draft {
    /// Gives the file its name, in place of any other. That takes no room on the disk.
    pub fn publish(mut self) -> Result<()> {
        self.temporary.iter().try_for_each(|temporary| self.dir.rename(temporary, &self.dir, self.name))?;
        self.temporary = None;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // A temporary file that is left behind is hidden from listings.
        let _ = self.temporary.as_ref().map(|temporary| self.dir.remove(temporary));
    }
}

impl Dir {
    /// Opens a log, which only one machine ever writes.
    pub fn append(&self, name: &str, mode: u32) -> Result<File> {
        let flags = OFlag::O_APPEND | OFlag::O_CREAT | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        self.open_for_writing(name, flags, mode).with_path("create", self.join(name))
    }

    /// Adds to the copy of a log. Unlike appending, this may be done twice.
    pub fn write_at(&self, name: &str, offset: u64, bytes: &[u8], mode: u32) -> Result<()> {
        let file = self.open_for_writing(name, CAREFUL | OFlag::O_CREAT, mode);
        file.and_then(|file| file.write_all_at(bytes, offset)).with_path("write", self.join(name))
    }

    /// Writes a new file under its final name: for a folder that is itself not published yet.
    pub fn create(&self, name: &str, bytes: &[u8], mode: u32) -> Result<()> {
        self.write_new(name, bytes, mode, true).with_path("write", self.join(name))
    }

    /// Makes an empty file in a folder that nobody else can write to.
    pub fn create_empty(&self, name: &str) -> Result<()> {
        self.write_new(name, b"", PUBLIC, false).with_path("write", self.join(name))
    }

    /// Publishes a file unless the name is taken. Returns true if the link was made. After false, only
    /// reading the file tells who won.
    pub fn publish_once(&self, name: &str, bytes: &[u8], mode: u32) -> Result<bool> {
        self.via_temporary(name, bytes, mode, true, |temporary| {
            let linked = self.link_raw(temporary, name);
            // The link decides the outcome. A temporary file that is left behind is hidden from listings.
            let _ = self.remove(temporary);
            linked
        })
    }

    /// Replaces a file in one step.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.replace_synced_with_mode(name, bytes, PUBLIC)
    }

    /// As [`Dir::replace`], for a file that not everyone may read.
    pub fn replace_synced_with_mode(&self, name: &str, bytes: &[u8], mode: u32) -> Result<()> {
        self.via_temporary(name, bytes, mode, true, |temporary| self.rename_raw(temporary, self, name))
    }

    /// Replaces a file that can be worked out again, and so need not outlive a power cut.
    pub fn replace_unsynced(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.replace_with_mode(name, bytes, PUBLIC)
    }

    /// As [`Dir::replace_unsynced`], for a script, or a file that not everyone may read.
    pub fn replace_with_mode(&self, name: &str, bytes: &[u8], mode: u32) -> Result<()> {
        self.via_temporary(name, bytes, mode, false, |temporary| self.rename_raw(temporary, self, name))
    }

    /// Replaces a file with a symbolic link, in one step.
    pub fn replace_with_link(&self, name: &str, target: &str) -> Result<()> {
        let temporary = draft_name();
        self.at(|fd| unistd::symlinkat(target, fd, temporary.as_str()))
            .with_path("write", self.join(name))?;
        self.rename(&temporary, self, name)
    }

    /// The first half of [`Dir::replace_with_mode`].
    pub fn draft(&self, name: &'static str, bytes: &[u8], mode: u32) -> Result<Draft> {
        let dir = self.duplicate()?;
        let temporary = self.via_temporary(name, bytes, mode, false, |temporary| Ok(temporary.to_owned()))?;
        Ok(Draft { dir, temporary: Some(temporary), name })
    }

    /// Writes over a short file where it lies, which a full disk allows. A reader may see it half written.
    pub fn overwrite(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let write = |file: File| {
            file.write_all_at(bytes, 0)
                .and_then(|()| file.set_len(bytes.len() as u64))
                .and_then(|()| file.sync_data())
        };
        self.open_for_writing(name, CAREFUL, PUBLIC).and_then(write).with_path("write", self.join(name))
    }

    /// Gives a file a second name, unless that is taken. Only reading it back tells which file has the name.
    pub fn link(&self, name: &str, new_name: &str) -> Result<()> {
        self.link_raw(name, new_name).map(drop).with_path("write", self.join(new_name))
    }

    /// Whether a small file finds no room here, because the disk is full or the user is over quota.
    pub fn is_full(&self) -> bool {
        self.via_temporary("", b"?", PUBLIC, true, |temporary| Ok(self.remove(temporary)))
            .is_err_and(|error| error.is_disk_full())
    }

    /// Sets a file's time to the file server's now, and makes it, empty, if it is missing.
    pub fn touch(&self, name: &str) -> Result<()> {
        if self.touch_if_there(name)? {
            return Ok(());
        }
        match self.open_for_writing(name, CAREFUL | OFlag::O_CREAT | OFlag::O_EXCL, PUBLIC) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => made.map(drop).with_path("write", self.join(name)),
        }
    }

    /// Touches a file if it exists, and returns whether it did. The name `.` is the folder itself.
    pub fn touch_if_there(&self, name: &str) -> Result<bool> {
        let now = TimeSpec::UTIME_NOW;
        match self
            .step("touch", name, |fd| stat::utimensat(fd, name, &now, &now, UtimensatFlags::NoFollowSymlink))
        {
            Err(Errno::ENOENT | Errno::ESTALE) => Ok(false),
            touched => touched.map(|()| true).with_path("write", self.join(name)),
        }
    }

    /// Sets the mode of one of the caller's files. One that is gone is no error.
    pub fn set_mode_of(&self, name: &str, mode: u32) -> Result<()> {
        let change = |fd: BorrowedFd| {
            stat::fchmodat(fd, name, Mode::from_bits_truncate(mode), FchmodatFlags::FollowSymlink)
        };
        found(self.at(change)).map(drop).with_path("set the mode of", self.join(name))
    }

    /// Sets a file's time by this machine's clock, for this machine to read back.
    pub fn set_time(&self, name: &str, time: Timestamp) -> Result<()> {
        let time = TimeSpec::new(time.micros() / 1_000_000, time.micros() % 1_000_000 * 1000);
        self.at(|fd| stat::utimensat(fd, name, &time, &time, UtimensatFlags::NoFollowSymlink))
            .with_path("write", self.join(name))
    }

    pub fn rename(&self, name: &str, into: &Dir, new_name: &str) -> Result<()> {
        self.rename_raw(name, into, new_name).with_path("create", into.join(new_name))
    }

    /// Removes a file. One that is gone already is no error.
    pub fn remove(&self, name: &str) -> Result<()> {
        found(self.step("remove", name, |fd| unistd::unlinkat(fd, name, UnlinkatFlags::NoRemoveDir)))
            .map(drop)
            .with_path("remove", self.join(name))
    }

    /// Makes the folder's names outlive a power cut. NFS has done so already.
    pub fn sync(&self) -> Result<()> {
        match self.step("sync", "", |fd| if self.kind == NFS { Ok(()) } else { unistd::fsync(fd) }) {
            Err(Errno::EINVAL) => Ok(()),
            synced => synced.with_path("write", &self.path),
        }
    }

    /// Returns whether the link is known to have been made.
    pub(super) fn link_raw(&self, name: &str, new_name: &str) -> nix::Result<bool> {
        let linked =
            self.step("link", new_name, |fd| unistd::linkat(fd, name, fd, new_name, AtFlags::empty()));
        linked.map(|()| true).or_else(|errno| {
            self.refresh();
            // What was in the way may be gone again by now.
            if errno == Errno::EEXIST || self.has(new_name).unwrap_or(false) { Ok(false) } else { Err(errno) }
        })
    }

    fn rename_raw(&self, name: &str, into: &Dir, new_name: &str) -> nix::Result<()> {
        match into.step("rename", new_name, |to| self.at(|from| fcntl::renameat(from, name, to, new_name))) {
            // NFS may resend a rename that has succeeded, and the second one then finds no source.
            Err(Errno::ENOENT) if into.has(new_name).unwrap_or(false) => Ok(()),
            renamed => renamed,
        }
    }

    fn via_temporary<T>(
        &self,
        name: &str,
        bytes: &[u8],
        mode: u32,
        sync: bool,
        publish: impl FnOnce(&str) -> nix::Result<T>,
    ) -> Result<T> {
        let temporary = draft_name();
        let written = self.write_new(&temporary, bytes, mode, sync).and_then(|()| Ok(publish(&temporary)?));
        if written.is_err() {
            // A temporary file that is left behind is hidden from listings. The error to report is the write's.
            let _ = self.remove(&temporary);
        }
        written.with_path("write", self.join(name))
    }

    pub(super) fn write_new(&self, name: &str, bytes: &[u8], mode: u32, sync: bool) -> io::Result<()> {
        // The name is one that nobody can guess, or in a folder that nobody else can write to. On NFS, `O_EXCL` takes a
        // call.
        let exclusive = if self.kind == NFS { OFlag::O_TRUNC } else { OFlag::O_EXCL };
        let mut file = self.open_for_writing(name, CAREFUL | OFlag::O_CREAT | exclusive, mode)?;
        file.write_all(bytes)?;
        if sync {
            fault::around("sync", &self.path, name, || unistd::fdatasync(&file))?;
        }
        // A full disk may show only now, and dropping the file would hide it.
        Ok(unistd::close(file)?)
    }

    fn open_for_writing(&self, name: &str, flags: OFlag, mode: u32) -> io::Result<File> {
        let file = self.open_at("create", name, flags | OFlag::O_WRONLY, mode)?;
        if file.metadata()?.mode() & 0o7777 != mode {
            file.set_permissions(Permissions::from_mode(mode))?;
        }
        Ok(file)
    }
}
