//! The cards of all hosts in one order: for `advise`, and for the pool's allocator to have its say in.

use std::collections::{HashMap, HashSet};

use gpudibs_jobs::{JobId, Ticket};
use gpudibs_policy::{Card, Criteria, HostView, Needs, Offer, card_rank};
use gpudibs_pool::{Allocator, Pool, Timestamp};

use super::allocator;
use super::candidate::Candidate;
use super::choose::{Aim, Chooser, Wish};
use crate::context::Context;
use crate::failure::Result;
use crate::output;

pub struct Ranked {
    pub host: String,
    pub card: Card,
    pub obstacle: Option<String>,
}

pub struct Ranking {
    pub cards: Vec<Ranked>,
    pub choice: Result<(String, Offer)>,
    /// The hosts that have shown no cards, with why.
    pub unheard: Vec<(String, String)>,
    pub allocator: Option<String>,
}

/// Asks every host, as for a job that is submitted now.
pub fn rank(context: &Context, needs: Needs, time_limit_ms: Option<u64>) -> Result<Ranking> {
    let ticket = Ticket { submitted_at: Timestamp::now(), needs, time_limit_ms, ..Ticket::default() };
    let wish =
        Wish { id: JobId::new("advice", ticket.submitted_at).attempt(1), ticket: &ticket, workdir: None };
    let mut chooser = Chooser::new(context, wish, Aim::StartOrWait)?;
    let choice = chooser.hear_everyone();
    chooser.remember();
    Ok(Ranking {
        cards: chooser.ranking(),
        choice,
        unheard: chooser.unheard(),
        allocator: chooser.allocator_says(),
    })
}

/// Those that can be had come first. A card that two hosts show counts once.
pub fn of_cards(candidates: &[Candidate], criteria: Criteria) -> Vec<Ranked> {
    let (mut ranked, mut seen) = (Vec::new(), HashSet::new());
    for (candidate, view) in candidates.iter().filter_map(|candidate| Some((candidate, candidate.view()?))) {
        let too_few =
            candidate.offer(criteria).is_none().then(|| "free, but too few on its host are".to_owned());
        for card in view.cards.iter().filter(|card| seen.insert(&card.gpu.uuid)) {
            let obstacle = card.obstacle(criteria).map(|obstacle| obstacle.to_string()).or(too_few.clone());
            let rank = (obstacle.is_some(), obstacle.is_none().then(|| card_rank(view, card, criteria)));
            ranked.push((rank, Ranked { host: candidate.host.name.clone(), card: card.clone(), obstacle }));
        }
    }
    ranked.sort_by(|a, b| a.0.cmp(&b.0));
    ranked.into_iter().map(|(_, card)| card).collect()
}

/// The allocator is asked once in a launch, when every host that might have a card has answered.
#[derive(Default)]
pub struct Allocation<'a> {
    due: Option<&'a Allocator>,
    places: HashMap<String, u32>,
    pub outcome: Option<String>,
}

impl<'a> Allocation<'a> {
    pub fn new(context: &'a Context, wish: &Wish, aim: &Aim) -> Allocation<'a> {
        let has_choice = wish.ticket.needs.gpus > 0 && !matches!(aim, Aim::Wait(_));
        Allocation {
            due: context.pool.settings.allocator.as_ref().filter(|_| has_choice),
            ..Allocation::default()
        }
    }

    pub fn is_due(&self) -> bool {
        self.due.is_some()
    }

    pub fn has_spoken(&self) -> bool {
        !self.places.is_empty()
    }

    pub fn consult(&mut self, pool: &Pool, candidates: &[Candidate], criteria: Criteria) {
        let Some(settings) = self.due.take() else { return };
        let ranked = of_cards(candidates, criteria);
        let safe: Vec<_> =
            ranked.iter().filter(|it| it.obstacle.is_none()).map(|it| (it.host.as_str(), &it.card)).collect();
        if safe.is_empty() {
            return;
        }
        self.outcome = Some(match allocator::consult(pool, settings, criteria, &safe) {
            Ok(verdict) => {
                // An order that changes nothing must not cost a job of several cards their closeness.
                let is_same =
                    safe.iter().zip(0..).all(|((_, card), at)| verdict.places[&card.gpu.uuid] == at);
                self.places = if is_same { HashMap::new() } else { verdict.places };
                format!(
                    "the allocator has ordered the cards: {}",
                    verdict.reason.as_deref().unwrap_or("it gave no reason")
                )
            }
            Err(why) => {
                let warning = format!("the pool's allocator failed, so the built-in order stands: {why}");
                output::warn(&warning);
                format!("warning: {warning}")
            }
        });
    }

    /// A card that it has not seen comes last.
    pub fn mark(&self, view: &mut HostView) {
        let last = self.places.len() as u32;
        view.cards
            .iter_mut()
            .for_each(|card| card.place = self.places.get(&card.gpu.uuid).copied().unwrap_or(last));
    }
}
