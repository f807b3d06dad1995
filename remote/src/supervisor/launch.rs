//! Lock, re-verify, claim, go.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::index::Sign;
use gpudibs_jobs::placeholders::{self, Medium};
use gpudibs_jobs::{
    Attempt, AttemptId, Claim, Claimant, End, GivenGpu, InSlurm, Run, Spec, Status, Tickets, Unshared, files,
    privacy,
};
use gpudibs_locks::machine_wide::reserve_port;
use gpudibs_locks::{Held, Holder, Machine, ProcessId};
use gpudibs_pool::{Error, OsText, Pool, Timestamp, fault, random_hex, variables};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;

use super::in_slurm::Allocation;
use super::leader::{self, Leader};
use super::output::Output;
use super::watchdog::Watchdog;
use super::{finish, watch};
use crate::protocol::{Outcome, Start};
use crate::script::{Devices, Ports, Script};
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
    /// Its ports and its machine-wide locks.
    pub reserved: Vec<UnixDatagram>,
    pub output: Output,
    /// In Slurm there is none: the job ends with its supervisor.
    pub watchdog: Option<Watchdog>,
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
pub struct Try<'a> {
    pub pool: &'a Pool,
    pub attempt: &'a Attempt,
    pub spec: &'a Spec,
    pub host: &'a str,
    pub token: &'a str,
    pub holder: Holder,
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
    let (spec, mut sent) = read_job(&pool, &attempt)?;
    let input = leader::input(&spec, &mut sent)?;
    let environment = match placing {
        Placing::Locking(_) => leader::job_environment(&spec, sent, pool.settings.host(host).transport),
        Placing::InSlurm(_) => slurm::job_environment(sent),
    };
    let (output, writers) = Output::open(&attempt, spec.file_mode)
        .map_err(|error| Refusal(Outcome::Failed(error.to_string())))?;
    let leader = Leader::fork(&attempt, &spec, &environment, input, writers)?;

    fault::point("fork", attempt.dir.path());
    let sign = Sign { attempt: attempt.id.clone(), host: Some(host.into()), token: random_hex() };
    let holder = Holder {
        machine: Machine::this().clone(),
        supervisor: ProcessId::myself(),
        group: ProcessId::of(leader.pid.as_raw()),
    };
    let this = Try { pool: &pool, attempt: &attempt, spec: &spec, host, token: &sign.token, holder };
    let mut reserved = Vec::new();
    let (held, placed) = match placing {
        Placing::Locking(start) => {
            let held = this.lock(start)?;
            (
                Some(held),
                this.lock_machine_wide(start, &mut reserved).and_then(|()| this.verify(start, &environment)),
            )
        }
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
            drop(reserved);
            let _ = held.map(|held| held.release_unused(&pool));
            // A runner elsewhere may have counted these cards against its user's limit.
            let _ = pool.settings.limits.gpus_per_user.map(|_| Tickets::mine(&pool)?.ring());
            return Err(refusal);
        }
    };

    // Once the job runs, nothing that ends it may wait for the disk.
    let _ = gpudibs_jobs::note_start(&pool);
    if !attempt.dir.is_local() {
        sys::pin_program();
    }

    // The attempt is ours now, so whatever goes wrong must end it.
    let prepared = if attempt.is_cancel_requested() {
        Err(End::cancelled())
    } else {
        let mut prepare = || -> Result<_, Box<dyn std::error::Error>> {
            let ((master, for_master), (spare, for_spare)) = (reserve_port()?, reserve_port()?);
            reserved.extend([for_master, for_spare]);
            let variables = this.prepare(&run, &devices, Ports { master, spare }, &environment)?;
            let watchdog = run
                .slurm
                .is_none()
                .then(|| Watchdog::start(&pool, &attempt, &spec, leader.pid, &output, &reserved));
            Ok((variables, watchdog.transpose()?))
        };
        prepare().map_err(End::unstarted)
    };
    match prepared {
        Ok((variables, watchdog)) => Ok(Job {
            leader: leader.release(&variables),
            pool: Arc::new(pool),
            attempt,
            spec,
            run,
            sign,
            held,
            reserved,
            output,
            watchdog,
            signals,
        }),
        Err(end) => {
            drop((leader, reserved));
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
            settle::forestall(pool, attempt, End::unstarted(error))?;
            Err(Refusal(Outcome::Claimed))
        }
        read => Ok(read?),
    }
}

impl Try<'_> {
    pub fn run(&self, gpus: Vec<GivenGpu>, slurm: Option<InSlurm>) -> Run {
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

    fn prepare(
        &self,
        run: &Run,
        devices: &Devices,
        ports: Ports,
        environment: &Environment,
    ) -> Result<leader::Variables, Box<dyn std::error::Error>> {
        let helper = entry::own_path()?;
        // The pool's may well lie on the shared disk.
        let conda =
            self.pool.settings.jobs.conda.as_deref().filter(|path| run.unshared.is_none() || path.exists());
        self.make_output_folder()?;
        let point = placeholders::of_job(self.spec, self.attempt.parent())
            .into_iter()
            .chain([placeholders::port(ports.spare)])
            .collect();
        let setup = self
            .spec
            .setup
            .as_ref()
            .map(|text| placeholders::fill(&text.0, &point, Medium::Shell).map(OsText))
            .transpose()?;
        let spec = Spec {
            command: placeholders::fill_command(&self.spec.command, &point)?,
            setup,
            ..self.spec.clone()
        };
        let script = Script {
            spec: &spec,
            run,
            job_dir: self.attempt.dir.path(),
            helper: &helper,
            conda,
            devices,
            ports,
        };
        self.attempt.dir.replace_with_mode(
            files::SCRIPT,
            &script.render(),
            privacy::executable(spec.file_mode),
        )?;
        if script.has_start_up() {
            self.attempt.set_status(Status::Starting)?;
        } else {
            self.attempt.set_running(run.holder.group.pid)?;
        }
        let mut variables = leader::Variables::new();
        for (name, value) in environment.iter().filter(|(name, _)| *name != variables::ON_END) {
            let filled = placeholders::fill(value, &point, Medium::Text)?;
            variables.extend((filled != *value).then(|| (name.to_string_lossy().into(), OsText(filled))));
        }
        variables.extend(script.variables().map(|(name, value)| (name.into(), OsText(value))));
        Ok(variables)
    }

    fn make_output_folder(&self) -> gpudibs_pool::Result<()> {
        let mode = privacy::executable(self.spec.file_mode);
        match self.spec.attempt {
            // A host without the shared disk has made it with the attempt's folder.
            _ if self.spec.output.is_some() => Ok(()),
            1 => self.attempt.dir.make_child(files::OUTPUT, mode).map(drop),
            _ => {
                let first = Attempt::open_mine(self.pool, &self.spec.job_id.attempt(1))?.dir;
                if first.has(files::OUTPUT)? {
                    Ok(())
                } else {
                    first.make_child(files::OUTPUT, mode).map(drop)
                }
            }
        }
    }
}
