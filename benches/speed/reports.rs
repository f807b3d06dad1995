//! The commands that only tell.

use std::time::Duration;

use procfs::process::Process;

use crate::harness::{Lab, Run};
use crate::measure::{Table, case, now_ms, time, time_and_peak};
use crate::ours;
use crate::peers::{self, Scheduler};

pub fn waiting() -> Vec<Table> {
    let [singles, sweep] = [(); 2].map(|()| Lab::with_one_gpu());
    [&singles, &sweep].into_iter().for_each(|lab| drop(lab.submit("", "exec sleep 3600")));
    singles.add_backlog(998);
    singles.submit("", "true");
    sweep.submit("--sweep n=1..1000", "true");
    let slurm = peers::slurm().inspect(|slurm| (0..=1000).for_each(|_| slurm.submit("exec sleep 3600", 1)));
    let mut cases = Vec::from_iter(
        slurm.as_ref().map(|slurm| case("`squeue`", || time(&mut slurm.lab.program("squeue")))),
    );
    cases.push(case("`gpudibs ls`, a row for each", || time(&mut singles.command("ls"))));
    cases.push(case("`gpudibs ls`, as one sweep", || time(&mut sweep.command("ls"))));
    let table = Table::interleave("1,000 jobs waiting", 31, cases);
    [singles, sweep].iter().for_each(Lab::drop_queue);
    vec![table]
}

pub fn history() -> Vec<Table> {
    let labs = [("1,000 finished jobs", 1000), ("100,000 finished jobs", 100_000)].map(|(name, jobs)| {
        let lab = Lab::new(&[("a", &[48; 4])]);
        lab.add_history(jobs);
        let oldest = lab.names_in("pool/jobs").remove(0);
        (name, lab, oldest[oldest.len() - 8..].to_owned())
    });
    let commands = [
        ("`submit`", "submit -- true"),
        ("`ls`", "ls"),
        ("`show last`", "show last"),
        ("`show` of the oldest, by its hex part", "show HEX"),
        ("`show` of the same by a start of that", "show START"),
    ];
    let table = |(title, arguments): (&'static str, &str)| {
        let cases = labs.iter().map(|(name, lab, hex)| {
            let arguments = arguments.replace("HEX", hex).replace("START", &hex[..7]);
            case(*name, move || {
                lab.await_no_process();
                time(&mut lab.command(&arguments))
            })
        });
        Table::interleave(title, 15, cases.collect())
    };
    let tables = commands.map(table).into();
    println!("| `usage --html` over | time | peak memory |\n|---|---|---|");
    for (name, lab, _) in &labs {
        let (took, peak_mb) = time_and_peak(&mut lab.command("usage --html page.html"));
        assert_eq!(lab.json("usage")["total"]["jobs"], lab.names_in("pool/jobs").len());
        println!("| {name} | {took:.0} ms | {peak_mb:.0} MB |");
    }
    println!();
    tables
}

pub fn gpus() -> Vec<Table> {
    let lab = ours::hosts_over_ssh(32);
    let bare = || {
        let began = now_ms();
        let calls: Vec<_> = (1..=32)
            .map(|host| lab.ssh(true).args([&format!("gpu{host:03}"), "true"]).spawn().unwrap())
            .collect();
        calls.into_iter().for_each(|call| drop(call.run().ok()));
        now_ms() - began
    };
    let gpus = || {
        let took = time(&mut lab.command("gpus"));
        lab.await_quiet();
        took
    };
    let _warm_up = (bare(), gpus());
    let cases = vec![case("32 multiplexed `ssh host true` at once", bare), case("`gpudibs gpus`", gpus)];
    vec![Table::interleave("32 warm hosts", 21, cases)]
}

/// The share of a core that it takes on the login node, with a hundred jobs waiting.
pub fn top() -> Vec<Table> {
    const WINDOW: Duration = Duration::from_secs(30);
    let lab = ours::hosts_over_ssh(32);
    (0..8).for_each(|_| drop(lab.submit("", "exec sleep 3600")));
    lab.submit("--hold --sweep n=1..100", ": {n}");
    let terminal = lab.terminal(160, 50);
    terminal.enter("gpudibs top");
    terminal.shows("120 of 128 GPUs free");
    let ssh =
        lab.processes().into_iter().filter(|(_, line)| line.starts_with("ssh ") || line.contains("[mux]"));
    let groups = [vec![terminal.pid_of("top")], ssh.map(|(pid, _)| pid).collect()];
    let nanoseconds = |pids: &Vec<i32>| -> u64 {
        let threads =
            pids.iter().flat_map(|&pid| Process::new(pid).and_then(|it| it.tasks())).flatten().flatten();
        threads.map(|thread| thread.schedstat().unwrap().sum_exec_runtime).sum()
    };
    let before = groups.each_ref().map(nanoseconds);
    std::thread::sleep(WINDOW);
    let [own, ssh] =
        [0, 1].map(|at| (nanoseconds(&groups[at]) - before[at]) as f64 / WINDOW.as_nanos() as f64 * 100.0);
    println!("`top` on 32 hosts takes {own:.1} % of a core, and its ssh processes {ssh:.1} % more.\n");
    Vec::new()
}
