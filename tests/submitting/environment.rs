//! The variables that a job sees, and setup text.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::harness::*;

#[test]
fn a_job_inherits_the_submitters_variables_less_those_bound_to_a_login() {
    let lab = Lab::with_one_gpu();
    let variables = [
        ("MINE", "a b\nc"),
        ("PYTHONUNBUFFERED", ""),
        ("SSH_AUTH_SOCK", "/x"),
        ("DISPLAY", ":0"),
        ("CUDA_VISIBLE_DEVICES", "5"),
        ("TMPDIR", "/no/such"),
    ];
    let seen = lab.command("run --env EXTRA=x=y -- env -0").envs(variables).run().ok().stdout;
    let seen: Vec<&str> = seen.split('\0').collect();
    for entry in ["MINE=a b\nc", "EXTRA=x=y", "PYTHONUNBUFFERED=", "CUDA_VISIBLE_DEVICES=0"] {
        assert!(seen.contains(&entry), "{entry} in {seen:?}");
    }
    for name in ["SSH_AUTH_SOCK=", "DISPLAY=", "TMPDIR=", "GPUDIBS_SUPERVISED=", "gpudibs_"] {
        assert!(!seen.iter().any(|entry| entry.starts_with(name)), "{name} in {seen:?}");
    }
}

#[test]
fn values_need_not_be_utf8() {
    let lab = Lab::with_one_gpu();
    lab.command("run --cmd 'printf %s \"$RAW\" | od -An -tx1'")
        .env("RAW", OsStr::from_bytes(b"\xff\x01"))
        .run()
        .ok()
        .prints("ff 01");
}

#[test]
fn clean_env_keeps_only_what_is_named() {
    let lab = Lab::with_one_gpu();
    let ran = lab
        .command("run --clean-env --env KEPT --cmd 'echo $KEPT ${MINE-unset} $HOME'")
        .envs([("MINE", "1"), ("KEPT", "2")])
        .run()
        .ok();
    assert_eq!(ran.stdout, format!("2 unset {}\n", lab.path("home").display()));
}

#[test]
fn a_secret_is_in_the_private_file_and_nowhere_else() {
    let lab = Lab::with_one_gpu();
    let ran = lab
        .command("--json submit --env TOKEN=s3cret-one --cmd")
        .arg(AWAIT_GATE)
        .env("KEY", "s3cret-two")
        .run()
        .ok();
    let id = ran.json()["job_id"].as_str().unwrap().to_owned();
    lab.await_status(&id, "running");
    assert!(lab.processes().iter().all(|(_, line)| !line.contains("s3cret")));
    lab.open_gate();
    lab.wait(&id);
    assert!(!(ran.stdout + &ran.stderr + &lab.run("show last").stdout).contains("s3cret"));
    assert_eq!(
        lab.program("grep").args(["-rl", "s3cret", "../pool/jobs", "../pool/hosts"]).run().stdout,
        format!("../pool/jobs/{id}/env\n")
    );
    assert_has(lab.file(&id, "job.json"), "\"TOKEN\"");
}

#[test]
fn setup_text_runs_first_sees_no_arguments_and_cannot_change_the_gpus() {
    let lab = Lab::with_one_gpu();
    lab.write("work/sloppy.sh", "false\nexport SEEN=\"$#$UNSET\" CUDA_VISIBLE_DEVICES=0,1,2\nset -eu\n");
    let ran = lab
        .run("run --setup '. ./sloppy.sh' -- sh -c 'echo $SEEN $CUDA_VISIBLE_DEVICES; exit 3' one two")
        .exits(3);
    assert_eq!(ran.stdout, "0 0\n");
}

#[test]
fn setup_text_that_fails_anywhere_fails_the_job_before_its_command() {
    let lab = Lab::with_one_gpu();
    for setup in [
        "false",
        ". /no/such/activate; export A=1",
        "module load cuda",
        "exit 0",
        "if broken",
        "set -u; echo $UNSET",
    ] {
        let job = lab.command("--json run --cmd 'echo >$LAB/ran' --setup").arg(setup).run().json();
        assert_eq!(job["status"], "failed", "{setup}");
        assert_has(&job["reason"], "did not start: the setup text");
    }
    assert_eq!(lab.read("ran"), "");
}

#[test]
fn a_job_is_starting_until_its_setup_is_through() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit(&format!("--setup '{AWAIT_GATE}'"), "cat $GPUDIBS_JOB_DIR/{status,pid}");
    assert_eq!(
        (lab.file(&id, "status"), &lab.show(&id)["status"]),
        ("starting\n".into(), &"starting".into())
    );
    lab.open_gate();
    let pid = lab.wait(&id)["remote_pid"].take();
    assert_eq!(lab.file(&id, "stdout.log"), format!("running\n{pid}\n"));
}

#[test]
fn module_is_found_although_no_login_defined_it() {
    let lab = Lab::with_one_gpu();
    lab.write("modules/init/bash", "module() { export LOADED=$2; }\n");
    lab.command("run --setup 'module load cuda' -- printenv LOADED")
        .env("MODULESHOME", lab.path("modules"))
        .run()
        .ok()
        .prints("cuda");
}
