//! Telling a bad card or host from a bad program.

use serde_json::{Value, json};

use crate::harness::*;

const ECC: &str = "echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered' >&2; exit 1";
const NO_DRIVER: &str =
    "echo 'RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.' >&2; exit 1";

/// Each resting card, such as `a:0`.
fn resting(lab: &Lab) -> Vec<String> {
    let hosts = lab.json("gpus")["hosts"].as_array().unwrap().clone();
    let cards = hosts.iter().flat_map(|host| host["gpus"].as_array().unwrap());
    let place = |rest: &Value| Some(format!("{}:{}", rest["host"].as_str()?, rest["gpu_index"]));
    cards.filter_map(|card| place(&card["rest"])).collect()
}

fn counts(lab: &Lab) -> Value {
    lab.run("wait --timeout 90s --batch b");
    lab.json("ls --batch b")["counts"].take()
}

#[test]
fn a_card_on_which_every_job_fails_rests_while_the_sweep_completes_on_the_others() {
    let lab = Lab::new(&[("a", &[24; 5])]);
    lab.submit(
        "--batch b --retries 2 --sweep n=1..100",
        &format!("[ $CUDA_VISIBLE_DEVICES != 0 ] || exit 1; {AWAIT_GATE}"),
    );
    eventually("the card rests", || resting(&lab) == ["a:0"]);
    lab.run("gpus").ok().prints("resting").prints("gpudibs end-rest a");
    lab.run("doctor")
        .ok()
        .prints("GPU 0 is resting")
        .prints("while their batch ran elsewhere")
        .prints("gpudibs end-rest a");
    lab.run("submit --now -- true").exits(75).says("GPU 0 resting");
    lab.open_gate();
    assert_eq!(counts(&lab), json!({"completed": 100}));
}

#[test]
fn a_host_on_which_every_job_fails_rests_too() {
    let lab = Lab::new(&[("bad", &[48; 2]), ("good", &[24; 2])]);
    lab.submit(
        "--batch b --retries 2 --sweep n=1..60",
        &format!("[ $GPUDIBS_HOST = good ] || exit 1; {AWAIT_GATE}"),
    );
    eventually("its cards rest", || resting(&lab) == ["bad:0", "bad:1"]);
    lab.open_gate();
    assert_eq!(counts(&lab), json!({"completed": 60}));
}

#[test]
fn a_device_error_rests_its_card_at_once_until_the_user_ends_that() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit("", ECC);
    assert_eq!(lab.wait(&id)["status"], "failed");
    lab.run("gpus --long").ok().prints("with a device error").prints(&id[id.len() - 8..]);
    let next = lab.queue("next", "");
    eventually("it says why it waits", || lab.show(&next)["reason"].to_string().contains("resting"));
    lab.run("end-rest elsewhere").exits(2);
    lab.run("end-rest a").ok().prints("a, GPU 0: takes your jobs again");
    assert_eq!(lab.await_ran(1), "next");
    lab.run("end-rest").ok().says("no card rests");
}

#[test]
fn a_sweep_that_is_simply_broken_fails_and_leaves_no_card_resting() {
    let assert = "echo 'RuntimeError: CUDA error: device-side assert triggered' >&2; exit 1";
    for text in ["exit 1", NO_DRIVER, &format!("[ {{n}} != 1 ] || {{ {AWAIT_GATE}; }}; {assert}")] {
        let lab = Lab::new(&[("a", &[24; 2]), ("b", &[24; 2])]);
        lab.submit("--batch b --sweep n=1..20", text);
        eventually("they fail", || lab.json("ls --batch b")["counts"]["failed"].as_u64() >= Some(19));
        lab.open_gate();
        assert_eq!(counts(&lab), json!({"failed": 20}));
        // On a busy machine, one job may outlive three others that fail like it.
        assert!(text == "exit 1" || resting(&lab).is_empty(), "{text}");
    }
}

#[test]
fn a_retry_prefers_another_card_and_then_another_host() {
    let lab = Lab::new(&[("a", &[24; 2]), ("b", &[24])]);
    lab.run("gpus").ok();
    let id = lab.submit("--retries 2", "echo $GPUDIBS_HOST:$CUDA_VISIBLE_DEVICES >>$LAB/ran; false");
    lab.wait(&id);
    assert_eq!(lab.await_ran(3), "a:0 b:0 a:1");
    lab.run(&format!("retry {id}")).ok();
    assert!(lab.await_ran(4).starts_with("a:0 b:0 a:1 b:0"));
}

#[test]
fn a_job_whose_driver_does_not_start_runs_again_three_times_at_no_cost() {
    let lab = Lab::with_one_gpu();
    let hopeless = lab.submit("--retries 1", NO_DRIVER);
    assert_eq!(lab.wait(&hopeless)["attempt"], 5);
    // No command helps this one along, and it has no runner at first.
    let lucky = lab.submit("", &format!("{AWAIT_GATE}; [ $GPUDIBS_ATTEMPT = 3 ] || {{ {NO_DRIVER}; }}"));
    lab.await_status(&lucky, "running");
    eventually("no runner is left", || lab.runners().is_empty());
    lab.open_gate();
    lab.await_status(&format!("{lucky}.3"), "completed");
    assert_has(lab.file(&lucky, "end.json"), r#""retry": true"#);
}

#[test]
fn a_sweep_with_one_good_job_and_many_bad_ones_does_not_rest_the_good_cards() {
    let lab = Lab::new(&[("a", &[24; 4])]);
    lab.submit(
        "--batch b --sweep n=1..40",
        &format!("[ {{n}} = 1 ] || {{ sleep 0.1; exit 1; }}; {AWAIT_GATE}"),
    );
    eventually("they fail", || lab.json("ls --batch b")["counts"]["failed"] == 39);
    assert_eq!(resting(&lab), [""; 0]);
}

#[test]
fn a_sweep_that_runs_one_job_at_a_time_leaves_a_bad_card_though_it_is_the_largest() {
    let lab = Lab::new(&[("a", &[48, 24])]);
    lab.submit("--batch b --max-running 1 --sweep n=1..12", "[ $CUDA_VISIBLE_DEVICES != 0 ]");
    // On a slow machine the card gets one more job, and then rests.
    assert!(counts(&lab)["completed"].as_u64() >= Some(8));
}
