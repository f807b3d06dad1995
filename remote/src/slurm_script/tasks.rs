//! A step's tasks, and running those of one node.

use std::ffi::OsString;
use std::io;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gpudibs_jobs::{Spec, Warning};
use gpudibs_pool::{OsText, account, variables};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::step_cards::StepCards;
use crate::{descendants, warning};

/// The variables that a task takes from its own node, and not from the script.
const OF_THE_NODE: [&str; 10] = [
    variables::HIP_MASK,
    variables::ROCR_MASK,
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "KRB5CCNAME",
    "CUDA_MPS_PIPE_DIRECTORY",
    "SLURM_JOB_GPUS",
    variables::HOST,
    variables::INTERFACE,
    variables::PORT,
];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Tells apart two steps that are otherwise the same.
    pub token: String,
    pub command: Vec<OsText>,
    pub folder: OsText,
    pub environment: Vec<(OsText, OsText)>,
    /// For each task, the rank of its node.
    pub ranks: Vec<usize>,
    pub gpus_per_task: Option<usize>,
    /// How many cards it asks for on each node, if it says so and not for each task.
    pub gpus_per_node: Option<usize>,
    /// Whether it may use cards that another step has.
    pub overlaps: bool,
}

impl Step {
    /// The ranks of its nodes.
    pub fn nodes(&self) -> Vec<usize> {
        self.ranks.chunk_by(PartialEq::eq).map(|tasks| tasks[0]).collect()
    }

    /// How many cards it asks for on that node, if it names a number.
    pub fn gpus_on(&self, rank: usize) -> Option<usize> {
        let tasks = self.ranks.iter().filter(|&&node| node == rank).count();
        self.gpus_per_node.or(self.gpus_per_task.map(|each| each * tasks)).filter(|_| tasks > 0)
    }

    /// The commands of the tasks that run on the node with this rank, which is the caller's.
    pub fn commands_on(&self, rank: usize, cards: &StepCards) -> Vec<Command> {
        let (nodes, tasks) = (self.nodes(), (0..).zip(&self.ranks).filter(|(_, node)| **node == rank));
        let tasks = Vec::from_iter(tasks.map(|(task, _): (usize, _)| task));
        let command = |(local, &task): (usize, &usize)| {
            let mut command = Command::new(&self.command[0].0);
            command.args(self.command[1..].iter().map(|word| &word.0)).current_dir(self.folder.as_path());
            command.env_clear().envs(self.environment.iter().map(|(name, value)| (&name.0, &value.0)));
            for name in OF_THE_NODE {
                match std::env::var_os(name) {
                    Some(value) => command.env(name, value),
                    None => command.env_remove(name),
                };
            }
            let numbers = [
                ("PROCID", task),
                ("LOCALID", local),
                ("NODEID", nodes.iter().position(|&node| node == rank).unwrap_or(0)),
                ("NTASKS", self.ranks.len()),
                ("NPROCS", self.ranks.len()),
                ("NNODES", nodes.len()),
                ("STEP_NUM_TASKS", self.ranks.len()),
                ("STEP_NUM_NODES", nodes.len()),
            ];
            command.envs(numbers.map(|(name, number)| (format!("SLURM_{name}"), number.to_string())));
            command.env("SLURMD_NODENAME", account::host_name());
            command.envs(cards.masks_of_task(local, self.gpus_per_task));
            command
        };
        tasks.iter().enumerate().map(command).collect()
    }
}

/// The tasks of one step that run on this node.
#[derive(Default)]
pub struct Tasks {
    running: Vec<Child>,
    /// The highest exit code so far.
    pub code: i32,
}

impl Tasks {
    pub fn start(&mut self, command: &mut Command) -> io::Result<()> {
        let program = OsString::from(command.get_program());
        let child =
            command.spawn().map_err(|error| io::Error::other(format!("{}: {error}", program.display())))?;
        self.running.push(child);
        Ok(())
    }

    pub fn have_ended(&mut self) -> bool {
        self.running.retain_mut(|child| {
            let Ok(Some(status)) = child.try_wait() else { return true };
            self.code = self.code.max(gpudibs_process::child::exit_code(status));
            false
        });
        self.running.is_empty()
    }

    /// Sends the signal to those of their processes that catch it.
    pub fn warn(&self, signal: Signal) {
        let (me, mut members) = (Pid::this(), descendants::of_myself().members);
        let is_task = |pid: i32| self.running.iter().any(|child| child.id() == pid as u32);
        members.retain(|member| member.ppid != me.as_raw() || is_task(member.pid));
        warning::send_to_catchers(signal, me, &members);
    }

    pub fn kill(&mut self) {
        // A task may have exited just now.
        self.running.iter_mut().for_each(|child| drop(child.kill()));
    }
}

/// Catches the job's warning, in order to pass it on to the tasks that catch it.
pub struct WarningRelay(Vec<(Signal, Arc<AtomicBool>)>);

impl WarningRelay {
    pub fn new(spec: &Spec) -> io::Result<WarningRelay> {
        // TERM also begins a stop, which this process must not outlast.
        let own = spec.warning.as_ref().and_then(Warning::signal).filter(|signal| *signal != Signal::SIGTERM);
        let mut signals = Vec::from_iter([Signal::SIGUSR1, Signal::SIGUSR2]);
        signals.extend(own.filter(|own| !signals.contains(own)));
        let catch = |signal| {
            let has_come = Arc::<AtomicBool>::default();
            signal_hook::flag::register(signal as i32, Arc::clone(&has_come)).map(|_| (signal, has_come))
        };
        signals.into_iter().map(catch).collect::<io::Result<_>>().map(WarningRelay)
    }

    /// The signals that have come since the last call.
    pub fn caught(&self) -> Vec<Signal> {
        let caught = self.0.iter().filter(|(_, has_come)| has_come.swap(false, Ordering::Relaxed));
        caught.map(|(signal, _)| *signal).collect()
    }
}
