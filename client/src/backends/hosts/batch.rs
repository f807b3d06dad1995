//! Submitting many jobs to hosts.
//!
//! The first jobs are launched like any other, so that they get the best cards. Once one has had to queue, those that
//! need the same only get their tickets, which takes no ssh.

use std::collections::HashMap;
use std::ffi::OsString;
use std::time::{Duration, Instant};

use gpudibs_jobs::dependency_list::ListWriter;
use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{Spec, Ticket, Workdir};
use gpudibs_policy::Needs;
use gpudibs_pool::{Hints, Host};

use super::drivers::Drivers;
use super::launch::{self, Forecast, Validation};
use super::runners;
use crate::backend::{BatchJob, BatchSubmitter, Place};
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::Job;
use crate::publish::{Enqueuer, QueueMode};
use crate::publish_group::PublishGroup;

/// The most jobs of a batch that get a launch. Jobs that end at once never fill the pool, so none would queue.
const MOST_LAUNCHES: usize = 32;
/// How often missing runners are started while tickets are being written.
const CHECK_RUNNERS: Duration = Duration::from_secs(1);

/// Jobs that need the same.
struct Class {
    needs: Needs,
    /// For each workdir of these jobs with its required paths, the hosts that have seen it.
    workdirs: HashMap<Vec<OsString>, Vec<String>>,
    /// A host that could run these jobs.
    able_host: Option<Host>,
    has_queued: bool,
}

pub struct HostsBatch<'a> {
    context: &'a Context,
    classes: Vec<Class>,
    /// Kept open while workdirs are checked.
    drivers: Option<Drivers>,
    forecast: Option<Forecast>,
    launches: usize,
    enqueuer: Enqueuer<'a>,
    group: PublishGroup<'a>,
    /// The jobs that stand, and have not been returned yet.
    accepted: Vec<Job>,
    lists: ListWriter,
    /// One ticket of each kind that no runner has been told of.
    untold: Vec<Ticket>,
    runners_checked_at: Option<Instant>,
}

impl<'a> HostsBatch<'a> {
    pub fn new(context: &'a Context) -> HostsBatch<'a> {
        let (classes, drivers, forecast, launches, untold, runners_checked_at) = Default::default();
        HostsBatch {
            context,
            classes,
            drivers,
            forecast,
            launches,
            enqueuer: Enqueuer::new(&context.pool),
            group: PublishGroup::new(&context.pool),
            accepted: Vec::new(),
            lists: ListWriter::default(),
            untold,
            runners_checked_at,
        }
    }

    /// Asks one host whether it sees the workdir, which is cheaper than a whole search of the hosts.
    fn sees_workdir(&mut self, host: &Host, workdir: &Workdir) -> Result<bool> {
        let drivers = self.drivers.take().map_or_else(|| Drivers::new(self.context), Ok)?;
        let drivers = self.drivers.insert(drivers);
        let pending = drivers.of(host).check_workdir(workdir.clone());
        Ok(drivers.wait_for(pending).is_ok())
    }

    /// Adds the job to `accepted` once it stands, which for one of a group is later.
    fn launch_or_enqueue(&mut self, job: BatchJob) -> Result<()> {
        let BatchJob { spec, environment, mode, follows_another, may_be_grouped } = job;
        let shortened = self.lists.shorten(&self.context.pool, spec)?;
        let spec = shortened.as_ref().unwrap_or(spec);
        self.drivers = None;
        let may_launch = mode == QueueMode::Queue && !follows_another && self.launches < MOST_LAUNCHES;
        let class = self.classes.iter().position(|class| class.needs.fits_like(&spec.needs));
        if let Some(at) = class.filter(|&at| may_launch && !self.classes[at].has_queued) {
            self.publish_group()?;
            self.launches += 1;
            let job = launch::launch(self.context, spec, environment, mode)?;
            self.classes[at].has_queued = job.is_queued();
            self.accepted.push(job);
            return Ok(());
        }
        let seen_by = class.and_then(|at| self.classes[at].workdirs.get(&paths_of(&spec.workdir))).cloned();
        let ticket = Ticket {
            held: mode == QueueMode::Hold,
            workdir_seen_by: seen_by.unwrap_or_default(),
            ..Ticket::of(spec)
        };
        if may_be_grouped {
            return if self.group.add(spec, environment, ticket) { self.publish_group() } else { Ok(()) };
        }
        self.publish_group()?;
        let job = self.enqueuer.enqueue(spec, environment, &ticket)?;
        self.accepted.push(job);
        self.note_ticket(ticket);
        Ok(())
    }

    fn publish_group(&mut self) -> Result<()> {
        let (jobs, outcome) = self.group.publish();
        for (job, ticket) in jobs {
            self.accepted.push(job);
            self.note_ticket(ticket);
        }
        Ok(outcome?)
    }

    fn note_ticket(&mut self, ticket: Ticket) {
        let is_alike = |known: &Ticket| {
            known.needs.fits_like(&ticket.needs) && known.has_dependencies() == ticket.has_dependencies()
        };
        if !ticket.held && !self.untold.iter().any(is_alike) {
            self.untold.push(ticket);
            self.runners_checked_at = None;
        }
        if !self.untold.is_empty()
            && self.runners_checked_at.is_none_or(|time| time.elapsed() > CHECK_RUNNERS)
        {
            runners::start_missing(self.context, &Hints::load(&self.context.pool), &self.untold);
            self.runners_checked_at = Some(Instant::now());
        }
    }
}

impl BatchSubmitter for HostsBatch<'_> {
    fn validate(&mut self, spec: &Spec) -> Result<()> {
        let at =
            self.classes.iter().position(|class| class.needs.fits_like(&spec.needs)).unwrap_or_else(|| {
                self.classes.push(Class {
                    needs: spec.needs.clone(),
                    workdirs: HashMap::new(),
                    able_host: None,
                    has_queued: false,
                });
                self.classes.len() - 1
            });
        let workdir = paths_of(&spec.workdir);
        if self.classes[at].workdirs.contains_key(&workdir) {
            return Ok(());
        }
        // If this fails, the other jobs with these needs and this workdir have nothing more to report.
        self.classes[at].workdirs.insert(workdir.clone(), Vec::new());
        let seen_by = match self.classes[at].able_host.clone() {
            Some(host) if self.sees_workdir(&host, &spec.workdir)? => vec![host.name],
            _ => {
                let Validation { seen_by, able_host } = launch::validate(self.context, spec)?;
                self.classes[at].able_host = able_host;
                seen_by
            }
        };
        self.classes[at].workdirs.insert(workdir, seen_by);
        Ok(())
    }

    fn forecast(&mut self, spec: &Spec) -> Result<Option<Place>> {
        let forecast = self.forecast.take().map_or_else(|| Forecast::new(self.context), Ok)?;
        Ok(self.forecast.insert(forecast).place(spec))
    }

    fn submit(&mut self, job: BatchJob) -> Result<Vec<Job>> {
        self.launch_or_enqueue(job).map(|()| std::mem::take(&mut self.accepted))
    }

    fn resubmit(&mut self, spec: &Spec, environment: &Environment) -> Result<Job> {
        let job = BatchJob {
            spec,
            environment,
            mode: QueueMode::Queue,
            follows_another: false,
            may_be_grouped: false,
        };
        self.submit(job)?.pop().ok_or_else(|| Failure::failed("the job was not accepted"))
    }

    fn finish(&mut self) -> (Vec<Job>, Result<()>) {
        let published = self.publish_group();
        if !self.untold.is_empty() {
            // The jobs stand by now, so their user must get their ids in any case.
            if let Err(failure) = runners::tell(self.context, &self.untold, Vec::new()) {
                self.context.warn(format!("the jobs may have to wait for your next command: {failure}"));
            }
        }
        (std::mem::take(&mut self.accepted), published)
    }
}

fn paths_of(workdir: &Workdir) -> Vec<OsString> {
    [&workdir.path].into_iter().chain(&workdir.requires).map(|path| path.0.clone()).collect()
}
