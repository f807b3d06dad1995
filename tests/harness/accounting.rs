//! Slurm's accounting for a lab: a MariaDB and a slurmdbd of its own, in the lab's network namespace.

use std::os::unix::fs::PermissionsExt;
use std::process::Child;

use super::{Lab, Run, eventually};

pub const SETTINGS: &str = "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost=127.0.0.1\n\
    AccountingStorageEnforce=limits,qos";

/// `scripts/test-debian13` asks for it.
pub fn has_accounting() -> bool {
    std::env::var_os("GPUDIBS_TEST_ACCOUNTING").is_some()
}

impl Lab {
    pub(super) fn start_accounting(&self) -> [Child; 2] {
        let folder = self.path("slurm").display().to_string();
        let options = format!(
            "--no-defaults --user=root --datadir={folder}/database --innodb-log-file-size=16M --debug-no-sync"
        );
        self.program("mariadb-install-db").args(options.split(' ')).arg("--force").run().ok();
        let database = self.daemon(&format!("mariadbd {options} --skip-grant-tables --bind-address=127.0.0.1 --socket={folder}/database.socket"));
        eventually("MariaDB is up", || self.path("slurm/database.socket").exists());
        let settings = self.write("slurm/slurmdbd.conf", format!(
            "AuthInfo=socket={folder}/munge\nDbdHost=localhost\nPidFile={folder}/slurmdbd.pid\nLogFile={folder}/slurmdbd.log\n\
             StorageType=accounting_storage/mysql\nStorageHost=127.0.0.1\n"
        ));
        std::fs::set_permissions(settings, PermissionsExt::from_mode(0o600)).unwrap();
        self.write(
            "slurm/slurm.conf",
            self.read("slurm/slurm.conf") + &format!("AccountingStoragePass={folder}/munge\n"),
        );
        let daemons = [database, self.daemon("slurmdbd -D")];
        // That fails until slurmdbd listens, and may fail while it is still setting its tables up.
        eventually("the cluster is added", || {
            self.slurm("sacctmgr --immediate add cluster lab").code == Some(0)
        });
        for addition in ["account physics", "user root account=physics"] {
            self.slurm(&format!("sacctmgr --immediate add {addition}")).ok();
        }
        daemons
    }

    /// Lets the user have only that many jobs in Slurm. Without accounting, a wrapper refuses the others in Slurm's words.
    pub fn limit_submitted_jobs(&self, most: usize) {
        if has_accounting() {
            self.wrap("sbatch", "real \"$@\"");
            // It returns once the controller has been told.
            self.slurm(&format!("sacctmgr --immediate modify qos normal set MaxSubmitJobsPerUser={most}"))
                .ok();
            return;
        }
        self.wrap("sbatch", &format!(
            r#"last=0; [[ ! $* =~ --array=0-([0-9]+) ]] || last=${{BASH_REMATCH[1]}}
            if (($(squeue --noheader --array | wc -l) + last < {most})); then real "$@"; exit; fi
            echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2
            echo 'sbatch: error: Batch job submission failed: Job violates accounting/QOS policy (job submit limit, size or time)' >&2
            exit 1"#
        ));
    }
}
