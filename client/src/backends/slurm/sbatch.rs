//! Sending published jobs to `sbatch`. Neighbours that ask for the same go as one array.
//!
//! Slurm refuses a whole array that would pass its limit on submitted jobs, and does not say how many would fit. So
//! such an array is halved until it is taken, and the jobs that are left over are deferred.

use std::cell::OnceCell;
use std::time::Duration;

use gpudibs_jobs::{DependencyCheck, End, JobId, Sent, SlurmAsk, Status, files, is_slurm_id, settle};
use gpudibs_pool::{Pool, WithPath};
use gpudibs_process::logind;
use gpudibs_slurm::{CallError, Listing, OUTPUT_FOLDER};

use super::batch_script::Unit;
use super::deferred::{ensure_sender, is_held};
use super::order::{self, Unordered};
use super::{control, update};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::job::Job;

/// Slurm's own default, and few enough for their ids to fit a command line anywhere.
const ARRAY_SIZE: usize = 1001;
const LARGEST_ARRAY: usize = 10_000;
const TRIES: u32 = 3;

pub struct SbatchSubmitter<'a> {
    context: &'a Context,
    jobs: Vec<Job>,
    array_size: OnceCell<usize>,
    /// For jobs that are new: what to do when Slurm has forgotten one of their dependencies. `None` for jobs that were
    /// accepted earlier. Their ids may have been printed, so a silent Slurm must not end them.
    settle_dependencies: Option<fn(&Context) -> Result<()>>,
    /// The kinds of job of which Slurm takes no more for now, each with its reason.
    full: Vec<(SlurmAsk, String)>,
    has_deferred: bool,
}

enum Outcome {
    /// Slurm has the jobs, or they have ended without it.
    Done,
    AtLimit(String),
    /// This job must be in Slurm first.
    Behind(JobId),
}

impl<'a> SbatchSubmitter<'a> {
    pub fn new(context: &'a Context, settle_dependencies: fn(&Context) -> Result<()>) -> SbatchSubmitter<'a> {
        SbatchSubmitter {
            settle_dependencies: Some(settle_dependencies),
            ..SbatchSubmitter::for_accepted(context)
        }
    }

    pub fn for_accepted(context: &'a Context) -> SbatchSubmitter<'a> {
        SbatchSubmitter {
            context,
            jobs: Vec::new(),
            array_size: OnceCell::new(),
            settle_dependencies: None,
            full: Vec::new(),
            has_deferred: false,
        }
    }

    fn are_accepted(&self) -> bool {
        self.settle_dependencies.is_none()
    }

    pub fn send_all(mut self, jobs: Vec<Job>) -> Result<()> {
        for job in jobs {
            if !self.joins(&job) {
                self.flush_past_refusal()?;
            }
            self.jobs.push(job);
        }
        self.flush_past_refusal()
    }

    /// A refusal has become the end of the jobs that it was for, and says nothing of the others.
    fn flush_past_refusal(&mut self) -> Result<()> {
        match self.flush() {
            Err(failure) if failure.kind != Kind::Usage => Err(failure),
            _ => Ok(()),
        }
    }

    /// Returns the earlier jobs, if they had to be sent to make room.
    pub fn push(&mut self, job: Job) -> Result<Vec<Job>> {
        let sent = if self.joins(&job) { Ok(Vec::new()) } else { self.flush() };
        self.jobs.push(job);
        sent.map_err(|failure| self.give_up(failure))
    }

    /// Whether the job can go into one array with those that wait to be sent.
    fn joins(&self, job: &Job) -> bool {
        let pool = &self.context.pool;
        let kind = |job: &Job| {
            let spec = &job.spec;
            let when =
                (spec.time_limit_ms, spec.not_before, spec.may_run_again(), is_held(pool, &job.attempt));
            (
                spec.needs.clone(),
                spec.slurm.clone(),
                spec.after.clone(),
                spec.batch.clone(),
                spec.file_mode,
                when,
            )
        };
        let joins = |first: &Job| {
            job.spec.batch.is_some()
                && kind(first) == kind(job)
                && self.jobs.len() < *self.array_size.get_or_init(|| array_size(pool))
        };
        self.jobs.first().is_none_or(joins)
    }

    pub fn flush(&mut self) -> Result<Vec<Job>> {
        let mut done = 0;
        if let Err(failure) = self.send_or_defer_all(&mut done) {
            if self.are_accepted() {
                self.jobs.drain(..done);
            }
            return Err(self.give_up(failure));
        }
        let mut jobs = std::mem::take(&mut self.jobs);
        jobs.iter_mut().try_for_each(Job::look)?;
        Ok(jobs)
    }

    /// `done` counts the jobs that have been sent.
    fn send_or_defer_all(&mut self, done: &mut usize) -> Result<()> {
        let Some(first) = self.jobs.first() else { return Ok(()) };
        let limited_as =
            SlurmAsk { cpus: None, mem: None, nodes: None, ..first.spec.slurm.clone().unwrap_or_default() };
        // Each array of a throttled batch waits for all before it, so small ones would run fewer jobs at once than allowed.
        let is_throttled = first.spec.batch.as_ref().is_some_and(|batch| batch.max_running.is_some());
        // For jobs that were deferred there is seldom much room, so the arrays start small.
        let (mut size, mut may_grow) =
            if first.attempt.deferral().is_some() { (1, !is_throttled) } else { (self.jobs.len(), false) };
        self.context.mark_reconciled();
        let why = loop {
            let rest = &self.jobs[*done..];
            let part = &rest[..size.min(rest.len())];
            if part.is_empty() {
                return Ok(());
            } else if let Some((_, why)) = self.full.iter().find(|(ask, _)| *ask == limited_as) {
                break why.clone();
            }
            match self.send(part)? {
                Outcome::Done => {
                    Listing::forget(&self.context.pool);
                    *done += part.len();
                    size *= if may_grow { 2 } else { 1 };
                }
                // Held jobs would use up the room that is left, and never free it.
                Outcome::AtLimit(why) if is_held(&self.context.pool, &part[0].attempt) => break why,
                Outcome::AtLimit(why) if part.len() == 1 => self.full.push((limited_as.clone(), why)),
                Outcome::AtLimit(_) => {
                    (size, may_grow) = (if is_throttled { 1 } else { part.len() / 2 }, false)
                }
                Outcome::Behind(job) => break format!("{} {} is not in Slurm yet", job.name(), job.short()),
            }
        };

        self.jobs[*done..].iter().try_for_each(|job| job.attempt.defer(&why))?;
        if !std::mem::replace(&mut self.has_deferred, true) {
            ensure_sender(self.context);
            if let Some(risk) = logind::risk_to_processes() {
                self.context.warn(format!("after your logout, the jobs that wait in the pool are sent only by your next command: {risk}; {}", risk.fix()));
            }
        }
        Ok(())
    }

    /// After a failed send: withdraws new jobs, and fails earlier ones if Slurm has refused them. Should Slurm have an
    /// ended job all the same, that job finds the claim and does not run, unless it was quicker.
    fn give_up(&mut self, failure: Failure) -> Failure {
        let why = format!("not started: {}", failure.message);
        let end = match (self.are_accepted(), failure.kind) {
            (false, _) => Some(End { withdrawn: true, ..End::declared(Status::Cancelled, why) }),
            (true, Kind::Usage) => Some(End::declared(Status::Failed, why)),
            (true, _) => None,
        };
        let has_started = |job: &Job| {
            end.clone().is_some_and(|end| {
                matches!(settle::end_before_start(&self.context.pool, &job.attempt, end), Ok(Some(_)))
            })
        };
        let started = Vec::from_iter(
            self.jobs
                .drain(..)
                .filter(has_started)
                .map(|job| format!("{} has started all the same", job.id())),
        );
        if started.is_empty() { failure } else { failure.details(started) }
    }

    fn send(&self, jobs: &[Job]) -> Result<Outcome> {
        let (pool, first) = (&self.context.pool, &jobs[0]);
        let was_held = is_held(pool, &first.attempt);
        pool.my_folder(OUTPUT_FOLDER)?;
        let mut tries = 1..TRIES;
        let id = loop {
            let mut after = first.spec.after.clone();
            if let Some(end) = DependencyCheck::new(pool, &pool.jobs()?).remove_met(&mut after) {
                jobs.iter().try_for_each(|job| {
                    settle::end_before_start(pool, &job.attempt, end.clone()).map(drop)
                })?;
                return Ok(Outcome::Done);
            }
            let dependencies = match order::terms(pool, first, &after, jobs.len() > 1) {
                Ok(terms) => terms,
                Err(Unordered::Behind(job)) => return Ok(Outcome::Behind(job)),
                Err(Unordered::Failed(failure)) => return Err(failure),
            };
            let attempts = jobs.iter().map(|job| job.attempt.id.clone()).collect();
            let unit = Unit { spec: &first.spec, attempts, is_held: was_held, dependencies };
            self.write_script(&unit, jobs)?;
            match sbatch(pool, &unit, first) {
                Ok(id) => break id,
                Err(error @ CallError::SubmitLimit(_)) => return Ok(Outcome::AtLimit(error.to_string())),
                Err(error @ CallError::Closed(_)) if self.are_accepted() => {
                    return Ok(Outcome::AtLimit(error.to_string()));
                }
                // One of them has ended meanwhile, or has died and been forgotten.
                Err(error @ CallError::BadDependency(_)) => {
                    match self.settle_dependencies.filter(|_| tries.next().is_some()) {
                        Some(settle) => settle(self.context)?,
                        None => return Err(error.into()),
                    }
                }
                // Sending a job twice does no harm, since only one copy gets the claim.
                Err(error @ CallError::Silent(_)) => {
                    std::thread::sleep(Duration::from_secs(1));
                    let listing = Listing::ask(pool)
                        .map_err(|_| Failure::from(CallError::Silent(error.to_string())))?;
                    match listing.find(&gpudibs_slurm::comment(&first.attempt.id)) {
                        Some(id) => break id.into(),
                        None if tries.next().is_some() => {}
                        None => return Err(error.into()),
                    }
                }
                Err(error) => return Err(error.into()),
            }
        };
        let array_size = Some(jobs.len()).filter(|&size| size > 1);
        let mut overtaken = Vec::new();
        for (task, job) in jobs.iter().enumerate() {
            let slurm_job_id = array_size.map_or(id.clone(), |_| format!("{id}_{task}"));
            job.attempt.set_sent(&Sent {
                slurm_job_id: slurm_job_id.clone(),
                array_size,
                send_again: false,
            })?;
            // A cancel writes its file and then looks for the id, so one of us sees the other.
            overtaken.extend(job.attempt.is_cancel_requested().then_some(slurm_job_id));
        }
        control::cancel(self.context, &overtaken);
        // Likewise, `hold` and `release` change the ticket and then look for the id.
        let changed = Vec::from_iter(jobs.iter().filter(|job| is_held(pool, &job.attempt) != was_held));
        control::set_held(pool, &changed, !was_held)?;
        // So does `update`.
        for job in jobs {
            job.attempt.dir.refresh();
            if job.attempt.revision()? != job.spec.revision {
                update::change_terms(pool, job, &job.attempt.current_spec()?)?;
            }
        }
        Ok(Outcome::Done)
    }

    /// The tasks of an array share one file.
    fn write_script(&self, unit: &Unit, jobs: &[Job]) -> Result<()> {
        let first = &jobs[0].attempt.dir;
        first.replace_with_mode(files::BATCH_SCRIPT, &unit.script(self.context)?, unit.spec.file_mode)?;
        for dir in jobs[1..].iter().map(|job| &job.attempt.dir) {
            dir.remove(files::BATCH_SCRIPT)?;
            let (from, to) = (first.join(files::BATCH_SCRIPT), dir.join(files::BATCH_SCRIPT));
            std::fs::hard_link(&from, &to)
                .or_else(|_| std::fs::copy(&from, &to).map(drop))
                .with_path("write", &to)?;
        }
        Ok(())
    }
}

fn sbatch(pool: &Pool, unit: &Unit, first: &Job) -> Result<String, CallError> {
    let options = ["--parsable".into()].into_iter().chain(unit.options(pool)).map(Into::into);
    let arguments: Vec<std::ffi::OsString> =
        options.chain([first.attempt.dir.join(files::BATCH_SCRIPT).into()]).collect();
    let said = gpudibs_slurm::call_for(Some(&first.attempt), pool, "sbatch", &arguments)?;
    id_in(&said.stdout).ok_or_else(|| CallError::Silent("sbatch has printed no job id".into()))
}

/// A whole line `ID` or `ID;cluster`, among a site's banners.
fn id_in(output: &str) -> Option<String> {
    let is_name = |cluster: &str| !cluster.is_empty() && !cluster.contains(' ');
    let id = |line: &str| match line.trim().split_once(';') {
        Some((id, cluster)) => is_name(cluster).then(|| id.to_owned()),
        None => Some(line.trim().into()),
    };
    output.lines().rev().filter_map(id).find(|id| is_slurm_id(id))
}

fn array_size(pool: &Pool) -> usize {
    let of_site = || {
        let config = gpudibs_slurm::call(pool, "scontrol", &["show", "config"]).ok()?.stdout;
        let number = |key: &str| {
            config
                .split_once(key)?
                .1
                .trim_start_matches([' ', '='])
                .split([',', '\n'])
                .next()?
                .trim()
                .parse()
                .ok()
        };
        [number("MaxArraySize"), number("max_array_tasks")].into_iter().flatten().min()
    };
    pool.settings
        .slurm
        .array_size
        .map(|size| size as usize)
        .or_else(of_site)
        .unwrap_or(ARRAY_SIZE)
        .clamp(1, LARGEST_ARRAY)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_whole_line_is_an_id() {
        let outputs = ["Room 101\n42\nyou have 7 jobs\n", "42;cluster\n", "42; see the notice\n", ""];
        assert_eq!(outputs.map(super::id_in), [Some("42".into()), Some("42".into()), None, None]);
    }
}
