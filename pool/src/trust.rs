//! Who may have written a file. Users trust the pool's owner and root, and nobody else.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::{Gid, Group};

use crate::{Dir, Error, Result, account};

const STICKY: u32 = 0o1000;

pub(crate) fn belongs_to_owner(path: &Path, metadata: &Metadata, owner: u32) -> Result<()> {
    if metadata.uid() == owner || metadata.uid() == 0 {
        return Ok(());
    }
    let (stranger, owner) = (account::name_of(metadata.uid()), account::name_of(owner));
    Err(Error::Untrusted {
        path: path.into(),
        why: format!("it belongs to {stranger}, and the pool to {owner}"),
        fix: format!("ask {owner} to look at it, and to make it anew"),
    })
}

/// Settings run commands as each user, so whoever can change them acts as everyone.
pub(crate) fn only_owner_writes(path: &Path, metadata: &Metadata) -> Result<()> {
    if others_write(metadata) {
        return Err(loose(path, "other users can change it", "go-w"));
    }
    Ok(())
}

/// In a sticky folder others can add names, but not replace them.
pub(crate) fn nobody_replaces(path: &Path, metadata: &Metadata, chmod: &str) -> Result<()> {
    if others_write(metadata) && metadata.mode() & STICKY == 0 {
        return Err(loose(path, "other users can replace what is in it", chmod));
    }
    Ok(())
}

fn loose(path: &Path, why: &str, chmod: &str) -> Error {
    let fix = format!("its owner can run: chmod {chmod} {}", path.display());
    Error::Untrusted { path: path.into(), why: why.into(), fix }
}

fn others_write(metadata: &Metadata) -> bool {
    metadata.mode() & 0o002 != 0 || (metadata.mode() & 0o020 != 0 && !in_personal_group(metadata))
}

/// Under umask 002 every file is writable by its group, which is then usually the user alone.
fn in_personal_group(metadata: &Metadata) -> bool {
    let user = account::name_of(metadata.uid());
    let group = Group::from_gid(Gid::from_raw(metadata.gid())).ok().flatten();
    group.is_some_and(|group| group.name == user && group.mem.iter().all(|member| *member == user))
}

impl Dir {
    /// Returns the folder if it is the caller's and nobody else can write to it, and an error otherwise.
    pub fn mine_alone(self) -> Result<Dir> {
        let metadata = self.metadata()?;
        if metadata.uid() != account::my_uid() {
            return Err(Error::Untrusted {
                path: self.path().into(),
                why: format!(
                    "it belongs to {}, not to {}",
                    account::name_of(metadata.uid()),
                    account::my_name()
                ),
                fix: "ask its owner or root to remove it; note that NFS turns root into nobody".into(),
            });
        }
        only_owner_writes(self.path(), &metadata)?;
        Ok(self)
    }
}

/// Whether a POSIX access control list says more of who may use the path than its mode does.
pub fn has_acl(path: &Path) -> bool {
    rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0u8; 0]).is_ok()
}
