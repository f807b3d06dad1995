//! What state a job is in, counting its automatic retries.

use crate::End;

#[derive(Clone, Debug, PartialEq)]
pub enum JobState {
    /// Its last attempt waits or runs.
    Unfinished,
    /// Its last attempt has ended like this, and the next attempt is due.
    RetryDue(End),
    /// Only a manual retry can change this.
    Finished(End),
}

impl JobState {
    /// The one place that decides whether a job has finished. `end` is that of the job's last attempt.
    pub fn after(end: Option<End>) -> JobState {
        match end {
            None => JobState::Unfinished,
            Some(end) if end.retry => JobState::RetryDue(end),
            Some(end) => JobState::Finished(end),
        }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self, JobState::Finished(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Status;

    #[test]
    fn a_job_has_finished_only_when_its_last_attempt_has_ended_and_no_retry_is_due() {
        let end = |status, retry| End { retry, ..End::declared(status, "") };
        let (completed, failed, retried) =
            (end(Status::Completed, false), end(Status::Failed, false), end(Status::Failed, true));
        for (last_end, state, is_finished) in [
            (None, JobState::Unfinished, false),
            (Some(&completed), JobState::Finished(completed.clone()), true),
            (Some(&failed), JobState::Finished(failed.clone()), true),
            (Some(&retried), JobState::RetryDue(retried.clone()), false),
        ] {
            let found = JobState::after(last_end.cloned());
            assert_eq!((found.is_finished(), found), (is_finished, state));
        }
    }
}
