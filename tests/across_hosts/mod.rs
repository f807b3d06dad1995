//! One job on several of a lab's own hosts.

mod ending;
mod networks;
mod starting;
mod waiting;

use crate::harness::*;

fn three_hosts() -> Lab {
    Lab::new(&[("a", &[24, 24]), ("b", &[24, 24]), ("c", &[24, 24])])
}

/// A job on two hosts that runs the text after the gate has opened. Returns once both nodes run.
fn hold_two(lab: &Lab, options: &str, text: &str) -> String {
    let id = lab.submit(&format!("--nodes 2 {options}"), &format!("{NOTE_NODE}; {AWAIT_GATE}; {text}"));
    await_nodes(lab, &id, 1);
    id
}

const NOTE_NODE: &str = "echo >$LAB/scratch/$GPUDIBS_JOB_ID-$GPUDIBS_ATTEMPT-$NODE_RANK";

fn await_nodes(lab: &Lab, id: &str, attempt: u32) {
    (0..2).for_each(|rank| drop(lab.await_file(&format!("scratch/{id}-{attempt}-{rank}"))));
}

/// The pids of a node's supervisor and of its process group.
fn processes_of(lab: &Lab, id: &str, rank: usize) -> [i32; 2] {
    let claim: serde_json::Value = serde_json::from_str(&lab.file(id, "claim.json")).unwrap();
    ["supervisor", "group"].map(|role| claim["nodes"][rank]["holder"][role]["pid"].as_i64().unwrap() as i32)
}
