//! Jobs in tables and lists, the same in every command.

use gpudibs_client::failure::Result;
use gpudibs_client::job::{Job, describe_params, place, short_place};
use gpudibs_jobs::{End, Launcher, Node};
use gpudibs_pool::duration::format_elapsed;
use gpudibs_pool::text::{self, quote};
use gpudibs_pool::{Timestamp, hosts};

use super::table::{Cell, cell, styled};
use crate::output::{self, style_of};

pub const LONGEST_NAME: usize = 28;

/// Its id, user, name, parameters, state, place, time and reason.
pub fn job_row(job: &Job) -> [Cell; 8] {
    let place = job.state.run().map(|run| {
        let indices = |node: &Node| Vec::from_iter(node.gpus.iter().map(|gpu| gpu.index));
        let alike = run.nodes().chunk_by(|a, b| indices(a) == indices(b));
        let places = alike.map(|nodes| {
            short_place(
                &hosts::fold(nodes.iter().map(|node| node.host.as_str())).join(","),
                indices(&nodes[0]),
            )
        });
        Vec::from_iter(places).join(" ")
    });
    let time = if job.is_queued() { Some(job.spec.created_at.age()) } else { job.run_time() };
    let attempt = (job.attempt.id.number > 1).then(|| format!("attempt {}", job.attempt.id.number));
    let start = job
        .latest_start()
        .map(|time| format!("likely within {}", format_elapsed(time.since(Timestamp::now()))));
    let reason = start.into_iter().chain(job.reason()).reduce(|start, reason| format!("{start}; {reason}"));
    let why = attempt.into_iter().chain(reason).reduce(|attempt, reason| format!("{attempt}: {reason}"));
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
    let is_gpu_oom = |job: &&Job| job.attempt.is_mine() && job.state.end().is_some_and(End::is_gpu_oom);
    let failed = Vec::from_iter(jobs.iter().filter(is_gpu_oom).filter(|job| job.spec.slurm.is_none()));
    let cards = failed.iter().filter_map(|job| job.state.run()).flat_map(|run| run.all_gpus());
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

/// Prints ids, or the same object as [`JobList`], a job at a time.
pub struct JobStream {
    /// What goes before the next job object.
    separator: Option<&'static str>,
}

impl JobStream {
    pub fn open(json: bool) -> Result<JobStream> {
        if json {
            output::json_piece("{\"jobs\": [")?;
        }
        Ok(JobStream { separator: json.then_some("") })
    }

    pub fn push(&mut self, job: &Job) -> Result<()> {
        match &mut self.separator {
            Some(separator) => output::json_between(std::mem::replace(separator, ",\n"), &job.object(), ""),
            None => output::line(job.id().as_str()),
        }
    }

    pub fn close(self) -> Result<()> {
        self.separator.map_or(Ok(()), |_| output::json_piece("]}\n"))
    }
}

/// The end of a log as lines to show. Of one that a progress bar has rewritten, only the last state is kept.
pub fn last_lines_of(tail: &[u8], most: usize) -> Vec<String> {
    let tail = anstream::adapter::strip_str(&String::from_utf8_lossy(tail)).to_string();
    let lines: Vec<&str> =
        tail.trim_end().lines().filter_map(|line| line.trim_end_matches('\r').rsplit('\r').next()).collect();
    lines[lines.len().saturating_sub(most)..].iter().map(|line| text::printable(line)).collect()
}

/// Says what has become of a job that was just submitted.
pub fn announce(job: &Job) {
    output::say(announcement(job));
}

pub fn announcement(job: &Job) -> String {
    match (job.state.run(), &job.note) {
        _ if job.spec.key.is_some() && job.spec.launcher != Launcher::myself() => {
            format!("a job has that key already: {}", job.summary())
        }
        (Some(run), _) => format!("started on {}", place(run)),
        (None, Some(note)) => format!("queued: {}", note.why),
        (None, None) => job.summary(),
    }
}
