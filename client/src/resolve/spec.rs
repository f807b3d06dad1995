//! Working out a job's spec and environment.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::placeholders::Point;
use gpudibs_jobs::{Command, Dependency, Input, JobId, SlurmScript, Spec};
use gpudibs_pool::{OsText, Timestamp, account, variables};
use nix::sys::stat::{Mode, umask};

use super::checks::{check_limits, check_own_placeholders, check_size, grace, time_limit};
use super::masks;
use super::needs::needs_and_resources;
use super::paths::{artifact, workdir};
use super::resolver::Resolver;
use crate::backend::Feature;
use crate::failure::{Failure, Result};
use crate::paths::absolute;
use crate::request::{JobInput, JobRequest, default_name, variable_names};

impl JobRequest {
    /// Builds the job's spec and environment. The caller adds the batch and the snapshot.
    pub(crate) fn resolve(&self, resolver: &mut Resolver, point: &Point) -> Result<(Spec, Environment)> {
        let (client, command) = (resolver.client, self.command()?);
        if self.script.is_none() {
            let doubt =
                self.argv.first().and_then(|program| self.doubt_about_program(&program.to_string_lossy()));
            doubt.iter().chain(resolver.ignored_sbatch_lines(self)).for_each(|doubt| client.warn(doubt));
        }
        let name = self.name.as_ref().map(|name| name.to_string_lossy().into_owned());
        let name = name.filter(|name| !name.trim().is_empty()).unwrap_or_else(|| default_name(&command));
        let (setup, activation) = self.environment.activation()?;
        let mut environment = self.environment.variables(&resolver.environment, activation.is_some())?;
        environment.extend(
            point.iter().map(|(key, value)| (variables::parameter(key).into(), value.as_ref().into())),
        );
        let env_names = environment.keys().map(|name| name.to_string_lossy().into()).collect();
        let on_end = self.on_end.clone().filter(|text| !text.as_bytes().trim_ascii().is_empty());
        environment.extend(on_end.clone().map(|text| (variables::ON_END.into(), text)));
        if let JobInput::Given(bytes) = &self.input {
            gpudibs_jobs::environment::put_input(&mut environment, bytes);
        }
        environment
            .extend(self.script_as_read.iter().map(|it| (variables::SCRIPT.into(), it.text.as_str().into())));
        let (settings, (needs, slurm)) =
            (&client.pool.settings, needs_and_resources(client, &self.gpus, &self.resources, None)?);
        let path = absolute(self.workdir.as_deref().map_or(Path::new("."), Path::new))?;
        let mut workdir = match workdir(&path, &settings.shared_roots) {
            Err(_) if settings.unshared_hosts().any(|host| host.takes(&needs)) => workdir(&path, &[]),
            other => other,
        }?;
        for path in &self.require {
            workdir.requires.push(OsText::new(absolute(Path::new(path))?));
        }
        let sync = resolver.sync(&workdir, variable_names(&self.environment.env))?;

        if self.priority != 0 {
            client.backend.require(Feature::Priority)?;
        }
        if self.interactive && (needs.spans_hosts() || slurm.as_ref().is_some_and(|ask| ask.nodes > Some(1)))
        {
            return Err(Failure::usage("a shell runs on one node"));
        }
        let submit_dir = absolute(Path::new(".")).ok().filter(|here| *here != path).map(OsText::new);
        let script =
            self.script_as_read.as_ref().map(|it| Box::new(SlurmScript { submit_dir, ..it.terms.clone() }));
        let (created_at, umask) = (Timestamp::now(), current_umask());
        let spec = Spec {
            job_id: JobId::new(&name, created_at),
            job_name: name,
            attempt: 1,
            user: account::my_name(),
            created_at,
            command,
            script,
            key: self.key.clone(),
            needs,
            slurm,
            sync,
            git_commit: resolver.commit(workdir.path.as_path()),
            file_mode: resolver.file_mode(workdir.path.as_path(), umask),
            workdir,
            setup,
            activation,
            time_limit_ms: time_limit(client, self.time)?,
            idle_timeout_ms: self.idle_timeout.map(|time| time.as_millis() as u64),
            grace_ms: grace(client, self.grace)?,
            warning: self.signal.clone(),
            resumes: self.resumes,
            resumes_used: 0,
            requeued_for: None,
            revision: 0,
            input: match self.input {
                JobInput::Given(_) => Some(Input::Given),
                JobInput::Withheld => Some(Input::Withheld),
                JobInput::Empty => None,
            },
            limits: Some(resolver.limits.clone()),
            interactive: self.interactive,
            submitted_on_hold: self.hold,
            clean_env: self.environment.clean_env,
            env_names,
            submitted_at: created_at,
            priority: self.priority,
            after: self.dependencies(resolver)?,
            after_list: None,
            retries: self.retries,
            retries_used: 0,
            driver_failures: 0,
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
            launcher: resolver.launcher.clone(),
        };
        check_limits(&spec)?;
        check_own_placeholders(&spec, &self.environment.env, client)?;
        check_size(&spec, &environment)?;
        masks::check(client, &spec)?;
        if let Some(script) = self.piped_script() {
            masks::check(client, &Spec { command: Command::Shell(OsText::new(script)), ..spec.clone() })?;
        }
        // A job on several nodes is not marked as lacking input, since srun reads its input to hand it on.
        let input = spec.input.filter(|input| {
            *input == Input::Given || spec.slurm.as_ref().is_none_or(|ask| ask.nodes <= Some(1))
        });
        Ok((Spec { input, ..spec }, environment))
    }

    /// A warning if the command's first word is unlikely to be a program. Only the host can tell for sure.
    fn doubt_about_program(&self, program: &str) -> Option<String> {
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
}

fn current_umask() -> u32 {
    let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(mask);
    mask.bits()
}
