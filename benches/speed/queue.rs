//! How fast a queue moves. Each job is a shell that appends the time to a file.

use std::time::{Duration, Instant};

use crate::floor;
use crate::harness::{Lab, Run};
use crate::measure::{Case, Table, case, now_ms};
use crate::ours::{self, Ours};
use crate::peers::{self, Scheduler};

/// A job's one instruction is both its first and its last.
pub const STAMP: &str = "echo $EPOCHREALTIME >>$LAB/ran";
const JOBS: usize = 1000;
const FLOOR: &str = "only the files and syncs";

pub fn handoff() -> Vec<Table> {
    let plain = &Lab::new(&[]);
    let files_alone = |_| {
        plain.write("ran", "");
        floor::run_jobs(plain, STAMP, 41, 1);
        gaps(&stamps(plain, 41))
    };
    let shell = |_| {
        plain.write("ran", "");
        plain
            .program("bash")
            .args(["-c", &format!("for _ in {{1..41}}; do bash -c '{STAMP}'; done")])
            .run()
            .ok();
        gaps(&stamps(plain, 41))
    };
    let crowded = Ours("gpudibs, 10,000 more waiting", ours::with_driver(ours::DISK, 1, ""));
    // A job at the end of each round keeps the backlog from starting.
    let cork = || crowded.1.submit("", "exec sleep 3600");
    let stopper = std::cell::RefCell::new(cork());
    crowded.1.add_backlog(10_000);
    let (ours, peers) = (variants(1), peers::all(1));
    let mut cases: Vec<Case> =
        vec![("a shell loop".into(), Box::new(shell)), (FLOOR.into(), Box::new(files_alone))];
    cases.extend(ours.iter().map(|it| in_a_row(it)));
    let behind_cork = |_| {
        crowded.1.write("ran", "");
        crowded.submit(STAMP, 41);
        let last = stopper.replace(cork());
        crowded.1.await_quiet();
        // A runner lists so long a queue only now and then.
        std::thread::sleep(Duration::from_millis(2500));
        crowded.1.write(&format!("pool/jobs/{last}/cancel"), "");
        gaps(&stamps(&crowded.1, 41))
    };
    cases.push((crowded.0.into(), Box::new(behind_cork)));
    cases.extend(peers.iter().map(|it| in_a_row(it.as_ref())));
    let table = Table::interleave("one job's end to the next one's start", 3, cases);
    crowded.1.drop_queue();
    vec![table.charted()]
}

pub fn throughput() -> Vec<Table> {
    let plain = Lab::new(&[]);
    let files_alone = || until_last(&plain, JOBS, || floor::run_jobs(&plain, STAMP, JOBS, 4));
    let (ours, peers) = (variants(4), peers::all(4));
    let mut cases = vec![by_xargs(&plain), case(FLOOR, files_alone)];
    cases.extend(ours.iter().map(|it| all_at_once(it)));
    cases.extend(peers.iter().filter(|it| !it.is_slow()).map(|it| all_at_once(it.as_ref())));
    vec![Table::interleave("1,000 jobs on 4 GPUs, submitting included", 3, cases).charted()]
}

/// The same for the peers that need minutes, and so run only once.
pub fn throughput_of_slow_peers() -> Vec<Table> {
    let (plain, peers) = (Lab::new(&[]), peers::all(4));
    let slow = peers.iter().filter(|it| it.is_slow()).map(|it| all_at_once(it.as_ref()));
    let cases = [by_xargs(&plain)].into_iter().chain(slow).collect();
    vec![Table::interleave("1,000 jobs on 4 GPUs, by the slow peers", 1, cases)]
}

fn by_xargs(lab: &Lab) -> Case<'_> {
    let text = format!("seq {JOBS} | xargs -P4 -n1 bash -c '{STAMP}'");
    case("`xargs -P4`", move || {
        until_last(lab, JOBS, || drop(lab.program("sh").args(["-c", &text]).run().ok()))
    })
}

fn all_at_once(it: &dyn Scheduler) -> Case<'_> {
    case(it.name(), move || until_last(it.lab(), JOBS, || it.submit(STAMP, JOBS)))
}

/// In milliseconds, once there are that many.
pub fn stamps(lab: &Lab, jobs: usize) -> Vec<f64> {
    let (mut seen, mut seen_at) = (0, Instant::now());
    loop {
        let text = lab.read("ran");
        if text.matches('\n').count() >= jobs {
            return text.lines().map(|line| line.parse::<f64>().unwrap() * 1000.0).collect();
        }
        if text.len() > seen {
            (seen, seen_at) = (text.len(), Instant::now());
        }
        assert!(seen_at.elapsed().as_secs() < 90, "the jobs stand still: {:#?}", lab.processes());
        std::thread::sleep(Duration::from_millis(if jobs == 1 { 10 } else { 100 }));
    }
}

fn variants(cards: usize) -> [Ours; 3] {
    [
        Ours("gpudibs", ours::with_driver(ours::DISK, cards, "")),
        Ours("gpudibs, its pool in memory", ours::with_driver(ours::MEMORY, cards, "")),
        Ours("gpudibs, with a probe command", Lab::new(&[("a", &vec![48; cards])])),
    ]
}

/// Jobs that wait behind one that has the only slot, until all are submitted.
fn in_a_row(it: &dyn Scheduler) -> Case<'_> {
    let (lab, jobs) = (it.lab(), if it.is_slow() { 6 } else { 41 });
    nix::unistd::mkfifo(&lab.path("plug"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let measure = move |_| {
        lab.write("ran", "");
        it.submit("read -r <$LAB/plug", 1);
        let plug = std::fs::File::create(lab.path("plug")).unwrap();
        it.submit(STAMP, jobs);
        lab.await_quiet();
        drop(plug);
        gaps(&stamps(lab, jobs))
    };
    (it.name().into(), Box::new(measure))
}

fn until_last(lab: &Lab, jobs: usize, submit: impl FnOnce()) -> f64 {
    lab.write("ran", "");
    let began = now_ms();
    submit();
    stamps(lab, jobs)[jobs - 1] - began
}

fn gaps(stamps: &[f64]) -> Vec<f64> {
    stamps.windows(2).map(|pair| pair[1] - pair[0]).collect()
}
