//! `gpudibs ls`

use std::collections::BTreeMap;

use gpudibs_jobs::Status;
use gpudibs_pool::duration::format_elapsed;
use gpudibs_pool::{account, text};
use serde::Serialize;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::{Job, JobList};
use crate::output::{self, style_of};
use crate::table::{Table, cell, styled};
use crate::{notes, select, tend};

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
    /// Another user's jobs
    #[arg(long, value_name = "U")]
    user: Option<String>,
    /// Everyone's jobs
    #[arg(long, conflicts_with = "user")]
    everyone: bool,
}

#[derive(Serialize)]
struct Listing {
    #[serde(flatten)]
    jobs: JobList,
    counts: BTreeMap<Status, usize>,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let user = match &args.user {
        Some(name) => account::name_of(
            account::uid_of(name).ok_or_else(|| Failure::usage(format!("there is no user {name}")))?,
        ),
        None => account::my_name(),
    };
    let user = Some(user.as_str()).filter(|_| !args.everyone);
    let mut jobs = match (args.all, &args.status[..]) {
        (true, _) => select::history(context, user)?,
        (false, []) => select::current(context, user, RECENT)?,
        (false, states) => select::in_states(context, user, states)?,
    };
    tend::before_report(context, &mut jobs)?;
    jobs.retain(|job| args.status.is_empty() || args.status.contains(&job.status()));
    notes::add_to(&context.pool, &mut jobs);

    let mut counts = BTreeMap::new();
    jobs.iter().for_each(|job| *counts.entry(job.status()).or_insert(0) += 1);
    if context.json {
        output::json(&Listing { jobs: JobList::of(&jobs), counts })?;
    } else if jobs.is_empty() {
        output::say("no jobs");
    } else {
        table(&jobs, args.everyone).print()?;
        output::line(
            counts.iter().map(|(status, count)| format!("{count} {status}")).collect::<Vec<_>>().join(", "),
        )?;
    }
    Ok(0)
}

fn table(jobs: &[Job], with_user: bool) -> Table {
    let header: Vec<&str> = ["JOB", "USER", "NAME", "STATE", "WHERE", "TIME", "WHY"]
        .into_iter()
        .filter(|title| with_user || *title != "USER")
        .collect();
    let mut table = Table::new(&header);
    for job in jobs {
        let place = job.state.run().map(|run| {
            if run.gpus.is_empty() { run.host.clone() } else { format!("{}:{}", run.host, run.indices()) }
        });
        let time = if job.is_queued() { Some(job.spec.created_at.age()) } else { job.run_time() };
        let attempt = (job.attempt.id.number > 1).then(|| format!("attempt {}", job.attempt.id.number));
        let why = attempt.into_iter().chain(job.reason()).collect::<Vec<_>>().join(": ");
        let rest = [
            cell(text::clipped(&job.spec.job_name, 28)),
            styled(style_of(job.status()), job.status().word()),
            cell(place.unwrap_or("-".into())),
            cell(time.map_or("-".into(), format_elapsed)),
            cell(why),
        ];
        table.row(
            [cell(job.id().short())]
                .into_iter()
                .chain(with_user.then(|| cell(job.attempt.user())))
                .chain(rest),
        );
    }
    table
}
