//! How a supervisor comes by its cards outside Slurm: it locks them, and then probes them again.

use std::ffi::OsStr;
use std::io;
use std::os::unix::net::UnixDatagram;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::{GivenGpu, Holdings};
use gpudibs_locks::capacity::MemoryReading;
use gpudibs_locks::machine_wide::MachineLocks;
use gpudibs_locks::{
    CardLocks, Found, Guard, Held, Lock, LockName, Locks, Promise, Promises, Taken, Yielding,
};
use gpudibs_policy::{Amount, Arch, Asker, Criteria, Gpu, Hold, HostView, Obstacle, YieldRequest};
use gpudibs_pool::{Timestamp, account};
use gpudibs_protocol::{Start, StartOutcome};

use super::launch_steps::{Launch, NotStarted};
use super::{pinning, starter};
use crate::masks::Masks;
use crate::ranks::Ranks;
use crate::script::Devices;
use crate::survey;

pub struct Verified {
    pub gpus: Vec<GivenGpu>,
    pub devices: Devices,
    /// The same for two names of one machine: one of its cards, or without any its boot.
    pub machine: String,
}

impl Launch<'_> {
    /// Takes the job's locks, and in the same turn its processors and its memory.
    pub fn lock(&self, start: &Start) -> Result<(Held, Option<Promise>), NotStarted> {
        let guard = Guard::take(self.pool)?;
        if let Some(why) = Holdings::over_limit(self.pool, &self.attempt.id.job, &start.needs)? {
            return Err(NotStarted(StartOutcome::OverLimit(why)));
        }
        let (written, job_id) = (guard.locks.promises()?, self.attempt.id.job.as_str());
        let mut promises = written.standing();
        promises.requests.retain(|request| request.asked.job_id != job_id);
        let promise = self.promise(start, &promises)?;
        let held = self.take_locks(start, &guard, &promises)?;
        if promise.is_none() && promises == written {
            return Ok((held, None));
        }
        Ok((guard.add_promise(held, job_id, promise.clone())?, promise))
    }

    /// What is to be recorded of the job beside its locks, if anything. Fails if the machine cannot give that.
    fn promise(&self, start: &Start, promises: &Promises) -> Result<Option<Promise>, NotStarted> {
        let criteria = Criteria::new(&start.needs, &self.pool.settings.select);
        if let Some(lack) = criteria.lack_of_arch(Some(Arch::own())) {
            return Err(NotStarted(StartOutcome::Lacks(lack.to_string())));
        }
        let amount = criteria.amount();
        if amount == Amount::default() && !start.needs.preemptible {
            return Ok(None);
        }
        let mut view = HostView::default();
        promises.mark(&mut view, &MemoryReading::now(promises.has_jobs()));
        if let Some(lack) = view.lack(criteria) {
            return Err(NotStarted(StartOutcome::Lacks(lack.to_string())));
        }
        Ok(Some(Promise {
            job_id: self.attempt.id.job.to_string(),
            user: self.user(),
            token: self.token.into(),
            holder: self.holder.clone(),
            since: Timestamp::now(),
            gpu_uuids: start.gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
            used_before_mb: start.gpus.iter().map(|gpu| gpu.memory_used_mb.unwrap_or(0)).collect(),
            cpus: pinning::choose(amount.cpus, &start.gpus, promises),
            memory_mb: amount.memory_mb,
            allow_proc: start.needs.allow_proc,
            yielding: start.needs.preemptible.then_some(Yielding::Unasked),
        }))
    }

    /// Several people may share one login on a host without the shared disk.
    fn user(&self) -> String {
        self.pool.remote_root().map_or_else(account::my_name, |_| self.spec.user.clone())
    }

    fn take_locks(&self, start: &Start, guard: &Guard, promises: &Promises) -> Result<Held, NotStarted> {
        let lock = |gpu: Option<&Gpu>| Lock {
            job_id: self.attempt.id.job.to_string(),
            user: self.user(),
            host: self.host.into(),
            gpu_index: gpu.map(|gpu| gpu.index),
            gpu_uuid: gpu.map(|gpu| gpu.uuid.clone()),
            token: self.token.into(),
            holder: self.holder.clone(),
            locked_at: Timestamp::now(),
            ends_by: self.spec.time_limit().map(|limit| Timestamp::now() + limit),
            share_mb: start.needs.share_mb,
            preemptible: start.needs.preemptible,
        };
        let askers = || promises.requests.iter().map(|request| &request.asked);
        for YieldRequest { job_id, user, gpu_uuids, .. } in askers() {
            if let Some(gpu) = start.gpus.iter().find(|gpu| gpu_uuids.contains(&gpu.uuid)) {
                let hold = Hold::Kept { job_id: job_id.clone(), user: user.clone() };
                return Err(NotStarted(StartOutcome::Locked { uuid: gpu.uuid.clone(), hold }));
            }
        }
        if start.gpus.is_empty() {
            let core = LockName::cores()
                .filter(|name| guard.locks.read_live(name).is_none())
                .nth(askers().filter(|asker| asker.gpu_uuids.is_empty()).count())
                .ok_or(NotStarted(StartOutcome::NoFreeCore))?;
            return match guard.take_all(&[(core, lock(None))])? {
                Taken::All(held) => Ok(held),
                Taken::Busy(..) => Err(NotStarted(StartOutcome::NoFreeCore)),
            };
        }
        let named = start.gpus.iter().map(|gpu| Ok((self.admission(start, guard, gpu)?, lock(Some(gpu)))));
        let wanted: Vec<_> = named.collect::<Result<_, NotStarted>>()?;
        match guard.take_all(&wanted)? {
            Taken::All(held) => Ok(held),
            Taken::Busy(name, found) => Err(NotStarted(StartOutcome::Locked {
                uuid: name.gpu_uuid().unwrap_or_default().into(),
                hold: found.to_hold(),
            })),
        }
    }

    /// Keeps other pools on this machine off the cards.
    pub fn lock_machine_wide(
        &self,
        start: &Start,
        reserved: &mut Vec<UnixDatagram>,
    ) -> Result<(), NotStarted> {
        let Some(locks) = MachineLocks::of(self.pool)? else { return Ok(()) };
        for gpu in &start.gpus {
            let refusal = || {
                NotStarted(StartOutcome::Locked {
                    uuid: gpu.uuid.clone(),
                    hold: survey::hold_of_another_pool(),
                })
            };
            reserved.extend(locks.take(&gpu.uuid)?.ok_or_else(refusal)?);
        }
        Ok(())
    }

    /// Decides what a lock's name alone cannot: whether sharers and bookings leave room. Returns the name to take.
    fn admission(&self, start: &Start, guard: &Guard, gpu: &Gpu) -> Result<LockName, NotStarted> {
        let (settings, needs) = (&self.pool.settings, &start.needs);
        let name =
            LockName::gpu(&gpu.uuid).ok_or_else(|| io::Error::other("a GPU's UUID cannot name a lock"))?;
        let refusal = |hold| NotStarted(StartOutcome::Locked { uuid: gpu.uuid.clone(), hold });
        let bookings = guard.remove_ended_bookings(&name)?;
        let slot = CardLocks {
            lock: needs.share_mb.and_then(|_| guard.locks.read_live(&name)),
            sharers: guard.remove_stale_sharers(&name)?,
            bookings: bookings.into_iter().map(|booking| (booking.clone(), booking.ends_at)).collect(),
            ..CardLocks::default()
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

    /// Probes the locked cards again, since a process outside gpudibs may have taken them after the survey.
    pub fn verify(&self, start: &Start, environment: &Environment) -> Result<Verified, NotStarted> {
        let probed_at = Timestamp::now();
        let probe = || starter::probe(self.pool, self.host).map_err(NotStarted::from);
        let report = match start.gpus.is_empty() {
            false => probe()?,
            true => start.needs.spans_hosts().then(probe).and_then(Result::ok).unwrap_or_default(),
        };
        let criteria = Criteria::new(&start.needs, &self.pool.settings.select);
        let (locks, excluded) =
            (Locks::open_own(self.pool)?, self.pool.settings.host(self.host).exclude_gpus);
        let given = |gpu: &Gpu| {
            let name =
                start.gpus.iter().find(|given| given.uuid == gpu.uuid).and(LockName::gpu(&gpu.uuid))?;
            let sharers =
                start.needs.share_mb.into_iter().flat_map(|_| locks.sharers(&name)).map(|(_, found)| found);
            let others =
                sharers.filter(|found| !matches!(found, Found::Lock(lock) if lock.token == self.token));
            let slot = CardLocks {
                sharers: others.collect(),
                released_at: locks.released_at(&name),
                ..CardLocks::default()
            };
            slot.card(gpu.clone(), &excluded, probed_at)
                .obstacle(criteria)
                .is_none()
                .then(|| GivenGpu::of(gpu))
        };
        let gpus: Vec<GivenGpu> = report.gpus.iter().filter_map(given).collect();
        if gpus.len() != start.gpus.len() {
            return Err(NotStarted(StartOutcome::Changed(report.gpus)));
        }
        let uuids = Vec::from_iter(gpus.iter().map(|gpu| gpu.uuid.as_str()));
        let masks =
            Masks::of(&report, &uuids, environment.contains_key(OsStr::new("CUDA_MPS_PIPE_DIRECTORY")));
        let readable = report.gpus.iter().filter(|gpu| gpu.fault.is_none());
        let machine = readable.map(|gpu| &gpu.uuid).min().unwrap_or(&self.holder.machine.boot_id).clone();
        let ranks = (start.needs.nodes == Some(1)).then(|| Ranks::alone(start.needs.gpus));
        Ok(Verified { gpus, devices: Devices { masks, variables: Vec::new(), ranks }, machine })
    }
}
