//! Launching a job: lock its cards, probe them again, claim the attempt, and let the leader run.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use gpudibs_jobs::environment::{self, Environment};
use gpudibs_jobs::index::Heartbeat;
use gpudibs_jobs::{
    Attempt, AttemptId, Claim, Claimant, End, Evidence, NodeEnd, NodeFolder, Run, Spec, Stop, Tickets,
    claim_for_run, settle,
};
use gpudibs_locks::Machine;
use gpudibs_locks::machine_wide::reserve_port;
use gpudibs_pool::{Error, OrLog, Pool, Timestamp, fault, random_hex};
use gpudibs_process::cgroup::MemoryCgroup;
use gpudibs_process::{descriptors, sys};
use gpudibs_protocol::{Start, StartOutcome};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;

use super::allocation::Allocation;
use super::gather::Membership;
use super::launch_steps::{Launch, NotStarted, Prepared};
use super::leader::{self, Leader};
use super::locking::Verified;
use super::output::Output;
use super::running_job::RunningJob;
use super::watchdog::{Watchdog, Watched};
use super::{finish, offer, watch};
use crate::hand_over::hand_over;
use crate::preempt;
use crate::ranks::Ranks;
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

pub fn launch(
    pool: Pool,
    leader: Leader,
    host: &str,
    id: &AttemptId,
    placing: Placement,
) -> Result<RunningJob, NotStarted> {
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
    // A job across hosts opens its logs only once this host has its rank.
    let open_logs = |folder: &NodeFolder| Output::open(folder, spec.file_mode, &leader.output);
    let output =
        (!spec.needs.spans_hosts()).then(|| open_logs(&attempt)).transpose().map_err(NotStarted::failed)?;

    fault::point("fork", attempt.dir.path());
    let heartbeat = Heartbeat { attempt: attempt.id.clone(), host: Some(host.into()), token: random_hex() };
    let holder = leader.holder.clone();
    let this = Launch { pool: &pool, attempt: &attempt, spec: &spec, host, token: &heartbeat.token, holder };
    let (mut reserved, mut calls, mut earlier_pids) = (Vec::new(), None, Vec::new());
    let (held, claimed) = match placing {
        Placement::Locking(start) => {
            calls = start.needs.preemptible.then(|| preempt::listen(this.token)).transpose()?.flatten();
            earlier_pids.extend(start.gpus.iter().flat_map(|gpu| &gpu.processes).map(|process| process.pid));
            let (held, promise) = this.lock(start)?;
            let verified =
                this.lock_machine_wide(start, &mut reserved).and_then(|()| this.verify(start, &environment));
            let claimed = verified.and_then(|Verified { gpus, devices, machine }| {
                let ports = reserve_ports(&mut reserved)?;
                let run = this.run(gpus, promise.as_ref(), ports);
                if !spec.needs.spans_hosts() {
                    return this.claim_alone(run, &devices, ports, &environment, &heartbeat);
                }
                let (signals, membership) =
                    (watch::listen()?, this.gather(start, &run, machine, ports.master, &heartbeat)?);
                Ok(this.prepare_as_member(run, membership, devices, ports, &environment, signals))
            });
            (Some(held), claimed)
        }
        Placement::InSlurm(Allocation { gpus, slurm_job_id, hosts, devices }) => {
            let ports = reserve_ports(&mut reserved)?;
            let run = this.run(gpus, None, ports).in_slurm(slurm_job_id, hosts);
            (None, this.claim_alone(run, &devices, ports, &environment, &heartbeat))
        }
    };
    let Claimed { signals, run, membership, own_folder, prepared } = match claimed {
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
    let (folder, rank) =
        (own_folder.as_ref().unwrap_or(&attempt), membership.as_ref().map_or(0, |it| it.rank));
    let prepared = match reason_not_to_run(&attempt, &spec) {
        Some(reason) => {
            drop(prepared);
            Err(reason)
        }
        None => {
            let prepare = || -> Result<_, Box<dyn std::error::Error>> {
                let (prepared, output) = (prepared?, output.map_or_else(|| open_logs(folder), Ok)?);
                let (mut release, inherited) =
                    (prepared.publish()?, Watchdog::descriptors(&output, &reserved));
                release.direct.take_if(|_| inherited.len() > descriptors::MOST);
                let (attempt, folder) = (attempt.dir.path(), folder.dir.path());
                let job = Watched { pool: pool.path(), attempt, rank, folder, leader: leader.pid };
                let needs_watchdog = run.slurm_job_id.is_none() && release.direct.is_none();
                let watchdog = needs_watchdog.then(|| Watchdog::start(&job, &inherited)).transpose()?;
                Ok((release, watchdog, output))
            };
            prepare().map_err(|error| (End::unstarted(error), None))
        }
    };
    match prepared {
        Ok((release, watchdog, output)) => Ok(RunningJob {
            cgroup: limit_memory(&run, &heartbeat.token, leader.pid, watchdog.as_ref()),
            leader: leader.pid,
            _supervisor_link: leader.release(&release, input, &Watchdog::descriptors(&output, &reserved)),
            calls,
            earlier_pids,
            pool: Arc::new(pool),
            attempt,
            spec,
            run,
            membership,
            own_folder,
            heartbeat,
            held,
            reserved,
            output,
            watchdog,
            signals,
        }),
        Err((end, stop)) => {
            drop((leader, reserved));
            let is_retried = match &membership {
                Some(membership) => {
                    let node = NodeEnd { rank, end, stop, has_lost_touch: false };
                    finish::record_node(&pool, &attempt, &membership.whole, &node, held, &heartbeat)
                        .is_some_and(|end| end.retry)
                }
                None => {
                    finish::record(&pool, &attempt, &spec, &end, held);
                    end.retry
                }
            };
            if is_retried && run.slurm_job_id.is_none() && run.unshared.is_none() {
                hand_over(&pool, host, &[]).or_log("start a runner");
            }
            Err(NotStarted(StartOutcome::Claimed))
        }
    }
}

/// An attempt that this supervisor has claimed, alone or with those of other hosts.
struct Claimed {
    signals: SignalFd,
    run: Run,
    membership: Option<Membership>,
    own_folder: Option<NodeFolder>,
    prepared: Result<Prepared, Box<dyn std::error::Error>>,
}

impl Launch<'_> {
    fn claim_alone(
        &self,
        run: Run,
        devices: &Devices,
        ports: Ports,
        environment: &Environment,
        heartbeat: &Heartbeat,
    ) -> Result<Claimed, NotStarted> {
        let prepared = self.prepare(&run, self.attempt, devices, ports, environment);
        if let Err(error) = &prepared
            && error.downcast_ref().is_some_and(Error::is_disk_full)
        {
            return Err(NotStarted::failed(error));
        }
        let (signals, claim) =
            (watch::listen()?, Claim { token: self.token.into(), by: Claimant::Run(run.clone()) });
        if run.unshared.is_some() {
            offer::offer_and_wait(self.pool, self.attempt, &claim, &signals)?;
        }
        match claim_for_run(self.pool, self.attempt, self.spec, &claim, heartbeat)? {
            Some(why) => Err(NotStarted(why.into())),
            None => Ok(Claimed { signals, run, membership: None, own_folder: None, prepared }),
        }
    }

    fn prepare_as_member(
        &self,
        mut run: Run,
        membership: Membership,
        devices: Devices,
        ports: Ports,
        environment: &Environment,
        signals: SignalFd,
    ) -> Claimed {
        let Membership { rank, whole } = &membership;
        // The time limit counts from now, and not from the offer.
        run.started_at = Timestamp::now();
        let devices = Devices { ranks: Some(Ranks::of(whole, *rank)), ..devices };
        let ports = Ports { master: whole.node_runs()[0].port, ..ports };
        let (own_folder, prepared) = match (*rank > 0).then(|| self.attempt.make_for_rank(*rank)).transpose()
        {
            Ok(folder) => {
                let prepared =
                    self.prepare(&run, folder.as_ref().unwrap_or(self.attempt), &devices, ports, environment);
                (folder, prepared)
            }
            Err(error) => (None, Err(error.into())),
        };
        Claimed { signals, run, membership: Some(membership), own_folder, prepared }
    }
}

fn reserve_ports(reserved: &mut Vec<UnixDatagram>) -> io::Result<Ports> {
    let ((master, for_master), (spare, for_spare)) = (reserve_port()?, reserve_port()?);
    reserved.extend([for_master, for_spare]);
    Ok(Ports { master, spare })
}

/// The end, with its stop, of a claimed attempt that has been cancelled, or may have been updated since its spec was
/// read. After an update, its job goes on with the next attempt.
fn reason_not_to_run(attempt: &Attempt, spec: &Spec) -> Option<(End, Option<Stop>)> {
    if attempt.is_cancel_requested() {
        return Some((End::cancelled(), Some(Stop::Cancel)));
    }
    let end =
        || End::judge(&Evidence { stop: Some(Stop::Outdated), ..Evidence::default() }, Timestamp::now());
    let outdated = match attempt.revision() {
        Ok(revision) => (revision != spec.revision).then(end),
        Err(error) => Some(End { reason: Some(format!("not started: {error}")), ..end() }),
    };
    outdated.map(|end| (end, Some(Stop::Outdated)))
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
