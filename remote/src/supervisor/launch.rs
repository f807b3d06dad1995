//! Launching a job: lock its cards, probe them again, claim the attempt, and let the leader run.

use std::io;
use std::sync::Arc;

use gpudibs_jobs::environment::{self, Environment};
use gpudibs_jobs::index::Heartbeat;
use gpudibs_jobs::{
    Attempt, AttemptId, Claim, Claimant, End, Evidence, GivenGpu, Run, Spec, Stop, Tickets, claim_for_run,
    settle,
};
use gpudibs_locks::machine_wide::reserve_port;
use gpudibs_locks::{Holder, Machine, ProcessId};
use gpudibs_pool::{Error, OrLog, Pool, Timestamp, fault, random_hex};
use gpudibs_process::cgroup::MemoryCgroup;
use gpudibs_process::sys;
use gpudibs_protocol::{Start, StartOutcome};
use nix::unistd::Pid;

use super::launch_steps::{Launch, NotStarted};
use super::leader::{self, Leader, Release};
use super::output::Output;
use super::running_job::RunningJob;
use super::watchdog::Watchdog;
use super::{finish, offer, watch};
use crate::hand_over::hand_over;
use crate::preempt;
use crate::script::{Devices, Ports};

/// How a job comes by its GPUs.
pub enum Placement<'a> {
    Locking(&'a Start),
    InSlurm(Allocation),
}

/// Does ahead of time the work that every launch needs, before the supervisor is given its job.
pub fn warm_up(pool: &Pool) {
    Machine::this();
    // The launch itself reports what is wrong with the folder.
    let _ = pool.in_my_home(|_| Ok(()));
}

pub fn launch(pool: Pool, host: &str, id: &AttemptId, placing: Placement) -> Result<RunningJob, NotStarted> {
    let attempt = Attempt::open_mine(&pool, id)?;
    if attempt.has_claim()? {
        return Err(NotStarted(StartOutcome::Claimed));
    }
    let (spec, mut sent) = read_job(&pool, &attempt, &placing)?;
    let input = leader::input(&spec, &mut sent)?;
    let environment = match placing {
        Placement::Locking(_) => environment::for_job(&spec, sent, pool.settings.host(host).transport),
        Placement::InSlurm(_) => gpudibs_slurm::job_environment(sent),
    };
    let (output, writers) = Output::open(&attempt, spec.file_mode)
        .map_err(|error| NotStarted(StartOutcome::Failed(error.to_string())))?;
    let leader = Leader::fork(&attempt, &spec, &environment, input, writers)?;

    fault::point("fork", attempt.dir.path());
    let heartbeat = Heartbeat { attempt: attempt.id.clone(), host: Some(host.into()), token: random_hex() };
    let holder = Holder {
        machine: Machine::this().clone(),
        supervisor: ProcessId::myself(),
        group: ProcessId::of(leader.pid.as_raw()),
    };
    let this = Launch { pool: &pool, attempt: &attempt, spec: &spec, host, token: &heartbeat.token, holder };
    let (mut reserved, mut calls, mut earlier_pids) = (Vec::new(), None, Vec::new());
    let (held, placed) = match placing {
        Placement::Locking(start) => {
            calls = start.needs.preemptible.then(|| preempt::listen(this.token)).transpose()?.flatten();
            earlier_pids.extend(start.gpus.iter().flat_map(|gpu| &gpu.processes).map(|process| process.pid));
            let (held, promise) = this.lock(start)?;
            let verified =
                this.lock_machine_wide(start, &mut reserved).and_then(|()| this.verify(start, &environment));
            (Some(held), verified.map(|(gpus, devices)| (this.run(gpus, promise.as_ref()), devices)))
        }
        Placement::InSlurm(Allocation { gpus, slurm_job_id, hosts, visible, variables }) => {
            (None, Ok((this.run(gpus, None).in_slurm(slurm_job_id, hosts), Devices { visible, variables })))
        }
    };
    let claimed = placed.and_then(|(run, devices)| {
        let ((master, for_master), (spare, for_spare)) = (reserve_port()?, reserve_port()?);
        reserved.extend([for_master, for_spare]);
        let prepared = this.prepare(&run, &devices, Ports { master, spare }, &environment);
        if let Err(error) = &prepared
            && error.downcast_ref().is_some_and(Error::is_disk_full)
        {
            return Err(NotStarted(StartOutcome::Failed(error.to_string())));
        }
        let (signals, claim) =
            (watch::listen()?, Claim { token: heartbeat.token.clone(), by: Claimant::Run(run.clone()) });
        if run.unshared.is_some() {
            offer::offer_and_wait(&pool, &attempt, &claim, &signals)?;
        }
        claim_for_run(&pool, &attempt, &spec, &claim, &heartbeat)?
            .map_or(Ok((signals, run, prepared)), |why| Err(NotStarted(why.into())))
    });
    let (signals, run, prepared) = match claimed {
        Ok(claimed) => claimed,
        Err(refusal) => {
            drop(reserved);
            held.map(|held| held.release_unused(&pool).or_log("release unused cards"));
            // A runner elsewhere may have counted these cards against its user's limit.
            if pool.settings.limits.gpus_per_user.is_some() {
                Tickets::mine(&pool)
                    .and_then(|tickets| tickets.notify_runners())
                    .or_log("notify the runners");
            }
            return Err(refusal);
        }
    };

    // Once the job runs, nothing that ends it may wait for the disk.
    if !run.is_preemptible() {
        gpudibs_jobs::note_start(&pool).or_log("record the start for fair share");
    }
    if !attempt.dir.is_local() {
        sys::pin_program();
    }

    // The attempt is ours now, so whatever goes wrong must end it.
    let prepared = if attempt.is_cancel_requested() {
        drop(prepared);
        Err(End::cancelled())
    } else if let Some(end) = end_if_outdated(&attempt, &spec) {
        drop(prepared);
        Err(end)
    } else {
        let prepare = || -> Result<_, Box<dyn std::error::Error>> {
            let variables = prepared?.publish()?;
            let watchdog = run
                .slurm_job_id
                .is_none()
                .then(|| Watchdog::start(&pool, &attempt, leader.pid, &output, &reserved));
            Ok((variables, watchdog.transpose()?))
        };
        prepare().map_err(End::unstarted)
    };
    match prepared {
        Ok((variables, watchdog)) => Ok(RunningJob {
            cgroup: limit_memory(&run, &heartbeat.token, leader.pid, watchdog.as_ref()),
            leader: leader.release(&Release { variables, cpus: run.terms.clone().unwrap_or_default().cpus }),
            calls,
            earlier_pids,
            pool: Arc::new(pool),
            attempt,
            spec,
            run,
            heartbeat,
            held,
            reserved,
            output,
            watchdog,
            signals,
        }),
        Err(end) => {
            drop((leader, reserved));
            finish::record(&pool, &attempt, &spec, &end, held);
            if end.retry && run.slurm_job_id.is_none() && run.unshared.is_none() {
                hand_over(&pool, host, &[]).or_log("start a runner");
            }
            Err(NotStarted(StartOutcome::Claimed))
        }
    }
}

/// The end of an attempt that may have been updated since its spec was read. Its job goes on with the next attempt.
fn end_if_outdated(attempt: &Attempt, spec: &Spec) -> Option<End> {
    let end =
        || End::judge(&Evidence { stop: Some(Stop::Outdated), ..Evidence::default() }, Timestamp::now());
    match attempt.revision() {
        Ok(revision) => (revision != spec.revision).then(end),
        Err(error) => Some(End { reason: Some(format!("not started: {error}")), ..end() }),
    }
}

/// The watchdog goes into the cgroup too, so that it outlasts the job and can be read at the end.
fn limit_memory(run: &Run, token: &str, leader: Pid, watchdog: Option<&Watchdog>) -> Option<MemoryCgroup> {
    MemoryCgroup::create(token, [leader, watchdog?.pid], run.terms.as_ref()?.memory_mb?)
}

/// Reads the spec and the environment. If either is gone or damaged the job is ended, as no other host could run it.
fn read_job(pool: &Pool, attempt: &Attempt, placing: &Placement) -> Result<(Spec, Environment), NotStarted> {
    let revision = if let Placement::Locking(start) = placing { Some(start.revision) } else { None };
    // A change that comes later is found by the claim.
    let spec = if revision == Some(0) { attempt.spec() } else { attempt.current_spec() };
    match spec.and_then(|spec| Ok((spec, attempt.environment()?))) {
        Err(error)
            if matches!(error, Error::Damaged { .. }) || error.io_kind() == Some(io::ErrorKind::NotFound) =>
        {
            settle::end_before_start(pool, attempt, End::unstarted(error))?;
            Err(NotStarted(StartOutcome::Claimed))
        }
        Ok((spec, _)) if revision.is_some_and(|revision| revision != spec.revision) => {
            attempt.mend_ticket(pool)?;
            Err(NotStarted(StartOutcome::Outdated))
        }
        read => Ok(read?),
    }
}

/// What Slurm has given the job.
pub struct Allocation {
    pub gpus: Vec<GivenGpu>,
    pub slurm_job_id: String,
    /// All nodes of the job.
    pub hosts: Vec<String>,
    /// `CUDA_VISIBLE_DEVICES`, as Slurm has set it.
    pub visible: String,
    /// What else the job is told, such as of the other nodes.
    pub variables: Vec<(String, String)>,
}
