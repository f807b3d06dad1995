//! Simulated weeks on cards that people also use outside gpudibs, in bursts. A collision is a burst that
//! begins on a card while a job runs there.

use gpudibs_policy::{
    Advice, Card, Criteria, Gpu, GpuProcess, Hold, HostView, Needs, Rules, Sample, best_offer,
};

const CARDS: usize = 16;
const WEEK: usize = 7 * 24 * 60;
const WEEKS: u64 = 4;

struct Dice(u64);

impl Dice {
    /// True once in that many throws.
    fn once_in(&mut self, throws: u64) -> bool {
        self.below(throws) == 0
    }

    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) % limit
    }
}

#[derive(Clone, Copy)]
struct Trace {
    /// Four scripts each come back to their card about every two hours, for a quarter of an hour. They change
    /// cards once in this many bursts.
    moves_once_in: u64,
    /// The minutes between two jobs, which run for up to three hours.
    job_every: u64,
    samples_once_in: u64,
}

/// How many jobs ran, and how many of them met a burst.
fn simulate(trace: Trace, seed: u64, takes_advice: bool) -> (usize, usize) {
    let idle = |index| {
        let gpu = Gpu { index, uuid: index.to_string(), memory_total_mb: Some(48_000), ..Gpu::default() };
        Card { gpu: gpu.emptied(), ..Card::default() }
    };
    let (mut dice, mut history) = (Dice(seed), vec![Vec::new(); CARDS]);
    let mut scripts = [(); 4].map(|()| (dice.below(CARDS as u64) as usize, false));
    // Each card's job: when it ends, and whether it has been hit.
    let (mut jobs, mut waiting, mut counts) = ([None::<(usize, bool)>; CARDS], Vec::new(), (0, 0));
    for minute in 0..WEEK {
        for (card, is_on) in &mut scripts {
            *is_on ^= dice.once_in(if *is_on { 15 } else { 105 }) && {
                if !*is_on && dice.once_in(trace.moves_once_in) {
                    *card = dice.below(CARDS as u64) as usize;
                }
                true
            };
        }
        let mut view = HostView { cards: (0..CARDS as u32).map(idle).collect(), ..HostView::default() };
        let is_sampled = dice.once_in(trace.samples_once_in);
        for (at, (card, job)) in view.cards.iter_mut().zip(&mut jobs).enumerate() {
            let is_used = scripts.contains(&(at, true));
            job.take_if(|(end, _)| *end <= minute);
            counts.1 += job
                .iter_mut()
                .filter(|_| is_used)
                .map(|(_, hit)| usize::from(!std::mem::replace(hit, true)))
                .sum::<usize>();
            card.gpu.utilization_gpu = Some(if is_used { 90 } else { 0 });
            card.gpu.processes.extend(is_used.then(|| GpuProcess {
                pid: 1,
                user: Some("outsider".into()),
                memory_used_mb: None,
            }));
            card.hold = job.map(|_| Hold::Job { job_id: String::new(), user: String::new(), ends_by: None });
            history[at].push(Sample::of(card).filter(|_| is_sampled));
        }
        waiting.extend(dice.once_in(trace.job_every).then(|| 10 + dice.below(170) as usize));
        if waiting.is_empty() {
            continue;
        }
        for (card, past) in view.cards.iter_mut().zip(&history).filter(|_| takes_advice) {
            card.advice = Advice::of(&past[past.len().saturating_sub(Advice::MINUTES as usize)..]);
        }
        if let Some(offer) = best_offer(&view, Criteria::new(&Needs::default(), &Rules::default())) {
            jobs[offer.gpus[0].index as usize] = Some((minute + waiting.remove(0), false));
            counts.0 += 1;
        }
    }
    counts
}

#[test]
fn advice_avoids_most_collisions_where_there_is_a_choice_and_a_habit() {
    let usual = Trace { moves_once_in: 20, job_every: 15, samples_once_in: 1 };
    println!("| trace | jobs | collisions, plain | with advice |\n|---|---|---|---|");
    let compare = |name, trace| {
        let total = |advised| {
            (1..=WEEKS).map(|seed| simulate(trace, seed, advised)).fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1))
        };
        let ((jobs, plain), (_, advised)) = (total(false), total(true));
        println!("| {name} | {jobs} | {plain} | {advised} |");
        advised as f64 / plain as f64
    };
    assert!(compare("two fifths of the cards are in use by jobs", usual) < 0.4);
    assert!(compare("a sample only every 10 minutes", Trace { samples_once_in: 10, ..usual }) < 0.5);
    assert!(compare("three quarters are in use", Trace { job_every: 8, ..usual }) < 0.9);
    assert!(compare("the scripts pick any card each time", Trace { moves_once_in: 1, ..usual }) < 1.15);
}
