//! What a launcher knows about one host, before and after asking it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gpudibs_jobs::WorkdirNotSeen;
use gpudibs_locks::{Glance, LockName, Locks};
use gpudibs_policy::{
    Criteria, Grade, HostView, Offer, best_offer, best_possible_grade, on_distinct_machines, shortage,
};
use gpudibs_pool::{Hints, Host, LastFailure};

use crate::backends::hosts::ssh::HostError;

pub struct Candidate {
    pub host: Host,
    pub stage: Stage,
    /// The host's cards as the hints remember them, with the locks that the pool lists now.
    pub hinted: Option<HostView>,
    /// The best grade that the host could offer, by the hints. An unknown host could offer anything.
    pub best_grade: Option<Grade>,
    /// When the host was last seen, too many of its cards were in use outside gpudibs.
    pub crowded: bool,
    pub last_failure: Option<LastFailure>,
    /// How often a connection to this host was dropped, or a start was refused because a card had turned busy.
    pub setbacks: usize,
}

pub enum Stage {
    Unasked,
    Asked(Instant),
    Answered(HostView),
    NoWorkdir(WorkdirNotSeen),
    Failed(HostError),
}

impl Candidate {
    pub fn new(host: &Host, hints: &Hints, locks: &Locks, glance: &HashMap<LockName, Glance>) -> Candidate {
        let mut hinted = hints.view(host);
        hinted.iter_mut().for_each(|view| locks.mark(glance, view));
        Candidate {
            hinted,
            last_failure: hints.last_failure(&host.name).map(|(last_failure, _)| last_failure),
            host: host.clone(),
            stage: Stage::Unasked,
            best_grade: None,
            crowded: false,
            setbacks: 0,
        }
    }

    pub fn weigh(&mut self, criteria: Criteria, hints: &Hints) {
        self.best_grade =
            self.hinted.as_ref().map_or(Some(Grade::default()), |view| best_possible_grade(view, criteria));
        let busy = hints.get(&self.host.name).map(|hint| &hint.busy[..]).unwrap_or_default();
        self.crowded = self.hinted.as_ref().filter(|_| !busy.is_empty()).is_some_and(|view| {
            let cards = view.cards.iter().filter(|card| !busy.contains(&card.gpu.index)).cloned().collect();
            best_possible_grade(&HostView { cards, ..view.clone() }, criteria) != self.best_grade
        });
    }

    /// A host that was asked less than this long ago is still waited for, though another has made an offer.
    pub const PATIENCE: Duration = Duration::from_secs(3);

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Unasked | Stage::Asked(_))
    }

    /// Whether the host failed to answer this user last time. A launch that has another option does not wait for it.
    pub fn has_failed_lately(&self) -> bool {
        self.last_failure >= Some(LastFailure::Silent)
    }

    pub fn view(&self) -> Option<&HostView> {
        match &self.stage {
            Stage::Answered(view) => Some(view),
            _ => None,
        }
    }

    pub fn could_ever_fit(&self, criteria: Criteria) -> bool {
        self.view().is_some_and(|view| view.could_ever_fit(criteria))
    }

    pub fn offer(&self, criteria: Criteria) -> Option<Offer> {
        best_offer(self.view()?, criteria)
    }

    pub fn reason(&self, criteria: Criteria) -> String {
        match &self.stage {
            Stage::Unasked if self.last_failure == Some(LastFailure::LoginRefused) => {
                "not asked: it refused your last login; `gpudibs doctor` tries again".into()
            }
            Stage::Unasked => "not asked".into(),
            Stage::Asked(_) => "unreachable: no answer in time".into(),
            Stage::Answered(view) => shortage(view, criteria),
            Stage::NoWorkdir(why) => why.to_string(),
            Stage::Failed(error) => error.to_string(),
        }
    }
}

/// How many machines have answered that could ever run the job, or for a job across hosts their part of it.
pub fn able_machines(candidates: &[Candidate], criteria: Criteria) -> usize {
    let able = candidates.iter().filter_map(Candidate::view).filter(|view| view.could_ever_fit(criteria));
    on_distinct_machines(able, |view| view).len()
}
