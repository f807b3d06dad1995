//! Which remote root each user has met on a host, so that `doctor` can tell whether they share its locks.

use gpudibs_pool::{Host, OrLog, OsText, Pool, account};

const FOLDER: &str = "remote-roots";

/// Records the remote root that this user has on the host. A failure is only logged.
pub fn note_root(pool: &Pool, host: &Host, root: &OsText) {
    let Ok(folder) = pool.my_folder(FOLDER) else { return };
    if folder.read(&host.name, 4096).ok().flatten().as_deref() != Some(root.as_bytes()) {
        folder.replace_unsynced(&host.name, root.as_bytes()).or_log("note a host's remote root");
    }
}

/// The other users that have recorded a remote root on the host, as pairs of user and root.
pub fn roots_of_others(pool: &Pool, host: &Host) -> Vec<(String, String)> {
    let root_of = |user: String| {
        let root = pool.user_folder(&user, FOLDER).ok()??.read(&host.name, 4096).ok()??;
        Some((user, String::from_utf8_lossy(&root).into_owned()))
    };
    let users = pool.users().and_then(|users| users.names()).unwrap_or_default();
    users.into_iter().filter(|user| *user != account::my_name()).filter_map(root_of).collect()
}

/// Whether the caller has run a job on the host, or examined it.
pub fn has_been_used(pool: &Pool, host: &Host) -> bool {
    pool.my_folder(FOLDER).and_then(|folder| folder.has(&host.name)).unwrap_or(true)
}
