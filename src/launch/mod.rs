//! A launch, from the launcher's side: publish the job, then find it a host or a place in the queue.

mod activation;
mod allocator;
mod candidate;
mod choose;
mod forecast;
mod gpu_options;
mod naming;
mod options;
mod paths;
mod ranking;
mod refusal;
mod resolver;

use std::borrow::Cow;
use std::time::Duration;

pub use forecast::Forecast;
pub use gpu_options::{GpuOptions, parse_count};
use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::index::Sign;
use gpudibs_jobs::{Attempt, Batch, Claimant, End, Fates, Front, Spec, Status, Ticket, Tickets, files};
use gpudibs_policy::{Asker, Offer};
use gpudibs_pool::{Pool, Timestamp, random_hex, variables};
use gpudibs_remote::queue::Holdings;
use gpudibs_remote::settle;
pub use options::{Options, time_limit};
pub use ranking::{Ranked, rank};
pub use resolver::Resolver;

use self::choose::{Aim, Chooser, Wish};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::job::{Job, Note};
use crate::{clock, interrupt, notes, output, runners, slurm};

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

pub fn asker(user: &str, time_limit: Option<Duration>) -> Asker<'_> {
    Asker { user, now: Timestamp::now().micros(), time_limit }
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
    let (sign, attempt) = publish_under_sign(pool, spec, environment, None)?;
    if let Some(why) = enrol(pool, spec)? {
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
        && matches!(attempt.claim()?.map(|claim| claim.by), Some(Claimant::Run(_)))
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

/// Publishes a job with its ticket, and tells nobody.
pub fn enqueue_unsent(
    pool: &Pool,
    spec: &Spec,
    environment: &Environment,
    patience: Patience,
) -> Result<Job> {
    let (sign, attempt) = publish_under_sign(pool, spec, environment, None)?;
    enrol(pool, spec)?;
    Tickets::mine(pool)?
        .issue(&attempt.id, &Ticket { held: patience == Patience::Hold, ..Ticket::of(spec) })?;
    let _ = sign.withdraw(pool);
    Ok(Job::of(attempt)?)
}

/// Puts vetted jobs of a batch into the queue, without telling any runner.
pub struct Depositor<'a> {
    pool: &'a Pool,
    /// That of the last job, which has its ticket.
    spent_sign: Option<Sign>,
}

impl<'a> Depositor<'a> {
    pub fn new(pool: &'a Pool) -> Depositor<'a> {
        Depositor { pool, spent_sign: None }
    }

    pub fn deposit(
        &mut self,
        batch: &Batch,
        spec: &Spec,
        environment: &Environment,
        ticket: &Ticket,
    ) -> Result<Job> {
        let (sign, attempt) = publish_under_sign(self.pool, spec, environment, self.spent_sign.take())?;
        batch.enrol(&attempt.id)?;
        Tickets::mine(self.pool)?.issue(&attempt.id, ticket)?;
        self.spent_sign = Some(sign);
        Ok(Job::of(attempt)?)
    }
}

impl Drop for Depositor<'_> {
    fn drop(&mut self) {
        let _ = self.spent_sign.take().map(|sign| sign.withdraw(self.pool));
    }
}

/// Whether the attempt has a ticket or a claim. In that order, since it goes from one to the other.
pub fn is_seen_to(pool: &Pool, attempt: &Attempt) -> bool {
    Tickets::mine(pool)
        .and_then(|tickets| Ok(tickets.has(&attempt.id)? || attempt.has_claim()?))
        .unwrap_or(false)
}

/// Gives the attempt its number in its batch. Returns why it must wait, if the batch is throttled.
pub fn enrol(pool: &Pool, spec: &Spec) -> gpudibs_pool::Result<Option<String>> {
    let Some(member) = &spec.batch else { return Ok(None) };
    let batch = Batch::ensure(pool, &member.id, &member.name, member.max_running)?;
    batch.enrol(&spec.id())?;
    let Some(most) = member.max_running else { return Ok(None) };
    let mut front = Front::default();
    front.advance(&batch, &pool.jobs()?, most)?;
    Ok((!front.admits(&spec.job_id, most)).then(|| notes::throttled(most)))
}

fn publish_under_sign(
    pool: &Pool,
    spec: &Spec,
    environment: &Environment,
    spent: Option<Sign>,
) -> Result<(Sign, Attempt)> {
    let sign = Sign { attempt: spec.id(), host: None, token: random_hex() };
    spent.map_or_else(|| sign.show(pool).map(drop), |spent| sign.replace(pool, &spent))?;
    let published = publish(pool, spec, environment);
    // A folder may stand in spite of an error, and then only the sign leads to it.
    if published.is_err() && !pool.jobs()?.has(&sign.attempt.to_string())? {
        let _ = sign.withdraw(pool);
    }
    Ok((sign, published?))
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

fn publish(pool: &Pool, spec: &Spec, environment: &Environment) -> Result<Attempt> {
    // `prune` moves the first attempt away and then looks for a sign, so one of us sees the other.
    if spec.attempt > 1 && !pool.jobs()?.has(spec.job_id.as_str())? {
        return Err(Failure::failed(format!("job {} has just been pruned", spec.job_id)));
    }
    let mut environment = Cow::Borrowed(environment);
    if let Some(batch) = &spec.batch {
        environment.to_mut().insert(variables::BATCH.into(), batch.name.as_str().into());
    }
    let attempt = Attempt::publish(pool, spec, &environment)?;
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
        runners::start_missing(context, chooser.hints(), [&ticket]);
    }
    Ok(())
}
