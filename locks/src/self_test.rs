//! Trying out what locks and claims rest on, for `doctor`.

use std::io;

use gpudibs_pool::{Pool, Result, WithPath, random_hex};

use crate::Guard;

/// Tries what locks and claims rest on: a link that does not replace, and a guard that excludes.
pub fn test_file_system(pool: &Pool) -> Result<()> {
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
