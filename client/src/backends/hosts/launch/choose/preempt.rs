//! What a search does when no host has free cards: it has pre-emptible jobs give way.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use gpudibs_jobs::Attempt;
use gpudibs_locks::{KEPT_FOR_ASKER, Locks, VICTIMS_SLACK};
use gpudibs_policy::{Grade, HostView, Preemption, best_preemption};
use gpudibs_pool::Timestamp;
use gpudibs_protocol::{AskToYield, YieldOutcome};

use super::chooser::{AskedVictims, Chooser, Goal};
use crate::backends::hosts::launch::candidate::{Candidate, Stage};
use crate::failure::Result;

/// How long a job that can queue waits for its victims, and how long one request to a host does.
pub(super) const WAIT_FOR_VICTIMS: Duration = Duration::from_secs(1);

impl Chooser<'_> {
    /// Takes one step towards having victims' cards. Returns false if there is none to take.
    pub(super) fn make_room(&mut self, attempt: &Attempt) -> Result<bool> {
        let spans_hosts = self.placement.ticket.needs.spans_hosts();
        let longest = match self.goal {
            Goal::StartNow => self.context.pool.settings.limits.preemption_grace() + VICTIMS_SLACK,
            // A job across hosts that can queue leaves this to the runners.
            Goal::StartOrWait if !spans_hosts => WAIT_FOR_VICTIMS,
            Goal::StartOrWait | Goal::Wait(_) => return Ok(false),
        };
        if self.victims.as_ref().is_some_and(|victims| victims.began.elapsed() >= longest) {
            return Ok(false);
        }
        if self.victims.as_ref().is_some_and(|victims| victims.gone_at.is_some())
            && self.await_victims_cards()
        {
            return Ok(true);
        }
        let has_asked =
            if spans_hosts { self.preempt_on_all_hosts(attempt) } else { self.preempt_on_one_host(attempt)? };
        Ok(has_asked || self.await_victims_cards())
    }

    /// Surveys the victims' hosts again, for as long as their cards are kept for this job. A victim that has gone is no
    /// longer listed, but it may still have its locks, and the driver may take a moment to free its memory.
    fn await_victims_cards(&mut self) -> bool {
        let Some(victims) = &mut self.victims else { return false };
        let mut hosts = victims.hosts.clone();
        hosts.retain(|&at| self.candidates[at].view().is_some());
        if hosts.is_empty() || victims.gone_at.get_or_insert_with(Instant::now).elapsed() >= KEPT_FOR_ASKER {
            return false;
        }
        std::thread::sleep(Duration::from_millis(100));
        hosts.into_iter().for_each(|at| self.ask_again(at));
        true
    }

    /// Notes that victims on this host have been asked.
    pub(super) fn note_victims_on(&mut self, at: usize, began: Instant) -> &mut AskedVictims {
        let victims =
            self.victims.get_or_insert_with(|| AskedVictims { hosts: BTreeSet::new(), began, gone_at: None });
        victims.hosts.insert(at);
        victims.gone_at = None;
        victims
    }

    fn preempt_on_one_host(&mut self, attempt: &Attempt) -> Result<bool> {
        let Some((at, preemption)) = self.best_preemption() else { return Ok(false) };
        if self.candidates[at].view().is_none() {
            self.ask_again(at);
            return Ok(true);
        }
        let host = self.candidates[at].host.clone();
        if self.victims.is_none()
            && !attempt.begin_preempting(&self.context.pool, &host.name, &self.placement.ticket.needs)?
        {
            return Ok(false);
        }
        let victims = Vec::from_iter(preemption.victims.iter().map(|victim| victim.job_id.as_str()));
        self.note(
            at,
            &format!("has no free cards, so these jobs are asked to give way: {}", victims.join(" ")),
        );
        let request = preemption.request(attempt.id.job.as_str(), &self.user, self.criteria());
        let asked_at = Instant::now();
        let pending = self.drivers.of(&host).ask_to_yield(AskToYield { request, patience: WAIT_FOR_VICTIMS });
        match self.await_answer(pending, || false) {
            Some(Ok(outcome)) => {
                self.note_victims_on(at, asked_at).gone_at =
                    (outcome == YieldOutcome::Gone).then(Instant::now);
                if outcome != YieldOutcome::Leaving || matches!(self.goal, Goal::StartNow) {
                    self.ask_again(at);
                }
            }
            Some(Err(error)) => self.take_error(at, error),
            None => {}
        }
        Ok(true)
    }

    /// The cheapest victims, with their host's position. A host that has not been asked is judged by the pool's files.
    pub(super) fn best_preemption(&self) -> Option<(usize, Preemption)> {
        let is_open = |candidate: &Candidate| {
            matches!(candidate.stage, Stage::Unasked) && !candidate.has_failed_lately()
        };
        let listed =
            self.candidates.iter().any(is_open).then(|| Locks::open(&self.context.pool).ok()).flatten();
        let (listed, now) =
            (listed.map(|locks| locks.preemptible_jobs()).unwrap_or_default(), Timestamp::now().micros());
        let by_the_files = |candidate: &Candidate| {
            let hinted = candidate.hinted.as_ref().filter(|_| is_open(candidate) && !listed.is_empty())?;
            let is_here = |uuid: &String| hinted.cards.iter().any(|card| card.gpu.uuid == *uuid);
            let preemptible =
                listed.iter().filter(|job| job.gpu_uuids.iter().any(is_here)).cloned().collect();
            best_preemption(&HostView { preemptible, ..hinted.clone() }, self.criteria(), now)
        };
        let of_candidate = |(at, candidate): (usize, &Candidate)| match candidate.view() {
            _ if self.victims.as_ref().is_some_and(|victims| !victims.hosts.contains(&at)) => None,
            Some(view) => Some((at, best_preemption(view, self.criteria(), now)?)),
            None => Some((at, by_the_files(candidate)?)),
        };
        self.candidates
            .iter()
            .enumerate()
            .filter_map(of_candidate)
            .min_by_key(|(_, preemption)| preemption.cost(now))
    }

    /// Surveys a host, and has the search wait for its answer although the hints show it as full.
    pub(super) fn ask_again(&mut self, at: usize) {
        self.candidates[at].best_grade = Some(Grade::default());
        self.ask(at);
    }
}
