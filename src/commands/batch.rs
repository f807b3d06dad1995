//! `gpudibs batch`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpudibs_client::batch::{
    BatchForecast, BatchOutcome, BatchPlan, ForecastJob, Progress, Prospect, Submitter,
};
use gpudibs_client::defaults::OptionOrigin;
use gpudibs_client::failure::{Failure, Kind, Result};
use gpudibs_client::job::{describe_params, short_place};
use gpudibs_policy::count;
use gpudibs_pool::text;
use indicatif::ProgressBar;
use schemars::JsonSchema;
use serde::Serialize;

use super::dry_run::tell_origins;
use crate::options::{BatchArgs, read_jobs};
use crate::render::jobs::JobStream;
use crate::render::table::{Table, cell};
use crate::session::Session;
use crate::{interrupt, output};

const LOOK: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file of jobs, a file with a command on each line, or - for standard input
    file: PathBuf,
    /// Only validate the file; no host is asked
    #[arg(long, conflicts_with_all = ["dry_run", "watch"])]
    check: bool,
    /// Show what would go where, and submit nothing
    #[arg(long, conflicts_with = "watch")]
    dry_run: bool,
    /// Submit at most N jobs now, and leave the rest for the next run
    #[arg(long, value_name = "N")]
    max_launch: Option<usize>,
    /// Stay, and submit what is added to the file, until Ctrl-C
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    batch: BatchArgs,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let most = args.max_launch.unwrap_or(usize::MAX);
    session.warn_of_logout();
    match (args.watch, args.file == Path::new("-")) {
        (true, true) => Err(Failure::usage("--watch needs a file, not standard input")),
        (true, false) if session.json => {
            Err(Failure::usage("--watch never ends, so it cannot print one JSON object"))
        }
        (true, false) => watch(session, args, most),
        (false, _) => run_once(session, args, &read_jobs(&args.file)?, most).map(|_| 0),
    }
}

/// Returns how many jobs were submitted.
fn run_once(session: &Session, args: &Args, source: &str, most: usize) -> Result<usize> {
    let path = Some(args.file.as_path()).filter(|file| *file != Path::new("-"));
    let plan = BatchPlan::of_job_file(session, source, path, args.batch.clone().into())?;
    if args.dry_run {
        return dry_run(session, plan, most, &[]).map(|()| 0);
    } else if !args.check {
        return submit(session, plan, most);
    }
    let submitter = Submitter::check(session, plan)?;
    let (jobs, new) = (submitter.job_count(), submitter.pending().len());
    match session.json {
        true => output::json(&CheckObject { ok: true, job_count: jobs, new_count: new }),
        false => output::line(format!("the file is sound: {}, {new} to be submitted", count(jobs, "job"))),
    }
    .map(|()| 0)
}

/// Prints the id of each job as it is accepted, and returns how many they were.
pub fn submit(session: &Session, plan: BatchPlan, most: usize) -> Result<usize> {
    let name = plan.name.clone();
    let submitter = Submitter::check(session, plan)?;
    let (all, mut bar, mut stream) = (submitter.job_count(), ProgressBar::hidden(), None);
    let BatchOutcome { submitted, deferrals, failure } =
        submitter.submit(most, |progress| match progress {
            Progress::Begun(jobs) => {
                (stream, bar) = (JobStream::open(session.json).ok(), output::progress("submitting", jobs))
            }
            Progress::Accepted(job) | Progress::Found(job) => {
                bar.inc(1);
                // Whoever reads the ids may stop, and the rest of the jobs are still wanted.
                let _ = output::above(&bar, || stream.as_mut().map(|stream| stream.push(job)));
            }
        })?;
    bar.finish_and_clear();
    stream.map(JobStream::close);

    output::say(format!("submitted {}", describe(submitted, all, &name)));
    if let Some(why) = deferrals.first() {
        output::say(format!(
            "  the pool keeps {}, to be sent as room comes: {why}",
            count(deferrals.len(), "job")
        ));
    }
    failure.map_or(Ok(()), Err)?;
    if submitted > 0 {
        output::say(format!(
            "  follow it: gpudibs ls --batch {}",
            String::from_utf8_lossy(&text::quote(&name))
        ));
    }
    Ok(submitted)
}

pub fn dry_run(session: &Session, plan: BatchPlan, most: usize, origins: &[OptionOrigin]) -> Result<()> {
    tell_origins(origins);
    let name = plan.name.clone();
    let submitter = Submitter::check(session, plan)?;
    let (all, BatchForecast { jobs, withdrawn }) = (submitter.job_count(), submitter.dry_run(most)?);
    withdrawn
        .iter()
        .for_each(|job| output::say(format!("would withdraw {}: it is no longer in the file", job.label())));
    if session.json {
        return output::json(&BatchDryRunObject {
            dry_run: true,
            batch: &name,
            jobs: jobs.iter().map(object).collect(),
            options: origins,
        });
    }
    let mut table = Table::new(&["NAME", "WHERE", "PARAMETERS", "COMMAND"]);
    for job in &jobs {
        let place = match &job.prospect {
            Prospect::Starts((host, gpus)) => short_place(host, gpus.iter().copied()),
            Prospect::Queues => "queue".into(),
            Prospect::Skipped => "skipped".into(),
        };
        let name = format!("{}{}", job.job_name, if job.replaces { " (changed)" } else { "" });
        table.row([cell(name), cell(place), cell(describe_params(&job.params)), cell(&job.command)]);
    }
    table.print()?;
    output::say(format!("would submit {}", describe(jobs.len(), all, &name)));
    Ok(())
}

/// What `batch --check` prints.
#[derive(Serialize, JsonSchema)]
pub struct CheckObject {
    ok: bool,
    job_count: usize,
    /// How many of them are yet to be submitted.
    new_count: usize,
}

/// What `--dry-run` prints for a sweep or a job file.
#[derive(Serialize, JsonSchema)]
pub struct BatchDryRunObject<'a> {
    dry_run: bool,
    batch: &'a str,
    jobs: Vec<ForecastObject<'a>>,
    /// For a sweep: where each value came from.
    options: &'a [OptionOrigin],
}

#[derive(Serialize, JsonSchema)]
struct ForecastObject<'a> {
    job_name: &'a str,
    command: &'a str,
    params: BTreeMap<String, String>,
    /// Null if it would queue.
    host: Option<&'a String>,
    gpu_indices: Option<&'a Vec<u32>>,
    /// It would replace a waiting job, which no longer matches the file.
    replaces: bool,
    would_skip: bool,
}

fn object(job: &ForecastJob) -> ForecastObject<'_> {
    let (host, gpu_indices) = match &job.prospect {
        Prospect::Starts((host, gpus)) => (Some(host), Some(gpus)),
        Prospect::Queues | Prospect::Skipped => (None, None),
    };
    ForecastObject {
        job_name: &job.job_name,
        command: &job.command,
        params: job.params.iter().cloned().collect(),
        host,
        gpu_indices,
        replaces: job.replaces,
        would_skip: job.prospect == Prospect::Skipped,
    }
}

/// `3 jobs to the batch train; the other 2 are submitted already, or left for later`
fn describe(these: usize, all: usize, batch: &str) -> String {
    let others = (all > these)
        .then(|| format!("; the other {} are submitted already, or left for later", all - these));
    format!("{} to the batch {batch}{}", count(these, "job"), others.unwrap_or_default())
}

/// A text counts only once two looks in a row agree, so an editor may take its time to save.
fn watch(session: &Session, args: &Args, mut left: usize) -> Result<u8> {
    /// How many polls pass before a failed submit is tried again, since the hosts may have come back.
    const RETRY: u32 = 60;
    let read = || text::read_exactly(&args.file);
    let (mut seen, mut handled, mut rest) = (Some(read().map_err(Failure::as_usage)?), None, 0);
    interrupt::catch();
    output::say(format!("watching {}; Ctrl-C stops that, and leaves the jobs", args.file.display()));
    while !interrupt::is_pressed() && left > 0 {
        std::thread::sleep(LOOK);
        let (now, before) = (read().ok(), seen.take());
        rest = u32::saturating_sub(rest, 1);
        if let Some(source) = now.as_ref().filter(|_| now == before && (now != handled || rest == 1)) {
            (handled, rest) = (now.clone(), 0);
            match Session::open(session.pool.path(), false)
                .and_then(|session| run_once(&session, args, source, left))
            {
                Ok(done) => left = left.saturating_sub(done),
                Err(failure) => {
                    output::report(&failure);
                    rest = if failure.kind == Kind::Usage { 0 } else { RETRY };
                }
            }
        }
        seen = now;
    }
    Ok(0)
}
