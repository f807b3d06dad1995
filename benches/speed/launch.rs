//! From submit to a job's first instruction, and what its supervisor costs.

use crate::harness::{Lab, Run, eventually};
use crate::measure::{Samples, now_ms, private_mb};

const ROUNDS: usize = 21;

pub fn latency() {
    println!(
        "\n| hosts | connection | submit to first instruction | fresh `ssh host true` | ratio |\n|---|---|---|---|---|"
    );
    for hosts in [1, 32] {
        let names: Vec<String> = (1..=hosts).map(|number| format!("gpu{number:02}")).collect();
        let lab = Lab::new(&names.iter().map(|name| (name.as_str(), &[48; 4][..])).collect::<Vec<_>>())
            .over_ssh("");
        // As `init` does, this leaves the helper and the hints in the pool.
        lab.run("gpus").ok();
        let [mut bare, mut cold, mut warm] = [(); 3].map(|()| Samples::default());
        for _ in 0..ROUNDS {
            lab.close_connections();
            eventually("the machine is quiet", || {
                lab.processes().iter().all(|(_, line)| line.contains("sshd"))
            });
            let began = now_ms();
            lab.program("ssh").arg("-F").arg(lab.path("ssh/config")).args(["gpu01", "true"]).run().ok();
            bare.0.push(now_ms() - began);
            cold.0.push(to_first_instruction(&lab));
            warm.0.push(to_first_instruction(&lab));
        }
        for (connection, samples) in [("none", cold), ("warm", warm)] {
            println!(
                "| {hosts} | {connection} | {samples} | {bare} | {:.2} |",
                samples.median() / bare.median()
            );
        }
    }
}

fn to_first_instruction(lab: &Lab) -> f64 {
    let began = now_ms();
    let id = lab.submit("", "echo $EPOCHREALTIME");
    lab.await_status(&id, "completed");
    lab.file(&id, "stdout.log").trim().parse::<f64>().unwrap() * 1000.0 - began
}

pub fn memory() {
    let lab = Lab::new(&[("a", &[48; 2])]).over_ssh("");
    let first = lab.hold("");
    eventually("the helper has left", || lab.processes().iter().all(|(_, line)| !line.ends_with("serve ")));
    let alone = private_mb(lab.supervisor(&first));
    let further = private_mb(lab.supervisor(&lab.hold("")));
    println!("\n| private memory | |\n|---|---|");
    println!(
        "| a host's only supervisor, counting its code | {alone:.2} MB |\n| each further supervisor | {further:.2} MB |"
    );
}
