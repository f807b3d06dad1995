//! Telling the chosen host to start the job, and what follows from its answer.

use std::time::Duration;

use gpudibs_jobs::Attempt;
use gpudibs_policy::{Hold, HostView, Obstacle, Offer};
use gpudibs_remote::protocol::{Outcome, Reply, Request, Start};

use super::{Aim, Chooser, is_claimed};
use crate::interrupt;
use crate::launch::candidate::Stage;
use crate::ssh::{Answer, Trouble};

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
        let request =
            Request::Start(Start { attempt: attempt.id.clone(), gpus, needs: self.criteria().spelled_out() });
        let name = self.candidates[at].host.name.clone();
        self.sessions.ask(&self.candidates[at].host, request);
        // The answer may be stuck in a frozen connection. A host without the shared disk has yet to hear of the claim.
        let is_shared = self.candidates[at].host.shared;
        let Some(answer) =
            self.answer_from(&name, || (is_shared && is_claimed(attempt)) || interrupt::is_pressed())
        else {
            return is_claimed(attempt);
        };
        match answer {
            Ok(Reply::Start(outcome)) => return self.take_outcome(at, outcome),
            Ok(_) => self.take_trouble(at, Trouble::OffTopic),
            Err(trouble) => {
                self.unsure |= trouble.is_unclear();
                self.take_trouble(at, trouble);
            }
        }
        false
    }

    /// Waits for one host, unless there comes a reason to `give_up`.
    pub(super) fn answer_from(&mut self, name: &str, give_up: impl Fn() -> bool) -> Option<Answer> {
        loop {
            match self.sessions.next(Duration::from_millis(500)) {
                Some((host, answer)) if host == name && !matches!(answer, Ok(Reply::View(_))) => {
                    return Some(answer);
                }
                Some((host, answer)) => self.take_survey(&host, answer),
                None if give_up() => return None,
                None => {}
            }
        }
    }

    fn take_outcome(&mut self, at: usize, outcome: Outcome) -> bool {
        match outcome {
            Outcome::Started { pid } => {
                self.note(at, &format!("started it, as pid {pid}"));
                return true;
            }
            Outcome::Claimed => {
                self.note(at, "found the attempt claimed already");
                return true;
            }
            Outcome::Locked { hold, .. } if self.is_ours(Some(&hold)) => self.await_earlier_try(at),
            Outcome::Locked { uuid, hold } => {
                self.note(at, &format!("refused: {uuid} is by now {}", Obstacle::Held(hold.clone())));
                if let Stage::Answered(view) = &mut self.candidates[at].stage {
                    view.cards
                        .iter_mut()
                        .filter(|card| card.gpu.uuid == uuid)
                        .for_each(|card| card.hold = Some(hold.clone()));
                }
            }
            Outcome::Offered(_) => self.take_trouble(at, Trouble::OffTopic),
            Outcome::OverLimit(why) => self.aim = Aim::Wait(why),
            Outcome::Withheld => self.aim = Aim::Wait("it is on hold".into()),
            Outcome::NoFreeCore => self.candidates[at].stage = Stage::Answered(HostView::default()),
            Outcome::Changed(_) if self.candidates[at].setbacks < MOST_SETBACKS => {
                self.note(at, "refused: a card was no longer free when probed again");
                self.candidates[at].setbacks += 1;
                // Asked anew, so that the queue has its say on the other cards.
                self.candidates[at].stage = Stage::Unasked;
            }
            Outcome::Changed(_) => {
                self.take_trouble(at, Trouble::Fault("its cards keep turning busy between two probes".into()))
            }
            Outcome::Failed(why) => {
                self.unsure = true;
                self.take_trouble(at, Trouble::Fault(format!("could not start the job: {why}")));
            }
        }
        false
    }

    /// Whether the lock is from a start of ours whose answer was lost, and not from a rival's retry.
    pub(super) fn is_ours(&self, hold: Option<&Hold>) -> bool {
        self.unsure && matches!(hold, Some(Hold::Job { job_id, .. }) if job_id == self.wish.id.job.as_str())
    }

    /// The supervisor from a dropped connection has locked cards and is on its way to the claim.
    pub(super) fn await_earlier_try(&mut self, at: usize) {
        let settings = &self.context.pool.settings;
        if self.began.elapsed() < 2 * (settings.ssh.connect_timeout + settings.probe.timeout) {
            std::thread::sleep(Duration::from_millis(100));
            self.candidates[at].stage = Stage::Unasked;
        } else {
            self.candidates[at].stage =
                Stage::Troubled(Trouble::Fault("an earlier start of this job is stuck there".into()));
        }
    }
}
