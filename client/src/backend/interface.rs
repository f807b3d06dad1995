//! The traits that a back end implements.

use std::time::Duration;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{Answer, AttemptId, Change, Run, SlurmAsk, Spec, SupervisorRequest, Ticket, Wait};
use gpudibs_locks::Booking;
use gpudibs_policy::{HostView, Needs, Vendor};
use gpudibs_pool::{Host, Timestamp};
use gpudibs_protocol::JobProcess;
use gpudibs_protocol::synced::{PruneCode, PrunedCode};

use super::feature::Feature;
use super::findings::Findings;
use super::gpus::{GpuWatch, HostReport};
use super::reports::{
    AutostartReport, BookingTime, CleanOptions, CleanReport, DryRun, LockReport, NewBooking, Overdue, Place,
    Ranking,
};
use crate::background::unknown_task;
use crate::failure::{Failure, Result};
use crate::job::Job;
use crate::link::Link;
use crate::publish::QueueMode;
use crate::request::ResourceOptions;
use crate::stale::StaleAttempts;

/// What places a pool's jobs. Every back end keeps the same job folders and tickets, so reading jobs needs none.
///
/// A method with a default is for something that a back end may lack.
pub trait Backend: Send + Sync {
    /// A few words for `doctor`, such as "4 hosts".
    fn summary(&self) -> String;

    /// Fails, with the reason, unless the back end supports the feature.
    fn require(&self, feature: Feature) -> Result<()>;

    /// Fails if a name cannot be that of a host.
    fn check_host_names(&self, _names: &[String]) -> Result<()> {
        Ok(())
    }

    /// The vendor for a new job that names none.
    fn default_vendor(&self) -> Vendor {
        Vendor::Nvidia
    }

    /// Works the default vendor out anew, from what the hosts have told since. Returns whether it has changed.
    fn reconsider_vendor(&self) -> bool {
        false
    }

    /// Works out what a job asks for beside its cards, and may set their count. `old` is what the job's last attempt
    /// asked for, and `has_gpu_count` says whether `--gpus` was given.
    fn resolve_resources(
        &self,
        options: &ResourceOptions,
        _old: Option<&SlurmAsk>,
        needs: &mut Needs,
        _has_gpu_count: bool,
    ) -> Result<Option<SlurmAsk>> {
        options.apply_to_each_host(needs).map(|()| None)
    }

    /// Warns if a logout from this machine would harm the jobs that are about to be submitted.
    fn warn_of_logout(&self) {}

    /// Called before a command publishes its first job.
    fn prepare_to_submit(&self) -> Result<()> {
        Ok(())
    }

    /// Fails if the job could never run. Submits nothing.
    fn validate(&self, spec: &Spec) -> Result<()>;

    /// What [`Backend::submit`] would do. `wait` is why the job may not start yet.
    fn dry_run(&self, spec: &Spec, ticket: &Ticket, wait: Option<Wait>, mode: QueueMode) -> Result<DryRun>;

    /// Publishes the job. Returns once it has started, has ended, or will be started without this process.
    fn submit(&self, spec: &Spec, environment: &Environment, mode: QueueMode) -> Result<Job>;

    fn begin_batch(&self) -> Box<dyn BatchSubmitter + '_>;

    fn begin_cancel(&self) -> Result<Box<dyn Canceller + '_>>;

    /// Called after a waiting job has been given its end without the back end.
    fn withdraw(&self, _job: &Job) -> Result<()> {
        Ok(())
    }

    /// Holds, releases or reorders waiting jobs. `record` writes the change into one job's files, and returns the job's new ticket unless
    /// it has failed.
    fn reorder(
        &self,
        jobs: &mut [Job],
        change: &Change,
        record: &mut dyn FnMut(&mut Job) -> Option<Ticket>,
    ) -> Result<()>;

    /// Called before a waiting job's new terms are recorded. Returns false if it is to be called again afterwards.
    fn change_terms(&self, _job: &Job, _new: &Spec) -> Result<bool> {
        Ok(true)
    }

    /// Called before a batch's new `--max-running` is recorded, with its unfinished jobs.
    fn limit_batch(&self, _jobs: &[Job], _max_running: u32) -> Result<()> {
        Ok(())
    }

    /// Called after waiting jobs have been updated, with their new tickets.
    fn tell_of_updates(&self, _tickets: Vec<(AttemptId, Ticket)>) -> Result<()> {
        Ok(())
    }

    /// Puts a request to the supervisor of a running job.
    fn ask_supervisor(&self, _job: &Job, _request: SupervisorRequest) -> Result<Answer> {
        Err(Feature::Requests.unsupported())
    }

    /// Adds to each unfinished job's note why it waits, from files alone.
    fn explain(&self, jobs: &mut [&mut Job]);

    /// As [`Backend::explain`], with each waiting job's latest likely start. That may read many more files.
    fn explain_with_starts(&self, jobs: &mut [&mut Job]) {
        self.explain(jobs);
    }

    /// What has gone quiet for too long, among these jobs and the user's others. This only reads files.
    fn overdue(&self, jobs: &[Job]) -> Vec<Overdue>;

    /// Asks about attempts that have gone quiet, and ends the dead ones. It runs in the background, and may be slow.
    fn reconcile(&self, stale: StaleAttempts, hosts_to_probe: &[String]) -> Result<()>;

    /// Writes the ends that only the back end knows of, if it can be asked for all of them at once.
    fn refresh_ends(&self) -> Result<()> {
        Ok(())
    }

    /// Reconciles now, on every host, and says what was done.
    fn clean(&self, stale: StaleAttempts, options: &CleanOptions) -> Result<CleanReport>;

    /// Has these hosts, or for none all hosts, take up the user's queue after a reboot, or no longer do so.
    fn set_autostart(&self, _hosts: &[String], _is_on: bool) -> Result<Vec<AutostartReport>> {
        Err(Feature::Autostart.unsupported())
    }

    /// Runs one of the back end's own background tasks to its end.
    fn run_service(&self, task: &str, _arguments: &[String]) -> Result<()> {
        Err(unknown_task(task))
    }

    /// Brings in the results that are not in the pool yet. Returns whether nothing stood in the way.
    fn fetch_results(&self, _jobs: &mut [Job]) -> Result<bool> {
        Ok(true)
    }

    /// The hosts that keep versions of the user's code and that answer, each with the time on its clock.
    fn hosts_with_code(&self) -> Result<Vec<(Host, Timestamp)>> {
        Ok(Vec::new())
    }

    /// Returns what each host that answered has deleted.
    fn prune_code(&self, _requests: Vec<(Host, PruneCode)>) -> Result<Vec<(String, PrunedCode)>> {
        Ok(Vec::new())
    }

    /// The cards of the hosts that `needs` allows. If `is_cached`, no host is asked.
    fn gpus(&self, needs: &Needs, is_cached: bool) -> Result<Vec<HostReport>>;

    /// Prepares to list those cards again and again.
    fn watch_gpus(&self, needs: Needs, interval: Duration) -> Result<GpuWatch>;

    /// One host's cards as they are now, for [`Feature::TestJobs`].
    fn probe(&self, _host: &Host) -> Result<HostView> {
        Err(Feature::TestJobs.unsupported())
    }

    fn locks(&self) -> Result<Vec<LockReport>> {
        Ok(Vec::new())
    }

    fn rank(&self, _needs: Needs, _time_limit_ms: Option<u64>) -> Result<Ranking> {
        Err(Feature::Advise.unsupported())
    }

    fn book(&self, _needs: &Needs, _time: BookingTime, _note: Option<&str>) -> Result<NewBooking> {
        Err(Feature::Book.unsupported())
    }

    fn unbook(&self, _booking: &Booking) -> Result<()> {
        Err(Feature::Unbook.unsupported())
    }

    /// Connects the user's terminal to an interactive job. Returns once its command has exited, or on an interrupt.
    fn attach(&self, _job: &Job, _terminal: Terminal) -> Result<()> {
        Err(Feature::Shell.unsupported())
    }

    /// The processes that one supervisor of the user's runs. It gives up after `patience`.
    fn processes(&self, _run: &Run, _patience: Duration) -> Result<Vec<JobProcess>> {
        Err(Feature::Exec.unsupported())
    }

    /// A link on which that supervisor takes a [command](gpudibs_protocol::terminal::ExecCommand).
    fn connect_for_exec(&self, _run: &Run) -> Result<Link> {
        Err(Feature::Exec.unsupported())
    }

    fn diagnose(&self, findings: &mut Findings) -> Result<()>;
}

/// Submits the jobs of one command, and may hold some back in order to send them together.
pub trait BatchSubmitter {
    /// As [`Backend::validate`]. It is called for every job, and should ask once for jobs that are alike.
    fn validate(&mut self, spec: &Spec) -> Result<()>;

    /// Where a job that may start would do so, after those that were forecast before it. `None` if it would queue.
    fn forecast(&mut self, _spec: &Spec) -> Result<Option<Place>> {
        Ok(None)
    }

    /// Returns the jobs that have been accepted since the last call.
    fn submit(&mut self, job: BatchJob) -> Result<Vec<Job>>;

    /// Submits a job's next attempt, which is never held back.
    fn resubmit(&mut self, spec: &Spec, environment: &Environment) -> Result<Job>;

    /// Sends whatever was held back, and returns the jobs that were accepted as a result, even after a failure.
    fn finish(&mut self) -> (Vec<Job>, Result<()>);
}

pub struct BatchJob<'a> {
    pub spec: &'a Spec,
    pub environment: &'a Environment,
    pub mode: QueueMode,
    /// It depends on another job of the same command.
    pub follows_another: bool,
    /// No other submit can look for it by a name or a key, so it may be published later, together with others.
    pub may_be_grouped: bool,
}

/// Hastens cancels that are recorded in the jobs' folders already.
pub trait Canceller {
    /// Called in each round. `running` are the attempts that have been cancelled in this round, after their start.
    fn notify(&mut self, jobs: &[Job], running: Vec<(AttemptId, Run)>, waited: Duration);

    /// Called once, when these jobs have not ended at once.
    fn insist(&mut self, _unfinished: &[&Job]) {}

    /// Waits for at most `longest`.
    fn wait(&mut self, _unfinished: &[&Job], longest: Duration) {
        std::thread::sleep(longest);
    }

    /// Called once all the jobs have ended.
    fn finish(&mut self) {}

    /// How long a stop may take beside the jobs' grace period.
    fn slack(&self) -> Duration;

    /// Adds why these jobs have not ended in time, and what to do.
    fn explain_delay(&mut self, unfinished: &[&Job], failure: Failure) -> Failure;
}

/// The caller's side of [`Backend::attach`].
pub struct Terminal<'a> {
    /// Waits until the job runs, and returns where. `None` if it has ended first, or on an interrupt.
    pub await_start: &'a mut dyn FnMut() -> Result<Option<Run>>,
    /// Passes keys and screen between the user and the link, until either ends.
    pub relay: &'a mut dyn FnMut(Link) -> Result<()>,
}
