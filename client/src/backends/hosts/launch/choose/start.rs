//! Telling the chosen host to start the job, and what follows from its answer.

use gpudibs_jobs::{Attempt, Wait};
use gpudibs_policy::{Hold, HostView, Obstacle, Offer};
use gpudibs_protocol::{Start, StartOutcome};

use super::chooser::{Chooser, Goal, is_claimed};
use crate::backends::hosts::launch::candidate::Stage;
use crate::backends::hosts::ssh::HostError;
use crate::job::describe_wait;

const MOST_SETBACKS: usize = 16;

impl Chooser<'_> {
    /// Tells a host to start the job. Returns whether the attempt is now claimed.
    pub(super) fn start(&mut self, at: usize, offer: &Offer, attempt: &Attempt) -> bool {
        let gpus = offer.gpus.clone();
        self.note(
            at,
            &format!(
                "is best under the strategy {:?}: asked to start on GPUs {:?}",
                self.criteria().strategy(),
                gpus.iter().map(|gpu| gpu.index).collect::<Vec<_>>()
            ),
        );
        let start = Start {
            attempt: attempt.id.clone(),
            gpus,
            needs: self.criteria().spelled_out(),
            revision: 0,
            round: None,
        };
        let mut driver = self.drivers.of(&self.candidates[at].host);
        let (pending, starts_on_claim) = (driver.start(start), driver.starts_on_claim());
        drop(driver);
        // The answer may be stuck in a frozen connection, so a claim in the pool can also end the wait.
        let Some(answer) = self.await_answer(pending, || starts_on_claim && is_claimed(attempt)) else {
            return is_claimed(attempt);
        };
        match answer {
            Ok(outcome) => return self.take_outcome(at, outcome),
            Err(error) => {
                self.unsure |= error.is_unclear();
                self.take_error(at, error);
            }
        }
        false
    }

    pub(super) fn take_outcome(&mut self, at: usize, outcome: StartOutcome) -> bool {
        match outcome {
            StartOutcome::Started { pid, .. } => {
                self.note(at, &format!("started it, as pid {pid}"));
                return true;
            }
            StartOutcome::Claimed => {
                self.note(at, "found the attempt claimed already");
                return true;
            }
            StartOutcome::Locked { hold, .. } if self.is_ours(Some(&hold)) => self.await_earlier_try(at),
            StartOutcome::Locked { uuid, hold } => {
                self.note(at, &format!("refused: {uuid} is by now {}", Obstacle::Held(hold.clone())));
                // The job that has just taken the card may be pre-emptible, which only a survey shows.
                let may_preempt = matches!((&self.goal, &hold), (Goal::StartNow, Hold::Job { .. }));
                if may_preempt && self.candidates[at].setbacks < MOST_SETBACKS {
                    self.candidates[at].setbacks += 1;
                    self.ask_again(at);
                } else if let Stage::Answered(view) = &mut self.candidates[at].stage {
                    view.cards
                        .iter_mut()
                        .filter(|card| card.gpu.uuid == uuid)
                        .for_each(|card| card.hold = Some(hold.clone()));
                }
            }
            StartOutcome::NotGathered => {
                self.note(at, "has given its cards back, since the round was called off")
            }
            StartOutcome::Offered(_) => self.take_error(at, HostError::Nonsense),
            StartOutcome::OverLimit(limit) => self.goal = Goal::Wait(describe_wait(&Wait::GpuLimit(limit))),
            StartOutcome::MaxRunning(most) => self.goal = Goal::Wait(describe_wait(&Wait::MaxRunning(most))),
            StartOutcome::OnHold => self.goal = Goal::Wait(describe_wait(&Wait::OnHold)),
            StartOutcome::NoFreeCore => self.candidates[at].stage = Stage::Answered(HostView::default()),
            StartOutcome::Outdated => self.goal = Goal::Wait("it has just been updated".into()),
            StartOutcome::Lacks(why) if self.candidates[at].setbacks < MOST_SETBACKS => {
                self.note(at, &format!("refused: {why}"));
                self.candidates[at].setbacks += 1;
                self.candidates[at].stage = Stage::Unasked;
            }
            StartOutcome::Lacks(why) => self.take_error(at, HostError::Fault(why)),
            StartOutcome::Changed(_) if self.candidates[at].setbacks < MOST_SETBACKS => {
                self.note(at, "refused: a card was no longer free when probed again");
                self.candidates[at].setbacks += 1;
                // The host is surveyed again, so that queued jobs keep their turn on its other cards.
                self.candidates[at].stage = Stage::Unasked;
            }
            StartOutcome::Changed(_) => {
                self.take_error(at, HostError::Fault("its cards keep turning busy between two probes".into()))
            }
            StartOutcome::Failed(why) => {
                self.unsure = true;
                self.take_error(at, HostError::Fault(format!("could not start the job: {why}")));
            }
        }
        false
    }
}
