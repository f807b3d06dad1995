//! A launch, from the launcher's side: publish the job, then find it a host or a place in the queue.

mod allocator;
mod candidate;
mod choose;
mod forecast;
mod ranking;
mod refusal;

pub use forecast::Forecast;
use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{Attempt, Claimant, End, Fates, Holdings, Spec, Status, Ticket, Tickets, files};
use gpudibs_policy::Offer;
use gpudibs_pool::{Pool, Timestamp};
use gpudibs_remote::settle;
pub use ranking::{Ranked, rank};

use self::choose::{Aim, Chooser, Wish};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::job::{Job, Note};
use crate::publish::{self, Patience};
use crate::{clock, interrupt, output, runners, slurm};

/// What a launch would do.
pub struct Rehearsal {
    /// A failure of the kind `NoGpuNow` means that the job would have to wait.
    pub choice: Result<(String, Offer)>,
    /// Each host's name, with what it has free or why it has nothing.
    pub reasons: Vec<(String, String)>,
}

pub fn rehearse(context: &Context, spec: &Spec, patience: Patience) -> Result<Rehearsal> {
    let (ticket, _) = first_ticket(&context.pool, spec, patience)?;
    let mut chooser = Chooser::new(context, Wish::of(spec, &ticket), aim(&context.pool, &ticket, patience)?)?;
    let choice = chooser.hear_everyone();
    chooser.remember();
    Ok(Rehearsal { choice, reasons: chooser.reasons() })
}

/// Returns only once the attempt has a claim, or a ticket that a runner knows of.
pub fn launch(context: &Context, spec: &Spec, environment: &Environment, patience: Patience) -> Result<Job> {
    if context.is_slurm() {
        interrupt::catch();
        return slurm::launch(context, spec, environment, patience);
    }
    let pool = &context.pool;
    let (ticket, doom) = first_ticket(pool, spec, patience)?;
    let mut chooser = Chooser::new(context, Wish::of(spec, &ticket), aim(pool, &ticket, patience)?)?;
    interrupt::catch();
    // The folder is written while the first host is being reached.
    chooser.set_out();
    let (sign, attempt) = publish::under_sign(pool, spec, environment, None)?;
    if let Some(why) = publish::enrol(pool, spec)? {
        chooser.must_wait(why);
    }

    let mut why_queued = None;
    let placed = match doom {
        Some(end) => settle::forestall(pool, &attempt, end).map(drop).map_err(Failure::from),
        None => chooser.place(&attempt).or_else(|failure| {
            why_queued = chooser.reason_to_wait(&failure).filter(|_| patience != Patience::Refuse);
            if why_queued.is_some() {
                enqueue(context, &mut chooser, &attempt, &ticket)
            } else {
                Err(failure)
            }
        }),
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
        && matches!(attempt.claimant()?, Some(Claimant::Run(_)))
        && let Err(failure) = enqueue(context, &mut chooser, &attempt, &ticket)
    {
        output::warn(format!("a retry may have to wait for your next command: {}", failure.message));
    }
    let _ = sign.withdraw(pool);
    attempt.dir.refresh();
    let mut job = Job::of(attempt)?;
    let note = |why| Note { why, ticket: Some((ticket.priority, ticket.held)), ..Note::default() };
    job.note = why_queued.filter(|_| job.is_queued()).map(note);
    Ok(job)
}

/// Whether any host could ever run the job. Returns the hosts that were heard, and see its workdir.
pub fn vet(context: &Context, spec: &Spec) -> Result<Vec<String>> {
    if context.is_slurm() {
        return slurm::rehearse(context, spec).map(|_| Vec::new());
    }
    let ticket = Ticket::of(spec);
    let mut chooser = Chooser::new(context, Wish::of(spec, &ticket), Aim::Wait(String::new()))?;
    let failure = chooser.hear_enough();
    chooser.remember();
    if failure.kind == Kind::NoGpuNow { Ok(chooser.hosts_heard()) } else { Err(failure) }
}

/// With the end that the job comes to if a dependency has failed already.
fn first_ticket(pool: &Pool, spec: &Spec, patience: Patience) -> Result<(Ticket, Option<End>)> {
    let mut ticket = Ticket { held: patience == Patience::Hold, ..Ticket::of(spec) };
    let doom = Fates::new(pool, &pool.jobs()?).strike_off(&mut ticket.after);
    Ok((ticket, doom))
}

fn aim(pool: &Pool, ticket: &Ticket, patience: Patience) -> Result<Aim> {
    let must_wait = match ticket.after.first() {
        _ if ticket.held => Some("it is on hold".into()),
        Some(dependency) => {
            Some(format!("it depends on {} {}", dependency.job.name(), dependency.job.short()))
        }
        None => match ticket.not_before.filter(|&time| time > Timestamp::now()) {
            Some(time) => Some(format!("it starts no earlier than {}", clock::moment(time))),
            None => Holdings::over_limit(pool, ticket.needs.gpus)?,
        },
    };
    Ok(match (must_wait, patience) {
        (Some(why), _) => Aim::Wait(why),
        (None, Patience::Refuse) => Aim::StartNow,
        (None, _) => Aim::StartOrWait,
    })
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
