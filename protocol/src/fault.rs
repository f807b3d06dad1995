//! Why a helper could not do what it was asked.

use gpudibs_jobs::WorkdirNotSeen;
use gpudibs_process::logind::LogoutRisk;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum HostFault {
    #[error(
        "no NVIDIA driver: found neither libnvidia-ml.so.1 nor nvidia-smi, and no AMD card under /sys/class/kfd"
    )]
    NoDriver,
    /// The host is fine, but would run the job in the wrong folder.
    #[error(transparent)]
    NoWorkdir(#[from] WorkdirNotSeen),
    #[error("{0}; {fix}", fix = .0.fix())]
    Logout(LogoutRisk),
    #[error("{0}")]
    Other(String),
}

impl From<gpudibs_pool::Error> for HostFault {
    fn from(error: gpudibs_pool::Error) -> HostFault {
        HostFault::Other(error.to_string())
    }
}
