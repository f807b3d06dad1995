//! How a step reaches a job's further hosts.
//!
//! `srun` links the step as `script.d/steps/<n>`. Each further host runs its tasks, with their output in
//! `<n>.<rank>.stdout.log` and `.stderr.log`, and then links their exit code as `<n>.<rank>`. A signal for them is `<n>.signal`.

use std::error::Error;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, Spec, Stream, files, privacy};
use gpudibs_pool::{Dir, Result, WithPath, polling, record};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::step_cards::StepCards;
use super::tasks::{Step, Tasks, WarningRelay};

#[derive(Clone, Serialize, Deserialize)]
struct TasksEnd {
    exit_code: i32,
}

/// A signal that `srun` has got, and passes on.
#[derive(Clone, Serialize, Deserialize)]
struct PassedSignal {
    name: String,
}

/// Whether the job's warning is for its script alone. Otherwise each host warns its own tasks.
pub fn are_warned_through_srun(spec: &Spec) -> bool {
    spec.warning.as_ref().is_none_or(|warning| warning.is_for_the_command_alone)
}

fn folder_of(attempt: &Attempt) -> Result<Dir> {
    let mode = privacy::executable(attempt.file_mode());
    attempt.dir.ensure_child(files::SLURM_SCRIPT, mode)?.ensure_child("steps", 0o700)
}

/// Short at first, since many steps are.
pub fn pause(since: Instant) {
    polling::pause(since, Duration::from_secs(1));
}

/// A step's tasks on the further hosts, as `srun` sees them.
pub struct RemoteTasks {
    folder: Dir,
    number: u32,
    /// For each host whose tasks run: the name of their end, and how much of each stream has been shown.
    running: Vec<(String, [u64; 2])>,
    /// The highest exit code so far.
    pub code: i32,
}

impl RemoteTasks {
    pub fn start(attempt: &Attempt, step: &Step) -> Result<RemoteTasks> {
        let (folder, mut number) = (folder_of(attempt)?, 0);
        let is_taken = |number: u32| -> Result<bool> {
            let name = number.to_string();
            Ok(folder.has(&name)?
                || record::publish_once_with_mode(&folder, &name, step, privacy::OWNER)? != *step)
        };
        while is_taken(number)? {
            number += 1;
        }
        let ranks = step.nodes().into_iter().filter(|&rank| rank > 0);
        Ok(RemoteTasks {
            running: ranks.map(|rank| (format!("{number}.{rank}"), [0; 2])).collect(),
            folder,
            number,
            code: 0,
        })
    }

    /// Only a step's first signal reaches them.
    pub fn warn(&self, signal: Signal) -> Result<()> {
        let passed = PassedSignal { name: signal.as_str().into() };
        record::publish_once(&self.folder, &format!("{}.signal", self.number), &passed).map(drop)
    }

    /// Copies their new output to this process's own.
    pub fn have_ended(&mut self) -> Result<bool> {
        self.folder.refresh();
        for (name, mut shown) in std::mem::take(&mut self.running) {
            let end: Option<TasksEnd> = record::read_final(&self.folder, &name)?;
            for (stream, shown) in Stream::BOTH.into_iter().zip(&mut shown) {
                let log = format!("{name}.{}", stream.file());
                *shown += self.show(&log, stream, *shown, end.is_some())?;
                end.iter().try_for_each(|_| self.folder.remove(&log))?;
            }
            match end {
                Some(end) => self.code = self.code.max(end.exit_code),
                None => self.running.push((name, shown)),
            }
        }
        Ok(self.running.is_empty())
    }

    /// Returns how many bytes it has shown.
    fn show(&self, log: &str, stream: Stream, from: u64, is_whole: bool) -> Result<u64> {
        let Some(mut file) = self.folder.open_file(log)? else { return Ok(0) };
        let mut copy = || {
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(from)).and_then(|_| file.read_to_end(&mut bytes))?;
            if !is_whole {
                // On NFS, what has not arrived yet reads as NUL bytes. Half a line would run into another task's.
                bytes.truncate(bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len()));
                bytes.truncate(
                    bytes.iter().rposition(|byte| b"\n\r".contains(byte)).map_or(0, |last| last + 1),
                );
            }
            match stream {
                Stream::Stdout => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush()),
                Stream::Stderr => io::stderr().write_all(&bytes),
            }
            .map(|()| bytes.len() as u64)
        };
        copy().with_path("copy", self.folder.join(log))
    }
}

/// What a further host runs in place of the script: the tasks of each step, until the first node has ended.
pub fn serve(attempt: &Attempt, rank: usize) -> Result<(), Box<dyn Error>> {
    let (folder, spec) = (folder_of(attempt)?, attempt.spec()?);
    let relay = WarningRelay::new(&spec)?;
    let (mut running, mut next, mut last_news) = (Vec::new(), 0u32, Instant::now());
    while attempt.node_ends()?.iter().all(|end| end.rank != 0) {
        folder.refresh();
        while let Some(step) = record::read_final::<Step>(&folder, &next.to_string())? {
            if step.ranks.contains(&rank) {
                let Some(cards) = StepCards::take(step.gpus_on(rank), step.overlaps)? else { break };
                running.push(ServedStep::start(&folder, &step, next, rank, cards)?);
            }
            (next, last_news) = (next + 1, Instant::now());
        }
        for mut step in std::mem::take(&mut running) {
            if step.tasks.have_ended() {
                step.finish(&folder, rank)?;
                last_news = Instant::now();
            } else {
                step.keep_up(&folder)?;
                running.push(step);
            }
        }
        for signal in relay.caught().into_iter().filter(|_| !are_warned_through_srun(&spec)) {
            running.iter().for_each(|step| step.tasks.warn(signal));
        }
        pause(last_news);
    }
    Ok(())
}

/// A step's tasks on a further host, as that host sees them.
struct ServedStep {
    number: u32,
    tasks: Tasks,
    logs: [File; 2],
    has_been_signalled: bool,
    _cards: StepCards,
}

impl ServedStep {
    fn start(
        folder: &Dir,
        step: &Step,
        number: u32,
        rank: usize,
        cards: StepCards,
    ) -> Result<ServedStep, Box<dyn Error>> {
        let open =
            |stream: Stream| folder.append(&format!("{number}.{rank}.{}", stream.file()), privacy::OWNER);
        let (stdout, mut stderr, mut tasks) =
            (open(Stream::Stdout)?, open(Stream::Stderr)?, Tasks::default());
        for mut command in step.commands_on(rank, &cards) {
            command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
            if let Err(error) = tasks.start(&mut command) {
                writeln!(stderr, "gpudibs: {error}")?;
                tasks.code = 127;
            }
        }
        Ok(ServedStep { number, tasks, logs: [stdout, stderr], has_been_signalled: false, _cards: cards })
    }

    /// Sends its new output to the file server, and passes on a signal from `srun`.
    fn keep_up(&mut self, folder: &Dir) -> Result<(), Box<dyn Error>> {
        // On NFS, asking for a file's size sends its new output to the server.
        self.logs.iter().try_for_each(|log| log.metadata().map(drop))?;
        if !self.has_been_signalled
            && let Some(PassedSignal { name }) =
                record::read_final(folder, &format!("{}.signal", self.number))?
        {
            self.has_been_signalled = true;
            self.tasks.warn(name.parse()?);
        }
        Ok(())
    }

    fn finish(self, folder: &Dir, rank: usize) -> Result<(), Box<dyn Error>> {
        self.logs.into_iter().try_for_each(|log| log.sync_data())?;
        record::publish_once(
            folder,
            &format!("{}.{rank}", self.number),
            &TasksEnd { exit_code: self.tasks.code },
        )?;
        Ok(())
    }
}
