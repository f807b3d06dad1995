//! The search itself: until the job has a host, or it is clear that it gets none now.

use gpudibs_jobs::Attempt;
use gpudibs_policy::{Offer, Preemption};
use gpudibs_pool::Host;

use super::chooser::{Chooser, Goal, is_claimed};
use crate::failure::{Failure, Kind, Result};
use crate::job::describe_wait_for_victims;
use crate::reasons;

impl Chooser<'_> {
    /// Returns once the attempt has a claim, or no host will take it.
    pub fn place(&mut self, attempt: &Attempt) -> Result<()> {
        loop {
            if self.context.is_interrupted() {
                return Err(Failure::interrupted());
            }
            if self.unsure && is_claimed(attempt) {
                return Ok(());
            }
            let best = self.best();
            let rivals =
                self.rivals(best.as_ref().map(|(_, grade)| *grade).filter(|_| !self.allocation.is_due()));
            let has_fallback = best.is_some() || self.can_wait();
            let is_awaited = |&at: &usize| self.is_awaited(&self.candidates[at], has_fallback);
            match (rivals.iter().any(is_awaited), best) {
                (true, _) => {
                    self.widen(&rivals);
                    self.listen();
                }
                (false, Some(_)) if self.allocation.is_due() => self.consult_allocator(),
                (false, None) if self.make_room(attempt)? => {}
                (false, None) => return Err(self.refusal()),
                (false, Some((offers, _))) => {
                    let is_claimed = match &offers[..] {
                        [(at, offer)] => self.start(*at, offer, attempt),
                        _ => self.start_together(&offers, attempt)?,
                    };
                    if is_claimed {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// Why the job must wait, if the failure to place it means only that. `None` for any other failure.
    pub fn reason_to_wait(&self, failure: &Failure) -> Option<String> {
        let why = match (&self.goal, self.host_of_victims()) {
            (Goal::Wait(why), _) => why.clone(),
            (_, Some(host)) => describe_wait_for_victims(&host.name),
            (_, None) => failure.message.clone(),
        };
        (failure.kind == Kind::NoGpuNow).then_some(why)
    }

    fn host_of_victims(&self) -> Option<&Host> {
        Some(&self.candidates[*self.victims.as_ref()?.hosts.first()?].host)
    }

    /// For a job that must wait: asks until a host could run it, or none can.
    pub fn hear_enough(&mut self) -> Failure {
        loop {
            let rivals = self.rivals(None);
            if !rivals.iter().any(|&at| self.is_awaited(&self.candidates[at], false)) {
                return self.refusal();
            }
            self.widen(&rivals);
            self.listen();
        }
    }

    /// Asks every host, and says which would get the job, by rank.
    pub fn hear_everyone(&mut self) -> Result<Vec<(String, Offer)>> {
        self.wave = usize::MAX;
        (0..self.candidates.len()).for_each(|at| self.ask(at));
        while !self.surveys.is_empty() {
            self.listen();
            self.drivers.hang_up_idle();
        }
        self.consult_allocator();
        let (offers, _) = self.best().ok_or_else(|| self.refusal())?;
        Ok(offers.into_iter().map(|(at, offer)| (self.candidates[at].host.name.clone(), offer)).collect())
    }

    /// After [`Chooser::hear_everyone`] has found no free cards: where pre-emptible jobs would give way.
    pub fn would_preempt(&self) -> Option<(String, Preemption)> {
        let may_preempt = !matches!(self.goal, Goal::Wait(_)) && !self.placement.ticket.needs.spans_hosts();
        let (at, preemption) = self.best_preemption().filter(|_| may_preempt)?;
        Some((self.candidates[at].host.name.clone(), preemption))
    }

    /// The hosts that have answered, and could run the job.
    pub fn able_hosts(&self) -> Vec<Host> {
        let able = self.candidates.iter().filter(|candidate| candidate.could_ever_fit(self.criteria()));
        able.map(|candidate| candidate.host.clone()).collect()
    }

    /// Tells a runner of the attempt's ticket: on the host where it runs or has asked for room, or on any that could run it.
    pub fn hand_over(&mut self, attempt: &Attempt) -> Result<()> {
        let running_on = attempt.state()?.run().map(|run| self.context.pool.settings.host(run.host()));

        let running_on = running_on.or(self.host_of_victims().cloned());
        let mut errors = Vec::new();
        for host in running_on.into_iter().chain(self.able_hosts()).collect::<Vec<_>>() {
            let pending = self.drivers.of(&host).hand_over(vec![attempt.id.clone()]);
            match self.await_answer(pending, || false) {
                Some(Ok(_)) => return Ok(()),
                Some(Err(error)) => errors.push((host.name, error.to_string())),
                None => return Err(Failure::interrupted()),
            }
        }
        Err(Failure::failed("no host would start a runner for the queue").details(reasons::by_host(errors)))
    }
}
