//! The commands that only tell.

use crate::harness::{Lab, Run};
use crate::measure::{Table, case, now_ms, time};
use crate::ours;
use crate::peers::{self, Scheduler};

pub fn waiting() -> Vec<Table> {
    let [singles, sweep] = [(); 2].map(|()| Lab::with_one_gpu());
    [&singles, &sweep].into_iter().for_each(|lab| drop(lab.submit("", "exec sleep 3600")));
    singles.add_backlog(998);
    singles.submit("", "true");
    sweep.submit("--sweep n=1..1000", "true");
    let slurm = peers::slurm().inspect(|slurm| (0..=1000).for_each(|_| slurm.submit("exec sleep 3600", 1)));
    let mut cases =
        Vec::from_iter(slurm.as_ref().map(|slurm| case("`squeue`", || time(&mut slurm.command("squeue")))));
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
    commands.map(table).into()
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
