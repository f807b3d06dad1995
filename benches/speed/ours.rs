//! gpudibs in the settings that the benchmark needs.

use std::path::Path;
use std::process::Command;

use gpudibs_jobs::{Attempt, AttemptId, JobId, Spec, Ticket, Tickets, files, index};
use gpudibs_pool::{Pool, Timestamp, record};

use crate::harness::{Lab, Run, eventually};
use crate::peers::Scheduler;

pub const DISK: &str = "/tmp";
pub const MEMORY: &str = "/dev/shm";

/// Hosts `gpu001` and so on, with four cards each, and with the hints that `init` leaves.
pub fn hosts_over_ssh(hosts: usize) -> Lab {
    let names: Vec<String> = (1..=hosts).map(|number| format!("gpu{number:03}")).collect();
    let lab = Lab::new(&names.iter().map(|name| (name.as_str(), &[48; 4][..])).collect::<Vec<_>>());
    lab.run("gpus").ok();
    lab.over_ssh("MaxStartups 100")
}

/// One host whose cards are read through the stand-in NVML. `scene` is one of that library's.
pub fn with_driver(under: &str, cards: usize, scene: &str) -> Lab {
    let lab = Lab::under(under, &[("gpu001", &[])]);
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/nvml.c");
    let flags = [
        format!("-DIDLE_CARDS={cards}"),
        format!("-DSCENE=\"{scene}\""),
        format!("-DUUID_TAG=\"{}\"", lab.root().file_name().unwrap().display()),
    ];
    lab.program("cc")
        .args(["-shared", "-fPIC", "-o", "../gpus/libnvidia-ml.so.1", source])
        .args(flags)
        .run()
        .ok();
    lab.without_probe_command()
}

pub struct Ours(pub &'static str, pub Lab);

impl Scheduler for Ours {
    fn name(&self) -> &str {
        self.0
    }

    fn lab(&self) -> &Lab {
        &self.1
    }

    fn submit(&self, text: &str, copies: usize) {
        self.1.submit(&if copies > 1 { format!("--sweep n=1..{copies}") } else { String::new() }, text);
    }

    fn daemons(&self) -> Vec<i32> {
        self.1.runners()
    }
}

impl Lab {
    /// `ssh` as gpudibs is told to run it, with a shared connection or without.
    pub fn ssh(&self, is_warm: bool) -> Command {
        let mut ssh = self.program("ssh");
        ssh.args(self.ssh_options(is_warm));
        ssh
    }

    pub fn ssh_port(&self) -> u16 {
        self.read("ssh/defaults").lines().find_map(|line| line.strip_prefix("Port ")?.parse().ok()).unwrap()
    }

    pub fn ssh_options(&self, is_warm: bool) -> Vec<String> {
        let root = self.root().display();
        let shared = if is_warm {
            format!("-o ControlMaster=auto -o ControlPersist=600 -S {root}/ssh/%n")
        } else {
            String::new()
        };
        format!("-F {root}/ssh/config -o LogLevel=ERROR -o StrictHostKeyChecking=accept-new {shared}")
            .split_whitespace()
            .map(Into::into)
            .collect()
    }

    /// Until nothing of gpudibs is at work but runners and supervisors.
    pub fn await_quiet(&self) {
        let is_at_work = |line: &str| line.contains(" reconcile ") || line.ends_with(" serve ");
        eventually("the pool is quiet", || !self.processes().iter().any(|(_, line)| is_at_work(line)));
    }

    /// Adds waiting jobs of low priority, which depend on nothing. They are copies of one submitted job,
    /// since as many submits would take minutes.
    pub fn add_backlog(&self, jobs: usize) {
        let model = self.submit("--hold --priority -1", "true");
        self.copy_job(&model, jobs, |pool, spec| {
            let ticket = Tickets::mine(pool).unwrap().dir.join(spec.job_id.as_str());
            std::fs::write(ticket, record::encode(&Ticket::of(spec))).unwrap();
        });
    }

    /// The same for jobs that have ended.
    pub fn add_history(&self, jobs: usize) {
        let model = self.submit("--name old", "true");
        self.wait(&model);
        self.copy_job(&model, jobs, |pool, spec| {
            index::retire(pool, &Tickets::mine(pool).unwrap(), &spec.id(), spec.created_at).unwrap()
        });
    }

    /// Cancelling thousands of jobs one by one would take longer than all the rest.
    pub fn drop_queue(&self) {
        self.runners().into_iter().for_each(crate::harness::end_process);
        std::fs::rename(self.path(&self.mine("tickets")), self.path("dropped")).unwrap();
    }

    fn copy_job(&self, model: &str, copies: usize, finish: impl Fn(&Pool, &Spec)) {
        let pool = Pool::open(&self.path("pool")).unwrap();
        let model = Attempt::open_mine(&pool, &AttemptId::parse(model).unwrap()).unwrap();
        let (spec, names) = (model.spec().unwrap(), model.dir.names().unwrap());
        for age in (1..=copies as i64).rev() {
            let created_at = Timestamp::from_micros(spec.created_at.micros() - age * 1_000_000);
            let spec = Spec {
                job_id: JobId::new(&spec.job_name, created_at),
                created_at,
                submitted_at: created_at,
                ..spec.clone()
            };
            let folder = model.dir.path().with_file_name(spec.job_id.as_str());
            std::fs::create_dir(&folder).unwrap();
            std::fs::write(folder.join(files::SPEC), record::encode(&spec)).unwrap();
            let wanted = [files::ENVIRONMENT, files::STATUS, files::CLAIM, files::END];
            names
                .iter()
                .filter(|name| wanted.contains(&name.as_str()))
                .for_each(|name| share(&model.dir.join(name), &folder.join(name)));
            finish(&pool, &spec);
        }
        nix::unistd::sync();
    }
}

/// A file can have only so many links. After that, a copy takes its place.
fn share(file: &Path, link: &Path) {
    if std::fs::hard_link(file, link).is_err() {
        std::fs::copy(file, link).unwrap();
        std::fs::remove_file(file).and_then(|()| std::fs::hard_link(link, file)).unwrap();
    }
}
