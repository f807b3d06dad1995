//! The back end for a lab's own hosts: gpudibs chooses the cards, locks them, and keeps the queue.

mod attach;
mod autostart;
mod batch;
mod booking;
mod cancel;
mod clean;
mod default_vendor;
mod diagnose;
mod driver;
mod drivers;
mod explain;
mod gpus;
mod launch;
mod leftovers;
mod locks;
mod names;
mod network;
mod overdue;
mod reconcile;
mod requests;
mod resources;
mod runners;
mod ssh;
mod start_times;
mod survey;
mod synced;
mod waiting;

use std::time::Duration;

use gpudibs_jobs::dependency_list::ListWriter;
use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{
    Answer, AttemptId, Change, Run, SlurmAsk, Spec, SupervisorRequest, Ticket, Tickets, Wait,
};
use gpudibs_locks::Booking;
use gpudibs_policy::{HostView, Needs, Vendor, count};
use gpudibs_pool::{Host, Timestamp};
use gpudibs_protocol::synced::{PruneCode, PrunedCode};
use gpudibs_protocol::{JobProcess, Survey};

use self::default_vendor::DefaultVendor;
use self::drivers::Drivers;
pub use self::ssh::SshCommands;
use crate::backend::{
    AutostartReport, Backend, BatchSubmitter, BookingTime, Canceller, CleanOptions, CleanReport, DryRun,
    Feature, Findings, GpuWatch, HostReport, LockReport, NewBooking, Overdue, Ranking, Terminal,
};
use crate::background::unknown_task;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::Job;
use crate::link::Link;
use crate::publish::QueueMode;
use crate::request::ResourceOptions;
use crate::stale::StaleAttempts;

pub struct HostsBackend {
    context: Context,
    default_vendor: DefaultVendor,
}

impl HostsBackend {
    pub fn new(context: Context) -> HostsBackend {
        HostsBackend { context, default_vendor: DefaultVendor::default() }
    }
}

impl Backend for HostsBackend {
    fn summary(&self) -> String {
        count(self.context.pool.settings.hosts.len(), "host")
    }

    fn require(&self, feature: Feature) -> Result<()> {
        if feature == Feature::SlurmOptions { Err(feature.unsupported()) } else { Ok(()) }
    }

    fn check_host_names(&self, names: &[String]) -> Result<()> {
        names::check_host_names(&self.context, names)
    }

    fn resolve_resources(
        &self,
        options: &ResourceOptions,
        _old: Option<&SlurmAsk>,
        needs: &mut Needs,
        has_gpu_count: bool,
    ) -> Result<Option<SlurmAsk>> {
        resources::resolve(&self.context, options, needs, has_gpu_count).map(|()| None)
    }

    fn default_vendor(&self) -> Vendor {
        self.default_vendor.get(&self.context)
    }

    fn reconsider_vendor(&self) -> bool {
        self.default_vendor.reconsider(&self.context)
    }

    fn warn_of_logout(&self) {
        runners::warn_of_logout(&self.context);
    }

    fn prepare_to_submit(&self) -> Result<()> {
        runners::replace_outdated(&self.context)
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        launch::validate(&self.context, spec).map(drop)
    }

    fn dry_run(&self, spec: &Spec, ticket: &Ticket, wait: Option<Wait>, mode: QueueMode) -> Result<DryRun> {
        launch::dry_run(&self.context, spec, ticket, wait, mode)
    }

    fn submit(&self, spec: &Spec, environment: &Environment, mode: QueueMode) -> Result<Job> {
        let shortened = ListWriter::default().shorten(&self.context.pool, spec)?;
        launch::launch(&self.context, shortened.as_ref().unwrap_or(spec), environment, mode)
    }

    fn begin_batch(&self) -> Box<dyn BatchSubmitter + '_> {
        Box::new(batch::HostsBatch::new(&self.context))
    }

    fn begin_cancel(&self) -> Result<Box<dyn Canceller + '_>> {
        Ok(Box::new(cancel::HostCanceller::new(&self.context)?))
    }

    /// Runners read changed tickets by themselves. But while all jobs were on hold, there may have been no runner.
    fn reorder(
        &self,
        jobs: &mut [Job],
        change: &Change,
        record: &mut dyn FnMut(&mut Job) -> Option<Ticket>,
    ) -> Result<()> {
        let changed = jobs.iter_mut().filter_map(|job| Some((record(job)?, job.attempt.id.clone())));
        let (tickets, ids): (Vec<_>, Vec<_>) = changed.unzip();
        if *change == Change::Release && !tickets.is_empty() {
            runners::tell(&self.context, &tickets, ids)?;
        } else if *change == Change::Hold {
            // Runners leave once all jobs are on hold.
            Tickets::mine(&self.context.pool)?.wake_runners()?;
        }
        Ok(())
    }

    /// The jobs may now fit a full host, or a host that has no runner.
    fn tell_of_updates(&self, mut tickets: Vec<(AttemptId, Ticket)>) -> Result<()> {
        tickets.retain(|(_, ticket)| !ticket.held);
        let (mut ids, tickets): (Vec<_>, Vec<_>) = tickets.into_iter().unzip();
        // One id has the runner read all tickets that have changed.
        ids.truncate(1);
        if ids.is_empty() { Ok(()) } else { runners::tell(&self.context, &tickets, ids) }
    }

    fn ask_supervisor(&self, job: &Job, request: SupervisorRequest) -> Result<Answer> {
        requests::ask(&self.context, job, request)
    }

    fn explain(&self, jobs: &mut [&mut Job]) {
        explain::explain(&self.context, jobs, false);
    }

    fn explain_with_starts(&self, jobs: &mut [&mut Job]) {
        explain::explain(&self.context, jobs, true);
    }

    fn overdue(&self, jobs: &[Job]) -> Vec<Overdue> {
        overdue::overdue(&self.context, jobs)
    }

    fn reconcile(&self, stale: StaleAttempts, hosts_to_probe: &[String]) -> Result<()> {
        reconcile::reconcile(&self.context, stale, hosts_to_probe)
    }

    fn clean(&self, stale: StaleAttempts, options: &CleanOptions) -> Result<CleanReport> {
        clean::clean(&self.context, stale, options)
    }

    fn set_autostart(&self, hosts: &[String], is_on: bool) -> Result<Vec<AutostartReport>> {
        autostart::set(&self.context, hosts, is_on)
    }

    fn run_service(&self, task: &str, arguments: &[String]) -> Result<()> {
        match (task, arguments) {
            (synced::RUNNER_TASK, [host]) => synced::runner::run(&self.context, host),
            _ => Err(unknown_task(task)),
        }
    }

    fn fetch_results(&self, jobs: &mut [Job]) -> Result<bool> {
        leftovers::fetch_results(&self.context, jobs)
    }

    fn hosts_with_code(&self) -> Result<Vec<(Host, Timestamp)>> {
        leftovers::hosts_with_code(&self.context)
    }

    fn prune_code(&self, requests: Vec<(Host, PruneCode)>) -> Result<Vec<(String, PrunedCode)>> {
        leftovers::prune_code(&self.context, requests)
    }

    fn gpus(&self, needs: &Needs, is_cached: bool) -> Result<Vec<HostReport>> {
        gpus::list(&self.context, needs, is_cached)
    }

    fn watch_gpus(&self, needs: Needs, interval: Duration) -> Result<GpuWatch> {
        gpus::watch(&self.context, &needs, interval)
    }

    fn probe(&self, host: &Host) -> Result<HostView> {
        let mut drivers = Drivers::new(&self.context)?;
        let pending = drivers.of(host).survey(Survey::of_gpus());
        drivers.wait_for(pending).map_err(|error| Failure::failed(error.to_string()))
    }

    fn locks(&self) -> Result<Vec<LockReport>> {
        locks::list(&self.context)
    }

    fn rank(&self, needs: Needs, time_limit_ms: Option<u64>) -> Result<Ranking> {
        launch::rank(&self.context, needs, time_limit_ms)
    }

    fn book(&self, needs: &Needs, time: BookingTime, note: Option<&str>) -> Result<NewBooking> {
        booking::book(&self.context, needs, time, note)
    }

    fn unbook(&self, booking: &Booking) -> Result<()> {
        booking::unbook(&self.context, booking)
    }

    fn attach(&self, job: &Job, terminal: Terminal) -> Result<()> {
        attach::attach(&self.context, job, terminal)
    }

    fn processes(&self, run: &Run, patience: Duration) -> Result<Vec<JobProcess>> {
        attach::processes(&self.context, run, patience)
    }

    fn connect_for_exec(&self, run: &Run) -> Result<Link> {
        attach::connect_for_exec(&self.context, run)
    }

    fn diagnose(&self, findings: &mut Findings) -> Result<()> {
        diagnose::diagnose(&self.context, findings)
    }
}
