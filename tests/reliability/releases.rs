//! The last release, built from its commit by `scripts/test`, in one pool with this one.

use serde_json::Value;

use crate::harness::{AWAIT_GATE, Lab, Ran, Run, end_process};

const RELEASED: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/release/target/debug/gpudibs");

fn released(lab: &Lab, arguments: &str) -> Ran {
    lab.program(RELEASED).args(shlex::split(arguments).unwrap()).run()
}

fn submit_released(lab: &Lab, arguments: &str) -> String {
    released(lab, &format!("submit {arguments}")).ok().stdout.trim().into()
}

/// What both releases must agree on, for each job.
fn facts(listing: &Value) -> Vec<Value> {
    let fields = [
        "job_id",
        "status",
        "host",
        "gpu_indices",
        "exit_code",
        "attempt",
        "priority",
        "held",
        "params",
        "command",
    ];
    listing["jobs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|job| fields.iter().map(|field| job[field].clone()).collect())
        .collect()
}

#[test]
fn a_pool_that_the_last_release_has_written_opens_whole() {
    let lab = Lab::with_one_gpu();
    let jobs =
        "[[jobs]]\nname = 'filed'\ncommand = ['echo', 'hi']\nhold = true\nenv = { A = 1 }\nhosts = ['a']\n";
    lab.write("work/jobs.toml", jobs);
    submit_released(&lab, "--name failed --retries 1 --cmd 'exit 3'");
    submit_released(&lab, "--name grid --sweep n=1,2 -- echo {n}");
    released(&lab, "wait --status queued,starting,running");
    let filed = released(&lab, "batch jobs.toml").ok().stdout;
    released(&lab, "priority 5 filed").ok();

    let then = facts(&released(&lab, "ls --all --json").ok().json());
    assert_eq!((then.len(), facts(&lab.json("ls --all"))), (4, then));
    lab.run("batch jobs.toml").ok().says("submitted 0 jobs");
    lab.run("release filed").ok();
    assert_eq!(lab.wait(filed.trim())["status"], "completed");
    lab.run("logs filed").ok().prints("hi");
}

#[test]
fn the_two_releases_respect_each_others_locks_and_read_and_cancel_each_others_jobs() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    let old = submit_released(&lab, &format!("--cmd '{AWAIT_GATE}'"));
    let new = lab.hold("");
    assert_ne!(lab.show(&old)["gpu_index"], lab.show(&new)["gpu_index"]);
    released(&lab, "submit --now -- true").exits(75);
    lab.run("submit --now -- true").exits(75);

    let held = lab.queue("held", "--hold");
    lab.run(&format!("priority 3 {held}")).ok();
    let listed = released(&lab, "ls --all --json").ok();
    assert_eq!((facts(&listed.json()), listed.stderr), (facts(&lab.json("ls --all")), String::new()));

    released(&lab, &format!("release {held}")).ok();
    released(&lab, &format!("cancel {new}")).ok();
    assert_eq!(lab.await_ran(1), "held");
    lab.run(&format!("cancel {old}")).ok();
    assert_eq!([&old, &new].map(|id| lab.file(id, "status")), ["cancelled\n"; 2]);
}

#[test]
fn the_last_release_lists_a_long_job_and_respects_its_lock_but_does_not_start_it() {
    let lab = Lab::with_one_gpu();
    let borrower = lab.hold("--preemptible --cpus 1");
    let limited = lab.queue("limited", "--hold --mem 1G");
    released(&lab, "submit --now -- true").exits(75);
    released(&lab, &format!("release {limited}")).exits(1);
    let listed = released(&lab, "ls --json").ok().json();
    assert_eq!(facts(&listed)[0], facts(&lab.json("ls"))[0]);
    released(&lab, "usage").ok();

    let old = submit_released(&lab, "--name old -- true");
    lab.run(&format!("cancel {borrower}")).ok();
    assert_eq!((lab.wait(&old)["status"].as_str(), lab.read("ran").as_str()), (Some("completed"), ""));

    let running = submit_released(&lab, &format!("--time 1h --cmd '{AWAIT_GATE}'"));
    lab.await_status(&running, "running");
    lab.run(&format!("update {running} --time 2h"))
        .exits(1)
        .says("an earlier release of gpudibs has started it");
}

#[test]
fn a_runner_of_the_last_release_never_starts_a_job_across_hosts_on_one() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    lab.occupy("b", 0);
    let across = lab.queue("across", "--nodes 2");
    lab.runners().into_iter().for_each(end_process);
    // The second job has to wait, and so starts runners of the last release, which then find the other ticket too.
    let first = submit_released(&lab, &format!("--cmd '{AWAIT_GATE}'"));
    let second = submit_released(&lab, "--cmd 'echo old >>$LAB/ran'");
    lab.await_status(&first, "running");
    lab.open_gate();
    lab.await_status(&second, "completed");
    assert_eq!((lab.read("ran"), lab.file(&across, "claim.json")), ("old\n".into(), String::new()));
}
