//! Noticing, from files alone, that a supervisor or a runner has gone quiet.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::time::Duration;

use gpudibs_jobs::{State, Tickets, index};
use gpudibs_locks::Life;
use gpudibs_pool::account;
use gpudibs_queue::runner_status::{self, SeenRunner};

use crate::backend::Overdue;
use crate::context::Context;
use crate::job::Job;

const RECHECK_RUNNERS: Duration = Duration::from_secs(30);

pub fn overdue(context: &Context, jobs: &[Job]) -> Vec<Overdue> {
    let (pool, me) = (&context.pool, account::my_name());
    let heartbeats = index::heartbeats(pool, &me).unwrap_or_default();
    let tickets = Tickets::of(pool, &me).ok().flatten();
    let ticketed =
        LazyCell::new(|| tickets.iter().flat_map(|tickets| tickets.ids()).flatten().collect::<HashSet<_>>());
    let is_suspect = |job: &&Job| match &job.state {
        State::Ended(_, end) => {
            end.finished_at.age() > index::HEARTBEAT_INTERVAL && ticketed.contains(&job.attempt.id)
        }
        State::Queued if ticketed.contains(&job.attempt.id) => false,
        _ if heartbeats.iter().all(|(heartbeat, _)| heartbeat.attempt != job.attempt.id) => true,
        State::Queued => job.retry_after.is_none() && job.spec.launcher.life() == Life::Dead,
        State::Starting(run) | State::Running(run) if run.unshared.is_some() => false,
        State::Starting(run) | State::Running(run) if run.spans_hosts() => {
            job.unfinished_parts().iter().any(|(_, part)| part.holder.has_lost_supervisor())
        }
        State::Starting(run) | State::Running(run) => {
            run.holder.has_lost_supervisor()
                || job.attempt.exited_at().is_some_and(|time| time.age() > index::HEARTBEAT_INTERVAL)
        }
    };
    let suspects = jobs.iter().filter(|job| job.attempt.is_mine()).filter(is_suspect);
    let mut due: Vec<Overdue> = suspects
        .map(|job| Overdue {
            attempt: Some(job.attempt.id.clone()),
            host: job.state.run().map(|run| run.host().to_owned()),
            is_routine: false,
        })
        .collect();
    let stale = heartbeats.iter().filter(|(_, shown)| shown.age() > index::STALE);
    due.extend(stale.map(|(heartbeat, _)| Overdue {
        attempt: Some(heartbeat.attempt.clone()),
        host: heartbeat.host.clone(),
        is_routine: false,
    }));

    let (quiet, live): (Vec<SeenRunner>, Vec<SeenRunner>) =
        runner_status::my_runners_by_time(pool).into_iter().partition(SeenRunner::is_quiet);
    due.extend(quiet.into_iter().map(|runner| Overdue { host: Some(runner.host), ..Overdue::default() }));
    // A host that was down at the submit has no runner that could go quiet, so check for missing runners too.

    if (live.is_empty() || Tickets::runners_checked_at(pool).is_none_or(|time| time.age() > RECHECK_RUNNERS))
        && !ticketed.is_empty()
    {
        due.push(Overdue::default());
    }
    due
}
