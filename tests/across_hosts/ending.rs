//! How the nodes of a job end together, and whom its reason names.

use nix::sys::signal::Signal;
use serde_json::json;

use super::*;

fn assert_ends(lab: &Lab, id: &str, status: &str, reason: &str) {
    let job = lab.wait(id);
    assert_eq!(job["status"], status, "{job:#}");
    assert_has(&job["reason"], reason);
}

#[test]
fn one_nodes_failure_ends_all_and_is_the_reason() {
    let lab = three_hosts();
    let id = hold_two(&lab, "", "[ $NODE_RANK = 1 ] || sleep 600; echo KeyError: lr >&2; exit 3");
    lab.open_gate();
    lab.await_status(&id, "failed");
    assert_ends(&lab, &id, "failed", "node 1 (b): exit code 3: KeyError: lr");
    assert_eq!((lab.file(&id, "exit_code"), lab.locks()), ("3\n".into(), Vec::new()));
    lab.run(&format!("show {id}")).ok().prints("stderr.log of node 1");
}

#[test]
fn a_node_that_only_loses_touch_is_not_blamed_though_it_ends_first() {
    let lab = three_hosts();
    let text = "if [ $NODE_RANK = 0 ]; then echo 'RuntimeError: Connection closed by peer [10.0.0.2]:4242' >&2; exit 1; fi
        until [ -e $GPUDIBS_JOB_DIR/ends.d/0 ]; do sleep 0.02; done; echo 'ValueError: nan' >&2; exit 1";
    assert_ends(&lab, &lab.submit("--nodes 2", text), "failed", "node 1 (b): exit code 1: ValueError: nan");
}

#[test]
fn a_node_that_completes_frees_its_cards_and_the_job_runs_on() {
    let lab = three_hosts();
    let id = lab.submit("--nodes 2", &format!("[ $NODE_RANK = 0 ] || {AWAIT_GATE}"));
    lab.await_file(&format!("pool/jobs/{id}/ends.d/0"));
    assert_eq!(
        (lab.show(&id)["status"].take(), lab.locks().len(), lab.file(&id, "exit_code")),
        (json!("running"), 1, String::new())
    );
    lab.run(&format!("update {id} --time 1h")).ok();
    lab.run(&format!("cancel {id}")).ok();
    assert_ends(&lab, &id, "cancelled", "cancelled by its user");
}

#[test]
fn a_retry_starts_only_when_every_node_is_over() {
    let mut lab = three_hosts();
    lab.set("jobs.kill_grace = '5m'");
    let text = format!(
        "[ $GPUDIBS_ATTEMPT = 1 ] || exit 0
         [ $NODE_RANK = 0 ] || {{ until [ -e $LAB/ready ]; do sleep 0.02; done; exit 3; }}
         trap 'echo >$LAB/stopped' TERM; echo >$LAB/ready; {AWAIT_GATE}"
    );
    let id = lab.submit("--nodes 2 --retries 1", &text);
    lab.await_file("stopped");
    lab.run("clean-locks").ok();
    assert_eq!((lab.show(&id)["attempt"].take(), lab.file(&id, "end.json")), (json!(1), String::new()));
    lab.open_gate();
    lab.await_status(&format!("{id}.2"), "completed");
}

#[test]
fn a_node_that_dies_is_blamed_and_one_without_a_supervisor_is_stopped() {
    let lab = three_hosts();
    let id = hold_two(&lab, "", ":");
    let ([first, _], [second, group]) = (processes_of(&lab, &id, 0), processes_of(&lab, &id, 1));
    lab.freeze_pid(second);
    signal(-group, Signal::SIGKILL);
    [first, second].into_iter().for_each(end_process);
    lab.await_status(&id, "lost");
    assert_ends(&lab, &id, "lost", "node 1 (b): it died together with its supervisor");
}

#[test]
fn the_other_nodes_stop_when_one_is_silent_for_too_long() {
    let mut lab = three_hosts();
    lab.set("jobs.node_timeout = '1s'");
    let id = hold_two(&lab, "", ":");
    let frozen = lab.freeze_pid(processes_of(&lab, &id, 1)[0]);
    lab.await_file(&format!("pool/jobs/{id}/ends.d/0"));
    assert_eq!(lab.show(&id)["status"], "running");
    frozen.into_iter().for_each(|pid| signal(pid, Signal::SIGCONT));
    assert_ends(&lab, &id, "lost", "node 1 (b): its supervisor was silent for 1s");
}

#[test]
fn every_node_is_warned_and_the_job_is_resumed_once_all_have_saved() {
    let lab = three_hosts();
    let text = format!(
        "[ $GPUDIBS_ATTEMPT = 1 ] || exec ls $GPUDIBS_OUTPUT
         save() {{ [ $NODE_RANK = 1 ] || until [ -e $GPUDIBS_JOB_DIR/ends.d/0 ]; do sleep 0.02; done; : >$GPUDIBS_OUTPUT/$NODE_RANK; exit; }}
         trap save USR1; {NOTE_NODE}; {AWAIT_GATE}"
    );
    let id = lab.submit("--nodes 2 --time 2h --signal USR1@1h --resumes 1", &text);
    await_nodes(&lab, &id, 1);
    lab.run(&format!("update {id} --time 1h1ms")).ok();
    lab.await_file(&format!("pool/jobs/{id}/end.json"));
    assert_has(lab.file(&id, "end.json"), "exited after the warning");
    lab.await_file(&format!("pool/jobs/{id}.2/end.json"));
    assert_eq!(lab.names_in(&format!("pool/jobs/{id}/output")), ["0", "1"]);
}

#[test]
fn a_node_that_fails_before_its_command_gives_the_job_its_exit_code_though_the_other_has_completed() {
    let lab = three_hosts().with_witness();
    let setup =
        "[ $NODE_RANK = 0 ] || { until [ -e $GPUDIBS_JOB_DIR/ends.d/0 ]; do sleep 0.02; done; false; }";
    let id = lab.submit(&format!("--nodes 2 --setup '{setup}'"), "../witness true");
    assert_ends(&lab, &id, "failed", "node 1");
    assert_eq!(lab.show(&id)["exit_code"], 125);
    lab.await_no_process();
    assert_eq!(lab.judge(&[id]).assert_clean().runs, 1);
}

#[test]
fn a_time_limit_and_a_requeue_end_all_nodes() {
    let lab = three_hosts();
    assert_ends(
        &lab,
        &lab.submit("--nodes 2 --time 500ms", "sleep 600"),
        "timeout",
        "reached its time limit",
    );
    let text =
        format!("[ $GPUDIBS_ATTEMPT$NODE_RANK != 21 ] || {GPUDIBS} requeue; {NOTE_NODE}; {AWAIT_GATE}");
    let id = lab.submit("--nodes 2", &text);
    await_nodes(&lab, &id, 1);
    lab.run(&format!("requeue {id}")).ok();
    await_nodes(&lab, &id, 3);
}

#[test]
fn as_root_an_extension_that_one_host_refuses_holds_on_none() {
    let lab = three_hosts().with_accounts();
    let id = hold_two(&lab, "--host a,b --gpus 2 --time 1h", ":");
    lab.command_as(USERS[0], "book --host b --at 'in 2h' --for 1h").run().ok();
    let ends_by = |host| {
        serde_json::from_str::<serde_json::Value>(&lab.read(&format!("pool/locks/GPU-{host}-0.lock")))
            .unwrap()["ends_by"]
            .as_str()
            .unwrap()[..13]
            .to_owned()
    };
    let hours = |limit: u64| {
        [0, 60].map(|slack| {
            (gpudibs_pool::Timestamp::now() + std::time::Duration::from_secs(limit * 3600 - slack))
                .to_string()[..13]
                .to_owned()
        })
    };
    lab.run(&format!("update {id} --time +5h")).exits(1).says("on b, user1 has booked");
    assert!(hours(1).contains(&ends_by("a")) && lab.show(&id)["time_limit_seconds"] == 3600.0);
    lab.run(&format!("update {id} --time +10m")).ok();
    assert_eq!(lab.show(&id)["time_limit_seconds"], 4200.0);
}

#[test]
fn the_idle_timeout_counts_the_cards_of_all_nodes() {
    let lab = three_hosts();
    let id = hold_two(&lab, "", ":");
    lab.change_gpu("b", 0, json!({"utilization_gpu": 90}));
    lab.run(&format!("update {id} --idle-timeout 1s")).ok();
    let idle_seconds = || {
        serde_json::from_str::<serde_json::Value>(&lab.file(&id, "usage.json")).ok().and_then(|usage| {
            usage["idle_since"]["0"]
                .as_str()
                .map(String::from)
                .zip(usage["sampled_at"].as_str().map(String::from))
        })
    };
    eventually("the first node has reached the timeout", || {
        idle_seconds().is_some_and(|(since, sampled)| since[..19] < sampled[..19])
    });
    eventually("the busy card counts", || lab.show(&id)["peak_gpu_utilization"] == 90);
    assert_eq!(lab.show(&id)["status"], "running");
    lab.change_gpu("b", 0, json!({"utilization_gpu": 0}));
    assert_ends(&lab, &id, "timeout", "idle for 1s");
}

#[test]
fn a_dry_run_of_clean_locks_judges_a_job_by_all_its_nodes() {
    let lab = three_hosts();
    let id = hold_two(&lab, "", "[ $NODE_RANK = 0 ] || sleep 600");
    lab.open_gate();
    lab.await_file(&format!("pool/jobs/{id}/ends.d/0"));
    let ([supervisor, group], runners) = (processes_of(&lab, &id, 1), lab.runners());
    runners.into_iter().for_each(end_process);
    lab.freeze_pid(supervisor);
    signal(-group, Signal::SIGKILL);
    end_process(supervisor);
    let settled = || lab.json("clean-locks --dry-run")["settled"].take();
    eventually("the node is proved dead", || settled() != json!([]));
    assert_has(settled(), "lost");
}

#[test]
fn a_retry_takes_another_card_of_the_same_model_before_another_model() {
    let lab = Lab::new(&[("a", &[32]), ("b", &[40]), ("c", &[32, 32])]);
    let job = lab.wait(&lab.submit("--nodes 2 --retries 1", "[ $GPUDIBS_ATTEMPT$NODE_RANK != 11 ]"));
    assert_eq!(job["nodes"], json!([{"host": "a", "gpu_indices": [0]}, {"host": "c", "gpu_indices": [1]}]));
}
