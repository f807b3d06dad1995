//! Asking a host about its GPUs.
//!
//! A hung driver leaves its caller unkillable, so every probe runs in a child that can be
//! abandoned. That child reads NVML, or `nvidia-smi` where NVML is absent or unfit, unless the pool
//! has a probe command of its own.

mod nvml;
mod reading;
mod smi;
mod stuck;
mod topology;
pub mod xml;

use std::os::fd::BorrowedFd;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpudibs_locks::LockName;
use gpudibs_policy::Report;
use gpudibs_pool::{ProbeSettings, duration, text, variables};
pub use reading::{Kind, Reading, Readings, SeenProcess};

use crate::child::{self, Answer, Child, HearError};
use crate::entry;

const MOST_GPUS: usize = 1024;
const MISMATCH: &str = "the NVIDIA driver and its library differ in version; the host needs a reboot";

const MOST_OUTPUT: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("the GPU driver is hung: no answer in {}", duration::format(*.0))]
    Hung(Duration),
    #[error("the probe command timed out after {}", duration::format(*.0))]
    TimedOut(Duration),
    #[error("the probe printed more than {} MB", MOST_OUTPUT >> 20)]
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

impl From<HearError> for ProbeError {
    fn from(error: HearError) -> ProbeError {
        match error {
            HearError::Endless(_) => ProbeError::Endless,
            HearError::Io(error) => error.into(),
        }
    }
}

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
    answer: Answer,
}

impl Driver {
    /// An open driver keeps the cards awake, and cannot be unloaded.
    pub fn close_if_unused_for(&self, pause: Duration) {
        let unused = self
            .0
            .try_lock()
            .ok()
            .and_then(|mut open| open.take_if(|open| open.answered_at.elapsed() >= pause));
        unused.map(|open| open.child.end());
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.close_if_unused_for(Duration::ZERO);
    }
}

/// For a process that has no use for an open driver afterwards.
pub(crate) fn once(settings: &ProbeSettings, host: &str) -> Result<Report, ProbeError> {
    Prober { settings, host, caller: None, driver: &Driver::default() }.probe()
}

impl Prober<'_> {
    pub fn probe(&self) -> Result<Report, ProbeError> {
        let (custom, timeout) = (self.settings.command.as_deref(), self.settings.timeout);
        let answer = match custom {
            Some(text) => {
                let mut shell = Command::new("sh");
                shell.args(["-c", text]).env(variables::HOST, self.host);
                let start = || Ok(Child::start(shell, false, MOST_OUTPUT)?);
                self.ask(&format!("{} {text}", self.host), start)?.ok_or(ProbeError::TimedOut(timeout))?.0
            }
            None => self.ask_driver()?.ok_or(ProbeError::Hung(timeout))?,
        };
        if let Some(status) = answer.status.filter(|status| !status.success()) {
            let why = text::last_line(&answer.stderr).or_else(|| text::last_line(&answer.stdout));
            return Err(match (custom, why) {
                (Some(_), Some(why)) => ProbeError::CommandFailed(format!("{why} ({status})")),
                (Some(_), None) => ProbeError::CommandFailed(status.to_string()),
                (None, why) => ProbeError::Driver(
                    why.unwrap_or_else(|| format!("the GPU driver crashed the probe ({status})")),
                ),
            });
        }
        parse(&answer.stdout).map_err(ProbeError::Rubbish)
    }

    fn ask_driver(&self) -> Result<Option<Answer>, ProbeError> {
        let wanted_at = Instant::now();
        let mut open = self.driver.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Starts that wait their turn here share one probe that is fresh for them all.
        if let Some(open) = open.as_ref().filter(|open| open.asked_at > wanted_at) {
            return Ok(Some(open.answer.clone()));
        }
        let asked_at = Instant::now();
        let start = || {
            if let Some(Open { mut child, .. }) = open.take() {
                if child.ask_again() {
                    return Ok(child);
                }
                child.end();
            }
            Ok(Child::start(entry::again_as(entry::READ_DRIVER)?, true, MOST_OUTPUT)?)
        };
        let Some((answer, child)) = self.ask("", start)? else { return Ok(None) };
        *open =
            child.map(|child| Open { child, asked_at, answered_at: Instant::now(), answer: answer.clone() });
        Ok(Some(answer))
    }

    /// `None` if there was no answer in time. The child comes back if it awaits another question.
    fn ask(
        &self,
        kind: &str,
        start: impl FnOnce() -> Result<Child, ProbeError>,
    ) -> Result<Option<(Answer, Option<Child>)>, ProbeError> {
        let (timeout, marks) = (self.settings.timeout, stuck::Marks::open(kind));
        let deadline = Instant::now() + timeout;
        if marks
            .as_ref()
            .is_some_and(|marks| !marks.wait_for_earlier(timeout, || child::has_hung_up(self.caller, 50)))
        {
            return Ok(None);
        }
        let mut child = start()?;
        // Most answer at once, and need no mark.
        let mut heard = child.hear(deadline.min(Instant::now() + stuck::UNMARKED), self.caller);
        let mut mark = None;
        if matches!(heard, Ok(None)) {
            mark = marks.as_ref().and_then(|marks| marks.add(child.pid()));
            heard = child.hear(deadline, self.caller);
        }
        // One that is stuck in the driver keeps its mark, which keeps others from joining it.
        let (stays, is_stuck) = match heard {
            Ok(Some(Answer { status: None, .. })) => (Some(child), false),
            Ok(Some(_)) => (None, false),
            _ => (None, !child.end()),
        };
        marks.zip(mark.filter(|_| !is_stuck)).inspect(|(marks, mark)| marks.remove(mark));
        Ok(heard?.map(|answer| (answer, stays)))
    }
}

/// The built-in probe itself, which may never return. It reports once, and again for each line of input.
pub(crate) fn read_driver(print: impl Fn(&Report) -> Result<(), String>) -> Result<(), String> {
    let (library, mut questions) = (nvml::open(), std::io::stdin().lines());
    loop {
        let report = match library.as_ref().map_err(Clone::clone).and_then(nvml::read) {
            Ok(host) => host.into_report(),
            Err(nvml::Unfit::Mismatch) => return Err(MISMATCH.into()),
            Err(unfit) => match (smi::find(), unfit) {
                (Some(program), _) => smi::read(&program)?.into_report(),
                (None, nvml::Unfit::Other(why)) => {
                    return Err(format!("{why}, and nvidia-smi is not installed"));
                }
                (None, _) => {
                    return Err("no NVIDIA driver: found neither libnvidia-ml.so.1 nor nvidia-smi".into());
                }
            },
        };
        print(&report)?;
        if !matches!(questions.next(), Some(Ok(_))) {
            return Ok(());
        }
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
    report.gpus.sort_by_key(|gpu| (gpu.index, gpu.slice));
    for (at, gpu) in report.gpus.iter().enumerate() {
        if LockName::gpu(&gpu.uuid).is_none() {
            return Err(format!("the uuid of GPU {} is not made of letters, digits and dashes", gpu.index));
        }
        if let Some(twin) = report.gpus[..at]
            .iter()
            .find(|other| other.uuid == gpu.uuid || (other.index, other.slice) == (gpu.index, gpu.slice))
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
