//! From submit to a job's first instruction.

use std::time::Duration;

use nix::sys::signal::Signal;

use crate::harness::{Lab, Run, eventually, is_alive, signal};
use crate::measure::{Case, Table, case, now_ms, time};
use crate::network;
use crate::ours::{self, Ours};
use crate::peers::{self, Scheduler};
use crate::queue::{STAMP, stamps};

pub fn near() -> Vec<Table> {
    let [one, many, ailing, full] = [1, 256, 256, 1].map(ours::hosts_over_ssh);
    // These hosts hang after the hints were taken, and the first of them is the first choice.
    let hung: Vec<String> = (1..=256).step_by(10).map(|number| format!("gpu{number:03}")).collect();
    ailing.configure_ssh(&format!("Host {}\nPort {}", hung.join(" "), network::hung()));
    full.submit("--gpus 4", "exec sleep 3600");
    let pools =
        [("gpudibs, 1 host", &one), ("gpudibs, 256 hosts", &many), ("gpudibs, 26 of 256 hung", &ailing)];
    let mut tables =
        latency(["warm: to the first instruction", "cold: to the first instruction"], &pools, [41, 9]);

    let queues =
        case("gpudibs: `submit` returns, on a full pool", || time(&mut full.command("submit -- true")));
    let starts = case("gpudibs: first instruction, on a free one", || first_instruction(&one));
    tables.push(Table::interleave("warm: a job that only queues", 51, vec![starts, queues]));
    ailing.end_all();
    tables
}

/// With what loopback hides.
pub fn far() -> Vec<Table> {
    let [one, many] = [1, 256].map(ours::hosts_over_ssh);
    let sleepy = ours::with_driver(ours::DISK, 4, "sleepy").over_ssh("");
    for lab in [&one, &many, &sleepy] {
        lab.configure_ssh(&format!("Port {}", network::delayed(lab.ssh_port(), Duration::from_millis(20))));
    }
    let pools = [
        ("gpudibs, 1 host", &one),
        ("gpudibs, 256 hosts", &many),
        ("gpudibs, a driver that takes 2 s to wake", &sleepy),
    ];
    latency(["warm, with round trips of 20 ms", "cold, with round trips of 20 ms"], &pools, [5, 5])
}

/// The victim exits at once on TERM, and takes its card again after each round.
pub fn preempting() -> Vec<Table> {
    let [free, one, many] = [1, 1, 16].map(ours::hosts_over_ssh);
    let victims = [(&one, 1), (&many, 16)];
    for (lab, hosts) in victims {
        (0..hosts).for_each(|_| drop(lab.submit("--preemptible --gpus 4", "exec sleep 3600")));
    }
    let preempting = |lab: &Lab, hosts: usize, with_runners: bool| {
        eventually("the victims run", || lab.json("ls --status running")["counts"]["running"] == hosts);
        let stopped = if with_runners { Vec::new() } else { lab.runners() };
        stopped.iter().for_each(|&pid| signal(pid, Signal::SIGSTOP));
        let took = until_stamp(lab, || drop(lab.submit("", STAMP)));
        stopped.iter().filter(|&&pid| is_alive(pid)).for_each(|&pid| signal(pid, Signal::SIGCONT));
        lab.wait("last");
        took
    };
    let cases = vec![
        case("on a free card", || first_instruction(&free)),
        case("on a pre-emptible job's card, 1 host", || preempting(&one, 1, true)),
        case("the same, 16 hosts", || preempting(&many, 16, true)),
        case("the same, with their runners stopped", || preempting(&many, 16, false)),
    ];
    let table = Table::interleave("warm: to the first instruction", 31, cases);
    for lab in [&one, &many] {
        lab.run("cancel --status queued,starting,running").ok();
    }
    vec![table]
}

/// Until the first instruction on the last of a job's nodes.
pub fn across_hosts() -> Vec<Table> {
    let lab = &ours::hosts_over_ssh(8);
    let slurm = peers::folder().map(|_| peers::Slurm::with_nodes(&["n1", "n2"], 4, true));
    let on_hosts = |nodes: usize| {
        let option = if nodes > 1 { format!("--nodes {nodes}") } else { String::new() };
        let took = until_stamps(lab, nodes, || drop(lab.submit(&option, STAMP)));
        lab.wait("last");
        eventually("the runners have left", || lab.runners().is_empty());
        took
    };
    let log_in_to_all = || {
        let began = now_ms();
        let logins = Vec::from_iter(
            (1..=8).map(|host| lab.ssh(true).args([&format!("gpu{host:03}"), "true"]).spawn().unwrap()),
        );
        logins.into_iter().for_each(|login| drop(login.run().ok()));
        now_ms() - began
    };
    let launch_on_each = || {
        let took = until_stamps(lab, 8, || {
            let submit =
                |host| lab.command(&format!("submit --host gpu00{host} --cmd")).arg(STAMP).spawn().unwrap();
            Vec::from_iter((1..=8).map(submit)).into_iter().for_each(|submit| drop(submit.run().ok()));
        });
        eventually("the cards are free", || lab.locks().is_empty());
        took
    };
    on_hosts(8);
    let mut cases = vec![
        case("a launch on one host", || on_hosts(1)),
        case("on 2 hosts", || on_hosts(2)),
        case("on 8 hosts", || on_hosts(8)),
        case("8 launches at once, one on each host", launch_on_each),
        case("8 multiplexed `ssh host true` at once", log_in_to_all),
    ];
    cases.extend(slurm.iter().map(|peers::Slurm { lab, .. }| {
        let script = lab.write("job", format!("#!/bin/bash\nsrun bash -c '{STAMP}'\n"));
        case("`sbatch -N2` with `srun`, tuned", move || {
            until_stamps(lab, 2, || {
                drop(lab.slurm(&format!("sbatch -N2 --gres=gpu:1 {}", script.display())).ok())
            })
        })
    }));
    vec![Table::interleave("warm: to the first instruction on the last node", 15, cases)]
}

pub fn rivals() -> Vec<Table> {
    let (ours, peers) = (Ours("gpudibs, 32 hosts over ssh", ours::hosts_over_ssh(32)), peers::all(4));
    let lab = &ours.1;
    let serially = |is_warm: bool| {
        let mut script = lab.program(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/speed/serial-probing"));
        until_stamp(lab, || drop(script.args([&lab.ssh_options(is_warm).join(" "), STAMP]).run().ok()))
    };
    serially(true);
    let mut cases =
        vec![case("multiplexed `ssh host true`", || time(lab.ssh(true).args(["gpu001", "true"])))];
    for it in [&ours as &dyn Scheduler].into_iter().chain(peers.iter().map(Box::as_ref)) {
        cases.push(case(it.name(), move || until_stamp(it.lab(), || it.submit(STAMP, 1))));
    }
    cases.push(case("probing 32 hosts in turn, warm", || serially(true)));
    cases.push((
        "probing 32 hosts in turn, cold".into(),
        Box::new(|round| Vec::from_iter((round == 0).then(|| serially(false)))),
    ));
    vec![Table::interleave("submit to first instruction", 7, cases).charted()]
}

/// Warm, and then with no connection open.
fn latency(titles: [&'static str; 2], pools: &[(&str, &Lab)], rounds: [usize; 2]) -> Vec<Table> {
    let table = |at: usize, baseline: &str| {
        let is_warm = at == 0;
        let mut cases: Vec<Case> =
            vec![case(baseline, move || time(pools[0].1.ssh(is_warm).args(["gpu001", "true"])))];
        for &(name, lab) in pools {
            cases.push(case(name, move || {
                if !is_warm {
                    lab.close_connections();
                }
                first_instruction(lab)
            }));
        }
        cases.iter().filter(|_| is_warm).for_each(|(_, measure)| drop(measure(0)));
        Table::interleave(titles[at], rounds[at], cases)
    };
    vec![table(0, "multiplexed `ssh host true`"), table(1, "fresh `ssh host true`")]
}

fn first_instruction(lab: &Lab) -> f64 {
    let took = until_stamp(lab, || drop(lab.submit("", STAMP)));
    eventually("the card is free", || lab.locks().is_empty());
    took
}

fn until_stamp(lab: &Lab, submit: impl FnOnce()) -> f64 {
    until_stamps(lab, 1, submit)
}

fn until_stamps(lab: &Lab, count: usize, submit: impl FnOnce()) -> f64 {
    lab.write("ran", "");
    // What the last case left to do in the background is not this one's to pay for.
    std::thread::sleep(Duration::from_millis(50));
    let began = now_ms();
    submit();
    stamps(lab, count).into_iter().fold(0.0, f64::max) - began
}
