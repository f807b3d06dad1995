//! What `doctor` wants to know of a host without the shared disk.

use std::collections::BTreeSet;
use std::path::Path;

use gpudibs_locks::processes;
use gpudibs_pool::OsText;
use serde::{Deserialize, Serialize};

use crate::entry::SUPERVISE;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub remote_root: OsText,
    pub has_rsync: bool,
    pub free_bytes: Option<u64>,
    /// The remote roots under which other jobs run here.
    pub other_roots: BTreeSet<String>,
}

impl Site {
    pub(crate) fn at(remote_root: &Path) -> Site {
        let root_of = |pid| {
            let line = procfs::process::Process::new(pid).ok()?.cmdline().ok()?;
            let [program, role] = &line[..] else { return None };
            let root = Path::new(program).ancestors().nth(3)?;
            // A helper in a lab's pool lies in `users/`.
            let is_other =
                role == SUPERVISE && program.contains("/bin/gpudibs-remote-") && !root.ends_with("users");
            (is_other && root != remote_root).then(|| root.display().to_string())
        };
        Site {
            remote_root: OsText::new(remote_root),
            has_rsync: which::which("rsync").is_ok(),
            free_bytes: crate::checkup::free_bytes(remote_root),
            other_roots: processes::all().iter().filter_map(|stat| root_of(stat.pid)).collect(),
        }
    }
}
