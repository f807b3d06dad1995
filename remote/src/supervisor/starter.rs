//! What passes between a supervisor and the helper or runner that starts it.
//!
//! The caller may have the driver open already. The supervisor then has its fresh probe taken there,
//! so that a launch wakes the driver once.

use std::io;
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::time::Duration;

use gpudibs_jobs::Attempt;
use gpudibs_policy::ProbeReport;
use gpudibs_pool::{OrLog, OsText, Pool};
use gpudibs_process::detach::{self, Detached};
use gpudibs_process::fork_server::ForkServer;
use gpudibs_process::{frames, logind, roles};
use gpudibs_protocol::{HostFault, Start, StartOutcome};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};

use crate::orphans;
use crate::probe::{self, Prober};

/// The first message to a supervisor: its pool and its host. The second is a [`Start`].
#[derive(Serialize, Deserialize)]
pub(super) struct Place {
    pub pool: OsText,
    pub host: String,
    /// Set for a process that is to serve no job itself, and to fork a supervisor for each: the `pool.toml` that its
    /// runner has read.
    pub forks_with_settings: Option<String>,
}

impl Place {
    fn new(pool: &Pool, host: &str) -> Place {
        Place { pool: OsText::new(pool.path()), host: host.into(), forks_with_settings: None }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum SupervisorMessage {
    Probe,
    Done(StartOutcome),
}

/// A supervisor that has no job yet, started ahead so that no job waits for that.
pub struct Standby(Detached);

impl Standby {
    pub fn new(pool: &Pool, host: &str) -> Option<Standby> {
        placed(pool, host).ok().map(Standby)
    }
}

/// Where a runner gets its standby supervisors while it starts job after job. They all have the settings that the
/// runner had when it asked for the first.
#[derive(Default)]
pub struct StandbySource(OnceLock<Option<ForkServer>>);

impl StandbySource {
    pub fn next(&self, pool: &Pool, host: &str) -> Option<Standby> {
        let start = || {
            let place =
                Place { forks_with_settings: Some(pool.pool_toml().into()), ..Place::new(pool, host) };
            ForkServer::start(roles::SUPERVISE, &place)
        };
        let forked = self.0.get_or_init(start).as_ref().and_then(|server| server.fork().ok());
        forked.map(Standby).or_else(|| Standby::new(pool, host))
    }
}

/// Starts the job's supervisor and waits for its answer. It goes on whether or not the caller does.
pub fn start(pool: &Pool, prober: &Prober, start: &Start, standby: Option<Standby>) -> StartOutcome {
    if let Some(risk) = logind::risk_on_host(pool, prober.host) {
        return StartOutcome::Failed(HostFault::Logout(risk).to_string());
    }
    let talk = |mut role: Detached| -> io::Result<StartOutcome> {
        role.send(start)?;
        loop {
            match role.receive()? {
                SupervisorMessage::Probe => role.send(&prober.probe().map_err(HostFault::from))?,
                SupervisorMessage::Done(outcome) => return Ok(outcome),
            }
        }
    };
    // The standby supervisor may have died since it was started.
    let outcome = match standby.map(|standby| talk(standby.0)) {
        Some(Ok(outcome)) => Ok(outcome),
        _ => placed(pool, prober.host).and_then(talk),
    };
    if start.needs.spans_hosts() && matches!(outcome, Ok(StartOutcome::Claimed) | Err(_)) {
        // A supervisor that has died here may be listed in a go, and the job's other hosts would wait for it.
        Attempt::open_mine(pool, &start.attempt)
            .and_then(|attempt| orphans::settle(pool, &attempt))
            .or_log("settle a job");
    }
    outcome.unwrap_or_else(|error| StartOutcome::Failed(format!("the supervisor did not start: {error}")))
}

fn placed(pool: &Pool, host: &str) -> io::Result<Detached> {
    let mut role = Detached::start(roles::SUPERVISE)?;
    role.send(&Place::new(pool, host))?;
    Ok(role)
}

/// Has the supervisor's caller probe the cards. Probes here if the caller does not answer, or for a custom probe.
pub(super) fn probe(pool: &Pool, host: &str) -> Result<ProbeReport, HostFault> {
    let settings = &pool.settings.probe;
    let borrow = || {
        frames::send(&mut io::stdout(), &SupervisorMessage::Probe).ok()?;
        let patience =
            PollTimeout::try_from(settings.timeout + Duration::from_secs(2)).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(io::stdin().as_fd(), PollFlags::POLLIN)], patience)
            .ok()
            .filter(|&ready| ready > 0)?;
        detach::next_order().ok()
    };
    settings
        .command
        .is_none()
        .then(borrow)
        .flatten()
        .unwrap_or_else(|| probe::once(settings, host).map_err(HostFault::from))
}
