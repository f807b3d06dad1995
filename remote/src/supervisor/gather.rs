//! One host's side of [gathering](gpudibs_jobs::Round) a job across hosts: it offers its cards, and obeys the decision.

use std::time::{Duration, Instant};

use gpudibs_jobs::index::Heartbeat;
use gpudibs_jobs::{Claim, Claimant, NodeOffer, Offered, Round, RoundDecision, Run, prepare_to_claim};
use gpudibs_pool::{OrLog, Result, fault, polling};
use gpudibs_protocol::{Start, StartOutcome};

use super::launch_steps::{Launch, NotStarted};
use crate::network;

/// How long an offerer goes on trying to learn the decision while the disk gives errors. If it then leaves and the
/// round has listed it, it is settled like any node that has died.
const LONGEST_FAULT: Duration = Duration::from_secs(60);

/// This supervisor's place in a run across hosts.
pub struct Membership {
    pub rank: usize,
    /// The run of all nodes.
    pub whole: Run,
}

impl Launch<'_> {
    /// Returns once a claim stands that lists this supervisor. `machine` and `port` are those of its offer.
    pub fn gather(
        &self,
        start: &Start,
        run: &Run,
        machine: String,
        port: u16,
        heartbeat: &Heartbeat,
    ) -> Result<Membership, NotStarted> {
        let network = network::look(&self.pool.settings.host(self.host))?;
        let round =
            start.round.map_or_else(|| self.attempt.open_round(), |number| self.attempt.round(number))?;
        if let Some(refusal) = prepare_to_claim(self.pool, self.attempt, self.spec, heartbeat, true)? {
            return Err(NotStarted(refusal.into()));
        }
        let offer = NodeOffer { token: self.token.into(), machine, network, port, run: run.clone() };
        // After an error the heartbeat stays, and leads the next command to the attempt.
        let outcome = match self.offer_and_wait(&round, &offer)? {
            Ok(claim) => {
                let stands = self.attempt.try_claim(&claim)?;
                let obeyed =
                    if fault::point("obey-claim", self.attempt.dir.path()) { stands } else { *claim };
                self.place_in(obeyed).ok_or(StartOutcome::Claimed)
            }
            Err(outcome) => Err(outcome),
        };
        outcome.map_err(|outcome| {
            heartbeat.withdraw(self.pool).or_log("remove a heartbeat");
            NotStarted(outcome)
        })
    }

    fn place_in(&self, claim: Claim) -> Option<Membership> {
        let rank = claim.supervisors().iter().position(|(token, _)| *token == self.token)?;
        let Claimant::Run(whole) = claim.by else { return None };
        Some(Membership { rank, whole })
    }

    /// Returns the claim of a *go*, or why this host takes no part in one.
    fn offer_and_wait(&self, round: &Round, offer: &NodeOffer) -> Result<Result<Box<Claim>, StartOutcome>> {
        let nodes = self.spec.needs.host_count();
        let decision = match round.decision()? {
            Some(decision) => decision,
            None => match round.offer(offer, nodes) {
                Ok(Offered::Listed) => self.await_decision(round, Round::PATIENCE)?,
                Ok(Offered::Twice(twin)) if twin != self.host => {
                    return Ok(Err(StartOutcome::Failed(format!("it is the same machine as {twin}"))));
                }
                // The round's own offerers may have died, so this one sees to its decision too.
                Ok(Offered::Twice(_) | Offered::TooLate) => match round.due_decision(nodes)? {
                    Some(decision) => round.decide(&decision)?,
                    None => return Ok(Err(StartOutcome::NotGathered)),
                },
                // The offer may have been linked all the same.
                Err(error) => match self.await_decision(round, Duration::ZERO)? {
                    RoundDecision::Off { .. } => RoundDecision::Off { fault: Some(error.to_string()) },
                    go => go,
                },
            },
        };
        Ok(match decision {
            RoundDecision::Go { claim } => Ok(claim),
            RoundDecision::Off { fault } => {
                Err(fault.map_or(StartOutcome::NotGathered, StartOutcome::Failed))
            }
        })
    }

    fn await_decision(&self, round: &Round, patience: Duration) -> Result<RoundDecision> {
        let (began, nodes) = (Instant::now(), self.spec.needs.host_count());
        let look = |is_first: bool| -> Result<_> {
            if let Some(decision) = round.decision()? {
                return Ok(Some(decision));
            }
            let due = if is_first || round.is_full(nodes)? { round.due_decision(nodes)? } else { None };
            let is_tired = began.elapsed() >= patience || self.attempt.is_cancel_requested();
            due.or(is_tired.then_some(RoundDecision::OFF)).map(|decision| round.decide(&decision)).transpose()
        };
        let mut outcome = look(true);
        loop {
            match outcome {
                Ok(Some(decision)) => return Ok(decision),
                Err(error) if began.elapsed() > LONGEST_FAULT || self.attempt.dir.is_removed() => {
                    return Err(error);
                }
                _ => polling::pause(began, Duration::from_millis(100)),
            }
            outcome = look(false);
        }
    }
}
