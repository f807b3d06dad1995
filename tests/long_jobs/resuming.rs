//! `--signal`, `--resumes` and `requeue`.

use nix::sys::signal::Signal;

use super::*;

/// Saves on USR1 and exits with 0, once the gate is open. A careless one leaves its worker behind. With a checkpoint it
/// ends at once.
const TRAINER: &str = r#"import os, pathlib, signal, subprocess, sys, time
checkpoint = pathlib.Path(os.environ["GPUDIBS_OUTPUT"]) / "checkpoint"
if checkpoint.exists():
    print("resumed from", checkpoint.read_text())
    sys.exit(0)
worker = subprocess.Popen(["sleep", "600"])
def save(*_):
    print("warned", flush=True)
    while not os.path.exists(os.environ["LAB"] + "/gate"):
        time.sleep(0.02)
    checkpoint.write_text("a whole state" if worker.poll() is None else "a state without its worker")
    if sys.argv[1:] != ["careless"]:
        worker.kill()
    sys.exit(0)
signal.signal(signal.SIGUSR1, save)
print("ready", flush=True)
time.sleep(600)
"#;

/// Starts the trainer below a shell and a launcher that do not catch USR1, and beside a `tee`.
fn start_trainer(lab: &Lab, options: &str) -> String {
    lab.write("work/train.py", TRAINER);
    let launcher =
        "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'train.py', *sys.argv[1:]]))";
    let id = lab.submit(
        &format!("--env PATH --env LAB {options}"),
        &format!("/usr/bin/python3 -c \"{launcher}\" $MANNER | tee log"),
    );
    await_output(lab, &id, "ready");
    id
}

on_all! {
    fn a_job_that_exits_after_its_warning_is_resumed_and_its_dependant_waits(lab) {
        let id = start_trainer(&lab, &format!("--host n1 {WARNABLE} --resumes 1 --on-end 'echo $GPUDIBS_STATUS >>$LAB/told'"));
        let dependant = lab.submit(&format!("--host n1 --after-ok {id}"), "true");
        warn(&lab, &id);
        await_output(&lab, &id, "warned");
        // The job is saving by now, so a longer limit does not make its exit a completion.
        lab.run(&format!("update {id} --time 2h")).ok();
        lab.open_gate();

        let (job, dependant) = (lab.wait(&id), lab.wait(&dependant));
        assert_eq!([&job, &dependant].map(standing), ["completed 2", "completed 1"]);
        assert_eq!(lab.run(&format!("logs {id}")).stdout, "resumed from a whole state\n");
        assert!(dependant["started_at"].as_str() > job["started_at"].as_str());
        assert_eq!((end_of(&lab, &id)["exit_code"].as_i64(), lab.await_file("told").as_str()), (Some(0), "completed"));
        lab.run(&format!("show {id}")).ok().prints("1 of 1 used").prints("exited after the warning");
    }

    fn a_requeue_warns_the_job_and_costs_nothing(lab) {
        let id = start_trainer(&lab, &format!("--host n1 {WARNABLE} --grace 10m --env MANNER=careless"));
        lab.open_gate();
        lab.run(&format!("requeue {id}")).ok().says("requeued");
        assert_eq!(standing(&lab.wait(&id)), "completed 2");
        assert_eq!(lab.run(&format!("logs {id}")).stdout, "resumed from a whole state\n");
    }

    fn a_job_can_requeue_itself_even_if_it_then_exits_with_0(lab) {
        let text = format!("trap '' TERM; [ $GPUDIBS_ATTEMPT = 3 ] || env -u GPUDIBS_POOL {GPUDIBS} requeue; exit 0");
        assert_eq!(standing(&lab.wait(&lab.submit("--host n1", &text))), "completed 3");
    }
}

#[test]
fn resumes_come_with_no_pause_and_leave_the_retries() {
    let mut lab = Lab::with_one_gpu();
    lab.set("jobs.retry_delay = '1h'");
    let id = lab.submit("--time 200ms --resumes 2 --retries 1", "sleep 600");
    lab.await_status(&format!("{id}.3"), "timeout");
    eventually("the retry waits", || lab.show(&id)["attempt"] == 4);
    lab.run(&format!("show {id}"))
        .ok()
        .prints("2 of 2 used")
        .prints("1 of 1 automatic")
        .prints("the next may start in");
}

#[test]
fn without_a_resume_left_an_exit_after_the_warning_is_a_timeout_even_without_a_supervisor() {
    for kills_supervisor in [false, true] {
        let lab = Lab::with_one_gpu();
        let id = start_trainer(&lab, WARNABLE);
        let dependant = lab.submit(&format!("--after-ok {id}"), "true");
        warn(&lab, &id);
        await_output(&lab, &id, "warned");
        if kills_supervisor {
            end_process(lab.supervisor(&id));
        }
        lab.open_gate();
        assert_eq!([&id, &dependant].map(|id| standing(&lab.wait(id))), ["timeout 1", "skipped 1"]);
    }
}

#[test]
fn a_job_that_saves_only_after_the_limit_it_was_warned_of_is_still_resumed() {
    let lab = Lab::with_one_gpu();
    let save = format!(
        "{GPUDIBS} update $GPUDIBS_JOB_ID --time 1h; until [ $SECONDS -gt 9 ]; do sleep 0.1; done; exit 0"
    );
    let text = format!("[ $GPUDIBS_ATTEMPT = 1 ] || exit 0; trap '{save}' USR1; sleep 600 & wait");
    let id = lab.submit("--time 8s --signal USR1@6s --resumes 1", &text);
    assert_eq!(standing(&lab.wait(&id)), "completed 2");
    assert_has(&end_of(&lab, &id)["reason"], "exited after the warning");
}

#[test]
fn a_job_without_a_supervisor_is_warned_and_resumed() {
    let lab = Lab::with_one_gpu();
    lab.open_gate();
    let id = start_trainer(&lab, "--time 1h8s --signal USR1@1h --resumes 1");
    // On a slow machine the warning may come first, which must end the same.
    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(lab.supervisor(&id)), Signal::SIGKILL);
    lab.await_status(&format!("{id}.2"), "completed");
    assert_eq!(lab.run(&format!("logs {id}")).stdout, "resumed from a whole state\n");
}

#[test]
fn a_shells_trap_gets_the_warning_and_its_background_job_is_left_to_it() {
    let lab = Lab::new(&[("a", &[24; 3])]);
    let texts = [
        "trap 'kill $!; wait $!; echo ended with $?; exit' USR1; sleep 600 & echo ready; wait",
        "trap 'echo ended with $?; exit' USR1; sh -c 'echo ready; exec sleep 600'",
        "sh -c 'echo ready; exec sleep 600'; echo ended with $?",
    ];
    let ids = texts.map(|text| lab.submit(WARNABLE, text));
    for (id, signal) in ids.iter().zip([Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR1]) {
        await_output(&lab, id, "ready");
        // `sh` has yet to become `sleep` just after it has printed.
        let has_sleep =
            |id: &str| lab.shell(&format!("pgrep -xs {} sleep", lab.supervisor(id))).code == Some(0);
        eventually("it sleeps", || has_sleep(id));
        warn(&lab, id);
        assert_eq!(standing(&lab.wait(id)), "timeout 1");
        assert_eq!(lab.file(id, "stdout.log"), format!("ready\nended with {}\n", 128 + signal as i32));
    }
}

#[test]
fn on_slurm_each_node_warns_its_own_processes() {
    let lab = Lab::on_slurm("");
    let text = "[ $GPUDIBS_ATTEMPT = 1 ] || exit 0; trap 'echo >$GPUDIBS_OUTPUT/$NODE_RANK; exit 1' USR1; \
                sleep 600 & echo ready $NODE_RANK; wait";
    let id = lab.submit(&format!("--nodes 2 {WARNABLE} --resumes 1"), text);
    ["ready 0", "ready 1"].into_iter().for_each(|text| await_output(&lab, &id, text));
    warn(&lab, &id);
    end_of(&lab, &id);
    assert_eq!(lab.names_in(&format!("pool/jobs/{id}/output")), ["0", "1"]);
}

#[test]
fn a_cancel_wins_over_a_resume() {
    let lab = Lab::with_one_gpu();
    let id = start_trainer(&lab, &format!("{WARNABLE} --resumes 5"));
    warn(&lab, &id);
    await_output(&lab, &id, "warned");
    lab.run(&format!("cancel {id}")).ok();
    assert_eq!(standing(&lab.wait(&id)), "cancelled 1");
}

#[test]
fn what_could_never_act_is_refused() {
    let lab = Lab::with_one_gpu();
    for (options, why) in [
        ("--time 1h --signal USR3@1m", "`USR3` is no signal that can warn a job; there are USR1"),
        ("--time 1h --signal KILL@1m", "no signal that can warn"),
        ("--time 1h --signal USR1@600", "write 600s"),
        ("--time 10m --signal USR1@10m", "must be shorter than the time limit of 10m"),
        ("--signal USR1@1m", "the job has neither"),
        ("--resumes 1", "the job has none"),
    ] {
        lab.run(&format!("submit {options} -- true")).exits(2).says(why);
    }
    lab.run("requeue").exits(2).says("does not run inside one");
    let (ended, held) = (lab.submit("", "true"), lab.submit("--hold", "true"));
    lab.wait(&ended);
    lab.run(&format!("requeue {ended}")).exits(1).says("is completed, not running").says("gpudibs retry");
    lab.run(&format!("requeue {held}")).exits(1).says("is queued, not running");
}
