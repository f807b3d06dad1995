//! Handing tickets to the user's runner on this host.

use gpudibs_jobs::AttemptId;
use gpudibs_pool::{OsText, Pool, WithPath};
use gpudibs_process::{detach, logind, programs, roles};
use gpudibs_protocol::HostFault;
use gpudibs_queue::RunnerSlot;
use serde::{Deserialize, Serialize};

/// What a runner is told as it starts.
#[derive(Serialize, Deserialize)]
pub struct RunnerOrder {
    pub pool: OsText,
    pub host: String,
}

/// Hands the ids to this host's runner, and starts one if there is none. Returns whether it has started one.
pub fn hand_over(pool: &Pool, host: &str, attempts: &[AttemptId]) -> Result<bool, HostFault> {
    if slot(host).deliver(pool, attempts)? {
        return Ok(false);
    } else if let Some(risk) = logind::risk_on_host(pool, host) {
        return Err(HostFault::Logout(risk));
    }
    let order = RunnerOrder { pool: OsText::new(pool.path()), host: host.into() };
    detach::start(roles::RUNNER, &order).with_path("start a runner for", pool.path())?
}

pub fn slot(host: &str) -> RunnerSlot {
    RunnerSlot::new(host, &programs::helper_name())
}
