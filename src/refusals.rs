//! Remembering that a submit was refused. Its user may not have noticed, and would take `last` for that job.

use std::path::PathBuf;

use gpudibs_pool::{Pool, Timestamp, record};
use serde::{Deserialize, Serialize};

use crate::context::Context;

const FILE: &str = "last-refusal.json";

#[derive(Serialize, Deserialize)]
struct Refusal {
    /// When the command began. A job that it did submit is newer.
    began_at: Timestamp,
}

pub fn note(pool: Option<PathBuf>, began_at: Timestamp) {
    let mut options = std::env::args_os().take_while(|word| word != "--");
    if options.any(|word| word == "--dry-run" || word == "--check") {
        return;
    }
    // The pool itself may be why the submit was refused.
    if let Ok(pool) = Context::find_pool(pool) {
        let _ = pool.in_my_home(|home| home.replace_unsynced(FILE, &record::encode(&Refusal { began_at })));
    }
}

pub fn has_any_since(pool: &Pool, time: Timestamp) -> bool {
    let last = pool.in_my_home(|home| record::read::<Refusal>(home, FILE));
    last.is_ok_and(|last| last.is_some_and(|refusal| refusal.began_at > time))
}
