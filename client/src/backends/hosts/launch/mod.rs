//! A launch, from the launcher's side: publish the job, then find it a host or a place in the queue.

mod allocator;
mod candidate;
mod choose;
mod forecast;
mod ranking;
mod refusal;

pub use forecast::Forecast;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{
    Attempt, Claimant, Eligibility, End, JobId, Spec, Status, Ticket, Tickets, Wait, files, settle,
};
use gpudibs_policy::Needs;
use gpudibs_pool::{Host, Timestamp};

use self::choose::{Chooser, Goal, Placement};
use super::waiting::Queue;
use super::{runners, start_times};
use crate::backend::{DryRun, Ranking};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::job::{Job, Note, describe_wait};
use crate::publish::{self, QueueMode};
use crate::spare_heartbeats::SpareHeartbeats;

pub fn dry_run(
    context: &Context,
    spec: &Spec,
    ticket: &Ticket,
    wait: Option<Wait>,
    mode: QueueMode,
) -> Result<DryRun> {
    let mut chooser = Chooser::new(context, Placement::of(spec, ticket), goal(wait.as_ref(), mode))?;
    let choice = chooser.hear_everyone();
    chooser.remember();
    let preemption = choice.is_err().then(|| chooser.would_preempt()).flatten();
    let (id, waits) = (spec.id(), choice.is_err() && preemption.is_none());
    let estimate = || start_times::estimate(&Queue::read(context, Some((&id, ticket)))).remove(&id);
    Ok(DryRun::Choice {
        choice,
        preemption,
        reasons: chooser.reasons(),
        latest_start: waits.then(estimate).flatten(),
    })
}

/// Ranks the cards of every host, as for a job with these needs that is submitted now.
pub fn rank(context: &Context, needs: Needs, time_limit_ms: Option<u64>) -> Result<Ranking> {
    let ticket = Ticket { submitted_at: Timestamp::now(), needs, time_limit_ms, ..Ticket::default() };
    let placement = Placement {
        id: JobId::new("advice", ticket.submitted_at).attempt(1),
        ticket: &ticket,
        workdir: None,
    };
    let mut chooser = Chooser::new(context, placement, Goal::StartOrWait)?;
    let choice = chooser.hear_everyone();
    chooser.remember();
    Ok(Ranking {
        cards: chooser.ranking(),
        choice: choice.map(|mut hosts| hosts.remove(0)),
        unheard: chooser.unheard(),
        allocator: chooser.allocator_says(),
    })
}

/// Returns only once the attempt has a claim, or a ticket that a runner knows of.
pub fn launch(context: &Context, spec: &Spec, environment: &Environment, mode: QueueMode) -> Result<Job> {
    let pool = &context.pool;
    let (ticket, eligibility) = publish::first_ticket(pool, spec, mode)?;
    let (wait, failed_dependency) = match eligibility {
        Eligibility::Ready => (None, None),
        Eligibility::Waits(wait) => (Some(wait), None),
        Eligibility::Never(end) => (None, Some(end)),
    };
    let mut chooser = Chooser::new(context, Placement::of(spec, &ticket), goal(wait.as_ref(), mode))?;
    context.catch_interrupts();
    // Dial first, so that the job's folder is written while the first host is being reached.
    chooser.set_out();
    let (heartbeat, attempt) =
        publish::with_heartbeat(pool, spec, environment, &mut SpareHeartbeats::new(pool))?;
    publish::add_member(pool, spec)?;

    let mut why_queued = None;
    let placed = match failed_dependency {
        Some(end) => settle::end_before_start(pool, &attempt, end).map(drop).map_err(Failure::from),
        None => chooser.place(&attempt).or_else(|failure| {
            why_queued = chooser.reason_to_wait(&failure).filter(|_| mode != QueueMode::Refuse);
            if why_queued.is_some() {
                enqueue(context, &mut chooser, &attempt, &ticket)
            } else {
                Err(failure)
            }
        }),
    };
    // The journal is only for people, and must not fail a launch.
    let _ = attempt.dir.replace_unsynced(files::CHOICE, chooser.journal().as_bytes());
    chooser.remember();
    if let Err(failure) = placed {
        // An answer may have been lost on the way, so only winning the claim proves that nothing runs.
        let end = End {
            withdrawn: true,
            ..End::declared(Status::Cancelled, format!("not started: {}", failure.message))
        };
        match settle::end_before_start(pool, &attempt, end) {
            Ok(None) => return Err(failure),
            Ok(Some(_)) => context.note("the job has started after all"),
            Err(error) => {
                context.warn(format!("job {} could not be withdrawn: {error}", spec.job_id));
                return Err(failure);
            }
        }
    }
    // A runner must be there to retry a job that dies together with its supervisor.
    if spec.may_run_again()
        && matches!(attempt.claimant()?, Some(Claimant::Run(_)))
        && let Err(failure) = enqueue(context, &mut chooser, &attempt, &ticket)
    {
        context.warn(format!("a retry may have to wait for your next command: {}", failure.message));
    }
    // If the heartbeat cannot be removed, a later recovery removes it.
    let _ = heartbeat.withdraw(pool);
    attempt.dir.refresh();
    let mut job = Job::of(attempt)?;
    let note = |why| Note { why, ticket: Some((ticket.priority, ticket.held)), ..Note::default() };
    job.note_why_queued(why_queued.map(note));
    Ok(job)
}

pub struct Validation {
    /// The hosts that were asked, and see the job's workdir.
    pub seen_by: Vec<String>,
    /// One of those hosts that could run the job.
    pub able_host: Option<Host>,
}

/// Fails unless some host could ever run the job.
pub fn validate(context: &Context, spec: &Spec) -> Result<Validation> {
    let ticket = Ticket::of(spec);
    let mut chooser = Chooser::new(context, Placement::of(spec, &ticket), Goal::Wait(String::new()))?;
    let failure = chooser.hear_enough();
    chooser.remember();
    if failure.kind == Kind::NoGpuNow {
        Ok(Validation { seen_by: chooser.hosts_heard(), able_host: chooser.able_hosts().into_iter().next() })
    } else {
        Err(failure)
    }
}

fn enqueue(context: &Context, chooser: &mut Chooser, attempt: &Attempt, ticket: &Ticket) -> Result<()> {
    let ticket = Ticket { workdir_seen_by: chooser.hosts_heard(), ..ticket.clone() };
    Tickets::mine(&context.pool)?.issue(&attempt.id, &ticket)?;
    if !ticket.held {
        chooser.hand_over(attempt)?;
        runners::start_missing(context, chooser.hints(), [&ticket]);
    }
    Ok(())
}

fn goal(wait: Option<&Wait>, mode: QueueMode) -> Goal {
    match (wait, mode) {
        (Some(wait), _) => Goal::Wait(describe_wait(wait)),
        (None, QueueMode::Refuse) => Goal::StartNow,
        (None, _) => Goal::StartOrWait,
    }
}
