//! Many jobs from one `submit`, and the commands that take a batch.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::faults::{Fate, Faults};
use crate::harness::*;

fn planned(lab: &Lab, options: &str, field: &str) -> Value {
    lab.json(&format!("submit --dry-run {options}"))["jobs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|job| job[field].clone())
        .collect()
}

#[test]
fn a_day_of_experiments() {
    let lab = Lab::new(&[("small", &[12; 2]), ("big", &[80; 2])]);
    lab.write("work/train.sh", "[ $1 != 0.10 ] || [ -e fixed ] || { echo CUDA out of memory >&2; exit 1; }\necho $1 $GPUDIBS_PARAM_SEED $GPUDIBS_BATCH >>$LAB/ran");
    let ran = lab
        .run("submit --sweep lr=0.10,1e-3,3 --sweep seed=1..8 --name train-{seed} -- sh train.sh {lr}")
        .ok()
        .says("submitted 24 jobs to the batch train");
    assert_eq!(BTreeSet::from_iter(ran.stdout.lines()).len(), 24);
    assert_eq!(lab.wait(ran.stdout.lines().next().unwrap())["host"], "big");
    lab.run("wait --batch train").exits(1).prints("16 completed, 8 oom");
    assert_eq!(lab.run("ls").ok().prints("batch  train  failed  24 jobs").stdout.lines().count(), 3);
    lab.run("ls --batch train --status oom")
        .ok()
        .prints("train-8  lr=0.10 seed=8  oom")
        .prints("CUDA out of memory");
    assert_eq!(lab.json("ls --batch train")["jobs"][9]["params"], json!({"lr": "1e-3", "seed": "2"}));

    lab.write("work/fixed", "");
    assert_eq!(lab.run("retry --batch train --status oom").ok().stdout.lines().count(), 8);
    lab.run("wait --batch train").ok().prints("24 completed");
    let ran = lab.read("ran");
    assert_eq!((ran.lines().count(), BTreeSet::from_iter(ran.lines()).len()), (24, 24));
    assert_has(ran, "0.10 8 train\n");
    lab.run("retry --batch train").ok().says("no job to retry");
}

#[test]
fn sweeping_again_makes_a_new_batch_and_the_name_means_the_newest() {
    let lab = Lab::with_one_gpu();
    lab.run("submit --hold --sweep n=1..3 -- echo {n}").ok();
    assert_eq!(lab.json("submit --hold --sweep n=1..2 -- echo {n}")["jobs"].as_array().unwrap().len(), 2);
    assert_eq!(lab.json("submit --hold --batch echo -- true")["batch"], "echo");
    lab.run("cancel --batch echo").ok();
    assert_eq!(lab.json("ls")["counts"], json!({"queued": 3, "cancelled": 3}));
    lab.run("wait --batch ehco").exits(2).says("the nearest is echo");

    let listing = lab.run("ls").ok().stdout;
    let [_, after] = listing.split("name it with --batch ").collect::<Vec<_>>()[..] else {
        panic!("{listing}")
    };
    assert_eq!(lab.json(&format!("ls --batch {}", &after[..8]))["counts"], json!({"queued": 3}));
}

#[test]
fn show_and_logs_say_when_a_sweeps_name_has_selected_one_of_its_jobs() {
    let lab = Lab::with_one_gpu();
    lab.run("submit --name grid --hold --sweep n=1..2 -- echo {n}").ok();
    lab.run("cancel --batch grid").ok();
    lab.run("show grid").ok().says("gpudibs ls --batch grid");
    lab.run("logs grid").ok().says("for its whole batch, use --batch grid");
}

#[test]
fn values_arrive_byte_for_byte_and_never_act_in_shell_text() {
    let lab = Lab::with_one_gpu();
    let sweep = ["--sweep", r"v=a b,$(touch x);'\,{v},0.10"];
    lab.command("submit --batch args")
        .args(sweep)
        .args(["--", "printf", "%s|", r#"{"k": "{v}"}"#, "${HOME}{other}"])
        .run()
        .ok();
    lab.command("submit --batch vars --cmd 'printf %s \"$GPUDIBS_PARAM_V\"'").args(sweep).run().ok();
    let printed = |batch: &str| -> Vec<String> {
        let jobs = lab.json(&format!("wait --batch {batch}"))["jobs"].take();
        jobs.as_array()
            .unwrap()
            .iter()
            .map(|job| lab.file(job["job_id"].as_str().unwrap(), "stdout.log"))
            .collect()
    };
    let values = ["a b", "$(touch x);',{v}", "0.10"];
    assert_eq!(printed("vars"), values);
    assert_eq!(printed("args"), values.map(|value| format!(r#"{{"k": "{value}"}}|${{HOME}}{{other}}|"#)));
    for command in ["--cmd 'echo {v}'", "-- bash -ec 'echo {v}'"] {
        lab.command("submit")
            .args(sweep)
            .args(shlex::split(command).unwrap())
            .run()
            .exits(2)
            .says("cannot go into shell text")
            .says("\"$GPUDIBS_PARAM_V\"");
    }
    assert_eq!((lab.names_in("pool/jobs").len(), lab.names_in("work").len()), (6, 0));
}

#[test]
fn each_and_table_combine_and_fill_the_workdir_the_variables_and_the_gpus() {
    let lab = Lab::new(&[("a", &[24; 2])]);
    ["work/runs/b/deep/c.yaml", "work/runs/a/c.yaml", "work/runs/.old/c.yaml"]
        .iter()
        .for_each(|path| drop(lab.write(path, "")));
    lab.write("work/t.csv", "dir,n\nruns/a,1\nruns/b,2\n");
    let grid = "--table t.csv --each c='runs/**/*.yaml' --workdir {dir} --gpus {n} --env C={c} --cmd 'echo ${PWD##*/} $GPUDIBS_GPU_COUNT $C >>$LAB/ran'";
    assert_eq!(planned(&lab, grid, "gpu_indices"), json!([[0], [1], null, null]));
    assert!(lab.names_in("pool/jobs").is_empty());
    lab.run(&format!("submit --max-running 1 {grid}")).ok();
    assert_eq!(
        lab.await_ran(4),
        "a 1 runs/a/c.yaml a 1 runs/b/deep/c.yaml b 2 runs/a/c.yaml b 2 runs/b/deep/c.yaml"
    );
}

#[test]
fn a_table_as_people_save_it_gives_the_same_jobs() {
    let lab = Lab::with_one_gpu();
    let utf16: Vec<u8> =
        "\u{feff}lr\tnote\r\n0.10\té, b\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [
        &b"lr,note\n0.10,\"\xc3\xa9, b\""[..],
        "\u{feff}\r\n lr ; note ;\r\n;;\r\n0.10; é, b ;\r\n\r\n".as_bytes(),
        "sep=;\nlr;note\n0.10;é, b".as_bytes(),
        &utf16,
    ] {
        lab.write("work/t.csv", saved);
        assert_eq!(
            planned(&lab, "--table t.csv -- echo {lr} {note}", "params"),
            json!([{"lr": "0.10", "note": "é, b"}])
        );
    }
    for (saved, cause) in [
        (&b"My runs\nlr\n1"[..], "t.csv, line 1: `My runs` cannot be a key"),
        (b"a,b\n\n1,2,3\n", "t.csv, line 3: the row has 3 values"),
        (b"a\ncaf\xe9\n", "t.csv, line 2: this is not UTF-8"),
        (b"a,b\n1,\"2\n3,4\n", "a quote that is not closed"),
        (b"a,b\n", "has no job in it"),
    ] {
        lab.write("work/t.csv", saved);
        lab.run("submit --table t.csv -- true").exits(2).says(cause);
    }
}

#[test]
fn a_bad_sweep_is_refused_whole() {
    let lab = Lab::with_one_gpu();
    for (options, cause) in [
        ("--sweep a=1..1000 --sweep b=1..1000", "more than 100000 jobs"),
        ("--sweep a=1..99999999999", "more than 100000 jobs"),
        ("--each c=nothing/*", "nothing matches nothing/*"),
        ("--sweep lr=1 --sweep LR=2", "two keys would both set GPUDIBS_PARAM_LR"),
        ("--sweep 1,2", "has no KEY="),
        ("--sweep n=1,x --gpus {n}", "`x` is not a number of GPUs"),
        ("--sweep n=1,2 --gpus {n}", "no host could ever give this job 2"),
        ("--sweep d=.,nowhere --workdir {d}", "the workdir is unusable"),
        ("--sweep n=1 --now", "cannot be used with"),
        ("--max-running 2", "need a batch"),
    ] {
        lab.run(&format!("submit {options} -- true")).exits(2).says(cause);
    }
    assert!(lab.names_in("pool/jobs").is_empty());
    lab.run("run --sweep n=1 -- true").exits(125).says("a sweep is many");
    lab.run("submit --dry-run --sweep lr=1 -- echo {rl}")
        .ok()
        .says("the key lr is used neither as {lr} nor as $GPUDIBS_PARAM_LR");
}

#[test]
fn max_running_holds_across_hosts_and_through_both_kinds_of_retry() {
    let lab = Lab::new(&[("a", &[24; 2]), ("b", &[24; 2]), ("c", &[24; 2])]);
    let text =
        format!("echo + >>$LAB/ran; {AWAIT_GATE}; sleep 0.05; echo - >>$LAB/ran; [ $(({{n}} % 4)) != 0 ]");
    lab.command("submit --batch b --max-running 2 --retries 1 --sweep n=1..24 --cmd").arg(text).run().ok();
    assert_eq!(lab.await_ran(2), "+ +");
    lab.run("ls --batch b").ok().prints("its batch runs at most 2 at once");
    lab.run("run --now -- true").ok();
    lab.open_gate();
    lab.run("wait --batch b").exits(1).prints("18 completed, 6 failed");
    lab.run("retry --batch b").ok();
    lab.run("wait --batch b").exits(1);
    let ran = lab.read("ran");
    let at_once = ran.lines().scan(0, |running, mark| {
        *running += if mark == "+" { 1 } else { -1 };
        Some(*running)
    });
    assert_eq!((at_once.max(), ran.matches('+').count()), (Some(2), 18 + 6 * 4));
}

#[test]
fn on_batch_end_runs_once_after_the_last_job() {
    let lab = Lab::new(&[("a", &[24; 4])]);
    let hook = "--on-batch-end 'echo $GPUDIBS_BATCH $GPUDIBS_STATUS: $GPUDIBS_REASON >>$LAB/ran'";
    lab.run(&format!("submit --batch together {hook} --sweep n=1..4 --cmd '{AWAIT_GATE}; [ {{n}} != 1 ]'"))
        .ok();
    lab.open_gate();
    lab.await_no_process();
    lab.run(&format!("submit --batch quick {hook} --sweep n=1..6 -- true {{n}}")).ok();
    lab.await_no_process();
    assert_eq!(lab.read("ran"), "together failed: 3 completed, 1 failed\nquick completed: 6 completed\n");
}

#[test]
fn submit_and_wait_show_a_bar_on_a_terminal() {
    let lab = Lab::with_one_gpu();
    let both = format!(
        "stty cols 80 rows 24; {GPUDIBS} submit --sweep n=1..3 -- sleep 0.{{n}} && {GPUDIBS} wait --batch sleep"
    );
    lab.program("script")
        .args(["-qec", &both, "/dev/null"])
        .env("TERM", "xterm")
        .run()
        .ok()
        .prints("submitting [")
        .prints("waiting [")
        .prints("3 completed");
}

#[test]
fn more_jobs_than_open_files_can_be_listed_and_cancelled() {
    let lab = Lab::with_one_gpu();
    let run = |arguments: &str| {
        lab.program("sh").args(["-c", &format!("ulimit -n 64; exec {GPUDIBS} {arguments}")]).run().ok()
    };
    run("submit --hold --sweep n=1..100 -- true {n}");
    assert_eq!(run("ls").prints("100 queued").stderr, "");
    run("cancel --batch true");
    run("prune --older-than 0s").prints("deleted 100 jobs");
    run("ls --batch true").prints("100 cancelled");
}

/// Gives the thirtieth link of a ticket, and all later ones, this fate.
fn strike_in_a_group(lab: &Lab, fate: Fate) -> Faults {
    let mut links = 0;
    Faults::serve(lab, &["link"], move |step| {
        links += usize::from(step.name.contains("/tickets/"));
        if links >= 30 { fate } else { Fate::Go }
    })
}

#[test]
fn after_an_error_in_a_group_the_jobs_that_will_run_are_those_whose_ids_were_printed() {
    let lab = Lab::with_one_gpu();
    let _faults = strike_in_a_group(&lab, Fate::Fail(nix::errno::Errno::ENOSPC));
    let ran = lab.run("submit --hold --sweep n=1..100 -- true {n}").exits(1);
    let mut printed = Vec::from_iter(ran.stdout.lines());
    printed.sort();
    assert_eq!(printed, lab.names_in("pool/jobs"));
    assert!((30..100).contains(&printed.len()), "{printed:?}");
}

#[test]
fn prune_removes_the_drafts_of_a_submit_that_was_killed_a_day_ago() {
    let lab = Lab::with_one_gpu();
    let faults = strike_in_a_group(&lab, Fate::Die);
    lab.run("submit --hold --sweep n=1..100 -- true {n}");
    drop(faults);
    let find_drafts = |action: &str| {
        let find = format!("find $LAB/pool/users -name '.new-*' {action}");
        lab.program("sh").args(["-c", &find]).run().ok().stdout.lines().count()
    };
    let left = find_drafts("-print");
    lab.run("prune --older-than 1d").ok();
    assert!(left > 10 && find_drafts("-print") >= left);
    find_drafts("-exec touch -d '2 days ago' {} +");
    lab.run("prune --older-than 1d").ok();
    assert_eq!(find_drafts("-print"), 0);
}
