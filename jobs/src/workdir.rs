//! A job's working folder, and whether another machine sees the same one under its path.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gpudibs_locks::Machine;
use gpudibs_pool::{Dir, OsText, Result, folders};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workdir {
    pub path: OsText,
    /// `None` under one of the pool's `shared_roots`, where the path alone is trusted.
    pub identity: Option<Identity>,
    /// Further paths that a host must have, from `--require`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requires: Vec<OsText>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    inode: u64,
    /// The boot id and device, if the folder is on the machine's own disk.
    local_disk: Option<(String, u64)>,
}

impl Identity {
    fn of(path: &Path) -> Result<Identity> {
        let dir = Dir::open(path)?;
        let metadata = dir.metadata()?;
        Ok(Identity {
            inode: metadata.ino(),
            local_disk: dir.is_local().then(|| (Machine::this().boot_id.clone(), metadata.dev())),
        })
    }

    /// NFS keeps inode numbers, and either machine may be the server. But machines made from one
    /// image have the same numbers on their own disks.
    fn matches(&self, other: &Identity) -> bool {
        let on_two_disks =
            self.local_disk.as_ref().zip(other.local_disk.as_ref()).is_some_and(|(a, b)| a != b);
        self.inode == other.inode && !on_two_disks
    }
}

/// Why a host would not run a job among the files that were meant.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum WorkdirNotSeen {
    #[error("does not see the workdir: {0}")]
    Folder(String),
    #[error("lacks {0}")]
    Required(OsText),
}

impl Workdir {
    /// One that any host is trusted to have under this path.
    pub fn unidentified(path: OsText) -> Workdir {
        Workdir { path, identity: None, requires: Vec::new() }
    }

    pub fn identified(path: &Path) -> Result<Workdir> {
        Ok(Workdir { identity: Some(Identity::of(path)?), ..Workdir::unidentified(OsText::new(path)) })
    }

    /// Identifies the folder anew, in case another now has its path.
    pub fn renewed(self) -> Result<Workdir> {
        let now = Identity::of(self.path.as_path())?;
        Ok(Workdir { identity: self.identity.and(Some(now)), ..self })
    }

    /// What is left to check on a host that is sent the folder, if anything.
    pub fn required_paths_only(&self) -> Option<Workdir> {
        let requires = Some(self.requires.clone()).filter(|paths| !paths.is_empty())?;
        Some(Workdir { requires, ..Workdir::unidentified(OsText::new("/")) })
    }

    /// Whether this machine sees the folder and has the required paths, and if not, why.
    pub fn check_here(&self) -> Result<(), WorkdirNotSeen> {
        self.check_folder_here()?;
        let exists = |path: &Path| {
            path.exists() || {
                folders::refresh_parents(path);
                path.exists()
            }
        };
        let missing = self.requires.iter().find(|path| !exists(path.as_path()));
        missing.map_or(Ok(()), |path| Err(WorkdirNotSeen::Required(path.clone())))
    }

    pub fn check_folder_here(&self) -> Result<(), WorkdirNotSeen> {
        self.look().or_else(|_| {
            folders::refresh_parents(self.path.as_path());
            self.look()
        })
    }

    fn look(&self) -> Result<(), WorkdirNotSeen> {
        let here =
            Identity::of(self.path.as_path()).map_err(|error| WorkdirNotSeen::Folder(error.to_string()))?;
        if self.identity.as_ref().is_some_and(|there| !there.matches(&here)) {
            return Err(WorkdirNotSeen::Folder(format!("its {} is another folder", self.path)));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_inodes_on_two_machines_own_disks_are_two_folders() {
        let on =
            |disk: Option<&str>, inode| Identity { inode, local_disk: disk.map(|boot| (boot.into(), 1)) };
        assert!(on(None, 7).matches(&on(None, 7)));
        assert!(on(Some("server"), 7).matches(&on(None, 7)));
        assert!(!on(Some("a"), 7).matches(&on(Some("b"), 7)));
        assert!(!on(None, 7).matches(&on(None, 8)));
    }
}
