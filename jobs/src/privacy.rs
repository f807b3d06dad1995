//! Who may read a job's command, logs and results: nobody who could not read a file that it wrote into its workdir.
//!
//! The folder, the claim and the end stay open to all, since the order of the queue and the reports rest on them.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gpudibs_pool::Pool;
use nix::unistd::{Gid, Uid, User};

pub const EVERYONE: u32 = 0o644;
pub const GROUP: u32 = 0o640;
pub const OWNER: u32 = 0o600;

const SET_GROUP: u32 = 0o2000;

/// A folder on the way to the workdir.
#[derive(Clone, Copy)]
struct Folder {
    mode: u32,
    gid: u32,
}

/// The mode for the files of a job that runs in `workdir` under `umask`.
pub fn file_mode(pool: &Pool, workdir: &Path, umask: u32) -> u32 {
    let look = || {
        let folder = |path: &Path| {
            let about = path.metadata().ok()?;
            // With an ACL, the group's bits are only a mask, and someone may be shut out by name.
            let mode = if gpudibs_pool::has_acl(path) { about.mode() & !0o077 } else { about.mode() };
            Some(Folder { mode, gid: about.gid() })
        };
        let folders: Vec<Folder> =
            workdir.canonicalize().ok()?.ancestors().map(folder).collect::<Option<_>>()?;
        if mode_under(&folders, umask, None) == EVERYONE {
            return Some(EVERYONE);
        }
        // A supervisor that is started over ssh has the account's own group, whatever `newgrp` did here.
        let own = User::from_uid(Uid::effective()).ok()??.gid;
        let group_in = |folder: Folder| match folder.mode & SET_GROUP {
            0 => (own == Gid::effective()).then_some(own.as_raw()),
            _ => Some(folder.gid),
        };
        let in_pool = group_in(folder(&pool.path().join("jobs"))?);
        Some(mode_under(&folders, umask, in_pool.filter(|_| in_pool == group_in(folders[0]))))
    };
    look().unwrap_or(OWNER)
}

/// `group` is that of a new file, if it is the same in the workdir and in the pool.
fn mode_under(folders: &[Folder], umask: u32, group: Option<u32>) -> u32 {
    let admits_all = |folder: &Folder| folder.mode & 0o011 == 0o011;
    let admits_group = |folder: &Folder| Some(folder.gid) == group && folder.mode & 0o010 != 0;
    if umask & 0o044 == 0 && folders.iter().all(admits_all) {
        EVERYONE
    } else if umask & 0o040 == 0
        && group.is_some()
        && folders.iter().all(|it| admits_all(it) || admits_group(it))
    {
        GROUP
    } else {
        OWNER
    }
}

/// The mode of a folder or a script that is open to the same users as files of this mode.
pub fn executable(file_mode: u32) -> u32 {
    file_mode | ((file_mode & 0o444) >> 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_umask_and_every_folder_above_the_workdir_count() {
        let (lab, other) = (7, 8);
        for (umask, home_mode, home_group, group, expected) in [
            (0o022, 0o755, lab, Some(lab), EVERYONE),
            (0o002, 0o711, lab, None, EVERYONE),
            (0o077, 0o755, lab, Some(lab), OWNER),
            (0o022, 0o700, lab, Some(lab), OWNER),
            (0o022, 0o705, lab, Some(lab), OWNER),
            (0o027, 0o755, lab, Some(lab), GROUP),
            (0o027, 0o755, lab, None, OWNER),
            (0o022, 0o750, lab, Some(lab), GROUP),
            (0o022, 0o750, other, Some(lab), OWNER),
        ] {
            let folders = [Folder { mode: 0o755, gid: lab }, Folder { mode: home_mode, gid: home_group }];
            assert_eq!(mode_under(&folders, umask, group), expected, "umask {umask:o}, home {home_mode:o}");
        }
    }
}
