//! What a search has found out: for the user, for `launcher.out`, and for the next launch.

use std::time::Duration;

use gpudibs_pool::{Host, Lapse, text};

use super::{Chooser, PATIENCE, WIDEN_WARM};
use crate::launch::candidate::Stage;
use crate::launch::ranking::{self, Ranked};
use crate::{output, tend};

/// How long before a host that let the user down is tried again in the background.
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

    pub fn reasons(&self) -> Vec<(String, String)> {
        let reason =
            |host: &Host| match self.candidates.iter().find(|candidate| candidate.host.name == host.name) {
                Some(candidate) => Some((host.name.clone(), candidate.reason(self.criteria()))),
                None => self
                    .wish
                    .ticket
                    .needs
                    .allows_host(&host.name)
                    .then(|| (host.name.clone(), why_left_out(host))),
            };
        self.context.pool.settings.hosts.iter().filter_map(reason).collect()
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
            output::by_host(self.reasons()).iter().map(|line| text::printable(line)).collect();
        format!("{}\nThe hosts, as last seen:\n{}\n", self.journal, reasons.join("\n"))
    }

    /// Saves what was learnt, and has the hosts that are still in doubt asked in the background.
    pub fn remember(&mut self) {
        let mut doubtful = Vec::new();
        for candidate in self.candidates.iter().filter(|candidate| candidate.is_open()) {
            let name = &candidate.host.name;
            let is_doubtful = match self.hints.lapse(name) {
                Some((Lapse::LoginRefused, at)) => at.age() > RECHECK_LOGIN,
                Some((_, at)) => at.age() > RECHECK_SILENT,
                None => candidate.hinted.is_none() && self.wish.ticket.needs.gpus > 0,
            };
            if let (Stage::Asked(at), false, true) =
                (&candidate.stage, candidate.is_written_off(), self.sessions.has_dialled(name))
            {
                match at.elapsed() {
                    long if long >= PATIENCE => self.hints.note_lapse(name, Lapse::Silent),
                    slow if slow >= WIDEN_WARM => self.hints.note_lapse(name, Lapse::Slow),
                    _ => {}
                }
            }
            doubtful.extend(is_doubtful.then(|| name.clone()));
        }
        self.hints.save(&self.context.pool);
        tend::learn(self.context, &doubtful);
    }
}

/// Of a host that the job's options allow.
pub fn why_left_out(host: &Host) -> String {
    if host.enabled { "has no shared disk: add --sync to use it".into() } else { host.disabled_reason() }
}
