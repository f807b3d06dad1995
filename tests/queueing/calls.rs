//! How the work on the pool grows with the queue, counted in steps on its files and in probes.

use serde_json::json;

use crate::harness::faults::StepCounter;
use crate::harness::*;

/// The steps of runners for each of ten hand-offs, while `dependants` jobs wait for a sweep of `jobs`.
fn hand_off(jobs: usize, dependants: usize) -> f64 {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    let text = "echo {n} >>$LAB/ran; [ {n} != 1 ] && [ {n} != 11 ] || until [ -e $LAB/gate{n} ]; do sleep 0.02; done";
    lab.submit(&format!("--name first --sweep n=1..{jobs}"), text);
    let last = lab.submit(&format!("--after-ok first --sweep n=1..{dependants}"), "true");
    assert!(lab.file(last.lines().last().unwrap(), "job.json").len() < 4000);
    lab.open_gate();
    lab.await_ran(1);
    let counter = StepCounter::start(&lab, |step| step.role == "runner");
    lab.write("gate1", "");
    lab.await_ran(11);
    let steps = counter.steps();
    lab.end_all();
    std::fs::remove_dir_all(lab.path(&lab.mine("tickets"))).unwrap();
    steps as f64 / 10.0
}

#[test]
fn a_hand_off_takes_no_more_steps_for_long_dependencies() {
    let (small, large) = (hand_off(30, 30), hand_off(300, 300));
    assert!(large <= 2.0 * small, "{small} and {large}");
}

#[test]
fn dependants_of_many_jobs_wait_for_a_retry_and_are_skipped_as_soon_as_one_fails() {
    let lab = Lab::new(&[("a", &[24; 2])]);
    let text = format!(
        "[ {{n}} != 20 ] || {{ {AWAIT_GATE}; }}; [ {{n}} != 3 ] || until [ -e $LAB/gate$GPUDIBS_ATTEMPT ]; do sleep 0.02; done; [ {{n}}.$GPUDIBS_ATTEMPT != 3.1 ]"
    );
    lab.submit("--name first --sweep n=1..20", &text);
    let [strict, lenient] = ["ok", "any"].map(|kind| lab.queue(kind, &format!("--after-{kind} first")));
    assert_has(&lab.show(&lenient)["reason"], "depends on 20 jobs");
    assert_has(lab.file(&lenient, "job.json"), r#""version": 2"#);
    lab.write("gate1", "");
    lab.await_status(&strict, "skipped");
    assert_has(&lab.show(&strict)["reason"], "which ended as failed");

    lab.run("retry --status failed,skipped").ok();
    lab.run("prune --older-than 0s").ok();
    lab.open_gate();
    eventually("only the retry runs", || {
        lab.json("ls --batch first")["counts"] == json!({"completed": 19, "running": 1})
    });
    assert_eq!(lab.read("ran"), "");
    lab.write("gate2", "");
    lab.run(&format!("wait --timeout 90s {strict} {lenient}")).ok();
}

#[test]
fn a_runner_that_starts_late_reads_a_long_queue_from_one_file() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    lab.submit("--sweep n=1..200", "true");
    lab.runners().into_iter().for_each(end_process);
    eventually("the tickets have been copied", || {
        lab.run("ls --status queued").ok();
        lab.read(&lab.mine("tickets.json")).matches("_true_").count() >= 200 - 16
    });
    let counter = StepCounter::start(&lab, |step| step.name.starts_with("open users/*/tickets/"));
    lab.runners().into_iter().for_each(end_process);
    lab.run("clean-locks").ok();
    eventually("the runner has probed", || {
        lab.shell("grep -rq GPU- ../pool/users/*/runners").code == Some(0)
    });
    assert!(counter.steps() < 100, "{}", counter.steps());
}

#[test]
fn finding_a_batch_takes_no_more_steps_among_many() {
    let steps = |batches: usize| {
        let lab = Lab::with_one_gpu();
        lab.run("run --batch wanted -- true").ok();
        let pool = gpudibs_pool::Pool::open(&lab.path("pool")).unwrap();
        for number in 0..batches {
            gpudibs_jobs::Batch::ensure(&pool, &format!("other-{number}"), "other", None).unwrap();
        }
        lab.run("ls --batch wanted").ok();
        let counter = StepCounter::start(&lab, |step| step.role == "launcher");
        lab.run("ls --batch wanted").ok().prints("1 completed");
        counter.steps()
    };
    assert_eq!(steps(100), steps(1000));
}

#[test]
fn retrying_a_batch_on_a_full_pool_probes_no_more_than_submitting_it() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    // A runner's probes are not the command's.
    lab.on_probe("! grep -qa serve /proc/$PPID/cmdline || echo >>$LAB/probes");
    let probes = |arguments: &str| {
        lab.write("probes", "");
        lab.run(arguments).ok();
        lab.read("probes").len()
    };
    let submit = probes("submit --batch b --sweep n=1..300 -- true {n}");
    lab.run("cancel --batch b").ok();
    assert_eq!((probes("retry --batch b"), submit), (2, 2));
    assert_eq!(lab.json("ls --batch b")["counts"], json!({"queued": 300}));
}
