//! `gpudibs batch`

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

/// A job that appends `says` to the file `ran`.
fn job(name: &str, says: &str, more: &str) -> String {
    format!("[[jobs]]\nname = '{name}'\ncommand = 'echo {says} >>$LAB/ran'\n{more}\n")
}

fn submitted(lab: &Lab, options: &str) -> usize {
    lab.run(&format!("batch jobs.toml {options}")).ok().stdout.lines().count()
}

#[test]
fn a_file_has_defaults_dependencies_sweeps_and_values_as_typed() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[80; 2])]);
    let file = r#"
        version = 1
        [defaults]
        env = { SEED = 1, LR = 0.10 }
        max_running = 1
        time = "1h"
        [[jobs]]
        name = "report"
        after_ok = ["baseline", "grid"]
        command = ["sh", "-c", "echo $0 >>$LAB/ran", "report,$HOME"]
        gpus = 0
        [[jobs]]
        name = "baseline"
        command = "echo $SEED $LR $GPUDIBS_HOST $CUDA_VISIBLE_DEVICES >>$LAB/ran"
        gpus = 2
        gpu_model = "80G"
        hosts = ["a", "b"]
        env = { SEED = 2 }
        artifacts = ["out/metrics.json"]
        [[jobs]]
        name = "grid"
        command = "echo {wd}/{n} >>$LAB/ran"
        sweep = { wd = [0.10, "a,b"], n = "1..2" }
    "#;
    lab.write("work/jobs.toml", format!("\u{feff}{}", file.replace('\n', " \r\n")));
    lab.run("batch jobs.toml --check").ok().prints("6 jobs, 6 to be submitted");
    lab.run("batch jobs.toml --dry-run").ok().prints("baseline  b:0,1").prints("queue");
    assert!(lab.names_in("pool/jobs").is_empty());
    assert_eq!(submitted(&lab, ""), 6);
    assert_eq!(lab.await_ran(6), "2 0.10 b 0,1 0.10/1 0.10/2 a,b/1 a,b/2 report,$HOME");
    lab.run("wait --batch jobs").ok();
}

#[test]
fn a_second_run_submits_only_what_is_new_even_after_a_prune() {
    let lab = Lab::with_one_gpu();
    let mut file = job("a", "a", "") + &job("s", "{n}", "sweep = { n = [1, 2] }");
    lab.write("work/jobs.toml", &file);
    assert_eq!(
        (submitted(&lab, "--max-launch 2"), submitted(&lab, "--max-launch 2"), submitted(&lab, "")),
        (2, 1, 0)
    );
    lab.await_no_process();
    lab.run("prune --older-than 0s").ok().prints("deleted 3 jobs");
    file = file.replace("[1, 2]", "[1, 2, 3]") + &job("b", "b", "after_ok = 'a'");
    lab.write("work/jobs.toml", &file);
    assert_eq!(lab.command("batch ../work/jobs.toml").run().ok().stdout.lines().count(), 2);
    assert_eq!(lab.await_ran(5), "a 1 2 3 b");
    assert_eq!(submitted(&lab, "--batch again"), 5);
}

#[test]
fn standard_input_is_a_durable_queue_under_a_batch_name() {
    let lab = Lab::with_one_gpu();
    let path = lab.write("work/jobs.toml", job("a", "a", ""));
    let piped = |options: &str| {
        lab.command(&format!("batch - {options}"))
            .stdin(std::fs::File::open(&path).unwrap())
            .run()
            .ok()
            .stdout
            .lines()
            .count()
    };
    assert_eq!([piped("--batch q"), piped("--batch q"), piped(""), piped("")], [1, 0, 1, 1]);
}

#[test]
fn a_job_that_changed_is_replaced_while_it_waits_and_an_error_once_it_has_started() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    let file = |says: &str| {
        job("first", says, "")
            + &job("second", "second", "after_ok = ['first']")
            + &job("other", "other", "priority = -1")
    };
    lab.write("work/jobs.toml", file("old"));
    assert_eq!(submitted(&lab, ""), 3);
    lab.write("work/jobs.toml", file("new"));
    assert_eq!(submitted(&lab, ""), 2);
    lab.open_gate();
    lab.run("wait --batch jobs").ok().prints("3 completed");
    assert_eq!(lab.await_ran(3), "new second other");
    lab.write("work/jobs.toml", file("newer") + &job("more", "more", ""));
    lab.run("batch jobs.toml")
        .exits(2)
        .says("jobs.toml, line 1: the job `first` has changed since it started");
    assert_eq!(lab.json("ls --batch jobs")["counts"], json!({"completed": 3}));
}

#[test]
fn each_job_runs_once_although_copies_race_and_are_killed_half_way() {
    let lab = Lab::new(&[("a", &[24; 2]), ("b", &[24; 2])]);
    lab.write(
        "work/jobs.toml",
        job("s", "{n}", "sweep = { n = '1..150' }") + &job("last", "last", "after_ok = 's'"),
    );
    let start = || lab.command("batch jobs.toml --on-batch-end 'echo end >>$LAB/ran'").spawn().unwrap();
    for enough in [3, 20, 45, 70] {
        let mut copies = [start(), start()];
        eventually("they are under way", || lab.names_in("pool/jobs").len() >= enough);
        for copy in &mut copies {
            copy.kill().unwrap();
            copy.wait().unwrap();
        }
    }
    [start(), start(), start()].into_iter().for_each(|copy| drop(copy.run().ok()));
    lab.run("wait --batch jobs").ok().prints("151 completed");
    let ran = lab.await_ran(152);
    assert!(ran.ends_with(" last end"), "{ran}");
    lab.await_no_process();
    assert_eq!((lab.read("ran").lines().count(), BTreeSet::from_iter(ran.split(' ')).len()), (152, 152));
}

#[test]
fn watch_submits_what_is_added_and_outlives_a_half_saved_edit() {
    let lab = Lab::with_one_gpu();
    lab.write("work/jobs.toml", job("a", "a", ""));
    let watcher = lab
        .command("batch jobs.toml --watch")
        .stderr(std::fs::File::create(lab.path("talk")).unwrap())
        .spawn()
        .unwrap();
    lab.await_ran(1);
    lab.write("work/jobs.toml", job("a", "a", "") + "[[jobs]]\nname = 'b");
    eventually("the fault is told", || lab.read("talk").contains("jobs.toml, line 6"));
    std::fs::remove_file(lab.path("work/jobs.toml")).unwrap();
    lab.write("work/jobs.toml", job("a", "a", "") + &job("b", "b", ""));
    assert_eq!(lab.await_ran(2), "a b");
    eventually("it has finished that", || lab.read("talk").matches("follow it").count() == 2);
    signal(watcher.id() as i32, Signal::SIGINT);
    assert_eq!(watcher.run().ok().stdout.lines().count(), 2);
}

#[test]
fn every_fault_is_listed_with_its_line_and_nothing_is_submitted() {
    let lab = Lab::with_one_gpu();
    let faulty = [
        job("good", "x", ""),
        job("good", "x", ""),
        job("host", "x", "hosts = ['nowhere']"),
        job("key", "x", "gpu_modle = 'A100'"),
        job("hen", "x", "after_ok = 'egg'"),
        job("egg", "x", "after_any = 'hen'"),
        job("glob", "{c}", "each = { c = 'none/*' }"),
        job("time", "x", "time = 90"),
        job("lost", "x", "after_ok = 'nobody'"),
        job("escape", "x", "artifacts = ['../x']"),
        "[[jobs]]\nname = 'idle'".into(),
    ];
    lab.write("work/jobs.toml", faulty.concat());
    let mut ran = lab.run("batch jobs.toml").exits(2).says("9 faults, so nothing was submitted");
    for fault in [
        "line 5: the name `good` is repeated; it is first at jobs.toml, line 1",
        "line 9: the pool has no host nowhere",
        "line 16: unknown key `gpu_modle`; did you mean `gpu_model`?",
        "line 24: these jobs wait for each other in a cycle: hen → egg → hen",
        "line 25: nothing matches none/*",
        "line 32: time: invalid value '90'",
        "line 36: no job in the file is named `nobody`",
        "line 37: the artifact `../x` must lie inside the workdir",
        "line 41: the job has no command",
    ] {
        ran = ran.says(fault);
    }
    assert!(lab.names_in("pool/jobs").is_empty() && lab.names_in(&lab.mine("batches")).is_empty());
}

#[test]
fn two_sweeps_cannot_share_a_name_that_others_depend_on() {
    let lab = Lab::with_one_gpu();
    let sweep = |x| format!("[[jobs]]\nname = 'a'\ncommand = 'echo {{x}}'\nsweep = {{ x = [{x}] }}\n");
    lab.write(
        "work/jobs.toml",
        format!("[[jobs]]\nname = 'c'\ncommand = 'true'\nafter_ok = ['a']\n{}{}", sweep(1), sweep(2)),
    );
    lab.run("batch jobs.toml").exits(2).says("line 9: the name `a` is repeated");
}

#[test]
fn a_batch_keeps_only_its_last_copy_of_the_submitters_variables() {
    let lab = Lab::with_one_gpu();
    for _ in 0..2 {
        lab.submit("--batch b --on-batch-end : --hold", "true");
    }
    let batch = lab.mine(&format!("batches/{}", lab.names_in(&lab.mine("batches"))[0]));
    assert_eq!(lab.names_in(&batch).iter().filter(|name| name.starts_with("env.")).count(), 1);
}
