//! The pool's folders.
//!
//! ```text
//! hosts.txt  pool.toml   the owner's: hosts and settings
//! jobs/                  a folder for each attempt                    sticky
//! users/                 a folder for each user: helpers and indexes  sticky
//! locks/                 a file for each busy GPU                     anyone removes a dead lock
//! hosts/                 hints, safe to delete                        anyone replaces a hint
//! ```
//!
//! A host without the shared disk keeps a small pool for each user of each pool that it serves, in
//! `<remote root>/<account>/<name>/`. These all have `<remote root>/locks/` in common.

use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::fcntl::OFlag;

use crate::dir::read_capped;
use crate::{Dir, Error, Result, Settings, WithPath, account, text, trust};

const TOP_FOLDERS: [(&str, u32); 4] =
    [("jobs", 0o1777), ("users", 0o1777), ("locks", 0o777), ("hosts", 0o777)];
const SET_GROUP: u32 = 0o2000;
/// The file that marks such a small pool.
const UNSHARED: &str = "unshared";

#[derive(Debug)]
pub struct Pool {
    root: Dir,
    remote_root: Option<Dir>,
    /// Caches `users/<me>` once it is known to be the caller's alone, since each opening is a call to the file server.
    home: OnceLock<Dir>,
    /// The texts of `pool.toml` and `hosts.txt`.
    texts: [Option<String>; 2],
    pub settings: Settings,
}

impl Pool {
    /// Opens a pool and checks that it can be trusted. For its owner, makes the missing folders.
    pub fn open(path: &Path) -> Result<Pool> {
        let no_pool = |why: String| Error::NoPool { path: path.into(), why };
        let root = Dir::open(path).map_err(|error| match error.io_kind() {
            Some(ErrorKind::NotFound) => no_pool("there is no such folder".into()),
            Some(ErrorKind::NotADirectory) => no_pool("it is not a folder".into()),
            _ => error,
        })?;
        let metadata = root.metadata()?;
        let owner = metadata.uid();
        let (pool_toml, hosts_txt) =
            (read_settings(&root, "pool.toml", owner)?, read_settings(&root, "hosts.txt", owner)?);
        if pool_toml.is_none() && hosts_txt.is_none() {
            return Err(no_pool("it has neither hosts.txt nor pool.toml".into()));
        }
        trust::nobody_replaces(path, &metadata, "go-w")?;
        let settings = Settings::parse(
            path,
            pool_toml.as_deref().unwrap_or_default(),
            hosts_txt.as_deref().unwrap_or_default(),
        )?;

        let mut remote_root = None;
        for (name, mode) in TOP_FOLDERS {
            let folder = match root.cached_child(name)? {
                Some(folder) => folder,
                None if name == "locks" && root.has(UNSHARED)? => {
                    let common = remote_root.insert(Dir::open(path.ancestors().nth(2).unwrap_or(path))?);
                    common.ensure_child(name, mode)?;
                    continue;
                }
                None if owner == account::my_uid() => {
                    root.make_child(name, mode_in(metadata.mode(), mode))?
                }
                None if name == "hosts" => continue,
                None => {
                    return Err(no_pool(format!(
                        "it has no {name}/ until its owner, {}, has run a gpudibs command in it",
                        account::name_of(owner)
                    )));
                }
            };
            let folder_metadata = folder.metadata()?;
            trust::belongs_to_owner(folder.path(), &folder_metadata, owner)?;
            if mode & 0o1000 != 0 {
                trust::nobody_replaces(folder.path(), &folder_metadata, "+t")?;
            }
        }
        Ok(Pool { root, remote_root, home: OnceLock::new(), texts: [pool_toml, hosts_txt], settings })
    }

    /// Opens a small pool in the account's folder on a host without the shared disk, with the settings
    /// of the pool that it serves.
    pub fn open_unshared(account: &Path, name: &str, pool_toml: &str) -> Result<Pool> {
        let root = Dir::open(account)?.mine_alone()?.ensure_child(name, 0o700)?;
        if root.read("pool.toml", 4 * text::CAP)?.as_deref() != Some(pool_toml.as_bytes()) {
            root.touch(UNSHARED)?;
            root.replace("pool.toml", pool_toml.as_bytes())?;
        }
        Pool::open(root.path())
    }

    /// `None` unless this is such a small pool.
    pub fn remote_root(&self) -> Option<&Path> {
        self.remote_root.as_ref().map(Dir::path)
    }

    pub fn pool_toml(&self) -> &str {
        self.texts[0].as_deref().unwrap_or_default()
    }

    /// Whether opening it now could give other settings.
    pub fn has_other_settings(&self) -> bool {
        self.root.refresh();
        let read = |name| self.root.owner().and_then(|owner| read_settings(&self.root, name, owner)).ok();
        ["pool.toml", "hosts.txt"]
            .into_iter()
            .zip(&self.texts)
            .any(|(name, text)| read(name).as_ref() != Some(text))
    }

    /// Makes the top folders, and sets the modes: for `group` alone, or for everyone. A folder that was there before
    /// is never made more open, unless it is being given to that group. `is_new` says that the root was just made.
    pub fn lay_out(root: &Dir, group: Option<u32>, is_new: bool) -> Result<()> {
        let before = root.metadata()?;
        let new_group = group.filter(|&gid| !is_for_group(before.mode()) || before.gid() != gid);
        let root_mode =
            if group.is_some() || is_for_group(before.mode()) { SET_GROUP | 0o750 } else { 0o755 };
        let set_mode = |dir: &Dir, wanted: u32, is_new: bool| {
            if new_group.is_some() {
                std::os::unix::fs::fchown(dir.to_file()?, None, new_group)
                    .with_path("set the group of", dir.path())?;
            }
            let allowed =
                if is_new || new_group.is_some() { 0o7777 } else { dir.metadata()?.mode() | 0o7700 };
            dir.set_mode(wanted & allowed)
        };
        set_mode(root, root_mode, is_new)?;
        for (name, mode) in TOP_FOLDERS {
            let is_new = !root.has(name)?;
            let folder = root.ensure_child(name, mode_in(root_mode, mode))?;
            trust::belongs_to_owner(folder.path(), &folder.metadata()?, root.owner()?)?;
            set_mode(&folder, mode_in(root_mode, mode), is_new)?;
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        self.root.path()
    }

    pub fn metadata(&self) -> Result<Metadata> {
        self.root.metadata()
    }

    pub fn owner(&self) -> Result<u32> {
        self.root.owner()
    }

    /// Whether the caller can write nothing more into the pool.
    pub fn is_full(&self) -> bool {
        self.in_my_home(|home| Ok(home.is_full())).unwrap_or_else(|error| error.is_disk_full())
    }

    /// Whether the path is known to lead to nothing or to another folder, as the pool's own does after a move.
    pub fn has_left(&self, path: &Path) -> bool {
        match (path.metadata(), self.root.metadata()) {
            (Ok(found), Ok(own)) => (found.dev(), found.ino()) != (own.dev(), own.ino()),
            (found, _) => found.is_err_and(|error| error.kind() == ErrorKind::NotFound),
        }
    }

    /// The pool's path, as this machine knows it by now. It does not learn of a move that another machine has made.
    pub fn present_path(&self) -> PathBuf {
        self.has_left(self.path())
            .then(|| self.root.present_path())
            .flatten()
            .unwrap_or_else(|| self.path().into())
    }

    pub fn is_removed(&self) -> bool {
        self.root.is_removed()
    }

    // Each call opens the folder anew, which is what makes NFS look again.

    pub fn jobs(&self) -> Result<Dir> {
        self.root.existing_child("jobs")
    }

    pub fn users(&self) -> Result<Dir> {
        self.root.existing_child("users")
    }

    pub fn locks(&self) -> Result<Dir> {
        self.remote_root.as_ref().unwrap_or(&self.root).existing_child("locks")
    }

    /// A top folder [as it is cached](Dir::cached_child).
    fn cached(root: &Dir, name: &str) -> Result<Dir> {
        root.cached_child(name)?.map_or_else(|| root.existing_child(name), Ok)
    }

    /// `jobs/`, only for opening an attempt by its name.
    pub fn cached_jobs(&self) -> Result<Dir> {
        Pool::cached(&self.root, "jobs")
    }

    /// `locks/`, only for reading the locks of this host's own cards.
    pub fn cached_locks(&self) -> Result<Dir> {
        Pool::cached(self.remote_root.as_ref().unwrap_or(&self.root), "locks")
    }

    /// `hosts/`, only for writing into it and for opening its subfolders.
    pub fn cached_hints(&self) -> Result<Dir> {
        Pool::cached(&self.root, "hosts")
    }

    /// `users/<user>`, [as it is cached](Dir::cached_child), if it exists and is that user's.
    pub fn cached_home(&self, user: &str) -> Result<Option<Dir>> {
        let Some(home) = Pool::cached(&self.root, "users")?.cached_child(user)? else { return Ok(None) };
        Ok((account::name_of(home.owner()?) == user).then_some(home))
    }

    /// As [`Pool::my_folder`], but [as it is cached](Dir::cached_child).
    pub fn my_cached_folder(&self, name: &str) -> Result<Dir> {
        self.in_my_home(|home| home.cached_child(name)?.map(Dir::mine_alone).transpose())?
            .map_or_else(|| self.my_folder(name), Ok)
    }

    pub fn hints(&self) -> Result<Dir> {
        self.root.existing_child("hosts")
    }

    /// Opens [`Pool::cached_hints`], and returns the mode that a folder in it needs to be open to the same users.
    pub fn hints_with_mode(&self) -> Result<(Dir, u32)> {
        let hints = self.cached_hints()?;
        let mode = hints.metadata()?.mode() & 0o2777;
        Ok((hints, mode))
    }

    /// `users/<me>/<name>`, made if it is missing.
    pub fn my_folder(&self, name: &str) -> Result<Dir> {
        self.in_my_home(|home| home.ensure_child(name, 0o755)?.mine_alone())
    }

    /// Acts in `users/<me>`, which is made if it is missing.
    pub fn in_my_home<T>(&self, act: impl Fn(&Dir) -> Result<T>) -> Result<T> {
        if let Some(Ok(outcome)) = self.home.get().map(&act) {
            return Ok(outcome);
        }
        let (users, me) = (Pool::cached(&self.root, "users")?, account::my_name());
        let home = users.ensure_child(&me, 0o755)?.mine_alone()?;
        let outcome = act(&home);
        // `set` fails only if a folder is cached already, and the cache only saves opening it again.
        let _ = self.home.set(home);
        outcome
    }

    /// `users/<user>/<name>`, if it exists and is that user's.
    pub fn user_folder(&self, user: &str, name: &str) -> Result<Option<Dir>> {
        let is_me = user == account::my_name();
        if let Some(home) = self.home.get().filter(|_| is_me) {
            match home.child(name) {
                Ok(None) | Err(_) if home.is_removed() => {}
                found => return found,
            }
        }
        let Some(home) = self.cached_home(user)? else { return Ok(None) };
        let found = home.child(name);
        // This only fills the cache. A folder that fails the check is not cached, and `in_my_home` reports it.
        let _ = is_me.then(|| self.in_my_home(|_| Ok(())));
        found
    }
}

fn is_for_group(root_mode: u32) -> bool {
    root_mode & SET_GROUP != 0 && root_mode & 0o007 == 0
}

fn mode_in(root_mode: u32, mode: u32) -> u32 {
    if is_for_group(root_mode) { (mode | SET_GROUP) & !0o007 } else { mode }
}

/// The owner may keep a settings file elsewhere and link to it, so both ends are checked.
fn read_settings(root: &Dir, name: &str, owner: u32) -> Result<Option<String>> {
    let path = root.join(name);
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        link => trust::belongs_to_owner(&path, &link.with_path("inspect", &path)?, owner)?,
    }
    let file = File::options()
        .read(true)
        .custom_flags(OFlag::O_NONBLOCK.bits())
        .open(&path)
        .with_path("read", &path)?;
    let metadata = file.metadata().with_path("inspect", &path)?;
    trust::belongs_to_owner(&path, &metadata, owner)?;
    trust::only_owner_writes(&path, &metadata)?;
    Ok(Some(text::decode(&read_capped(file, metadata.len(), text::CAP, &path)?)))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn pool() -> (tempfile::TempDir, Pool) {
        let temporary = tempfile::tempdir().unwrap();
        Dir::open(temporary.path()).unwrap().replace("hosts.txt", b"a\n").unwrap();
        let pool = Pool::open(temporary.path()).unwrap();
        (temporary, pool)
    }

    #[test]
    fn the_owners_first_command_makes_the_top_folders() {
        let (_temporary, pool) = pool();
        for (name, mode) in TOP_FOLDERS {
            assert_eq!(pool.path().join(name).metadata().unwrap().mode() & 0o7777, mode, "{name}");
        }
    }

    #[test]
    fn what_others_could_replace_is_refused() {
        for (name, mode) in [("hosts.txt", 0o666), ("jobs", 0o777), ("users", 0o777), (".", 0o777)] {
            let (_temporary, pool) = pool();
            fs::set_permissions(pool.path().join(name), Permissions::from_mode(mode)).unwrap();
            assert!(matches!(Pool::open(pool.path()), Err(Error::Untrusted { .. })), "{name}");
        }
    }

    #[test]
    fn my_folder_must_have_no_other_writer() {
        let (_temporary, pool) = pool();
        pool.in_my_home(|home| home.set_mode(0o757)).unwrap();
        let pool = Pool::open(pool.path()).unwrap();
        assert!(matches!(pool.my_folder("bin"), Err(Error::Untrusted { .. })));
    }
}
