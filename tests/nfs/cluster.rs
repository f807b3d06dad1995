//! The virtual machines of `tests/nfs/lab`, with a pool on their export.
//!
//! host1 is the login node. host2 and host3 have two simulated GPUs each.

use std::cell::{Cell, RefCell};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::harness::checker::{self, Verdict};
use crate::harness::{GPUDIBS, HELPER, Ran, Run};

const LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/nfs/lab");
const WITNESS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/witness");
const SETTINGS: &str = r#"
ssh.connect_timeout = "120s"
jobs.kill_grace = "2s"
jobs.retry_delay = "0s"
probe.command = '''
card='"memory_total_mb": 24576, "memory_used_mb": 0, "memory_free_mb": 24576, "process_count": 0'
echo "{\"gpus\": [{\"index\": 0, \"uuid\": \"GPU-$GPUDIBS_HOST-0\", $card}, {\"index\": 1, \"uuid\": \"GPU-$GPUDIBS_HOST-1\", $card}]}"
'''
"#;

pub struct Cluster {
    state: tempfile::TempDir,
    /// Takes the lab down once its input closes, even if this program is killed.
    keeper: Child,
    pub lease: Duration,

    /// Counts the pools, of which each scenario has a new one.
    pools: Cell<u32>,
    accepted: RefCell<Vec<String>>,
}

impl Cluster {
    /// `mount` is as for the lab's `up`.
    pub fn boot(mount: &str, lease: Duration, is_short: bool) -> Cluster {
        let state = tempfile::Builder::new().prefix("nfs").tempdir_in("/tmp").unwrap();
        let mut keeper = Command::new("sh");
        keeper.args(["-c", r#"read -r _; exec "$0" down"#, LAB]).env("NFS_LAB_DIR", state.path().join("lab"));
        let keeper = keeper.stdin(Stdio::piped()).process_group(0).spawn().unwrap();
        let cluster = Cluster { state, keeper, lease, pools: 0.into(), accepted: Default::default() };
        let programs = cluster.state.path().join("programs");

        Command::new("install").arg("-Dt").arg(&programs).args([GPUDIBS, HELPER, WITNESS]).run().ok();
        cluster.lab("install");
        cluster.lab(&format!(
            "up --hosts 3 {mount} --lease {} --programs {} --memory {}",
            lease.as_secs(),
            programs.display(),
            // The crowd needs room for a thousand runners.
            if is_short { 384 } else { 3072 }
        ));
        cluster
    }

    /// Runs a command of the lab, such as `crash host2`.
    pub fn lab(&self, arguments: &str) {
        let mut lab = Command::new(LAB);
        lab.args(arguments.split(' ')).env("NFS_LAB_DIR", self.state.path().join("lab"));
        lab.env("NFS_LAB_TOOLS", concat!(env!("CARGO_TARGET_TMPDIR"), "/nfs-lab")).run().ok();
        if let Some(guest) = arguments.strip_prefix("crash ") {
            self.hang_up(guest);
        }
    }

    /// `settings` follow the usual ones in `pool.toml`.
    pub fn new_pool(&self, settings: &str) {
        self.pools.set(self.pools.get() + 1);
        self.accepted.take();
        let settings = shlex::try_quote(&format!("{SETTINGS}{settings}")).unwrap().into_owned();
        self.sh(
            "alice@host1",
            &format!(
                "mkdir -m 1777 $AT $RECORDS && mkdir $AT/pool && echo {settings} >$AT/pool/pool.toml &&
                 gpudibs init $AT/pool 'host[2-3]'"
            ),
        )
        .ok();
    }

    /// Starts shell text as `USER@GUEST`. `$AT` is the scenario's folder, and `$GATE` starts its gates' paths.
    pub fn spawn(&self, who: &str, text: &str) -> Child {
        let setup = format!(
            "export AT=/shared/{0} GATE=/dev/shm/{0}- CARDS=/tmp PATH=/programs:$PATH
             export GPUDIBS_POOL=$AT/pool RECORDS=$AT/records; [ $USER = root ] || cd /shared",
            self.pools.get()
        );
        let mut ssh = self.ssh(&["-o", "ControlMaster=auto", "-o", "ControlPersist=600", who]);
        ssh.arg(format!("{setup}\n{text}")).spawn().unwrap()
    }

    pub fn sh(&self, who: &str, text: &str) -> Ran {
        self.spawn(who, text).run()
    }

    pub fn json(&self, who: &str, arguments: &str) -> Value {
        self.sh(who, &format!("gpudibs --json {arguments}")).json()
    }

    /// Submits shell text as a witness, and returns its id.
    pub fn submit(&self, who: &str, options: &str, text: &str) -> String {
        let text = shlex::try_quote(text).unwrap();
        self.accept(self.sh(who, &format!("gpudibs submit {options} -- witness {text}")).ok()).remove(0)
    }

    /// Notes the ids that a command has printed.
    pub fn accept(&self, ran: Ran) -> Vec<String> {
        let ids: Vec<String> = ran.stdout.lines().map(Into::into).collect();
        self.accepted.borrow_mut().extend(ids.clone());
        ids
    }

    /// A job that runs on the host until its gate `go` opens. Returns once it does run.
    pub fn hold(&self, who: &str, host: &str, options: &str) -> String {
        let id =
            self.submit(who, &format!("--host {host} {options}"), ": >$GATE$GPUDIBS_JOB_ID; await ${GATE}go");
        self.until(&format!("root@{host}"), &format!("[ -e ${{GATE}}{id} ]"));
        id
    }

    /// Gates are in each host's memory, and need no shared disk.
    pub fn open_gate(&self, host: &str, gate: &str) {
        self.sh(&format!("root@{host}"), &format!(": >${{GATE}}{gate}")).ok();
    }

    /// Waits until shell text succeeds. The deadline is only there to end a test that has failed.
    #[track_caller]
    pub fn until(&self, who: &str, condition: &str) {
        let ran =
            self.sh(who, &format!("exec 9<> <(:); until {condition}; do [ $SECONDS -lt 400 ] || exit 1; read -t 0.3 -u 9; done; exit 0"));
        assert_eq!(ran.code, Some(0), "never happened: {condition}: {ran:?}");
    }

    /// Watches the server's own disk, so that no command helps the jobs along.
    #[track_caller]
    pub fn await_status(&self, ids: &[impl AsRef<str>], status: &str) -> Duration {
        let began = Instant::now();
        for id in ids.iter().map(AsRef::as_ref) {
            self.until("root@server", &format!("read -r s <$AT/pool/jobs/{id}/status && [ $s = {status} ]"));
        }
        began.elapsed()
    }

    pub fn await_quiet(&self, host: &str) {
        self.until(&format!("root@{host}"), "! grep -qs ^gpudibs /proc/[0-9]*/comm");
    }

    /// Waits until every job has ended and gpudibs has left each host, then checks the promises.
    pub fn judge(&self) -> Verdict {
        for user in ["alice", "bob"] {
            let listing = "gpudibs ls --status queued,starting,running";
            self.until(&format!("{user}@host1"), &format!("jobs=$({listing}) && [ -z \"$jobs\" ]"));
        }
        ["host1", "host2", "host3"].into_iter().for_each(|host| self.await_quiet(host));
        let copy = tempfile::tempdir().unwrap();
        let mut pack = self.spawn("root@server", "tar -cC $AT --exclude=bin pool records");
        Command::new("tar").arg("-xC").arg(copy.path()).stdin(pack.stdout.take().unwrap()).run().ok();
        pack.run().ok();
        checker::judge(&copy.path().join("pool"), &copy.path().join("records"), &self.accepted.borrow())
            .assert_clean()
    }

    fn hang_up(&self, guest: &str) {
        for user in ["root", "alice", "bob"] {
            self.ssh(&["-O", "exit", &format!("{user}@{guest}")]).run();
        }
    }

    fn ssh(&self, arguments: &[&str]) -> Command {
        let state = self.state.path();
        let mut ssh = Command::new("ssh");
        ssh.arg("-F").arg(state.join("lab/ssh_config")).arg("-S").arg(state.join("%r@%h")).args(arguments);
        ssh.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        ssh
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        ["server", "host1", "host2", "host3"].into_iter().for_each(|guest| self.hang_up(guest));
        self.keeper.wait().unwrap();
    }
}
