//! With no server, it falls to each command to notice that a supervisor has gone quiet, and to ask
//! its host. The asking happens in a process of its own, so a silent host holds up no answer.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, State, index};
use gpudibs_locks::Life;
use gpudibs_pool::{Hints, Lapse, account};

use crate::context::Context;
use crate::failure::Result;
use crate::job::Job;

/// How long a report waits for the hosts, so as to show what they settled.
const GLANCE: Duration = Duration::from_secs(1);

/// After any command: sees to overdue jobs in the background.
pub fn afterwards(context: &Context) {
    if !context.tended.get() && !overdue(context, &[]).is_empty() {
        spawn(context, &[], &[]);
    }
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
    let patience = if due.iter().any(|(_, host)| may_answer(host)) { GLANCE } else { Duration::ZERO };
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
        context.tended.set(true);
        if Instant::now() >= self.next_check && !is_running(&mut self.child) {
            let due = overdue(context, jobs);
            self.checks = if due.is_empty() { 0 } else { self.checks + 1 };
            self.next_check = Instant::now() + Duration::from_secs(u64::from(self.checks).clamp(1, 10));
            self.child = if due.is_empty() { None } else { spawn(context, &due, &[]) };
        }
        sleep(self.pause);
        self.pause = (self.pause * 5 / 4).min(Duration::from_millis(200));
    }
}

/// The attempts to ask about, each with its host.
fn overdue(context: &Context, jobs: &[Job]) -> Vec<(AttemptId, Option<String>)> {
    let signs = index::signs(&context.pool, &account::my_name()).unwrap_or_default();
    let is_suspect = |job: &&Job| match &job.state {
        State::Ended(..) => false,
        _ if signs.iter().all(|(sign, _)| sign.attempt != job.attempt.id) => true,
        State::Queued => job.spec.launcher.life() == Life::Dead,
        State::Starting(run) | State::Running(run) => {
            let holder = &run.holder;
            holder.machine.judge(|| holder.supervisor.is_gone()) == Life::Dead
                || job.attempt.exited_at().is_some_and(|time| time.age() > index::HEARTBEAT)
        }
    };
    let suspects = jobs.iter().filter(|job| job.attempt.is_mine()).filter(is_suspect);
    let suspects = suspects.map(|job| (job.attempt.id.clone(), job.state.run().map(|run| run.host.clone())));
    let stale = signs.iter().filter(|(_, shown)| shown.age() > index::STALE);
    suspects.chain(stale.map(|(sign, _)| (sign.attempt.clone(), sign.host.clone()))).collect()
}

fn spawn(context: &Context, due: &[(AttemptId, Option<String>)], hosts: &[String]) -> Option<Child> {
    context.tended.set(true);
    let mut command = Command::new(std::env::current_exe().ok()?);
    command.arg("tend").arg("--pool").arg(context.pool.path());
    command
        .args(hosts.iter().map(|host| format!("--learn={host}")))
        .args(due.iter().take(1000).map(|(attempt, _)| attempt.to_string()));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn().ok()
}

fn is_running(child: &mut Option<Child>) -> bool {
    child.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)))
}
