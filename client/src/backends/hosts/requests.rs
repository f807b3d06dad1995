//! Putting a request to the supervisor of a running job, or to those of a job across hosts.

use gpudibs_jobs::{Answer, Change, Run, Spec, SupervisorRequest, TimeChange};
use gpudibs_protocol::AskSupervisor;

use super::drivers::Drivers;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::Job;

pub fn ask(context: &Context, job: &Job, request: SupervisorRequest) -> Result<Answer> {
    let Some(run) = job.state.run() else { return Ok(Answer::Withdrawn) };
    let mut supervisors = Supervisors { context, drivers: Drivers::new(context)?, job, run };
    let ranks = job.attempt.unfinished_ranks(run)?;
    match request {
        SupervisorRequest::Limits { time, idle_timeout_ms } if run.spans_hosts() => {
            supervisors.change_limits(&ranks, time, idle_timeout_ms)
        }
        // One node's requeue stops them all.
        _ => ranks.first().map_or(Ok(Answer::Withdrawn), |&rank| supervisors.ask(rank, request)),
    }
}

struct Supervisors<'a> {
    context: &'a Context,
    drivers: Drivers,
    job: &'a Job,
    run: &'a Run,
}

impl Supervisors<'_> {
    /// Each node keeps its own limits, and checks its own bookings. So all are asked, and the change is recorded once all
    /// have granted it. Otherwise they are given their old limits again.
    fn change_limits(
        &mut self,
        ranks: &[usize],
        time: Option<TimeChange>,
        idle_timeout_ms: Option<u64>,
    ) -> Result<Answer> {
        let (attempt, old) = (&self.job.attempt, &self.job.spec);
        let time_limit_ms = time.map(|time| time.applied_to(old, &self.context.pool)).transpose()?;
        let request = SupervisorRequest::Limits { time: time_limit_ms.map(TimeChange::To), idle_timeout_ms };
        let mut outcome = Ok(Answer::Withdrawn);
        for (asked, &rank) in ranks.iter().enumerate() {
            outcome = match self.ask(rank, request) {
                granted @ Ok(Answer::Granted { .. }) => granted,
                Ok(Answer::Withdrawn) if !attempt.unfinished_ranks(self.run)?.contains(&rank) => outcome,
                refusal => {
                    self.undo_limits(&ranks[..asked]);
                    return refusal.map(|answer| match answer {
                        Answer::Refused { why } => {
                            Answer::Refused { why: format!("on {}, {why}", self.run.nodes()[rank].host) }
                        }
                        answer => answer,
                    });
                }
            };
        }
        if let Ok(Answer::Granted { time_limit_ms, idle_timeout_ms }) = outcome {
            attempt.record_change(&Change::Terms(
                Spec { time_limit_ms, idle_timeout_ms, ..old.clone() }.terms().into(),
            ))?;
        }
        outcome
    }

    fn undo_limits(&mut self, ranks: &[usize]) {
        for &rank in ranks {
            if !matches!(
                self.ask(rank, SupervisorRequest::UndoLimits),
                Ok(Answer::Granted { .. } | Answer::Withdrawn)
            ) {
                self.context.warn(format!(
                    "{} keeps the new limits, and may stop the job by them",
                    self.run.nodes()[rank].host
                ));
            }
        }
    }

    fn ask(&mut self, rank: usize, request: SupervisorRequest) -> Result<Answer> {
        let host = self.context.pool.settings.host(&self.run.nodes()[rank].host);
        let pending = self.drivers.of(&host).ask_supervisor(AskSupervisor {
            attempt: self.job.attempt.id.clone(),
            rank,
            request,
        });
        self.drivers.wait_for(pending).map_err(|error| {
            let failure = Failure::failed(format!("{}: {error}", host.name));
            match error.is_unclear() {
                true => failure.hint(format!(
                    "`gpudibs show {}` tells whether it was done all the same",
                    self.job.id().short()
                )),
                false => failure.hint("only the job's own host can do that"),
            }
        })
    }
}
