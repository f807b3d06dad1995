//! Folders of records that are numbered from 0, without gaps. Each is made by `link`, so of two writers who have seen
//! the same last record, only one adds the next.

use gpudibs_pool::{Dir, Result, record};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) const MOST_RECORDS: u32 = 1 << 30;

/// How many files a folder has that are numbered from 0. The numbers have no gaps, so a few looks tell.
pub(crate) fn count_numbered(folder: &Dir) -> Result<u32> {
    let (mut size, mut step) = (0, 1);
    let has_at_least = |size: u32| folder.has(&(size - 1).to_string());
    while step < MOST_RECORDS && has_at_least(size + step)? {
        (size, step) = (size + step, step * 2);
    }
    while step > 1 {
        step /= 2;
        size += if has_at_least(size + step)? { step } else { 0 };
    }
    Ok(size)
}

/// How many records a subfolder has, with the last of them. A subfolder that is missing has none.
pub(crate) fn last<T: DeserializeOwned>(parent: &Dir, folder: &str) -> Result<(u32, Option<T>)> {
    let Some(folder) = parent.has(folder)?.then(|| parent.child(folder)).transpose()?.flatten() else {
        return Ok((0, None));
    };
    let count = count_numbered(&folder)?;
    let read = |number: u32| record::read_final(&folder, &number.to_string());
    Ok((count, count.checked_sub(1).map_or(Ok(None), read)?))
}

/// Adds the record under this number. Returns false if another record has it.
pub(crate) fn add<T>(parent: &Dir, folder: &str, number: u32, body: &T) -> Result<bool>
where
    T: Clone + PartialEq + Serialize + DeserializeOwned,
{
    let folder = parent.ensure_child(folder, 0o755)?;
    let is_added = record::publish_once(&folder, &number.to_string(), body)? == *body;
    folder.sync().and_then(|()| parent.sync()).map(|()| is_added)
}
