//! A launch, from the launcher's side: publish the job, find it a host, and account for the result.

mod candidate;
mod choose;
mod naming;
mod options;
mod refusal;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::index::Sign;
use gpudibs_jobs::{Attempt, End, Spec, Status, files};
use gpudibs_policy::Offer;
use gpudibs_pool::random_hex;
use gpudibs_remote::settle;
pub use options::Options;

use self::choose::Chooser;
use crate::context::Context;
use crate::failure::Result;
use crate::job::Job;
use crate::{interrupt, output};

/// What a launch would do.
pub struct Rehearsal {
    pub choice: Result<(String, Offer)>,
    /// Each host's name, with what it has free or why it has nothing.
    pub reasons: Vec<(String, String)>,
}

pub fn rehearse(context: &Context, spec: &Spec) -> Result<Rehearsal> {
    let mut chooser = Chooser::new(context, spec)?;
    let choice = chooser.hear_everyone();
    chooser.remember();
    Ok(Rehearsal { choice, reasons: chooser.reasons() })
}

/// Returns only once the attempt is claimed: by a supervisor, or by its own end.
pub fn launch(context: &Context, spec: &Spec, environment: &Environment) -> Result<Job> {
    let pool = &context.pool;
    let mut chooser = Chooser::new(context, spec)?;
    interrupt::catch();
    let sign = Sign { attempt: spec.id(), host: None, token: random_hex() };
    sign.show(pool)?;
    let attempt = Attempt::publish(pool, spec, environment).inspect_err(|_| drop(sign.withdraw(pool)))?;

    let placed = chooser.place(&attempt);
    let _ = attempt.dir.replace_unsynced(files::CHOICE, chooser.journal().as_bytes());
    chooser.remember();
    drop(chooser);
    if let Err(failure) = placed {
        // An answer may have been lost on the way, so only winning the claim proves that nothing runs.
        let end = End::declared(Status::Cancelled, format!("not started: {}", failure.message));
        match settle::forestall(pool, &attempt, end) {
            Ok(None) => return Err(failure),
            Ok(Some(_)) => output::say("the job has started after all"),
            Err(error) => {
                output::warn(format!("job {} could not be withdrawn: {error}", spec.job_id));
                return Err(failure);
            }
        }
    }
    let _ = sign.withdraw(pool);
    Ok(Job::of(attempt)?)
}
