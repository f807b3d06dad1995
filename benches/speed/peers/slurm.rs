//! A Slurm of its own.

use super::Scheduler;
use crate::harness::Lab;

pub struct Slurm {
    pub lab: Lab,
    is_tuned: bool,
}

impl Slurm {
    pub fn start(gpus: usize, is_tuned: bool) -> Slurm {
        Slurm::with_nodes(&["node"], gpus, is_tuned)
    }

    pub fn with_nodes(names: &[&str], gpus: usize, is_tuned: bool) -> Slurm {
        let mut lab = Lab::new(&Vec::from_iter(names.iter().map(|name| (*name, &[][..]))));
        let tuning =
            if is_tuned { "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0" } else { "" };
        lab.start_slurm(gpus, &format!("SelectTypeParameters=CR_CPU\n{tuning}"));
        Slurm { lab, is_tuned }
    }
}

impl Scheduler for Slurm {
    fn name(&self) -> &str {
        if self.is_tuned { "Slurm, tuned" } else { "Slurm, stock" }
    }

    fn lab(&self) -> &Lab {
        &self.lab
    }

    fn submit(&self, text: &str, copies: usize) {
        let script = self.lab.write("job", format!("#!/bin/bash\n{text}\n"));
        let array = if copies > 1 { format!("--array=1-{copies}") } else { String::new() };
        self.lab.slurm(&format!("sbatch --gres=gpu:1 {array} {}", script.display())).ok();
    }

    fn daemons(&self) -> Vec<i32> {
        let is_daemon = |(_, line): &(i32, String)| line.starts_with("/usr/sbin/");
        self.lab.processes().into_iter().filter(is_daemon).map(|(pid, _)| pid).collect()
    }

    fn is_slow(&self) -> bool {
        true
    }
}
