//! A simulated week on 16 GPUs, under gpudibs's order and under two kinds of first-come order.
//!
//! `cargo test -p gpudibs-policy week -- --nocapture` prints the table.

use std::time::Duration;

use gpudibs_policy::*;
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::MINUTE;

const HOSTS: [&str; 4] = ["h0", "h1", "h2", "h3"];
const USERS: [&str; 5] = ["sweeps", "large", "casual 1", "casual 2", "casual 3"];
const HOUR: i64 = 60 * MINUTE;
const WEEK: i64 = 7 * 24 * HOUR;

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
    /// Nobody passes the first job.
    FirstCome,
    /// The oldest job that fits.
    FirstFit,
}

struct Lab<'a> {
    jobs: &'a [Job],
    now: i64,
    started: Vec<Option<i64>>,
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
        self.started[job].unwrap() + self.jobs[job].lasts
    }

    fn start(&mut self, job: usize, host: usize) {
        self.started[job] = Some(self.now);
        let free = self.cards[host].iter_mut().filter(|card| card.is_none());
        assert_eq!(
            free.take(self.jobs[job].needs.gpus as usize)
                .map(|card| *card = Some(job))
                .collect::<Vec<_>>()
                .len(),
            self.jobs[job].needs.gpus as usize
        );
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
        view
    }

    fn serve_in_order_of_arrival(&mut self, may_pass: bool) {
        for job in self.waiting() {
            let fits = |cards: &[Option<usize>; 4]| {
                cards.iter().filter(|card| card.is_none()).count() >= self.jobs[job].needs.gpus as usize
            };
            match self.cards.iter().position(fits) {
                Some(host) => self.start(job, host),
                None if may_pass => {}
                None => break,
            }
        }
    }

    fn serve_as_runners_do(&mut self, host: usize) {
        let (jobs, waiting, rules) = (self.jobs, self.waiting(), Rules::default());
        let contender = |(user, name): (usize, &'static str)| Contender {
            user: name,
            borrows: 0,
            holds: self.cards.iter().flatten().flatten().filter(|&&job| jobs[job].user == user).count()
                as u32,
            last_start: jobs
                .iter()
                .zip(&self.started)
                .filter(|(job, _)| job.user == user)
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
            gpus_per_user: None,
            reservation: self.keeps[host],
        };
        let keeper_of =
            |turn| (0..4).find(|&at| at != host && self.keeps[at].is_some_and(|it| it.turn == turn));
        let plan = plan(state, &contenders, |turn, criteria: Criteria| {
            let fits = |at: usize| fits_in(&views[at], criteria, self.now);
            let there = keeper_of(turn).and_then(fits);
            fits(host).is_some_and(|here| {
                there.is_none_or(|there| is_worth_moving(here, there, self.moves[turn.key]))
            })
        });
        if let Some((turn, at)) = plan.reservation.and_then(|it| Some((it.turn, keeper_of(it.turn)?))) {
            (self.keeps[at], self.moves[turn.key]) = (None, self.moves[turn.key] + 1);
        }
        self.keeps[host] = plan.reservation;
        plan.starts.into_iter().for_each(|(turn, _)| self.start(turn.key, host));
    }
}

struct Figures {
    /// The share of the week's GPU time that was used, in percent.
    used: f64,
    /// The longest wait in hours: of a sweep's job, of a 4-GPU job, and of a casual user's.
    longest: [f64; 3],
    /// The same for the mean.
    mean: [f64; 3],
}

fn simulate(jobs: &[Job], order: Order) -> Figures {
    let mut lab = Lab {
        jobs,
        now: 0,
        started: vec![None; jobs.len()],
        moves: vec![0; jobs.len()],
        cards: Default::default(),
        keeps: Default::default(),
    };
    loop {
        let ends = lab.cards.iter().flatten().flatten().map(|&job| lab.end_of(job));
        let Some(next) = ends.chain(jobs.iter().map(|job| job.arrives)).filter(|&time| time > lab.now).min()
        else {
            break;
        };
        lab.now = next;
        lab.cards = lab.cards.map(|cards| cards.map(|job| job.filter(|&job| lab.end_of(job) > next)));
        match order {
            Order::Gpudibs => (0..4).for_each(|host| lab.serve_as_runners_do(host)),
            _ => lab.serve_in_order_of_arrival(order == Order::FirstFit),
        }
    }
    let runs = || {
        jobs.iter().zip(&lab.started).map(|(job, start)| (job, start.expect("every job starts in the end")))
    };
    let used: i64 = runs()
        .map(|(job, start)| ((start + job.lasts).min(WEEK) - start.min(WEEK)) * i64::from(job.needs.gpus))
        .sum();
    let waits = [0, 1, 2].map(|kind| {
        let of_kind = runs().filter(|(job, _)| job.user.min(2) == kind);
        of_kind.map(|(job, start)| (start - job.arrives) as f64 / HOUR as f64).collect::<Vec<_>>()
    });
    Figures {
        used: 100.0 * used as f64 / (16 * WEEK) as f64,
        longest: waits.each_ref().map(|waits| waits.iter().copied().fold(0.0, f64::max)),
        mean: waits.each_ref().map(|waits| waits.iter().sum::<f64>() / waits.len() as f64),
    }
}

#[test]
fn over_a_week_casual_users_and_large_jobs_wait_less_and_the_gpus_stay_in_use() {
    let jobs = workload();
    let [ours, first_come, first_fit] =
        [Order::Gpudibs, Order::FirstCome, Order::FirstFit].map(|order| simulate(&jobs, order));
    println!(
        "| order | GPUs in use | a sweep's job | a 4-GPU job | a casual user's job |\n|---|---|---|---|---|"
    );
    for (name, figures) in
        [("gpudibs", &ours), ("first come, no passing", &first_come), ("oldest job that fits", &first_fit)]
    {
        let waits =
            [0, 1, 2].map(|kind| format!("{:.1} h ({:.1})", figures.longest[kind], figures.mean[kind]));
        println!("| {name} | {:.1} % | {} |", figures.used, waits.join(" | "));
    }
    for other in [first_come, first_fit] {
        assert!(ours.longest[1] < other.longest[1] && ours.longest[2] < other.longest[2]);
        assert!(ours.used > other.used - 3.0);
    }
}
