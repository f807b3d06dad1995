//! Slurm's states, and what each means here. Its exit codes say nothing: a cancelled job has 0.

use gpudibs_jobs::{Status, Stop};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SlurmState {
    Waiting,
    /// Running, or in a state that is not known here. An unknown state is never taken for an end.
    Active,
    /// Its script has exited.
    Exited,
    Cancelled,
    TimeLimit,
    OutOfMemory,
    NodeFailure,
    Preempted,
    Requeued,
}

impl SlurmState {
    /// From `squeue` or `sacct`, which may say `CANCELLED by 1000`.
    pub fn named(name: &str) -> SlurmState {
        match name.split([' ', '+']).next().unwrap_or_default() {
            "PENDING" | "REQUEUED" | "REQUEUE_HOLD" | "REQUEUE_FED" | "RESV_DEL_HOLD" | "SPECIAL_EXIT" => {
                Self::Waiting
            }
            "COMPLETED" | "FAILED" => Self::Exited,
            "CANCELLED" => Self::Cancelled,
            "TIMEOUT" | "DEADLINE" => Self::TimeLimit,
            "OUT_OF_MEMORY" => Self::OutOfMemory,
            "NODE_FAIL" | "BOOT_FAIL" => Self::NodeFailure,
            "PREEMPTED" => Self::Preempted,
            _ => Self::Active,
        }
    }

    /// By the first thing that slurmstepd has said about a job's end.
    pub fn in_output(output: &str) -> Option<SlurmState> {
        const SIGNS: [(&str, SlurmState); 8] = [
            ("DUE TO TIME LIMIT", SlurmState::TimeLimit),
            ("DUE TO PREEMPTION", SlurmState::Preempted),
            ("DUE TO NODE FAILURE", SlurmState::NodeFailure),
            ("DUE TO JOB REQUEUE", SlurmState::Requeued),
            ("memory limit", SlurmState::OutOfMemory),
            ("oom-kill event", SlurmState::OutOfMemory),
            ("oom_kill event", SlurmState::OutOfMemory),
            (" CANCELLED AT ", SlurmState::Cancelled),
        ];
        let mut errors = output.lines().filter(|line| line.contains("error"));
        errors.find_map(|line| SIGNS.iter().find(|(sign, _)| line.contains(sign))).map(|(_, state)| *state)
    }

    pub fn stop(self) -> Option<Stop> {
        let (status, reason) = match self {
            Self::Waiting | Self::Active | Self::Exited => return None,
            Self::Cancelled => (Status::Cancelled, "cancelled in Slurm"),
            Self::TimeLimit => (Status::Timeout, "reached its time limit in Slurm"),
            Self::OutOfMemory => (Status::Oom, "killed by Slurm, for using more than its --mem"),
            Self::NodeFailure => (Status::Lost, "its node failed"),
            Self::Preempted => return Some(Stop::Preempted("pre-empted in Slurm".into())),
            Self::Requeued => return Some(Stop::Preempted("put back into the queue by Slurm".into())),
        };
        Some(Stop::Slurm(status, reason.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::SlurmState::*;
    use super::*;

    #[test]
    fn an_unknown_state_is_no_end() {
        let names = [
            "CANCELLED by 1000",
            "OUT_OF_MEMORY",
            "BOOT_FAIL",
            "REQUEUE_HOLD",
            "COMPLETING",
            "SUSPENDED",
            "NEW_STATE",
            "",
        ];
        assert_eq!(
            names.map(SlurmState::named),
            [Cancelled, OutOfMemory, NodeFailure, Waiting, Active, Active, Active, Active]
        );
    }

    #[test]
    fn the_first_cause_in_the_output_counts() {
        let cancelled = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2027-01-01T00:00:00";
        let oom = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.";
        let outputs = [
            format!("{cancelled} ***"),
            format!("{cancelled} DUE TO PREEMPTION ***"),
            format!("{oom}\n{cancelled}"),
            "hello".into(),
        ];
        assert_eq!(
            outputs.map(|output| SlurmState::in_output(&output)),
            [Some(Cancelled), Some(Preempted), Some(OutOfMemory), None]
        );
    }
}
