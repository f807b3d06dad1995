//! Files that a process touches or watches for hours.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::sys::stat::futimens;
use nix::sys::time::TimeSpec;
use rustix::fs::{AtFlags, StatxFlags, statx};

use super::{Dir, present_path};
use crate::timestamp::file_time;
use crate::{Result, Timestamp, fault};

/// Each use takes one call to the file server. By its name it would take three whenever the folder has changed.
pub struct KeptOpen {
    file: File,
    path: PathBuf,
    opened_as: Option<PathBuf>,
}

impl Dir {
    /// Drop it before the file is replaced or removed: NFS would otherwise keep the file under a hidden name.
    pub fn keep_open(&self, name: &str) -> Result<Option<KeptOpen>> {
        Ok(self.open_file(name)?.map(|file| KeptOpen {
            opened_as: present_path(&file),
            path: self.join(name),
            file,
        }))
    }
}

impl KeptOpen {
    /// Sets the file's time to the file server's now. The server's answer tells the rest of the metadata, so that takes
    /// no further call. `None` if the file is known to have been removed or renamed.
    pub fn touch(&self) -> Option<Metadata> {
        let now = TimeSpec::UTIME_NOW;
        fault::around("touch", self.path.parent()?, self.path.file_name()?.to_str()?, || {
            futimens(&self.file, &now, &now)
        })
        .ok()?;
        self.file
            .metadata()
            .ok()
            .filter(|about| about.nlink() > 0 && present_path(&self.file) == self.opened_as)
    }

    /// When any machine last touched the file. `None` if it has been removed.
    pub fn touched_at(&self) -> Option<Timestamp> {
        let wanted = StatxFlags::MTIME | StatxFlags::NLINK;
        let about = statx(&self.file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, wanted).ok()?;
        (about.stx_nlink > 0).then(|| file_time(about.stx_mtime.tv_sec, about.stx_mtime.tv_nsec.into()))
    }
}
