//! Jobs that are warned, resumed, pre-empted and updated, and that have processors and memory set aside.

mod preemption;
mod resources;
mod resuming;
mod training;
mod updating;
mod users;

use serde_json::Value;

use crate::harness::*;

/// Options with which a job is warned once [`warn`] is called, and otherwise not for an hour.
const WARNABLE: &str = "--time 2h --signal USR1@1h";

/// Shortens a running job's limit, so that its warning is due.
fn warn(lab: &Lab, id: &str) {
    lab.run(&format!("update {id} --time 1h1ms")).ok();
}

/// Waits until the job's present attempt has printed this.
fn await_output(lab: &Lab, id: &str, text: &str) {
    eventually(&format!("{id} prints {text}"), || lab.run(&format!("logs {id}")).stdout.contains(text));
}

/// `attempt` is the name of an attempt's folder.
fn end_of(lab: &Lab, attempt: &str) -> Value {
    serde_json::from_str(&lab.await_file(&format!("pool/jobs/{attempt}/end.json"))).unwrap()
}

/// The job's state and the number of its attempt, such as `completed 2`.
fn standing(job: &Value) -> String {
    format!("{} {}", job["status"].as_str().unwrap(), job["attempt"])
}
