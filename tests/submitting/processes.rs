//! How a job's processes start, and how they are ended.

use std::os::unix::process::CommandExt;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

/// Workers as torchrun makes them, each in its own session. One is an orphan, and one ignores TERM.
const WORKERS: &str = r#"
    setsid sh -c 'echo $$ >$LAB/plain; exec sleep 600' &
    (setsid sh -c 'echo $$ >$LAB/orphan; exec sleep 600' &)
    setsid sh -c 'trap "" TERM; echo $$ >$LAB/stubborn; exec sleep 600' &
"#;

fn workers(lab: &Lab) -> [i32; 3] {
    ["plain", "orphan", "stubborn"].map(|name| lab.await_file(name).parse().unwrap())
}

#[test]
fn a_cancel_ends_every_descendant_and_frees_the_gpu_before_it_returns() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit("", &format!("{WORKERS} wait"));
    let workers = workers(&lab);
    lab.run(&format!("cancel {id}")).ok().says("cancelled");
    assert_eq!((workers.map(is_alive), lab.locks()), ([false; 3], vec![]));
    assert_eq!(
        ["status", "exit_code", "stderr.log"].map(|name| lab.file(&id, name)),
        ["cancelled\n", "143\n", ""]
    );
    lab.run(&format!("cancel {id}")).ok().says("had already ended");
}

#[test]
fn what_a_command_leaves_behind_is_ended_before_the_gpu_is_freed() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit("", &format!("{WORKERS} {AWAIT_GATE}"));
    let workers = workers(&lab);
    lab.open_gate();
    assert_eq!(lab.wait(&id)["status"], "completed");
    assert_eq!(workers.map(is_alive), [false; 3]);
}

#[test]
fn a_job_gets_its_grace_period_to_save_its_work() {
    let mut lab = Lab::with_one_gpu();
    lab.set("jobs.kill_grace = '1h'");
    let id = lab.submit("", &format!("trap 'echo >$LAB/asked; {AWAIT_GATE}; echo saved; exit 3' TERM; echo >$LAB/ready; sleep 600 & wait"));
    lab.await_file("ready");
    let cancel = lab.command(&format!("cancel {id}")).spawn().unwrap();
    lab.await_file("asked");
    lab.run("submit --now -- true").exits(75);
    lab.open_gate();
    cancel.run().ok();
    assert_eq!(
        ["status", "exit_code", "stdout.log"].map(|name| lab.file(&id, name)),
        ["cancelled\n", "3\n", "saved\n"]
    );
}

#[test]
fn the_cancel_file_alone_ends_a_job() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("");
    lab.write(&format!("pool/jobs/{id}/cancel"), "");
    lab.await_status(&id, "cancelled");
}

#[test]
fn a_time_limit_ends_a_job_even_if_it_is_stopped() {
    let lab = Lab::with_one_gpu();
    let job = lab.wait(&lab.submit("--time 1s", "kill -STOP $$; sleep 600"));
    assert_eq!((&job["status"], &job["reason"]), (&json!("timeout"), &json!("reached its time limit of 1s")));
}

#[test]
fn a_job_starts_with_default_signals_no_mask_and_no_stray_descriptors() {
    let lab = Lab::with_one_gpu();
    let careless = |command: &str| {
        format!("trap '' HUP INT QUIT PIPE USR1; exec 7</dev/null; exec {GPUDIBS} run -- {command}")
    };
    let run = |command| lab.program("bash").args(["-c", &careless(command)]).run().ok().stdout;
    assert_eq!(
        run("grep -E 'Sig(Blk|Ign)' /proc/self/status"),
        "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n"
    );
    // The fourth is the one that `ls` reads the list with.
    assert_eq!(run("ls /proc/self/fd"), "0\n1\n2\n3\n");
    assert_eq!(run("readlink /proc/self/fd/0"), "/dev/null\n");
}

#[test]
fn a_process_with_brackets_and_spaces_in_its_name_is_found() {
    let lab = Lab::with_one_gpu();
    std::os::unix::fs::symlink("/bin/sh", lab.path("work/a) Z 1 (b")).unwrap();
    let id =
        lab.submit("", "setsid './a) Z 1 (b' -c 'echo $$ >$LAB/worker; while :; do sleep 1; done' & wait");
    let worker = lab.await_file("worker").parse().unwrap();
    lab.run(&format!("cancel {id}")).ok();
    assert!(!is_alive(worker));
}

#[test]
fn a_job_submitted_by_a_job_outlives_it() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    let outer = lab.submit("", &format!("{GPUDIBS} submit --name inner --cmd '{AWAIT_GATE}'"));
    assert_eq!(lab.wait(&outer)["status"], "completed");
    assert_eq!(lab.show("inner")["finished"], false);
    lab.open_gate();
    assert_eq!(lab.wait("inner")["status"], "completed");
}

fn run_in_own_group(lab: &Lab) -> std::process::Child {
    // The tests may have been started with these signals ignored, as by nohup.
    let run = lab
        .program("env")
        .args(["--default-signal=HUP,INT", GPUDIBS, "run", "--cmd"])
        .arg(format!("echo >$LAB/ready; {AWAIT_GATE}"))
        .process_group(0)
        .spawn()
        .unwrap();
    lab.await_file("ready");
    run
}

#[test]
fn ctrl_c_in_run_cancels_the_job() {
    let lab = Lab::with_one_gpu();
    let run = run_in_own_group(&lab);
    signal(-(run.id() as i32), Signal::SIGINT);
    run.run().exits(130);
    assert_eq!((&lab.show("last")["status"], lab.locks()), (&json!("cancelled"), vec![]));
}

#[test]
fn a_hang_up_in_run_leaves_the_job_running() {
    let lab = Lab::with_one_gpu();
    let run = run_in_own_group(&lab);
    signal(-(run.id() as i32), Signal::SIGHUP);
    assert_eq!(run.run().code, None);
    lab.open_gate();
    assert_eq!(lab.wait("last")["status"], "completed");
}
