//! How a step reaches a job's further hosts.
//!
//! `srun` links the step as `script.d/steps/<n>`. Each further host runs its tasks, with their output in
//! `<n>.<rank>.stdout.log` and `.stderr.log`, and then links their exit code as `<n>.<rank>`.

use std::error::Error;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, Stream, files, privacy};
use gpudibs_pool::{Dir, Result, WithPath, record};
use serde::{Deserialize, Serialize};

use super::tasks::{Step, Tasks, WarningRelay};

#[derive(Clone, Serialize, Deserialize)]
struct TasksEnd {
    exit_code: i32,
}

fn folder_of(attempt: &Attempt) -> Result<Dir> {
    let mode = privacy::executable(attempt.file_mode());
    attempt.dir.ensure_child(files::SLURM_SCRIPT, mode)?.ensure_child("steps", 0o700)
}

/// Short at first, since many steps are.
pub fn pause(since: Instant) {
    std::thread::sleep((since.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_secs(1)));
}

/// A step's tasks on the further hosts, as `srun` sees them.
pub struct RemoteTasks {
    folder: Dir,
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
            code: 0,
        })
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
    let (folder, relay) = (folder_of(attempt)?, WarningRelay::new(&attempt.spec()?)?);
    let (mut running, mut next, mut last_news) = (Vec::new(), 0u32, Instant::now());
    while attempt.node_ends()?.iter().all(|end| end.rank != 0) {
        folder.refresh();
        while let Some(step) = record::read_final::<Step>(&folder, &next.to_string())? {
            if step.ranks.contains(&rank) {
                let name = format!("{next}.{rank}");
                let [stdout, stderr] =
                    Stream::BOTH.map(|it| folder.append(&format!("{name}.{}", it.file()), privacy::OWNER));
                let logs = [stdout?, stderr?];
                running.push((name, start(&step, rank, &logs)?, logs));
            }
            (next, last_news) = (next + 1, Instant::now());
        }
        for (name, mut tasks, logs) in std::mem::take(&mut running) {
            if tasks.have_ended() {
                logs.iter().try_for_each(std::fs::File::sync_data)?;
                drop(logs);
                record::publish_once(&folder, &name, &TasksEnd { exit_code: tasks.code })?;
                last_news = Instant::now();
            } else {
                // On NFS, asking for a file's size sends its new output to the server.
                logs.iter().try_for_each(|log| log.metadata().map(drop))?;
                running.push((name, tasks, logs));
            }
        }
        relay.pass_on();
        pause(last_news);
    }
    Ok(())
}

fn start(step: &Step, rank: usize, [stdout, stderr]: &[std::fs::File; 2]) -> io::Result<Tasks> {
    let mut tasks = Tasks::default();
    for mut command in step.commands_on(rank) {
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        if let Err(error) = tasks.start(&mut command) {
            writeln!(&*stderr, "gpudibs: {error}")?;
            tasks.code = 127;
        }
    }
    Ok(tasks)
}
