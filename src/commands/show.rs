//! `gpudibs show`

use std::net::SocketAddr;
use std::time::Duration;

use gpudibs_client::backend::indices;
use gpudibs_client::failure::Result;
use gpudibs_client::job::{Job, command_line, describe_params, describe_start_estimate, place};
use gpudibs_client::{reasons, select};
use gpudibs_jobs::{Gauge, HostUse, Stream, Usage};
use gpudibs_policy::{gigabytes, memory_size};
use gpudibs_pool::{Timestamp, duration};

use crate::output::{self, FAINT, style_of};
use crate::render::jobs::{advise_after_oom, last_lines_of};
use crate::render::processes;
use crate::render::table::{Table, cell, styled};
use crate::session::Session;

const LAST_LINES: usize = 10;
/// How long the job's host gets to list its processes, without `--processes` and with it.
const BRIEF_PATIENCE: Duration = Duration::from_secs(2);
const HOST_PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// An id, a start of its hex part, a name, or `last`
    job: String,
    /// List a running job's processes with --json too, and wait for a slow host
    #[arg(long)]
    processes: bool,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let mut jobs = [select::one(session, &args.job)?];
    session.recover_before_report(&mut jobs)?;
    session.add_notes_with_starts(&mut jobs);
    let [job] = jobs;
    if select::is_batch_named(&job, &args.job) {
        output::hint(&format!(
            "this is one job of a batch; for all of them: gpudibs ls --batch {}",
            args.job
        ));
    }
    let processes =
        || session.all_processes(&job, if args.processes { HOST_PATIENCE } else { BRIEF_PATIENCE });
    if session.json {
        return output::json(&job.full_object(args.processes.then(processes).transpose()?)).map(|()| 0);
    }
    facts(&job).print()?;
    match processes() {
        Ok(processes) => processes::print(&processes)?,
        Err(failure) => output::warn(format!("its processes are not known: {failure}")),
    }
    if let Some(note) = job.note.as_ref().filter(|note| !note.hosts.is_empty()) {
        output::styled(&format!("\n{FAINT}what each host lacks{FAINT:#}\n"))?;
        reasons::by_host(note.hosts.clone()).iter().try_for_each(|line| output::line(format!("  {line}")))?;
    }
    if job.status().is_failure() {
        last_lines(&job)?;
        advise_after_oom(&[job]);
    }
    Ok(0)
}

fn facts(job: &Job) -> Table {
    let (spec, run, end) = (&job.spec, job.state.run(), job.state.end());
    let when = |time: Timestamp| {
        format!(
            "{}, {} ago",
            gpudibs_client::clock::local(time).strftime("%F %T %Z"),
            duration::format_elapsed(time.age())
        )
    };
    let usage = job.usage().unwrap_or_default();
    let gauge = |gauge: Option<Gauge>, unit: fn(u64) -> String| {
        gauge.map(|Gauge { peak, mean, .. }| {
            format!("peak {}, mean {}", unit(peak), unit(mean.round() as u64))
        })
    };
    let nodes = Some(spec.node_count()).filter(|&nodes| nodes > 1);
    let each_node = nodes.map(|nodes| format!(" on each of {nodes} nodes")).unwrap_or_default();
    let mut table = Table::default();
    table.row([styled(FAINT, "job"), cell(job.id().as_str())]);
    table.row([styled(FAINT, "state"), styled(style_of(job.status()), job.status().word())]);
    let facts = [
        ("why", job.note.as_ref().map(|note| note.why.clone()).or_else(|| job.reason())),
        ("start", job.latest_start().map(describe_start_estimate)),
        (
            "attempt",
            match spec.retries {
                0 => (spec.attempt > 1).then(|| spec.attempt.to_string()),
                retries => Some(format!(
                    "{}, with {} of {retries} automatic retries used",
                    spec.attempt, spec.retries_used
                )),
            },
        ),
        ("resumes", (spec.resumes > 0).then(|| format!("{} of {} used", spec.resumes_used, spec.resumes))),
        ("last attempt", spec.requeued_for.clone()),
        ("pre-emptible", spec.needs.preemptible.then(|| "yes".into())),
        (
            "priority",
            Some(job.standing().0).filter(|&priority| priority != 0).map(|priority| priority.to_string()),
        ),
        ("exit code", end.and_then(|end| end.exit_code).map(|code| code.to_string())),
        ("name", Some(spec.job_name.clone())),
        ("user", Some(job.attempt.user())),
        ("command", Some(command_line(spec)).filter(|line| !line.is_empty())),
        ("key", spec.key.clone()),
        ("batch", spec.batch.as_ref().map(|batch| batch.name.clone())),
        ("parameters", (!spec.params.is_empty()).then(|| describe_params(&spec.params))),
        ("workdir", Some(spec.run_dir().to_string()).filter(|path| !path.is_empty())),
        ("sent to", run.and_then(|run| Some(format!("{}:{}", run.host(), run.unshared.as_ref()?.workdir)))),
        ("snapshot of", spec.snapshot.as_ref().map(|snapshot| snapshot.original.to_string())),
        ("artifacts", (!spec.artifacts.is_empty()).then(|| spec.artifacts.join(" "))),
        ("to harvest", end.and_then(|_| job.outstanding())),
        ("commit", commit(job)),
        ("setup", spec.setup.as_ref().map(ToString::to_string)),
        ("activates", spec.activation.as_ref().map(ToString::to_string)),
        ("where", run.map(place)),
        ("GPUs", run.is_none().then(|| format!("asks for {}{each_node}", spec.needs.gpus))),
        (
            "meets at",
            run.and_then(|run| run.node_runs().first())
                .map(|first| SocketAddr::new(first.interface.address, first.port).to_string()),
        ),
        ("pid", run.filter(|_| end.is_none()).map(|run| run.holder.group.pid.to_string())),
        (
            if spec.attempt > 1 { "queued again" } else { "submitted" },
            Some(format!("{}, from {}", when(spec.created_at), spec.launcher.machine.host_name)),
        ),
        ("started", run.map(|run| when(run.started_at))),
        ("ended", end.map(|end| when(end.finished_at))),
        ("run time", job.run_time().map(duration::format_elapsed)),
        ("time limit", spec.time_limit().map(duration::format)),
        ("signal", spec.warning.as_ref().map(ToString::to_string)),
        ("Slurm job", job.slurm_job_id()),
        ("share", spec.needs.share_mb.map(gigabytes)),
        ("idle timeout", spec.idle_timeout_ms.map(|ms| duration::format(Duration::from_millis(ms)))),
        ("GPU memory", gauge(usage.memory_mb, gigabytes)),
        ("GPU load", gauge(usage.utilization, |load| format!("{load} %"))),
        ("RAM", ram(job, &usage)),
        ("CPU", cpu(job, &usage)),
        ("output", run.map(|_| spec.output_dir(job.attempt.parent()).display().to_string())),
        ("files", Some(job.attempt.dir.path().display().to_string())),
    ];
    for (name, value) in facts {
        if let Some(value) = value {
            table.row([styled(FAINT, name), cell(value)]);
        }
    }
    table
}

/// `peak 12 GB, limit 64 GB`
fn ram(job: &Job, usage: &Usage) -> Option<String> {
    let peak = job.host_use(usage).map(|used| format!("peak {}", memory_size(used.peak_ram_mb)));
    let promised_mb = job.state.run().and_then(|run| run.terms.as_ref()?.memory_mb);
    let limit = promised_mb.or(job.spec.memory_mb()).map(|mb| format!("limit {}", memory_size(mb)));
    peak.into_iter().chain(limit).reduce(|peak, limit| format!("{peak}, {limit}"))
}

/// `3.5 CPUs on average, 7h in all; pinned to 4-7`
fn cpu(job: &Job, usage: &Usage) -> Option<String> {
    let until = job.state.end().map_or(usage.sampled_at, |end| end.finished_at);
    let used = job.host_use(usage).zip(job.state.run()).map(|(HostUse { cpu_seconds, .. }, run)| {
        let mean = cpu_seconds / until.since(run.started_at).as_secs_f64().max(0.001);
        let time = Duration::try_from_secs_f64(cpu_seconds).unwrap_or_default();
        format!("{mean:.1} CPUs on average, {} in all", duration::format(time))
    });
    let pinned = job.state.run().and_then(|run| run.terms.as_ref()).filter(|terms| !terms.cpus.is_empty());
    let pinned =
        pinned.map(|terms| format!("pinned to {}", indices(terms.cpus.iter().map(|&cpu| cpu as u32))));
    let given = pinned.or(job.spec.cpus().map(|cpus| format!("asks for {cpus}")));
    used.into_iter().chain(given).reduce(|used, given| format!("{used}; {given}"))
}

fn commit(job: &Job) -> Option<String> {
    let (submitted, code) = (job.spec.git_commit.as_ref()?, job.code());
    let Some(commit) = code.commit else {
        return Some(format!("{submitted} at its submit; a job runs what is checked out when it starts"));
    };
    let dirty = if code.is_dirty == Some(true) { ", with uncommitted changes" } else { "" };
    Some(match code.has_changed {
        false => format!("{commit}{dirty}"),
        true if commit == *submitted => format!("{commit}{dirty}; files had changed since the submit"),
        true => format!("{commit}{dirty}; it had changed since the submit, from {submitted}"),
    })
}

fn last_lines(job: &Job) -> Result<()> {
    let rank = job.state.end().and_then(|end| end.node);
    let (folder, of_node) = (
        job.attempt.of_rank(rank.unwrap_or(0))?,
        rank.map(|rank| format!(" of node {rank}")).unwrap_or_default(),
    );
    let tails = [Stream::Stderr, Stream::Stdout].map(|stream| (stream, folder.tail(stream)));
    let Some((stream, tail)) = tails.iter().find(|(_, tail)| !tail.trim_ascii().is_empty()) else {
        return Ok(());
    };
    output::styled(&format!("\n{FAINT}the end of {}{of_node}{FAINT:#}\n", stream.file()))?;
    last_lines_of(tail, LAST_LINES).iter().try_for_each(|line| output::line(format!("  {line}")))
}
