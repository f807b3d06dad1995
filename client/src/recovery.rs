//! With no server, it falls to each command to notice that a supervisor or a runner has gone quiet, and to ask
//! its host. The asking happens in a process of its own, so a silent host holds up no answer.

use std::process::Child;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, index};
use gpudibs_pool::{Hints, LastFailure, account};

use crate::backend::{AutostartReport, CleanOptions, CleanReport, Feature, Overdue};
use crate::background;
use crate::client::Client;
use crate::failure::Result;
use crate::job::Job;
use crate::stale::classify_stale;

/// How long a command that reports on jobs waits for their hosts to settle the dead ones.
const GLANCE: Duration = Duration::from_secs(1);

impl Client {
    /// Call this at the end of a command. It starts a background reconcile if any job or runner is overdue.
    pub fn recover_in_background(&self) {
        if !self.has_reconciled() && !self.backend.overdue(&[]).is_empty() {
            background::reconcile(self, &[], &[]);
        }
    }

    /// Before a report on these jobs: gives their hosts a moment to settle the dead ones.
    pub fn recover_before_report(&self, jobs: &mut [Job]) -> Result<()> {
        self.mark_reconciled();
        let due = self.backend.overdue(jobs);
        if due.is_empty() {
            return Ok(());
        }
        let hints = Hints::load(&self.pool);
        let may_answer = |host: &Option<String>| {
            host.as_ref()
                .and_then(|host| hints.last_failure(host))
                .is_none_or(|(last_failure, _)| last_failure == LastFailure::Slow)
        };
        let patience = if due.iter().any(|due| may_answer(&due.host)) { GLANCE } else { Duration::ZERO };
        let (mut child, began) = (ask_about(self, &due), Instant::now());
        while is_running(&mut child) && began.elapsed() < patience {
            sleep(Duration::from_millis(5));
        }
        jobs.iter_mut().filter(|job| !job.is_finished()).try_for_each(Job::refresh)
    }

    /// Removes stale locks, settles dead jobs and revives runners, now and on every host.
    pub fn clean(&self, options: &CleanOptions) -> Result<CleanReport> {
        self.mark_reconciled();
        if options.dry_run || !options.force.is_empty() {
            self.backend.require(Feature::CleanOptions)?;
        }
        let active = index::heartbeats(&self.pool, &account::my_name())?
            .into_iter()
            .map(|(heartbeat, _)| heartbeat.attempt);
        self.backend.clean(classify_stale(self, active.collect(), options.dry_run), options)
    }

    /// Has the hosts in lists such as `gpu[01-04]`, or all hosts, take up the user's queue after a reboot, or no longer.
    pub fn set_autostart(&self, hosts: &[String], is_on: bool) -> Result<Vec<AutostartReport>> {
        self.backend.require(Feature::Autostart)?;
        self.backend.set_autostart(&self.hosts_named(hosts)?, is_on)
    }

    /// The work of `gpudibs background`, which only this library starts.
    pub fn run_background_task(&self, task: &str, arguments: &[String]) -> Result<()> {
        if task != background::RECONCILE {
            return self.backend.run_service(task, arguments);
        }
        let hosts = Vec::from_iter(
            arguments.iter().filter_map(|word| word.strip_prefix(background::PROBE_PREFIX)).map(String::from),
        );
        let stale = index::heartbeats(&self.pool, &account::my_name())?
            .into_iter()
            .filter(|(_, shown)| shown.age() > index::STALE);
        let attempts = arguments
            .iter()
            .filter_map(|word| AttemptId::parse(word))
            .chain(stale.map(|(heartbeat, _)| heartbeat.attempt));
        self.backend.reconcile(classify_stale(self, attempts.collect(), false), &hosts)
    }
}

/// For commands that wait on jobs: paces their polling, and starts a reconcile whenever something is overdue.
pub struct RecoveryPoller {
    pause: Duration,
    next_check: Instant,
    checks: u32,
    child: Option<Child>,
}

impl Default for RecoveryPoller {
    fn default() -> RecoveryPoller {
        RecoveryPoller { pause: Duration::from_millis(2), next_check: Instant::now(), checks: 0, child: None }
    }
}

impl RecoveryPoller {
    pub fn pause(&mut self, client: &Client, jobs: &[Job]) {
        self.check(client, jobs);
        sleep(self.pause);
        self.pause = (self.pause * 5 / 4).min(Duration::from_millis(200));
    }

    pub fn check(&mut self, client: &Client, jobs: &[Job]) {
        client.mark_reconciled();
        if Instant::now() >= self.next_check && !is_running(&mut self.child) {
            let due = client.backend.overdue(jobs);
            self.checks = if due.iter().all(|due| due.is_routine) { 0 } else { self.checks + 1 };
            self.next_check = Instant::now() + Duration::from_secs(self.checks.clamp(1, 10).into());
            self.child = if due.is_empty() { None } else { ask_about(client, &due) };
        }
    }
}

fn is_running(child: &mut Option<Child>) -> bool {
    child.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)))
}

fn ask_about(client: &Client, due: &[Overdue]) -> Option<Child> {
    background::reconcile(client, &Vec::from_iter(due.iter().filter_map(|due| due.attempt.clone())), &[])
}
