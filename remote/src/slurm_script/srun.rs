//! The stand-in for `srun`, on a lab's own hosts.

use std::error::Error;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Instant;

use gpudibs_jobs::{Attempt, Spec};
use gpudibs_pool::{OsText, hosts, random_hex};
use gpudibs_slurm::options::{Program, SlurmOption, gpus_in, parse_options};

use super::step_cards::StepCards;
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
    gpus_per_node: Option<usize>,
    total_gpus: Option<usize>,
    overlaps: bool,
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
    let ranks = call.place(&spec, all_nodes.len())?;
    let share_of_total = call.total_gpus.map(|total| total.div_ceil(ranks.chunk_by(PartialEq::eq).count()));
    let gpus_per_node = call.gpus_per_node.or(share_of_total);
    let of_script =
        spec.script.as_ref().and_then(|script| script.gpus_per_task).filter(|_| gpus_per_node.is_none());
    let step = Step {
        token: random_hex(),
        command: arguments[taken..].iter().map(OsText::new).collect(),
        folder: OsText::new(std::env::current_dir()?.join(call.folder.as_deref().unwrap_or_default())),
        environment: inherited.chain(call.variables.clone()).collect(),
        ranks,
        gpus_per_task: call.gpus_per_task.or(of_script.map(|each| each as usize)),
        gpus_per_node,
        overlaps: call.overlaps,
    };
    if step.command.is_empty() {
        return Err("srun needs a command".into());
    }
    let (most, has) = (step.nodes().into_iter().filter_map(|rank| step.gpus_on(rank)).max(), spec.needs.gpus);
    if let Some(most) = most.filter(|&most| most > has as usize) {
        return Err(format!("srun asks for {most} GPUs on a node, and the job has {has} on each").into());
    }
    run_step(attempt, &spec, &step, call.ends_at_a_failure)
}

fn run_step(
    attempt: &Attempt,
    spec: &Spec,
    step: &Step,
    ends_at_a_failure: bool,
) -> Result<i32, Box<dyn Error>> {
    let asked_at = Instant::now();
    let cards = loop {
        match StepCards::take(step.gpus_on(0), step.overlaps)? {
            Some(cards) => break cards,
            None => steps::pause(asked_at),
        }
    };
    let mut commands = step.commands_on(0, &cards);
    if let ([0], [only], false) = (&step.ranks[..], &mut commands[..], cards.are_held()) {
        return Err(format!("{}: {}", step.command[0], only.exec()).into());
    }
    let (relay, mut local, began) = (WarningRelay::new(spec)?, Tasks::default(), Instant::now());
    let mut remote = (step.nodes() != [0]).then(|| RemoteTasks::start(attempt, step)).transpose()?;
    for (at, command) in commands.iter_mut().enumerate() {
        local.start(command.stdin(if at == 0 { Stdio::inherit() } else { Stdio::null() }))?;
    }
    loop {
        let have_ended = local.have_ended() & remote.as_mut().map_or(Ok(true), RemoteTasks::have_ended)?;
        let code = local.code.max(remote.as_ref().map_or(0, |remote| remote.code));
        if have_ended || (code != 0 && ends_at_a_failure) {
            local.kill();
            return Ok(code);
        }
        for signal in relay.caught() {
            local.warn(signal);
            if let Some(remote) = remote.as_ref().filter(|_| steps::are_warned_through_srun(spec)) {
                remote.warn(signal)?;
            }
        }
        steps::pause(began);
    }
}

impl Call {
    fn add(&mut self, option: &SlurmOption, all_nodes: &[String]) -> Result<(), Box<dyn Error>> {
        let least = option.text().split('-').next().and_then(|text| text.parse().ok());
        let count = || {
            least.filter(|count| (1..=100_000).contains(count)).ok_or(format!("srun: {option} is no count"))
        };
        let gpus = gpus_in(option).map(|(_, count)| count as usize);
        match option.name.as_str() {
            "nodes" => self.nodes = Some(count()?),
            "ntasks" => self.tasks = Some(count()?),
            "ntasks-per-node" | "tasks-per-node" => self.tasks_per_node = Some(count()?),
            "gpus-per-task" => self.gpus_per_task = gpus,
            "gres" | "gpus-per-node" => self.gpus_per_node = gpus.or((option.text() == "none").then_some(0)),
            "gpus" => self.total_gpus = gpus,
            "overlap" => self.overlaps = true,
            "label" => writeln!(
                std::io::stderr(),
                "gpudibs: on these hosts, srun does not label the lines of its tasks"
            )?,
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
