//! The options of `submit` and `run`, and the job that they describe.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpudibs_jobs::placeholders::{self, Medium, Point, fill};
use gpudibs_jobs::{Command, SlurmScript, Warning, shell_text};
use gpudibs_pool::{OsText, variables};

use super::environment::{EnvironmentOptions, variable_names};
use super::input::{self, JobInput};
use super::naming::default_name;
use super::{BatchOptions, DefaultOptions, GpuOptions, ResourceOptions};
use crate::failure::{Failure, Result};
use crate::publish::QueueMode;
use crate::sweep::{self, SweepOptions, fields};

/// A job or a sweep, as its user has asked for it. Each field is the option of `gpudibs submit` that has its name.
#[derive(Clone, Default)]
pub struct JobRequest {
    pub argv: Vec<OsString>,
    pub cmd: Option<OsString>,
    /// `--script`, with its arguments in `argv`. Giving the request its [defaults](crate::defaults) reads it.
    pub script: Option<PathBuf>,
    pub script_as_read: Option<Arc<ScriptAsRead>>,
    pub key: Option<String>,
    pub name: Option<OsString>,
    pub workdir: Option<OsString>,
    pub require: Vec<OsString>,
    pub time: Option<Duration>,
    pub idle_timeout: Option<Duration>,
    pub grace: Option<Duration>,
    pub signal: Option<Warning>,
    /// The job gets a terminal, as from `gpudibs shell`.
    pub interactive: bool,
    pub input: JobInput,
    pub snapshot: bool,
    pub artifact: Vec<OsString>,
    pub hold: bool,
    pub now: bool,
    pub at: Option<String>,
    pub priority: i32,
    pub after_ok: Vec<String>,
    pub after_any: Vec<String>,
    pub retries: u32,
    pub resumes: u32,
    pub on_end: Option<OsString>,
    pub defaults: DefaultOptions,
    pub gpus: GpuOptions,
    pub resources: ResourceOptions,
    pub sweep: SweepOptions,
    pub batch: BatchOptions,
    pub environment: EnvironmentOptions,
}

/// A script for Slurm, as it was at the submit.
pub struct ScriptAsRead {
    pub text: String,
    pub terms: SlurmScript,
}

impl JobRequest {
    /// A job that bash runs this text for.
    pub fn shell(text: impl Into<OsString>) -> JobRequest {
        JobRequest { cmd: Some(text.into()), ..JobRequest::default() }
    }

    pub(crate) fn queue_mode(&self) -> QueueMode {
        match (self.now, self.hold) {
            (true, _) => QueueMode::Refuse,
            (_, true) => QueueMode::Hold,
            _ => QueueMode::Queue,
        }
    }

    /// The texts that may hold placeholders, the program and its arguments first.
    pub fn templates(&mut self) -> impl Iterator<Item = (&mut OsString, Medium)> {
        let (plain, setup) = self.environment.templates();
        let texts = self
            .argv
            .iter_mut()
            .chain(&mut self.name)
            .chain(plain)
            .chain(&mut self.workdir)
            .chain(&mut self.require)
            .chain(&mut self.gpus.gpus)
            .chain(self.resources.templates());
        let shell =
            self.cmd.iter_mut().chain(setup).chain(&mut self.on_end).map(|text| (text, Medium::Shell));
        texts
            .map(|text| (text, Medium::Text))
            .chain(shell)
            .chain(self.artifact.iter_mut().map(|text| (text, Medium::Pattern)))
    }

    /// The same, of the options whose values are always UTF-8.
    fn name_templates(&mut self) -> impl Iterator<Item = &mut String> {
        self.gpus
            .name_templates()
            .chain(self.resources.name_templates())
            .chain(&mut self.at)
            .chain(&mut self.after_ok)
            .chain(&mut self.after_any)
    }

    /// All texts in which a sweep's keys are filled in.
    pub fn texts(&self) -> Vec<OsString> {
        let mut copy = self.clone();
        let names = Vec::from_iter(copy.name_templates().map(|text| text.as_str().into()));
        copy.templates().map(|(text, _)| text.clone()).chain(names).collect()
    }

    /// The texts that the job's shell reads.
    pub fn shell_texts(&self) -> impl Iterator<Item = &OsString> {
        let arguments = shell_text::positions_in(&self.argv).into_iter().map(|at| &self.argv[at]);
        self.cmd.iter().chain(&self.environment.setup).chain(arguments)
    }

    pub fn variable_names(&self) -> Vec<String> {
        variable_names(&self.environment.env)
    }

    /// The options of one job of a sweep.
    pub fn filled(&self, point: &Point) -> Result<JobRequest> {
        let (mut options, texts) = (self.clone(), self.texts());
        let point = &fields::added_to(
            &sweep::in_spellings_of(&texts, point),
            &self.sweep.file_keys(),
            texts.iter().map(OsString::as_os_str),
        )?;
        for (text, medium) in options.templates().skip(self.argv.len()) {
            *text = fill(text, point, medium)?;
        }
        for text in options.name_templates() {
            *text = fill(text.as_ref(), point, Medium::Text)?.to_string_lossy().into();
        }
        Ok(JobRequest { argv: placeholders::fill_arguments(&self.argv, point)?, ..options })
    }

    /// Whether the command is only a shell or an interpreter, which would run its standard input.
    pub fn runs_its_input(&self) -> bool {
        let has_no_other_input = |text: &&OsString| !text.as_bytes().iter().any(|byte| b"<|".contains(byte));
        let typed = self
            .cmd
            .iter()
            .filter(has_no_other_input)
            .filter_map(|text| shell_text::commands(text.as_bytes()).pop())
            .flatten();
        !self.interactive
            && input::is_bare_interpreter(&Vec::from_iter(
                self.argv.iter().cloned().chain(typed.map(|word| word.value)),
            ))
    }

    /// The file that the command runs, if it starts as `bash FILE` or `./FILE` does.
    pub fn shell_script(&self) -> Option<OsString> {
        let typed = self.cmd.iter().filter_map(|text| shell_text::commands(text.as_bytes()).pop()).flatten();
        let mut words = self.argv.iter().cloned().chain(typed.map(|word| word.value));
        let program = words.next()?;
        if shell_text::is_shell(&program) || program == "sbatch" {
            words.find(|word| !word.as_bytes().starts_with(b"-"))
        } else {
            program.as_bytes().contains(&b'/').then_some(program)
        }
    }

    /// The standard input, if the command is an interpreter that runs it.
    pub fn piped_script(&self) -> Option<&OsStr> {
        let JobInput::Given(bytes) = &self.input else { return None };
        self.runs_its_input().then(|| OsStr::from_bytes(bytes))
    }

    /// For `shell`, which runs the user's own if there is no command.
    pub fn for_a_terminal(&self) -> Result<JobRequest> {
        let runs_again = self.retries > 0 || self.resumes > 0 || self.resources.preemptible == Some(true);
        if !self.sweep.is_empty() || runs_again || self.signal.is_some() || self.hold {
            return Err(Failure::usage(
                "a shell is one job, for now: it takes no sweep, --retries, --resumes, --signal, --preemptible or --hold",
            ));
        }
        if self.script.is_some() || self.key.is_some() {
            return Err(Failure::usage("a shell takes no --script or --key"));
        }
        let mut options = JobRequest { interactive: true, ..self.clone() };
        if self.argv.is_empty() && self.cmd.is_none() {
            options.argv.push(variables::path("SHELL").map_or("bash".into(), Into::into));
            options.name.get_or_insert("shell".into());
        }
        Ok(options)
    }

    /// What a sweep of these options is called: the name, up to its first placeholder.
    pub fn sweep_name(&self) -> Result<String> {
        let name = self.name.as_ref().map(|name| name.to_string_lossy().into_owned());
        let stem = |name: &str| {
            Some(name.split('{').next()?.trim_end_matches(['-', '_', '=', '.', ' ']).to_owned())
                .filter(|stem| !stem.is_empty())
        };
        Ok(name.as_deref().and_then(stem).or(stem(&default_name(&self.command()?))).unwrap_or("sweep".into()))
    }

    pub(crate) fn command(&self) -> Result<Command> {
        let first = self.cmd.as_ref().or(self.argv.first());
        if first.is_none_or(|word| word.as_bytes().trim_ascii().is_empty()) {
            return Err(Failure::usage("the command is empty"));
        }

        Ok(match &self.cmd {
            Some(text) => Command::Shell(OsText::new(text)),
            None => Command::Argv(self.argv.iter().map(OsText::new).collect()),
        })
    }
}
