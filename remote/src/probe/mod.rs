//! Asking a host about its GPUs.
//!
//! A hung driver leaves its caller unkillable, so every probe runs in a child that can be
//! abandoned. That child reads NVML, or `nvidia-smi` where NVML is absent or unfit, unless the pool
//! has a probe command of its own.

mod child;
mod nvml;
mod reading;
mod smi;
mod stuck;
pub mod xml;

use std::os::fd::BorrowedFd;
use std::process::Command;
use std::time::Duration;

use gpudibs_locks::LockName;
use gpudibs_policy::Report;
use gpudibs_pool::{ProbeSettings, duration, text, variables};
pub use reading::{Kind, Reading, Readings, SeenProcess};

use crate::entry;

const MOST_GPUS: usize = 1024;
const MISMATCH: &str = "the NVIDIA driver and its library differ in version; the host needs a reboot";

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("the GPU driver is hung: no answer in {}", duration::format(*.0))]
    Hung(Duration),
    #[error("the probe command timed out after {}", duration::format(*.0))]
    TimedOut(Duration),
    #[error("the probe printed more than {} MB", child::MOST_OUTPUT >> 20)]
    Endless,
    #[error("the probe printed no valid report: {0}")]
    Rubbish(String),
    #[error("the probe command failed: {0}")]
    CommandFailed(String),
    #[error("{0}")]
    Driver(String),
    #[error("the probe could not be run: {0}")]
    Io(#[from] std::io::Error),
}

pub struct Prober<'a> {
    pub settings: &'a ProbeSettings,
    pub host: &'a str,
    /// The probe is given up when this becomes readable: whoever asked has hung up.
    pub caller: Option<BorrowedFd<'a>>,
}

impl Prober<'_> {
    pub fn probe(&self) -> Result<Report, ProbeError> {
        let (custom, timeout) = (self.settings.command.as_deref(), self.settings.timeout);
        let mut command = match custom {
            Some(text) => {
                let mut shell = Command::new("sh");
                shell.args(["-c", text]).env(variables::HOST, self.host);
                shell
            }
            None => entry::again_as(entry::READ_DRIVER)?,
        };
        let marks =
            stuck::Marks::open(&custom.map(|text| format!("{} {text}", self.host)).unwrap_or_default());
        let output = child::run(&mut command, timeout, self.caller, marks.as_ref())?;
        let output = output.ok_or(if custom.is_some() {
            ProbeError::TimedOut(timeout)
        } else {
            ProbeError::Hung(timeout)
        })?;
        if !output.status.success() {
            let why = text::last_line(&output.stderr).or_else(|| text::last_line(&output.stdout));
            return Err(match (custom, why) {
                (Some(_), Some(why)) => ProbeError::CommandFailed(format!("{why} ({})", output.status)),
                (Some(_), None) => ProbeError::CommandFailed(output.status.to_string()),
                (None, why) => ProbeError::Driver(
                    why.unwrap_or_else(|| format!("the GPU driver crashed the probe ({})", output.status)),
                ),
            });
        }
        parse(&output.stdout).map_err(ProbeError::Rubbish)
    }
}

/// The built-in probe itself, which may never return.
pub(crate) fn read_driver() -> Result<Report, String> {
    let unfit = match nvml::read() {
        Ok(host) => return Ok(host.into_report()),
        Err(nvml::Unfit::Mismatch) => return Err(MISMATCH.into()),
        Err(unfit) => unfit,
    };
    match (smi::find(), unfit) {
        (Some(program), _) => Ok(smi::read(&program)?.into_report()),
        (None, nvml::Unfit::Other(why)) => Err(format!("{why}, and nvidia-smi is not installed")),
        (None, _) => Err("no NVIDIA driver: found neither libnvidia-ml.so.1 nor nvidia-smi".into()),
    }
}

/// Reads what a probe printed. The cards come back distinct, and in the order of their indices.
pub fn parse(output: &[u8]) -> Result<Report, String> {
    let output = text::decode(output);
    let mut report: Report = serde_json::from_str(&output).map_err(|error| match output.trim() {
        "" => "its output is empty".to_owned(),
        start => format!(
            "{}, in `{}`",
            text::clipped(&error.to_string(), 200),
            text::clipped(&text::printable(start), 40)
        ),
    })?;
    if report.gpus.len() > MOST_GPUS {
        return Err(format!("it lists more than {MOST_GPUS} GPUs"));
    }
    report.gpus.sort_by_key(|gpu| gpu.index);
    for (at, gpu) in report.gpus.iter().enumerate() {
        if LockName::gpu(&gpu.uuid).is_none() {
            return Err(format!("the uuid of GPU {} is not made of letters, digits and dashes", gpu.index));
        }
        if let Some(twin) =
            report.gpus[..at].iter().find(|other| other.uuid == gpu.uuid || other.index == gpu.index)
        {
            return Err(format!("GPUs {} and {} have the same index or uuid", twin.index, gpu.index));
        }
    }
    Ok(report)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_must_be_distinct_and_have_plain_uuids() {
        let report = |a: &str, b: &str| {
            parse(
                format!(r#"{{"gpus": [{{"index": 1, "uuid": "{a}"}}, {{"index": 0, "uuid": "{b}"}}]}}"#)
                    .as_bytes(),
            )
        };
        assert_eq!(report("GPU-a", "GPU-b").unwrap().gpus[0].uuid, "GPU-b");
        assert!(report("GPU-a", "GPU-a").unwrap_err().contains("same index or uuid"));
        assert!(report("GPU-a", "../x").unwrap_err().contains("uuid of GPU 0"));
        assert!(parse(b"{}").unwrap_err().contains("missing field `gpus`"));
    }
}
