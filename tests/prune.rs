//! `gpudibs prune`

use serde_json::json;

use crate::harness::*;

#[test]
fn only_old_finished_jobs_go_with_all_their_attempts() {
    let lab = Lab::with_one_gpu();
    let old = lab.submit("--retries 1", "false");
    lab.await_no_process();
    let unfinished = [lab.hold(""), lab.queue("waiting", "")];
    lab.run("prune --older-than 1h").ok().prints("deleted 0 jobs");
    lab.run("prune --older-than 0s --dry-run").ok().prints(&old);
    assert_eq!(lab.names_in("pool/jobs").len(), 4);
    assert_eq!(lab.json("prune --older-than 0s")["removed"], json!([old]));
    let left = lab.names_in("pool/jobs");
    assert!(left.len() == 2 && unfinished.iter().all(|id| left.contains(id)));
    assert_eq!(lab.run("ls").ok().stderr, "");
    lab.run("prune").exits(2).says("--older-than");
}

#[test]
fn a_job_that_a_waiting_one_depends_on_stays() {
    let lab = Lab::with_one_gpu();
    let needed = lab.hold("");
    lab.queue("later", &format!("--hold --after-ok {needed}"));
    lab.open_gate();
    lab.await_no_process();
    assert_eq!(lab.json("prune --older-than 0s")["kept"], json!([needed]));
    lab.run("release later").ok();
    assert_eq!(lab.await_ran(1), "later");
}

#[test]
fn another_releases_helper_stays_while_a_supervisor_or_a_runner_uses_it() {
    let lab = Lab::with_one_gpu();
    lab.make_folder("other", 0o755);
    lab.program("sh")
        .args(["-c", &format!("cp {GPUDIBS} {HELPER} ../other && echo >>../other/gpudibs-remote")])
        .run()
        .ok();
    let other = |arguments: &[&str]| lab.program(lab.path("other/gpudibs")).args(arguments).run().ok().stdout;
    let pruned = || lab.json("prune --older-than 1h")["helpers"].as_array().unwrap().len();

    let running = other(&["submit", "--cmd", AWAIT_GATE]);
    assert_eq!(pruned(), 0);
    lab.occupy("a", 0);
    other(&["submit", "--", "true"]);
    lab.run(&format!("cancel {running}")).ok();
    assert_eq!(pruned(), 0);
    lab.run("cancel last").ok();
    lab.await_no_process();
    assert_eq!((pruned(), lab.names_in(&lab.mine("bin")).len()), (1, 1));
}
