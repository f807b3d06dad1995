//! `scripts/bench`: gpudibs beside its baselines, interleaved in one run, as medians and ratios.
//! It uses a real sshd on loopback and simulated GPUs. Arguments pick parts by name.
#![allow(clippy::unwrap_used)]

mod chart;
mod cluster;
mod floor;
mod growth;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/harness/mod.rs"]
mod harness;
mod launch;
mod measure;
mod memory;
mod network;
mod ours;
mod peers;
mod python;
mod queue;
mod reports;
mod sweep;
mod unshared;

use measure::Table;

type Part = (&'static str, fn() -> Vec<Table>);

const PARTS: [Part; 18] = [
    ("launch", launch::near),
    ("far", launch::far),
    ("preempt", launch::preempting),
    ("nodes", launch::across_hosts),
    ("rivals", launch::rivals),
    ("handoff", queue::handoff),
    ("throughput", queue::throughput),
    ("slow-peers", queue::throughput_of_slow_peers),
    ("growth", growth::all),
    ("python", python::mapping),
    ("ls", reports::waiting),
    ("history", reports::history),
    ("gpus", reports::gpus),
    ("top", reports::top),
    ("memory", memory::private),
    ("sweep", sweep::submitting),
    ("slurm", cluster::calls),
    ("unshared", unshared::unchanged_code),
];

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let names = PARTS.map(|(name, _)| name);
    assert!(wanted.iter().all(|word| names.contains(&word.as_str())), "the parts are {names:?}");
    let mut tables = Vec::new();
    for (_, part) in
        PARTS.into_iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|word| word == name))
    {
        tables.extend(part().into_iter().inspect(|table| println!("{table}")));
    }
    let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/speed.svg");
    std::fs::write(path, chart::draw(&tables)).unwrap();
    println!("The chart is in {path}");
}
