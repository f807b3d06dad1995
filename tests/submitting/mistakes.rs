//! What newcomers get wrong, and what they are told.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_command_or_a_sweep_that_is_unlikely_to_be_meant_gets_a_warning() {
    let lab = Lab::with_one_gpu();
    std::fs::write(lab.path("work/train.py"), "").unwrap();
    for (arguments, warning) in [
        ("'python train.py'", "give shell text with --cmd"),
        ("-- SEED=1 python", "set a variable with --env"),
        ("-- ./train.py", "chmod +x"),
        ("--sweep lr=0.1 0.01 -- echo {lr}", "a list has commas"),
        ("--sweep n=1-3 -- echo {n}", "a range 1..5"),
        ("--sweep n=[1,2] -- echo {n}", "a list is written A,B,C"),
        ("--sweep n=1,2 -- echo {n} --seed={seed}", "{seed} is no key"),
    ] {
        lab.run(&format!("submit --dry-run {arguments}")).ok().says(warning);
    }
    for arguments in [
        "--sweep n=1e-3,-1 --artifact out-{n} --cmd 'echo ${HOME} {n}'",
        "-- env -- true",
        "--min-free-mem-gb 20G true",
    ] {
        let ran = lab.run(&format!("submit --dry-run {arguments}")).ok();
        assert!(!ran.stderr.contains("warning"), "{ran:?}");
    }
}

#[test]
fn a_wrong_guess_is_pointed_to_what_was_meant() {
    let lab = Lab::with_one_gpu();
    lab.wait(&lab.submit("--name training", "true"));
    for (arguments, pointer) in [
        ("status", "`gpudibs ls` lists jobs"),
        ("cancel --all", "--status queued,starting,running"),
        ("cancel trainnig", "the nearest name of yours is training"),
        ("submit --gpus 0,1 -- true", "--gpu-ids"),
        ("submit --partition gpu -- true", "need a Slurm pool"),
        ("init 'gpu[01-03]'", "the pool's folder must come first"),
    ] {
        lab.run(arguments).exits(2).says(pointer);
    }
}

#[test]
fn all_of_a_cards_memory_is_refused_and_not_waited_for_and_leaves_no_row() {
    let lab = Lab::with_one_gpu();
    lab.change_gpu("a", 0, json!({"memory_used_mb": 4, "memory_free_mb": 24 * 1024 - 4}));
    lab.run("submit --min-free-mem-gb 24 -- true").exits(2).says("24572 MB");
    lab.run("ls").ok().says("no jobs");
}

#[test]
fn jobs_that_ran_out_of_memory_are_retried_as_the_hint_says_even_into_a_closed_pipe() {
    let lab = Lab::new(&[("small", &[24]), ("large", &[80])]);
    let text = "echo {n} >out; [ $GPUDIBS_HOST$FIX = large1 ] || { echo CUDA out of memory >&2; false; }";
    lab.submit(
        "--name train --strategy fit --max-running 1 --sweep n=1..3 --artifact out --exclude-host large",
        text,
    );
    let hint = "retry --batch train --status oom --min-free-mem-gb 25";
    lab.run("wait --batch train").exits(1).says(hint);
    lab.run("wait train").exits(1).says(hint);
    assert_eq!(lab.run(hint).exits(2).stderr.matches("error:").count(), 1);
    assert_eq!(lab.run("retry --batch train --dry-run").ok().stdout.lines().count(), 3);

    let mut retry = lab.command(&format!("{hint} --exclude-host small --env FIX=1"));
    let (_, closed) = std::io::pipe().unwrap();
    retry.stdout(closed).run().ok().says("retried 3 jobs");
    lab.run("wait --timeout 90s --batch train").ok();
    lab.run("harvest --batch train --to ../results").ok();
}
