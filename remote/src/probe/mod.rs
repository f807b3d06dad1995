//! Asking a host about its GPUs.
//!
//! A hung driver leaves its caller unkillable, so every probe runs in a child that can be
//! abandoned. That child reads NVML, or `nvidia-smi` where NVML is absent or unfit, and AMD's
//! sysfs, unless the pool has a probe command of its own.

pub mod amd;
mod error;
mod nvml;
mod reading;
mod smi;
mod stuck;
mod topology;
mod vendors;
pub mod xml;

use std::os::fd::BorrowedFd;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpudibs_locks::LockName;
use gpudibs_policy::{ProbeReport, Vendor};
use gpudibs_pool::{ProbeSettings, text, variables};
use gpudibs_process::child::{self, Child, Input, Output};
use gpudibs_process::{programs, roles};
use nvml_wrapper::Nvml;

pub use error::{DriverError, NO_DRIVER, ProbeError};
pub use reading::{Kind, Reading, Readings, SeenProcess};

const MOST_GPUS: usize = 1024;

const MOST_OUTPUT: usize = 4 << 20;

pub struct Prober<'a> {
    pub settings: &'a ProbeSettings,
    pub host: &'a str,
    /// The probe is given up when this becomes readable: whoever asked has hung up.
    pub caller: Option<BorrowedFd<'a>>,
    pub driver: &'a Driver,
}

/// Keeps the driver open between probes. Without persistence mode, each opening takes seconds.
#[derive(Default)]
pub struct Driver(Mutex<Option<Open>>);

struct Open {
    child: Child,
    asked_at: Instant,
    answered_at: Instant,
    answer: Output,
}

impl Driver {
    /// Closes the driver if no probe has used it for `pause`. While open, it keeps the cards awake and cannot be
    /// unloaded.
    pub fn close_if_unused_for(&self, pause: Duration) {
        let unused = self
            .0
            .try_lock()
            .ok()
            .and_then(|mut open| open.take_if(|open| open.answered_at.elapsed() >= pause));
        unused.map(|mut open| open.child.kill());
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.close_if_unused_for(Duration::ZERO);
    }
}

/// Probes once, and closes the driver afterwards.
pub(crate) fn once(settings: &ProbeSettings, host: &str) -> Result<ProbeReport, ProbeError> {
    Prober { settings, host, caller: None, driver: &Driver::default() }.probe()
}

impl Prober<'_> {
    pub fn probe(&self) -> Result<ProbeReport, ProbeError> {
        let (custom, timeout) = (self.settings.command.as_deref(), self.settings.timeout);
        let answer = match custom {
            Some(text) => {
                let mut shell = Command::new("sh");
                shell.args(["-c", text]).env(variables::HOST, self.host);
                let start = || Ok(Child::capture(shell, Input::EMPTY, MOST_OUTPUT)?);
                self.ask(&format!("{} {text}", self.host), start)?.ok_or(ProbeError::TimedOut(timeout))?.0
            }
            None => self.ask_driver()?.ok_or(ProbeError::Hung(timeout))?,
        };
        if let Some(status) = answer.status.filter(|status| !status.success()) {
            let why = text::last_line(&answer.stderr).or_else(|| text::last_line(&answer.stdout));
            return Err(match (custom, why) {
                (Some(_), Some(why)) => ProbeError::CommandFailed(format!("{why} ({status})")),
                (Some(_), None) => ProbeError::CommandFailed(status.to_string()),
                (None, _) if status.code() == Some(NO_DRIVER.into()) => ProbeError::NoDriver,
                (None, why) => ProbeError::Driver(
                    why.unwrap_or_else(|| format!("the GPU driver crashed the probe ({status})")),
                ),
            });
        }
        parse(&answer.stdout)
    }

    fn ask_driver(&self) -> Result<Option<Output>, ProbeError> {
        let wanted_at = Instant::now();
        let mut open = self.driver.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Threads that waited for the mutex share one probe, if it began after they asked.
        if let Some(open) = open.as_ref().filter(|open| open.asked_at > wanted_at) {
            return Ok(Some(open.answer.clone()));
        }
        let asked_at = Instant::now();
        let start = || {
            if let Some(Open { mut child, .. }) = open.take() {
                if child.ask_again() {
                    return Ok(child);
                }
                child.kill();
            }
            Ok(Child::capture(programs::helper_command(roles::READ_DRIVER)?, Input::Questions, MOST_OUTPUT)?)
        };
        let Some((answer, child)) = self.ask("", start)? else { return Ok(None) };
        *open =
            child.map(|child| Open { child, asked_at, answered_at: Instant::now(), answer: answer.clone() });
        Ok(Some(answer))
    }

    /// Runs a probe. `None` if it does not answer in time. Also returns its child, if that can be asked again.
    fn ask(
        &self,
        kind: &str,
        start: impl FnOnce() -> Result<Child, ProbeError>,
    ) -> Result<Option<(Output, Option<Child>)>, ProbeError> {
        let (timeout, marks) = (self.settings.timeout, stuck::Marks::open(kind));
        let deadline = Instant::now() + timeout;
        if marks
            .as_ref()
            .is_some_and(|marks| !marks.wait_for_earlier(timeout, || child::has_hung_up(self.caller, 50)))
        {
            return Ok(None);
        }
        let (mut child, has_hung_up) = (start()?, || child::has_hung_up(self.caller, 0));
        // Most probes answer at once, and need no marker file.
        let mut heard = child.wait(deadline.min(Instant::now() + stuck::UNMARKED), has_hung_up);
        let mut mark = None;
        if matches!(heard, Ok(None)) {
            mark = marks.as_ref().and_then(|marks| marks.add(child.pid()));
            heard = child.wait(deadline, has_hung_up);
        }
        // A probe that is stuck in the driver keeps its marker file, so that no further probes are started.
        let (stays, is_stuck) = match heard {
            Ok(Some(Output { status: None, .. })) => (Some(child), false),
            Ok(Some(_)) => (None, false),
            _ => (None, !child.kill()),
        };
        marks.zip(mark.filter(|_| !is_stuck)).inspect(|(marks, mark)| marks.remove(mark));
        Ok(heard?.map(|answer| (answer, stays)))
    }
}

/// The built-in probe itself, which may never return. It reports once, and again for each line of input.
pub(crate) fn read_driver(print: impl Fn(&ProbeReport) -> std::io::Result<()>) -> Result<(), DriverError> {
    let (library, mut questions) = (nvml::open(), std::io::stdin().lines());
    loop {
        print(&vendors::join(read_nvidia(&library), &amd::Sysfs::of_this_machine())?)?;
        if !matches!(questions.next(), Some(Ok(_))) {
            return Ok(());
        }
    }
}

fn read_nvidia(library: &Result<Nvml, nvml::Unfit>) -> Result<Readings, DriverError> {
    match library.as_ref().map_err(Clone::clone).and_then(nvml::read) {
        Ok(readings) => Ok(readings),
        Err(nvml::Unfit::Mismatch) => Err(DriverError::Mismatch),
        Err(unfit) => match (smi::find(), unfit) {
            (Some(program), _) => smi::read(&program),
            (None, nvml::Unfit::Other(why)) => Err(DriverError::OnlyUnfitNvml(why)),
            (None, _) => Err(DriverError::Absent),
        },
    }
}

/// Reads what a probe printed. The cards come back distinct, and in the order of their indices.
pub fn parse(output: &[u8]) -> Result<ProbeReport, ProbeError> {
    let output = text::decode(output);
    let mut report: ProbeReport = serde_json::from_str(&output).map_err(|error| {
        ProbeError::InvalidReport(match output.trim() {
            "" => "its output is empty".to_owned(),
            start => format!(
                "{}, in `{}`",
                text::clipped(&error.to_string(), 200),
                text::clipped(&text::printable(start), 40)
            ),
        })
    })?;
    if report.gpus.len() > MOST_GPUS {
        return Err(ProbeError::InvalidReport(format!("it lists more than {MOST_GPUS} GPUs")));
    }
    report.gpus.sort_by_key(|gpu| (gpu.index, gpu.slice));
    for gpu in report.gpus.iter_mut().filter(|gpu| gpu.vendor == Vendor::Amd && gpu.fault.is_none()) {
        gpu.rocr_index.get_or_insert(gpu.index);
    }
    for (at, gpu) in report.gpus.iter().enumerate() {
        if LockName::gpu(&gpu.uuid).is_none() {
            return Err(ProbeError::InvalidReport(format!(
                "the uuid of GPU {} is not made of letters, digits and dashes",
                gpu.index
            )));
        }
        if let Some(twin) = report.gpus[..at]
            .iter()
            .find(|other| other.uuid == gpu.uuid || (other.index, other.slice) == (gpu.index, gpu.slice))
        {
            return Err(ProbeError::InvalidReport(format!(
                "GPUs {} and {} have the same index or uuid",
                twin.index, gpu.index
            )));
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
        assert!(report("GPU-a", "GPU-a").unwrap_err().to_string().contains("same index or uuid"));
        assert!(report("GPU-a", "../x").unwrap_err().to_string().contains("uuid of GPU 0"));
        assert!(parse(b"{}").unwrap_err().to_string().contains("missing field `gpus`"));
    }
}
