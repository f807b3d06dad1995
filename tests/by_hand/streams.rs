//! A job's input, its logs, and the verdict on it.

use serde_json::json;

use crate::harness::*;

on_all! {
    fn input_is_handed_on_when_asked_for_or_implied_and_is_never_taken_for_empty(lab) {
        let run = |before: &str, after: &str| lab.shell(&format!("{before} gpudibs run --host n1 {after}"));
        assert_eq!(run("echo 'echo 42' |", "-- sh").ok().stdout, "42\n");
        assert_eq!(run(r"printf 'a\0b' |", "--stdin --setup 'cat >/dev/null' -- cat").ok().stdout, "a\0b");
        run("echo a |", "-- wc -l").exits(1).says("unless you add --stdin");
        assert_eq!(run("", "-- wc -l </dev/null").ok().stdout, "0\n");
    }

    fn writing_to_dev_stderr_wipes_nothing_and_the_two_logs_can_be_merged(lab) {
        let after = |log: &str, word: &str| format!("until grep -q {word} $GPUDIBS_JOB_DIR/{log}.log; do sleep 0.02; done");
        let text = format!("echo one >&2; {}; echo two >/dev/stdout; {}; echo three >/dev/stderr", after("stderr", "one"), after("stdout", "two"));
        let id = lab.submit("--host n1 --env PATH", &text);
        lab.wait(&id);
        assert_eq!(lab.file(&id, "stderr.log"), "one\nthree\n");
        assert_eq!(lab.run(&format!("logs --merge {id}")).ok().stdout, "one\ntwo\nthree\n");
    }
}

#[test]
fn a_loop_around_a_submit_keeps_its_input_and_an_interpreter_without_any_gets_a_warning() {
    let lab = Lab::with_one_gpu();
    let ran =
        lab.shell("seq 3 | while read n; do gpudibs submit -- true >/dev/null; gpudibs run -- echo $n; done");
    assert_eq!(ran.ok().stdout, "1\n2\n3\n");
    lab.shell("gpudibs submit -- python3 - </dev/null").ok().says("has no input to run");
    lab.shell("echo 'echo 42' | gpudibs run --cmd 'cd . && timeout 60 sh'").ok().prints("42");
    lab.shell("echo 'CUDA_VISIBLE_DEVICES=0 true' | gpudibs submit -- sh").exits(2).says("other cards");
    lab.shell("echo 'echo {n}' | gpudibs submit --sweep n=1 -- sh").exits(2).says("GPUDIBS_PARAM_N");
    lab.shell("yes | gpudibs submit --stdin -- cat").exits(2).says("larger than 8 MB");
    let id = lab.shell("echo '[ $GPUDIBS_ATTEMPT = 2 ]' | gpudibs submit --retries 1 -- bash").ok().stdout;
    assert_eq!(lab.wait(id.trim())["attempt"], 2);
}

#[test]
fn no_output_is_lost_or_repeated_when_the_supervisor_dies_in_the_middle_of_it() {
    let lab = Lab::with_one_gpu();
    let id = lab
        .submit("", "n=0; until [ -e $LAB/killed ]; do echo $((++n)); done; seq $((n + 1)) $((n + 50000))");
    eventually("it prints", || !lab.file(&id, "stdout.log").is_empty());
    end_process(lab.supervisor(&id));
    lab.write("killed", "");
    assert_eq!(lab.wait(&id)["status"], "completed");
    let log = lab.file(&id, "stdout.log");
    assert!(
        log.lines().count() > 50_000
            && (1..).zip(log.lines()).all(|(n, line): (u64, _)| line == n.to_string())
    );
}

#[test]
fn a_batchs_logs_have_a_prefix_and_a_progress_bar_counts_as_its_last_state() {
    let lab = Lab::with_one_gpu();
    let ids = lab.submit("--name b --sweep n=1,2", r"printf 'start\n10%%\r50%%\rdone {n}'");
    let hex = Vec::from_iter(ids.lines().map(|id| &id[id.len() - 8..]));
    lab.run("logs -f --batch b").ok().prints(&format!("[{} n=2] start\n", hex[1]));
    assert_eq!(
        lab.run("logs -n 1 --batch b").ok().stdout,
        format!("[{} n=1] done 1\n[{} n=2] done 2\n", hex[0], hex[1])
    );
    assert_eq!(lab.run(&format!("logs -n 2 {}", hex[0])).ok().stdout, "start\ndone 1");
}

#[test]
fn a_job_has_failed_if_a_stage_of_its_last_pipeline_has() {
    let lab = Lab::with_one_gpu();
    for (text, code) in [
        ("(exit 3) | tee log", 3),
        ("set -eu; true | (exit 4) | cat # a comment", 4),
        ("cat <<END | (exit 5) | cat\nEND", 5),
        ("yes | head -1", 0),
        ("false | cat || true", 0),
        ("(exit 6) | cat || exit 9", 6),
        ("false | true; true", 0),
        ("false | true || exit 9; exit 0", 0),
        ("if echo a | grep b; then exit 9; fi", 0),
        ("set +o pipefail; false | true", 0),
    ] {
        lab.command("run --cmd").arg(text).run().exits(code);
    }
}

#[test]
fn a_retry_after_oom_takes_a_larger_card_and_never_a_smaller() {
    let lab = Lab::new(&[("a", &[15, 24, 45])]);
    let text = "echo $CUDA_VISIBLE_DEVICES >>$LAB/cards; echo CUDA out of memory >&2; false";
    let id = lab.submit("--strategy fit --min-free-mem-gb 20 --retries 2", text);
    assert_eq!((lab.wait(&id)["status"].take(), lab.read("cards")), (json!("oom"), "1\n2\n2\n".into()));
}

mod python {
    use super::*;

    #[test]
    fn a_hydra_crash_has_its_exception_as_the_reason() {
        let lab = Lab::with_one_gpu();
        lab.write(
            "work/t.py",
            "import hydra\n@hydra.main(version_base=None)\ndef main(c):\n  {}['loss']\nmain()",
        );
        let id = lab.submit("", &format!("{PYTHON_BIN}/python t.py"));
        assert_eq!(lab.wait(&id)["reason"], "exit code 1: KeyError: 'loss'");
    }
}
