//! A back end for unit tests: one host whose cards exist only in memory. Its jobs run nothing, and end when told to.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::index::Heartbeat;
use gpudibs_jobs::{
    Attempt, AttemptId, Change, Claim, Claimant, End, GivenGpu, Launcher, Node, Run, Spec, Ticket, Wait,
    Waitlist, claim_for_run, settle,
};
use gpudibs_locks::Holder;
use gpudibs_policy::{Gpu, Needs};
use gpudibs_pool::{Timestamp, account, random_hex};

use crate::backend::{
    Backend, BatchJob, BatchSubmitter, Canceller, CleanOptions, CleanReport, DryRun, Feature, Findings,
    GpuWatch, HostReport, Overdue, Place,
};
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::{Job, command_line, describe_wait};
use crate::publish::{self, QueueMode};
use crate::stale::StaleAttempts;

const HOST: &str = "memory";

pub struct MemoryBackend {
    context: Context,
    /// The attempt on each card.
    cards: Mutex<Vec<Option<AttemptId>>>,
}

impl MemoryBackend {
    pub fn new(context: Context, cards: usize) -> MemoryBackend {
        MemoryBackend { context, cards: vec![None; cards].into() }
    }

    fn cards(&self) -> MutexGuard<'_, Vec<Option<AttemptId>>> {
        self.cards.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn free_cards(&self) -> Vec<u32> {
        (0..)
            .zip(self.cards().iter())
            .filter(|(_, attempt)| attempt.is_none())
            .map(|(index, _)| index)
            .collect()
    }

    /// Starts or skips whatever is due.
    fn schedule(&self) -> Result<()> {
        let pool = &self.context.pool;
        let mut list = Waitlist::read(pool, &account::my_name());
        list.skip_jobs_with_failed_dependencies(pool)?;
        for entry in list.entries.iter().filter(|entry| entry.is_ready(Timestamp::now())) {
            let (attempt, free) = (Attempt::open_mine(pool, &entry.id)?, self.free_cards());
            if let Some(indices) = free
                .get(..entry.ticket.needs.gpus as usize)
                .filter(|_| attempt.has_claim().is_ok_and(|has| !has))
            {
                let gpus =
                    indices.iter().map(|&index| GivenGpu::of(&Gpu { index, ..Gpu::default() })).collect();
                let Launcher { machine, process, .. } = Launcher::myself();
                let run = Run::new(
                    Node { host: HOST.into(), gpus },
                    Holder { machine, supervisor: process, group: process },
                    HOST.into(),
                );
                let heartbeat =
                    Heartbeat { attempt: entry.id.clone(), host: Some(HOST.into()), token: random_hex() };
                let claim = Claim { token: heartbeat.token.clone(), by: Claimant::Run(run) };
                if claim_for_run(pool, &attempt, &attempt.spec()?, &claim, &heartbeat)?.is_some() {
                    continue;
                }
                indices.iter().for_each(|&index| self.cards()[index as usize] = Some(entry.id.clone()));
            }
        }
        Ok(())
    }

    pub fn end(&self, id: &AttemptId, end: End) -> Result<()> {
        settle::declare(&self.context.pool, &Attempt::open_mine(&self.context.pool, id)?, &end)?;
        self.cards().iter_mut().for_each(|card| drop(card.take_if(|attempt| attempt == id)));
        self.schedule()
    }
}

impl Backend for MemoryBackend {
    fn summary(&self) -> String {
        "in memory".into()
    }

    fn require(&self, feature: Feature) -> Result<()> {
        if feature == Feature::Priority { Ok(()) } else { Err(feature.unsupported()) }
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        if spec.needs.gpus as usize > self.cards().len() {
            Err(Failure::usage("there are too few cards"))
        } else {
            Ok(())
        }
    }

    fn dry_run(&self, spec: &Spec, _: &Ticket, wait: Option<Wait>, _: QueueMode) -> Result<DryRun> {
        let forecast = wait.as_ref().map_or("it may start".into(), describe_wait);
        Ok(DryRun::Script { script: command_line(spec), forecast, latest_start: None })
    }

    fn submit(&self, spec: &Spec, environment: &Environment, mode: QueueMode) -> Result<Job> {
        self.validate(spec)?;
        let job = publish::enqueue_unsent(&self.context.pool, spec, environment, mode)?;
        self.schedule().and_then(|()| job.reopened())
    }

    fn begin_batch(&self) -> Box<dyn BatchSubmitter + '_> {
        Box::new(MemoryBatch { backend: self, free: self.free_cards() })
    }

    fn begin_cancel(&self) -> Result<Box<dyn Canceller + '_>> {
        Ok(Box::new(self))
    }

    fn reorder(
        &self,
        jobs: &mut [Job],
        _: &Change,
        record: &mut dyn FnMut(&mut Job) -> Option<Ticket>,
    ) -> Result<()> {
        jobs.iter_mut().for_each(|job| drop(record(job)));
        self.schedule()
    }

    fn explain(&self, _jobs: &mut [&mut Job]) {}

    fn overdue(&self, _jobs: &[Job]) -> Vec<Overdue> {
        Vec::new()
    }

    fn reconcile(&self, _: StaleAttempts, _: &[String]) -> Result<()> {
        self.schedule()
    }

    fn clean(&self, _: StaleAttempts, _: &CleanOptions) -> Result<CleanReport> {
        self.schedule().map(|()| CleanReport::default())
    }

    fn gpus(&self, _: &Needs, _: bool) -> Result<Vec<HostReport>> {
        Err(Failure::usage("these cards are not listed"))
    }

    fn watch_gpus(&self, _: Needs, _: Duration) -> Result<GpuWatch> {
        Err(Failure::usage("these cards are not listed"))
    }

    fn diagnose(&self, _: &mut Findings) -> Result<()> {
        Ok(())
    }
}

struct MemoryBatch<'a> {
    backend: &'a MemoryBackend,
    /// The cards that no forecast has given out.
    free: Vec<u32>,
}

impl BatchSubmitter for MemoryBatch<'_> {
    fn validate(&mut self, spec: &Spec) -> Result<()> {
        self.backend.validate(spec)
    }

    fn forecast(&mut self, spec: &Spec) -> Result<Option<Place>> {
        let gpus = spec.needs.gpus as usize;
        Ok((gpus <= self.free.len()).then(|| (HOST.into(), self.free.drain(..gpus).collect())))
    }

    fn resubmit(&mut self, spec: &Spec, environment: &Environment) -> Result<Job> {
        self.backend.submit(spec, environment, QueueMode::Queue)
    }

    fn submit(&mut self, job: BatchJob) -> Result<Vec<Job>> {
        Ok(vec![self.backend.submit(job.spec, job.environment, job.mode)?])
    }

    fn finish(&mut self) -> (Vec<Job>, Result<()>) {
        (Vec::new(), Ok(()))
    }
}

impl Canceller for &MemoryBackend {
    fn notify(&mut self, _: &[Job], running: Vec<(AttemptId, Run)>, _: Duration) {
        running.iter().for_each(|(id, _)| self.end(id, End::cancelled()).expect("the pool can be written"));
    }

    fn slack(&self) -> Duration {
        Duration::ZERO
    }

    fn explain_delay(&mut self, _: &[&Job], failure: Failure) -> Failure {
        failure
    }
}
