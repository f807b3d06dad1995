//! A private folder on this machine's own disk, for ssh's sockets, the error log, and markers of running probes.

use std::path::PathBuf;

use crate::{Dir, account, variables};

/// `None` if no such folder can be had, in which case callers do without.
pub fn open() -> Option<Dir> {
    // Not $TMPDIR, which may be on NFS, and $XDG_RUNTIME_DIR only second, as it goes at logout.
    let chosen = variables::path(variables::SCRATCH).unwrap_or_else(|| PathBuf::from("/tmp"));
    let name = format!("gpudibs-{}", account::my_uid());
    [Some(chosen), variables::path("XDG_RUNTIME_DIR")]
        .into_iter()
        .flatten()
        .find_map(|parent| Dir::open(&parent).ok()?.ensure_child(&name, 0o700).ok()?.mine_alone().ok())
}
