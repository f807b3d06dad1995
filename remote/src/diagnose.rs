//! The host's side of `doctor`.

use std::path::Path;

use gpudibs_locks::{processes, test_file_system};
use gpudibs_pool::{OsText, Pool, Timestamp, error_log, folders};
use gpudibs_process::roles::SUPERVISE;
use gpudibs_process::{logind, programs};
use gpudibs_protocol::synced::Site;
use gpudibs_protocol::{Diagnosis, HostFault};

use crate::probe::Prober;
use crate::{autostart, network, survey};

pub fn diagnose(pool: &Pool, prober: &Prober) -> Diagnosis {
    Diagnosis {
        view: survey::of_gpus(pool, prober),
        files: test_file_system(pool).map_err(HostFault::from),
        network: network::look(&pool.settings.host(prober.host))
            .map_err(|error| HostFault::Other(error.to_string())),
        has_bash: programs::find_bash().is_some(),
        has_autostart: autostart::is_on(pool, prober.host),
        logout: logind::any_risk(),
        errors: error_log::recent(pool.path()),
        site: pool.remote_root().map(site_at),
        clock: Timestamp::now(),
    }
}

fn site_at(remote_root: &Path) -> Site {
    let root_of = |pid| {
        let line = procfs::process::Process::new(pid).ok()?.cmdline().ok()?;
        let [program, role] = &line[..] else { return None };
        let root = Path::new(program).ancestors().nth(3)?;
        // A helper in a lab's pool lies in `users/`.
        let is_other =
            role == SUPERVISE && program.contains("/bin/gpudibs-remote-") && !root.ends_with("users");
        (is_other && root != remote_root).then(|| root.display().to_string())
    };
    Site {
        remote_root: OsText::new(remote_root),
        has_rsync: which::which("rsync").is_ok(),
        free_bytes: folders::free_bytes(remote_root),
        other_roots: processes::all().iter().filter_map(|stat| root_of(stat.pid)).collect(),
    }
}
