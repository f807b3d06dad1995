//! The order of the queue: its rules by example, and what holds for any queue.
#![allow(clippy::unwrap_used)]

mod week;

use std::collections::BTreeSet;
use std::time::Duration;

use gpudibs_policy::*;
use proptest::prelude::{ProptestConfig, Strategy as _, prop, prop_assert, prop_assert_eq, proptest};
use proptest::test_runner::RngSeed;

const MINUTE: i64 = 60_000_000;

/// `.` is a free card, `x` one in use outside gpudibs, `j` one with a job that has no time limit, and
/// a digit one with a job that has that many times ten minutes left.
fn host(picture: &str) -> HostView {
    let card = |(index, mark): (u32, char)| {
        let mut gpu =
            Gpu { index, uuid: format!("GPU-{index}"), memory_total_mb: Some(24_000), ..Gpu::default() }
                .emptied();
        gpu.process_count = Some((mark == 'x').into());
        let ends_by = mark.to_digit(10).map(|tens| i64::from(tens) * 10 * MINUTE);
        let hold = mark.is_alphanumeric().then(|| Hold::Job {
            job_id: "running".into(),
            user: "someone".into(),
            ends_by,
        });
        Card { gpu, hold: hold.filter(|_| mark != 'x'), ..Card::default() }
    };
    HostView { cards: (0..).zip(picture.chars()).map(card).collect(), free_cores: 1, ..HostView::default() }
}

#[derive(Clone, Debug)]
struct User {
    holds: u32,
    last_start: i64,
    jobs: Vec<(Needs, Option<Duration>)>,
}

fn user(holds: u32, last_start: i64, sizes: &[u32]) -> User {
    User {
        holds,
        last_start,
        jobs: sizes.iter().map(|&gpus| (Needs { gpus, ..Needs::default() }, None)).collect(),
    }
}

fn contenders(users: &[User]) -> Vec<Contender<'_>> {
    let named = users.iter().zip(["a", "b", "c", "d"]);
    named
        .map(|(user, name)| {
            let jobs = user.jobs.iter().enumerate().map(|(key, (needs, time_limit))| Waiting {
                waited: Duration::ZERO,
                key,
                needs,
                time_limit: *time_limit,
            });
            Contender {
                user: name,
                holds: user.holds,
                borrows: 0,
                last_start: user.last_start,
                jobs: Some(jobs.collect()),
            }
        })
        .collect()
}

fn plan_of(
    view: &HostView,
    contenders: &[Contender],
    gpus_per_user: Option<u32>,
    reservation: Option<Reservation>,
) -> Plan {
    let state = HostState {
        host: "here",
        view,
        rules: &Rules::default(),
        now: 0,
        grace: Duration::from_secs(60),
        gpus_per_user,
        reservation,
    };
    plan(state, contenders, |_, _| true, |_, _, _, _| gpudibs_policy::Part::NoHosts)
}

fn names(turns: impl IntoIterator<Item = Turn>) -> String {
    turns
        .into_iter()
        .map(|turn| format!("{}{}", ["a", "b", "c", "d"][turn.user], turn.key))
        .collect::<Vec<_>>()
        .join(" ")
}

fn started(plan: &Plan) -> String {
    names(plan.starts.iter().map(|(turn, _)| *turn))
}

fn starts(picture: &str, users: &[User]) -> String {
    started(&plan_of(&host(picture), &contenders(users), None, None))
}

#[test]
fn whoever_holds_fewer_goes_first_and_on_a_tie_whoever_started_longer_ago() {
    let users = [user(2, 1, &[1, 1]), user(0, 9, &[1, 1, 1])];
    assert_eq!(starts("....", &users), "b0 b1 a0 b2");
    assert_eq!(names(line(&contenders(&users), true)), "b0 b1 a0 b2 a1");
    assert_eq!(starts(".", &[user(0, 9, &[1]), user(0, 1, &[1])]), "b0");
}

#[test]
fn a_large_job_keeps_freed_cards_until_it_fits() {
    let users = [user(0, 0, &[4, 1]), user(2, 0, &[1])];
    assert_eq!(starts("..jj", &users), "");
    assert_eq!(starts(".....", &users), "a0 b0");
}

#[test]
fn a_job_that_cannot_run_blocks_no_other() {
    assert_eq!(starts("..xj", &[user(0, 0, &[4, 1])]), "a1");
    assert_eq!(starts("..", &[user(0, 0, &[4, 1])]), "a1");
    let mut picky = user(0, 0, &[1, 1, 1]);
    picky.jobs[0].0.gpu_ids = vec![0];
    picky.jobs[1].0.hosts = vec!["elsewhere".into()];
    assert_eq!(starts("j.", &[picky]), "a2");
    let at_limit = [user(3, 0, &[2]), user(3, 5, &[1])];
    assert_eq!(started(&plan_of(&host(".j"), &contenders(&at_limit), Some(4), None)), "b0");
}

#[test]
fn under_a_limit_a_large_job_keeps_its_users_share_from_smaller_ones() {
    let limited = |picture, holds| {
        started(&plan_of(&host(picture), &contenders(&[user(holds, 0, &[2, 1])]), Some(2), None))
    };
    assert_eq!(
        (limited("j...", 1), limited("....", 0), limited(".", 1)),
        ("".into(), "a0".into(), "a1".into())
    );
}

#[test]
fn kept_cards_go_only_to_a_job_that_is_sure_to_end_first() {
    let with_limit = |minutes: u64| {
        let mut user = user(0, 0, &[3, 1]);
        user.jobs[1].1 = Some(Duration::from_secs(minutes * 60));
        [user]
    };
    // The large job fits once the second of the running jobs is over, in 30 minutes.
    assert_eq!(starts(".139", &with_limit(29)), "a1");
    assert_eq!(starts(".139", &with_limit(30)), "");
    assert_eq!(starts(".1jj", &with_limit(1)), "");
}

#[test]
fn a_user_who_is_ahead_passes_a_keep_once() {
    let reservation = plan_of(&host(".jjj"), &contenders(&[user(5, 7, &[4])]), None, None).reservation;
    assert_eq!(reservation, Some(Reservation { turn: Turn { user: 0, key: 0 }, since: 7 }));
    let with_rival = |picture, last_start| {
        started(&plan_of(
            &host(picture),
            &contenders(&[user(5, 7, &[4]), user(0, last_start, &[1, 1])]),
            None,
            reservation,
        ))
    };
    assert_eq!(with_rival("..jj", 0), "b0");
    assert_eq!(with_rival("..jj", 8), "");
    assert_eq!(with_rival("....", 8), "a0");
}

#[test]
fn a_job_fits_when_enough_jobs_have_reached_their_limits_or_run_as_long_again() {
    let (needs, rules) = (Needs { gpus: 3, ..Needs::default() }, Rules::default());
    let minutes = |picture| {
        let mut view = host(picture);
        view.cards.iter_mut().for_each(|card| card.taken_at = Some(-45 * MINUTE));
        fits_in(&view, Criteria::new(&needs, &rules), 0).map(|wait| wait.as_secs() / 60)
    };
    assert_eq!(["...9", ".912", "..9j", "..xx"].map(minutes), [Some(0), Some(20), Some(45), None]);
}

#[test]
fn each_move_of_a_reservation_takes_a_larger_gain() {
    let hours = |count: u64| Duration::from_secs(count * 3600);
    assert_eq!([0, 1, 2].map(|moves| is_worth_moving(hours(4), hours(10), moves)), [true, true, false]);
    assert!(
        !is_worth_moving(hours(9), hours(10), 0)
            && !is_worth_moving(Duration::ZERO, Duration::from_secs(2), 0)
    );
}

#[test]
fn jobs_without_a_gpu_do_not_wait_behind_the_others() {
    assert_eq!(starts("j", &[user(1, 0, &[1, 0, 0])]), "a1");
}

fn any_users() -> impl proptest::strategy::Strategy<Value = Vec<User>> {
    let job = (0..5u32, prop::option::of(1..100u64)).prop_map(|(gpus, minutes)| {
        (Needs { gpus, ..Needs::default() }, minutes.map(|m| Duration::from_secs(m * 60)))
    });
    let user = (0..6u32, 0..4i64, prop::collection::vec(job, 0..6))
        .prop_map(|(holds, last_start, jobs)| User { holds, last_start, jobs });
    prop::collection::vec(user, 1..5)
}

fn any_host() -> impl proptest::strategy::Strategy<Value = HostView> {
    prop::collection::vec(prop::sample::select(vec!['.', '.', '.', 'x', 'j', '2', '8']), 1..9)
        .prop_map(|marks| host(&String::from_iter(marks)))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_plan_gives_each_job_and_each_free_card_at_most_once_within_the_limit(view in any_host(), users in any_users(), limit in prop::option::of(1..8u32)) {
        let plan = plan_of(&view, &contenders(&users), limit, None);
        let (mut cards, mut jobs) = (BTreeSet::new(), BTreeSet::new());
        let mut holds: Vec<u32> = users.iter().map(|user| user.holds).collect();
        for (turn, gpus) in &plan.starts {
            prop_assert!(jobs.insert((turn.user, turn.key)));
            prop_assert_eq!(gpus.len(), users[turn.user].jobs[turn.key].0.gpus as usize);
            for gpu in gpus {
                prop_assert!(cards.insert(gpu.index) && view.cards[gpu.index as usize].hold.is_none() && gpu.process_count == Some(0));
                holds[turn.user] += 1;
                prop_assert!(limit.is_none_or(|limit| holds[turn.user] <= limit));
            }
        }
    }

    #[test]
    fn a_card_stays_idle_beside_a_job_that_fits_only_if_it_is_kept(view in any_host(), users in any_users()) {
        let plan = plan_of(&view, &contenders(&users), None, None);
        let free = view.cards.iter().filter(|card| card.hold.is_none() && card.is_idle()).count();
        let left = free - plan.starts.iter().map(|(_, gpus)| gpus.len()).sum::<usize>();
        let waits = |turn: &Turn| plan.starts.iter().all(|(started, _)| started != turn);
        let fits = line(&contenders(&users), true).iter().any(|turn| waits(turn) && users[turn.user].jobs[turn.key].0.gpus as usize <= left);
        prop_assert!(!fits || plan.reservation.is_some());
    }

    #[test]
    fn reading_jobs_only_when_the_plan_asks_for_them_gives_the_same_starts(view in any_host(), users in any_users()) {
        let all = contenders(&users);
        let mut some = Vec::from_iter(all.iter().map(|contender| Contender { jobs: None, ..contender.clone() }));
        while let Some(user) = plan_of(&view, &some, None, None).unread {
            some[user] = all[user].clone();
        }
        prop_assert_eq!(plan_of(&view, &some, None, None).starts, plan_of(&view, &all, None, None).starts);
    }

    #[test]
    fn runners_agree_however_they_list_the_users(view in any_host(), users in any_users()) {
        let by_name = |contenders: &[Contender]| -> Vec<_> {
            plan_of(&view, contenders, None, None).starts.into_iter().map(|(turn, gpus)| (contenders[turn.user].user.to_owned(), turn.key, gpus)).collect()
        };
        let mut listed = contenders(&users);
        let forwards = by_name(&listed);
        listed.reverse();
        prop_assert_eq!(forwards, by_name(&listed));
    }

    #[test]
    fn the_line_has_every_job_once_and_keeps_each_users_own_order(users in any_users()) {
        let line = line(&contenders(&users), true);
        for (at, user) in users.iter().enumerate() {
            let keys: Vec<usize> = line.iter().filter(|turn| turn.user == at).map(|turn| turn.key).collect();
            prop_assert_eq!(keys, (0..user.jobs.len()).filter(|&key| user.jobs[key].0.gpus > 0).collect::<Vec<_>>());
        }
    }
}
