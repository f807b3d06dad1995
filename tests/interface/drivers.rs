//! What programs that drive gpudibs need: `events`, `wait --any`, errors as JSON, `--jobs-from`, `--join` and `--require`.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::{Value, json};

use crate::harness::*;

struct Events {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Events {
    fn start(lab: &Lab, arguments: &str) -> Events {
        let mut child = lab.command(&format!("events {arguments}")).stdin(Stdio::piped()).spawn().unwrap();
        Events { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    fn add(&mut self, job: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{job}").unwrap();
    }

    fn next(&mut self) -> Value {
        serde_json::from_str(&self.lines.next().unwrap().unwrap()).unwrap()
    }

    fn skip_to(&mut self, status: &str) -> Value {
        std::iter::repeat_with(|| self.next()).find(|job| job["status"] == status).unwrap()
    }
}

on_all! {
    fn events_follow_a_job_from_the_queue_to_its_end_and_then_stop(lab) {
        let id = lab.submit("--host n1 --hold", AWAIT_GATE);
        let mut events = Events::start(&lab, &id);
        assert_eq!(events.next()["status"], "queued");
        lab.run(&format!("release {id}")).ok();
        assert_eq!(events.skip_to("running")["host"], "n1");
        lab.open_gate();
        assert_eq!(events.next()["status"], "completed");
        assert!(events.lines.next().is_none() && events.child.wait().unwrap().success());
    }
}

#[test]
fn events_take_more_jobs_from_their_input_and_go_on_after_one_that_is_unknown_or_deleted() {
    let lab = Lab::with_one_gpu();
    let mut events = Events::start(&lab, "--stdin");
    events.add("nothing");
    assert_eq!(events.next()["error"]["code"], "no_such_job");

    let doomed = lab.submit("--hold", "true");
    events.add(&doomed);
    events.skip_to("queued");
    std::fs::rename(lab.path(&format!("pool/jobs/{doomed}")), lab.path("gone")).unwrap();
    let event = events.next();
    assert_eq!((&event["job_id"], &event["error"]["code"]), (&json!(doomed), &json!("no_such_job")));

    events.add(&lab.submit("--retries 1", "exit 1"));
    drop(events.child.stdin.take());
    assert_eq!(events.skip_to("failed")["attempt"], 2);
    assert!(events.child.wait().unwrap().success());
}

#[test]
fn events_miss_no_end_of_a_large_sweep_and_notice_a_crash() {
    let lab = Lab::with_one_gpu();
    let crashing = lab.hold("");
    lab.submit("--name many --hold --sweep n=1..600", "echo {n}");
    let mut events = Events::start(&lab, &format!("{crashing} many"));
    (0..601).for_each(|_| drop(events.next()));
    signal(events.child.id() as i32, nix::sys::signal::Signal::SIGSTOP);
    lab.run("cancel --batch many").ok();
    signal(events.child.id() as i32, nix::sys::signal::Signal::SIGCONT);
    (0..600).for_each(|_| assert_eq!(events.next()["status"], "cancelled"));
    lab.crash(&crashing);
    assert_eq!(events.next()["status"], "lost");
    assert!(events.child.wait().unwrap().success());
}

#[test]
fn with_no_selection_events_follow_new_jobs_until_nobody_reads_them() {
    let lab = Lab::with_one_gpu();
    lab.wait(&lab.submit("", "true"));
    let held = lab.submit("--hold", "true");
    let mut events = Events::start(&lab, "");
    assert_eq!(events.next()["job_id"], held);
    let new = lab.submit("", "true");
    assert_eq!(events.skip_to("completed")["job_id"], new);
    drop(events.lines);
    assert!(events.child.wait().unwrap().success());
}

#[test]
fn wait_any_returns_at_the_first_end() {
    let lab = Lab::new(&[("a", &[24; 2])]);
    let (slow, failing) = (lab.submit("", "sleep 600"), lab.hold_then("", "exit 3"));
    lab.run(&format!("wait --any --timeout 50ms {slow} {failing}")).exits(124);
    let waiting = lab.command(&format!("wait --any {slow} {failing}")).spawn().unwrap();
    lab.open_gate();
    assert_eq!(waiting.run().exits(1).stdout, format!("{failing}\n"));
    let quick = lab.submit("", "true");
    let jobs = lab.json(&format!("wait --any {slow} {quick}"))["jobs"].take();
    assert_eq!([&jobs[0]["finished"], &jobs[1]["finished"]], [false, true]);
}

#[test]
fn with_json_a_failure_prints_one_object_with_a_stable_code() {
    let mut lab = Lab::with_one_gpu();
    let held = lab.hold("");
    for (arguments, exit_code, code) in [
        ("show nothing", 2, "no_such_job"),
        ("submit --now -- true", 75, "no_gpu_now"),
        ("submit --time 90 -- true", 2, "usage"),
        ("run --no-such-option -- true", 125, "usage"),
        ("--pool /nowhere ls", 2, "no_pool"),
        ("update last --time 1h --max-running 1", 2, "usage"),
    ] {
        let (plain, ran) = (lab.run(arguments), lab.run(&format!("--json {arguments}")).exits(exit_code));
        let error = ran.json()["error"].take();
        assert_eq!(
            (error["code"].as_str(), plain.code, plain.stdout.as_str()),
            (Some(code), ran.code, ""),
            "{arguments}"
        );
        assert_has(&plain.stderr, error["message"].as_str().unwrap());
        assert_has(&ran.stderr, error["message"].as_str().unwrap());
    }
    assert_has(&lab.run("--json show nothing").json()["error"]["hint"], "gpudibs ls");
    assert_eq!(
        lab.run(&format!("--json wait --timeout 0s {held}")).exits(124).json()["jobs"][0]["job_id"],
        held
    );
    let sound = lab.read("pool/pool.toml");
    lab.set("transport = 1");
    assert_eq!(lab.run("--json ls").json()["error"]["code"], "bad_settings");
    lab.write("pool/pool.toml", sound);
}

#[test]
fn lines_of_json_give_each_job_its_own_values_and_input_and_can_join_a_batch() {
    let lab = Lab::with_one_gpu();
    let submit = |lines: &str, options: &str| {
        lab.write("work/jobs", lines);
        lab.run(&format!("submit --jobs-from jobs {options} --cmd 'cat; echo \"$GPUDIBS_PARAM_A\"'"))
    };
    let first =
        submit("{\"params\": [[\"a\", \" 0,10 \"]], \"stdin_base64\": \"aGk=\"}\n\n{}\n", "--batch lines")
            .ok();
    assert!(!first.stderr.contains("warning"), "{}", first.stderr);
    let ids = Vec::from_iter(first.stdout.lines());
    submit("{}", &format!("--join {}", ids[0])).ok();
    assert_eq!(lab.json("wait --batch lines")["jobs"].as_array().unwrap().len(), 3);
    assert_eq!([ids[0], ids[1]].map(|id| lab.file(id, "stdout.log")), ["hi 0,10 \n", "\n"]);

    for (lines, why) in [
        ("{}\n{\"parameters\": []}", "line 2: unknown field `parameters`"),
        ("{\"params\": [[\"1\", \"\"]]}", "`1` cannot be a key"),
        ("{\"params\": [[\"a\", \"\\u0000\"]]}", "NUL"),
        ("{\"stdin_base64\": \"?\"}", "line 1: stdin_base64"),
        ("", "has no job in it"),
    ] {
        submit(lines, "").exits(2).says(why);
    }
    submit("{}", &format!("--join {}", lab.submit("", "true"))).exits(2).says("in no batch of yours");
    lab.run(&format!("submit --join {} -- true", ids[0])).exits(2).says("--join is for a sweep");
}

#[test]
fn without_the_disk_a_job_goes_only_to_a_host_that_has_what_it_requires() {
    let lab = Lab::with_two_nodes().over_ssh("").with_unshared(&["n2"], "");
    let data = lab.write("home/data", "").display().to_string();
    lab.run(&format!("submit --host n2 --require {data} -- true"))
        .exits(2)
        .says(&format!("no host has {data}"));
    lab.run("submit --require /nowhere --sweep n=1..2 -- echo {n}").exits(2).says("no host has /nowhere");

    let blocker = lab.hold("--host n1 --gpus 4");
    let waiting = lab.submit(&format!("--sync --require {data}"), "true");
    eventually("n2 has passed it over", || lab.show(&waiting)["reason"].to_string().contains("lacks"));
    lab.run(&format!("cancel {blocker}")).ok();
    assert_eq!(lab.wait(&waiting)["host"], "n1");
}

#[test]
fn prune_deletes_a_kept_input_once_no_job_requires_it() {
    let lab = Lab::with_one_gpu();
    let keep = || {
        lab.shell("echo pickle | gpudibs --json keep-input").ok().json()["path"].as_str().unwrap().to_owned()
    };
    let [needed, unneeded, young] = [0; 3].map(|_| keep());
    lab.shell(&format!("touch -d yesterday {needed} {unneeded}")).ok();
    lab.submit(&format!("--hold --require {needed}"), "true");
    lab.run("prune --older-than 0s").ok();
    assert_eq!(
        [needed, unneeded, young].map(|path| std::path::Path::new(&path).exists()),
        [true, false, true]
    );
}
