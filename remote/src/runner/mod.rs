//! The runner of a host with the shared disk, which lives on that host.

mod cards;
mod local_host;
mod maintenance;
mod watcher;

use std::io;
use std::sync::Arc;

use gpudibs_jobs::AttemptId;
use gpudibs_pool::{OrLog, OsText, Pool, WithPath, error_log};
use gpudibs_process::{detach, logind, programs, roles};
use gpudibs_protocol::HostFault;
use gpudibs_queue::{Runner, RunnerSlot};
use serde::{Deserialize, Serialize};

use self::local_host::LocalHost;

#[derive(Serialize, Deserialize)]
struct Order {
    pool: OsText,
    host: String,
}

/// Hands the ids to this host's runner, and starts one if there is none.
pub fn hand_over(pool: &Pool, host: &str, attempts: &[AttemptId]) -> Result<(), HostFault> {
    if slot(host).deliver(pool, attempts)? {
        return Ok(());
    } else if let Some(risk) = logind::risk_on_host(pool, host) {
        return Err(HostFault::Logout(risk));
    }
    let order = Order { pool: OsText::new(pool.path()), host: host.into() };
    detach::start(roles::RUNNER, &order).with_path("start a runner for", pool.path())?
}

pub fn main() -> io::Result<()> {
    let Order { pool, host } = detach::take_order()?;
    error_log::start(roles::RUNNER, pool.as_path());
    let slot = slot(&host);
    let taken = Pool::open(pool.as_path())
        .and_then(|pool| Ok((slot.take(&pool)?, Arc::new(pool))))
        .map_err(HostFault::from);
    detach::answer(&taken.as_ref().map(drop));
    if let Ok((true, pool)) = taken {
        Runner::new(pool.clone(), slot, LocalHost::new(pool, host)).run().or_log("go on");
    }
    Ok(())
}

fn slot(host: &str) -> RunnerSlot {
    RunnerSlot::new(host, &programs::helper_name())
}
