//! A launch, from the launcher's side: publish the job, then find it a host or a place in the queue.

mod candidate;
mod choose;
mod gpu_options;
mod naming;
mod options;
mod refusal;

pub use gpu_options::GpuOptions;
use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::index::Sign;
use gpudibs_jobs::{Attempt, Claimant, End, Fates, Spec, Status, Ticket, Tickets, files};
use gpudibs_policy::Offer;
use gpudibs_pool::{Pool, random_hex};
use gpudibs_remote::queue::Holdings;
use gpudibs_remote::settle;
pub use options::{Options, time_limit};

use self::choose::{Aim, Chooser};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::job::{Job, Note};
use crate::{interrupt, output, tend};

/// What to do with a job that cannot start at once.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    Refuse,
    Queue,
    /// Queue it even if it could start, and on hold.
    Hold,
}

/// What a launch would do.
pub struct Rehearsal {
    /// A failure of the kind `NoGpuNow` means that the job would have to wait.
    pub choice: Result<(String, Offer)>,
    /// Each host's name, with what it has free or why it has nothing.
    pub reasons: Vec<(String, String)>,
}

pub fn rehearse(context: &Context, spec: &Spec, patience: Patience) -> Result<Rehearsal> {
    let (ticket, _) = first_ticket(&context.pool, spec, patience)?;
    let mut chooser = Chooser::new(context, spec, &ticket, aim(&context.pool, &ticket, patience)?)?;
    let choice = chooser.hear_everyone();
    chooser.remember();
    Ok(Rehearsal { choice, reasons: chooser.reasons() })
}

/// Returns only once the attempt has a claim, or a ticket that a runner knows of.
pub fn launch(context: &Context, spec: &Spec, environment: &Environment, patience: Patience) -> Result<Job> {
    let pool = &context.pool;
    let (ticket, doom) = first_ticket(pool, spec, patience)?;
    let mut chooser = Chooser::new(context, spec, &ticket, aim(pool, &ticket, patience)?)?;
    interrupt::catch();
    let sign = Sign { attempt: spec.id(), host: None, token: random_hex() };
    sign.show(pool)?;
    let attempt = publish(pool, spec, environment).inspect_err(|_| drop(sign.withdraw(pool)))?;

    let mut why_queued = None;
    let placed = match doom {
        Some(end) => settle::forestall(pool, &attempt, end).map(drop).map_err(Failure::from),
        None => match chooser.place(&attempt) {
            Err(failure) if failure.kind == Kind::NoGpuNow && patience != Patience::Refuse => {
                why_queued = Some(failure.message.trim_start_matches(choose::CANNOT_START).to_owned());
                enqueue(context, &mut chooser, &attempt, &ticket)
            }
            placed => placed,
        },
    };
    let _ = attempt.dir.replace_unsynced(files::CHOICE, chooser.journal().as_bytes());
    chooser.remember();
    if let Err(failure) = placed {
        // An answer may have been lost on the way, so only winning the claim proves that nothing runs.
        let end = End {
            withdrawn: true,
            ..End::declared(Status::Cancelled, format!("not started: {}", failure.message))
        };
        match settle::forestall(pool, &attempt, end) {
            Ok(None) => return Err(failure),
            Ok(Some(_)) => output::say("the job has started after all"),
            Err(error) => {
                output::warn(format!("job {} could not be withdrawn: {error}", spec.job_id));
                return Err(failure);
            }
        }
    }
    // A runner must be there to retry a job that dies together with its supervisor.
    if spec.may_retry()
        && matches!(attempt.claim()?.map(|claim| claim.by), Some(Claimant::Run(_)))
        && let Err(failure) = enqueue(context, &mut chooser, &attempt, &ticket)
    {
        output::warn(format!("a retry may have to wait for your next command: {}", failure.message));
    }
    let _ = sign.withdraw(pool);
    let mut job = Job::of(attempt)?;
    let note = |why| Note { why, hosts: Vec::new(), ticket: Some((ticket.priority, ticket.held)) };
    job.note = why_queued.filter(|_| job.is_queued()).map(note);
    Ok(job)
}

/// With the end that the job comes to if a dependency has failed already.
fn first_ticket(pool: &Pool, spec: &Spec, patience: Patience) -> Result<(Ticket, Option<End>)> {
    let mut ticket = Ticket { held: patience == Patience::Hold, ..Ticket::of(spec) };
    let doom = Fates::new(&pool.jobs()?).strike_off(&mut ticket.after);
    Ok((ticket, doom))
}

fn aim(pool: &Pool, ticket: &Ticket, patience: Patience) -> Result<Aim> {
    let must_wait = match ticket.after.first() {
        _ if ticket.held => Some("it is on hold".into()),
        Some(dependency) => {
            Some(format!("it depends on {} {}", dependency.job.name(), dependency.job.short()))
        }
        None => Holdings::over_limit(pool, ticket.needs.gpus)?,
    };
    Ok(match (must_wait, patience) {
        (Some(why), _) => Aim::Wait(why),
        (None, Patience::Refuse) => Aim::StartNow,
        (None, _) => Aim::StartOrWait,
    })
}

fn publish(pool: &Pool, spec: &Spec, environment: &Environment) -> Result<Attempt> {
    // `prune` moves the first attempt away and then looks for a sign, so one of us sees the other.
    if spec.attempt > 1 && !pool.jobs()?.has(spec.job_id.as_str())? {
        return Err(Failure::failed(format!("job {} has just been pruned", spec.job_id)));
    }
    let attempt = Attempt::publish(pool, spec, environment)?;
    if spec.attempt > 1 && attempt.spec()?.launcher != spec.launcher {
        return Err(Failure::failed(format!(
            "{} {} has just been retried by another command",
            spec.job_name,
            spec.job_id.short()
        )));
    }
    Ok(attempt)
}

fn enqueue(context: &Context, chooser: &mut Chooser, attempt: &Attempt, ticket: &Ticket) -> Result<()> {
    let ticket = Ticket { workdir_seen_by: chooser.hosts_heard(), ..ticket.clone() };
    Tickets::mine(&context.pool)?.issue(&attempt.id, &ticket)?;
    if !ticket.held {
        chooser.hand_over(attempt)?;
        tend::see_to_runners(context, &ticket);
    }
    Ok(())
}
