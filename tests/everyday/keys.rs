//! `submit --key`

use std::collections::BTreeSet;

use crate::harness::*;

const COUNTED: &str = "echo $GPUDIBS_JOB_ID >>$LAB/ran";

fn ids_of_racing_submits(lab: &Lab, options: &str) -> Vec<BTreeSet<String>> {
    let submit = |_| lab.command(&format!("submit {options} --cmd")).arg(COUNTED).spawn().unwrap();
    let ids = |submit: std::process::Child| submit.run().ok().stdout.lines().map(String::from).collect();
    Vec::from_iter((0..6).map(submit)).into_iter().map(ids).collect()
}

on_all! {
    fn racing_submits_of_one_key_make_one_job(lab) {
        let ids = ids_of_racing_submits(&lab, "--key one");
        assert!(ids.iter().all(|other| *other == ids[0] && other.len() == 1), "{ids:?}");
        assert_eq!(lab.wait(ids[0].first().unwrap())["key"], "one");
        assert_eq!(lab.read("ran").lines().count(), 1);
    }
}

#[test]
fn a_sweep_with_a_key_is_submitted_once_and_each_call_prints_all_its_jobs() {
    let lab = Lab::with_one_gpu();
    let ids = ids_of_racing_submits(&lab, "--key grid --name grid --sweep n=1..3 --env N={n}");
    assert!(ids.iter().all(|other| *other == ids[0] && other.len() == 3), "{ids:?}");
    lab.run("wait --batch grid").ok();
    let more = lab.submit("--key grid --name grid --sweep n=1..4 --env N={n}", COUNTED);
    lab.run("wait --batch grid").ok();
    assert_eq!((more.lines().count(), lab.read("ran").lines().count()), (4, 4));
}

#[test]
fn a_key_outlasts_its_jobs_end_and_a_prune() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit("--key k", "echo out; exit 3");
    lab.wait(&id);
    lab.run("run --key k --cmd 'echo out; exit 3'").exits(3).prints("out").says("has that key already");
    lab.run("submit --key k -- true").ok().prints(&id).says("has another command");
    assert_eq!(lab.json("submit --dry-run --key k -- true")["existing_job_id"], id);
    lab.run("prune --older-than 0s").ok();
    assert_eq!(lab.json("submit --key k -- true")["job_id"], id);
    assert_ne!(lab.submit("--key other", "true"), id);
}

#[test]
fn a_submit_that_was_refused_or_killed_leaves_its_key_free() {
    let lab = Lab::with_one_gpu();
    let holder = lab.hold("");
    lab.run("submit --now --key k -- true").exits(75);
    lab.run(&format!("cancel {holder}")).ok();

    lab.on_probe(&format!("[ -e $LAB/killed ] || {AWAIT_GATE}"));
    let mut doomed = lab.command("submit --key k --cmd").arg(COUNTED).spawn().unwrap();
    eventually("it has taken the key", || {
        lab.shell(&format!("ls ../{}/*/1", lab.mine("keys"))).code == Some(0)
    });
    doomed.kill().and_then(|()| doomed.wait()).unwrap();
    lab.write("killed", "");
    lab.open_gate();
    let id = lab.submit("--key k", COUNTED);
    assert_eq!((lab.wait(&id)["status"].as_str(), lab.read("ran")), (Some("completed"), format!("{id}\n")));
}
