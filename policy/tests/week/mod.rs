//! A simulated week on 16 GPUs, under gpudibs's order and under two kinds of first-come order. Then the same week with
//! bookings and a limit for each user, with and without pre-emptible jobs.
//!
//! `cargo test -p gpudibs-policy week -- --nocapture` prints the tables.

use std::collections::BTreeSet;
use std::time::Duration;

use gpudibs_policy::*;
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::MINUTE;

const HOSTS: [&str; 4] = ["h0", "h1", "h2", "h3"];
const USERS: [&str; 5] = ["sweeps", "large", "casual 1", "casual 2", "casual 3"];
const HOUR: i64 = 60 * MINUTE;
const WEEK: i64 = 7 * 24 * HOUR;

/// The work that a job loses each time it gives way: its save, its start-up, and loading its checkpoint.
const LOST: i64 = 5 * MINUTE;
const GPUS_PER_USER: u32 = 8;

struct Job {
    user: usize,
    needs: Needs,
    arrives: i64,
    lasts: i64,
    limit: Option<Duration>,
}

/// Each day: a sweep of 90 small jobs, 3 jobs of 4 GPUs, and 15 of 1 or 2 from casual users. Two jobs
/// in three have a time limit, of one and a half times their length.
fn workload() -> Vec<Job> {
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]);
    let mut jobs = Vec::new();
    for day in 0..7 {
        let sweep_at = random.random_range(9 * HOUR..18 * HOUR);
        for number in 0..108 {
            let (user, gpus, arrives, lasts) = match number {
                0..90 => (0, 1, sweep_at + number, random.random_range(HOUR..5 * HOUR)),
                90..93 => (1, 4, random.random_range(0..24 * HOUR), random.random_range(3 * HOUR..9 * HOUR)),
                _ => (
                    random.random_range(2..5),
                    random.random_range(1..3),
                    random.random_range(8 * HOUR..20 * HOUR),
                    random.random_range(10 * MINUTE..3 * HOUR),
                ),
            };
            let limit = random.random_ratio(2, 3).then(|| Duration::from_micros(lasts as u64 * 3 / 2));
            jobs.push(Job {
                user,
                needs: Needs { gpus, ..Needs::default() },
                arrives: day * 24 * HOUR + arrives,
                lasts,
                limit,
            });
        }
    }
    jobs.sort_by_key(|job| job.arrives);
    jobs
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Gpudibs,
    /// The same, with bookings and a limit for each user.
    WithLimits,
    /// Nobody passes the first job.
    FirstCome,
    /// The oldest job that fits.
    FirstFit,
}

struct Lab<'a> {
    jobs: &'a [Job],
    now: i64,
    order: Order,
    /// When each job last started, unless it has given way since.
    started: Vec<Option<i64>>,
    /// How long each job had yet to run then.
    left: Vec<i64>,
    /// The GPU time within the week in which jobs have done work that they keep.
    used: i64,
    preemptions: usize,
    /// For each host, the job on each card.
    cards: [[Option<usize>; 4]; 4],
    keeps: [Option<Reservation>; 4],
    /// How often each job's reservation has moved.
    moves: Vec<u32>,
}

impl Lab<'_> {
    fn waiting(&self) -> Vec<usize> {
        (0..self.jobs.len())
            .filter(|&job| self.jobs[job].arrives <= self.now && self.started[job].is_none())
            .collect()
    }

    fn end_of(&self, job: usize) -> i64 {
        self.started[job].unwrap() + self.left[job]
    }

    fn start(&mut self, job: usize, host: usize, cards: impl IntoIterator<Item = usize>) {
        self.started[job] = Some(self.now);
        cards.into_iter().for_each(|card| assert_eq!(self.cards[host][card].replace(job), None));
    }

    /// Takes a job off its cards, at its end or because it gives way.
    fn stop(&mut self, job: usize) {
        let started = self.started[job].unwrap();
        let is_done = self.end_of(job) <= self.now;
        let worked = if is_done { self.left[job] } else { (self.now - started - LOST).max(0) };
        self.used +=
            ((started + worked).min(WEEK) - started.min(WEEK)) * i64::from(self.jobs[job].needs.gpus);
        self.cards.as_flattened_mut().iter_mut().for_each(|card| _ = card.take_if(|on_it| *on_it == job));
        if !is_done {
            (self.started[job], self.left[job]) = (None, self.left[job] - worked);
            self.preemptions += 1;
        }
    }

    fn view(&self, host: usize) -> HostView {
        let mut view = crate::host("....");
        for (card, job) in view.cards.iter_mut().zip(self.cards[host]) {
            let ends_by = |job: usize| Some(self.started[job]? + self.jobs[job].limit?.as_micros() as i64);
            card.taken_at = job.and_then(|job| self.started[job]);
            card.hold = job.map(|job| Hold::Job {
                job_id: String::new(),
                user: String::new(),
                ends_by: ends_by(job),
            });
        }
        for job in BTreeSet::from_iter(self.cards[host].into_iter().flatten()) {
            let cards = view.cards.iter().zip(self.cards[host]).filter(|(_, on_it)| *on_it == Some(job));
            view.preemptible.extend(self.jobs[job].needs.preemptible.then(|| PreemptibleJob {
                token: job.to_string(),
                gpu_uuids: cards.map(|(card, _)| card.gpu.uuid.clone()).collect(),
                started_at: self.started[job].unwrap(),
                ..PreemptibleJob::default()
            }));
        }
        // On each day, each casual user in turn books the first host from 9 to 17.
        let bookings = (0..7).filter(|_| host == 0 && self.order == Order::WithLimits).map(|day| Booked {
            user: USERS[2 + day as usize % 3].into(),
            time: (day * 24 + 9) * HOUR..(day * 24 + 17) * HOUR,
            share_mb: None,
        });
        view.cards.iter_mut().for_each(|card| card.bookings = bookings.clone().collect());
        view
    }

    fn serve_in_order_of_arrival(&mut self, may_pass: bool) {
        for job in self.waiting() {
            let fits = |cards: &[Option<usize>; 4]| {
                cards.iter().filter(|card| card.is_none()).count() >= self.jobs[job].needs.gpus as usize
            };
            match self.cards.iter().position(fits) {
                Some(host) => {
                    let (cards, wanted) = (self.cards[host], self.jobs[job].needs.gpus as usize);
                    self.start(job, host, (0..4).filter(|&card| cards[card].is_none()).take(wanted));
                }
                None if may_pass => {}
                None => break,
            }
        }
    }

    /// Returns whether a job has given way, and so waits again.
    fn serve_as_runners_do(&mut self, host: usize) -> bool {
        let (jobs, waiting, rules) = (self.jobs, self.waiting(), Rules::default());
        let cards_of = |user, preemptible| {
            let running = self.cards.iter().flatten().flatten().map(|&job| &jobs[job]);
            running.filter(|job| (job.user, job.needs.preemptible) == (user, preemptible)).count() as u32
        };
        let contender = |(user, name): (usize, &'static str)| Contender {
            user: name,
            borrows: cards_of(user, true),
            holds: cards_of(user, false),
            last_start: jobs
                .iter()
                .zip(&self.started)
                .filter(|(job, _)| job.user == user && !job.needs.preemptible)
                .filter_map(|(_, at)| *at)
                .max()
                .unwrap_or(0),
            jobs: Some(
                waiting
                    .iter()
                    .filter(|&&key| jobs[key].user == user)
                    .map(|&key| Waiting {
                        waited: Duration::ZERO,
                        key,
                        needs: &jobs[key].needs,
                        time_limit: jobs[key].limit,
                    })
                    .collect(),
            ),
        };
        let contenders: Vec<_> = USERS.into_iter().enumerate().map(contender).collect();
        let views = [0, 1, 2, 3].map(|host| self.view(host));
        let state = HostState {
            host: HOSTS[host],
            view: &views[host],
            rules: &rules,
            now: self.now,
            grace: Duration::from_secs(35),
            gpus_per_user: (self.order == Order::WithLimits).then_some(GPUS_PER_USER),
            reservation: self.keeps[host],
        };
        let keeper_of =
            |turn| (0..4).find(|&at| at != host && self.keeps[at].is_some_and(|it| it.turn == turn));
        let plan = plan(
            state,
            &contenders,
            |turn, criteria: Criteria| {
                let fits = |at: usize| fits_in(&views[at], criteria, self.now);
                let there = keeper_of(turn).and_then(fits);
                fits(host).is_some_and(|here| {
                    there.is_none_or(|there| is_worth_moving(here, there, self.moves[turn.key]))
                })
            },
            |_, _, _, _| gpudibs_policy::Part::NoHosts,
        );
        if let Some((turn, at)) = plan.reservation.and_then(|it| Some((it.turn, keeper_of(it.turn)?))) {
            (self.keeps[at], self.moves[turn.key]) = (None, self.moves[turn.key] + 1);
        }
        self.keeps[host] = plan.reservation;
        let victims = plan.preemptions.iter().flat_map(|(_, preemption)| &preemption.victims);
        let victims = BTreeSet::from_iter(victims.map(|victim| victim.token.parse::<usize>().unwrap()));
        victims.iter().for_each(|&victim| self.stop(victim));
        for (turn, gpus) in
            plan.starts.into_iter().chain(plan.preemptions.into_iter().map(|(turn, it)| (turn, it.gpus)))
        {
            self.start(turn.key, host, gpus.iter().map(|gpu| gpu.index as usize));
        }
        !victims.is_empty()
    }
}

struct Figures {
    /// The share of the week's GPU time that was used, in percent.
    used: f64,
    /// The longest wait in hours: of a sweep's job, of a 4-GPU job, and of a casual user's. A job that gives way
    /// waits for all the time by which its end is later for it.
    longest: [f64; 3],
    /// The same for the mean.
    mean: [f64; 3],
    preemptions: usize,
}

fn simulate(jobs: &[Job], order: Order) -> Figures {
    let mut lab = Lab {
        jobs,
        order,
        now: 0,
        left: jobs.iter().map(|job| job.lasts).collect(),
        used: 0,
        preemptions: 0,
        started: vec![None; jobs.len()],
        moves: vec![0; jobs.len()],
        cards: Default::default(),
        keeps: Default::default(),
    };
    loop {
        let ends = lab.cards.iter().flatten().flatten().map(|&job| lab.end_of(job));
        let bookings_end = (0..7).map(|day| (day * 24 + 17) * HOUR).filter(|_| order == Order::WithLimits);
        let Some(next) = ends
            .chain(jobs.iter().map(|job| job.arrives))
            .chain(bookings_end)
            .filter(|&time| time > lab.now)
            .min()
        else {
            break;
        };
        lab.now = next;
        for job in BTreeSet::from_iter(lab.cards.into_iter().flatten().flatten()) {
            if lab.end_of(job) <= next {
                lab.stop(job);
            }
        }
        match order {
            Order::Gpudibs | Order::WithLimits => {
                while (0..4).filter(|&host| lab.serve_as_runners_do(host)).count() > 0 {}
            }
            _ => lab.serve_in_order_of_arrival(order == Order::FirstFit),
        }
    }

    let waits = [0, 1, 2].map(|kind| {
        let of_kind = jobs.iter().enumerate().filter(|(_, job)| job.user.min(2) == kind);
        Vec::from_iter(
            of_kind.map(|(at, job)| (lab.end_of(at) - job.lasts - job.arrives) as f64 / HOUR as f64),
        )
    });
    Figures {
        used: 100.0 * lab.used as f64 / (16 * WEEK) as f64,
        longest: waits.each_ref().map(|waits| waits.iter().copied().fold(0.0, f64::max)),
        mean: waits.each_ref().map(|waits| waits.iter().sum::<f64>() / waits.len() as f64),
        preemptions: lab.preemptions,
    }
}

fn print_table(title: &str, rows: &[(&str, &Figures)]) {
    println!(
        "| {title} | GPUs in use | a sweep's job | a 4-GPU job | a casual user's job |\n|---|---|---|---|---|"
    );
    for (name, figures) in rows {
        let waits =
            [0, 1, 2].map(|kind| format!("{:.1} h ({:.1})", figures.longest[kind], figures.mean[kind]));
        println!("| {name} | {:.1} % | {} |", figures.used, waits.join(" | "));
    }
}

#[test]
fn under_bookings_and_limits_a_preemptible_sweep_uses_the_idle_gpus_and_delays_nobody() {
    let mut jobs = workload();
    let without = simulate(&jobs, Order::WithLimits);
    jobs.iter_mut().for_each(|job| job.needs.preemptible = job.user == 0);
    let with = simulate(&jobs, Order::WithLimits);
    print_table("the sweeps are", &[("ordinary", &without), ("pre-emptible", &with)]);
    println!("Jobs gave way {} times.", with.preemptions);
    assert!(with.used > without.used + 10.0 && with.preemptions > 0);
    assert!((0..3).all(|kind| with.mean[kind] < without.mean[kind]));
}

#[test]
fn over_a_week_casual_users_and_large_jobs_wait_less_and_the_gpus_stay_in_use() {
    let jobs = workload();
    let [ours, first_come, first_fit] =
        [Order::Gpudibs, Order::FirstCome, Order::FirstFit].map(|order| simulate(&jobs, order));
    print_table(
        "order",
        &[("gpudibs", &ours), ("first come, no passing", &first_come), ("oldest job that fits", &first_fit)],
    );
    for other in [first_come, first_fit] {
        assert!(ours.longest[1] < other.longest[1] && ours.longest[2] < other.longest[2]);
        assert!(ours.used > other.used - 3.0);
    }
}
