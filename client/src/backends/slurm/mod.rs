//! The launcher's side of a pool with `backend = "slurm"`.
//!
//! A job is published and gets its ticket as in any pool, and is then sent to `sbatch` in place of a host. No
//! runner serves the ticket: it only leads commands to the job. Nothing has to stay alive here, unless Slurm limits
//! how many jobs a user may have submitted. The others are then **deferred**, until the sender finds room for them.

mod batch_script;
mod cancel;
mod control;
mod deferred;
mod diagnose;
mod errors;
mod explain;
mod nodes;
mod order;
mod resources;
mod sbatch;
mod sender;
mod shell;
mod step;
mod submit;
mod sync;
mod update;

use std::sync::OnceLock;
use std::time::Duration;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{Answer, Change, Run, SlurmAsk, Spec, SupervisorRequest, Ticket, Wait};
use gpudibs_policy::Needs;
use gpudibs_protocol::JobProcess;

use crate::backend::{
    Backend, BatchSubmitter, Canceller, CleanOptions, CleanReport, ClusterNode, DryRun, Feature, Findings,
    GpuUpdate, GpuWatch, HostReport, Loads, OnGpuUpdate, Overdue, Terminal,
};
use crate::background::unknown_task;
use crate::context::Context;
use crate::failure::Result;
use crate::job::Job;
use crate::link::Link;
use crate::publish::QueueMode;
use crate::request::ResourceOptions;
use crate::stale::StaleAttempts;
use crate::turns::Turns;

pub struct SlurmBackend {
    context: Context,
    /// For the number of GPUs on each, which every job of a sweep may ask for.
    nodes: OnceLock<Vec<ClusterNode>>,
}

impl SlurmBackend {
    pub fn new(context: Context) -> SlurmBackend {
        SlurmBackend { context, nodes: OnceLock::new() }
    }
}

impl Backend for SlurmBackend {
    fn summary(&self) -> String {
        "on Slurm".into()
    }

    fn require(&self, feature: Feature) -> Result<()> {
        errors::require(feature)
    }

    fn resolve_resources(
        &self,
        options: &ResourceOptions,
        old: Option<&SlurmAsk>,
        needs: &mut Needs,
        has_gpu_count: bool,
    ) -> Result<Option<SlurmAsk>> {
        resources::resolve(&self.context, options, old, needs, has_gpu_count, &self.nodes).map(Some)
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        submit::dry_run(&self.context, spec).map(drop)
    }

    fn dry_run(&self, spec: &Spec, _: &Ticket, _: Option<Wait>, _: QueueMode) -> Result<DryRun> {
        submit::dry_run(&self.context, spec)
    }

    fn submit(&self, spec: &Spec, environment: &Environment, mode: QueueMode) -> Result<Job> {
        self.context.catch_interrupts();
        submit::launch(&self.context, spec, environment, mode)
    }

    fn begin_batch(&self) -> Box<dyn BatchSubmitter + '_> {
        Box::new(submit::SlurmBatch::new(&self.context))
    }

    fn begin_cancel(&self) -> Result<Box<dyn Canceller + '_>> {
        Ok(Box::new(cancel::SlurmCanceller { context: &self.context, left: None }))
    }

    fn withdraw(&self, job: &Job) -> Result<()> {
        control::cancel(&self.context, job.attempt.sent()?.map(|sent| sent.slurm_job_id).as_slice());
        Ok(())
    }

    fn reorder(
        &self,
        jobs: &mut [Job],
        change: &Change,
        record: &mut dyn FnMut(&mut Job) -> Option<Ticket>,
    ) -> Result<()> {
        let (pool, is_held) = (&self.context.pool, *change == Change::Hold);
        let were_deferred = Vec::from_iter(jobs.iter().map(|job| job.attempt.deferral().is_some()));
        control::set_held(pool, &Vec::from_iter(jobs.iter().filter(|job| job.is_queued())), is_held)?;
        jobs.iter_mut().for_each(|job| drop(record(job)));
        if were_deferred.contains(&true) {
            // The sender may have sent these meanwhile, by their old tickets.
            let raced =
                jobs.iter().zip(were_deferred).filter(|(job, was_deferred)| *was_deferred && job.is_queued());
            control::set_held(pool, &Vec::from_iter(raced.map(|(job, _)| job)), is_held)?;
            deferred::ensure_sender(&self.context);
        }
        Ok(())
    }

    fn change_terms(&self, job: &Job, new: &Spec) -> Result<bool> {
        update::change_terms(&self.context.pool, job, new)
    }

    fn limit_batch(&self, jobs: &[Job], max_running: u32) -> Result<()> {
        update::limit_batch(&self.context.pool, jobs, max_running)
    }

    fn ask_supervisor(&self, job: &Job, request: SupervisorRequest) -> Result<Answer> {
        update::ask_supervisor(&self.context.pool, job, request)
    }

    fn explain(&self, jobs: &mut [&mut Job]) {
        explain::explain(&self.context.pool, jobs);
    }

    fn overdue(&self, _jobs: &[Job]) -> Vec<Overdue> {
        Vec::from_iter(
            sync::is_due(&self.context.pool).then(|| Overdue { is_routine: true, ..Overdue::default() }),
        )
    }

    fn reconcile(&self, _stale: StaleAttempts, _hosts_to_probe: &[String]) -> Result<()> {
        let mut turns = Turns::new(&self.context.pool);
        if turns.take("sync", "") && sync::is_due(&self.context.pool) { self.refresh_ends() } else { Ok(()) }
    }

    fn refresh_ends(&self) -> Result<()> {
        sync::sync(&self.context).map(drop)
    }

    fn clean(&self, stale: StaleAttempts, _options: &CleanOptions) -> Result<CleanReport> {
        let mut report = CleanReport::default();
        report.add_settled([stale.stranded, sync::sync(&self.context)?].concat());
        Ok(report)
    }

    fn run_service(&self, task: &str, _arguments: &[String]) -> Result<()> {
        if task == deferred::SENDER_TASK { sender::run(&self.context) } else { Err(unknown_task(task)) }
    }

    fn gpus(&self, needs: &Needs, _is_cached: bool) -> Result<Vec<HostReport>> {
        nodes::reports(&self.context.pool, needs)
    }

    fn watch_gpus(&self, needs: Needs, interval: Duration) -> Result<GpuWatch> {
        let pool = self.context.pool.clone();
        let hosts = nodes::reports(&pool, &needs)?.into_iter().map(|report| report.host).collect();
        let interval = interval.max(pool.settings.slurm.interval);
        let run = move |on_update: OnGpuUpdate| {
            let update = |report| Ok(GpuUpdate { report, loads: Loads::new() });
            while match nodes::reports(&pool, &needs) {
                Ok(reports) => reports.into_iter().map(update).all(&mut *on_update),
                Err(failure) => on_update(Err(failure)),
            } {
                std::thread::sleep(interval);
            }
        };
        Ok(GpuWatch { hosts, interval, run: Box::new(run) })
    }

    fn attach(&self, job: &Job, terminal: Terminal) -> Result<()> {
        shell::attach(&self.context, job, terminal)
    }

    fn processes(&self, run: &Run, patience: Duration) -> Result<Vec<JobProcess>> {
        step::processes(&self.context, run, patience)
    }

    fn connect_for_exec(&self, run: &Run) -> Result<Link> {
        step::connect_for_exec(&self.context, run)
    }

    fn diagnose(&self, findings: &mut Findings) -> Result<()> {
        diagnose::diagnose(&self.context, findings);
        Ok(())
    }
}
