//! A sweep is one thing, to a dependant and to the commands that report on it.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_sweeps_name_and_last_stand_for_all_its_jobs() {
    let lab = Lab::with_one_gpu();
    lab.run("submit --name 'train-{n}' --sweep n=1..3 -- test {n} != 1").ok();
    for word in ["train", "last", "batch:train"] {
        lab.run(&format!("wait {word}")).exits(1).prints("2 completed, 1 failed");
    }
    lab.run("wait train-3").ok();
    assert_eq!(lab.json("harvest train --to ../saved")["jobs"].as_array().unwrap().len(), 3);
    assert_eq!(lab.run("retry last").ok().stdout.lines().count(), 1);
    assert_eq!(lab.wait(&lab.queue("report", "--after-ok train"))["status"], "skipped");
    lab.run("run --name train -- true").ok();
    lab.run("wait train").ok();
}

#[test]
fn a_waiting_dependant_follows_its_file_and_a_job_that_was_taken_out_is_withdrawn() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    let file = |values: &str, more: &str| {
        format!(
            "[[jobs]]\nname = 'train'\ncommand = 'echo {{n}} >>$LAB/ran'\nsweep = {{ n = [{values}] }}\n\
         [[jobs]]\nname = 'report'\ncommand = 'echo report >>$LAB/ran'\nafter_ok = 'train'\npriority = 1\n{more}"
        )
    };
    lab.write("work/jobs.toml", file("1, 2", "[[jobs]]\nname = 'extra'\ncommand = 'echo extra >>$LAB/ran'"));
    lab.run("batch jobs.toml").ok();
    lab.write("work/jobs.toml", file("1, 3", ""));
    lab.run("batch jobs.toml --dry-run").ok().says("would withdraw extra");
    lab.run("batch jobs.toml").ok().says("withdrew extra").says("(n=2): it is no longer in the file");
    lab.write("work/jobs.toml", file("1, 3, 4", ""));
    lab.run("batch jobs.toml").ok();
    lab.open_gate();
    lab.run("wait --batch jobs").ok();
    assert_eq!(lab.await_ran(4), "1 3 4 report");
    assert_eq!(lab.json("wait train")["jobs"].as_array().unwrap().len(), 3);
}

#[test]
fn files_that_fill_one_batch_leave_each_others_jobs_alone() {
    let lab = Lab::with_one_gpu();
    for name in ["a", "b"] {
        lab.write(
            &format!("work/{name}.toml"),
            format!("[[jobs]]\nname = '{name}'\ncommand = 'true'\nhold = true"),
        );
        lab.run(&format!("batch {name}.toml --batch both")).ok();
    }
    assert_eq!(lab.json("ls --batch both")["counts"], json!({"queued": 2}));
}

#[test]
fn a_sweep_whose_patterns_match_each_others_files_is_refused() {
    let lab = Lab::with_one_gpu();
    lab.run("submit --dry-run --sweep n=1,10 --artifact 'run{n}*' -- true")
        .exits(2)
        .says("could write the artifact run10*");
    lab.run("submit --dry-run --sweep n=1,10 --artifact 'run{n}_*' -- true").ok();
}
