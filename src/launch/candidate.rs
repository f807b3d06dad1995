//! What a launcher knows about one host, before and after asking it.

use std::collections::HashMap;
use std::time::Instant;

use gpudibs_locks::{Glance, LockName, Locks};
use gpudibs_policy::{Criteria, Grade, Hold, HostView, Offer, best_hope, best_offer, shortage};
use gpudibs_pool::{Hints, Host, Lapse, Pool};
use gpudibs_remote::survey;

use crate::ssh::Trouble;

pub struct Candidate {
    pub host: Host,
    pub stage: Stage,
    /// The host as the hints and the listing of locks have it.
    pub hinted: Option<HostView>,
    /// The best that it could offer, by the hints. An unknown host could offer anything.
    pub hope: Option<Grade>,
    /// When last seen, too many of its cards were in use outside gpudibs.
    pub crowded: bool,
    pub lapse: Option<Lapse>,
    /// How often a start here came to nothing, other than by losing a card to another job.
    pub setbacks: usize,
}

pub enum Stage {
    Unasked,
    Asked(Instant),
    Answered(HostView),
    NoWorkdir(String),
    Troubled(Trouble),
}

impl Candidate {
    pub fn new(
        _pool: &Pool,
        host: &Host,
        hints: &Hints,
        locks: &Locks,
        glance: &HashMap<LockName, Glance>,
    ) -> Candidate {
        let mut hinted = hints.view(host);
        for card in hinted.iter_mut().flat_map(|view| &mut view.cards) {
            let Some((name, seen)) =
                LockName::gpu(&card.gpu.uuid).and_then(|name| glance.get_key_value(&name))
            else {
                continue;
            };
            card.hold = seen.is_locked.then(|| Hold::Unreadable { why: "by a job".into() });
            (0..seen.sharers).for_each(|_| card.give_to("", "", Some(0), None));
            if seen.is_booked && !seen.is_locked {
                let bookings = locks.bookings(name).unwrap_or_default();
                card.bookings = bookings.iter().map(|(booking, _)| survey::booked(booking)).collect();
            }
        }
        Candidate {
            hinted,
            lapse: hints.lapse(&host.name).map(|(lapse, _)| lapse),
            host: host.clone(),
            stage: Stage::Unasked,
            hope: None,
            crowded: false,
            setbacks: 0,
        }
    }

    pub fn weigh(&mut self, criteria: Criteria, hints: &Hints) {
        self.hope = self.hinted.as_ref().map_or(Some(Grade::default()), |view| best_hope(view, criteria));
        let busy = hints.get(&self.host.name).map(|hint| &hint.busy[..]).unwrap_or_default();
        self.crowded = self.hinted.as_ref().filter(|_| !busy.is_empty()).is_some_and(|view| {
            let cards = view.cards.iter().filter(|card| !busy.contains(&card.gpu.index)).cloned().collect();
            best_hope(&HostView { cards, free_cores: 1, machine: None }, criteria) != self.hope
        });
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Unasked | Stage::Asked(_))
    }

    /// It let this user down last time, and is not waited for.
    pub fn is_written_off(&self) -> bool {
        self.lapse >= Some(Lapse::Silent)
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
            Stage::Unasked if self.lapse == Some(Lapse::LoginRefused) => {
                "not asked: it refused your last login; `gpudibs doctor` tries again".into()
            }
            Stage::Unasked => "not asked".into(),
            Stage::Asked(_) => "unreachable: no answer in time".into(),
            Stage::Answered(view) => shortage(view, criteria),
            Stage::NoWorkdir(why) => why.clone(),
            Stage::Troubled(trouble) => trouble.to_string(),
        }
    }
}
