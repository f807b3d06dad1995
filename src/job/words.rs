//! How a job is put into words, the same in every command.

use gpudibs_jobs::{Command, Run, Spec, Status};
use gpudibs_policy::gigabytes;
use gpudibs_pool::duration::format_elapsed;
use gpudibs_pool::text::quote;
use gpudibs_pool::{OsText, hosts, text};

use super::Job;
use crate::output::{self, style_of};
use crate::table::{Cell, cell, styled};

pub const LONGEST_NAME: usize = 28;

/// The command as one could type it.
pub fn command_line(spec: &Spec) -> String {
    let quoted = |word: &OsText| {
        Some(word.to_string())
            .filter(|word| gpudibs_jobs::placeholders::is_inert(word))
            .unwrap_or_else(|| String::from_utf8_lossy(&quote(&word.0)).into())
    };
    match &spec.command {
        Command::Argv(words) => words.iter().map(quoted).collect::<Vec<_>>().join(" "),
        Command::Shell(text) => text.to_string(),
    }
}

/// `gpu03:0,1`
pub fn short_place(host: &str, indices: impl IntoIterator<Item = u32>) -> String {
    let indices: Vec<String> = indices.into_iter().map(|index| index.to_string()).collect();
    if indices.is_empty() { host.into() } else { format!("{host}:{}", indices.join(",")) }
}

/// `lr=0.1 seed=2`
pub fn describe_params<K: AsRef<str>, V: AsRef<str>>(point: &[(K, V)]) -> String {
    point
        .iter()
        .map(|(key, value)| format!("{}={}", key.as_ref(), value.as_ref()))
        .collect::<Vec<_>>()
        .join(" ")
}

/// `gpu03, GPU 1 (A40, 45 GB free)`
pub fn place(run: &Run) -> String {
    describe_place(
        &run.nodes().join(" "),
        run.gpus.iter().map(|gpu| (gpu.index, gpu.model.as_str(), gpu.memory_free_mb)),
    )
}

pub fn describe_place<'a>(host: &str, gpus: impl Iterator<Item = (u32, &'a str, Option<u64>)>) -> String {
    let (indices, (mut models, free)): (Vec<_>, (Vec<_>, Vec<_>)) =
        gpus.map(|(index, model, free)| (index.to_string(), (model, free))).unzip();
    models.dedup();
    let free =
        free.into_iter().flatten().min().map(|mb| format!(", {} free", gigabytes(mb))).unwrap_or_default();
    match indices.len() {
        0 => format!("{host}, without a GPU"),
        // Slurm gives cards whether or not they can be probed.
        number if models == ["GPU"] && free.is_empty() => {
            format!("{host}, GPU{} {}", if number > 1 { "s" } else { "" }, indices.join(","))
        }
        1 => format!("{host}, GPU {} ({}{free})", indices[0], models[0]),
        _ => format!("{host}, GPUs {} ({}{free} each)", indices.join(","), models.join(", ")),
    }
}

/// Its id, user, name, parameters, state, place, time and reason.
pub fn job_row(job: &Job) -> [Cell; 8] {
    let place = job.state.run().map(|run| {
        short_place(
            &hosts::fold(run.nodes().iter().map(String::as_str)).join(","),
            run.gpus.iter().map(|gpu| gpu.index),
        )
    });
    let time = if job.is_queued() { Some(job.spec.created_at.age()) } else { job.run_time() };
    let attempt = (job.attempt.id.number > 1).then(|| format!("attempt {}", job.attempt.id.number));
    let why =
        attempt.into_iter().chain(job.reason()).reduce(|attempt, reason| format!("{attempt}: {reason}"));
    let changed = job.code().has_changed.then(|| "its code had changed since the submit".into());
    [
        cell(job.id().short()),
        cell(job.attempt.user()),
        cell(text::clipped(&job.spec.job_name, LONGEST_NAME)),
        cell(describe_params(&job.spec.params)),
        styled(style_of(job.status()), job.status().word()),
        cell(place.unwrap_or("-".into())),
        cell(time.map_or("-".into(), format_elapsed)),
        cell(Vec::from_iter(why.into_iter().chain(changed)).join("; ")),
    ]
}

/// Says how to try again on larger cards, if any of these jobs has run out of a card's memory.
pub fn advise_after_oom(jobs: &[Job]) {
    let is_gpu_oom = |job: &&Job| {
        job.status() == Status::Oom
            && job.attempt.is_mine()
            && job.reason().is_some_and(|why| !why.starts_with("killed by"))
    };
    let failed = Vec::from_iter(jobs.iter().filter(is_gpu_oom).filter(|job| job.spec.slurm.is_none()));
    let cards = failed.iter().filter_map(|job| job.state.run()).flat_map(|run| &run.gpus);
    let Some(largest_mb) = cards.filter_map(|gpu| gpu.memory_total_mb).max() else { return };
    let which = match &failed[0].spec.batch {
        Some(batch) if failed.len() > 1 => {
            format!("--batch {} --status oom", String::from_utf8_lossy(&quote(&batch.name)))
        }
        _ => Vec::from_iter(failed.iter().map(|job| job.id().short())).join(" "),
    };
    output::hint(&format!(
        "for a larger card: gpudibs retry {which} --min-free-mem-gb {}",
        largest_mb.div_ceil(1024) + 1
    ));
}
