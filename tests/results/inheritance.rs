//! A dependant or a retry sees what was left for it.

use crate::harness::*;

on_all! {
    fn a_dependant_reads_what_its_dependency_wrote_and_runs_its_own_code(lab) {
        lab.write("work/model.txt", "stale\n");
        lab.write("work/report.sh", "cat model.txt; echo first");
        lab.commit();
        for (train, report) in [("--snapshot", "--snapshot"), ("--snapshot", ""), ("", "--snapshot")] {
            lab.write("work/report.sh", "echo earlier code");
            let trained = lab.submit(&format!("--hold --host n1 {train}"), "echo {gpudibs.id} >model.txt");
            lab.write("work/report.sh", "cat model.txt");
            let reported = lab.submit(&format!("--host n1 --after-ok {trained} {report}"), "sh report.sh");
            lab.run(&format!("release {trained}")).ok();
            lab.wait(&reported);
            assert_eq!(lab.file(&reported, "stdout.log"), format!("{trained}\n"), "{train}, then {report}");
        }
    }
}

#[test]
fn without_the_disk_a_retry_finds_its_checkpoint_after_an_edit_and_its_output_on_another_host() {
    let lab = Lab::with_two_nodes().over_ssh("").with_unshared(&["n1", "n2"], "");
    lab.write("work/checkpoint", "stale\n");
    let id = lab.submit("--host n1", "cat version checkpoint $GPUDIBS_OUTPUT/step; echo $GPUDIBS_ATTEMPT >checkpoint; echo step $GPUDIBS_ATTEMPT >$GPUDIBS_OUTPUT/step");
    lab.wait(&id);
    lab.write("work/version", "edited\n");
    lab.run("retry last").ok();
    lab.wait(&id);
    assert_eq!(lab.file(&format!("{id}.2"), "stdout.log"), "edited\n1\nstep 1\n");
    lab.write("work/version", "again\n");
    lab.run("retry last --host n2").ok();
    lab.wait(&id);
    assert_eq!(lab.file(&format!("{id}.3"), "stdout.log"), "again\nstep 2\n");
    assert_has(lab.file(&format!("{id}.3"), "stderr.log"), "not to be had here: checkpoint");
}

#[test]
fn without_the_disk_an_artifact_reaches_a_snapshot_here_and_keeps_a_job_in_the_checkout_from_a_stale_one() {
    let lab = Lab::new(&[("near", &[24]), ("far", &[24])]).over_ssh("").with_unshared(&["far"], "");
    lab.write("work/model.txt", "stale\n");
    let trained = lab.submit("--host far --artifact model.txt", "echo fresh >model.txt");
    assert_eq!(
        lab.run(&format!("run --snapshot --after-ok {trained} -- cat model.txt")).ok().stdout,
        "fresh\n"
    );
    lab.run(&format!("run --after-ok {trained} -- cat model.txt"))
        .exits(125)
        .says("has a newer model.txt; with --snapshot");
}

#[test]
fn a_dependant_gets_the_artifact_that_its_dependency_wrote_whatever_was_written_there_since() {
    let lab = Lab::with_one_gpu();
    lab.run("run --name first --artifact model --cmd 'echo A >model'").ok();
    lab.run("run --artifact model --cmd 'echo B >model'").ok();
    assert_eq!(lab.run("run --snapshot --after-ok first -- cat model").ok().stdout, "A\n");

    let ids = lab.submit("--snapshot --sweep n=1,2 --max-running 1 --artifact model", "echo {n} >model");
    lab.run("wait last").ok();
    assert_eq!(
        lab.run(&format!("run --after-ok {} -- cat model", ids.lines().next().unwrap())).ok().stdout,
        "1\n"
    );
}
