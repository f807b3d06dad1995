//! A throwaway pool with simulated GPUs, and the means to drive and watch it.

mod accounting;
mod accounts;
mod back_ends;
pub mod checker;
pub mod faults;
mod networks;
mod ran;
mod slurm;
mod sshd;
mod tmux;
mod unshared;
mod witness;

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub use accounting::has_accounting;
pub use accounts::USERS;
#[allow(unused_imports, reason = "the benchmark shares this harness")]
pub(crate) use back_ends::on_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
pub use ran::{Ran, Run};
use serde_json::{Value, json};
pub use tmux::Terminal;

pub const GPUDIBS: &str = env!("CARGO_BIN_EXE_gpudibs");
pub const HELPER: &str = env!("CARGO_BIN_EXE_gpudibs-remote");
pub const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// A conda environment with PyTorch, Lightning, Hydra, pip and uv, which `scripts/test` makes.
pub const PYTHON_BIN: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/python/bin");
/// Shell text that waits until the test calls [`Lab::open_gate`].
pub const AWAIT_GATE: &str = r#"until [ -e "$LAB/gate" ]; do sleep 0.02; done"#;

pub struct Lab {
    root: tempfile::TempDir,
    sshds: Vec<Child>,
    cluster: Option<slurm::Cluster>,
    settings: toml::Table,
}

impl Lab {
    /// Hosts that run their helper on this machine, each with the sizes of its cards in GB.
    pub fn new(hosts: &[(&str, &[u64])]) -> Lab {
        // That keeps the paths of ssh's sockets short.
        Lab::under("/tmp", hosts)
    }

    pub fn under(parent: &str, hosts: &[(&str, &[u64])]) -> Lab {
        let root = tempfile::Builder::new()
            .prefix("lab")
            .permissions(Permissions::from_mode(0o755))
            .tempdir_in(parent)
            .unwrap();
        let mut lab = Lab { root, sshds: Vec::new(), cluster: None, settings: toml::Table::new() };
        fs::set_permissions(lab.root(), Permissions::from_mode(0o755)).unwrap();
        for folder in ["pool", "home", "work", "gpus"] {
            lab.make_folder(folder, 0o755);
        }
        lab.make_folder("scratch", 0o1777);
        lab.write("pool/hosts.txt", hosts.iter().map(|(name, _)| format!("{name}\n")).collect::<String>());
        for (name, sizes) in hosts {
            let card = |(index, gb): (usize, &u64)| {
                json!({"index": index, "uuid": format!("GPU-{name}-{index}"), "name": format!("Simulated {gb}G"),
                    "memory_total_mb": gb * 1024, "memory_used_mb": 0, "memory_free_mb": gb * 1024, "utilization_gpu": 0, "process_count": 0})
            };
            lab.write(
                &format!("gpus/{name}.json"),
                json!({"gpus": sizes.iter().enumerate().map(card).collect::<Vec<_>>()}).to_string(),
            );
        }
        let probe = format!(
            "cd {}/gpus; [ ! -e hook ] || . ./hook; exec cat $GPUDIBS_HOST.json",
            lab.root().display()
        );
        lab.set(&format!(
            "transport = 'local'\nprobe.command = '{probe}'\njobs.kill_grace = '2s'\njobs.retry_delay = '0s'"
        ));
        lab
    }

    pub fn with_one_gpu() -> Lab {
        Lab::new(&[("a", &[24])])
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn make_folder(&self, name: &str, mode: u32) {
        fs::create_dir_all(self.path(name)).unwrap();
        fs::set_permissions(self.path(name), Permissions::from_mode(mode)).unwrap();
    }

    /// Writes a file, in one step, that can also be run.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let (path, draft) = (self.path(name), self.path(&format!("{name}.draft")));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, content).unwrap();
        fs::set_permissions(&draft, Permissions::from_mode(0o755)).unwrap();
        fs::rename(draft, &path).unwrap();
        path
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Merges TOML into `pool.toml`.
    pub fn set(&mut self, settings: &str) {
        for (key, value) in settings.parse::<toml::Table>().unwrap() {
            match (self.settings.get_mut(&key), value) {
                (Some(toml::Value::Table(old)), toml::Value::Table(new)) => old.extend(new),
                (_, value) => drop(self.settings.insert(key, value)),
            }
        }
        self.write("pool/pool.toml", self.settings.to_string());
    }

    /// Has the built-in probe used, which finds a stand-in library in `gpus/`.
    pub fn without_probe_command(mut self) -> Lab {
        self.settings.remove("probe");
        self.set("");
        self
    }

    /// Overrides fields of one simulated card.
    pub fn change_gpu(&self, host: &str, index: usize, fields: Value) {
        let name = format!("gpus/{host}.json");
        let mut report: Value = serde_json::from_str(&self.read(&name)).unwrap();
        report["gpus"][index].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self.write(&name, report.to_string());
    }

    /// Puts someone who does not use gpudibs on a card.
    pub fn occupy(&self, host: &str, index: usize) {
        self.change_gpu(
            host,
            index,
            json!({"process_count": 1, "processes": [{"pid": 4242, "user": "outsider"}]}),
        );
    }

    /// Shell text that runs in `gpus/` at the start of each probe.
    pub fn on_probe(&self, hook: &str) {
        self.write("gpus/hook", format!("LAB={}\n{hook}\n", self.root().display()));
    }

    /// A program as this lab's user would start it.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", SYSTEM_PATH).env("LAB", self.root()).env("HOME", self.path("home"));
        command.env("GPUDIBS_POOL", self.path("pool")).env("GPUDIBS_SCRATCH", self.path("scratch"));
        command.env("GPUDIBS_FAULTS", self.path("faults"));
        if self.path("slurm").exists() {
            command
                .env("SLURM_CONF", self.path("slurm/slurm.conf"))
                .env("PATH", format!("{}:{SYSTEM_PATH}", self.path("bin").display()));
        }
        command.envs(self.driver_path().map(|path| ("LD_LIBRARY_PATH", path)));
        command
            .current_dir(self.path("work"))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    fn driver_path(&self) -> Option<PathBuf> {
        self.path("gpus/libnvidia-ml.so.1").exists().then(|| self.path("gpus"))
    }

    /// `gpudibs` with arguments, split as a shell would.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(GPUDIBS);
        command.args(shlex::split(arguments).unwrap());
        command
    }

    pub fn run(&self, arguments: &str) -> Ran {
        self.command(arguments).run()
    }

    pub fn json(&self, arguments: &str) -> Value {
        self.run(&format!("--json {arguments}")).ok().json()
    }

    /// Runs shell text in `work/`, with gpudibs on the PATH.
    pub fn shell(&self, text: &str) -> Ran {
        let path = format!(
            "{}:{}:{SYSTEM_PATH}",
            Path::new(GPUDIBS).parent().unwrap().display(),
            self.path("bin").display()
        );
        self.program("bash").args(["-ec", text]).env("PATH", path).run()
    }

    /// Commits all of `work/`, and returns the commit.
    pub fn commit(&self) -> String {
        let text = "git init -q; git add -A; git -c user.name=a -c user.email=a@example.org commit -qm c; git rev-parse HEAD";
        self.shell(text).ok().stdout.trim().into()
    }

    /// Submits shell text, and returns the job's id.
    pub fn submit(&self, options: &str, text: &str) -> String {
        self.command(&format!("submit {options} --cmd")).arg(text).run().ok().stdout.trim().into()
    }

    /// A job that runs until the gate opens. Returns once it does run.
    pub fn hold(&self, options: &str) -> String {
        self.hold_then(options, ":")
    }

    /// The same, with shell text that follows. The status alone would not do: it is written just before the start.
    pub fn hold_then(&self, options: &str, text: &str) -> String {
        let id = self.submit(options, &format!("echo >$LAB/scratch/$GPUDIBS_JOB_ID; {AWAIT_GATE}; {text}"));
        self.await_file(&format!("scratch/{id}"));
        self.await_status(&id, "running");
        id
    }

    pub fn open_gate(&self) {
        self.write("gate", "");
    }

    pub fn show(&self, id: &str) -> Value {
        self.json(&format!("show {id}"))
    }

    /// The job object, once it has ended.
    pub fn wait(&self, id: &str) -> Value {
        let job = self.run(&format!("--json wait --timeout 90s {id}")).json()["jobs"][0].take();
        assert_eq!(job["finished"], true, "{job:#}");
        job
    }

    /// Watches the file alone, so that no command helps the job along.
    pub fn await_status(&self, id: &str, status: &str) {
        eventually(&format!("{id} is {status}"), || self.file(id, "status") == format!("{status}\n"));
    }

    pub fn await_file(&self, name: &str) -> String {
        eventually(&format!("{name} has a line"), || self.read(name).ends_with('\n'));
        self.read(name).trim().into()
    }

    pub fn file(&self, id: &str, name: &str) -> String {
        self.read(&format!("pool/jobs/{id}/{name}"))
    }

    pub fn supervisor(&self, id: &str) -> i32 {
        serde_json::from_str::<Value>(&self.file(id, "claim.json")).unwrap()["holder"]["supervisor"]["pid"]
            .as_i64()
            .unwrap() as i32
    }

    /// Stops a job's supervisor, and first its watchdog or the leader that stands in for one, which would continue it. Returns both.
    pub fn freeze(&self, id: &str) -> [i32; 2] {
        self.freeze_pid(self.supervisor(id))
    }

    pub fn freeze_pid(&self, supervisor: i32) -> [i32; 2] {
        let is_watchdog = |(pid, line): &(i32, String)| {
            (line.contains(" watchdog ") || line.starts_with("job-leader"))
                && gpudibs_locks::processes::stat(*pid).is_some_and(|stat| stat.ppid == supervisor)
        };
        let both = [self.processes().into_iter().find(is_watchdog).unwrap().0, supervisor];
        both.into_iter().for_each(|pid| signal(pid, Signal::SIGSTOP));
        both
    }

    /// Ends a job and its supervisor as a crash would, so that neither records anything.
    pub fn crash(&self, id: &str) {
        let (supervisor, leader) = (self.supervisor(id), self.file(id, "pid").trim().parse::<i32>().unwrap());
        end_process(supervisor);
        signal(-leader, Signal::SIGKILL);
        let is_member = |stat: &procfs::process::Stat| stat.pgrp == leader && stat.state != 'Z';
        eventually("the job's group is gone", || !gpudibs_locks::processes::all().iter().any(is_member));
    }

    pub fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten();
        let mut names: Vec<String> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// A job that appends its name to the file `ran`.
    pub fn queue(&self, name: &str, options: &str) -> String {
        self.submit(&format!("--name {name} {options}"), &format!("echo {name} >>$LAB/ran"))
    }

    /// The names in `ran`, once there are that many. No command helps the jobs along.
    pub fn await_ran(&self, jobs: usize) -> String {
        eventually(&format!("{jobs} jobs have run"), || self.read("ran").lines().count() >= jobs);
        self.read("ran").split_whitespace().collect::<Vec<_>>().join(" ")
    }

    pub fn runners(&self) -> Vec<i32> {
        self.processes()
            .into_iter()
            .filter(|(_, line)| line.ends_with(" runner "))
            .map(|(pid, _)| pid)
            .collect()
    }

    pub fn await_no_process(&self) {
        // One look can miss a process that is detaching, or between two programs.
        let mut empty_looks = 0;
        eventually("no process is left", || {
            empty_looks = if self.processes().is_empty() { empty_looks + 1 } else { 0 };
            empty_looks == 4
        });
    }

    pub fn end_all(&self) {
        within(Duration::from_secs(20), || {
            self.processes().into_iter().for_each(|(pid, _)| end_process(pid));
            self.processes().is_empty()
        });
    }

    /// A path in this user's own folder of the pool.
    pub fn mine(&self, name: &str) -> String {
        format!("pool/users/{}/{name}", gpudibs_pool::account::my_name())
    }

    pub fn locks(&self) -> Vec<String> {
        self.names_in("pool/locks")
    }

    /// The live processes that descend from this lab's commands, each with its command line.
    pub fn processes(&self) -> Vec<(i32, String)> {
        let mark = self.root().to_str().unwrap();
        let describe = |pid: i32| {
            let read = |name| {
                Some(
                    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{name}")).ok()?)
                        .replace('\0', " "),
                )
            };
            let line = read("cmdline").filter(|line| !line.is_empty())?;
            (line.contains(mark) || read("environ")?.contains(mark)).then_some((pid, line))
        };
        let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
        names.filter_map(|name| describe(name.to_str()?.parse().ok()?)).collect()
    }
}

impl Drop for Lab {
    /// Fails the test if gpudibs leaves a process behind.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _ = self.command("cancel --status queued,starting,running").output();
            self.open_gate();
        }
        self.stop_sshd();
        self.stop_slurm();
        let is_clean = !std::thread::panicking()
            && within(Duration::from_secs(30), || {
                self.close_connections();
                self.processes().is_empty()
            });
        let left = self.processes();
        self.end_all();
        if !is_clean && std::env::var_os("GPUDIBS_TEST_KEEP").is_some() {
            self.root.disable_cleanup(true);
            eprintln!("the test's files are kept in {}", self.root().display());
        }
        assert!(is_clean || std::thread::panicking(), "left behind: {left:#?}");
    }
}

/// The deadline is only there to end a test that has failed.
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(within(Duration::from_secs(90), condition), "never happened: {what}");
}

fn within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !condition() {
        if began.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    true
}

pub fn signal(pid: i32, signal: Signal) {
    kill(Pid::from_raw(pid), signal).unwrap();
}

pub fn is_alive(pid: i32) -> bool {
    gpudibs_locks::processes::stat(pid).is_some_and(|stat| !gpudibs_locks::processes::is_zombie(&stat))
}

pub fn end_process(pid: i32) {
    let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    eventually("the process is gone", || !is_alive(pid));
}

/// `host:0,1` from a job object or a dry run.
pub fn place(job: &Value) -> String {
    let indices: Vec<String> = job["gpu_indices"].as_array().unwrap().iter().map(Value::to_string).collect();
    format!("{}:{}", job["host"].as_str().unwrap(), indices.join(","))
}

#[track_caller]
pub fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "`{part}` is not in:\n{text}");
}
