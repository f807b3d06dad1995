//! Why a host's GPUs could not be read.

use std::time::Duration;

use gpudibs_pool::duration;
use gpudibs_process::child::ChildError;
use gpudibs_protocol::HostFault;

/// An error of the built-in probe, which runs in a process of its own.
#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    #[error("{}", HostFault::NoDriver)]
    Absent,
    #[error("the NVIDIA driver and its library differ in version; the host needs a reboot")]
    Mismatch,
    #[error("the NVIDIA driver is not loaded")]
    NotLoaded,
    #[error("{0}, and nvidia-smi is not installed")]
    OnlyUnfitNvml(String),
    #[error("nvidia-smi failed: {0}")]
    Smi(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// The exit code of the built-in probe for [`DriverError::Absent`].
pub const NO_DRIVER: u8 = 3;

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("the GPU driver is hung: no answer in {}", duration::format(*.0))]
    Hung(Duration),
    #[error("the probe command timed out after {}", duration::format(*.0))]
    TimedOut(Duration),
    #[error("the probe printed more than {} MB", .0 >> 20)]
    TooMuchOutput(usize),
    #[error("the probe printed no valid report: {0}")]
    InvalidReport(String),
    #[error("the probe command failed: {0}")]
    CommandFailed(String),
    #[error("{}", HostFault::NoDriver)]
    NoDriver,
    #[error("{0}")]
    Driver(String),
    #[error("the probe could not be run: {0}")]
    Io(#[from] std::io::Error),
}

impl From<ChildError> for ProbeError {
    fn from(error: ChildError) -> ProbeError {
        match error {
            ChildError::TimedOut(time) => ProbeError::TimedOut(time),
            ChildError::TooMuchOutput(most) => ProbeError::TooMuchOutput(most),
            ChildError::Io(error) => error.into(),
        }
    }
}

impl From<ProbeError> for HostFault {
    fn from(error: ProbeError) -> HostFault {
        match error {
            ProbeError::NoDriver => HostFault::NoDriver,
            error => HostFault::Other(error.to_string()),
        }
    }
}
