//! The cards of all hosts in one order, which `advise` shows and the pool's allocator may change.

use std::collections::{HashMap, HashSet};

use gpudibs_policy::{Criteria, HostView, card_rank};
use gpudibs_pool::Allocator;

use super::allocator;
use super::candidate::Candidate;
use crate::backend::Ranked;
use crate::context::Context;

/// Ranks the candidates' cards, with those that the job could take first. A card that two hosts show counts once.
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
    /// `has_choice` is true if the job needs cards and may start now. Otherwise the allocator is not asked.
    pub fn new(context: &'a Context, has_choice: bool) -> Allocation<'a> {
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

    pub fn consult(&mut self, context: &Context, candidates: &[Candidate], criteria: Criteria) {
        let Some(settings) = self.due.take() else { return };
        let ranked = of_cards(candidates, criteria);
        let safe: Vec<_> =
            ranked.iter().filter(|it| it.obstacle.is_none()).map(|it| (it.host.as_str(), &it.card)).collect();
        if safe.is_empty() {
            return;
        }
        self.outcome = Some(match allocator::consult(context, settings, criteria, &safe) {
            Ok(verdict) => {
                // An unchanged order is ignored, so that a job of several cards still gets cards that are close.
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
                context.warn(&warning);
                format!("warning: {warning}")
            }
        });
    }

    /// Gives each card its place in the allocator's order. A card that the allocator has not seen comes last.
    pub fn mark(&self, view: &mut HostView) {
        let last = self.places.len() as u32;
        view.cards
            .iter_mut()
            .for_each(|card| card.place = self.places.get(&card.gpu.uuid).copied().unwrap_or(last));
    }
}
