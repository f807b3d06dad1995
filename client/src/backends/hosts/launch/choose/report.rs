//! What a search has found out: for the user, for `launcher.out`, and for the next launch.

use std::time::Duration;

use gpudibs_pool::{LastFailure, text};

use super::chooser::{Chooser, WIDEN_WARM};
use crate::backend::Ranked;
use crate::backends::hosts::launch::candidate::{Candidate, Stage};
use crate::backends::hosts::launch::ranking;
use crate::{background, reasons};

/// How long before a host that failed to answer is tried again in the background.
const RECHECK_SILENT: Duration = Duration::from_secs(30);
const RECHECK_LOGIN: Duration = Duration::from_secs(600);

impl Chooser<'_> {
    /// The hosts that have seen the workdir.
    pub fn hosts_heard(&self) -> Vec<String> {
        self.candidates
            .iter()
            .filter(|candidate| candidate.view().is_some())
            .map(|candidate| candidate.host.name.clone())
            .collect()
    }

    /// All cards that have been seen, the best first.
    pub fn ranking(&self) -> Vec<Ranked> {
        ranking::of_cards(&self.candidates, self.criteria())
    }

    /// The hosts that have shown no cards, with why.
    pub fn unheard(&self) -> Vec<(String, String)> {
        let heard = self.hosts_heard();
        self.reasons().into_iter().filter(|(host, _)| !heard.contains(host)).collect()
    }

    /// What came of asking the pool's allocator.
    pub fn allocator_says(&self) -> Option<String> {
        self.allocation.outcome.clone()
    }

    /// The text of `launcher.out`.
    pub fn journal(&self) -> String {
        let reasons: Vec<String> =
            reasons::by_host(self.reasons()).iter().map(|line| text::printable(line)).collect();
        format!("{}\nThe hosts, as last seen:\n{}\n", self.journal, reasons.join("\n"))
    }

    /// Saves the hints, and has unknown hosts, and those that failed a while ago, probed in the background.
    pub fn remember(&mut self) {
        let mut doubtful = Vec::new();
        for candidate in self.candidates.iter().filter(|candidate| candidate.is_open()) {
            let name = &candidate.host.name;
            let is_doubtful = match self.hints.last_failure(name) {
                Some((LastFailure::LoginRefused, at)) => at.age() > RECHECK_LOGIN,
                Some((_, at)) => at.age() > RECHECK_SILENT,
                None => candidate.hinted.is_none() && self.placement.ticket.needs.gpus > 0,
            };
            if let (Stage::Asked(at), false, true) =
                (&candidate.stage, candidate.has_failed_lately(), self.drivers.has_dialled(name))
            {
                match at.elapsed() {
                    long if long >= Candidate::PATIENCE => self.hints.note_failure(name, LastFailure::Silent),
                    slow if slow >= WIDEN_WARM => self.hints.note_failure(name, LastFailure::Slow),
                    _ => {}
                }
            }
            doubtful.extend(is_doubtful.then(|| name.clone()));
        }
        self.hints.save(&self.context.pool);
        if !doubtful.is_empty() {
            background::reconcile(self.context, &[], &doubtful);
        }
    }
}
