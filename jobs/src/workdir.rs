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

/// Why a host would not run a job in the folder that was meant.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("does not see the workdir: {0}")]
pub struct WorkdirNotSeen(String);

impl Workdir {
    pub fn identified(path: &Path) -> Result<Workdir> {
        Ok(Workdir { path: OsText::new(path), identity: Some(Identity::of(path)?) })
    }

    /// Identifies the folder anew, in case another now has its path.
    pub fn renewed(self) -> Result<Workdir> {
        let now = Workdir::identified(self.path.as_path())?;
        Ok(if self.identity.is_some() { now } else { self })
    }

    /// Whether this machine sees the folder, and if not, why.
    pub fn check_here(&self) -> Result<(), WorkdirNotSeen> {
        self.look().or_else(|_| {
            folders::refresh_parents(self.path.as_path());
            self.look()
        })
    }

    fn look(&self) -> Result<(), WorkdirNotSeen> {
        let here = Identity::of(self.path.as_path()).map_err(|error| WorkdirNotSeen(error.to_string()))?;
        if self.identity.as_ref().is_some_and(|there| !there.matches(&here)) {
            return Err(WorkdirNotSeen(format!("its {} is another folder", self.path)));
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
