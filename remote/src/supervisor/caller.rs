//! What passes between a supervisor and the helper or runner that starts it.
//!
//! The caller may have the driver open already. The supervisor then has its fresh probe taken there,
//! so that a launch wakes the driver once.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use gpudibs_policy::Report;
use gpudibs_pool::{OsText, Pool};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};

use crate::detach::{self, Role};
use crate::probe::{self, Prober};
use crate::protocol::{self, Outcome, Start};
use crate::{entry, logind};

/// The first order. The second is a [`Start`].
#[derive(Serialize, Deserialize)]
pub(super) struct Place {
    pub pool: OsText,
    pub host: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Word {
    Probe,
    Done(Outcome),
}

/// A supervisor that has no job yet, started ahead so that no job waits for that.
pub struct Standby(Role);

impl Standby {
    pub fn new(pool: &Pool, host: &str) -> Option<Standby> {
        placed(pool, host).ok().map(Standby)
    }
}

/// Starts the job's supervisor and waits for its answer. It goes on whether or not the caller does.
pub fn start(pool: &Pool, prober: &Prober, start: &Start, standby: Option<Standby>) -> Outcome {
    if let Err(why) = logind::check_host(pool, prober.host) {
        return Outcome::Failed(why);
    }
    let talk = |mut role: Role| -> io::Result<Outcome> {
        role.send(start)?;
        loop {
            match role.receive()? {
                Word::Probe => role.send(&prober.probe().map_err(|error| error.to_string()))?,
                Word::Done(outcome) => return Ok(outcome),
            }
        }
    };
    // The one that was started ahead may have died since.
    let outcome = match standby.map(|standby| talk(standby.0)) {
        Some(Ok(outcome)) => Ok(outcome),
        _ => placed(pool, prober.host).and_then(talk),
    };
    outcome.unwrap_or_else(|error| Outcome::Failed(format!("the supervisor did not start: {error}")))
}

fn placed(pool: &Pool, host: &str) -> io::Result<Role> {
    let mut role = Role::start(entry::SUPERVISE)?;
    role.send(&Place { pool: OsText::new(pool.path()), host: host.into() })?;
    Ok(role)
}

/// The supervisor's side. If the caller is gone or stopped, it probes by itself.
pub(super) fn probe(pool: &Pool, host: &str) -> Result<Report, String> {
    let settings = &pool.settings.probe;
    let borrow = || {
        protocol::send(&mut io::stdout(), &Word::Probe).ok()?;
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
        .unwrap_or_else(|| probe::once(settings, host).map_err(|error| error.to_string()))
}
