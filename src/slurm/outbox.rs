//! Sending published jobs to `sbatch`. Neighbours that ask for the same go as one array.

use std::cell::OnceCell;
use std::time::Duration;

use gpudibs_jobs::{End, Fates, Sent, Status, files, is_slurm_id};
use gpudibs_pool::{Pool, WithPath};
use gpudibs_remote::settle;
use gpudibs_remote::slurm::{self, CallError, Listing, OUTPUT_FOLDER};

use super::batch_script::Unit;
use super::{is_held, order};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::job::Job;

/// Slurm's own default, and few enough for their ids to fit a command line anywhere.
const ARRAY_SIZE: usize = 1001;
const LARGEST_ARRAY: usize = 10_000;
const TRIES: u32 = 3;

pub struct Outbox<'a> {
    context: &'a Context,
    jobs: Vec<Job>,
    array_size: OnceCell<usize>,
    /// Their ids may have been printed, so a silent Slurm must not end them.
    are_accepted: bool,
}

impl<'a> Outbox<'a> {
    pub fn new(context: &'a Context) -> Outbox<'a> {
        Outbox { context, jobs: Vec::new(), array_size: OnceCell::new(), are_accepted: false }
    }

    pub fn for_accepted(context: &'a Context) -> Outbox<'a> {
        Outbox { are_accepted: true, ..Outbox::new(context) }
    }

    pub fn send_all(mut self, jobs: Vec<Job>) -> Result<()> {
        jobs.into_iter().try_for_each(|job| self.push(job).map(drop))?;
        self.flush().map(drop)
    }

    /// Returns the earlier jobs, if they had to be sent to make room.
    pub fn push(&mut self, job: Job) -> Result<Vec<Job>> {
        let pool = &self.context.pool;
        let kind = |job: &Job| {
            let spec = &job.spec;
            let when = (spec.time_limit_ms, spec.not_before, spec.may_retry(), is_held(pool, job));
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
                && kind(first) == kind(&job)
                && self.jobs.len() < *self.array_size.get_or_init(|| array_size(pool))
        };
        let sent = if self.jobs.first().is_none_or(joins) { Ok(Vec::new()) } else { self.flush() };
        self.jobs.push(job);
        sent.map_err(|failure| self.give_up(failure))
    }

    pub fn flush(&mut self) -> Result<Vec<Job>> {
        if !self.jobs.is_empty() {
            self.send().map_err(|failure| self.give_up(failure))?;
            Listing::forget(&self.context.pool);
            self.context.tended.set(true);
        }
        let mut jobs = std::mem::take(&mut self.jobs);
        jobs.iter_mut().try_for_each(Job::look)?;
        Ok(jobs)
    }

    /// Slurm may have them all the same. They then find the claim and do not run, unless they were quicker.
    fn give_up(&mut self, failure: Failure) -> Failure {
        let why = format!("not started: {}", failure.message);
        let end = match (self.are_accepted, failure.kind) {
            (false, _) => Some(End { withdrawn: true, ..End::declared(Status::Cancelled, why) }),
            (true, Kind::Usage) => Some(End::declared(Status::Failed, why)),
            (true, _) => None,
        };
        let has_started = |job: &Job| {
            end.clone().is_some_and(|end| {
                matches!(settle::forestall(&self.context.pool, &job.attempt, end), Ok(Some(_)))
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

    fn send(&self) -> Result<()> {
        let (pool, first) = (&self.context.pool, &self.jobs[0]);
        pool.my_folder(OUTPUT_FOLDER)?;
        let mut tries = 1..TRIES;
        let id = loop {
            let mut after = first.spec.after.clone();
            if let Some(end) = Fates::new(pool, &pool.jobs()?).strike_off(&mut after) {
                return Ok(self
                    .jobs
                    .iter()
                    .try_for_each(|job| settle::forestall(pool, &job.attempt, end.clone()).map(drop))?);
            }
            let chains = order::chains(pool, &first.spec, self.jobs.len() > 1)?;
            let unit = Unit {
                spec: &first.spec,
                attempts: self.jobs.iter().map(|job| job.attempt.id.clone()).collect(),
                is_held: is_held(pool, first),
                dependencies: order::dependencies(pool, &after)?.into_iter().chain(chains).collect(),
            };
            self.write_script(&unit)?;
            match sbatch(pool, &unit, first) {
                Ok(id) => break id,
                // One of them has ended meanwhile, or has died and been forgotten.
                Err(CallError::Refused(why))
                    if why.contains("ependency") && !self.are_accepted && tries.next().is_some() =>
                {
                    super::sync(self.context)?;
                }
                // A second one does no harm, since only one gets the claim.
                Err(error @ CallError::Silent(_)) => {
                    std::thread::sleep(Duration::from_secs(1));
                    let listing = Listing::ask(pool)
                        .map_err(|_| Failure::from(CallError::Silent(error.to_string())))?;
                    match listing.find(&slurm::comment(&first.attempt.id)) {
                        Some(id) => break id.into(),
                        None if tries.next().is_some() => {}
                        None => return Err(error.into()),
                    }
                }
                Err(error) => return Err(error.into()),
            }
        };
        let array_size = Some(self.jobs.len()).filter(|&size| size > 1);
        let mut overtaken = Vec::new();
        for (task, job) in self.jobs.iter().enumerate() {
            let slurm_job_id = array_size.map_or(id.clone(), |_| format!("{id}_{task}"));
            job.attempt.set_sent(&Sent {
                slurm_job_id: slurm_job_id.clone(),
                array_size,
                send_again: false,
            })?;
            // A cancel writes its file and then looks for the id, so one of us sees the other.
            overtaken.extend(job.attempt.is_cancel_requested().then_some(slurm_job_id));
        }
        super::cancel(pool, &overtaken);
        Ok(())
    }

    /// The tasks of an array share one file.
    fn write_script(&self, unit: &Unit) -> Result<()> {
        let first = &self.jobs[0].attempt.dir;
        first.replace_with_mode(files::BATCH_SCRIPT, &unit.script(self.context)?, unit.spec.file_mode)?;
        for dir in self.jobs[1..].iter().map(|job| &job.attempt.dir) {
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
    let said = slurm::call_for(Some(&first.attempt), pool, "sbatch", &arguments)?;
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
        let config = slurm::call(pool, "scontrol", &["show", "config"]).ok()?.stdout;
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
