//! `gpudibs logs`

use std::io::IsTerminal;

use gpudibs_client::failure::{Failure, Result};
use gpudibs_client::follow::Follower;
use gpudibs_client::job::{Job, describe_params};
use gpudibs_client::logs::{Logs, Nodes, View};
use gpudibs_client::select;
use gpudibs_jobs::{Attempt, State, files};
use gpudibs_pool::{account, text};

use crate::output;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// An id, a start of its hex part, a name, or `last`
    #[arg(required_unless_present = "batch")]
    job: Option<String>,
    /// The jobs of your newest batch of this name, each line after its job's hex part and values
    #[arg(long, value_name = "B", conflicts_with_all = ["job", "attempt"])]
    batch: Option<String>,
    /// Both streams on standard output, in the order in which they were written
    #[arg(long)]
    merge: bool,
    /// Keep printing until the job ends, through its wait and its retries
    #[arg(short, long)]
    follow: bool,
    /// Only the last N lines of each stream
    #[arg(short = 'n', long, alias = "tail", value_name = "N")]
    lines: Option<u64>,
    /// That attempt, not the last
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
    /// Of a job across hosts: the node with this rank, or `all` with each line after its rank [default: 0]
    #[arg(long, value_name = "N|all")]
    node: Option<Nodes>,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    if session.json {
        return Err(Failure::usage("logs are printed as they are, not as JSON")
            .hint("`gpudibs show --json` gives their paths"));
    }
    let (word, view) = (
        args.job.as_deref().unwrap_or_default(),
        View {
            lines: args.lines,
            merges: args.merge,
            nodes: args.node.unwrap_or(Nodes::One(0)),
            ..output::log_view()
        },
    );
    if let Some(name) =
        args.batch.as_deref().or(word.strip_prefix(select::BATCH_PREFIX).filter(|_| args.attempt.is_none()))
    {
        return of_batch(session, name, &view, args.follow).map(|()| 0);
    }
    let mut job = select::one(session, word)?;
    if !job.attempt.is_mine() && job.attempt.dir.open_file(files::SPEC).is_err() {
        return Err(Failure::failed(format!(
            "the logs of {} are private to {}",
            job.label(),
            job.attempt.user()
        )));
    }
    if let Some(number) = args.attempt {
        let attempt = Attempt::open(&session.pool.jobs()?, &job.id().attempt(number))?
            .filter(|attempt| attempt.user() == job.attempt.user());
        let missing = || {
            Failure::usage(format!(
                "job {} has no attempt {number}; its last is {}",
                job.label(),
                job.attempt.id.number
            ))
        };
        job = Job::of(attempt.ok_or_else(missing)?)?;
    }
    check_node(&job, args.node)?;
    if !job.is_finished() && args.attempt.is_none() {
        session.recover_before_report(std::slice::from_mut(&mut job))?;
    }
    // Unless it is a terminal, standard error is the job's alone once the job has output.
    let is_on_terminal = std::io::stderr().is_terminal();
    let has_not_run = matches!(job.state, State::Queued | State::Ended(None, _)) && job.retry_after.is_none();
    if has_not_run {
        session.add_notes(std::slice::from_mut(&mut job));
        output::say(format!("no output{}: {}", if job.is_queued() { " yet" } else { "" }, job.summary()));
    }
    if is_on_terminal || has_not_run {
        select::warning_of_batch(&job, word).into_iter().for_each(output::warn);
        if let (None, number @ 2..) = (args.attempt, job.attempt.id.number) {
            let before = format!("gpudibs logs {} --attempt {}", job.id().short(), number - 1);
            output::hint(&format!("this is attempt {number}; for the one before: {before}"));
        }
    }
    if !args.follow {
        return Logs::open(&job.attempt, job.spec.needs.host_count(), view)?
            .copy(&job.attempt, true)
            .map(|()| 0);
    }
    let catch_up = if args.attempt.is_some() { Follower::catch_up_with_attempt } else { Follower::catch_up };
    let mut follower = Follower::new(session, job, Some(view))?;
    while !catch_up(&mut follower)? {
        follower.pause();
    }
    if is_on_terminal {
        output::say(follower.job.summary());
    }
    Ok(0)
}

fn check_node(job: &Job, node: Option<Nodes>) -> Result<()> {
    let nodes = job.spec.needs.host_count();
    match node {
        Some(_) if job.spec.slurm.as_ref().is_some_and(|ask| ask.nodes > Some(1)) => {
            Err(Failure::usage("on Slurm, all nodes of a job write to the same two logs")
                .hint("leave out --node"))
        }
        Some(Nodes::One(rank)) if rank >= nodes => {
            Err(Failure::usage(format!("{} has no node {rank}; its last is {}", job.label(), nodes - 1)))
        }
        _ => Ok(()),
    }
}

fn of_batch(session: &Session, name: &str, view: &View, follows: bool) -> Result<()> {
    let mut jobs = select::batch_named(session, &account::my_name(), name)?;
    jobs.retain(|job| !job.is_pruned);
    session.recover_before_report(&mut jobs)?;
    let view_of = |job: &Job| {
        let label = format!("{} {}", job.id().short(), describe_params(&job.spec.params));
        View { prefix: Some(format!("[{}] ", text::printable(label.trim_end()))), ..view.clone() }
    };
    if !follows {
        return jobs.iter().try_for_each(|job| {
            Logs::open(&job.attempt, job.spec.needs.host_count(), view_of(job))?.copy(&job.attempt, true)
        });
    }
    let follower = |job: Job| {
        let view = view_of(&job);
        Follower::new(session, job, Some(view))
    };
    let mut followers: Vec<Follower> = jobs.into_iter().map(follower).collect::<Result<_>>()?;
    while !followers.is_empty() {
        let mut unfinished = Vec::new();
        for mut follower in followers {
            if !follower.catch_up()? {
                follower.job.attempt.dir.park();
                unfinished.push(follower);
            }
        }
        followers = unfinished;
        // The followers rotate, so that each job's host is checked in turn.
        let first = followers.len().min(1);
        followers.rotate_left(first);
        followers.iter_mut().take(1).for_each(|follower| follower.pause());
    }
    Ok(())
}
