//! Many at once, and the world changing between two steps.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;

use crate::harness::*;

/// Starts the submits together. Returns the places of those that started; the rest must get 75.
pub fn race(lab: &Lab, submits: usize, options: &str) -> Vec<String> {
    let text = format!("echo $GPUDIBS_HOST:$CUDA_VISIBLE_DEVICES >>$LAB/ran; {AWAIT_GATE}");
    let children: Vec<_> = (0..submits)
        .map(|_| lab.command(&format!("--json submit --now {options} --cmd")).arg(&text).spawn().unwrap())
        .collect();
    let (started, refused): (Vec<Ran>, Vec<Ran>) =
        children.into_iter().map(Run::run).partition(|ran| ran.code == Some(0));
    refused.into_iter().for_each(|ran| drop(ran.exits(75)));
    lab.open_gate();
    for ran in &started {
        assert_eq!(lab.wait(ran.json()["job_id"].as_str().unwrap())["status"], "completed");
    }
    let ran: Vec<String> = lab.read("ran").lines().map(Into::into).collect();
    assert_eq!(ran.len(), started.len());
    assert!(lab.locks().is_empty());
    ran
}

#[test]
fn of_40_submits_for_8_gpus_exactly_8_start_on_8_cards() {
    let places = race(&Lab::new(&[("a", &[24; 4]), ("b", &[48; 4])]), 40, "");
    assert_eq!((places.len(), BTreeSet::from_iter(&places).len()), (8, 8));
}

#[test]
fn racing_jobs_of_several_gpus_get_all_of_theirs_or_none() {
    let places = race(&Lab::new(&[("a", &[24; 7])]), 12, "--gpus 3");
    let cards: BTreeSet<&str> = places.iter().flat_map(|place| place["a:".len()..].split(',')).collect();
    assert_eq!((places.len(), cards.len()), (2, 6));
}

#[test]
fn of_16_submits_against_one_stale_lock_exactly_one_wins() {
    let lab = Lab::with_one_gpu();
    lab.crash(&lab.hold(""));
    assert_eq!(lab.locks(), ["GPU-a-0.lock"]);
    assert_eq!(race(&lab, 16, ""), ["a:0"]);
}

#[test]
fn a_card_that_turns_busy_between_probe_and_lock_is_passed_over() {
    let lab = Lab::new(&[("a", &[80, 24])]);
    let idle = lab.read("gpus/a.json");
    lab.occupy("a", 0);
    lab.write("gpus/busy", lab.read("gpus/a.json"));
    lab.write("gpus/a.json", idle);
    lab.on_probe("[ ! -e $LAB/pool/locks/GPU-a-0.lock ] || cp busy a.json");
    let id = lab.hold("");
    assert_eq!((place(&lab.show(&id)), lab.locks()), ("a:1".into(), vec!["GPU-a-1.lock".to_owned()]));
    assert_has(lab.file(&id, "launcher.out"), "no longer free when probed again");
}

/// A submit that has locked its card and is held in the second probe, and its job's id.
pub fn submit_up_to_the_claim(lab: &Lab) -> (std::process::Child, String) {
    lab.on_probe(&format!("if [ -e $LAB/pool/locks/GPU-a-0.lock ] && mkdir once 2>/dev/null; then echo >$LAB/verifying; {AWAIT_GATE}; fi"));
    let submit = lab.command("submit --now --cmd 'echo ran >>$LAB/ran'").spawn().unwrap();
    lab.await_file("verifying");
    (submit, lab.names_in("pool/jobs").remove(0))
}

#[test]
fn a_cancel_that_comes_before_the_claim_means_the_job_never_runs() {
    let lab = Lab::with_one_gpu();
    let (submit, id) = submit_up_to_the_claim(&lab);
    lab.run(&format!("cancel {id}")).ok();
    lab.open_gate();
    submit.run().says("cancelled");
    lab.await_no_process();
    assert_eq!(
        (lab.file(&id, "status"), lab.read("ran"), lab.locks()),
        ("cancelled\n".into(), String::new(), vec![])
    );
}

#[test]
fn ctrl_c_during_a_launch_means_the_job_never_runs() {
    let lab = Lab::with_one_gpu();
    let (submit, id) = submit_up_to_the_claim(&lab);
    signal(submit.id() as i32, Signal::SIGINT);
    assert_eq!(submit.run().exits(130).stdout, "");
    lab.open_gate();
    lab.await_no_process();
    assert_eq!(
        (lab.file(&id, "status"), lab.read("ran"), lab.locks()),
        ("cancelled\n".into(), String::new(), vec![])
    );
}

#[test]
fn a_supervisor_that_dies_before_the_claim_runs_nothing_and_is_replaced() {
    let lab = Lab::with_one_gpu();
    let (submit, _) = submit_up_to_the_claim(&lab);
    end_process(lab.json("locks")["locks"][0]["supervisor_pid"].as_i64().unwrap() as i32);
    lab.open_gate();
    assert_eq!(lab.wait(submit.run().ok().stdout.trim())["status"], "completed");
    assert_eq!(lab.read("ran").lines().count(), 1);
}

#[test]
fn on_cephfs_a_frozen_host_with_the_folders_flock_stops_nobody() {
    let lab = Lab::new(&[("a", &[24])]);
    let (library, source) =
        (lab.path("cephfs.so"), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/cephfs.c"));
    lab.program("cc").args(["-shared", "-fPIC", "-Wall", "-Werror", source, "-o"]).arg(&library).run().ok();
    let on_cephfs = |arguments: &str| {
        let mut command = lab.command(arguments);
        command.env("LD_PRELOAD", &library);
        command
    };
    lab.run("gpus").ok();
    let other_host = std::fs::File::open(lab.path("pool/locks")).unwrap();
    other_host.lock().unwrap();

    on_cephfs("doctor").run().ok();
    let text = "mkdir $LAB/on && sleep 0.05 && rmdir $LAB/on";
    let jobs = Vec::from_iter((0..8).map(|_| on_cephfs("run --cmd").arg(text).spawn().unwrap()));
    jobs.into_iter().for_each(|job| drop(job.run().ok()));
}
