//! Supervisors, jobs and launchers that die, and what the next command makes of it.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn with_the_supervisor_killed_the_lock_holds_and_the_exit_code_is_recorded() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold_then("", "exit 7");
    end_process(lab.supervisor(&id));
    lab.run("clean-locks --force a").ok();
    lab.run("submit --now -- true").exits(75);
    assert_eq!(lab.show(&id)["status"], "running");

    lab.open_gate();
    assert_eq!(lab.await_file(&format!("pool/jobs/{id}/exit_code")), "7");
    let job = lab.wait(&id);
    assert_eq!((&job["status"], &job["exit_code"]), (&json!("failed"), &json!(7)));
    assert_eq!((lab.file(&id, "status"), lab.locks()), ("failed\n".into(), vec![]));
}

#[test]
fn with_the_supervisor_killed_a_cancel_still_ends_every_descendant() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit("", "setsid sh -c 'trap \"\" TERM; echo $$ >$LAB/worker; exec sleep 600' & wait");
    let worker = lab.await_file("worker").parse().unwrap();
    end_process(lab.supervisor(&id));
    lab.run(&format!("cancel {id}")).ok();
    assert!(!is_alive(worker));
    assert_eq!((lab.file(&id, "status"), lab.locks()), ("cancelled\n".into(), vec![]));
}

#[test]
fn an_exit_code_outlives_a_supervisor_that_dies_before_publishing_it() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold_then("--setup :", "exit 7");
    let [watchdog, supervisor] = lab.freeze(&id);
    lab.open_gate();
    lab.await_file(&format!("pool/jobs/{id}/.exit_code"));
    end_process(supervisor);
    end_process(watchdog);
    assert_eq!(lab.wait(&id)["exit_code"], 7);
    assert_eq!(lab.file(&id, "exit_code"), "7\n");
}

#[test]
fn a_supervisor_that_is_stopped_in_its_jobs_last_moment_is_continued() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit("", "kill -STOP $(cut -d ' ' -f 4 /proc/$PPID/stat); echo last words; exit 7");
    assert_eq!(lab.wait(&id)["exit_code"], 7);
    assert_eq!(lab.file(&id, "stdout.log"), "last words\n");
}

#[test]
fn a_script_whose_supervisor_was_gone_before_bash_began_publishes_its_exit_code() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit("", "exit 7");
    lab.wait(&id);
    let folder = lab.path(&format!("pool/jobs/{id}"));
    std::fs::remove_file(folder.join("exit_code")).unwrap();
    let mut script = lab.program(folder.join("launch.sh"));
    script.env("GPUDIBS_SUPERVISED", lab.supervisor(&id).to_string()).run().exits(7);
    assert_eq!(lab.file(&id, "exit_code"), "7\n");
}

#[test]
fn with_the_script_killed_the_supervisor_writes_the_exit_code() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("");
    signal(lab.file(&id, "pid").trim().parse().unwrap(), Signal::SIGKILL);
    lab.await_status(&id, "failed");
    assert_eq!(
        (lab.file(&id, "exit_code"), &lab.show(&id)["reason"]),
        ("137\n".into(), &json!("killed by SIGKILL"))
    );
}

#[test]
fn a_job_that_died_with_its_supervisor_is_lost_after_any_command() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("");
    lab.crash(&id);
    eventually("a command that knows nothing of the job settles it", || {
        lab.run("locks").ok();
        lab.file(&id, "status") == "lost\n"
    });
    assert!(lab.locks().is_empty());
    assert_eq!(lab.show(&id)["exit_code"], json!(null));
}

#[test]
fn a_job_that_is_cancelled_after_it_died_with_its_supervisor_has_an_exit_code() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("");
    lab.crash(&id);
    lab.run(&format!("cancel {id}")).ok();
    assert_eq!((lab.file(&id, "status"), lab.file(&id, "exit_code")), ("cancelled\n".into(), "137\n".into()));
}

#[test]
fn clean_locks_says_what_it_does_and_why_and_leaves_live_locks() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    let (dead, _live) = (lab.hold(""), lab.hold(""));
    lab.crash(&dead);
    lab.run("clean-locks --dry-run")
        .ok()
        .prints("would remove")
        .prints(&format!("would settle job {dead} as lost"));
    assert_eq!((lab.locks().len(), lab.file(&dead, "status")), (2, "running\n".into()));
    lab.run("clean-locks")
        .ok()
        .prints("a: removed the lock of")
        .prints("its supervisor and its job are gone");
    assert_eq!((lab.locks(), lab.file(&dead, "status")), (vec!["GPU-a-1.lock".into()], "lost\n".into()));
    let again = lab.run("clean-locks").ok();
    assert_eq!(again.stdout + &again.stderr, "");
}

#[test]
fn a_lock_in_doubt_is_held_until_it_is_forced() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    let id = lab.hold("--host a");
    lab.crash(&id);
    lab.write("pool/locks/GPU-a-0.lock", lab.read("pool/locks/GPU-a-0.lock").replace("pid:[", "pid:[9"));
    lab.write("pool/locks/GPU-b-0.lock", "rubbish");
    lab.run("submit --now -- true").exits(75).says("GPU-b-0.lock is damaged");
    lab.run("clean-locks").ok().prints("clean-locks --force a").prints("clean-locks --force b");
    assert_eq!(lab.locks().len(), 2);
    assert_eq!(lab.json("clean-locks --force b")["removed"].as_array().unwrap().len(), 1);
    assert_eq!(lab.locks(), ["GPU-a-0.lock"]);
    lab.run("clean-locks --force a").ok();
    assert!(lab.locks().is_empty());
}

#[test]
fn a_lock_is_swept_even_when_the_probe_has_broken() {
    let lab = Lab::with_one_gpu();
    lab.crash(&lab.hold(""));
    lab.on_probe("exit 1");
    lab.run("clean-locks").ok().prints("removed");
    assert!(lab.locks().is_empty());
}

#[test]
fn a_job_whose_submit_died_is_cancelled_and_not_left_queued() {
    let lab = Lab::with_one_gpu();
    lab.on_probe(&format!("echo >$LAB/probing; {AWAIT_GATE}"));
    let mut submit = lab.command("submit -- true").spawn().unwrap();
    lab.await_file("probing");
    eventually("the job is published", || lab.run("show last").stdout.contains("queued"));
    submit.kill().unwrap();
    submit.wait().unwrap();
    assert_has(&lab.wait("last")["reason"], "its submit died");
}

#[test]
fn settling_mends_a_status_that_disagrees_with_the_end() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("");
    lab.crash(&id);
    let end = json!({"version": 1, "status": "completed", "exit_code": 0, "reason": null, "finished_at": gpudibs_pool::Timestamp::now()});
    lab.write(&format!("pool/jobs/{id}/end.json"), end.to_string());
    assert_eq!(lab.wait(&id)["status"], "completed");
    assert_eq!((lab.file(&id, "status"), lab.locks()), ("completed\n".into(), vec![]));
}

#[test]
fn a_supervisor_whose_folder_is_deleted_still_frees_its_gpu_and_leaves() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("");
    std::fs::remove_dir_all(lab.path(&format!("pool/jobs/{id}"))).unwrap();
    lab.open_gate();
    lab.await_no_process();
    assert!(lab.locks().is_empty());
}

#[test]
fn a_host_with_a_new_machine_id_proves_its_reboot_by_the_card_being_there_and_empty() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("");
    lab.crash(&id);
    for name in [format!("pool/jobs/{id}/claim.json"), "pool/locks/GPU-a-0.lock".into()] {
        let mut record: serde_json::Value = serde_json::from_str(&lab.read(&name)).unwrap();
        (record["holder"]["boot_id"], record["holder"]["machine_id"]) = (json!("earlier"), json!("another"));
        lab.write(&name, record.to_string());
    }
    lab.occupy("a", 0);
    lab.run("clean-locks");
    assert_eq!((lab.locks().len(), lab.file(&id, "status")), (1, "running\n".into()));
    lab.change_gpu("a", 0, json!({"process_count": 0, "processes": [], "memory_used_mb": 0, "memory_free_mb": 24_000, "utilization_gpu": 0}));
    lab.run("run --now -- true").ok();
    assert_eq!(lab.wait(&id)["reason"], "its host rebooted");
}
