//! The runner of a host with the shared disk, which lives on that host.

mod cards;
mod lead;
mod local_host;
mod maintenance;
mod resources;
mod watcher;

use std::io;
use std::sync::Arc;

use gpudibs_pool::{OrLog, Pool, error_log};
use gpudibs_process::{detach, roles};
use gpudibs_protocol::HostFault;
use gpudibs_queue::Runner;
use nix::sys::signal::SigSet;

use self::local_host::LocalHost;
use crate::hand_over::{RunnerOrder, slot};

pub fn main() -> io::Result<()> {
    let RunnerOrder { pool, host } = detach::take_order()?;
    // A supervisor that starts a runner has signals blocked.
    SigSet::empty().thread_set_mask()?;
    error_log::start(roles::RUNNER, pool.as_path());
    let slot = slot(&host);
    let taken = Pool::open(pool.as_path())
        .and_then(|pool| Ok((slot.take(&pool)?, Arc::new(pool))))
        .map_err(HostFault::from);
    detach::answer(&taken.as_ref().map(|(has_slot, _)| has_slot));
    if let Ok((true, pool)) = taken {
        let host = LocalHost::new(pool.clone(), host).map_err(Into::into);
        host.and_then(|host| Runner::new(pool, slot, host).run()).or_log("go on");
    }
    Ok(())
}
