//! `users/<user>/inputs/`: private files that jobs read, such as a pickle that is too large for standard input.
//!
//! A job names its file with `--require`, and `prune` deletes a file that no job names any more.

use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use gpudibs_jobs::privacy;
use gpudibs_pool::{Pool, WithPath, account, random_hex};

use crate::client::Client;
use crate::failure::Result;

const INPUTS: &str = "inputs";
/// A younger file may be for a job that is yet to be submitted.
const YOUNGEST_PRUNED: Duration = Duration::from_secs(3600);

impl Client {
    /// Copies `content` into a new file that only its user can read, and returns the file's path.
    pub fn keep_input(&self, mut content: impl Read) -> Result<PathBuf> {
        let (folder, name) = (self.pool.my_folder(INPUTS)?, random_hex());
        let (mut file, path) = (folder.append(&name, privacy::OWNER)?, folder.join(&name));
        if let Err(error) =
            io::copy(&mut content, &mut file).and_then(|_| file.sync_all()).with_path("write", &path)
        {
            folder.remove(&name)?;
            return Err(error.into());
        }
        Ok(folder.sync().map(|()| path)?)
    }
}

pub(crate) fn prune(pool: &Pool, is_needed: impl Fn(&str) -> bool) -> Result<()> {
    let Some(folder) = pool.user_folder(&account::my_name(), INPUTS)? else { return Ok(()) };
    for name in folder.names()?.iter().filter(|name| !is_needed(name)) {
        if folder.touched_at(name)?.is_some_and(|time| time.age() > YOUNGEST_PRUNED) {
            folder.remove(name)?;
        }
    }
    Ok(())
}
