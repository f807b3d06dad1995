//! With no server, it falls to each command to notice that a supervisor or a runner has gone quiet, and to ask
//! its host. The asking happens in a process of its own, so a silent host holds up no answer.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::process::Child;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, State, Tickets, index};
use gpudibs_locks::Life;
use gpudibs_pool::{Hints, Lapse, account};
use gpudibs_remote::queue::presence::{self, Runner};

use crate::context::Context;
use crate::failure::Result;
use crate::job::Job;

/// How long a report waits for the hosts, so as to show what they settled.
const GLANCE: Duration = Duration::from_secs(1);
const RECHECK_RUNNERS: Duration = Duration::from_secs(30);
/// Touched, in the user's folder, whenever the runners are compared with the tickets.
pub const RUNNERS_CHECKED: &str = "runners-checked";

/// After any command: sees to overdue jobs and runners in the background.
pub fn afterwards(context: &Context) {
    if !context.tended.get() && !overdue(context, &[]).is_empty() {
        in_background(context);
    }
}

pub fn in_background(context: &Context) {
    spawn(context, &[], &[]);
}

/// Has hosts that are unknown or were silent asked again, in the background.
pub fn learn(context: &Context, hosts: &[String]) {
    if !hosts.is_empty() {
        spawn(context, &[], hosts);
    }
}

/// Before a report on these jobs: gives their hosts a moment to settle the dead ones.
pub fn before_report(context: &Context, jobs: &mut [Job]) -> Result<()> {
    context.tended.set(true);
    let due = overdue(context, jobs);
    if due.is_empty() {
        return Ok(());
    }
    let hints = Hints::load(&context.pool);
    let may_answer = |host: &Option<String>| {
        host.as_ref().and_then(|host| hints.lapse(host)).is_none_or(|(lapse, _)| lapse == Lapse::Slow)
    };
    let patience = if due.iter().any(|due| may_answer(&due.host)) { GLANCE } else { Duration::ZERO };
    let (mut child, began) = (spawn(context, &due, &[]), Instant::now());
    while is_running(&mut child) && began.elapsed() < patience {
        sleep(Duration::from_millis(5));
    }
    jobs.iter_mut().filter(|job| !job.is_finished()).try_for_each(Job::refresh)
}

/// For commands that stay: paces their polling, and keeps checking on the hosts.
pub struct Vigil {
    pause: Duration,
    next_check: Instant,
    checks: u32,
    child: Option<Child>,
}

impl Vigil {
    pub fn new() -> Vigil {
        Vigil { pause: Duration::from_millis(2), next_check: Instant::now(), checks: 0, child: None }
    }

    pub fn pause(&mut self, context: &Context, jobs: &[Job]) {
        self.check(context, jobs);
        sleep(self.pause);
        self.pause = (self.pause * 5 / 4).min(Duration::from_millis(200));
    }

    pub fn check(&mut self, context: &Context, jobs: &[Job]) {
        context.tended.set(true);
        if Instant::now() >= self.next_check && !is_running(&mut self.child) {
            let due = overdue(context, jobs);
            self.checks = if due.is_empty() { 0 } else { self.checks + 1 };
            self.next_check = Instant::now()
                + Duration::from_secs(if context.is_slurm() { 1 } else { self.checks.clamp(1, 10).into() });
            self.child = if due.is_empty() { None } else { spawn(context, &due, &[]) };
        }
    }
}

/// Something to ask about: an attempt, or else the queue.
struct Due {
    attempt: Option<AttemptId>,
    host: Option<String>,
}

fn overdue(context: &Context, jobs: &[Job]) -> Vec<Due> {
    if context.is_slurm() {
        return Vec::from_iter(
            crate::slurm::is_sync_due(&context.pool).then_some(Due { attempt: None, host: None }),
        );
    }
    let (pool, me) = (&context.pool, account::my_name());
    let signs = index::signs(pool, &me).unwrap_or_default();
    let tickets = Tickets::of(pool, &me).ok().flatten();
    let ticketed =
        LazyCell::new(|| tickets.iter().flat_map(|tickets| tickets.ids()).flatten().collect::<HashSet<_>>());
    let is_suspect = |job: &&Job| match &job.state {
        State::Ended(_, end) => {
            end.finished_at.age() > index::HEARTBEAT && ticketed.contains(&job.attempt.id)
        }
        State::Queued if ticketed.contains(&job.attempt.id) => false,
        _ if signs.iter().all(|(sign, _)| sign.attempt != job.attempt.id) => true,
        State::Queued => job.retry_after.is_none() && job.spec.launcher.life() == Life::Dead,
        State::Starting(run) | State::Running(run) if run.unshared.is_some() => false,
        State::Starting(run) | State::Running(run) => {
            let holder = &run.holder;
            holder.machine.judge(|| holder.supervisor.is_gone()) == Life::Dead
                || job.attempt.exited_at().is_some_and(|time| time.age() > index::HEARTBEAT)
        }
    };
    let suspects = jobs.iter().filter(|job| job.attempt.is_mine()).filter(is_suspect);
    let mut due: Vec<Due> = suspects
        .map(|job| Due {
            attempt: Some(job.attempt.id.clone()),
            host: job.state.run().map(|run| run.host.clone()),
        })
        .collect();
    let stale = signs.iter().filter(|(_, shown)| shown.age() > index::STALE);
    due.extend(stale.map(|(sign, _)| Due { attempt: Some(sign.attempt.clone()), host: sign.host.clone() }));

    let (quiet, live): (Vec<Runner>, Vec<Runner>) =
        presence::sightings(pool).into_iter().partition(Runner::is_quiet);
    due.extend(quiet.into_iter().map(|runner| Due { attempt: None, host: Some(runner.host) }));
    // A host that was down when the jobs were submitted has no runner whose silence could show.
    let checked_at = || pool.in_my_home(|home| home.touched_at(RUNNERS_CHECKED)).ok()?;
    if (live.is_empty() || checked_at().is_none_or(|time| time.age() > RECHECK_RUNNERS))
        && !ticketed.is_empty()
    {
        due.push(Due { attempt: None, host: None });
    }
    due
}

fn spawn(context: &Context, due: &[Due], hosts: &[String]) -> Option<Child> {
    context.tended.set(true);
    let attempts = due.iter().filter_map(|due| due.attempt.as_ref()).take(1000).map(ToString::to_string);
    context.in_background("tend", hosts.iter().map(|host| format!("--learn={host}")).chain(attempts)).ok()
}

fn is_running(child: &mut Option<Child>) -> bool {
    child.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)))
}
