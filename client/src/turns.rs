//! File locks by which this user's background processes on one machine take turns to ask a host.

use std::collections::BTreeMap;
use std::fs::File;

use gpudibs_pool::{Dir, Pool, digest, scratch};

/// Keeps a loop of commands from piling up questions on a host that does not answer.
pub struct Turns {
    scratch: Option<Dir>,
    pool: String,
    held: BTreeMap<String, File>,
}

impl Turns {
    pub fn new(pool: &Pool) -> Turns {
        Turns { scratch: scratch::open(), pool: pool.path().display().to_string(), held: BTreeMap::new() }
    }

    pub fn take(&mut self, purpose: &str, host: &str) -> bool {
        let name = self.name(purpose, host);
        let Some(file) = self.scratch.as_ref().and_then(|scratch| scratch.append(&name, 0o600).ok()) else {
            return true;
        };
        let is_mine = file.try_lock().is_ok();
        self.held.extend(is_mine.then_some((name, file)));
        is_mine
    }

    pub fn give_back(&mut self, purpose: &str, host: &str) {
        self.held.remove(&self.name(purpose, host));
    }

    fn name(&self, purpose: &str, host: &str) -> String {
        format!("{purpose}-{}", digest(format!("{} {host}", self.pool).as_bytes()))
    }
}
