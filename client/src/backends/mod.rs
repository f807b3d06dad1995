//! The back ends, a folder for each.

mod hosts;

use std::sync::Arc;

use gpudibs_pool::BackendKind;

use self::hosts::HostsBackend;
pub use self::hosts::SshCommands;
use self::slurm::SlurmBackend;
use crate::backend::Backend;
use crate::context::Context;

#[cfg(test)]
pub mod memory;
mod slurm;

pub fn open(context: Context) -> Arc<dyn Backend> {
    match context.pool.settings.backend {
        BackendKind::Ssh => Arc::new(HostsBackend::new(context)),
        BackendKind::Slurm => Arc::new(SlurmBackend::new(context)),
    }
}
