//! Ending the jobs that Slurm is done with.
//!
//! The pool's own records count before Slurm's. Only a listing that was taken after an attempt was read can end it. If
//! the controller does not answer, no attempt is ended.

use gpudibs_jobs::{Attempt, Claimant, DependencyCheck, End, Sent, Status, Stop, files, settle};
use gpudibs_pool::{Pool, Result, text};

use crate::output::stop_in_output;
use crate::{CallError, Listing, SlurmState, call, collect_output};

/// Settles those of these attempts that Slurm is done with. Returns those that have to be sent again.
pub fn sync(
    pool: &Pool,
    attempts: Vec<Attempt>,
    heard: impl FnOnce(&Listing) -> Result<()>,
) -> Result<Result<Vec<Attempt>, CallError>> {
    let known: Vec<(Attempt, Known)> = attempts
        .into_iter()
        .filter_map(|attempt| Known::of(&attempt).map(|known| (attempt, known)))
        .collect();
    let listing = match Listing::ask(pool) {
        Ok(listing) => listing,
        Err(error) => {
            let listing = Listing { error: Some(error.to_string()), ..Listing::default() };
            return heard(&listing).map(|()| Err(error));
        }
    };
    heard(&listing)?;
    let forgotten = known
        .iter()
        .map(|(_, known)| &known.sent)
        .filter(|sent| !listing.jobs.contains_key(&sent.slurm_job_id));
    let (accounted, mut unsent) = (accounting(pool, forgotten.map(Sent::whole).collect()), Vec::new());
    for (attempt, Known { sent, has_run }) in known {
        let row = listing.jobs.get(&sent.slurm_job_id).or(accounted.jobs.get(&sent.slurm_job_id));
        let state = match row.map_or(SlurmState::Exited, |row| SlurmState::named(&row.state)) {
            SlurmState::Waiting if has_run => SlurmState::Requeued,
            // The accounts may lag behind a job that the controller has forgotten.
            SlurmState::Waiting | SlurmState::Active if !listing.jobs.contains_key(&sent.slurm_job_id) => {
                SlurmState::Exited
            }
            SlurmState::Waiting | SlurmState::Active => continue,
            state => state,
        };
        attempt.dir.refresh();
        if has_run {
            settle_after_slurm(pool, &attempt, state)?;
        } else if attempt.has_claim()? {
            continue;
        } else if sent.send_again && state != SlurmState::Cancelled {
            unsent.push(attempt);
        } else {
            match Parents::of(pool, &attempt, &sent, &listing)? {
                Parents::InDoubt => {}
                Parents::SentAnew => unsent.push(attempt),
                Parents::AsTheyWere => {
                    collect_output(pool, &attempt, &sent.slurm_job_id);
                    settle::end_before_start(pool, &attempt, end_unstarted(pool, &attempt, state)?)?;
                }
            }
        }
    }
    Ok(Ok(unsent))
}

/// What has become of an unstarted job's dependencies. Slurm drops a job when a dependency fails there, even though
/// that dependency may go on as another Slurm job.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Parents {
    AsTheyWere,
    SentAnew,
    /// One of them has yet to be settled, or sent again.
    InDoubt,
}

impl Parents {
    fn of(pool: &Pool, attempt: &Attempt, own: &Sent, listing: &Listing) -> Result<Parents> {
        let (jobs, mut found) = (pool.jobs()?, Parents::AsTheyWere);
        let number = |sent: &Sent| sent.whole().parse::<u64>().ok();
        for dependency in attempt.spec()?.after.iter().filter(|dependency| dependency.must_complete) {
            let Some(parent) = Attempt::last_of(&jobs, &dependency.job)?.filter(|attempt| attempt.is_mine())
            else {
                continue;
            };
            found = found.max(match parent.sent()? {
                Some(sent) if number(&sent) > number(own) => Parents::SentAnew,
                Some(sent) if !listing.has_unfinished(&sent) && parent.outcome()?.is_none() => {
                    Parents::InDoubt
                }
                _ => Parents::AsTheyWere,
            });
        }
        Ok(found)
    }
}

struct Known {
    sent: Sent,
    has_run: bool,
}

impl Known {
    /// The attempt's Slurm job. If the attempt was sent twice, that is the job which has claimed it.
    fn of(attempt: &Attempt) -> Option<Known> {
        match attempt.claimant().ok()? {
            Some(Claimant::Run(run)) => {
                let sent = Sent { slurm_job_id: run.slurm_job_id?, array_size: None, send_again: false };
                Some(Known { sent, has_run: true })
            }
            Some(Claimant::End(_)) => None,
            None => Some(Known { sent: attempt.sent().ok()??, has_run: false }),
        }
    }
}

/// What `sacct` knows of these jobs. Empty where accounting is off.
fn accounting(pool: &Pool, mut ids: Vec<&str>) -> Listing {
    ids.dedup();
    let ask = |ids: &[&str]| {
        let arguments = [
            "--noheader",
            "--parsable2",
            "--allocations",
            "--format=JobID,State,Partition,Reason",
            "--jobs",
            &ids.join(","),
        ];
        call(pool, "sacct", &arguments).ok().map(|printed| printed.stdout)
    };
    Listing::parse(&ids.chunks(1000).map_while(ask).collect::<String>())
}

fn end_unstarted(pool: &Pool, attempt: &Attempt, state: SlurmState) -> Result<End> {
    let (spec, printed) = (attempt.current_spec()?, text::last_line(&attempt.tail_of(files::SLURM_OUTPUT)));
    if let Some(end) = DependencyCheck::new(pool, &pool.jobs()?).remove_met(&mut spec.after.clone()) {
        return Ok(end);
    }
    Ok(match (state.stop(), printed) {
        (Some(Stop::Slurm(status, reason)), _) => End {
            retry: spec.may_retry() && status.is_failure(),
            ..End::declared(status, format!("{reason}, before it started"))
        },
        (Some(Stop::Preempted(reason)), _) => End {
            retry: spec.may_retry() || spec.needs.preemptible,
            false_start: spec.needs.preemptible,
            ..End::declared(Status::Lost, format!("{reason}, before it started"))
        },
        (_, Some(line)) => End::declared(Status::Failed, format!("did not start: {line}")),
        _ if attempt.dir.has(files::SLURM_OUTPUT)? => End::unstarted("its batch script ended first"),
        _ => End::declared(
            Status::Lost,
            "Slurm is done with it, and it never started: it was cancelled there, or its node does not see the pool",
        ),
    })
}

/// Settles an attempt whose Slurm job has left it, in that state.
pub fn settle_after_slurm(pool: &Pool, attempt: &Attempt, state: SlurmState) -> Result<End> {
    // What Slurm printed at the time says more than a mere cancel or requeue does.
    let printed = || stop_in_output(attempt);
    let stop = match state {
        SlurmState::Requeued if attempt.exit_code().is_some() => printed(),
        SlurmState::Requeued | SlurmState::Cancelled => printed().or(state.stop()),
        _ => state.stop().or_else(printed),
    };
    settle::secure_results_late(pool, attempt);
    settle::declare(pool, attempt, &settle::judge(attempt, false, stop))
}
