//! `cargo bench`: gpudibs beside its baselines, interleaved in one run, as medians and ratios.
//! It uses a real sshd on loopback and simulated GPUs. Arguments pick parts by name.
#![allow(clippy::unwrap_used)]

mod handoff;
#[allow(dead_code, unused_imports)]
#[path = "../../tests/harness/mod.rs"]
mod harness;
mod launch;
mod measure;
mod sweep;

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let parts: [(&str, fn()); 4] = [
        ("handoff", handoff::gaps),
        ("launch", launch::latency),
        ("memory", launch::memory),
        ("sweep", sweep::submitting),
    ];
    for (_, part) in
        parts.into_iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|word| word == name))
    {
        part();
    }
}
