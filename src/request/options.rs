//! The options of `submit` and `run`, and the job that they describe.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::placeholders::{self, Medium, Point, fill};
use gpudibs_jobs::{Command, Dependency, Input, JobId, Launcher, Spec, shell_text};
use gpudibs_policy::Needs;
use gpudibs_pool::{OsText, Timestamp, account, duration, variables};
use nix::sys::stat::{Mode, umask};

use super::checks::{check_own_placeholders, check_size, grace, time_limit};
use super::environment::{EnvironmentOptions, variable_names};
use super::input::{self, JobInput};
use super::naming::default_name;
use super::paths::{artifact, workdir};
use super::{BatchOptions, GpuOptions, Resolver, SlurmOptions, masks};
use crate::context::absolute;
use crate::failure::{Failure, Result};
use crate::sweep::{self, SweepOptions, fields};
use crate::user_settings::UserSettings;
use crate::{output, slurm};

const QUEUE: &str = "When it may run, and what follows";

#[derive(Clone, clap::Args)]
pub struct Options {
    /// The program and its arguments, which arrive byte for byte
    #[arg(
        value_name = "PROGRAM [ARG]",
        trailing_var_arg = true,
        required_unless_present = "cmd",
        conflicts_with = "cmd"
    )]
    argv: Vec<OsString>,
    /// Shell text for bash to run, in place of a program
    #[arg(long, value_name = "SHELL TEXT")]
    cmd: Option<OsString>,
    /// The job's name [default: from the command]
    #[arg(long)]
    name: Option<OsString>,
    /// The folder to run in [default: the current one]
    #[arg(long, value_name = "DIR")]
    pub workdir: Option<OsString>,
    /// End the job after this long, such as 90m, 2h30m or 1-12:00:00
    #[arg(long, value_name = "DURATION", value_parser = duration::parse_positive)]
    time: Option<Duration>,
    /// End the job once all its GPUs have been idle for this long
    #[arg(long, value_name = "DURATION", value_parser = duration::parse_positive)]
    idle_timeout: Option<Duration>,
    /// How long the job gets to save after TERM, at a cancel or a time limit [default: the pool's, or 35s]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    grace: Option<Duration>,
    #[arg(skip)]
    interactive: bool,
    #[arg(skip)]
    pub input: JobInput,
    /// Run from a copy of the code as it is now
    #[arg(long)]
    pub snapshot: bool,
    /// A result that the job writes into its workdir, to be kept when it ends. What it writes to {gpudibs.output} needs none
    #[arg(long, value_name = "GLOB")]
    pub artifact: Vec<OsString>,

    /// Queue it on hold, until `gpudibs release`
    #[arg(long, help_heading = QUEUE)]
    pub hold: bool,
    /// Start no earlier than this, such as 22:00, 'tomorrow 09:00' or 'in 2h'
    #[arg(long, value_name = "TIME", help_heading = QUEUE)]
    at: Option<String>,
    /// Among your own waiting jobs, higher goes first
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true, help_heading = QUEUE)]
    priority: i32,
    /// Start only once that job or sweep has completed; if it does not, this one is skipped
    #[arg(long, value_name = "JOB", help_heading = QUEUE)]
    after_ok: Vec<String>,
    /// Start only once that job or sweep has ended, in any way
    #[arg(long, value_name = "JOB", help_heading = QUEUE)]
    after_any: Vec<String>,
    /// Try again up to N times if it fails, runs out of memory or time, or is lost
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(0..=1000), help_heading = QUEUE)]
    retries: u32,
    /// Shell text to run once when the job has ended [default: `on_end` in your config.toml]
    #[arg(long, value_name = "SHELL TEXT", help_heading = QUEUE)]
    on_end: Option<OsString>,

    #[command(flatten)]
    gpus: GpuOptions,
    #[command(flatten)]
    slurm: SlurmOptions,
    #[command(flatten)]
    pub sweep: SweepOptions,
    #[command(flatten)]
    pub batch: BatchOptions,
    #[command(flatten)]
    environment: EnvironmentOptions,
}

impl Options {
    /// The texts that may hold placeholders, the program and its arguments first.
    pub fn templates(&mut self) -> impl Iterator<Item = (&mut OsString, Medium)> {
        let (plain, setup) = self.environment.templates();
        let texts = self
            .argv
            .iter_mut()
            .chain(&mut self.name)
            .chain(plain)
            .chain(&mut self.workdir)
            .chain(&mut self.gpus.gpus)
            .chain(self.slurm.templates());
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
            .chain(self.slurm.name_templates())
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
    pub fn filled(&self, point: &Point) -> Result<Options> {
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
        Ok(Options { argv: placeholders::fill_arguments(&self.argv, point)?, ..options })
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

    /// The standard input, if the command is an interpreter that runs it.
    pub fn piped_script(&self) -> Option<&OsStr> {
        let JobInput::Given(bytes) = &self.input else { return None };
        self.runs_its_input().then(|| OsStr::from_bytes(bytes))
    }

    /// For `shell`, which runs the user's own if there is no command.
    pub fn for_a_terminal(&self) -> Result<Options> {
        if !self.sweep.is_empty() || self.retries > 0 || self.hold {
            return Err(Failure::usage(
                "a shell is one job, for now: it takes no sweep, --retries or --hold",
            ));
        }
        let mut options = Options { interactive: true, ..self.clone() };
        if self.argv.is_empty() && self.cmd.is_none() {
            options.argv.push(variables::path("SHELL").map_or("bash".into(), Into::into));
            options.name.get_or_insert("shell".into());
        }
        // Whoever sits at it needs no word of its end.
        options.on_end.get_or_insert_default();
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

    /// The job, as yet without its batch and its snapshot.
    pub fn resolve(&self, resolver: &mut Resolver, point: &Point) -> Result<(Spec, Environment)> {
        let (context, command) = (resolver.context, self.command()?);
        let name = self.name.as_ref().map(|name| name.to_string_lossy().into_owned());
        let name = name.filter(|name| !name.trim().is_empty()).unwrap_or_else(|| default_name(&command));
        let (setup, activation) = self.environment.activation()?;
        let mut environment = self.environment.variables(activation.is_some())?;
        environment.extend(
            point.iter().map(|(key, value)| (variables::parameter(key).into(), value.as_ref().into())),
        );
        let env_names = environment.keys().map(|name| name.to_string_lossy().into()).collect();
        let on_end = self.on_end()?;
        environment.extend(on_end.clone().map(|text| (variables::ON_END.into(), text)));
        if let JobInput::Given(bytes) = &self.input {
            gpudibs_jobs::environment::put_input(&mut environment, bytes);
        }
        let (settings, mut needs) =
            (&context.pool.settings, self.gpus.applied_to(&Needs::default(), context)?);
        let path = absolute(self.workdir.as_deref().map_or(Path::new("."), Path::new))?;
        let workdir = match workdir(&path, &settings.shared_roots) {
            Err(_) if settings.unshared_hosts().any(|host| host.takes(&needs)) => workdir(&path, &[]),
            other => other,
        }?;
        let sync = resolver.sync(&workdir, variable_names(&self.environment.env))?;
        let slurm = self.slurm.applied_to(None, &mut needs, self.gpus.has_count(), resolver)?;
        if slurm.is_some() && self.priority != 0 {
            return Err(slurm::refuse_priority());
        }
        if self.interactive && slurm.as_ref().is_some_and(|ask| ask.nodes > Some(1)) {
            return Err(Failure::usage("a shell runs on one node"));
        }
        let (created_at, umask) = (Timestamp::now(), current_umask());
        let spec = Spec {
            job_id: JobId::new(&name, created_at),
            job_name: name,
            attempt: 1,
            user: account::my_name(),
            created_at,
            command,
            needs,
            slurm,
            sync,
            git_commit: resolver.commit(workdir.path.as_path()),
            file_mode: resolver.file_mode(workdir.path.as_path(), umask),
            workdir,
            setup,
            activation,
            time_limit_ms: time_limit(context, self.time)?,
            idle_timeout_ms: self.idle_timeout.map(|time| time.as_millis() as u64),
            grace_ms: grace(context, self.grace)?,
            input: match self.input {
                JobInput::Given(_) => Some(Input::Given),
                JobInput::Withheld => Some(Input::Withheld),
                JobInput::Empty => None,
            },
            limits: Some(resolver.limits.clone()),
            interactive: self.interactive,
            clean_env: self.environment.clean_env,
            env_names,
            submitted_at: created_at,
            priority: self.priority,
            after: self.dependencies(resolver)?,
            retries: self.retries,
            retries_used: 0,
            not_before: self.at.as_deref().map(|text| resolver.time(text)).transpose()?,
            has_on_end: on_end.is_some(),
            batch: None,
            params: point.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
            artifacts: self.artifact.iter().map(|pattern| artifact(pattern)).collect::<Result<_>>()?,
            snapshot: None,
            sweep: None,
            output: None,
            inheritance: None,
            umask,
            launcher: Launcher::myself(),
        };
        if self.idle_timeout.is_some_and(|time| spec.needs.gpus == 0 || time < Duration::from_secs(1)) {
            return Err(Failure::usage("--idle-timeout needs a GPU to watch, and a second or more"));
        }
        check_own_placeholders(&spec, &self.environment.env, context)?;
        check_size(&spec, &environment)?;
        masks::check(&spec)?;
        if let Some(script) = self.piped_script() {
            masks::check(&Spec { command: Command::Shell(OsText::new(script)), ..spec.clone() })?;
        }
        // srun itself reads its input, to hand it on.
        let input = spec.input.filter(|input| {
            *input == Input::Given || spec.slurm.as_ref().is_none_or(|ask| ask.nodes <= Some(1))
        });
        Ok((Spec { input, ..spec }, environment))
    }

    fn command(&self) -> Result<Command> {
        let first = self.cmd.as_ref().or(self.argv.first());
        if first.is_none_or(|word| word.as_bytes().trim_ascii().is_empty()) {
            return Err(Failure::usage("the command is empty"));
        }

        self.argv
            .first()
            .and_then(|program| self.slip_in(&program.to_string_lossy()))
            .iter()
            .for_each(output::warn);

        Ok(match &self.cmd {
            Some(text) => Command::Shell(OsText::new(text)),
            None => Command::Argv(self.argv.iter().map(OsText::new).collect()),
        })
    }

    /// Why that is unlikely to be a program. Only the host can tell for sure.
    fn slip_in(&self, program: &str) -> Option<String> {
        let file = Path::new(self.workdir.as_deref().unwrap_or_default()).join(program).metadata().ok();
        let advice = match file {
            Some(about) if about.is_file() && program.contains('/') && about.mode() & 0o111 == 0 => {
                "it needs `chmod +x`, or its interpreter before it"
            }
            Some(_) => return None,
            None if program.split(' ').next().is_some_and(|first| first.contains('='))
                && !program.starts_with(['/', '.']) =>
            {
                "set a variable with --env"
            }
            None if program.contains(' ') && !program.starts_with('/') => {
                "leave out the quotes, or give shell text with --cmd"
            }
            None if self.argv.iter().any(|word| word == "--") && which::which(program).is_err() => {
                "an option takes one word, and a list has commas"
            }
            None => return None,
        };
        Some(format!("`{program}` is taken for the program; {advice}"))
    }

    fn dependencies(&self, resolver: &mut Resolver) -> Result<Vec<Dependency>> {
        let named = self
            .after_ok
            .iter()
            .map(|word| (word, true))
            .chain(self.after_any.iter().map(|word| (word, false)));
        let mut after = Vec::new();
        for (word, must_complete) in named {
            after.extend(
                resolver.dependencies(word)?.iter().map(|job| Dependency { job: job.clone(), must_complete }),
            );
        }
        Ok(after)
    }

    /// An empty text turns the user's default off.
    fn on_end(&self) -> Result<Option<OsString>> {
        let text = match &self.on_end {
            Some(text) => Some(text.clone()),
            None => UserSettings::load()?.on_end.map(OsString::from),
        };
        Ok(text.filter(|text| !text.as_bytes().trim_ascii().is_empty()))
    }
}

fn current_umask() -> u32 {
    let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(mask);
    mask.bits()
}
