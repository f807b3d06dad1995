//! How a job is put into words, the same in every command.

use gpudibs_jobs::{Command, Node, Run, Spec, Wait};
use gpudibs_policy::gigabytes;
use gpudibs_pool::text::quote;
use gpudibs_pool::{OsText, Timestamp, duration};

use crate::clock;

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

/// `gpu03, GPU 1 (A40, 45 GB free)`, for each node.
pub fn place(run: &Run) -> String {
    let of_node = |node: &Node| {
        describe_place(
            &node.host,
            node.gpus.iter().map(|gpu| (gpu.index, gpu.model.as_str(), gpu.memory_free_mb)),
        )
    };
    Vec::from_iter(run.nodes().iter().map(of_node)).join("; ")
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

/// Why a job that has just been submitted does not start.
pub fn describe_wait(wait: &Wait) -> String {
    match wait {
        Wait::OnHold => "it is on hold".into(),
        Wait::Dependencies { first, .. } => {
            format!("it depends on {} {}", first.job.name(), first.job.short())
        }
        Wait::DependencyList(length) => format!("it depends on {length} jobs, of which some have yet to end"),
        Wait::NotBefore(time) => format!("it starts no earlier than {}", clock::moment(*time)),
        Wait::MaxRunning(most) => format!("its batch runs at most {most} at once"),
        Wait::GpuLimit(limit) => limit.to_string(),
    }
}

pub fn describe_wait_for_victims(host: &str) -> String {
    format!("it starts on {host} as soon as pre-emptible jobs there have given way")
}

/// `likely to start by Sat 2026-12-26 09:00 CET, in 2h10m`
pub fn describe_start_estimate(latest: Timestamp) -> String {
    format!(
        "likely to start by {}, in {}",
        clock::moment(latest),
        duration::format_elapsed(latest.since(Timestamp::now()))
    )
}
