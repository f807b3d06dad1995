//! The limits that a job must keep, and the placeholders that it may have.

use std::ffi::OsString;
use std::time::Duration;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::placeholders::{self, Medium, fill};
use gpudibs_jobs::{Command, Spec, check_time_limit};
use gpudibs_policy::Needs;
use gpudibs_pool::{duration, variables};

use crate::context::Context;
use crate::failure::{Failure, Result};

/// Checks gpudibs's own placeholders. They are filled in on the job's host, which is too late to report a mistake.
pub fn check_own_placeholders(spec: &Spec, variables: &[OsString], context: &Context) -> Result<()> {
    let mut point = placeholders::of_job(spec, &context.pool.path().join("jobs"));
    let artifacts = spec
        .artifacts
        .iter()
        .map(|pattern| fill(pattern.as_ref(), &point, Medium::Text))
        .collect::<Result<Vec<_>, _>>()?;
    point.push(placeholders::port(1));
    let mut texts = match placeholders::fill_command(&spec.command, &point)? {
        Command::Argv(words) => Vec::from_iter(words.into_iter().map(|word| word.0)),
        Command::Shell(text) => vec![text.0],
    };
    texts.extend(spec.setup.as_ref().map(|text| fill(&text.0, &point, Medium::Shell)).transpose()?);
    texts.extend(artifacts);
    for text in variables {
        texts.push(fill(text, &point, Medium::Text)?);
    }
    let open = format!("{{{}", placeholders::OWN_PREFIX);
    for text in texts.iter().map(|text| text.to_string_lossy()) {
        let mut names = text.split(&open).skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
        if let Some(name) = names.find(|name| name.chars().all(|c| c.is_alphanumeric() || c == '_')) {
            let known = Vec::from_iter(point.iter().map(|(key, _)| format!("{{{key}}}"))).join(", ");
            return Err(Failure::usage(format!("{open}{name}}} is not filled in"))
                .hint(format!("there are {known}, each without a $ before it")));
        }
    }
    Ok(())
}

pub fn check_gpus_per_user(context: &Context, needs: &Needs) -> Result<()> {
    let gpus = needs.counted_gpus();
    match context.pool.settings.limits.gpus_per_user.filter(|&most| gpus > most) {
        Some(most) => {
            Err(Failure::usage(format!("the job needs {gpus} GPUs, and the pool allows {most} per user"))
                .hint("ask for less, or ask the pool's owner to raise limits.gpus_per_user"))
        }
        None => Ok(()),
    }
}

/// The time limit that a job gets in this pool, in milliseconds.
pub fn time_limit(context: &Context, asked: Option<Duration>) -> Result<Option<u64>> {
    let limits = &context.pool.settings.limits;
    let refusal = |why| {
        let most = duration::format_exactly(limits.max_time.unwrap_or_default());
        Failure::usage(why).hint(format!(
            "ask for --time {most} or less, and add --resumes for a job that can go on from a checkpoint"
        ))
    };
    asked.map_or(Ok(()), |asked| check_time_limit(&context.pool, asked)).map_err(refusal)?;
    Ok(asked.or(limits.default_time).or(limits.max_time).map(|time| time.as_millis() as u64))
}

/// Refuses the options about a job's stop that could never act.
pub fn check_limits(spec: &Spec) -> Result<()> {
    let has_no_limit = spec.time_limit_ms.is_none();
    check_idle_timeout(spec)?;
    if has_no_limit && spec.resumes > 0 {
        return Err(Failure::usage("--resumes acts at a time limit, and the job has none").hint("add --time"));
    } else if has_no_limit && spec.warning.is_some() && !spec.needs.preemptible {
        return Err(Failure::usage(
            "--signal warns of a time limit or a pre-emption, and the job has neither",
        )
        .hint("add --time or --preemptible"));
    }
    Ok(spec.check_warning()?)
}

pub fn check_idle_timeout(spec: &Spec) -> Result<()> {
    if spec.idle_timeout_ms.is_some_and(|ms| spec.needs.gpus == 0 || ms < 1000) {
        return Err(Failure::usage("--idle-timeout needs a GPU to watch, and a second or more"));
    }
    Ok(())
}

pub fn grace(context: &Context, asked: Option<Duration>) -> Result<Option<u64>> {
    let settings = &context.pool.settings;
    let most = settings.limits.max_grace().max(settings.jobs.kill_grace);
    if let Some(asked) = asked.filter(|asked| *asked > most) {
        let (asked, most) = (duration::format_exactly(asked), duration::format_exactly(most));
        return Err(Failure::usage(format!("a grace period of {asked} is above the pool's limit of {most}"))
            .hint("ask for less, or ask the pool's owner to raise limits.max_grace"));
    }
    Ok(asked.map(|time| time.as_millis() as u64))
}

/// Refuses a command or an environment that is too large for Linux to start a program with.
pub fn check_size(spec: &Spec, environment: &Environment) -> Result<()> {
    const LONGEST_WORD: usize = 127 << 10;
    const MOST_BYTES: usize = 2 << 20;
    let words = match &spec.command {
        Command::Argv(words) => &words[..],
        Command::Shell(text) => std::slice::from_ref(text),
    };
    let values = environment
        .iter()
        .filter(|(name, _)| !variables::ATTACHMENTS.iter().any(|it| name == it))
        .map(|(_, value)| value.len());
    let lengths = Vec::from_iter(words.iter().map(|word| word.0.len()).chain(values));
    let texts = spec.setup.iter().map(|setup| setup.0.len()).chain(spec.artifacts.iter().map(String::len));
    if lengths.iter().any(|&length| length > LONGEST_WORD)
        || lengths.into_iter().chain(texts).chain([spec.job_name.len()]).sum::<usize>() > MOST_BYTES
    {
        return Err(Failure::usage("the command is too long: the limit is 127 KB for each argument, text or variable, and 2 MB for all").hint("put it into a file, and run that"));
    }
    Ok(())
}
