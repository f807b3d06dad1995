//! `end.json`: how an attempt ended, and how that is judged from what it left behind.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use gpudibs_policy::{Blame, InvalidValue, memory_size};
use gpudibs_pool::{Timestamp, duration};
use nix::sys::signal::Signal;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{HostUse, failure_reason};

const CANCELLED: &str = "cancelled by its user";
const KILLED_FOR_MEMORY: &str = "killed by the kernel, for want of host memory";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Queued,
    Starting,
    Running,
    Completed,
    Failed,
    Oom,
    Timeout,
    Cancelled,
    Lost,
    Skipped,
}

impl Status {
    pub const ALL: [Status; 10] = [
        Status::Queued,
        Status::Starting,
        Status::Running,
        Status::Completed,
        Status::Failed,
        Status::Oom,
        Status::Timeout,
        Status::Cancelled,
        Status::Lost,
        Status::Skipped,
    ];

    pub fn word(self) -> &'static str {
        match self {
            Status::Queued => "queued",
            Status::Starting => "starting",
            Status::Running => "running",
            Status::Completed => "completed",
            Status::Failed => "failed",
            Status::Oom => "oom",
            Status::Timeout => "timeout",
            Status::Cancelled => "cancelled",
            Status::Lost => "lost",
            Status::Skipped => "skipped",
        }
    }

    /// `22 completed, 2 oom`
    pub fn tally(counts: &BTreeMap<Status, usize>) -> String {
        counts.iter().map(|(status, count)| format!("{count} {status}")).collect::<Vec<_>>().join(", ")
    }

    pub fn is_final(self) -> bool {
        !matches!(self, Status::Queued | Status::Starting | Status::Running)
    }

    /// The job tried and did not succeed.
    pub fn is_failure(self) -> bool {
        matches!(self, Status::Failed | Status::Oom | Status::Timeout | Status::Lost)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.word())
    }
}

impl FromStr for Status {
    type Err = InvalidValue;

    fn from_str(word: &str) -> Result<Self, InvalidValue> {
        let known = Status::ALL.into_iter().find(|status| status.word() == word.trim());
        known.ok_or_else(|| format!("the states are {}", Status::ALL.map(Status::word).join(", ")).into())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub status: Status,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub finished_at: Timestamp,
    /// An automatic retry is due. Deciding that here, once, makes it the same for every reader.
    #[serde(default)]
    pub retry: bool,
    /// Its submit failed, and never printed its id.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub withdrawn: bool,
    /// The attempt provably never ran, or its driver would not start. Its retry does not count against the job's
    /// retries.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub false_start: bool,
    /// The reason here is cut short, and the whole of it is in a private file.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_private_reason: bool,
    /// For a failure whose error says what has caused it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blame: Option<Blame>,
    /// Set together with `retry`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requeue: Option<Requeue>,
    /// It is `oom` for the memory of its host, and not of a card.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacked_host_memory: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_use: Option<HostUse>,
    /// For a job across hosts: the rank of the node whose failure this is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<usize>,
}

/// Why a job did not end by itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Cancel,
    /// It has been warned of this time limit, and nothing else has stopped it.
    Warned(Duration),
    TimeLimit(Duration),
    Idle(Duration),
    /// It has used more than this `--mem`, in megabytes.
    Memory(u64),
    Requeue {
        is_from_inside: bool,
    },
    /// Its cards are wanted for something else. This is the end's reason.
    Preempted(String),
    /// Its terms were changed while it was being started, and its command has not run.
    Outdated,
    /// Another node of a job across hosts has failed.
    OtherNode,
    /// Slurm has ended the job, with this status and reason.
    Slurm(Status, String),
    /// Something else told the supervisor to stop.
    Signal,
}

impl Stop {
    /// Whether the job's warning signal, if it has one, opens the grace period.
    pub fn opens_with_warning(&self) -> bool {
        matches!(self, Stop::Preempted(_) | Stop::Requeue { is_from_inside: false })
    }
}

/// Why the next attempt is due although this one has not failed. It waits for no pause, and uses up no retry.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Requeue {
    /// It has reached its time limit, and uses up one of its `--resumes`.
    Resume,
    /// It has given way, or its user has asked for it.
    Free,
}

/// What is known about an attempt that is over.
#[derive(Debug, Default)]
pub struct Evidence {
    pub stop: Option<Stop>,
    pub exit_code: Option<i32>,
    /// `launch.sh` got as far as the command.
    pub command_ran: bool,
    pub killed_for_memory: bool,
    pub host_rebooted: bool,
    /// Retries are left, and nobody has asked for a cancel.
    pub may_retry: bool,
    /// The same, of resumes.
    pub may_resume: bool,
    pub is_preemptible: bool,
    pub stdout_tail: Vec<u8>,
    pub stderr_tail: Vec<u8>,
}

impl End {
    /// Adds to the reason that some of the job's output could not be written, if so.
    pub fn with_output_error(self, error: Option<impl fmt::Display>) -> End {
        self.with_note(error.map(|error| format!("some of its output was not saved: {error}")))
    }

    /// Adds to the reason that the job's artifacts could not be taken, if so.
    pub fn with_artifact_error(self, error: Option<impl fmt::Display>) -> End {
        self.with_note(error.map(|error| format!("its artifacts were not taken: {error}")))
    }

    fn with_note(self, note: Option<String>) -> End {
        let reason = self.reason.into_iter().chain(note).reduce(|reason, note| format!("{reason}; {note}"));
        End { reason, ..self }
    }

    /// An end that comes from outside the job, with no exit code.
    pub fn declared(status: Status, reason: impl Into<String>) -> End {
        End {
            status,
            exit_code: None,
            reason: Some(reason.into()),
            finished_at: Timestamp::now(),
            retry: false,
            withdrawn: false,
            false_start: false,
            has_private_reason: false,
            blame: None,
            requeue: None,
            lacked_host_memory: false,
            host_use: None,
            node: None,
        }
    }

    pub(crate) fn may_quote_the_job(&self) -> bool {
        self.status == Status::Failed || self.is_gpu_oom()
    }

    /// A copy of the end whose reason reveals nothing of the job's command or output.
    pub fn redacted(&self) -> End {
        let reason = match self.exit_code {
            _ if !self.may_quote_the_job() => return self.clone(),
            _ if self.status == Status::Oom => "ran out of memory".into(),
            Some(code) => format!("exit code {code}"),
            None => "did not start".into(),
        };
        End { reason: Some(reason), ..self.clone() }
    }

    /// Whether the job ran out of a card's memory, and not of its host's.
    pub fn is_gpu_oom(&self) -> bool {
        self.status == Status::Oom && !self.lacked_host_memory
    }

    pub fn cancelled() -> End {
        End::declared(Status::Cancelled, CANCELLED)
    }

    pub fn unstarted(why: impl fmt::Display) -> End {
        End::declared(Status::Failed, format!("did not start: {why}"))
    }

    pub fn judge(evidence: &Evidence, finished_at: Timestamp) -> End {
        let (status, reason) = match (&evidence.stop, evidence.exit_code) {
            (Some(stop), _) => stopped(evidence, stop),
            (None, None) if evidence.host_rebooted => (Status::Lost, "its host rebooted".into()),
            (None, None) => {
                (Status::Lost, "it died together with its supervisor, and left no exit code".into())
            }
            (None, Some(0)) if evidence.command_ran => (Status::Completed, String::new()),
            (None, Some(code)) => failure(evidence, code),
        };
        let requeue = match &evidence.stop {
            Some(Stop::Warned(_) | Stop::TimeLimit(_) | Stop::Slurm(Status::Timeout, _)) => {
                evidence.may_resume.then_some(Requeue::Resume)
            }
            Some(Stop::Preempted(_)) => evidence.is_preemptible.then_some(Requeue::Free),
            Some(Stop::Requeue { .. } | Stop::Outdated) => Some(Requeue::Free),
            _ => None,
        };
        End {
            exit_code: evidence.exit_code,
            reason: (status != Status::Completed).then_some(reason),
            finished_at,
            retry: requeue.is_some() || (evidence.may_retry && status.is_failure()),
            requeue,
            lacked_host_memory: status == Status::Oom
                && (evidence.killed_for_memory || evidence.stop.is_some()),
            blame: (status == Status::Failed).then(|| failure_reason::blame(&evidence.stderr_tail)).flatten(),
            ..End::declared(status, "")
        }
    }
}

/// Once a stop has begun, it decides the state, whatever the exit code.
fn stopped(evidence: &Evidence, stop: &Stop) -> (Status, String) {
    let length = |length: &Duration| duration::format(*length);
    match stop {
        Stop::Cancel => (Status::Cancelled, CANCELLED.into()),
        Stop::Warned(limit) => {
            (Status::Timeout, format!("exited after the warning of its time limit of {}", length(limit)))
        }
        Stop::TimeLimit(limit) => (Status::Timeout, format!("reached its time limit of {}", length(limit))),
        Stop::Idle(limit) => {
            (Status::Timeout, format!("its GPUs were idle for {}, its --idle-timeout", length(limit)))
        }
        Stop::Memory(mb) => (Status::Oom, format!("used more RAM than its --mem of {}", memory_size(*mb))),
        Stop::Requeue { .. } => (Status::Cancelled, "requeued by its user".into()),
        Stop::Preempted(why) if evidence.is_preemptible => (Status::Cancelled, why.clone()),
        Stop::Preempted(why) => (Status::Lost, why.clone()),
        Stop::Outdated => (Status::Cancelled, "updated just as it was starting".into()),
        Stop::OtherNode => (Status::Cancelled, "stopped, since another node has failed".into()),
        Stop::Slurm(status, reason) => (*status, reason.clone()),
        // After a kill for memory, systemd stops the rest of a scope that gpudibs has not made, such as a terminal's.
        Stop::Signal if evidence.killed_for_memory => (Status::Oom, KILLED_FOR_MEMORY.into()),
        Stop::Signal => {
            (Status::Lost, "its supervisor was told to stop, as at a shutdown or a logout".into())
        }
    }
}

fn failure(evidence: &Evidence, code: i32) -> (Status, String) {
    let signal = code.checked_sub(128).and_then(|number| Signal::try_from(number).ok());
    if evidence.killed_for_memory && code != 0 {
        return (Status::Oom, KILLED_FOR_MEMORY.into());
    }
    if let Some(line) = failure_reason::out_of_memory(&evidence.stderr_tail, &evidence.stdout_tail) {
        return (Status::Oom, line);
    }
    let line = failure_reason::error(&evidence.stderr_tail);
    let how = match signal {
        Some(signal) => format!("killed by {signal}"),
        None if evidence.command_ran => format!("exit code {code}"),
        None => match line.as_deref().and_then(|line| line.strip_prefix("gpudibs: ")) {
            Some(why) => return (Status::Failed, format!("did not start: {why}")),
            None => format!("did not start: the setup text exited with {code}"),
        },
    };
    match line {
        Some(line) => (Status::Failed, format!("{how}: {}", line.strip_prefix("gpudibs: ").unwrap_or(&line))),
        None => (Status::Failed, how),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judged(exit_code: i32, stderr: &str, change: impl FnOnce(&mut Evidence)) -> (Status, String) {
        let mut evidence = Evidence {
            exit_code: Some(exit_code),
            command_ran: true,
            stderr_tail: stderr.into(),
            ..Evidence::default()
        };
        change(&mut evidence);
        let end = End::judge(&evidence, Timestamp::now());
        (end.status, end.reason.unwrap_or_default())
    }

    #[test]
    fn a_failure_names_its_code_or_signal_and_its_last_line() {
        assert_eq!(
            judged(3, "a\nValueError: b\n\n", |_| ()),
            (Status::Failed, "exit code 3: ValueError: b".into())
        );
        assert_eq!(judged(139, "", |_| ()), (Status::Failed, "killed by SIGSEGV".into()));
    }

    #[test]
    fn oom_needs_both_a_failure_and_evidence() {
        let message = "RuntimeError: CUDA out of memory.";
        assert_eq!(judged(1, message, |_| ()), (Status::Oom, message.into()));
        assert_eq!(judged(0, message, |_| ()).0, Status::Completed);
        assert_eq!(judged(137, "", |_| ()).0, Status::Failed);
        assert_eq!(judged(137, "", |e| e.killed_for_memory = true).0, Status::Oom);
        let stopped_by_systemd =
            |e: &mut Evidence| (e.killed_for_memory, e.stop) = (true, Some(Stop::Signal));
        assert_eq!(judged(143, "", stopped_by_systemd).0, Status::Oom);
    }

    #[test]
    fn a_script_that_exits_before_the_command_has_not_completed() {
        assert_eq!(
            judged(0, "", |e| e.command_ran = false),
            (Status::Failed, "did not start: the setup text exited with 0".into())
        );
    }
}
