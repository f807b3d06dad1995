//! A real Slurm of the lab's own: munged with its own key, a controller, and a slurmd for each of the lab's hosts.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};
use std::time::Duration;

use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::accounting::{self, has_accounting};
use super::{Lab, Run, eventually, within};

/// Jobs are placed at once, and those of the partition `urgent` push others out.
const SETTINGS: &str = "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1\n\
    SelectTypeParameters=CR_CPU_Memory\nDefMemPerCPU=100\nKillWait=5\nReturnToService=2\n\
    PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPartitionName=urgent Nodes=ALL PriorityTier=9";

pub struct Cluster {
    /// The controller is the last.
    daemons: Vec<Child>,
}

impl Lab {
    /// A Slurm pool of two nodes with four GPUs each. `settings` are further lines of `slurm.conf`.
    pub fn on_slurm(settings: &str) -> Lab {
        // The daemons listen on every address. Whatever this thread starts is in this network.
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        let mut lab = Lab::with_two_nodes();
        for step in ["link set lo up", "address add 127.0.0.2/8 dev lo"] {
            lab.program("ip").args(step.split(' ')).run().ok();
        }
        lab.start_slurm(4, &format!("{SETTINGS}\n{settings}"));
        lab.set("backend = 'slurm'\nslurm.interval = '1s'");
        lab
    }

    pub fn with_two_nodes() -> Lab {
        Lab::new(&[("n1", &[24; 4]), ("n2", &[24; 4])])
    }

    pub fn start_slurm(&mut self, gpus: usize, settings: &str) {
        let (root, host, nodes) =
            (self.root().display(), gpudibs_pool::account::host_name(), self.read("pool/hosts.txt"));
        let listeners =
            Vec::from_iter((0..=nodes.lines().count()).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()));
        let ports =
            Vec::from_iter(listeners.into_iter().map(|listener| listener.local_addr().unwrap().port()));
        let node = |(name, port)| {
            format!(
                "NodeName={name} NodeAddr=127.0.0.1 NodeHostname={host} Port={port} CPUs={gpus} RealMemory=8192 Gres=gpu:sim:{gpus}\n"
            )
        };
        self.make_folder("slurm/state", 0o755);
        let settings =
            if has_accounting() { format!("{settings}\n{}", accounting::SETTINGS) } else { settings.into() };
        // A requeued job waits for `cred_expire`, which is two minutes by default.
        self.write("slurm/slurm.conf", format!(
            "ClusterName=lab\nSlurmctldHost={host}(127.0.0.1)\nSlurmctldPort={}\nAuthInfo=socket={root}/slurm/munge,cred_expire=5\n\
             StateSaveLocation={root}/slurm/state\nSlurmdSpoolDir={root}/slurm/%n\nSlurmctldPidFile={root}/slurm/controller.pid\n\
             SlurmdPidFile={root}/slurm/%n.pid\nSlurmctldLogFile={root}/slurm/controller.log\nSlurmdLogFile={root}/slurm/%n.log\n\
             MailProg=/bin/true\nProctrackType=proctrack/linuxproc\nSelectType=select/cons_tres\nGresTypes=gpu\n\
             SlurmdParameters=config_overrides\n{}PartitionName=all Nodes=ALL Default=YES\n{settings}\n",
            ports[0],
            nodes.lines().zip(&ports[1..]).map(node).collect::<String>(),
        ));
        let card = |index| {
            let path = self.path(&format!("slurm/card{index}"));
            mknod(&path, SFlag::S_IFCHR, Mode::S_IRUSR, makedev(1, 3)).unwrap();
            format!("Name=gpu Type=sim File={}\n", path.display())
        };
        self.write("slurm/gres.conf", (0..gpus).map(card).collect::<String>());
        let key = self.write("slurm/key", gpudibs_pool::random_hex());
        std::fs::set_permissions(key, PermissionsExt::from_mode(0o600)).unwrap();

        let files = ["socket={}/munge", "key-file={}/key", "pid-file={}/munge.pid", "seed-file={}/seed"];
        let files = files.map(|file| format!("--{}", file.replace("{}", &format!("{root}/slurm"))));
        let mut daemons = vec![self.daemon(&format!("munged --foreground --force {}", files.join(" ")))];
        eventually("munged is up", || self.path("slurm/munge").exists());
        if has_accounting() {
            daemons.extend(self.start_accounting());
        }
        daemons.extend(nodes.lines().map(|name| self.daemon(&format!("slurmd -D -N {name}"))));
        self.cluster = Some(Cluster { daemons });
        self.start_controller();
        let is_idle = |states: String| !states.is_empty() && states.lines().all(|state| state == "idle");
        eventually("the nodes are idle", || is_idle(self.slurm("sinfo --noheader --format=%T").stdout));
    }

    pub(super) fn daemon(&self, line: &str) -> Child {
        let (program, arguments) = line.split_once(' ').unwrap();
        let mut daemon = self.program(format!("/usr/sbin/{program}"));
        daemon.args(arguments.split(' ')).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    pub fn start_controller(&mut self) {
        let controller = self.daemon("slurmctld -D");
        self.cluster.as_mut().unwrap().daemons.push(controller);
    }

    pub fn stop_controller(&mut self) {
        self.slurm("scontrol shutdown slurmctld").ok();
        self.cluster.as_mut().unwrap().daemons.pop().unwrap().wait().unwrap();
    }

    /// Runs one of Slurm's own programs.
    pub fn slurm(&self, line: &str) -> super::Ran {
        let words = shlex::split(line).unwrap();
        self.program(format!("/usr/bin/{}", words[0])).args(&words[1..]).run()
    }

    /// Has each call of a program noted in `calls/<program>`, and then done by shell text, in which `real` is the program.
    pub fn wrap(&self, program: &str, text: &str) {
        let root = self.root().display();
        self.make_folder("calls", 0o755);
        let start = format!(
            "#!/bin/bash\nLAB={root}\nreal() {{ /usr/bin/{program} \"$@\"; }}\necho \"$*\" >>$LAB/calls/{program}"
        );
        self.write(&format!("bin/{program}"), format!("{start}\n{text}\n"));
    }

    pub(super) fn stop_slurm(&mut self) {
        let Some(mut cluster) = self.cluster.take() else { return };
        if std::thread::panicking() {
            println!(
                "{}{}",
                self.run("ls --all --status queued,running,failed,lost").stdout,
                self.read("slurm/controller.log")
            );
        }
        self.slurm("scancel --me");
        within(Duration::from_secs(30), || self.slurm("squeue --noheader").stdout.is_empty());
        // Each ends its own children on TERM.
        for daemon in cluster.daemons.iter_mut().rev() {
            super::signal(daemon.id() as i32, nix::sys::signal::Signal::SIGTERM);
            daemon.wait().unwrap();
        }
    }
}
