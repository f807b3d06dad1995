//! Which pre-emptible jobs give way, against a search of all their subsets.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::time::Duration;

use gpudibs_policy::*;
use proptest::prelude::{ProptestConfig, prop, prop_assert, prop_assert_eq, proptest};
use proptest::test_runner::RngSeed;

/// A job on a host: its cards, how long it has run, and whether it is pre-emptible.
type Running = (u32, i64, bool);

fn host(free: u32, running: &[Running]) -> HostView {
    let mut view = HostView::default();
    let mut add_card = |job_id: Option<String>| {
        let index = view.cards.len() as u32;
        let gpu =
            Gpu { index, uuid: format!("GPU-{index}"), memory_total_mb: Some(24_000), ..Gpu::default() };
        let hold = job_id.map(|job_id| Hold::Job { job_id, user: "someone".into(), ends_by: None });
        view.cards.push(Card { gpu: gpu.emptied(), hold, ..Card::default() });
        gpu.uuid
    };
    (0..free).for_each(|_| drop(add_card(None)));
    let jobs = running.iter().enumerate().filter_map(|(at, &(cards, run, is_preemptible))| {
        let gpu_uuids = (0..cards).map(|_| add_card(Some(at.to_string()))).collect();
        let (token, job_id) = (at.to_string(), at.to_string());
        is_preemptible.then(|| PreemptibleJob {
            token,
            job_id,
            gpu_uuids,
            started_at: -run,
            ..PreemptibleJob::default()
        })
    });
    let preemptible = jobs.collect();
    HostView { preemptible, ..view }
}

fn victims(free: u32, running: &[Running], gpus: u32) -> Option<Vec<String>> {
    let (needs, rules) = (Needs { gpus, ..Needs::default() }, Rules::default());
    let preemption = best_preemption(&host(free, running), Criteria::new(&needs, &rules), 0)?;
    Some(
        BTreeSet::from_iter(preemption.victims.into_iter().map(|victim| victim.job_id)).into_iter().collect(),
    )
}

fn plan_of(view: &HostView, jobs: &[Needs]) -> Plan {
    let waiting = |(key, needs)| Waiting { key, needs, time_limit: None, waited: Duration::ZERO };
    let jobs = Some(jobs.iter().enumerate().map(waiting).collect());
    let (rules, grace) = (&Rules::default(), Duration::ZERO);
    let state =
        HostState { host: "here", view, rules, now: 0, grace, gpus_per_user: None, reservation: None };
    plan(
        state,
        &[Contender { user: "a", holds: 0, borrows: 0, last_start: 0, jobs }],
        |_, _| true,
        |_, _, _, _| gpudibs_policy::Part::NoHosts,
    )
}

#[test]
fn the_fewest_cards_go_and_then_those_that_have_run_the_shortest() {
    assert_eq!(victims(0, &[(2, 1, true), (1, 9, true), (1, 5, true)], 1).unwrap(), ["2"]);
    assert_eq!(victims(0, &[(3, 9, true), (2, 1, true), (2, 1, true)], 3).unwrap(), ["0"]);
    assert_eq!(victims(1, &[(1, 9, true), (1, 1, false)], 2).unwrap(), ["0"]);
    assert_eq!(victims(1, &[(1, 9, true), (1, 1, false)], 3), None);
}

#[test]
fn one_victim_serves_as_many_jobs_as_it_has_cards() {
    let plan = plan_of(&host(0, &[(2, 1, true), (2, 9, true)]), &[Needs::default(), Needs::default()]);
    let tokens = plan.preemptions.iter().flat_map(|(_, it)| &it.victims).map(|victim| victim.token.as_str());
    assert_eq!(Vec::from_iter(tokens), ["0", "0"]);
}

#[test]
fn a_small_job_does_not_take_borrowed_cards_that_are_kept_for_a_large_one() {
    let plan = plan_of(
        &host(0, &[(1, 1, false), (2, 1, true)]),
        &[Needs { gpus: 3, ..Needs::default() }, Needs::default()],
    );
    assert!(plan.preemptions.is_empty() && plan.reservation.is_some());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn victims_are_chosen_whenever_they_suffice_and_have_the_fewest_cards_that_do(
        free in 0..3u32,
        running in prop::collection::vec((1..5u32, 1..100i64, prop::bool::weighted(0.8)), 0..5),
        gpus in 1..9u32,
    ) {
        let cards_of = |subset: u32| {
            let chosen = running.iter().enumerate().filter(|(at, job)| subset >> at & 1 == 1 && job.2);
            chosen.map(|(_, job)| job.0).sum::<u32>()
        };
        let fewest = (0..1 << running.len()).map(cards_of).filter(|cards| free + cards >= gpus).min();
        let chosen = victims(free, &running, gpus).map(|ids| ids.iter().map(|id| running[id.parse::<usize>().unwrap()].0).sum());
        prop_assert_eq!(chosen, fewest.filter(|&cards| cards > 0));
    }

    #[test]
    fn a_plan_gives_no_card_twice_and_preemptible_jobs_change_nothing_for_the_others(
        free in 0..4u32,
        running in prop::collection::vec((1..4u32, 1..100i64, prop::bool::ANY), 0..4),
        jobs in prop::collection::vec((1..4u32, prop::bool::ANY), 0..6),
    ) {
        let view = host(free, &running);
        let all = Vec::from_iter(jobs.iter().map(|&(gpus, preemptible)| Needs { gpus, preemptible, ..Needs::default() }));
        let placed = |jobs: &[Needs]| {
            let Plan { starts, preemptions, .. } = plan_of(&view, jobs);
            let starts = starts.into_iter().map(|(turn, gpus)| (jobs[turn.key].preemptible, false, gpus));
            Vec::from_iter(starts.chain(preemptions.into_iter().map(|(turn, it)| (jobs[turn.key].preemptible, true, it.gpus))))
        };
        let (mut with, mut cards) = (placed(&all), BTreeSet::new());
        for (is_preemptible, has_victims, gpus) in &with {
            prop_assert!(!(*is_preemptible && *has_victims) && gpus.iter().all(|gpu| cards.insert(gpu.index)));
        }
        with.retain(|(is_preemptible, ..)| !is_preemptible);
        prop_assert_eq!(with, placed(&Vec::from_iter(all.iter().filter(|needs| !needs.preemptible).cloned())));
    }
}
