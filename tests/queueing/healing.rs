//! What could make the queue stand still beside a free card.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

fn await_settled_runner(lab: &Lab) -> i32 {
    eventually("only the runner is at work", || {
        lab.runners().len() == 1 && lab.processes().iter().all(|(_, line)| !line.contains(" reconcile "))
    });
    lab.runners()[0]
}

on_all! {
    fn a_retry_in_a_limited_batch_does_not_wait_behind_its_own_dependant(lab) {
        lab.write("work/jobs.toml", r#"
            [defaults]
            batch = "b"
            max_running = 1
            [[jobs]]
            name = "train"
            sweep = { n = [1, 2] }
            env = { LAB = "LAB_ROOT" }
            cmd = "echo train{n} >>$LAB/ran; [ {n} = 1 ] || until [ -e $LAB/gate ]; do sleep 0.02; done; [ {n}$GPUDIBS_ATTEMPT != 11 ]"
            [[jobs]]
            name = "report"
            after_any = ["train"]
            env = { LAB = "LAB_ROOT" }
            cmd = "echo report >>$LAB/ran"
        "#.replace("LAB_ROOT", lab.root().to_str().unwrap()));
        lab.run("batch jobs.toml").ok();
        assert_eq!(lab.await_ran(2), "train1 train2");
        eventually("the first has ended", || lab.json("ls --batch b")["counts"]["failed"] == 1);
        lab.run("retry --status failed").ok();
        lab.open_gate();
        lab.run("wait --timeout 90s --batch b").ok();
        assert_eq!(lab.read("ran").lines().count(), 4);
    }
}

#[test]
fn a_job_on_hold_takes_no_place_in_its_batch_and_one_that_is_to_be_retried_keeps_its_place() {
    let mut lab = Lab::new(&[("a", &[24; 2])]);
    lab.set("jobs.retry_delay = '1s'");
    lab.queue("held", "--batch b --max-running 1 --hold");
    let flaky = lab.submit("--batch b --retries 1", &format!("{AWAIT_GATE}; echo flaky >>$LAB/ran; false"));
    lab.await_status(&flaky, "running");
    lab.queue("last", "--batch b");
    lab.open_gate();
    assert_eq!(lab.await_ran(3), "flaky flaky last");
}

#[test]
fn the_queue_goes_on_after_the_pool_has_been_moved() {
    let lab = Lab::with_one_gpu();
    let running = lab.hold("");
    lab.queue("waiting", "");
    await_settled_runner(&lab);
    std::fs::rename(lab.path("pool"), lab.path("moved")).unwrap();
    lab.open_gate();
    assert_eq!(lab.await_ran(1), "waiting");
    lab.run(&format!("--pool ../moved wait {running}")).ok();
}

#[test]
fn any_command_replaces_a_stopped_runner_and_clean_locks_says_only_what_it_has_done() {
    for (arguments, prints) in [("clean-locks", "a: started a runner"), ("submit -- true", "")] {
        let lab = Lab::with_one_gpu();
        lab.hold("");
        lab.queue("job", "");
        let runner = await_settled_runner(&lab);
        assert_eq!(lab.json("clean-locks")["revived"], json!([]));
        signal(runner, Signal::SIGSTOP);
        eventually("it has stopped", || gpudibs_locks::ProcessId::of(runner).is_stopped());
        lab.run(arguments).ok().prints(prints);
        lab.open_gate();
        assert_eq!(lab.await_ran(1), "job");
        assert!(!is_alive(runner));
    }
}

#[test]
fn a_stopped_supervisor_defeats_neither_a_cancel_nor_a_time_limit() {
    let lab = Lab::new(&[("a", &[24; 2])]);
    let (cancelled, limited) = (lab.hold(""), lab.submit("--time 3s", "exec sleep 600"));
    [&cancelled, &limited].into_iter().for_each(|id| signal(lab.supervisor(id), Signal::SIGSTOP));
    assert_eq!(lab.json(&format!("cancel {cancelled}"))["jobs"][0]["status"], "cancelled");
    lab.await_status(&limited, "timeout");
}

#[test]
fn a_job_whose_host_has_left_the_pool_says_so_and_has_no_place_in_line() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    lab.hold("--host a");
    lab.hold("--host b");
    let (pinned, other) = (lab.queue("pinned", "--host b"), lab.queue("other", ""));
    lab.write("pool/hosts.txt", "a\n");
    assert_has(&lab.show(&pinned)["reason"], "its host b has left the pool");
    assert_has(&lab.show(&other)["reason"], "next in line");
    lab.run(&format!("cancel {pinned}")).ok();
    lab.run(&format!("retry {pinned} --host a")).ok();
    lab.open_gate();
    assert_eq!(lab.wait(&pinned)["host"], "a");
}

#[test]
fn a_dependant_is_skipped_while_every_host_stays_full() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    let first = lab.queue("first", "");
    let second = lab.queue("second", &format!("--after-ok {first}"));
    let third = lab.queue("third", &format!("--after-ok {second}"));
    lab.run(&format!("cancel {first}")).ok();
    lab.await_status(&third, "skipped");
    eventually("the runner has left", || lab.runners().is_empty());
}

#[test]
fn a_runner_that_waits_for_a_core_sees_a_new_job_for_a_card() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    (0..std::thread::available_parallelism().unwrap().get()).for_each(|_| drop(lab.hold("--gpus 0")));
    lab.queue("extra", "--gpus 0");
    eventually("both runners are up", || lab.runners().len() == 2);
    lab.submit("--batch b --hold --sweep n=1,2", &format!("echo $GPUDIBS_HOST >>$LAB/ran; {AWAIT_GATE}"));
    lab.run("release --batch b").ok();
    assert!(["a b", "b a"].contains(&&*lab.await_ran(2)));
}
