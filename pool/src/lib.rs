//! A pool on disk: its layout, its settings, and file operations that are safe on NFS and among
//! other users.

pub mod account;
mod dir;
pub mod duration;
mod error;
pub mod error_log;
pub mod fault;
pub mod folders;
mod hints;
pub mod hosts;
mod layout;
pub mod load_history;
mod os_text;
pub mod polling;
pub mod record;
pub mod scratch;
mod settings;
pub mod text;
mod threads;
mod timestamp;
pub mod toml_file;
mod trust;
pub mod variables;

pub use dir::{Dir, Draft, Entry, KeptOpen, Staged, Stat, Syncing};
pub use error::{Error, Result, WithPath};
pub use error_log::OrLog;
pub use hints::{Hints, LastFailure};
pub use hosts::{Host, Transport};
pub use layout::Pool;
pub use os_text::OsText;
pub use settings::{Allocator, BackendKind, HostKeys, Limits, ProbeSettings, Settings, SshSettings};
pub use threads::parallel_map;
pub use timestamp::Timestamp;
pub use trust::has_acl;

/// 32 random hexadecimal digits.
pub fn random_hex() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// How the name of a file or folder starts while it is being written.
pub const DRAFT_PREFIX: &str = ".new-";

/// A new name under which to write something, before it gets its real name in one step.
pub fn draft_name() -> String {
    format!("{DRAFT_PREFIX}{}", random_hex())
}

/// A short name for some bytes, the same in every release.
pub fn digest(bytes: &[u8]) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(bytes))
}

/// A user who wants cards now, for a job that may stay that long.
pub fn asker(user: &str, time_limit: Option<std::time::Duration>) -> gpudibs_policy::Asker<'_> {
    gpudibs_policy::Asker { user, now: Timestamp::now().micros(), time_limit }
}
