//! The checks of the pool's own folder and settings.

use std::os::unix::fs::MetadataExt;

use gpudibs_locks::test_file_system;
use gpudibs_pool::folders::free_bytes;
use gpudibs_pool::{Dir, Pool, Timestamp, error_log, random_hex, scratch};

use crate::backend::{Findings, Level};

impl Findings {
    pub(super) fn of_pool(&mut self, pool: &Pool, summary: &str) {
        let (path, settings) = (pool.path().display(), &pool.settings);

        self.ok("settings", format!("{path}, {summary}"));
        for warning in &settings.warnings {
            self.problem(Level::Warning, "settings", warning, "correct or remove that key");
        }
        if let Some(command) = &settings.probe.command {
            self.ok(
                "settings",
                format!("GPUs are as probe.command says: {}", gpudibs_pool::text::clipped(command, 60)),
            );
        }
        self.of_files(test_file_system(pool));
        if let Ok(mode) = pool.locks().and_then(|locks| locks.metadata()).map(|about| about.mode())
            && (mode & 0o1000 != 0 || mode & 0o020 == 0)
        {
            self.problem(
                Level::Warning,
                "file system",
                "colleagues cannot take GPUs, or clear each other's dead locks, with this mode on locks/",
                format!(
                    "the pool's owner can run: chmod -t,{}+rwx {path}/locks",
                    if mode & 0o2000 == 0 { "go" } else { "g" }
                ),
            );
        }
        self.of_space(free_bytes(pool.path()), "the pool's disk");

        if let Some(server_time) = file_server_time(pool) {
            self.of_clock("the file server's", server_time, Timestamp::now());
        }
        if scratch::open().is_none() {
            self.problem(
                Level::Warning,
                "ssh",
                "there is no private folder in which to keep connections warm",
                "set GPUDIBS_SCRATCH to a folder on this machine's own disk",
            );
        }
        self.of_error_log(error_log::recent(pool.path()));
    }
}

fn file_server_time(pool: &Pool) -> Option<Timestamp> {
    let name = format!(".clock-{}", random_hex());
    let stamp = |home: &Dir| {
        let time = home.touch(&name).and_then(|()| home.touched_at(&name));
        home.remove(&name).and(time)
    };
    pool.in_my_home(stamp).ok()?
}
