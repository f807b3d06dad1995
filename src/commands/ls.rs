//! `gpudibs ls`

use std::collections::BTreeMap;

use gpudibs_client::failure::{Failure, Result};
use gpudibs_client::job::{Job, JobList, count_by_status};
use gpudibs_client::select;
use gpudibs_client::tally::Tally;
use gpudibs_jobs::{Batch, JobId, Status};
use gpudibs_policy::count;
use gpudibs_pool::duration::format_elapsed;
use gpudibs_pool::{Timestamp, account, text};
use schemars::JsonSchema;
use serde::Serialize;

use crate::output::{self, FAINT, style_of};
use crate::render::jobs::{LONGEST_NAME, advise_after_oom, job_row};
use crate::render::table::{Cell, Table, cell, styled};
use crate::session::Session;

/// How many of a user's finished jobs are shown without `--all`.
const RECENT: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// The whole history, not only unfinished jobs and the 20 that ended last
    #[arg(short, long)]
    all: bool,
    /// Only jobs in these states, from the whole history
    #[arg(long, value_name = "S[,S]", value_delimiter = ',')]
    status: Vec<Status>,
    /// Each job of the newest batch of this name, with its parameters
    #[arg(long, value_name = "B", conflicts_with = "everyone")]
    batch: Option<String>,
    /// Another user's jobs
    #[arg(long, value_name = "U")]
    user: Option<String>,
    /// Everyone's jobs
    #[arg(long, conflicts_with = "user")]
    everyone: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Listing {
    #[serde(flatten)]
    jobs: JobList,
    counts: BTreeMap<Status, usize>,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let user = match &args.user {
        Some(name) => account::name_of(account::uid_of(name).ok_or_else(|| {
            Failure::usage(format!("there is no user {name}")).hint("--everyone lists all users' jobs")
        })?),
        None => account::my_name(),
    };
    let only = Some(user.as_str()).filter(|_| !args.everyone);
    let mut jobs = match (&args.batch, args.all, &args.status[..]) {
        (Some(name), ..) => select::batch_named(session, &user, name)?,
        (None, true, _) => select::history(session, only)?,
        (None, false, []) => select::current(session, only, RECENT)?,
        (None, false, states) => select::in_states(session, only, states)?,
    };
    session.recover_before_report(&mut jobs)?;
    // A submit that was refused has said so, and printed no id.
    jobs.retain(|job| args.all || session.json || !args.status.is_empty() || !job.is_withdrawn());
    jobs.retain(|job| args.status.is_empty() || args.status.contains(&job.status()));
    let folds = args.batch.is_none() && args.status.is_empty() && !session.json;
    let batches = if folds { fold(session, &mut jobs) } else { Vec::new() };
    session.add_notes_with_starts(&mut jobs);

    let mut counts = count_by_status(&jobs);
    for (status, count) in batches.iter().flat_map(|batch| &batch.tally.counts) {
        *counts.entry(*status).or_default() += count;
    }
    if session.json {
        output::json(&Listing { jobs: JobList::of(&jobs), counts })?;
    } else if counts.is_empty() {
        output::say("no jobs");
    } else {
        table(&jobs, &batches, args.everyone).print()?;
        output::line(Status::tally(&counts))?;
        args.batch.iter().for_each(|_| advise_after_oom(&jobs));
    }
    Ok(0)
}

/// A batch, as one row.
struct Folded {
    user: String,
    name: String,
    /// One of its jobs.
    job: JobId,
    tally: Tally,
}

/// Takes out the jobs that are in batches, and sums up each of those batches whole.
fn fold(session: &Session, jobs: &mut Vec<Job>) -> Vec<Folded> {
    let batch_of = |job: &Job| Some((job.attempt.user(), job.spec.batch.as_ref()?.id.clone()));
    let mut members: BTreeMap<_, Vec<&Job>> = BTreeMap::new();
    jobs.iter()
        .filter_map(|job| Some((batch_of(job)?, job)))
        .for_each(|(key, job)| members.entry(key).or_default().push(job));
    let mut batches = BTreeMap::new();
    for ((user, id), known) in members {
        let Ok(Some(batch)) = Batch::open(&session.pool, &user, &id) else { continue };
        match Tally::of(session, &batch, &user, &known) {
            Ok(tally) => {
                let (name, job) = (batch.about.name, known[0].id().clone());
                batches.insert((user.clone(), id), Folded { user, name, job, tally });
            }
            Err(failure) => output::warn(failure.message),
        }
    }
    jobs.retain(|job| batch_of(job).is_none_or(|key| !batches.contains_key(&key)));
    batches.into_values().filter(|batch| !batch.tally.counts.is_empty()).collect()
}

fn table(jobs: &[Job], batches: &[Folded], with_user: bool) -> Table {
    let with_params = jobs.iter().any(|job| !job.spec.params.is_empty());
    let shown = [true, with_user, true, with_params, true, true, true, true];
    fn pick<T>(cells: [T; 8], shown: [bool; 8]) -> Vec<T> {
        cells.into_iter().zip(shown).filter(|(_, is_shown)| *is_shown).map(|(cell, _)| cell).collect()
    }
    let mut rows: Vec<_> = jobs.iter().map(|job| (job.spec.submitted_at, job_row(job))).collect();
    rows.extend(batches.iter().map(|batch| (batch.tally.submitted_at, batch_row(batch, batches))));
    rows.sort_by_key(|(submitted_at, _)| *submitted_at);
    let mut table =
        Table::new(&pick(["JOB", "USER", "NAME", "PARAMETERS", "STATE", "WHERE", "TIME", "WHY"], shown));
    rows.into_iter().for_each(|(_, cells)| table.row(pick(cells, shown)));
    table
}

fn batch_row(Folded { user, name, job, tally }: &Folded, all: &[Folded]) -> [Cell; 8] {
    let (counts, status) = (&tally.counts, tally.status());
    let takes_name = |other: &Folded| {
        (&other.user, &other.name) == (user, name) && other.tally.submitted_at > tally.submitted_at
    };
    let other_name = all.iter().any(takes_name).then(|| format!("; name it with --batch {}", job.short()));
    [
        styled(FAINT, "batch"),
        cell(user),
        cell(text::clipped(name, LONGEST_NAME)),
        cell(""),
        styled(style_of(status), status.word()),
        cell(count(counts.values().sum(), "job")),
        cell(format_elapsed(tally.ended_at.unwrap_or_else(Timestamp::now).since(tally.submitted_at))),
        cell(Status::tally(counts) + &other_name.unwrap_or_default()),
    ]
}
