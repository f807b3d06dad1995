//! Whose turn it is, the owner's limits, and what a waiting job is told.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_users_jobs_go_by_priority_then_by_age_and_both_can_be_changed() {
    let lab = Lab::with_one_gpu();
    let running = lab.hold("");
    for (name, options) in [
        ("old", ""),
        ("new", ""),
        ("low", "--priority -1"),
        ("high", "--priority 5"),
        ("raised", ""),
        ("held", "--priority 9"),
    ] {
        lab.queue(name, options);
    }
    lab.run("priority -9 raised").ok();
    assert_eq!(lab.json("priority 7 raised")["jobs"][0]["priority"], 7);
    assert_eq!(lab.json("hold held")["jobs"][0]["held"], true);
    lab.run(&format!("hold {running}")).exits(1).says("is running, not waiting");
    for (name, place) in
        [("raised", "next in line"), ("high", "2nd in line"), ("low", "5th in line"), ("held", "on hold")]
    {
        assert_has(&lab.show(name)["reason"], place);
    }
    lab.open_gate();
    assert_eq!(lab.await_ran(5), "raised high old new low");
    lab.await_no_process();
    lab.run("release held").ok();
    assert!(lab.await_ran(6).ends_with("low held"));
}

#[test]
fn a_large_job_keeps_cards_from_small_ones_and_from_a_fresh_submit_but_lends_them_to_a_short_one() {
    let lab = Lab::new(&[("a", &[24; 4])]);
    lab.change_gpu("a", 3, json!({"utilization_gpu": 3}));
    lab.hold("--time 1h");
    let large = lab.queue("large", "--gpus 4");
    (0..3).for_each(|_| drop(lab.queue("small", "")));
    lab.queue("long", "--time 2h");
    lab.run("submit --now -- true").exits(75).says(&format!("job {} is ahead", &large[large.len() - 8..]));
    lab.queue("short", "--time 10m");
    assert_eq!(lab.await_ran(1), "short");
    lab.open_gate();
    assert!(lab.await_ran(6).starts_with("short large "));
}

#[test]
fn a_large_job_keeps_cards_on_one_host_only() {
    let lab = Lab::new(&[("a", &[24; 2]), ("b", &[24; 2])]);
    lab.hold("--host a");
    lab.hold("--host b");
    lab.queue("large", "--gpus 2");
    let small = lab.queue("small", "");
    assert_eq!(lab.wait(&small)["status"], "completed");
    let is_kept = |host| lab.run(&format!("submit --dry-run --now --host {host} -- true")).code == Some(75);
    eventually("the runners agree", || is_kept("a") != is_kept("b"));
}

#[test]
fn a_job_that_outside_use_keeps_from_running_blocks_no_other() {
    let lab = Lab::new(&[("a", &[24; 4])]);
    lab.occupy("a", 3);
    let large = lab.queue("large", "--gpus 4");
    lab.run("run --now -- true").ok();
    eventually("show says what the host lacks", || {
        lab.run(&format!("show {large}"))
            .stdout
            .contains("a  3 of 4 free: GPU 3 in use outside gpudibs, by outsider")
    });
    lab.run("ls").prints("next in line; a: 3 of 4 free");
}

#[test]
fn a_user_at_the_limit_waits_although_cards_are_free() {
    let mut lab = Lab::new(&[("a", &[24; 4])]);
    lab.set("limits.gpus_per_user = 2");
    lab.run("submit --gpus 3 -- true").exits(2).says("the pool allows 2 per user");
    let submits: Vec<_> =
        (0..6).map(|_| lab.command("submit --cmd").arg(AWAIT_GATE).spawn().unwrap()).collect();
    submits.into_iter().for_each(|submit| drop(submit.run().ok()));
    eventually("two run", || lab.json("ls")["counts"] == json!({"queued": 4, "running": 2}));
    lab.run("ls").prints("the pool allows 2 GPUs per user");
    lab.run("submit --now -- true").exits(75).says("the pool allows 2 GPUs per user");
    lab.run("run --gpus 0 -- true").ok();
    assert_eq!(lab.locks().len(), 2);
    lab.open_gate();
    lab.run("wait --status queued,starting,running").ok();
}

#[test]
fn the_pool_sets_a_default_and_a_longest_time() {
    let mut lab = Lab::with_one_gpu();
    lab.set("limits.max_time = '2h'");
    lab.run("submit --time 3h -- true").exits(2).says("a time of 3h is above the pool's limit of 2h");
    assert_has(lab.file(&lab.submit("", "true"), "job.json"), r#""time_limit_ms": 7200000"#);
    lab.set("limits.default_time = '500ms'");
    let id = lab.submit("", "sleep 600");
    assert_eq!(lab.wait(&id)["status"], "timeout");
    lab.run(&format!("retry {id} --time 3h")).exits(2).says("above the pool's limit");
}

#[test]
fn the_lock_of_a_job_that_was_given_up_does_not_count_against_the_limit() {
    let mut lab = Lab::new(&[("a", &[24]), ("gone", &[24])]);
    lab.set("limits.gpus_per_user = 1");
    let id = lab.hold("--host gone");
    lab.crash(&id);
    for file in ["pool/locks/GPU-gone-0.lock".into(), format!("pool/jobs/{id}/claim.json")] {
        lab.write(&file, lab.read(&file).replace("pid:[", "pid:[9"));
    }
    lab.set("ssh.command = ['false']\n[[hosts]]\nname = 'gone'\ntransport = 'ssh'");
    lab.run("submit --now --host a -- true").exits(75).says("1 GPU per user");
    lab.run("clean-locks --force gone").ok();
    lab.run("run --now --host a -- true").ok();
}
