//! Which free cards are best, on one host and between hosts.

use std::cmp::Reverse;

use crate::{Card, Criteria, Gpu, HostView, Strategy, Suspicion};

/// How good an offer is, coarsely; less is better. Any offer of the best grade is a right answer,
/// which is what lets a launcher stop asking.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grade {
    /// The place that the pool's allocator gives the offer, which outranks all other fields.
    place: u32,
    /// A card that the user has booked, and then one that is shared already, goes before an ordinary one.
    tie: (Reverse<bool>, Reverse<bool>),
    /// An earlier attempt has failed on the card, or many other jobs have.
    has_failed: bool,
    /// Where the strategy puts the host.
    host: u64,
    /// The tier, or under `fit` the size, of the worst card.
    size: u64,
    /// An earlier attempt has failed on the host.
    host_has_failed: bool,
    mixes_models: bool,
    is_suspect: bool,
    not_idle: bool,
    /// How much the cards have been used outside gpudibs lately, from 0 to 2.
    unrest: u8,
}

impl Grade {
    /// Worse than any offer's.
    pub fn worst() -> Grade {
        Grade { place: u32::MAX, ..Grade::default() }
    }

    /// This grade for cards of several hosts, which are of several models if `mixes_models`. One model matters more
    /// there than keeping off a host on which an attempt has failed, since a job has few sets of hosts to choose from.
    pub(crate) fn across_hosts(self, mixes_models: bool) -> Grade {
        let mixes_models = self.mixes_models || mixes_models;
        Grade { mixes_models, host_has_failed: self.host_has_failed || mixes_models, ..self }
    }
}

/// The best that one host can do for a job.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub grade: Grade,
    /// Breaks ties within a grade: the way between its cards, then their `usage`.
    pub usage: (u64, [u64; 4]),
    /// In index order.
    pub gpus: Vec<Gpu>,
}

/// The best cards that are free on this host, if there are enough.
pub fn best_offer(view: &HostView, criteria: Criteria) -> Option<Offer> {
    let wanted = criteria.needs.gpus as usize;
    if view.lack(criteria).is_some() {
        return None;
    } else if wanted == 0 {
        let usage = (u64::MAX - u64::from(view.free_cores), [0; 4]);
        return (view.cores_to_give() > 0).then(|| Offer {
            grade: Grade::default(),
            usage,
            gpus: Vec::new(),
        });
    }
    let free: Vec<&Card> = view.cards.iter().filter(|card| card.obstacle(criteria).is_none()).collect();
    let host = standing(free.len().checked_sub(wanted)?, criteria);
    let class =
        |card: &Card| Grade { is_suspect: false, not_idle: false, unrest: 0, ..grade(card, criteria) };
    let cards = best_set(free, wanted, class, |card| (grade(card, criteria), usage(card, criteria)))?;
    let grades = || cards.iter().map(|card| grade(card, criteria));
    let grade = Grade {
        host,
        has_failed: grades().any(|grade| grade.has_failed),
        host_has_failed: view.cards.iter().any(|card| has_failed(card, criteria)),
        size: grades().map(|grade| grade.size).max()?,
        mixes_models: mixes_models(&cards),
        is_suspect: grades().any(|grade| grade.is_suspect),
        not_idle: grades().any(|grade| grade.not_idle),
        unrest: grades().map(|grade| grade.unrest).max()?,
        ..grades().max()?
    };
    let usage = (longest_way(&cards), cards.iter().map(|card| usage(card, criteria)).max()?);
    Some(Offer { grade, usage, gpus: cards.into_iter().map(|card| card.gpu.clone()).collect() })
}

/// Orders single cards of any hosts as their offers would be ordered; less is better.
pub fn card_rank(view: &HostView, card: &Card, criteria: Criteria) -> impl Ord + use<> {
    let free = view.cards.iter().filter(|card| card.obstacle(criteria).is_none()).count();
    let host = standing(free.saturating_sub(criteria.needs.gpus as usize), criteria);
    (Grade { host, ..grade(card, criteria) }, usage(card, criteria))
}

/// Cards of one vendor, and of the best `class`. Within that: of one model, then close together, then best by `detail`.
pub(crate) fn best_set<C: Ord, D: Ord>(
    cards: Vec<&Card>,
    wanted: usize,
    class: impl Fn(&Card) -> C,
    detail: impl Fn(&Card) -> D,
) -> Option<Vec<&Card>> {
    if wanted == 1 {
        return Some(vec![cards.into_iter().min_by_key(|card| (class(card), detail(card), card.gpu.index))?]);
    }
    let around = |first: &Card| {
        let mut set = cards.clone();
        set.retain(|card| card.gpu.vendor == first.gpu.vendor);
        set.sort_by_cached_key(|card| {
            let kinship = (card.gpu.name != first.gpu.name, !card.is_idle(), card.gpu.distance(&first.gpu));
            (class(card).max(class(first)), kinship, detail(card), card.gpu.index)
        });
        set.truncate(wanted);
        set.sort_by_key(|card| card.gpu.index);
        set
    };
    let sets = cards.iter().map(|first| around(first)).filter(|set| set.len() == wanted);
    sets.min_by_key(|set| {
        let mut classes: Vec<C> = set.iter().map(|card| class(card)).collect();
        classes.sort_by(|a, b| b.cmp(a));
        let (worst, is_busy) = (classes.remove(0), set.iter().any(|card| !card.is_idle()));
        (
            worst,
            mixes_models(set),
            classes,
            is_busy,
            longest_way(set),
            set.iter().map(|card| detail(card)).max(),
        )
    })
}

/// The best grade that a host could offer, given its cards and locks but not what else runs there.
pub fn best_possible_grade(view: &HostView, criteria: Criteria) -> Option<Grade> {
    let emptied = |card: &Card| Card { gpu: card.gpu.emptied(), ..card.clone() };
    let empty = HostView {
        cards: view.cards.iter().map(emptied).collect(),
        free_cores: 1,
        resources: view.resources,
        arch: view.arch,
        ..HostView::default()
    };
    let grade = best_offer(&empty, criteria)?.grade;
    // Use outside gpudibs can only make a host fuller, which `pack` prefers.
    Some(if criteria.strategy() == Strategy::Pack { Grade { host: 0, ..grade } } else { grade })
}

fn grade(card: &Card, criteria: Criteria) -> Grade {
    let is_booked = criteria.asker.is_some_and(|asker| card.is_booked_for(asker));
    let is_shared = !card.sharers.is_empty();
    Grade {
        place: card.place,
        tie: (Reverse(is_booked), Reverse(is_shared)),
        has_failed: has_failed(card, criteria) || card.suspicion == Suspicion::Strong,
        size: size(card, criteria),
        is_suspect: card.suspicion > Suspicion::None,
        not_idle: !is_shared && !card.is_idle(),
        unrest: card.advice.map_or(0, |advice| u8::from(advice.score < 99) + u8::from(advice.score < 85)),
        ..Grade::default()
    }
}

fn has_failed(card: &Card, criteria: Criteria) -> bool {
    criteria.needs.failed_on.contains(&card.gpu.uuid)
}

/// The strategy's rank for a host that would have `spare` free cards left; less is better.
fn standing(spare: usize, criteria: Criteria) -> u64 {
    match criteria.strategy() {
        Strategy::Capacity | Strategy::Fit => 0,
        Strategy::Pack => spare as u64,
        Strategy::Spread => u64::MAX - spare as u64,
    }
}

fn mixes_models(cards: &[&Card]) -> bool {
    cards.windows(2).any(|pair| pair[0].gpu.name != pair[1].gpu.name)
}

fn longest_way(cards: &[&Card]) -> u64 {
    cards.iter().flat_map(|a| cards.iter().map(|b| a.gpu.distance(&b.gpu))).max().unwrap_or(0)
}

pub(crate) fn size(card: &Card, criteria: Criteria) -> u64 {
    match criteria.strategy() {
        _ if criteria.needs.outgrown_mb.is_some() => u64::MAX - card.gpu.memory_total_mb.unwrap_or(0),
        Strategy::Fit => card.gpu.memory_total_mb.unwrap_or(u64::MAX),
        _ => criteria.tier(&card.gpu),
    }
}

/// Processes, memory in use, load, and the lack of quiet. Of shared cards, the fullest goes first.
fn usage(card: &Card, criteria: Criteria) -> [u64; 4] {
    let unrest = card.advice.map_or(0, |advice| 100u8.saturating_sub(advice.score).into());
    match card {
        _ if !card.sharers.is_empty() => [0, card.room(criteria).0, 0, unrest],
        _ if card.is_idle() => [0, 0, 0, unrest],
        Card { gpu, .. } => [gpu.compute_processes(), gpu.memory_used_mb.unwrap_or(0), card.load(), unrest],
    }
}

/// Which host has the best cards for a job, and which cards those are. Of equally good hosts, the first is taken.
pub fn best_host<'a, Host>(
    hosts: impl IntoIterator<Item = (Host, &'a HostView)>,
    criteria: Criteria,
) -> Option<(Host, Offer)> {
    let offers = hosts.into_iter().filter_map(|(host, view)| Some((host, best_offer(view, criteria)?)));
    offers.min_by_key(|(_, offer)| (offer.grade, offer.usage))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::{ProptestConfig, any, prop, prop_assert, prop_assert_eq, proptest};
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::samples::{held, host};
    use crate::{Needs, Rules};

    /// The position of the winning host, and the indices of its cards.
    fn choose(hosts: &[HostView], gpus: u32, strategy: Strategy) -> Option<(usize, Vec<u32>)> {
        let needs = Needs { gpus, strategy: Some(strategy), ..Needs::default() };
        let rules = Rules::default();
        let criteria = Criteria::new(&needs, &rules);
        let (at, offer) = best_host(hosts.iter().enumerate(), criteria)?;
        Some((at, offer.gpus.iter().map(|gpu| gpu.index).collect()))
    }

    #[test]
    fn each_strategy_has_its_best_host() {
        let hosts = [host(&[24_000; 2]), host(&[80_000]), host(&[11_000; 4]), host(&[24_000; 3])];
        for (gpus, strategy, best) in [
            (1, Strategy::Capacity, Some(1)),
            (2, Strategy::Capacity, Some(0)),
            (1, Strategy::Fit, Some(2)),
            (2, Strategy::Pack, Some(0)),
            (1, Strategy::Spread, Some(2)),
            (4, Strategy::Capacity, Some(2)),
            (5, Strategy::Capacity, None),
        ] {
            assert_eq!(choose(&hosts, gpus, strategy).map(|(at, _)| at), best, "{gpus} {strategy:?}");
        }
    }

    #[test]
    fn several_cards_are_of_one_model_and_joined_by_nvlink_or_else_near_on_the_bus() {
        let pair = |view: &HostView| {
            let offer =
                best_offer(view, Criteria::new(&Needs { gpus: 2, ..Needs::default() }, &Rules::default()));
            offer.unwrap().gpus.iter().map(|gpu| gpu.index).collect::<Vec<_>>()
        };
        let mut view = host(&[48_000; 5]);
        let paths = [
            "r0/a/0000:01:00.0",
            "r1/b/0000:02:00.0",
            "r1/c/d/0000:03:00.0",
            "r1/c/e/0000:09:00.0",
            "r0/f/g/0000:0a:00.0",
        ];
        view.cards.iter_mut().zip(paths).for_each(|(card, path)| card.gpu.pci_path = Some(path.into()));
        view.cards[1].gpu.pci_path = Some("r1/b/x/y/0000:02:00.0".into());
        assert_eq!(pair(&view), [2, 3]);
        view.cards[4].gpu.nvlinks = vec!["GPU-1".into()];
        assert_eq!(pair(&view), [1, 4]);
        view.cards[4].gpu.name = Some("another".into());
        view.cards[3].gpu.name = Some("a third".into());
        assert_eq!(pair(&view), [1, 2]);
    }

    #[test]
    fn each_strategy_picks_its_own_host() {
        let hosts = [host(&[24_000; 4]), host(&[48_000; 2]), host(&[12_000; 3]), host(&[24_000])];
        assert_eq!(choose(&hosts, 1, Strategy::Capacity), Some((1, vec![0])));
        assert_eq!(choose(&hosts, 1, Strategy::Fit), Some((2, vec![0])));
        assert_eq!(choose(&hosts, 1, Strategy::Pack), Some((3, vec![0])));
        assert_eq!(choose(&hosts, 1, Strategy::Spread), Some((0, vec![0])));
    }

    #[test]
    fn tier_comes_before_idleness_and_idleness_before_size() {
        let mut view = host(&[24_000, 80_000, 46_068]);
        view.cards[1].gpu.utilization_gpu = Some(5);
        assert_eq!(choose(&[view.clone()], 1, Strategy::Capacity), Some((0, vec![2])));
        view.cards[2].hold = Some(held("ana"));
        assert_eq!(choose(&[view], 1, Strategy::Capacity), Some((0, vec![1])));
    }

    #[test]
    fn several_gpus_come_from_one_host_and_count_as_their_worst() {
        let hosts = [host(&[80_000, 12_000]), host(&[24_000, 12_000, 24_000])];
        assert_eq!(choose(&hosts, 2, Strategy::Capacity), Some((1, vec![0, 2])));
        assert_eq!(choose(&hosts, 4, Strategy::Capacity), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn an_offer_holds_only_free_cards_and_never_beats_its_hope(
            cards in prop::collection::vec((6_000..90_000u64, 0..20u64, any::<bool>()), 0..9),
            gpus in 1..4u32,
            strategy in prop::sample::select(vec![Strategy::Capacity, Strategy::Fit, Strategy::Pack, Strategy::Spread]),
        ) {
            let mut view = host(&cards.iter().map(|card| card.0).collect::<Vec<_>>());
            for (card, (_, load, locked)) in view.cards.iter_mut().zip(cards) {
                card.gpu.utilization_gpu = Some(load);
                card.hold = locked.then(|| held("ana"));
            }
            let needs = Needs { gpus, strategy: Some(strategy), ..Needs::default() };
            let rules = Rules::default();
            let criteria = Criteria::new(&needs, &rules);
            let is_free = |index: u32| view.cards[index as usize].obstacle(criteria).is_none();
            let free = view.cards.iter().filter(|card| is_free(card.gpu.index)).count();

            let offer = best_offer(&view, criteria);
            prop_assert_eq!(offer.is_some(), free >= gpus as usize);
            if let Some(offer) = offer {
                prop_assert_eq!(offer.gpus.len(), gpus as usize);
                prop_assert!(offer.gpus.iter().all(|gpu| is_free(gpu.index)));
                prop_assert!(best_possible_grade(&view, criteria).is_some_and(|hope| hope <= offer.grade));
            }
        }
    }
}
