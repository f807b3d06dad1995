//! Lock, re-verify, claim, go.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::sync::Arc;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::index::Sign;
use gpudibs_jobs::{
    Attempt, AttemptId, Claim, Claimant, End, GivenGpu, InSlurm, Run, Spec, Status, Stream, Tickets,
    Unshared, files,
};
use gpudibs_locks::{Found, Guard, Held, Holder, Lock, LockName, Locks, Machine, ProcessId, Taken};
use gpudibs_policy::{Asker, Criteria, Gpu, Hold, Obstacle, Report};
use gpudibs_pool::{Error, OsText, Pool, Timestamp, account, fault, random_hex};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;

use super::in_slurm::Allocation;
use super::leader::{self, Leader};
use super::{caller, finish, watch};
use crate::protocol::{Outcome, Start};
use crate::queue::{self, Holdings};
use crate::script::{Devices, Script};
use crate::survey::{self, Slot};
use crate::{entry, settle, slurm, sys, unshared};

/// An attempt that this supervisor has claimed and started.
pub struct Job {
    pub pool: Arc<Pool>,
    pub attempt: Attempt,
    pub spec: Spec,
    pub run: Run,
    pub sign: Sign,
    /// In Slurm there are no locks.
    pub held: Option<Held>,
    pub logs: [File; 2],
    pub leader: Pid,
    pub signals: SignalFd,
}

/// Why the job was not started here.
pub struct Refusal(pub Outcome);

impl<E: std::error::Error> From<E> for Refusal {
    fn from(error: E) -> Refusal {
        Refusal(Outcome::Failed(error.to_string()))
    }
}

/// How a job comes by its GPUs.
pub enum Placing<'a> {
    Locking(&'a Start),
    InSlurm(Allocation),
}

/// One supervisor's try for one attempt.
struct Try<'a> {
    pool: &'a Pool,
    attempt: &'a Attempt,
    spec: &'a Spec,
    host: &'a str,
    token: &'a str,
    holder: Holder,
}

/// What any launch needs, done while there is no job to wait for it.
pub fn warm_up(pool: &Pool) {
    Machine::this();
    let _ = pool.in_my_home(|_| Ok(()));
}

pub fn launch(pool: Pool, host: &str, id: &AttemptId, placing: Placing) -> Result<Job, Refusal> {
    let attempt = Attempt::open_mine(&pool, id)?;
    if attempt.has_claim()? {
        return Err(Refusal(Outcome::Claimed));
    }
    let (spec, sent) = read_job(&pool, &attempt)?;
    let environment = match placing {
        Placing::Locking(_) => leader::job_environment(&spec, sent, pool.settings.host(host).transport),
        Placing::InSlurm(_) => slurm::job_environment(sent),
    };
    let logs = [attempt.dir.append(Stream::Stdout.file())?, attempt.dir.append(Stream::Stderr.file())?];
    let leader = Leader::fork(&attempt, &spec, &environment, &logs)?;

    fault::point("fork", attempt.dir.path());
    let sign = Sign { attempt: attempt.id.clone(), host: Some(host.into()), token: random_hex() };
    let holder = Holder {
        machine: Machine::this().clone(),
        supervisor: ProcessId::myself(),
        group: ProcessId::of(leader.pid.as_raw()),
    };
    let this = Try { pool: &pool, attempt: &attempt, spec: &spec, host, token: &sign.token, holder };
    let (held, placed) = match placing {
        Placing::Locking(start) => (Some(this.lock(start)?), this.verify(start, &environment)),
        Placing::InSlurm(Allocation { gpus, place, visible, ranks }) => {
            (None, Ok((this.run(gpus, Some(place)), Devices { visible, ranks })))
        }
    };
    let claimed = placed.and_then(|(run, devices)| {
        let (signals, claim) =
            (watch::listen()?, Claim { token: sign.token.clone(), by: Claimant::Run(run.clone()) });
        if run.unshared.is_some() {
            unshared::await_word(&pool, &attempt, &claim, &signals)?;
        }
        super::claim(&pool, &attempt, &claim, &sign)?
            .map_or(Ok((signals, run, devices)), |why| Err(Refusal(why)))
    });
    let (signals, run, devices) = match claimed {
        Ok(claimed) => claimed,
        Err(refusal) => {
            let _ = held.map(|held| held.release_unused(&pool));
            // A runner elsewhere may have counted these cards against its user's limit.
            let _ = pool.settings.limits.gpus_per_user.map(|_| Tickets::mine(&pool)?.ring());
            return Err(refusal);
        }
    };

    // Once the job runs, nothing that ends it may wait for the disk.
    let _ = queue::note_start(&pool);
    if !attempt.dir.is_local() {
        sys::pin_program();
    }

    // The attempt is ours now, so whatever goes wrong must end it.
    let prepared = if attempt.is_cancel_requested() {
        Err(End::declared(Status::Cancelled, "cancelled by its user"))
    } else {
        this.prepare(&run, &devices)
            .map_err(|error| End::declared(Status::Failed, format!("did not start: {error}")))
    };
    match prepared {
        Ok(variables) => Ok(Job {
            leader: leader.release(&variables),
            pool: Arc::new(pool),
            attempt,
            spec,
            run,
            sign,
            held,
            logs,
            signals,
        }),
        Err(end) => {
            drop(leader);
            finish::record(&pool, &attempt, &end, held);
            Err(Refusal(Outcome::Claimed))
        }
    }
}

/// No other host would do better with a job whose own files are gone or damaged, so that ends it.
fn read_job(pool: &Pool, attempt: &Attempt) -> Result<(Spec, Environment), Refusal> {
    match attempt.spec().and_then(|spec| Ok((spec, attempt.environment()?))) {
        Err(error)
            if matches!(error, Error::Damaged { .. }) || error.io_kind() == Some(io::ErrorKind::NotFound) =>
        {
            settle::forestall(
                pool,
                attempt,
                End::declared(Status::Failed, format!("did not start: {error}")),
            )?;
            Err(Refusal(Outcome::Claimed))
        }
        read => Ok(read?),
    }
}

impl Try<'_> {
    fn lock(&self, start: &Start) -> Result<Held, Refusal> {
        let lock = |gpu: Option<&Gpu>| Lock {
            job_id: self.attempt.id.job.to_string(),
            // Several people may share one login on a host without the shared disk.
            user: self.pool.remote_root().map_or_else(account::my_name, |_| self.spec.user.clone()),
            host: self.host.into(),
            gpu_index: gpu.map(|gpu| gpu.index),
            gpu_uuid: gpu.map(|gpu| gpu.uuid.clone()),
            token: self.token.into(),
            holder: self.holder.clone(),
            locked_at: Timestamp::now(),
            ends_by: self.spec.time_limit().map(|limit| Timestamp::now() + limit),
            share_mb: start.needs.share_mb,
        };
        let guard = Guard::take(self.pool)?;
        if let Some(why) = Holdings::over_limit(self.pool, start.gpus.len() as u32)? {
            return Err(Refusal(Outcome::OverLimit(why)));
        }
        if start.gpus.is_empty() {
            let core = LockName::cores()
                .find(|name| guard.locks.read_live(name).is_none())
                .ok_or(Refusal(Outcome::NoFreeCore))?;
            return match guard.take_all(&[(core, lock(None))])? {
                Taken::All(held) => Ok(held),
                Taken::Busy(..) => Err(Refusal(Outcome::NoFreeCore)),
            };
        }
        let named = start.gpus.iter().map(|gpu| Ok((self.admission(start, &guard, gpu)?, lock(Some(gpu)))));
        let wanted: Vec<_> = named.collect::<Result<_, Refusal>>()?;
        match guard.take_all(&wanted)? {
            Taken::All(held) => Ok(held),
            Taken::Busy(name, found) => Err(Refusal(Outcome::Locked {
                uuid: name.gpu_uuid().unwrap_or_default().into(),
                hold: survey::hold(&found),
            })),
        }
    }

    /// Decides what a lock's name alone cannot: whether sharers and bookings leave room. Returns the name to take.
    fn admission(&self, start: &Start, guard: &Guard, gpu: &Gpu) -> Result<LockName, Refusal> {
        let (settings, needs) = (&self.pool.settings, &start.needs);
        let name =
            LockName::gpu(&gpu.uuid).ok_or_else(|| io::Error::other("a GPU's UUID cannot name a lock"))?;
        let refusal = |hold| Refusal(Outcome::Locked { uuid: gpu.uuid.clone(), hold });
        let bookings = guard.sweep_bookings(&name, settings.bookings.lapse_after)?;
        let slot = Slot {
            lock: needs.share_mb.and_then(|_| guard.locks.read_live(&name)),
            sharers: guard.sweep_sharers(&name)?,
            bookings: bookings.into_iter().map(|booking| (booking.clone(), booking.ends_at)).collect(),
            ..Slot::default()
        };
        let (user, now) = (account::my_name(), Timestamp::now());
        let asker = Asker { user: &user, now: now.micros(), time_limit: self.spec.time_limit() };
        match slot.card(gpu.emptied(), &[], now).prior_claim(Criteria::new(needs, &settings.select).by(asker))
        {
            Some(Obstacle::Held(hold)) => Err(refusal(hold)),
            Some(obstacle) => Err(refusal(Hold::Refused { why: obstacle.to_string() })),
            None if needs.share_mb.is_none() => Ok(name),
            None => guard
                .open_slot(&name)?
                .ok_or_else(|| refusal(Hold::Refused { why: "all its slots are taken".into() })),
        }
    }

    /// Someone may have got to the cards by other means since they were surveyed.
    fn verify(&self, start: &Start, environment: &Environment) -> Result<(Run, Devices), Refusal> {
        let probed_at = Timestamp::now();
        let probe = || caller::probe(self.pool, self.host).map_err(|why| Refusal(Outcome::Failed(why)));
        let report = if start.gpus.is_empty() { Report::default() } else { probe()? };
        let criteria = Criteria::new(&start.needs, &self.pool.settings.select);
        let (locks, excluded) = (Locks::open(self.pool)?, self.pool.settings.host(self.host).exclude_gpus);
        let given = |gpu: &Gpu| {
            let name =
                start.gpus.iter().find(|given| given.uuid == gpu.uuid).and(LockName::gpu(&gpu.uuid))?;
            let sharers =
                start.needs.share_mb.into_iter().flat_map(|_| locks.sharers(&name)).map(|(_, found)| found);
            let others =
                sharers.filter(|found| !matches!(found, Found::Lock(lock) if lock.token == self.token));
            let slot =
                Slot { sharers: others.collect(), released_at: locks.released_at(&name), ..Slot::default() };
            slot.card(gpu.clone(), &excluded, probed_at)
                .obstacle(criteria)
                .is_none()
                .then(|| GivenGpu::of(gpu))
        };
        let gpus: Vec<GivenGpu> = report.gpus.iter().filter_map(given).collect();
        if gpus.len() != start.gpus.len() {
            return Err(Refusal(Outcome::Changed(report.gpus)));
        }
        let by_uuid = report.needs_uuids() || environment.contains_key(OsStr::new("CUDA_MPS_PIPE_DIRECTORY"));
        let names: Vec<String> =
            gpus.iter().map(|gpu| if by_uuid { gpu.uuid.clone() } else { gpu.index.to_string() }).collect();
        Ok((self.run(gpus, None), Devices { visible: names.join(","), ranks: Vec::new() }))
    }

    fn run(&self, gpus: Vec<GivenGpu>, slurm: Option<InSlurm>) -> Run {
        let (holder, helper) = (self.holder.clone(), entry::helper_name());
        Run {
            host: self.host.into(),
            gpus,
            holder,
            helper,
            started_at: Timestamp::now(),
            slurm: slurm.map(Box::new),
            unshared: self.pool.remote_root().map(|root| {
                Unshared { remote_root: OsText::new(root), workdir: self.spec.run_dir().clone() }.into()
            }),
        }
    }

    fn prepare(&self, run: &Run, devices: &Devices) -> Result<leader::Variables, Box<dyn std::error::Error>> {
        let helper = std::env::current_exe()?;
        // The pool's may well lie on the shared disk.
        let conda =
            self.pool.settings.jobs.conda.as_deref().filter(|path| run.unshared.is_none() || path.exists());
        let script = Script {
            spec: self.spec,
            run,
            job_dir: self.attempt.dir.path(),
            helper: &helper,
            conda,
            devices,
        };
        self.attempt.dir.replace_with_mode(files::SCRIPT, &script.render(), 0o755)?;
        if script.has_start_up() {
            self.attempt.set_status(Status::Starting)?;
        } else {
            self.attempt.set_running(run.holder.group.pid)?;
        }
        Ok(script.variables().map(|(name, value)| (name.into(), OsText(value))).collect())
    }
}
