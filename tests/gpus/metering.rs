//! What supervisors, runners and probes record of the cards' load, and what follows from it.

use gpudibs_policy::Occupant;
use gpudibs_pool::{Pool, Timestamp, load_history};
use serde_json::{Value, json};

use crate::harness::*;

fn quick_lab(cards: &[u64]) -> Lab {
    let mut lab = Lab::new(&[("a", cards)]);
    lab.set("probe.interval = '50ms'\njobs.idle_after = '300ms'");
    lab
}

fn await_job(lab: &Lab, id: &str, what: &str, condition: impl Fn(&Value) -> bool) {
    eventually(what, || condition(&lab.show(id)));
}

/// Who was on the first card, in the minutes that have a sample.
fn occupants(lab: &Lab) -> Vec<Occupant> {
    let (pool, now) = (Pool::open(&lab.path("pool")).unwrap(), Timestamp::now().minute());
    let samples = load_history::read(&pool, "a", now - 5..now + 1).remove("GPU-a-0");
    samples.into_iter().flatten().flatten().map(|sample| sample.occupant).collect()
}

#[test]
fn a_job_records_its_peak_and_mean() {
    let lab = quick_lab(&[24]);
    let id = lab.hold("");
    lab.change_gpu("a", 0, json!({"utilization_gpu": 90, "memory_used_mb": 20480}));
    await_job(&lab, &id, "the peak is seen", |job| job["peak_gpu_utilization"] == 90);
    lab.change_gpu("a", 0, json!({"utilization_gpu": 10, "memory_used_mb": 1024}));
    await_job(&lab, &id, "the mean falls", |job| job["mean_gpu_utilization"].as_u64() < Some(40));
    lab.open_gate();
    let job = lab.wait(&id);
    assert_eq!((&job["peak_gpu_memory_mb"], &job["peak_gpu_utilization"]), (&json!(20480), &json!(90)));
    assert!((1..10_000).contains(&job["mean_gpu_memory_mb"].as_u64().unwrap()), "{job:#}");
    lab.run(&format!("show {id}")).ok().prints("peak 20 GB, mean").prints("peak 90 %, mean");
}

#[test]
fn an_idle_card_and_a_card_that_was_not_given_are_flagged() {
    let lab = quick_lab(&[24, 24, 24, 24]);
    let id = lab.submit("--gpu-ids 0,1", &format!("setsid sleep 1000 & echo $! >../worker; {AWAIT_GATE}"));
    lab.change_gpu("a", 0, json!({"utilization_gpu": 90}));
    lab.change_gpu("a", 2, json!({"processes": [{"pid": lab.await_file("worker").parse::<u32>().unwrap()}]}));
    lab.change_gpu("a", 3, json!({"processes": [{"pid": std::process::id()}]}));
    eventually("both are flagged", || {
        lab.run("ls").stdout.contains("also runs on GPU 2, which it was not given; GPU 1 idle for")
    });
    assert_eq!(lab.show(&id)["flags"], json!(["stray", "idle"]));
    lab.run("gpus").ok().prints("z0%").prints("z held but idle");
    lab.change_gpu("a", 1, json!({"utilization_gpu": 50}));
    await_job(&lab, &id, "it is busy again", |job| job["flags"] == json!(["stray"]));
}

#[test]
fn an_idle_timeout_ends_a_job_only_when_all_its_cards_are_known_to_be_idle() {
    let lab = quick_lab(&[24, 24]);
    lab.change_gpu("a", 1, json!({"utilization_gpu": null}));
    let id = lab.hold("--gpus 2 --idle-timeout 1s");
    await_job(&lab, &id, "one card is idle for longer", |job| {
        job["reason"].as_str().is_some_and(|why| {
            why.starts_with("GPU 0 idle for") && !why.ends_with(" 0s") && !why.ends_with(" 1s")
        })
    });
    lab.change_gpu("a", 1, json!({"utilization_gpu": 0}));
    let job = lab.wait(&id);
    assert_eq!(
        (&job["status"], &job["reason"]),
        (&json!("timeout"), &json!("its GPUs were idle for 1s, its --idle-timeout"))
    );
    lab.run("submit --gpus 0 --idle-timeout 1h -- true").exits(2).says("needs a GPU");
}

#[test]
fn a_sample_that_hangs_does_not_hold_up_the_end_of_its_job() {
    let lab = quick_lab(&[24]);
    let id = lab.hold("");
    lab.on_probe("echo >$LAB/hung; until [ -e $LAB/well ]; do sleep 0.05; done");
    lab.await_file("hung");
    lab.open_gate();
    assert_eq!(lab.wait(&id)["status"], "completed");
    assert!(lab.processes().iter().any(|(_, line)| line.ends_with(" sample ")));
    lab.write("well", "");
}

#[test]
fn a_probe_records_the_load_once_a_minute() {
    let lab = Lab::with_one_gpu();
    lab.occupy("a", 0);
    let first = Timestamp::now().minute();
    (0..4).for_each(|_| drop(lab.run("gpus").ok()));
    let seen = occupants(&lab);
    assert!(seen[0] == Occupant::Outsider && seen.len() as i64 <= Timestamp::now().minute() - first + 1);
}

/// Each writes its next sample when the minute turns.
#[test]
fn supervisors_and_runners_record_the_load_with_no_command_at_work() {
    let (running, waiting) = (quick_lab(&[24]), Lab::with_one_gpu());
    running.hold("");
    waiting.occupy("a", 0);
    waiting.submit("", "true");
    for lab in [&running, &waiting] {
        eventually("the launch is over", || {
            lab.processes().iter().all(|(_, line)| !line.ends_with(" serve "))
        });
        let _ = std::fs::remove_dir_all(lab.path("pool/hosts/a.load"));
    }
    eventually("both have", || {
        occupants(&running).contains(&Occupant::Job) && occupants(&waiting).contains(&Occupant::Outsider)
    });
}
