//! Putting `gpudibs-remote` into the pool, where every host finds it.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use gpudibs_pool::{Dir, Pool, Timestamp, WithPath, digest, scratch};
use gpudibs_process::programs::{self, HELPER, PROCESSORS, name_for, own_processor};

use crate::failure::{Failure, Result};

/// This release's helpers in the pool, one for each processor type that it carries.
#[derive(Clone)]
pub struct Helpers {
    folder: PathBuf,
    /// The name that they have in common.
    pub release: String,
    processors: Vec<String>,
    /// The one for this machine.
    pub own: PathBuf,
}

impl Helpers {
    /// They are named by their content and never overwritten, since replacing a program from another machine kills
    /// those who run it.
    pub fn install(pool: &Pool) -> Result<Helpers> {
        let (sources, folder) = (sources()?, pool.my_folder("bin")?);
        let processors = Vec::from_iter(sources.keys().cloned());
        let helpers = |release: String| Helpers {
            folder: folder.path().into(),
            own: folder.join(&name_for(&release, &own_processor())),
            release,
            processors: processors.clone(),
        };
        let memo = Memo::of(sources.values());
        // They are published in this order, so the last stands for all.
        if let Some((release, last)) = memo.as_ref().and_then(Memo::recall).zip(processors.last())
            && folder.has(&name_for(&release, last))?
        {
            return Ok(helpers(release));
        }
        let contents = sources.values().map(|source| std::fs::read(source).with_path("read", source));
        let contents: Vec<Vec<u8>> = contents.collect::<Result<_, _>>()?;
        let release = format!("{HELPER}-{}", digest(&contents.concat()));
        for (processor, program) in processors.iter().zip(&contents) {
            let name = name_for(&release, processor);
            if !folder.has(&name)? {
                folder.publish_once(&name, program, 0o755)?;
            }
            if programs::current_release(pool, processor).is_some_and(|current| current != release) {
                programs::set_current_helper(pool, &release, processor)?;
            }
        }
        // Without the memo, the next command only reads the programs again.
        let _ = memo.map(|memo| memo.scratch.replace_unsynced(&memo.file, release.as_bytes()));
        Ok(helpers(release))
    }

    /// `processor` is what `uname -m` says on a host.
    pub fn for_processor(&self, processor: &str) -> Option<PathBuf> {
        self.processors
            .iter()
            .any(|known| known == processor)
            .then(|| self.folder.join(name_for(&self.release, processor)))
    }
}

/// The installed helpers by processor type. One for another type lies beside this machine's, as `gpudibs-remote-aarch64`.
fn sources() -> Result<BTreeMap<String, PathBuf>> {
    let own = programs::helper().map_err(|error| {
        Failure::failed(error.to_string()).hint("install both programs, as `cargo install --path .` does")
    })?;
    let beside = PROCESSORS
        .map(|processor| (processor.to_owned(), own.with_file_name(format!("{HELPER}-{processor}"))));
    Ok(beside.into_iter().filter(|(_, path)| path.exists()).chain([(own_processor(), own)]).collect())
}

/// The name that the files had when they were last read, which spares every command reading megabytes.
struct Memo {
    scratch: Dir,
    file: String,
}

impl Memo {
    /// Any change to a file changes its ctime, unless both fall within one tick of the clock.
    fn of<'a>(sources: impl Iterator<Item = &'a PathBuf>) -> Option<Memo> {
        let identity = |source: &PathBuf| {
            let about = source.metadata().ok()?;
            Some((about.ctime(), about.ctime_nsec(), about.dev(), about.ino(), about.len()))
        };
        let identities: Vec<_> = sources.map(identity).collect::<Option<_>>()?;
        let changed_at = Timestamp::from_micros(identities.iter().max()?.0.saturating_mul(1_000_000));
        let file = format!("helper-{}", digest(format!("{identities:?}").as_bytes()));
        scratch::open().filter(|_| changed_at.age().as_secs() >= 2).map(|scratch| Memo { scratch, file })
    }

    fn recall(&self) -> Option<String> {
        String::from_utf8(self.scratch.read(&self.file, 64).ok()??)
            .ok()
            .filter(|name| name.starts_with(HELPER))
    }
}
