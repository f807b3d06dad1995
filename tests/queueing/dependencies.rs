//! Jobs that wait for other jobs.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_failure_skips_the_chain_behind_it_but_not_after_any() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    let first = lab.submit("--name first", &format!("{AWAIT_GATE}; [ -e fixed ] && echo first >>$LAB/ran"));
    let second = lab.queue("second", "--after-ok first");
    let third = lab.queue("third", "--after-ok second");
    lab.queue("tidy", "--after-any first --after-any third");
    lab.run("ls")
        .prints(&format!("waits for first {} to complete", &first[first.len() - 8..]))
        .prints("to end, and for 1 more");
    lab.run("submit --now --after-ok first -- true").exits(75).says("it depends on first");

    lab.open_gate();
    assert_eq!(lab.await_ran(1), "tidy");
    lab.await_status(&third, "skipped");
    assert_has(&lab.show(&second)["reason"], "which ended as failed");
    lab.run("wait third").exits(1);

    lab.write("work/fixed", "");
    assert_eq!(lab.run("retry --status failed,skipped").ok().stdout.lines().count(), 3);
    assert_eq!(lab.await_ran(4), "tidy first second third");
}

#[test]
fn a_dependency_that_has_ended_is_judged_at_once() {
    let lab = Lab::with_one_gpu();
    lab.run("run --name good -- true").ok();
    lab.run("run --name bad -- false").exits(1);
    lab.run("run --now --after-ok good --after-any bad -- true").ok();
    assert_eq!(lab.json("submit --after-ok bad -- true")["status"], "skipped");
    lab.run("run --after-ok bad -- true").exits(125).says("skipped");
}

#[test]
fn an_unknown_dependency_or_an_impossible_dependant_is_refused() {
    let lab = Lab::with_one_gpu();
    lab.run("submit --after-ok nothing -- true")
        .exits(2)
        .says("the dependency is unknown: there is no job `nothing`");
    lab.hold("--name first");
    lab.run("submit --after-ok first --gpus 2 -- true").exits(2).says("no host could ever");
    assert!(lab.names_in(&lab.mine("tickets")).is_empty());
}

#[test]
fn a_dependant_waits_through_automatic_retries() {
    let lab = Lab::with_one_gpu();
    lab.submit("--name flaky --retries 2", &format!("{AWAIT_GATE}; [ $GPUDIBS_ATTEMPT = 3 ]"));
    lab.queue("after", "--after-ok flaky");
    lab.open_gate();
    assert_eq!(lab.await_ran(1), "after");
    assert_eq!(lab.show("flaky")["attempt"], 3);
}

#[test]
fn a_dependency_that_crashes_on_a_host_that_the_dependant_cannot_use_is_still_settled() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    let first = lab.hold("--host a");
    lab.queue("after", &format!("--host b --after-any {first}"));
    eventually("both hosts have a runner", || lab.names_in(&lab.mine("runners")).len() == 2);
    lab.crash(&first);
    assert_eq!(lab.await_ran(1), "after");
}

#[test]
fn cancelling_a_whole_chain_cancels_each_job() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    (0..3).for_each(|_| drop(lab.queue("link", "--after-ok last")));
    lab.run("cancel --status queued,running").ok();
    assert_eq!(lab.json("ls")["counts"], json!({"cancelled": 4}));
}

#[test]
fn a_dependency_that_is_retried_before_the_dependant_starts_is_waited_for_again() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    let plug = lab.submit("--host b", "sleep 600");
    let first =
        lab.submit("--host a", "until [ -e go$GPUDIBS_ATTEMPT ]; do sleep 0.02; done; echo first >>$LAB/ran");
    let second = lab.queue("second", &format!("--host b --after-ok {first}"));
    lab.write("work/go1", "");
    lab.wait(&first);
    lab.run(&format!("retry {first}")).ok();
    lab.run(&format!("cancel {plug}")).ok();
    lab.run("run --host b -- true").ok();
    assert_has(&lab.show(&second)["reason"], "waits for");
    lab.write("work/go2", "");
    assert_eq!(lab.await_ran(3), "first first second");
}

#[test]
fn a_runner_settles_a_crashed_job_of_the_other_kind_for_its_dependant() {
    for (first, second) in [("--gpus 1", "--gpus 0"), ("--gpus 0", "--gpus 1")] {
        let lab = Lab::with_one_gpu();
        let id = lab.hold(first);
        lab.queue("next", &format!("{second} --after-any {id}"));
        eventually("the runner is at rest", || {
            lab.program("grep").args(["-rq", "free_cores", &format!("../{}", lab.mine("runners"))]).run().code
                == Some(0)
        });
        lab.crash(&id);
        assert_eq!(lab.await_ran(1), "next");
    }
}
