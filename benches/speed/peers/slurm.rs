//! A Slurm of one node, with its own munged, key and ports.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::{Home, Scheduler};
use crate::harness::{Lab, Run, eventually};

pub struct Slurm {
    home: Home,
    is_tuned: bool,
}

impl Slurm {
    pub fn start(gpus: usize, is_tuned: bool) -> Slurm {
        let slurm = Slurm { home: Home::new(), is_tuned };
        let (lab, host) = (&slurm.home.lab, gpudibs_pool::account::host_name());
        let root = lab.root().display();
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [controller, node] = listeners.map(|listener| listener.local_addr().unwrap().port());
        let tuning =
            if is_tuned { "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0" } else { "" };
        ["state", "spool"].into_iter().for_each(|folder| lab.make_folder(folder, 0o755));
        lab.write(
            "slurm.conf",
            format!(
                "ClusterName=bench\nSlurmctldHost={host}(127.0.0.1)\nSlurmctldPort={controller}\nSlurmdPort={node}\n\
                 AuthInfo=socket={root}/munge\nStateSaveLocation={root}/state\nSlurmdSpoolDir={root}/spool\n\
                 SlurmctldPidFile={root}/controller.pid\nSlurmdPidFile={root}/node.pid\nMailProg=/bin/true\n\
                 ProctrackType=proctrack/linuxproc\nSelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\n\
                 GresTypes=gpu\nSlurmdParameters=config_overrides\n{tuning}\n\
                 NodeName=node NodeAddr=127.0.0.1 NodeHostname={host} CPUs={gpus} Gres=gpu:{gpus}\n\
                 PartitionName=all Nodes=node Default=YES State=UP\n"
            ),
        );
        let card = |index| {
            let path = lab.path(&format!("gpus/card{index}"));
            mknod(&path, SFlag::S_IFCHR, Mode::S_IRUSR, makedev(1, 3)).unwrap();
            format!("Name=gpu File={}\n", path.display())
        };
        lab.write("gres.conf", (0..gpus).map(card).collect::<String>());
        let key = lab.write("key", gpudibs_pool::random_hex());
        std::fs::set_permissions(key, PermissionsExt::from_mode(0o600)).unwrap();
        let files = format!(
            "--socket={root}/munge --key-file={root}/key --pid-file={root}/munge.pid --seed-file={root}/seed"
        );
        slurm
            .home
            .keep(lab.program("/usr/sbin/munged").args(["--foreground", "--force"]).args(files.split(' ')));
        eventually("munged is up", || lab.path("munge").exists());
        slurm.home.keep(slurm.command("/usr/sbin/slurmctld").arg("-D"));
        slurm.home.keep(slurm.command("/usr/sbin/slurmd").args(["-D", "-N", "node"]));
        eventually("the node is idle", || slurm.command("sinfo").run().stdout.contains(" idle "));
        slurm
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = self.home.lab.program(program);
        command.env("SLURM_CONF", self.home.lab.path("slurm.conf"));
        command
    }
}

impl Scheduler for Slurm {
    fn name(&self) -> &str {
        if self.is_tuned { "Slurm, tuned" } else { "Slurm, stock" }
    }

    fn lab(&self) -> &Lab {
        &self.home.lab
    }

    fn submit(&self, text: &str, copies: usize) {
        let script = self.home.lab.write("job", format!("#!/bin/bash\n{text}\n"));
        let array = (copies > 1).then(|| format!("--array=1-{copies}"));
        self.command("sbatch").arg("--gres=gpu:1").args(array).arg(script).run().ok();
    }

    fn daemons(&self) -> Vec<i32> {
        self.home.pids()
    }

    fn is_slow(&self) -> bool {
        true
    }
}
