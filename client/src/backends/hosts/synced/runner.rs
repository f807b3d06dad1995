//! A host without the shared disk, as the runner loop sees it.
//!
//! Such a host cannot read tickets, so its runner lives on the submitting machine. It stays until all that it has
//! started there has come back.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, Ticket, index, settle};
use gpudibs_policy::{HostView, YieldRequest};
use gpudibs_pool::{Host, OrLog, Pool, Timestamp};
use gpudibs_protocol::{AskToYield, Start, StartOutcome};
use gpudibs_queue::{
    HostLook, HostScheduler, Runner, RunnerError, RunnerHost, RunnerSlot, TicketNews, Wakeup,
};

use super::host::SyncedHost;
use super::watch::{RemoteRun, RunEnd, RunUpdate};
use crate::backends::hosts::ssh::HostError;
use crate::context::Context;
use crate::failure::{Failure, Result};

/// The time between two polls of the host: shortest after an update, and longest when nothing happens.
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(800);
/// The time between two probes while jobs wait, and for the load history alone.
const PROBE_WAITING: Duration = Duration::from_secs(5);
const PROBE_RUNNING: Duration = Duration::from_secs(60);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// The most threads that fetch results at once. Each takes two of an ssh connection's ten sessions.
const MOST_COLLECTORS: usize = 3;

/// Runs the user's runner for the host. Returns at once if the host already has one on this machine.
pub fn run(context: &Context, host: &str) -> Result<()> {
    let slot = RunnerSlot::new(host, &context.helper_name()?);
    if !slot.take(&context.pool)? {
        return Ok(());
    }
    let synced = SyncedHost::new(context, &context.pool.settings.host(host))
        .map_err(|error| Failure::failed(error.to_string()))?;
    let host = SyncedRunnerHost {
        synced,
        remote_runs: Vec::new(),
        listed_at: None,
        collectors: HashMap::new(),
        failed_collections: HashMap::new(),
        probe: None,
        outage: None,
        pause: SHORTEST_PAUSE,
    };
    Runner::new(context.pool.clone(), slot, host).run().map_err(|error| Failure::failed(error.to_string()))
}

struct SyncedRunnerHost {
    synced: SyncedHost,
    remote_runs: Vec<RemoteRun>,
    listed_at: Option<Instant>,
    /// The threads that bring results back. Each returns whether they have arrived.
    collectors: HashMap<AttemptId, JoinHandle<bool>>,
    failed_collections: HashMap<AttemptId, Backoff>,
    probe: Option<Probe>,
    /// Why the host did not answer the last time.
    outage: Option<(HostError, Backoff)>,
    pause: Duration,
}

struct Probe {
    /// A probe that fails still leaves the host to jobs without GPUs.
    view: Result<HostView, HostError>,
    taken_at: Instant,
    locks_changed_at: Timestamp,
}

/// A pause that grows with each failure in a row.
#[derive(Clone, Copy)]
struct Backoff {
    length: Duration,
    since: Instant,
}

impl Backoff {
    fn after(last: Option<Backoff>) -> Backoff {
        let length = last.map_or(SHORTEST_PAUSE, |last| last.length) * 4;
        Backoff { length: length.min(LONGEST_BACKOFF), since: Instant::now() }
    }

    fn is_on(&self) -> bool {
        self.since.elapsed() < self.length
    }
}

impl RunnerHost for SyncedRunnerHost {
    fn can_serve(&self, host: &Host) -> bool {
        !host.shared
    }

    fn use_settings(&mut self, pool: Arc<Pool>) -> Result<(), RunnerError> {
        let host = pool.settings.host(&self.synced.host.name);
        let synced = SyncedHost::new(&self.synced.context.with_pool(pool), &host);
        (self.synced, self.probe) = (synced.map_err(|error| RunnerError::Fatal(error.to_string()))?, None);
        Ok(())
    }

    fn look(
        &mut self,
        scheduler: &mut HostScheduler,
        news: TicketNews,
    ) -> Result<Option<HostLook>, RunnerError> {
        let has_update = self.reap_collectors() || news == TicketNews::Mail;
        self.pause = if has_update { SHORTEST_PAUSE } else { (self.pause * 3 / 2).min(LONGEST_PAUSE) };
        if has_update || self.listed_at.is_none_or(|at| at.elapsed() > index::HEARTBEAT_INTERVAL) {
            scheduler.mark_conditions_stale();
            self.list_remote_runs()?;
        }
        if self.synced.host.shared {
            return Ok(Some(HostLook::default()));
        }
        // A hand-over or a finished collector cuts the backoff short, since the host may be reachable again.
        if let Some((error, _)) = self.outage.as_ref().filter(|(_, backoff)| backoff.is_on() && !has_update) {
            return Err(RunnerError::Host(error.to_string()));
        }
        let last_backoff = self.outage.take().map(|(_, backoff)| backoff);
        self.ask_host(scheduler).map(Some).map_err(|error| match error {
            // The ssh key may have gone when its user logged out. Their next command starts a new runner.
            HostError::LoginRefused(_) => RunnerError::Fatal(error.to_string()),
            error => {
                (self.probe, self.outage) = (None, Some((error.clone(), Backoff::after(last_backoff))));
                RunnerError::Host(error.to_string())
            }
        })
    }

    fn ask_to_yield(&mut self, request: YieldRequest) -> Result<(), RunnerError> {
        (self.probe, self.pause) = (None, SHORTEST_PAUSE);
        let asked = self.synced.ask(AskToYield { request, patience: Duration::ZERO });
        asked.map(drop).map_err(|error| RunnerError::Host(error.to_string()))
    }

    fn start(&mut self, scheduler: &mut HostScheduler, start: Start, _ticket: &Ticket) {
        let outcome =
            self.synced.start(&start).unwrap_or_else(|error| StartOutcome::Failed(error.to_string()));
        scheduler.note_outcome(&start.attempt, &outcome);
        (self.probe, self.pause) = (None, SHORTEST_PAUSE);
        self.list_remote_runs().or_log("list the jobs on a host");
    }

    fn maintain(&mut self, scheduler: &mut HostScheduler, _view: &HostView) -> Duration {
        for id in scheduler.suspects.drain(..) {
            settle::audit_ticket(&self.synced.pool, &id).or_log("check a ticket");
        }
        self.pause
    }

    fn is_busy(&self) -> bool {
        !self.collectors.is_empty() || (!self.synced.host.shared && self.runs_a_job())
    }

    fn runs_a_job(&self) -> bool {
        !self.remote_runs.is_empty()
    }

    /// Nothing tells this runner of changes, so it polls.
    fn wait(&mut self, _scheduler: &mut HostScheduler, longest: Duration) -> Wakeup {
        thread::sleep(longest.min(self.pause));
        Wakeup::ALL
    }

    fn wind_up(&mut self) {
        self.list_remote_runs().or_log("list the jobs on a host");
    }
}

impl SyncedRunnerHost {
    /// Returns whether any collector has finished.
    fn reap_collectors(&mut self) -> bool {
        let finished = Vec::from_iter(self.collectors.extract_if(|_, collector| collector.is_finished()));
        let has_any = !finished.is_empty();
        for (id, collector) in finished {
            if !collector.join().unwrap_or(false) {
                let backoff = Backoff::after(self.failed_collections.get(&id).copied());
                self.failed_collections.insert(id, backoff);
            }
        }
        has_any
    }

    fn list_remote_runs(&mut self) -> gpudibs_pool::Result<()> {
        let mut ids =
            HashSet::<AttemptId>::from_iter(index::attempts_on(&self.synced.pool, &self.synced.host.name)?);
        self.failed_collections.retain(|id, _| ids.contains(id));
        self.remote_runs
            .retain(|run| ids.remove(&run.attempt.id) && run.attempt.end().is_ok_and(|end| end.is_none()));
        self.remote_runs
            .extend(ids.iter().filter_map(|id| self.synced.remote_run(id).or_log("read a job's claim")?));
        self.listed_at = Some(Instant::now());
        Ok(())
    }

    fn ask_host(&mut self, scheduler: &mut HostScheduler) -> Result<HostLook, HostError> {
        let (updates, locks_changed_at) = self.synced.watch(&mut self.remote_runs)?;
        for (at, update) in updates.into_iter().enumerate() {
            let has_update = match update {
                RunUpdate::Told | RunUpdate::Output => true,
                RunUpdate::Over(run_end) => self.collect(self.remote_runs[at].attempt.id.clone(), run_end),
                RunUpdate::Quiet | RunUpdate::Unknown(_) => false,
            };
            self.pause = if has_update { SHORTEST_PAUSE } else { self.pause };
        }
        if self.is_probe_due(scheduler, locks_changed_at) {
            let view = match self.synced.survey(true, false) {
                Err(error) if !error.is_fault() => return Err(error),
                view => view,
            };
            self.probe = Some(Probe { view, taken_at: Instant::now(), locks_changed_at });
        }
        let mut look = match self.probe.as_ref().map(|probe| &probe.view) {
            Some(Ok(view)) => HostLook { view: view.clone(), knows_cards: true, ..HostLook::default() },
            Some(Err(error)) => HostLook { probe_fault: Some(error.to_string()), ..HostLook::default() },
            None => HostLook::default(),
        };
        if scheduler.tickets().any(|ticket| ticket.needs.gpus == 0) {
            look.view = HostView {
                cards: look.view.cards,
                machine: look.view.machine,
                ..self.synced.survey(false, false)?
            };
        }
        Ok(look)
    }

    fn is_probe_due(&mut self, scheduler: &mut HostScheduler, locks_changed_at: Timestamp) -> bool {
        let (host, now) = (&self.synced.host, Timestamp::now());
        if !scheduler.tickets().any(|ticket| host.takes(&ticket.needs)) && self.probe.is_none() {
            // Whoever started the job has just probed, so the load history needs no probe yet.
            let view = Err(HostError::Fault("being probed".into()));
            self.probe =
                Some(Probe { view, taken_at: Instant::now(), locks_changed_at: Timestamp::default() });
            return false;
        }
        let is_wanted = host.enabled
            && scheduler.mine().entries.iter().any(|entry| {
                (entry.is_ready(now) || entry.is_under_way()) && host.takes(&entry.ticket.needs)
            });
        self.probe.as_ref().is_none_or(|probe| match is_wanted {
            true => probe.taken_at.elapsed() >= PROBE_WAITING || probe.locks_changed_at != locks_changed_at,
            false => probe.taken_at.elapsed() >= PROBE_RUNNING,
        })
    }

    /// Brings an attempt's results back in a thread, since large ones must hold up neither starts nor logs. Returns
    /// whether that has begun.
    fn collect(&mut self, id: AttemptId, run_end: RunEnd) -> bool {
        if self.collectors.len() >= MOST_COLLECTORS
            || self.collectors.contains_key(&id)
            || self.failed_collections.get(&id).is_some_and(Backoff::is_on)
        {
            return false;
        }
        let (context, host, attempt) = (self.synced.context.clone(), self.synced.host.clone(), id.clone());
        let collect = move || -> Result<(), HostError> {
            let mut synced = SyncedHost::new(&context, &host)?;
            synced
                .remote_run(&attempt)?
                .map_or(Ok(()), |remote_run| synced.collect(&remote_run, &run_end).map(drop))
        };
        self.collectors
            .insert(id, thread::spawn(move || collect().or_log("fetch a job's results").is_some()));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_backoff_grows_with_each_failure_up_to_its_limit() {
        let failures =
            std::iter::successors(Some(Backoff::after(None)), |last| Some(Backoff::after(Some(*last))));
        let lengths = Vec::from_iter(failures.take(7).map(|backoff| backoff.length.as_millis()));
        assert_eq!(lengths, [100, 400, 1600, 6400, 25_600, 30_000, 30_000]);
    }
}
