//! `gpudibs hold`, `release` and `priority`: changing a waiting job's ticket.

use std::time::{Duration, Instant};

use gpudibs_jobs::{Ticket, Tickets, index};
use gpudibs_pool::{Error, account};
use gpudibs_remote::settle;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::{Job, JobList};
use crate::selection::{Reading, Selection};
use crate::{notes, output, runners, slurm};

/// How long a job's own submit, or a supervisor that is about to claim it, is waited for.
const MOMENT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
}

#[derive(clap::Args)]
pub struct PriorityArgs {
    /// Among your own jobs, higher goes first; the default is 0
    #[arg(value_name = "N", allow_negative_numbers = true)]
    priority: i32,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Clone, Copy, PartialEq)]
enum Change {
    Hold,
    Release,
    Priority(i32),
}

pub fn hold(context: &Context, args: &Args) -> Result<u8> {
    run(context, &args.selection, Change::Hold)
}

pub fn release(context: &Context, args: &Args) -> Result<u8> {
    run(context, &args.selection, Change::Release)
}

pub fn priority(context: &Context, args: &PriorityArgs) -> Result<u8> {
    run(context, &args.selection, Change::Priority(args.priority))
}

fn run(context: &Context, selection: &Selection, change: Change) -> Result<u8> {
    let mut jobs = selection.resolve_mine(context, Reading::OneJob)?.jobs;
    let deferred = Vec::from_iter(jobs.iter().map(|job| job.attempt.deferral().is_some()));
    if context.is_slurm() {
        if let Change::Priority(_) = change {
            return Err(slurm::refuse_priority());
        }
        slurm::set_held(
            &context.pool,
            &Vec::from_iter(jobs.iter().filter(|job| job.is_queued())),
            change == Change::Hold,
        )?;
    }
    let (mut changed, mut code) = (Vec::new(), 0);
    for job in &mut jobs {
        match apply(context, job, change) {
            Ok(ticket) => {
                changed.push((job.attempt.id.clone(), ticket));
                output::say(match change {
                    Change::Hold => format!("{} is on hold", job.label()),
                    Change::Release => format!("{} is released", job.label()),
                    Change::Priority(priority) => format!("{} has priority {priority}", job.label()),
                });
            }
            Err(failure) => {
                output::report(&failure);
                code = failure.exit_code();
            }
        }
    }
    if context.is_slurm() && deferred.contains(&true) {
        // These may have been sent meanwhile, as their tickets were before.
        let were_deferred =
            jobs.iter().zip(deferred).filter(|(job, was_deferred)| *was_deferred && job.is_queued());
        slurm::set_held(
            &context.pool,
            &Vec::from_iter(were_deferred.map(|(job, _)| job)),
            change == Change::Hold,
        )?;
        slurm::sender::ensure(context);
    }
    if jobs.is_empty() {
        output::say("no such job is waiting");
    }
    if change == Change::Release && !changed.is_empty() && !context.is_slurm() {
        let (ids, tickets): (Vec<_>, Vec<_>) = changed.into_iter().unzip();
        runners::tell(context, &tickets, ids)?;
    }
    if context.json {
        notes::add_to(&context.pool, &mut jobs);
        output::json(&JobList::of(&jobs))?;
    }
    Ok(code)
}

fn apply(context: &Context, job: &mut Job, change: Change) -> Result<Ticket> {
    let (pool, began) = (&context.pool, Instant::now());
    let not_waiting =
        |job: &Job| Failure::failed(format!("{} is {}, not waiting", job.label(), job.status()));
    let mut ticket = loop {
        job.refresh()?;
        if !job.is_queued() {
            return Err(not_waiting(job));
        }
        if let Some(end) = &job.retry_after {
            settle::conclude(pool, &job.attempt, end)?;
            continue;
        }
        match Tickets::mine(pool)?.read(&job.attempt.id) {
            Ok(Some(ticket)) => break ticket,
            Err(Error::Damaged { .. }) => break Ticket::of(&job.spec),
            Err(error) => return Err(error.into()),
            Ok(None) if began.elapsed() < MOMENT => std::thread::sleep(Duration::from_millis(20)),
            Ok(None) => {
                return Err(Failure::failed(format!("{} is still being submitted", job.label()))
                    .hint("try again in a moment"));
            }
        }
    };
    match change {
        Change::Hold | Change::Release => ticket.held = change == Change::Hold,
        Change::Priority(priority) => ticket.priority = priority,
    }
    Tickets::mine(pool)?.replace(&job.attempt.id, &ticket)?;

    // A supervisor that read the ticket just before the change is showing a sign, and will claim.
    let is_claiming = |job: &Job| {
        index::signs(pool, &account::my_name()).is_ok_and(|signs| {
            signs.iter().any(|(sign, _)| sign.attempt == job.attempt.id && sign.host.is_some())
        })
    };
    while change == Change::Hold
        && is_claiming(job)
        && job.attempt.claim()?.is_none()
        && began.elapsed() < 2 * MOMENT
    {
        std::thread::sleep(Duration::from_millis(5));
        job.attempt.dir.refresh();
    }
    job.refresh()?;
    if !job.is_queued() {
        settle::audit_ticket(pool, &job.attempt.id)?;
        if change == Change::Hold {
            return Err(not_waiting(job));
        }
    }
    Ok(ticket)
}
