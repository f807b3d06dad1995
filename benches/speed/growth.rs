//! How the work of a hand-off, and of finding a batch, grows with what waits. Work is the runners' processor time.

use std::fs;

use gpudibs_jobs::Batch;
use gpudibs_pool::Pool;

use crate::harness::{Lab, Run, eventually};
use crate::measure::{Case, Table, case, time};

const HAND_OFFS: usize = 20;
const ROUNDS: usize = 3;

pub fn all() -> Vec<Table> {
    vec![users(), sweeps(), one_dependant(), batches()]
}

/// Each job notes that it has run. Every twentieth waits for a gate of its own, which begins the next round.
fn job_text() -> String {
    format!(
        "echo >>ran; n=$(wc -l <ran); [ $((n % {HAND_OFFS})) != 1 ] || until [ -e gate$n ]; do sleep 0.05; done"
    )
}

/// The runners' milliseconds for each hand-off of one round.
fn rounds<'a>(name: String, lab: &'a Lab) -> Case<'a> {
    let measure = move |round: usize| {
        let await_jobs = |jobs: usize| eventually("the jobs have run", || lab.read("work/ran").len() >= jobs);
        let first = round * HAND_OFFS + 1;
        lab.open_gate();
        await_jobs(first);
        // What the runners do after a hand-off belongs to it.
        let settle = || std::thread::sleep(std::time::Duration::from_secs(3));
        settle();
        let (runners, before) = (lab.runners(), processor_ms(&lab.runners()));
        lab.write(&format!("work/gate{first}"), "");
        await_jobs(first + HAND_OFFS);
        settle();
        vec![(processor_ms(&runners) - before) / HAND_OFFS as f64]
    };
    (name, Box::new(measure))
}

/// With that of their threads that have ended.
fn processor_ms(pids: &[i32]) -> f64 {
    let of = |&pid: &i32| {
        let clock = nix::time::ClockId::pid_cpu_clock_id(nix::unistd::Pid::from_raw(pid)).unwrap();
        std::time::Duration::from(clock.now().unwrap()).as_secs_f64() * 1000.0
    };
    pids.iter().map(of).sum()
}

fn compare(title: &'static str, labs: [(String, Lab); 2]) -> Table {
    let table =
        Table::interleave(title, ROUNDS, labs.iter().map(|(name, lab)| rounds(name.clone(), lab)).collect());
    for (name, lab) in &labs {
        let peak = |pid| procfs::process::Process::new(pid).unwrap().status().unwrap().vmhwm.unwrap();
        println!(
            "{name}: a runner's memory peaks at {} MB",
            lab.runners().into_iter().map(peak).max().unwrap() >> 10
        );
        lab.end_all();
        // Cancelling them would take longer than all the rest.
        let _ = fs::rename(lab.path(&lab.mine("tickets")), lab.path("dropped"));
    }
    table
}

fn users() -> Table {
    let lab = |users| {
        (format!("{users} waiting users"), Lab::with_one_gpu().with_waiting_users(users, 20, &job_text()))
    };
    compare("the work of a hand-off, by users", [5, 50].map(lab))
}

fn with_dependants(jobs: usize, dependants: &str) -> Lab {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    lab.submit(&format!("--name first --sweep n=1..{jobs}"), &job_text());
    lab.submit(&format!("--after-ok first {dependants}"), "true");
    lab.await_quiet();
    lab
}

fn sweeps() -> Table {
    let lab = |jobs| (format!("{jobs} after {jobs}"), with_dependants(jobs, &format!("--sweep n=1..{jobs}")));
    compare("the work of a hand-off, with a sweep after a sweep", [100, 1000].map(lab))
}

fn one_dependant() -> Table {
    let lab = |jobs| (format!("one after {jobs}"), with_dependants(jobs, ""));
    compare("the work of a hand-off, with one job after a sweep", [1000, 10_000].map(lab))
}

fn batches() -> Table {
    let labs = [100, 1000].map(|batches| {
        let lab = Lab::with_one_gpu();
        lab.run("run --batch wanted -- true").ok();
        let pool = Pool::open(&lab.path("pool")).unwrap();
        (1..batches).for_each(|number| {
            drop(Batch::ensure(&pool, &format!("other-{number}"), "other", None).unwrap())
        });
        lab.run("ls --batch wanted").ok();
        let traced = lab
            .program("strace")
            .args(["-fc", "-U", "calls", crate::harness::GPUDIBS, "ls", "--batch", "wanted"])
            .run();
        println!(
            "{batches} batches: `ls --batch` makes system calls:{}",
            traced.stderr.lines().last().unwrap()
        );
        (batches, lab)
    });
    let cases = labs.iter().map(|(batches, lab)| {
        case(format!("{batches} batches"), || time(&mut lab.command("ls --batch wanted")))
    });
    Table::interleave("`ls --batch`", 20, cases.collect())
}
