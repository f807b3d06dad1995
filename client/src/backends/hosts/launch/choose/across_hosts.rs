//! What a search does for a job across hosts: it chooses all of them, and has each offer its cards in one round.

use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, RoundDecision};
use gpudibs_policy::{ChosenHosts, HostOption, Offer, Room, best_hosts, best_preemption};
use gpudibs_pool::{OrLog, Timestamp};
use gpudibs_protocol::{AskToYield, Start, StartOutcome};

use super::chooser::{Chooser, Goal, is_claimed};
use super::preempt::WAIT_FOR_VICTIMS;
use crate::backends::hosts::drivers::take_answers;
use crate::failure::Result;

/// After so many rounds that were called off, the job is left to the runners.
const MOST_ROUNDS: u32 = 8;

impl Chooser<'_> {
    /// Among the hosts that have answered, each by its position.
    pub(super) fn best_hosts(&self) -> Option<ChosenHosts<usize>> {
        let views = self
            .candidates
            .iter()
            .enumerate()
            .filter_map(|(host, candidate)| Some((host, candidate.view()?)));
        let options =
            Vec::from_iter(views.map(|(host, view)| HostOption { host, view, soonest: Room::Free }));
        let mut chosen = best_hosts(&options, self.criteria())?;
        chosen.hosts.sort_by_key(|(at, _)| &self.candidates[*at].host.name);
        Some(chosen)
    }

    /// Returns whether the attempt is now claimed.
    pub(super) fn start_together(&mut self, offers: &[(usize, Offer)], attempt: &Attempt) -> Result<bool> {
        let round = attempt.open_round()?;
        if round.number >= MOST_ROUNDS {
            self.goal = Goal::Wait("its hosts have not all been ready at once".into());
            return Ok(false);
        }
        let mut asked = Vec::new();
        for (at, Offer { gpus, .. }) in offers {
            self.note(
                *at,
                &format!(
                    "is asked to offer GPUs {:?} in round {}",
                    Vec::from_iter(gpus.iter().map(|gpu| gpu.index)),
                    round.number
                ),
            );
            let needs = self.criteria().spelled_out();
            let start = Start {
                attempt: attempt.id.clone(),
                gpus: gpus.clone(),
                needs,
                revision: 0,
                round: Some(round.number),
            };
            asked.push((*at, self.drivers.of(&self.candidates[*at].host).start(start)));
        }
        // An answer may be stuck in a frozen connection, so once there is a claim, a pause ends the wait.
        let mut heard_at = Instant::now();
        let is_stuck = |heard_at: Instant| heard_at.elapsed() > Duration::from_secs(1) && is_claimed(attempt);
        while !(asked.is_empty() || self.context.is_interrupted() || is_stuck(heard_at)) {
            self.drivers.wait(Duration::from_millis(500));
            self.take_surveys();
            for (at, answer) in take_answers(&mut asked) {
                heard_at = Instant::now();
                if !matches!(answer, Ok(StartOutcome::Started { .. })) {
                    // The other hosts would keep their cards until they tired.
                    round.decide(&RoundDecision::OFF).or_log("call a round off");
                }
                match answer {
                    Ok(outcome) => drop(self.take_outcome(at, outcome)),
                    Err(error) => self.take_error(at, error),
                }
            }
        }
        attempt.dir.refresh();
        Ok(attempt.claimant_after_go()?.is_some())
    }

    /// Asks the victims on all of the job's hosts to give way. Returns false if there are none.
    pub(super) fn preempt_on_all_hosts(&mut self, attempt: &Attempt) -> bool {
        let Some(chosen) = self.best_hosts().filter(|chosen| chosen.room == Room::AfterPreemption) else {
            return false;
        };
        let mut asked = Vec::new();
        for &(at, _) in &chosen.hosts {
            let view = self.candidates[at].view();
            let Some(preemption) =
                view.and_then(|view| best_preemption(view, self.criteria(), Timestamp::now().micros()))
            else {
                continue;
            };
            let request = preemption.request(attempt.id.job.as_str(), &self.user, self.criteria());
            self.note(at, "has no free cards, so jobs there are asked to give way");
            self.note_victims_on(at, Instant::now());
            asked.push((
                at,
                self.drivers
                    .of(&self.candidates[at].host)
                    .ask_to_yield(AskToYield { request, patience: WAIT_FOR_VICTIMS }),
            ));
        }
        let has_asked = !asked.is_empty();
        for (at, pending) in asked {
            match self.await_answer(pending, || false) {
                Some(Err(error)) => self.take_error(at, error),
                _ => self.ask_again(at),
            }
        }
        has_asked
    }
}
