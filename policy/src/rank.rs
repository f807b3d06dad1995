//! Which free cards are best, on one host and between hosts.

use crate::{Card, Criteria, Gpu, HostView, Strategy};

/// How good an offer is, coarsely; less is better. Any offer of the best grade is a right answer,
/// which is what lets a launcher stop asking.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grade {
    /// Where the strategy puts the host.
    host: u64,
    /// The tier, or under `fit` the size, of the worst card.
    size: u64,
    not_idle: bool,
}

/// The best that one host can do for a job.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub grade: Grade,
    /// Processes, memory in use and utilisation: breaks ties within a grade.
    pub usage: [u64; 3],
    /// In index order.
    pub gpus: Vec<Gpu>,
}

/// The best cards that are free on this host, if there are enough.
pub fn best_offer(view: &HostView, criteria: Criteria) -> Option<Offer> {
    let wanted = criteria.needs.gpus as usize;
    if wanted == 0 {
        let usage = [u64::MAX - u64::from(view.free_cores), 0, 0];
        return (view.free_cores > 0).then(|| Offer { grade: Grade::default(), usage, gpus: Vec::new() });
    }
    let mut free: Vec<&Card> = view.cards.iter().filter(|card| card.obstacle(criteria).is_none()).collect();
    let spare = free.len().checked_sub(wanted)? as u64;
    free.sort_by_key(|card| (size(card, criteria), !card.is_idle(), usage(card), card.gpu.index));
    free.truncate(wanted);

    let grade = Grade {
        host: match criteria.strategy() {
            Strategy::Capacity | Strategy::Fit => 0,
            Strategy::Pack => spare,
            Strategy::Spread => u64::MAX - spare,
        },
        size: free.iter().map(|card| size(card, criteria)).max()?,
        not_idle: free.iter().any(|card| !card.is_idle()),
    };
    let usage = free.iter().map(|card| usage(card)).max()?;
    free.sort_by_key(|card| card.gpu.index);
    Some(Offer { grade, usage, gpus: free.into_iter().map(|card| card.gpu.clone()).collect() })
}

/// The best grade that a host could offer, given its cards and locks but not what else runs there.
pub fn best_hope(view: &HostView, criteria: Criteria) -> Option<Grade> {
    let emptied = |card: &Card| Card { gpu: card.gpu.emptied(), ..card.clone() };
    let empty = HostView { cards: view.cards.iter().map(emptied).collect(), free_cores: 1, machine: None };
    let grade = best_offer(&empty, criteria)?.grade;
    // Use outside gpudibs can only make a host fuller, which `pack` prefers.
    Some(if criteria.strategy() == Strategy::Pack { Grade { host: 0, ..grade } } else { grade })
}

fn size(card: &Card, criteria: Criteria) -> u64 {
    match criteria.strategy() {
        Strategy::Fit => card.gpu.memory_total_mb.unwrap_or(u64::MAX),
        _ => criteria.tier(&card.gpu),
    }
}

fn usage(card: &Card) -> [u64; 3] {
    if card.is_idle() {
        return [0; 3];
    }
    [card.gpu.compute_processes(), card.gpu.memory_used_mb.unwrap_or(0), card.load()]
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
        let criteria = Criteria { needs: &needs, rules: &Rules::default() };
        let offers =
            hosts.iter().enumerate().filter_map(|(at, view)| Some((at, best_offer(view, criteria)?)));
        let (at, offer) = offers.min_by_key(|(_, offer)| (offer.grade, offer.usage))?;
        Some((at, offer.gpus.iter().map(|gpu| gpu.index).collect()))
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
            let criteria = Criteria { needs: &needs, rules: &Rules::default() };
            let is_free = |index: u32| view.cards[index as usize].obstacle(criteria).is_none();
            let free = view.cards.iter().filter(|card| is_free(card.gpu.index)).count();

            let offer = best_offer(&view, criteria);
            prop_assert_eq!(offer.is_some(), free >= gpus as usize);
            if let Some(offer) = offer {
                prop_assert_eq!(offer.gpus.len(), gpus as usize);
                prop_assert!(offer.gpus.iter().all(|gpu| is_free(gpu.index)));
                prop_assert!(best_hope(&view, criteria).is_some_and(|hope| hope <= offer.grade));
            }
        }
    }
}
