//! Whether a waiting job may start; if not, why; and whether it never will.
//!
//! A submit, a dry run, a runner and `ls` all ask [`Eligibility::of`]. Whether a host has room is another question.

use gpudibs_pool::{Pool, Result, Timestamp, account};

use crate::dependency_list::ListReader;
use crate::fair_share::{GpuLimit, Holdings};
use crate::{Dependency, DependencyCheck, End, JobId, Places, Ticket};

#[derive(Clone, Debug, PartialEq)]
pub enum Eligibility {
    /// The job may start as soon as a host has room.
    Ready,
    Waits(Wait),
    /// A dependency can no longer be met, so the job is to end like this.
    Never(End),
}

/// Why a job may not start yet. The most lasting reason comes first.
#[derive(Clone, Debug, PartialEq)]
pub enum Wait {
    OnHold,
    /// The first dependency that is not met, and how many others there are.
    Dependencies {
        first: Dependency,
        others: usize,
    },
    /// Not all of a list of this many dependencies are met.
    DependencyList(usize),
    /// From `--at`, or the backoff of an automatic retry.
    NotBefore(Timestamp),
    /// Its batch already runs as many jobs as it may.
    MaxRunning(u32),
    GpuLimit(GpuLimit),
}

/// What other jobs mean for this one. The default is that nothing stands in its way.
#[derive(Clone, Default)]
pub struct Circumstances {
    /// The end that follows from a dependency which has failed.
    pub failed_dependency: Option<End>,
    /// Its batch's limit is taken up by other jobs.
    pub is_throttled: bool,
    /// The user's limit, if the job's GPUs would pass it.
    pub exceeded_limit: Option<GpuLimit>,
}

impl Circumstances {
    /// For one of the caller's jobs. Removes the dependencies that are met from the ticket.
    pub fn read(pool: &Pool, job: &JobId, ticket: &mut Ticket) -> Result<Circumstances> {
        let is_throttled = match &ticket.throttle {
            Some((batch, most)) => {
                !Places::read(pool, &account::my_name(), batch, "")?.jobs().admits(job, *most)
            }
            None => false,
        };
        let failed_dependency = DependencyCheck::new(pool, &pool.jobs()?).remove_met(&mut ticket.after);
        let state = ticket
            .after_list
            .as_ref()
            .map(|list| ListReader::default().state(pool, &account::my_name(), list));
        Ok(Circumstances {
            failed_dependency: failed_dependency.or(state.and_then(|state| state.apply_to(ticket))),
            is_throttled,
            exceeded_limit: Holdings::over_limit(pool, job, &ticket.needs)?,
        })
    }
}

impl Eligibility {
    /// The ticket must list only the dependencies that are not met.
    pub fn of(ticket: &Ticket, circumstances: Circumstances, now: Timestamp) -> Eligibility {
        let wait = if let Some(end) = circumstances.failed_dependency {
            return Eligibility::Never(end);
        } else if ticket.held {
            Wait::OnHold
        } else if let [first, others @ ..] = &ticket.after[..] {
            Wait::Dependencies { first: first.clone(), others: others.len() }
        } else if let Some(list) = &ticket.after_list {
            Wait::DependencyList(list.length)
        } else if let Some(time) = ticket.not_before.filter(|&time| time > now) {
            Wait::NotBefore(time)
        } else if let Some((_, most)) = ticket.throttle.as_ref().filter(|_| circumstances.is_throttled) {
            Wait::MaxRunning(*most)
        } else if let Some(limit) = circumstances.exceeded_limit {
            Wait::GpuLimit(limit)
        } else {
            return Eligibility::Ready;
        };
        Eligibility::Waits(wait)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{JobId, Status};

    #[test]
    fn the_most_lasting_reason_is_given() {
        let now = Timestamp::now();
        let (earlier, later) = (now - Duration::from_secs(1), now + Duration::from_secs(1));
        let dependency = Dependency { job: JobId::new("first", now), must_complete: true };
        let (skipped, limit) =
            (End::declared(Status::Skipped, ""), GpuLimit { user: "ana".into(), holds: 2, most: 2 });

        let free =
            Ticket { throttle: Some(("batch".into(), 4)), not_before: Some(earlier), ..Ticket::default() };
        let timed = Ticket { not_before: Some(later), ..free.clone() };
        let dependent = Ticket { after: vec![dependency.clone(); 3], ..timed.clone() };
        let held = Ticket { held: true, ..dependent.clone() };
        let clear = Circumstances::default();
        let at_limit = Circumstances { exceeded_limit: Some(limit.clone()), ..clear.clone() };
        let throttled = Circumstances { is_throttled: true, ..at_limit.clone() };
        let failed = Circumstances { failed_dependency: Some(skipped.clone()), ..throttled.clone() };

        for (ticket, circumstances, expected) in [
            (&free, &clear, Eligibility::Ready),
            (&free, &at_limit, Eligibility::Waits(Wait::GpuLimit(limit))),
            (&free, &throttled, Eligibility::Waits(Wait::MaxRunning(4))),
            (&timed, &throttled, Eligibility::Waits(Wait::NotBefore(later))),
            (&dependent, &throttled, Eligibility::Waits(Wait::Dependencies { first: dependency, others: 2 })),
            (&held, &throttled, Eligibility::Waits(Wait::OnHold)),
            (&held, &failed, Eligibility::Never(skipped)),
        ] {
            assert_eq!(Eligibility::of(ticket, circumstances.clone(), now), expected);
        }
    }
}
