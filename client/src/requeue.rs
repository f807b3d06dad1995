//! Stopping running attempts gracefully, so that their jobs go on with the next.

use std::path::Path;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Answer, Attempt, Run, SupervisorRequest};
use gpudibs_pool::variables;

use crate::failure::{Failure, Result};
use crate::recovery::RecoveryPoller;
use crate::update::unanswered;
use crate::{Client, Job};

/// How long a supervisor gets to write the end, after the grace period.
const SLACK: Duration = Duration::from_secs(15);

impl Client {
    /// Returns once the attempts have been stopped. `on_each` hears how that went for each job.
    pub fn requeue(&self, jobs: &mut [Job], mut on_each: impl FnMut(&Job, Result<()>)) -> Result<()> {
        self.backend.prepare_to_submit()?;
        let own_folder = variables::path(variables::JOB_DIR);
        let ask = |job: &Job| {
            let is_from_inside =
                own_folder.as_deref().and_then(Path::file_name) == job.attempt.dir.path().file_name();
            check(job)?;
            take_answer(job, self.backend.ask_supervisor(job, SupervisorRequest::Requeue { is_from_inside })?)
                .map(|()| is_from_inside)
        };
        let answers = Vec::from_iter(jobs.iter().map(ask));
        let (began, mut poller) = (Instant::now(), RecoveryPoller::default());
        for (job, answer) in jobs.iter_mut().zip(answers) {
            let (attempt, patience) = (job.attempt.id.number, job.spec.grace(&self.pool) + SLACK);
            // A job cannot wait for its own end. The requeue holds whether or not it is waited for.
            while matches!(answer, Ok(false)) && began.elapsed() < patience {
                job.refresh()?;
                if job.attempt.id.number != attempt || job.is_finished() {
                    break;
                }
                poller.pause(self, std::slice::from_ref(job));
            }
            on_each(job, answer.map(drop));
        }
        Ok(())
    }
}

/// Requeues the job that this process is part of. That needs no pool, so it also works on a host without the shared disk.
pub fn requeue_own_job() -> Result<Job> {
    let folder = variables::path(variables::JOB_DIR).ok_or_else(|| {
        Failure::usage("no job is named, and this command does not run inside one")
            .hint("gpudibs requeue JOB")
    })?;
    let job = Job::of(Attempt::at(&folder)?)?;
    check(&job)?;
    let is_here = |part: &&Run| std::env::var(variables::HOST).is_ok_and(|host| host == part.host());
    let rank = job.state.run().and_then(|run| run.parts().iter().position(is_here)).unwrap_or(0);
    take_answer(&job, job.attempt.ask_supervisor(rank, SupervisorRequest::Requeue { is_from_inside: true })?)
        .map(|()| job)
}

fn check(job: &Job) -> Result<()> {
    if job.spec.interactive {
        return Err(Failure::usage(format!("{} needs a terminal, and cannot be requeued", job.label())));
    }
    let not_running = Failure::failed(format!("{} is {}, not running", job.label(), job.status()));
    match job.state.run() {
        _ if job.is_finished() => Err(not_running.hint("`gpudibs retry` runs a job again that has ended")),
        None => Err(not_running),
        Some(_) => Ok(()),
    }
}

fn take_answer(job: &Job, answer: Answer) -> Result<()> {
    let refusal = |why: &str| Failure::failed(format!("{} is not requeued: {why}", job.label()));
    match answer {
        Answer::Granted { .. } => Ok(()),
        Answer::Refused { why } => Err(refusal(&why)),
        Answer::Withdrawn if job.reopened()?.attempt.id != job.attempt.id || job.attempt.end()?.is_some() => {
            Err(refusal("its attempt has just ended"))
        }
        Answer::Withdrawn => Err(unanswered(job)),
    }
}
