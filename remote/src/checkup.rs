//! A host's share of `doctor`.

use std::io;

use gpudibs_locks::Guard;
use gpudibs_pool::{Pool, Result, Timestamp, WithPath, random_hex};

use crate::probe::Prober;
use crate::protocol::Checkup;
use crate::unshared::Site;
use crate::{logind, survey};

pub(crate) fn checkup(pool: &Pool, prober: &Prober) -> Checkup {
    Checkup {
        view: survey::of_gpus(pool, prober).map_err(|error| error.to_string()),
        files: try_files(pool).map_err(|error| error.to_string()),
        has_bash: crate::script::find_bash().is_some(),
        logout: logind::any_risk(),
        unshared: pool.remote_root().map(Site::at),
        clock: Timestamp::now(),
    }
}

/// Tries what locks and claims rest on: a link that does not replace, and a guard that excludes.
pub fn try_files(pool: &Pool) -> Result<()> {
    let (locks, name) = (pool.locks()?, format!(".check-{}", random_hex()));
    let stands = [b"1", b"2"]
        .iter()
        .try_for_each(|content| locks.publish_once(&name, *content, 0o644).map(drop))
        .and_then(|()| locks.read(&name, 1));
    locks.remove(&name)?;
    if stands?.as_deref() != Some(b"1") {
        return Err(io::Error::other("a second link replaced the first"))
            .with_path("rely on links in", locks.path());
    }
    if !Guard::take(pool)?.excludes_others(pool)? {
        return Err(io::Error::other("two processes can hold it at once"))
            .with_path("rely on flock on", locks.path());
    }
    pool.in_my_home(|_| Ok(()))
}

pub fn free_bytes(path: &std::path::Path) -> Option<u64> {
    let disk = nix::sys::statvfs::statvfs(path).ok()?;
    Some(disk.blocks_available().saturating_mul(disk.fragment_size()))
}
