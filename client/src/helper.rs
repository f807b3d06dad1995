//! Putting `gpudibs-remote` into the pool, where every host finds it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpudibs_pool::{Dir, Pool, Timestamp, WithPath, digest, scratch};
use gpudibs_process::programs::{self, HELPER};

use crate::failure::{Failure, Result};

/// A helper is named by its content and never overwritten, since replacing a program from another
/// machine kills those who run it.
pub fn install(pool: &Pool) -> Result<PathBuf> {
    let source = programs::helper().map_err(|error| {
        Failure::failed(error.to_string()).hint("install both programs, as `cargo install --path .` does")
    })?;
    let folder = pool.my_folder("bin")?;
    let memo = Memo::of(&source);
    if let Some(name) = memo.as_ref().and_then(Memo::recall)
        && folder.has(&name)?
    {
        return Ok(folder.join(&name));
    }
    let program = std::fs::read(&source).with_path("read", &source)?;
    let name = format!("{HELPER}-{}", digest(&program));
    if !folder.has(&name)? {
        folder.publish_once(&name, &program, 0o755)?;
    }
    if programs::current_helper_name(pool).is_some_and(|current| current != name) {
        programs::set_current_helper(pool, &name)?;
    }
    // Without the memo, the next command only reads the program again.
    let _ = memo.map(|memo| memo.scratch.replace_unsynced(&memo.file, name.as_bytes()));
    Ok(folder.join(&name))
}

/// The name that a file had when it was last read, which spares every command reading megabytes.
struct Memo {
    scratch: Dir,
    file: String,
}

impl Memo {
    /// Any change to a file changes its ctime, unless both fall within one tick of the clock.
    fn of(source: &Path) -> Option<Memo> {
        let about = source.metadata().ok()?;
        let changed_at = Timestamp::from_micros(about.ctime().saturating_mul(1_000_000));
        let identity =
            format!("{:?}", (about.dev(), about.ino(), about.len(), about.ctime(), about.ctime_nsec()));
        let file = format!("helper-{}", digest(identity.as_bytes()));
        scratch::open().filter(|_| changed_at.age().as_secs() >= 2).map(|scratch| Memo { scratch, file })
    }

    fn recall(&self) -> Option<String> {
        String::from_utf8(self.scratch.read(&self.file, 64).ok()??)
            .ok()
            .filter(|name| name.starts_with(HELPER))
    }
}
