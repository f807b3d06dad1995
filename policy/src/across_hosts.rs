//! Which hosts are best for a job that runs on several.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Criteria, Grade, HostView, Offer, best_offer, fits_in};

/// How soon one host could take its part of a job. Less is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Room {
    Free,
    AfterPreemption,
    /// Once other jobs have ended, which is expected to take this long.
    In(Duration),
}

impl Room {
    /// `None` unless only gpudibs jobs are in the way, and the job is of a kind that reserves cards.
    pub fn on(view: &HostView, criteria: Criteria) -> Option<Room> {
        let needs = criteria.needs;
        if best_offer(view, criteria).is_some() {
            Some(Room::Free)
        } else if !needs.preemptible && best_offer(&view.without_preemptible(), criteria).is_some() {
            Some(Room::AfterPreemption)
        } else {
            fits_in(view, criteria, criteria.asker?.now).filter(|_| needs.counted_gpus() > 0).map(Room::In)
        }
    }

    /// `None` if the job need wait for no ordinary job.
    pub fn wait(self) -> Option<Duration> {
        if let Room::In(wait) = self { Some(wait) } else { None }
    }
}

/// A host that a job across hosts could use.
#[derive(Clone, Copy)]
pub struct HostOption<'a, Host> {
    pub host: Host,
    pub view: &'a HostView,
    /// The host has no room sooner than this, whatever its cards say.
    pub soonest: Room,
}

pub struct ChosenHosts<Host> {
    /// Each with its cards, if those are free.
    pub hosts: Vec<(Host, Option<Offer>)>,
    /// The model of all the job's cards, if they can be of one.
    pub model: Option<String>,
    /// Of the host that is the last to have room.
    pub room: Room,
    /// Of the worst offer.
    pub grade: Grade,
}

/// The hosts on which the job fits soonest; of those, the ones whose worst cards are best; and then cards of one model.
pub fn best_hosts<Host: Copy>(options: &[HostOption<Host>], criteria: Criteria) -> Option<ChosenHosts<Host>> {
    let with_model = |model: Option<&str>| {
        let weigh = |option: &HostOption<Host>| {
            let view = option.view.of_model(model);
            let room = Room::on(&view, criteria)?.max(option.soonest);
            let grade = best_offer(&view.without_preemptible(), criteria).map(|offer| offer.grade);
            let offer = best_offer(&view, criteria).filter(|_| room == Room::Free);
            Some((room, grade.unwrap_or_default(), offer))
        };
        let mut weighed = Vec::from_iter(options.iter().filter_map(|option| Some((option, weigh(option)?))));
        weighed.sort_by_key(|(_, (room, grade, offer))| {
            (*room, *grade, offer.as_ref().map(|offer| offer.usage))
        });
        let mut best = on_distinct_machines(weighed, |(option, _)| option.view);
        best.truncate(criteria.needs.host_count());
        let grade = best.iter().map(|(_, (_, grade, _))| *grade).max()?;
        let chosen = ChosenHosts {
            room: best.iter().map(|(_, (room, ..))| *room).max()?,
            grade: grade.across_hosts(model.is_none() && criteria.needs.gpus > 0),
            model: model.map(String::from),
            hosts: best.into_iter().map(|(option, (.., offer))| (option.host, offer)).collect(),
        };
        (chosen.hosts.len() == criteria.needs.host_count()).then_some(chosen)
    };
    let cards = options.iter().flat_map(|option| &option.view.cards).filter(|_| criteria.needs.gpus > 0);
    let models = BTreeSet::from_iter(cards.map(|card| Some(card.gpu.model())));
    models.into_iter().chain([None]).filter_map(with_model).min_by_key(|chosen| (chosen.room, chosen.grade))
}

/// The hosts, less each that shows a card of an earlier one, and so is another name for the same machine.
pub fn on_distinct_machines<'a, T>(
    hosts: impl IntoIterator<Item = T>,
    view_of: impl Fn(&T) -> &'a HostView,
) -> Vec<T> {
    let mut seen = BTreeSet::new();
    let is_new = |host: &T| {
        let readable = view_of(host).cards.iter().filter(|card| card.gpu.fault.is_none());
        readable.filter(|card| !seen.insert(&card.gpu.uuid)).count() == 0
    };
    hosts.into_iter().filter(is_new).collect()
}

impl HostView {
    /// The host with only its cards of this model, or for `None` with all.
    pub fn of_model(&self, model: Option<&str>) -> Cow<'_, HostView> {
        let Some(model) = model else { return Cow::Borrowed(self) };
        let cards = self.cards.iter().filter(|card| card.gpu.model() == model).cloned().collect();
        Cow::Owned(HostView { cards, ..self.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{card, held};
    use crate::{Asker, Card, Needs, Rules};

    /// A host with a card of 48 GB for each of these models. One in capitals has a job on it.
    fn host(name: &str, models: &str) -> HostView {
        let card = |(index, model): (u32, char)| {
            let mut card = Card { hold: model.is_uppercase().then(|| held("bob")), ..card(index, 48_000) };
            (card.gpu.uuid, card.gpu.name) = (format!("{name}{index}"), Some(model.to_lowercase().collect()));
            card
        };
        HostView { cards: (0..).zip(models.chars()).map(card).collect(), ..HostView::default() }
    }

    fn two_of(views: &[HostView]) -> Option<(Vec<usize>, Option<String>, bool)> {
        let (needs, rules) = (Needs { nodes: Some(2), ..Needs::default() }, Rules::default());
        let criteria = Criteria::new(&needs, &rules).by(Asker { user: "alice", now: 0, time_limit: None });
        let options = Vec::from_iter(views.iter().enumerate().map(|(host, view)| HostOption {
            host,
            view,
            soonest: Room::Free,
        }));
        let chosen = best_hosts(&options, criteria)?;
        Some((chosen.hosts.iter().map(|(host, _)| *host).collect(), chosen.model, chosen.room == Room::Free))
    }

    #[test]
    fn one_model_is_preferred_but_not_waited_for() {
        assert_eq!(
            two_of(&[host("a", "x"), host("b", "zy"), host("c", "y")]),
            Some((vec![1, 2], Some("y".into()), true))
        );
        assert_eq!(two_of(&[host("a", "x"), host("b", "y"), host("c", "Y")]), Some((vec![0, 1], None, true)));
        assert_eq!(two_of(&[host("a", "x"), host("b", "X")]), Some((vec![0, 1], Some("x".into()), false)));
    }

    #[test]
    fn two_names_for_one_machine_are_one_host() {
        assert_eq!(two_of(&[host("a", "xx"), host("a", "xx")]), None);
        assert_eq!(
            two_of(&[host("a", "x"), host("a", "x"), host("b", "x")]).map(|it| it.0),
            Some(vec![0, 2])
        );
    }
}
