//! `--on-end`

use crate::harness::*;

const NOTE: &str =
    "--on-end 'echo $GPUDIBS_JOB_NAME:$GPUDIBS_STATUS:$GPUDIBS_EXIT_CODE:$GPUDIBS_ATTEMPT >>$LAB/ran'";

#[test]
fn it_runs_once_however_a_job_ends() {
    let lab = Lab::with_one_gpu();
    let lost = lab.hold(&format!("--name lost {NOTE}"));
    lab.submit(&format!("--name cancelled {NOTE}"), "true");
    lab.submit(&format!("--name skipped --after-ok lost {NOTE}"), "true");
    lab.submit(&format!("--name retried --retries 2 {NOTE}"), "exit 3");
    lab.submit(&format!("--name good {NOTE}"), "true");
    lab.run(&format!("submit --now --name refused {NOTE} -- true")).exits(75);
    lab.run("cancel cancelled").ok();
    lab.crash(&lost);
    // All of these find the same dead job.
    let sweeps: Vec<_> = (0..4).map(|_| lab.command("clean-locks").spawn().unwrap()).collect();
    sweeps.into_iter().for_each(|sweep| drop(sweep.run().ok()));
    lab.await_no_process();
    let mut notes: Vec<String> = lab.read("ran").lines().map(Into::into).collect();
    notes.sort();
    assert_eq!(
        notes,
        [
            "cancelled:cancelled::1",
            "good:completed:0:1",
            "lost:lost::1",
            "retried:failed:3:3",
            "skipped:skipped::1"
        ]
    );
}

#[test]
fn the_users_default_applies_unless_it_is_replaced_or_turned_off() {
    let lab = Lab::with_one_gpu();
    lab.write("home/.config/gpudibs/config.toml", "on_end = 'echo $GPUDIBS_JOB_ID $PWD >>$LAB/ran'\n");
    lab.submit("--on-end ''", "true");
    lab.submit("--on-end true", "true");
    let id = lab.submit("", "true");
    lab.await_no_process();
    assert_eq!(lab.read("ran"), format!("{id} {}\n", lab.path("work").display()));
}

#[test]
fn its_failure_or_its_hanging_changes_nothing_and_holds_no_gpu() {
    let mut lab = Lab::with_one_gpu();
    let failing = lab.submit("--on-end 'echo no mail >&2; exit 9'", "true");
    lab.await_no_process();
    lab.run(&format!("run --on-end '{AWAIT_GATE}' -- true")).ok();
    lab.run("run --now -- true").ok();
    lab.open_gate();
    lab.set("jobs.on_end_timeout = '200ms'");
    let hanging = lab.submit("--on-end 'sleep 600 & sleep 600'", "true");
    lab.await_no_process();
    assert_has(lab.file(&failing, "on_end.log"), "no mail\ngpudibs: the text failed (exit status: 9)");
    assert_has(lab.await_file(&format!("pool/jobs/{hanging}/on_end.log")), "killed after 200ms");
    assert_eq!(lab.json("ls")["counts"], serde_json::json!({"completed": 4}));
}

#[test]
fn its_text_is_kept_as_privately_as_the_environment() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit(&format!("--on-end ': s3cret; echo >$LAB/hooked; {AWAIT_GATE}'"), "env");
    lab.await_file("hooked");
    assert!(lab.processes().iter().all(|(_, line)| !line.contains("s3cret")));
    assert_eq!(
        lab.program("grep").args(["-rl", "s3cret", "../pool/jobs"]).run().stdout,
        format!("../pool/jobs/{id}/env\n")
    );
}
