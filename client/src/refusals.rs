//! Remembering that a submit was refused. A user who missed the error would expect `last` to mean the refused job.

use std::path::PathBuf;

use gpudibs_pool::{Pool, Timestamp, record};
use serde::{Deserialize, Serialize};

use crate::pool_path;

const FILE: &str = "last-refusal.json";

#[derive(Serialize, Deserialize)]
struct Refusal {
    /// When the command began. A job that it did submit is newer.
    began_at: Timestamp,
}

pub fn note(pool: Option<PathBuf>, began_at: Timestamp) {
    // The pool itself may be why the submit was refused.
    if let Ok(pool) = pool_path::find(pool).and_then(|path| Ok(Pool::open(&path)?)) {
        // A failed write is ignored, since the submit has an error of its own to report.
        let _ = pool.in_my_home(|home| home.replace_unsynced(FILE, &record::encode(&Refusal { began_at })));
    }
}

pub fn has_any_since(pool: &Pool, time: Timestamp) -> bool {
    let last = pool.in_my_home(|home| record::read::<Refusal>(home, FILE));
    last.is_ok_and(|last| last.is_some_and(|refusal| refusal.began_at > time))
}
