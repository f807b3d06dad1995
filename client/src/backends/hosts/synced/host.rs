//! The connection to one host without the shared disk.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use gpudibs_jobs::AttemptId;
use gpudibs_pool::{Host, Pool, WithPath, account};
use gpudibs_protocol::Request;
use gpudibs_queue::{RunnerSlot, runner_status};

use crate::backends::hosts::ssh::{Connections, HostError};
use crate::background;
use crate::context::Context;

const TRIES: usize = 3;
/// The background task that is such a host's runner.
pub const RUNNER_TASK: &str = "runner";

pub struct SyncedHost {
    pub(super) context: Context,
    pub(super) pool: Arc<Pool>,
    pub(super) host: Host,
    pub(super) connections: Connections,
    /// The pins (see [`crate::code::pin_of`]) for which the host is known to have a tree of code.
    pub(super) pinned: HashSet<String>,
}

impl SyncedHost {
    pub fn new(context: &Context, host: &Host) -> Result<SyncedHost, HostError> {
        let connections = Connections::new(context).map_err(|failure| HostError::from(&failure))?;
        Ok(SyncedHost {
            context: context.clone(),
            pool: context.pool.clone(),
            host: host.clone(),
            connections,
            pinned: HashSet::new(),
        })
    }

    /// Asks the host's helper, and waits for the answer. Installs this release's helper if the host lacks it.
    pub fn ask<R: Request>(&mut self, request: R) -> Result<R::Reply, HostError> {
        match self.ask_once(request.clone()) {
            Err(HostError::NoPool(_)) => {
                self.connections.install(&self.host).and_then(|()| self.ask_once(request))
            }
            answer => answer,
        }
    }

    fn ask_once<R: Request>(&mut self, request: R) -> Result<R::Reply, HostError> {
        let pending = self.connections.ask(&self.host, request);
        loop {
            self.connections.wait(Duration::from_secs(1), None);
            if let Some(answer) = pending.take() {
                return answer;
            }
        }
    }

    /// Repeats `ask` if the connection drops, up to [`TRIES`] tries in all. The request must be safe to repeat.
    pub(super) fn insist<T>(
        &mut self,
        mut ask: impl FnMut(&mut Self) -> Result<T, HostError>,
    ) -> Result<T, HostError> {
        for _ in 1..TRIES {
            match ask(self) {
                Err(HostError::Dropped(_)) => {}
                answer => return answer,
            }
        }
        ask(self)
    }

    /// Hands tickets to the user's runner for the host. Starts one, unless there is one here or on another machine.
    /// Returns whether it has started one.
    pub(super) fn hand_over(&self, attempts: &[AttemptId]) -> Result<bool, HostError> {
        let (pool, name) = (&self.pool, &self.host.name);
        let helper = self.context.helper_name().map_err(|failure| HostError::from(&failure))?;
        let is_elsewhere = || {
            let runners = runner_status::runners(pool, &account::my_name(), Some(name));
            runners.iter().any(|runner| runner.helper == helper && runner.is_live())
        };
        let is_missing = !RunnerSlot::new(name, &helper).deliver(pool, attempts)? && !is_elsewhere();
        if is_missing {
            background::start_service(&self.context, RUNNER_TASK, std::slice::from_ref(name))
                .with_path("start a runner for", pool.path())?;
        }
        Ok(is_missing)
    }
}
