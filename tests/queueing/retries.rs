//! Trying again: by itself, and by hand.

use serde_json::json;

use crate::harness::*;

const THIRD_TIME_LUCKY: &str = "echo try $GPUDIBS_ATTEMPT; [ $GPUDIBS_ATTEMPT = 3 ]";

#[test]
fn run_follows_automatic_retries_and_each_attempt_keeps_its_logs() {
    let lab = Lab::with_one_gpu();
    let ran = lab
        .command("run --retries 5 --cmd")
        .arg(THIRD_TIME_LUCKY)
        .run()
        .ok()
        .says("attempt 1 did not succeed: exit code 1");
    assert_eq!(ran.stdout, "try 1\ntry 2\ntry 3\n");
    let job = lab.show("last");
    assert_eq!((&job["attempt"], &job["status"]), (&json!(3), &json!("completed")));
    assert_eq!(lab.file(&format!("{}.2", job["job_id"].as_str().unwrap()), "status"), "failed\n");
    assert_eq!(lab.run("logs last -f --attempt 2").ok().stdout, "try 2\n");
    assert_eq!(lab.json("ls --all")["counts"], json!({"completed": 1}));
}

#[test]
fn retries_run_out_and_the_pause_between_them_doubles() {
    let mut lab = Lab::with_one_gpu();
    lab.set("jobs.retry_delay = '300ms'");
    let id = lab.submit("--retries 2", "exit 4");
    let job = lab.wait(&id);
    assert_eq!((&job["attempt"], &job["exit_code"]), (&json!(3), &json!(4)));
    let time = |attempt: &str, file: &str, field: &str| {
        let record: serde_json::Value =
            serde_json::from_str(&lab.file(&format!("{id}{attempt}"), file)).unwrap();
        serde_json::from_value::<gpudibs_pool::Timestamp>(record[field].clone()).unwrap()
    };
    for (before, after, backoff) in [("", ".2", 300), (".2", ".3", 600)] {
        assert_eq!(
            time(after, "job.json", "not_before").since(time(before, "end.json", "finished_at")).as_millis(),
            backoff
        );
        assert!(time(after, "claim.json", "started_at") >= time(after, "job.json", "not_before"));
    }
}

#[test]
fn a_job_that_is_lost_is_retried_with_no_command() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit("--retries 1", &format!("[ $GPUDIBS_ATTEMPT = 2 ] || {AWAIT_GATE}"));
    lab.await_status(&id, "running");
    lab.crash(&id);
    lab.await_status(&format!("{id}.2"), "completed");
    assert_eq!(lab.file(&id, "status"), "lost\n");
}

#[test]
fn no_automatic_retry_follows_a_cancel() {
    let mut lab = Lab::with_one_gpu();
    lab.set("jobs.retry_delay = '1h'");
    let running = lab.hold("--retries 3");
    assert_eq!(lab.json(&format!("cancel {running}"))["jobs"][0]["attempt"], 1);

    let braked = lab.submit("--retries 3", "false");
    eventually("it waits out the brake", || {
        lab.show(&braked)["reason"].to_string().contains("the next may start in")
    });
    let job = lab.json(&format!("cancel {braked}"))["jobs"][0].take();
    assert_eq!((&job["attempt"], &job["status"]), (&json!(2), &json!("cancelled")));
    lab.await_no_process();
    assert_eq!(lab.names_in("pool/jobs").len(), 3);
}

#[test]
fn a_cancel_that_finds_a_retry_due_publishes_it_and_cancels_it() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("--retries 1");
    eventually("nothing is starting runners", || {
        !lab.processes().iter().any(|(_, line)| line.contains(" reconcile "))
    });
    end_process(lab.runners()[0]);
    lab.crash(&id);
    // As if its supervisor had died right after these two steps.
    let end = json!({"version": 1, "status": "failed", "exit_code": 1, "reason": null, "finished_at": gpudibs_pool::Timestamp::now(), "retry": true});
    lab.write(&format!("pool/jobs/{id}/end.json"), end.to_string());
    lab.write(&format!("pool/jobs/{id}/status"), "failed\n");
    lab.run(&format!("cancel {id}")).ok();
    assert_eq!(lab.file(&format!("{id}.2"), "status"), "cancelled\n");
}

#[test]
fn cancels_that_race_a_stream_of_retries_always_stop_it() {
    let lab = Lab::with_one_gpu();
    for round in 0..12 {
        let id = lab.submit("--retries 1000", "false");
        (0..round).for_each(|_| drop(lab.run("locks")));
        let ended = lab.json(&format!("cancel {id}"))["jobs"][0].take();
        lab.await_no_process();
        assert_eq!((&ended["finished"], &lab.show(&id)["attempt"]), (&json!(true), &ended["attempt"]));
    }
}

#[test]
fn retry_keeps_the_id_and_the_environment_and_may_change_the_needs() {
    let lab = Lab::new(&[("small", &[12]), ("big", &[80])]);
    let id = lab.submit(
        "--host small,big --strategy fit --env KEPT=yes",
        "echo $KEPT $GPUDIBS_HOST; [ $GPUDIBS_HOST = big ] || { echo CUDA out of memory >&2; exit 1; }",
    );
    assert_eq!(lab.wait(&id)["status"], "oom");
    lab.on_probe("exit 1");
    lab.run("retry last").exits(1);
    lab.on_probe("");
    lab.run("retry last --gpus 9").exits(2).says("no host could ever");
    assert_eq!(lab.run("retry --status oom --min-free-mem-gb 40").ok().stdout.trim(), id);
    let job = lab.wait(&id);
    assert_eq!((&job["status"], &job["attempt"]), (&json!("completed"), &json!(2)));
    assert_eq!(
        ["logs last --attempt 1", "logs last"].map(|command| lab.run(command).stdout),
        ["yes small\n", "yes big\n"]
    );
    lab.run("retry --status oom").ok().says("no job to retry");
}

#[test]
fn of_several_retries_of_one_job_at_once_one_wins() {
    let lab = Lab::new(&[("a", &[24; 4])]);
    for _ in 0..5 {
        let id = lab.submit(
            "",
            &format!("[ $GPUDIBS_ATTEMPT = 2 ] && echo $GPUDIBS_JOB_ID >>$LAB/ran && {AWAIT_GATE}"),
        );
        lab.wait(&id);
        let retries: Vec<_> = (0..4).map(|_| lab.command(&format!("retry {id}")).spawn().unwrap()).collect();
        let mut codes: Vec<_> = retries.into_iter().map(|retry| retry.run().code.unwrap()).collect();
        codes.sort();
        assert_eq!(codes, [0, 1, 1, 1]);
        eventually("it runs", || lab.read("ran").contains(&id));
        assert_eq!(lab.json(&format!("cancel {id}"))["jobs"][0]["attempt"], 2);
        assert_eq!(lab.read("ran").matches(&id).count(), 1);
    }
}
