//! The stand-in for `srun`, on a lab's own hosts.

use std::error::Error;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Instant;

use gpudibs_jobs::{Attempt, Spec};
use gpudibs_pool::{OsText, hosts, random_hex};
use gpudibs_slurm::options::{Program, SlurmOption, gpus_in, parse_options};

use super::steps::{self, RemoteTasks};
use super::tasks::{Step, Tasks, WarningRelay};

/// The options that would change what a step does, and that the stand-in cannot honour.
const REFUSED: [&str; 9] =
    ["output", "error", "input", "multi-prog", "container", "nodefile", "exclude", "ntasks-per-gpu", "time"];

/// What a call asks for.
#[derive(Default)]
struct Call {
    nodes: Option<usize>,
    tasks: Option<usize>,
    tasks_per_node: Option<usize>,
    gpus_per_task: Option<usize>,
    /// The ranks of the nodes that it names.
    ranks: Vec<usize>,
    folder: Option<String>,
    variables: Vec<(OsText, OsText)>,
    ends_at_a_failure: bool,
}

/// Returns the highest exit code of the step's tasks.
pub fn run(attempt: &Attempt, arguments: &[OsString]) -> Result<i32, Box<dyn Error>> {
    let words = Vec::from_iter(arguments.iter().map(|word| word.to_string_lossy().into_owned()));
    let ((options, taken), spec) = (parse_options(Program::Srun, &words)?, attempt.spec()?);
    let all_nodes = hosts::expand_list(&std::env::var("SLURM_JOB_NODELIST")?)?;
    let mut call = Call::default();
    options.iter().try_for_each(|option| call.add(option, &all_nodes))?;
    let inherited = std::env::vars_os().map(|(name, value)| (OsText(name), OsText(value)));
    let step = Step {
        token: random_hex(),
        command: arguments[taken..].iter().map(OsText::new).collect(),
        folder: OsText::new(std::env::current_dir()?.join(call.folder.as_deref().unwrap_or_default())),
        environment: inherited.chain(call.variables.clone()).collect(),
        ranks: call.place(&spec, all_nodes.len())?,
        gpus_per_task: call
            .gpus_per_task
            .or(spec.script.as_ref().and_then(|it| Some(it.gpus_per_task? as usize))),
    };
    if step.command.is_empty() {
        return Err("srun needs a command".into());
    }
    check_gpus(&options, &step)?;

    let mut commands = step.commands_on(0);
    if let ([0], [only]) = (&step.ranks[..], &mut commands[..]) {
        return Err(format!("{}: {}", step.command[0], only.exec()).into());
    }
    let (relay, mut local, began) = (WarningRelay::new(&spec)?, Tasks::default(), Instant::now());
    let mut remote = (step.nodes() != [0]).then(|| RemoteTasks::start(attempt, &step)).transpose()?;
    for (at, command) in commands.iter_mut().enumerate() {
        local.start(command.stdin(if at == 0 { Stdio::inherit() } else { Stdio::null() }))?;
    }
    loop {
        let have_ended = local.have_ended() & remote.as_mut().map_or(Ok(true), RemoteTasks::have_ended)?;
        let code = local.code.max(remote.as_ref().map_or(0, |remote| remote.code));
        if have_ended || (code != 0 && call.ends_at_a_failure) {
            local.kill();
            return Ok(code);
        }
        relay.pass_on();
        steps::pause(began);
    }
}

impl Call {
    fn add(&mut self, option: &SlurmOption, all_nodes: &[String]) -> Result<(), Box<dyn Error>> {
        let least = option.text().split('-').next().and_then(|text| text.parse().ok());
        let count = || {
            least.filter(|count| (1..=100_000).contains(count)).ok_or(format!("srun: {option} is no count"))
        };
        match option.name.as_str() {
            "nodes" => self.nodes = Some(count()?),
            "ntasks" => self.tasks = Some(count()?),
            "ntasks-per-node" | "tasks-per-node" => self.tasks_per_node = Some(count()?),
            "gpus-per-task" => self.gpus_per_task = gpus_in(option).map(|(_, count)| count as usize),
            "chdir" => self.folder = option.value.clone(),
            "kill-on-bad-exit" => self.ends_at_a_failure = option.text() != "0",
            "relative" => self.ranks = Vec::from_iter(option.text().parse()?..all_nodes.len()),
            "export" => {
                let given = option.text().split(',').filter_map(|entry| entry.split_once('='));
                self.variables.extend(given.map(|(name, value)| (OsText::new(name), OsText::new(value))));
            }
            "nodelist" => {
                let rank = |name: &String| all_nodes.iter().position(|node| node == name);
                let ranks: Option<_> = hosts::expand_list(option.text())?.iter().map(rank).collect();
                self.ranks =
                    ranks.ok_or(format!("srun: {option} names a node that the job does not have"))?;
            }
            name if REFUSED.contains(&name) || !option.is_known => {
                return Err(format!("srun cannot honour {option} on these hosts").into());
            }
            _ => {}
        }
        Ok(())
    }

    /// For each task, the rank of its node. Neighbours share a node.
    fn place(&self, spec: &Spec, node_count: usize) -> Result<Vec<usize>, String> {
        let able = if self.ranks.is_empty() { Vec::from_iter(0..node_count) } else { self.ranks.clone() };
        let each = self.tasks_per_node.or(spec.script.as_ref().map(|it| it.tasks() as usize)).unwrap_or(1);
        let filled = self.tasks.zip(self.tasks_per_node).map(|(tasks, each)| tasks.div_ceil(each));
        let nodes = self.nodes.or(filled).unwrap_or(able.len()).min(self.tasks.unwrap_or(usize::MAX));
        if nodes > able.len() || nodes == 0 {
            return Err(format!("srun asks for {nodes} nodes, and has {}", able.len()));
        }
        let tasks = self.tasks.unwrap_or(nodes * each);
        Ok((0..tasks).map(|task| able[task * nodes / tasks]).collect())
    }
}

/// Slurm would give a step that asks for fewer GPUs than the job has its own ones. Here it would get those of all steps.
fn check_gpus(options: &[SlurmOption], step: &Step) -> Result<(), String> {
    let cards = std::env::var("SLURM_GPUS_ON_NODE").ok().and_then(|count| count.parse().ok()).unwrap_or(0);
    let on_one_node = step.ranks.len().div_ceil(step.nodes().len());
    let asked = |option: &SlurmOption| {
        let count = gpus_in(option)?.1 as usize;
        match option.name.as_str() {
            "gres" | "gpus-per-node" => Some(count),
            "gpus" => Some(count / step.nodes().len()),
            "gpus-per-task" => Some(count * on_one_node),
            _ => None,
        }
    };
    match options.iter().find(|option| asked(option).is_some_and(|count| count != 0 && count != cards)) {
        Some(option) => Err(format!("srun cannot honour {option}: a step gets all {cards} GPUs of its node")),
        None => Ok(()),
    }
}
