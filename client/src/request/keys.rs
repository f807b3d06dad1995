//! Each option of a job by its name, for text that is no command line, such as a job file.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use gpudibs_policy::{InvalidValue, Strategy};
use gpudibs_pool::duration;

use self::Setter::{Flag, Many, One};
use super::gpu_options::parse_gigabytes;
use super::job_request::JobRequest;

pub enum Setter {
    Flag(fn(&mut JobRequest)),
    One(fn(&mut JobRequest, &str) -> Result<(), InvalidValue>),
    /// It may be given several times.
    Many(fn(&mut JobRequest, &str) -> Result<(), InvalidValue>),
}

/// By the long names that they have on the command line.
pub const OPTIONS: &[(&str, Setter)] = &[
    ("cmd", One(|job, text| set(&mut job.cmd, text))),
    ("name", One(|job, text| set(&mut job.name, text))),
    ("workdir", One(|job, text| set(&mut job.workdir, text))),
    ("at", One(|job, text| set(&mut job.at, text))),
    ("on-end", One(|job, text| set(&mut job.on_end, text))),
    ("profile", One(|job, text| set(&mut job.defaults.profile, not_empty(text)?))),
    ("no-defaults", Flag(|job| job.defaults.are_ignored = true)),
    ("gpus", One(|job, text| set(&mut job.gpus.gpus, text))),
    ("gpu-model", One(|job, text| set(&mut job.gpus.gpu_model, text))),
    ("vendor", One(|job, text| parse(&mut job.gpus.vendor, text))),
    ("arch", One(|job, text| parse(&mut job.gpus.arch, text))),
    ("min-compute", One(|job, text| parse(&mut job.gpus.min_compute, text))),
    ("min-cuda", One(|job, text| parse(&mut job.gpus.min_cuda, text))),
    ("partition", One(|job, text| set(&mut job.resources.partition, text))),
    ("qos", One(|job, text| set(&mut job.resources.qos, text))),
    ("account", One(|job, text| set(&mut job.resources.account, text))),
    ("cpus", One(|job, text| set(&mut job.resources.cpus, text))),
    ("mem", One(|job, text| set(&mut job.resources.mem, text))),
    ("nodes", One(|job, text| set(&mut job.resources.nodes, text))),
    ("total-gpus", One(|job, text| set(&mut job.resources.total_gpus, text))),
    ("sbatch-template", One(|job, text| set(&mut job.resources.sbatch_template, not_empty(text)?))),
    ("on-batch-end", One(|job, text| set(&mut job.batch.on_batch_end, text))),
    ("conda", One(|job, text| set(&mut job.environment.conda, text))),
    ("venv", One(|job, text| set(&mut job.environment.venv, not_empty(text)?))),
    ("conda-activate", One(|job, text| set(&mut job.environment.conda_activate, text))),
    ("setup", One(|job, text| set(&mut job.environment.setup, text))),
    ("artifact", Many(|job, text| push(&mut job.artifact, text))),
    ("require", Many(|job, text| push(&mut job.require, not_empty(text)?))),
    ("after-ok", Many(|job, text| push(&mut job.after_ok, text))),
    ("after-any", Many(|job, text| push(&mut job.after_any, text))),
    ("host", Many(|job, text| push(&mut job.gpus.host, text))),
    ("exclude-host", Many(|job, text| push(&mut job.gpus.exclude_host, text))),
    ("sbatch-option", Many(|job, text| push(&mut job.resources.sbatch_option, text))),
    ("sweep", Many(|job, text| push(&mut job.sweep.sweep, text))),
    ("each", Many(|job, text| push(&mut job.sweep.each, text))),
    ("table", Many(|job, text| push(&mut job.sweep.table, not_empty(text)?))),
    ("env", Many(|job, text| push(&mut job.environment.env, text))),
    ("snapshot", Flag(|job| job.snapshot = true)),
    ("preemptible", Flag(|job| job.resources.preemptible = Some(true))),
    ("no-preemptible", Flag(|job| job.resources.preemptible = Some(false))),
    ("hold", Flag(|job| job.hold = true)),
    ("sync", Flag(|job| job.gpus.sync = true)),
    ("allow-proc", Flag(|job| job.gpus.allow_proc = true)),
    ("clean-env", Flag(|job| job.environment.clean_env = true)),
    ("time", One(|job, text| set(&mut job.time, duration::parse_positive(text)?))),
    ("idle-timeout", One(|job, text| set(&mut job.idle_timeout, duration::parse_positive(text)?))),
    ("grace", One(|job, text| set(&mut job.grace, duration::parse(text)?))),
    ("signal", One(|job, text| parse(&mut job.signal, text))),
    ("resumes", One(|job, text| number(text, 0..=1000).map(|number| job.resumes = number))),
    ("strategy", One(|job, text| set(&mut job.gpus.strategy, text.parse::<Strategy>()?))),
    ("max-util", One(|job, text| set(&mut job.gpus.max_util, number(text, 0..=100u64)?))),
    ("max-running", One(|job, text| set(&mut job.batch.max_running, number(text, 1..=u32::MAX)?))),
    ("priority", One(|job, text| number(text, i32::MIN..=i32::MAX).map(|number| job.priority = number))),
    ("retries", One(|job, text| number(text, 0..=1000).map(|number| job.retries = number))),
    (
        "gpu-ids",
        Many(|job, list| {
            list.split(',').try_for_each(|text| push(&mut job.gpus.gpu_ids, number(text, 0..=u32::MAX)?))
        }),
    ),
    ("batch", One(|job, text| set(&mut job.batch.batch, not_empty(text)?))),
    ("venv-activate", One(|job, text| set(&mut job.environment.venv, not_empty(text)?))),
    ("min-free-mem-gb", One(|job, text| set(&mut job.gpus.min_free_mem_mb, parse_gigabytes(text)?))),
    ("share", One(|job, text| set(&mut job.gpus.share_mb, parse_gigabytes(text)?))),
];

fn set<T>(field: &mut Option<T>, value: impl Into<T>) -> Result<(), InvalidValue> {
    *field = Some(value.into());
    Ok(())
}

fn parse<T: FromStr<Err = InvalidValue>>(field: &mut Option<T>, text: &str) -> Result<(), InvalidValue> {
    set(field, text.parse::<T>()?)
}

fn push<T>(list: &mut Vec<T>, value: impl Into<T>) -> Result<(), InvalidValue> {
    list.push(value.into());
    Ok(())
}

fn number<T: FromStr + PartialOrd + Display>(
    text: &str,
    range: RangeInclusive<T>,
) -> Result<T, InvalidValue> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("give a whole number from {} to {}", range.start(), range.end()).into())
}

fn not_empty(text: &str) -> Result<&str, InvalidValue> {
    if text.is_empty() { Err("a value is required".into()) } else { Ok(text) }
}
