//! File operations inside one open folder.
//!
//! Other users and other machines write to a pool, so nothing here follows a link, blocks on a
//! FIFO, reads without a cap, depends on the umask, or believes an error from `link`.

mod kept_open;
mod read;
mod staged;
mod write;

use std::fs::{File, Metadata, Permissions};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{self, AtFlags, FcntlArg, OFlag};
use nix::sys::stat::{self, Mode};
use nix::sys::statfs::fstatfs;
use nix::unistd;

use crate::timestamp::file_time;
use crate::{Result, Timestamp, WithPath, fault};

pub use kept_open::KeptOpen;
pub(crate) use read::read_capped;
pub use staged::{Staged, Syncing};
pub use write::Draft;

/// Everyone who can enter the pool may read the file.
pub(crate) const PUBLIC: u32 = 0o644;
const NFS: u32 = 0x6969;
/// ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs.
const LOCAL: [u32; 7] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0xf2f5_2010, 0x0102_1994, 0x794c_7630];
/// CephFS, GFS2 and OCFS2.
const CLUSTER_WIDE_FLOCK: [u32; 3] = [0x00c3_6400, 0x0116_1970, 0x7461_636f];
const STALE_TRIES: u32 = 4;
const FOLDER: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_CLOEXEC);
/// Flags for a file that never changes. An NFS 4 server delegates it to this machine, which then reads its own cache.
const LASTING: OFlag = OFlag::O_NOFOLLOW.union(OFlag::O_NONBLOCK).union(OFlag::O_CLOEXEC);
/// Flags for a file that may change. `O_DIRECT` declines the NFS delegation: if a machine crashed with one, nobody
/// could replace or remove the file until its lease had run out.
const CAREFUL: OFlag = LASTING.union(OFlag::O_DIRECT);

#[derive(Debug)]
pub struct Dir {
    /// The open folder. `None` after [`Dir::park`].
    file: Option<File>,
    path: PathBuf,
    /// What `statfs` calls its file system.
    kind: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub uid: u32,
    pub mode: u32,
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
        let kind = fstatfs(&fd).map_or(0, |about| about.filesystem_type().0 as u32);
        Ok(Dir { file: Some(fd.into()), path: path.into(), kind })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its path by the kernel's record, which follows a rename that this machine knows of.
    pub(crate) fn present_path(&self) -> Option<PathBuf> {
        present_path(self.file.as_ref()?)
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Whether it is on this machine's own disk.
    pub fn is_local(&self) -> bool {
        LOCAL.contains(&self.kind)
    }

    /// Whether `flock` on this folder excludes other machines too.
    pub fn has_cluster_wide_flock(&self) -> bool {
        CLUSTER_WIDE_FLOCK.contains(&self.kind)
    }

    /// Closes the folder, which each operation then opens for itself. A listing can so hold more jobs
    /// than a process may have open files.
    pub fn park(&mut self) {
        self.file = None;
    }

    /// A subfolder that has been deleted: nothing is found in it.
    pub fn deleted_child(&self, name: &str) -> Dir {
        Dir { file: None, path: self.join(name), kind: self.kind }
    }

    /// Another handle on the same open folder.
    pub fn to_file(&self) -> Result<File> {
        self.at(|fd| unistd::dup(fd)).map(File::from).with_path("open", &self.path)
    }

    pub fn duplicate(&self) -> Result<Dir> {
        Ok(Dir { file: Some(self.to_file()?), path: self.path.clone(), kind: self.kind })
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

    /// When an entry was last added to the folder or removed, as of the folder's opening.
    pub fn changed_at(&self) -> Result<Timestamp> {
        self.metadata().map(|about| Timestamp::of_change(&about))
    }

    pub fn owner(&self) -> Result<u32> {
        Ok(self.metadata()?.uid())
    }

    /// Makes an NFS client forget what it has cached about this folder's names. Only opening the
    /// folder by name does that: `stat` and opening "." do not.
    pub fn refresh(&self) {
        if !self.is_local() {
            // Only the opening matters. If it fails, the cache stays as it was, and the caller's next call reports any
            // fault.
            let _ = fcntl::open(&self.path, FOLDER, Mode::empty());
        }
    }

    /// Opens a subfolder, which also refreshes it.
    pub fn child(&self, name: &str) -> Result<Option<Dir>> {
        self.open_child(name, OFlag::empty())
    }

    /// Opens a subfolder as NFS has it in its cache, which takes no call to the file server. That serves for writing
    /// into it, for opening its subfolders, and for reading what only this machine writes. It does not serve for a
    /// listing.
    pub fn cached_child(&self, name: &str) -> Result<Option<Dir>> {
        self.open_child(name, if self.kind == NFS { OFlag::O_PATH } else { OFlag::empty() })
    }

    fn open_child(&self, name: &str, flags: OFlag) -> Result<Option<Dir>> {
        let open = || {
            self.step("open", name, |fd| {
                fcntl::openat(fd, name, FOLDER | OFlag::O_NOFOLLOW | flags, Mode::empty())
            })
        };
        let opened = open().or_else(|_| {
            self.refresh();
            open()
        });
        let fd = found(opened).with_path("open", self.join(name))?;
        Ok(fd.map(|fd| Dir { file: Some(fd.into()), path: self.join(name), kind: self.kind }))
    }

    /// Opens a folder beside this one, [as it is cached](Dir::cached_child).
    pub fn sibling(&self, name: &str) -> Result<Option<Dir>> {
        let found = self.cached_child(&format!("../{name}"))?;
        Ok(found.map(|found| Dir { path: self.path.with_file_name(name), ..found }))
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
        self.make_folder(name, mode).and_then(|()| self.existing_child(name))
    }

    /// Makes a subfolder unless it exists. If it is the caller's, it gets this mode whatever the umask.
    pub fn make_folder(&self, name: &str, mode: u32) -> Result<()> {
        match self.step("mkdir", name, |fd| stat::mkdirat(fd, name, Mode::from_bits_truncate(mode))) {
            Ok(()) if self.stat(name)?.is_some_and(|made| made.mode == mode) => return Ok(()),
            Ok(()) | Err(Errno::EEXIST) => {}
            Err(errno) => Err(errno).with_path("create", self.join(name))?,
        }
        let child = self.existing_child(name)?;
        if child.owner()? == crate::account::my_uid() {
            child.set_mode(mode)?;
        }
        Ok(())
    }

    pub fn set_mode(&self, mode: u32) -> Result<()> {
        self.to_file()?.set_permissions(Permissions::from_mode(mode)).with_path("set the mode of", &self.path)
    }

    /// The folder's entries, less hidden ones, such as temporary and `.nfs*` files.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let opened = self.step("list", "", |fd| nix::dir::Dir::openat(fd, ".", FOLDER, Mode::empty()));
        opened.and_then(visible_entries).with_path("list", &self.path)
    }

    /// As [`Dir::entries`] with a call less, for the one listing of a folder that [`Dir::child`] has just opened.
    pub fn first_entries(&self) -> Result<Vec<Entry>> {
        let opened = self.step("list", "", |fd| nix::dir::Dir::from_fd(unistd::dup(fd)?));
        opened.and_then(visible_entries).with_path("list", &self.path)
    }

    pub fn first_names(&self) -> Result<Vec<String>> {
        Ok(self.first_entries()?.into_iter().map(|entry| entry.name).collect())
    }

    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self.entries()?.into_iter().map(|entry| entry.name).collect())
    }

    /// Looks at a name without opening it, which NFS may answer from its cache.
    pub fn stat(&self, name: &str) -> Result<Option<Stat>> {
        let stat = found(self.step("stat", name, |fd| stat::fstatat(fd, name, AtFlags::AT_SYMLINK_NOFOLLOW)));
        Ok(stat.with_path("inspect", self.join(name))?.map(|stat| Stat {
            uid: stat.st_uid,
            mode: stat.st_mode & 0o7777,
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

    /// Makes a system call on a name, and retries if the NFS handle is stale, as after another machine replaced a file.
    fn step<T>(&self, step: &str, name: &str, call: impl Fn(BorrowedFd) -> nix::Result<T>) -> nix::Result<T> {
        let mut tries = 1..STALE_TRIES;
        loop {
            match fault::around(step, &self.path, name, || self.at(&call)) {
                Err(Errno::ESTALE) if tries.next().is_some() => self.refresh(),
                outcome => return outcome,
            }
        }
    }

    /// `O_DIRECT` is wanted only for the opening, and only on NFS.
    fn open_at(&self, step: &str, name: &str, flags: OFlag, mode: u32) -> nix::Result<File> {
        let direct = flags & OFlag::O_DIRECT;
        let (flags, direct) = (flags - direct, if self.kind == NFS { direct } else { OFlag::empty() });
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
}

fn present_path(file: &File) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}

fn visible_entries(mut folder: nix::dir::Dir) -> nix::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for entry in folder.iter() {
        let entry = entry?;
        match entry.file_name().to_str() {
            Ok(name) if !name.starts_with('.') => {
                entries.push(Entry { name: name.into(), inode: entry.ino() })
            }
            _ => {}
        }
    }
    Ok(entries)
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
    use crate::Error;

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
