//! Reading the files of a folder.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::{CAREFUL, Dir, LASTING, STALE_TRIES, found};
use crate::{Error, Result, WithPath};

impl Dir {
    /// Opens a regular file for reading.
    pub fn open_file(&self, name: &str) -> Result<Option<File>> {
        Ok(self.open_regular(name, CAREFUL)?.map(|(file, _)| file))
    }

    /// Opens a regular file, and returns its length too.
    fn open_regular(&self, name: &str, flags: OFlag) -> Result<Option<(File, u64)>> {
        let not_regular = || Error::Damaged { path: self.join(name), why: "it is not a regular file".into() };
        let file = match found(self.open_at("open", name, flags, 0)) {
            Ok(Some(file)) => file,
            Ok(None) => return Ok(None),
            Err(Errno::ELOOP | Errno::ENXIO | Errno::EINVAL) => return Err(not_regular()),
            Err(errno) => Err(errno).with_path("open", self.join(name))?,
        };
        let about = file.metadata().with_path("inspect", self.join(name))?;
        if about.is_file() { Ok(Some((file, about.len()))) } else { Err(not_regular()) }
    }

    /// Reads a whole file of at most `cap` bytes.
    pub fn read(&self, name: &str, cap: u64) -> Result<Option<Vec<u8>>> {
        self.read_with(name, cap, CAREFUL)
    }

    /// As [`Dir::read`], for a file that is never replaced, and removed only with its folder.
    pub fn read_final(&self, name: &str, cap: u64) -> Result<Option<Vec<u8>>> {
        self.read_with(name, cap, LASTING)
    }

    fn read_with(&self, name: &str, cap: u64, flags: OFlag) -> Result<Option<Vec<u8>>> {
        let whole = |(file, length): (File, u64)| read_capped(file, length, cap, &self.join(name));
        let read = || self.open_regular(name, flags)?.map(whole).transpose();
        let mut result = read();
        for _ in 1..STALE_TRIES {
            // Another machine replaced the file under us.
            if result.as_ref().err().and_then(Error::io_kind) == Some(io::ErrorKind::StaleNetworkFileHandle) {
                self.refresh();
                result = read();
            }
        }
        result
    }
}

pub(crate) fn read_capped(mut file: File, length: u64, cap: u64, path: &Path) -> Result<Vec<u8>> {
    let too_large = || Error::Damaged { path: path.into(), why: format!("it is larger than {cap} bytes") };
    if length > cap {
        return Err(too_large());
    }
    // Asking for a byte more shows the end in the same call. But it may be a pipe, or still growing.
    let mut bytes = vec![0; length as usize + 1];
    let first = file.read(&mut bytes).with_path("read", path)?;
    bytes.truncate(first);
    if first as u64 != length {
        file.take(cap + 1).read_to_end(&mut bytes).with_path("read", path)?;
    }
    if bytes.len() as u64 > cap { Err(too_large()) } else { Ok(bytes) }
}
