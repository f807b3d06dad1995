//! The requests of a `HostDriver`, carried out for a host that cannot see the pool.

use std::collections::HashSet;

use gpudibs_jobs::{Answer, Attempt, AttemptId, Change, SupervisorRequest, Terms, Workdir, index};
use gpudibs_policy::HostView;
use gpudibs_pool::Timestamp;
use gpudibs_pool::load_history::{self, LastProbe};
use gpudibs_protocol::{AskSupervisor, CheckWorkdir, CleanLocks, Cleaned, Settle, Settled, Survey};

use super::host::SyncedHost;
use super::watch::{RemoteRun, RunUpdate};
use crate::backends::hosts::ssh::HostError;

impl SyncedHost {
    pub fn survey_for(&mut self, request: Survey) -> Result<HostView, HostError> {
        request.workdir.iter().try_for_each(|workdir| self.check_required_paths(workdir))?;
        let mut view = self.survey(request.probe, request.expects_start)?;
        if let Some((id, ticket)) = request.newcomer.map(|boxed| *boxed) {
            gpudibs_queue::admit(&self.pool, &self.host.name, &mut view, id, ticket)?;
        }
        Ok(view)
    }

    /// The workdir itself is sent to the host with the job.
    pub fn check_required_paths(&mut self, workdir: &Workdir) -> Result<(), HostError> {
        workdir.required_paths_only().map_or(Ok(()), |paths| self.ask(CheckWorkdir(paths)))
    }

    pub(super) fn survey(&mut self, probe: bool, expects_start: bool) -> Result<HostView, HostError> {
        let (probed_at, request) = (Timestamp::now(), Survey { probe, expects_start, ..Survey::default() });
        let mut view = self.ask(request)?;
        if probe {
            load_history::record(&self.pool, &self.host.name, &[LastProbe { probed_at, view: view.clone() }]);
            load_history::add_advice(&self.pool, &self.host.name, &mut view);
        }
        Ok(view)
    }

    /// Sends the jobs' code, then tells the runner. Sending it now lets the submit report a failure.
    pub fn push_and_hand_over(&mut self, attempts: &[AttemptId]) -> Result<(), HostError> {
        for id in attempts {
            let spec = Attempt::open_mine(&self.pool, id)?.current_spec()?;
            if self.host.takes(&spec.needs) {
                self.push(&spec)?;
            }
        }
        self.hand_over(attempts).map(drop)
    }

    /// The host records new limits in its own copy of the job, so they are recorded here too, for later attempts.
    pub fn ask_supervisor(&mut self, asked: AskSupervisor) -> Result<Answer, HostError> {
        let (attempt, request) = (Attempt::open_mine(&self.pool, &asked.attempt)?, asked.request);
        Ok(match self.ask(asked)? {
            answer @ Answer::Granted { time_limit_ms, idle_timeout_ms }
                if matches!(request, SupervisorRequest::Limits { .. }) =>
            {
                let terms = Terms { time_limit_ms, idle_timeout_ms, ..attempt.current_spec()?.terms() };
                attempt.record_change(&Change::Terms(terms.into())).map(|_| answer)?
            }
            answer => answer,
        })
    }

    pub fn cancel(&mut self, attempts: &[AttemptId]) -> Result<(), HostError> {
        let mut remote_runs = Vec::from_iter(attempts.iter().filter_map(|id| self.remote_run(id).ok()?));
        remote_runs.iter_mut().for_each(RemoteRun::cancel);
        self.watch(&mut remote_runs)?;
        self.hand_over(attempts).map(drop)
    }

    pub fn clean_locks(&mut self, request: CleanLocks) -> Result<Cleaned, HostError> {
        let nothing = Settle { attempts: Vec::new(), revive: false };
        let locks = self.ask(CleanLocks { names: Vec::new(), settle: nothing, ..request })?.locks;
        let settled = if request.dry_run { Settled::default() } else { self.settle(request.settle)? };
        Ok(Cleaned { locks, settled })
    }

    /// Collects the attempts that have ended on the host, and leaves the others to the runner.
    pub fn settle(&mut self, Settle { attempts, revive }: Settle) -> Result<Settled, HostError> {
        // The attempts in the request come first, and then the user's others on this host.
        let mut seen = HashSet::new();
        let all = attempts.into_iter().chain(index::attempts_on(&self.pool, &self.host.name)?);
        let attempts = Vec::from_iter(all.filter(|id| seen.insert(id.clone())));
        let (mut settled, mut remote_runs) = (Settled::default(), Vec::new());
        for id in &attempts {
            remote_runs.extend(
                self.remote_run(id).map_err(|error| settled.errors.push(error.to_string())).ok().flatten(),
            );
        }
        let (updates, _) = self.watch(&mut remote_runs)?;
        if revive || updates.iter().any(|update| !matches!(update, RunUpdate::Over(_))) {
            settled.has_started_runner = self.hand_over(&[])?;
        }
        for (remote_run, update) in remote_runs.iter().zip(updates) {
            let id = &remote_run.attempt.id;
            match update {
                RunUpdate::Over(run_end) => match self.collect(remote_run, &run_end) {
                    Ok(end) => settled.ends.push((id.clone(), end)),
                    Err(error) => settled.errors.push(format!("job {}: {error}", id.job.short())),
                },
                RunUpdate::Unknown(why) => settled.errors.push(format!("job {}: {why}", id.job.short())),
                _ => {}
            }
        }
        if settled.ends.iter().any(|(_, end)| end.retry) {
            self.hand_over(&[])?;
        }
        Ok(settled)
    }
}
