//! File operations inside one open folder.
//!
//! Other users and other machines write to a pool, so nothing here follows a link, blocks on a
//! FIFO, reads without a cap, depends on the umask, or believes an error from `link`.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{self, AtFlags, FcntlArg, OFlag};
use nix::sys::stat::{self, Mode, UtimensatFlags};
use nix::sys::statfs::{NFS_SUPER_MAGIC, fstatfs};
use nix::sys::time::TimeSpec;
use nix::unistd::{self, UnlinkatFlags};

use crate::{Error, Result, Timestamp, WithPath, fault, random_hex};

/// Everyone who can enter the pool may read the file.
pub(crate) const PUBLIC: u32 = 0o644;
const STALE_TRIES: u32 = 4;
const FOLDER: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_CLOEXEC);
const CAREFUL: OFlag = OFlag::O_NOFOLLOW.union(OFlag::O_NONBLOCK).union(OFlag::O_CLOEXEC);

#[derive(Debug)]
pub struct Dir {
    /// `None` once it is parked.
    file: Option<File>,
    path: PathBuf,
    is_nfs: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub uid: u32,
    pub len: u64,
    pub modified: Timestamp,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    pub inode: u64,
}

impl Dir {
    /// Opens a path that the user gave, so links in it are followed.
    pub fn open(path: &Path) -> Result<Dir> {
        let fd = fcntl::open(path, FOLDER, Mode::empty()).with_path("open", path)?;
        let is_nfs = fstatfs(&fd).is_ok_and(|about| about.filesystem_type() == NFS_SUPER_MAGIC);
        Ok(Dir { file: Some(fd.into()), path: path.into(), is_nfs })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Closes the folder, which each operation then opens for itself. A listing can so hold more jobs
    /// than a process may have open files.
    pub fn park(&mut self) {
        self.file = None;
    }

    /// Another handle on the same open folder.
    pub fn to_file(&self) -> Result<File> {
        self.at(|fd| unistd::dup(fd)).map(File::from).with_path("open", &self.path)
    }

    pub fn metadata(&self) -> Result<Metadata> {
        self.file
            .as_ref()
            .map_or_else(|| self.path.symlink_metadata(), File::metadata)
            .with_path("inspect", &self.path)
    }

    /// Whether the folder has been deleted since it was opened.
    pub fn is_removed(&self) -> bool {
        self.at(|fd| stat::fstat(fd))
            .map_or_else(|errno| matches!(errno, Errno::ESTALE | Errno::ENOENT), |about| about.st_nlink == 0)
    }

    pub fn owner(&self) -> Result<u32> {
        Ok(self.metadata()?.uid())
    }

    /// Makes an NFS client forget what it has cached about this folder's names. Only opening the
    /// folder by name does that: `stat` and opening "." do not.
    pub fn refresh(&self) {
        let _ = fcntl::open(&self.path, FOLDER, Mode::empty());
    }

    /// Opens a subfolder, which also refreshes it.
    pub fn child(&self, name: &str) -> Result<Option<Dir>> {
        let open = || {
            self.step("open", name, |fd| fcntl::openat(fd, name, FOLDER | OFlag::O_NOFOLLOW, Mode::empty()))
        };
        let opened = open().or_else(|_| {
            self.refresh();
            open()
        });
        let fd = found(opened).with_path("open", self.join(name))?;
        Ok(fd.map(|fd| Dir { file: Some(fd.into()), path: self.join(name), is_nfs: self.is_nfs }))
    }

    /// Opens a subfolder that must exist.
    pub fn existing_child(&self, name: &str) -> Result<Dir> {
        self.child(name)?.ok_or(Errno::ENOENT).with_path("open", self.join(name))
    }

    /// Opens a subfolder, and makes it first if it is missing.
    pub fn ensure_child(&self, name: &str, mode: u32) -> Result<Dir> {
        match self.child(name)? {
            Some(child) => Ok(child),
            None => self.make_child(name, mode),
        }
    }

    pub fn make_child(&self, name: &str, mode: u32) -> Result<Dir> {
        match self.step("mkdir", name, |fd| stat::mkdirat(fd, name, Mode::from_bits_truncate(mode))) {
            Ok(()) | Err(Errno::EEXIST) => {}
            Err(errno) => Err(errno).with_path("create", self.join(name))?,
        }
        let child = self.existing_child(name)?;
        if child.owner()? == crate::account::my_uid() {
            child.set_mode(mode)?;
        }
        Ok(child)
    }

    pub fn set_mode(&self, mode: u32) -> Result<()> {
        self.to_file()?.set_permissions(Permissions::from_mode(mode)).with_path("set the mode of", &self.path)
    }

    /// The folder's entries, less hidden ones, such as temporary and `.nfs*` files.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let list = || -> nix::Result<Vec<Entry>> {
            let mut entries = Vec::new();
            for entry in
                self.step("list", "", |fd| nix::dir::Dir::openat(fd, ".", FOLDER, Mode::empty()))?.iter()
            {
                let entry = entry?;
                match entry.file_name().to_str() {
                    Ok(name) if !name.starts_with('.') => {
                        entries.push(Entry { name: name.into(), inode: entry.ino() })
                    }
                    _ => {}
                }
            }
            Ok(entries)
        };
        list().with_path("list", &self.path)
    }

    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self.entries()?.into_iter().map(|entry| entry.name).collect())
    }

    /// Looks at a name without opening it, which NFS may answer from its cache.
    pub fn stat(&self, name: &str) -> Result<Option<Stat>> {
        let stat = found(self.step("stat", name, |fd| stat::fstatat(fd, name, AtFlags::AT_SYMLINK_NOFOLLOW)));
        Ok(stat.with_path("inspect", self.join(name))?.map(|stat| Stat {
            uid: stat.st_uid,
            len: stat.st_size as u64,
            modified: file_time(stat.st_mtime, stat.st_mtime_nsec),
        }))
    }

    /// When a file was last touched, even by another machine, whose change NFS would otherwise hide
    /// for up to a minute.
    pub fn touched_at(&self, name: &str) -> Result<Option<Timestamp>> {
        use rustix::fs::{AtFlags, StatxFlags, statx};
        match self.at(|fd| {
            statx(fd, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC, StatxFlags::MTIME)
                .map_err(|errno| Errno::from_raw(errno.raw_os_error()))
        }) {
            Ok(stat) => Ok(Some(file_time(stat.stx_mtime.tv_sec, stat.stx_mtime.tv_nsec.into()))),
            // Linux before 4.11 has no statx.
            Err(_) => Ok(self.stat(name)?.map(|stat| stat.modified)),
        }
    }

    pub fn has(&self, name: &str) -> Result<bool> {
        Ok(self.stat(name)?.is_some())
    }

    /// Opens a regular file for reading.
    pub fn open_file(&self, name: &str) -> Result<Option<File>> {
        let not_regular = || Error::Damaged { path: self.join(name), why: "it is not a regular file".into() };
        let file = match found(self.open_undelegated("open", name, CAREFUL, 0)) {
            Ok(Some(file)) => file,
            Ok(None) => return Ok(None),
            Err(Errno::ELOOP | Errno::ENXIO | Errno::EINVAL) => return Err(not_regular()),
            Err(errno) => Err(errno).with_path("open", self.join(name))?,
        };
        if !file.metadata().with_path("inspect", self.join(name))?.is_file() {
            return Err(not_regular());
        }
        Ok(Some(file))
    }

    /// Reads a whole file of at most `cap` bytes.
    pub fn read(&self, name: &str, cap: u64) -> Result<Option<Vec<u8>>> {
        let read = || self.open_file(name)?.map(|file| read_capped(file, cap, &self.join(name))).transpose();
        let mut result = read();
        for _ in 1..STALE_TRIES {
            // Another machine replaced the file under us.
            if result.as_ref().err().and_then(Error::io_kind) == Some(io::ErrorKind::StaleNetworkFileHandle) {
                self.refresh();
                result = read();
            }
        }
        result
    }

    /// Opens a log, which only one machine ever writes.
    pub fn append(&self, name: &str) -> Result<File> {
        let flags = OFlag::O_APPEND | OFlag::O_CREAT | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        self.open_for_writing(name, flags, PUBLIC).with_path("create", self.join(name))
    }

    /// Writes a new file under its final name: for a folder that is itself not published yet.
    pub fn create(&self, name: &str, bytes: &[u8], mode: u32) -> Result<()> {
        self.write_new(name, bytes, mode, true).with_path("write", self.join(name))
    }

    /// Publishes a file unless the name is taken. Only reading it back tells who won.
    pub fn publish_once(&self, name: &str, bytes: &[u8], mode: u32) -> Result<()> {
        self.via_temporary(name, bytes, mode, true, |temporary| {
            let linked =
                self.step("link", name, |fd| unistd::linkat(fd, temporary, fd, name, AtFlags::empty()));
            let _ = self.remove(temporary);
            if linked.is_err() {
                self.refresh();
            }
            linked.or_else(|errno| if self.has(name).unwrap_or(false) { Ok(()) } else { Err(errno) })
        })
    }

    /// Replaces a file in one step.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.via_temporary(name, bytes, PUBLIC, true, |temporary| self.rename_raw(temporary, self, name))
    }

    /// Replaces a file that can be worked out again, and so need not outlive a power cut.
    pub fn replace_unsynced(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.replace_with_mode(name, bytes, PUBLIC)
    }

    /// As [`Dir::replace_unsynced`], for a script.
    pub fn replace_with_mode(&self, name: &str, bytes: &[u8], mode: u32) -> Result<()> {
        self.via_temporary(name, bytes, mode, false, |temporary| self.rename_raw(temporary, self, name))
    }

    /// Sets a file's time to the file server's now, and makes it, empty, if it is missing.
    pub fn touch(&self, name: &str) -> Result<()> {
        let now = TimeSpec::UTIME_NOW;
        match self
            .step("touch", name, |fd| stat::utimensat(fd, name, &now, &now, UtimensatFlags::NoFollowSymlink))
        {
            Err(Errno::ENOENT | Errno::ESTALE) => {
                self.open_for_writing(name, CAREFUL | OFlag::O_CREAT, PUBLIC).map(drop)
            }
            touched => touched.map_err(io::Error::from),
        }
        .with_path("write", self.join(name))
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
        match self.step("sync", "", |fd| unistd::fsync(fd)) {
            Err(Errno::EINVAL) => Ok(()),
            synced => synced.with_path("write", &self.path),
        }
    }

    /// A call on a name. A handle goes stale when another machine replaces what it stood for.
    fn step<T>(&self, step: &str, name: &str, call: impl Fn(BorrowedFd) -> nix::Result<T>) -> nix::Result<T> {
        let mut tries = 1..STALE_TRIES;
        loop {
            match fault::around(step, &self.path, name, || self.at(&call)) {
                Err(Errno::ESTALE) if tries.next().is_some() => self.refresh(),
                outcome => return outcome,
            }
        }
    }

    /// An NFS 4 server delegates a file to the machine that opens it. Should that machine crash, nobody
    /// can replace or remove the file until its lease has run out. Opening with `O_DIRECT` declines
    /// the delegation, and the flag is not needed afterwards.
    fn open_undelegated(&self, step: &str, name: &str, flags: OFlag, mode: u32) -> nix::Result<File> {
        let direct =
            if self.is_nfs && !flags.contains(OFlag::O_APPEND) { OFlag::O_DIRECT } else { OFlag::empty() };
        let mode = Mode::from_bits_truncate(mode);
        let file = self.step(step, name, |fd| fcntl::openat(fd, name, flags | direct, mode))?;
        if !direct.is_empty() {
            fcntl::fcntl(&file, FcntlArg::F_SETFL(flags))?;
        }
        Ok(file.into())
    }

    fn at<T>(&self, call: impl FnOnce(BorrowedFd) -> nix::Result<T>) -> nix::Result<T> {
        match &self.file {
            Some(file) => call(file.as_fd()),
            None => call(fcntl::open(&self.path, FOLDER | OFlag::O_NOFOLLOW, Mode::empty())?.as_fd()),
        }
    }

    fn rename_raw(&self, name: &str, into: &Dir, new_name: &str) -> nix::Result<()> {
        match into.step("rename", new_name, |to| self.at(|from| fcntl::renameat(from, name, to, new_name))) {
            // A resent NFS call finds its own work done.
            Err(Errno::ENOENT) if into.has(new_name).unwrap_or(false) => Ok(()),
            renamed => renamed,
        }
    }

    fn via_temporary(
        &self,
        name: &str,
        bytes: &[u8],
        mode: u32,
        sync: bool,
        publish: impl FnOnce(&str) -> nix::Result<()>,
    ) -> Result<()> {
        let temporary = format!(".new-{}", random_hex());
        let written = self.write_new(&temporary, bytes, mode, sync).and_then(|()| Ok(publish(&temporary)?));
        if written.is_err() {
            let _ = self.remove(&temporary);
        }
        written.with_path("write", self.join(name))
    }

    fn write_new(&self, name: &str, bytes: &[u8], mode: u32, sync: bool) -> io::Result<()> {
        let mut file = self.open_for_writing(name, CAREFUL | OFlag::O_CREAT | OFlag::O_EXCL, mode)?;
        file.write_all(bytes)?;
        if sync {
            fault::around("sync", &self.path, name, || unistd::fdatasync(&file))?;
        }
        // A full disk may show only now, and dropping the file would hide it.
        Ok(unistd::close(file)?)
    }

    fn open_for_writing(&self, name: &str, flags: OFlag, mode: u32) -> io::Result<File> {
        let file = self.open_undelegated("create", name, flags | OFlag::O_WRONLY, mode)?;
        if file.metadata()?.mode() & 0o7777 != mode {
            file.set_permissions(Permissions::from_mode(mode))?;
        }
        Ok(file)
    }
}

pub(crate) fn read_capped(file: File, cap: u64, path: &Path) -> Result<Vec<u8>> {
    let too_large = || Error::Damaged { path: path.into(), why: format!("it is larger than {cap} bytes") };
    let length = file.metadata().with_path("read", path)?.len();
    if length > cap {
        return Err(too_large());
    }
    // It may be a pipe, or still growing.
    let mut bytes = Vec::with_capacity(length as usize + 1);
    file.take(cap + 1).read_to_end(&mut bytes).with_path("read", path)?;
    if bytes.len() as u64 > cap { Err(too_large()) } else { Ok(bytes) }
}

fn file_time(seconds: i64, nanos: i64) -> Timestamp {
    Timestamp::from_micros(seconds.saturating_mul(1_000_000).saturating_add(nanos / 1000))
}

fn found<T>(result: nix::Result<T>) -> nix::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(Errno::ENOENT) => Ok(None),
        Err(errno) => Err(errno),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder() -> (tempfile::TempDir, Dir) {
        let temporary = tempfile::tempdir().unwrap();
        let dir = Dir::open(temporary.path()).unwrap();
        (temporary, dir)
    }

    #[test]
    fn the_first_publisher_wins_and_no_temporary_file_stays() {
        let (temporary, dir) = folder();
        dir.publish_once("claim", b"first", PUBLIC).unwrap();
        dir.publish_once("claim", b"second", PUBLIC).unwrap();
        assert_eq!(dir.read("claim", 100).unwrap().unwrap(), b"first");
        assert_eq!(temporary.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn links_fifos_and_huge_files_are_refused() {
        let (_temporary, dir) = folder();
        dir.replace("huge", &[0; 101]).unwrap();
        dir.replace("small", b"x").unwrap();
        std::os::unix::fs::symlink("small", dir.join("link")).unwrap();
        unistd::mkfifo(&dir.join("fifo"), Mode::S_IRWXU).unwrap();
        for name in ["huge", "link", "fifo"] {
            assert!(matches!(dir.read(name, 100), Err(Error::Damaged { .. })), "{name}");
        }
        std::os::unix::fs::symlink(".", dir.join("folder")).unwrap();
        assert!(dir.child("folder").is_err());
    }

    #[test]
    fn listings_leave_out_hidden_names() {
        let (_temporary, dir) = folder();
        dir.touch(".nfs0001").unwrap();
        dir.touch("seen").unwrap();
        assert_eq!(dir.names().unwrap(), ["seen"]);
    }
}
