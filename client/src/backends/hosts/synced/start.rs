//! Starting an attempt on a host without the shared disk: the host offers a claim, this machine links it into the
//! pool, and the host is told.

use std::time::{Duration, Instant};

use gpudibs_jobs::index::Heartbeat;
use gpudibs_jobs::{Attempt, Claim, Claimant, Holdings, Node, Run, RunTerms, Tickets, claim_for_run};
use gpudibs_pool::OrLog;
use gpudibs_protocol::synced::{Forget, Reserve};
use gpudibs_protocol::{Start, StartOutcome};

use super::host::SyncedHost;
use super::watch::RunUpdate;
use super::{note_root, payload};
use crate::backends::hosts::ssh::HostError;

/// How long the host gets to act on the claim, before that is left to the runner.
const WAIT_FOR_HOST: Duration = Duration::from_secs(5);

impl SyncedHost {
    /// Starts the attempt. Once the claim is linked no error is returned, so the launcher tries no other host.
    pub fn start(&mut self, start: &Start) -> Result<StartOutcome, HostError> {
        let (pool, id) = (&self.pool.clone(), &start.attempt);
        let attempt = Attempt::open_mine(pool, id)?;
        if attempt.has_claim()? {
            return Ok(StartOutcome::Claimed);
        } else if let Some(why) = Holdings::over_limit(pool, &start.attempt.job, &start.needs)? {
            return Ok(StartOutcome::OverLimit(why));
        }
        let spec = attempt.current_spec()?;
        if spec.revision != start.revision {
            return Ok(attempt.mend_ticket(pool).map(|()| StartOutcome::Outdated)?);
        }
        self.check_required_paths(&spec.workdir)?;
        let pushed = self.push(&spec)?;
        let payload =
            payload::pack(&spec, attempt.environment()?, &pushed, self.send_inheritance(&spec, &pushed)?);
        // The host's copy of the job has the changes in its `job.json`.
        let offer = Reserve { payload, start: Start { revision: 0, ..start.clone() } };
        let (token, offered) = match self.insist(|synced| synced.ask(offer.clone()))? {
            StartOutcome::Offered(claim) => match *claim {
                Claim { token, by: Claimant::Run(run) } if is_token(&token) && run.unshared.is_some() => {
                    (token, run)
                }
                _ => return Err(HostError::Nonsense),
            },
            StartOutcome::Claimed if attempt.state()?.status() == gpudibs_jobs::Status::Queued => {
                return Ok(StartOutcome::Failed("the host has a claim on it that the pool has not".into()));
            }
            StartOutcome::Started { .. } => return Err(HostError::Nonsense),
            refusal => return Ok(refusal),
        };
        // The claim names the host as the pool does, whatever the host has called itself.
        let node = Node { host: self.host.name.clone(), gpus: offered.gpus().into() };
        let mut run = Run::new(node, offered.holder, offered.helper);
        (run.started_at, run.unshared) = (offered.started_at, offered.unshared);
        run.terms = Some(
            RunTerms {
                revision: spec.revision,
                preemptible: spec.needs.preemptible,
                ..*offered.terms.unwrap_or_default()
            }
            .into(),
        );
        let heartbeat =
            Heartbeat { attempt: id.clone(), host: Some(run.host().to_owned()), token: token.clone() };
        let claim = Claim { token: token.clone(), by: Claimant::Run(run.clone()) };
        match claim_for_run(pool, &attempt, &spec, &claim, &heartbeat) {
            Ok(None) => {}
            Ok(Some(refusal)) => {
                self.ask(Forget { attempt: id.clone(), token }).or_log("withdraw an offer");
                return Ok(refusal.into());
            }
            Err(error) => return Ok(StartOutcome::Failed(error.to_string())),
        }
        // Without this record the job still runs, and its commit shows as unknown.
        pushed
            .tree
            .git
            .map(|git| attempt.set_code_state(&git, spec.file_mode).or_log("record a job's commit"));
        self.see_it_begin(&attempt);
        self.hand_over(std::slice::from_ref(id)).or_log("start a runner");
        if !run.is_preemptible() {
            gpudibs_jobs::note_start(pool).or_log("note the time of a start");
        }
        if !spec.may_run_again() {
            Tickets::mine(pool).and_then(|tickets| tickets.remove(id)).or_log("remove a ticket");
        }
        run.unshared.iter().for_each(|place| note_root(pool, &self.host, &place.remote_root));
        Ok(StartOutcome::Started { pid: run.holder.group.pid, lock: None })
    }

    fn see_it_begin(&mut self, attempt: &Attempt) {
        let (mut remote_runs, began) =
            (Vec::from_iter(self.remote_run(&attempt.id).ok().flatten()), Instant::now());
        let is_told = |(update, _): (Vec<RunUpdate>, _)| matches!(update[..], [RunUpdate::Told]);
        while self.insist(|synced| synced.watch(&mut remote_runs)).is_ok_and(is_told)
            && began.elapsed() < WAIT_FOR_HOST
        {
            std::thread::sleep((began.elapsed() / 2).max(Duration::from_millis(2)));
        }
    }
}

/// Whether a token from the host is well formed. It must be, since it becomes part of a file's name.
fn is_token(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
