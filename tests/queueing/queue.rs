//! Tickets and runners: jobs that wait, and start by themselves.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use crate::harness::*;

#[test]
fn a_job_that_waits_starts_by_itself_and_then_no_process_is_left() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    let ran = lab.run("submit --json -- true").ok().says("queued: no host has a free GPU");
    assert_eq!((&ran.json()["status"], &ran.json()["host"]), (&json!("queued"), &json!(null)));
    let ids: Vec<String> = (0..5).map(|_| lab.queue("job", "")).collect();
    assert_eq!(lab.runners().len(), 1);
    assert_eq!(lab.processes().iter().filter(|(_, line)| line.ends_with("supervise ")).count(), 1);
    lab.run("submit --dry-run -- true").ok().prints("would queue: no host has a free GPU");

    lab.open_gate();
    lab.await_no_process();
    assert!(ids.iter().all(|id| lab.file(id, "status") == "completed\n"));
    for folder in ["tickets", "runners", "inbox", "active"] {
        assert_eq!(lab.names_in(&lab.mine(folder)), [""; 0], "{folder}");
    }
}

#[test]
fn five_hundred_jobs_on_four_hosts_each_run_once_and_never_two_on_a_card() {
    let lab = Lab::new(&[("a", &[24; 2]), ("b", &[24; 2]), ("c", &[24; 2]), ("d", &[24; 2])]);
    (0..8).for_each(|_| drop(lab.hold("")));
    let text = r#"for card in ${CUDA_VISIBLE_DEVICES/,/ }; do mkdir $GPUDIBS_HOST$card || echo $GPUDIBS_JOB_ID >>$LAB/clash; done
        echo $GPUDIBS_JOB_ID $GPUDIBS_HOST >>$LAB/ran
        for card in ${CUDA_VISIBLE_DEVICES/,/ }; do rmdir $GPUDIBS_HOST$card; done"#;
    let submit = |number: usize| lab.submit(if number.is_multiple_of(10) { "--gpus 2" } else { "" }, text);
    // Half wait for the gate, and half race with the runners.
    let mut ids: BTreeSet<String> = (0..250).map(submit).collect();
    lab.open_gate();
    ids.extend((0..250).map(submit));
    (1..=10).for_each(|tenth| drop(lab.await_ran(tenth * 50)));
    lab.await_no_process();

    let ran = lab.read("ran");
    let hosts: BTreeMap<&str, &str> = ran.lines().map(|line| line.split_once(' ').unwrap()).collect();
    assert_eq!((ran.lines().count(), lab.read("clash")), (500, String::new()));
    assert!(hosts.keys().copied().eq(ids.iter().map(String::as_str)));
    assert_eq!(BTreeSet::from_iter(hosts.values()).len(), 4);
    assert_eq!((&lab.json("ls --all")["counts"], lab.locks()), (&json!({"completed": 508}), vec![]));
}

#[test]
fn a_job_that_fails_at_once_does_not_stall_the_next() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    lab.run("submit -- no-such-program").ok();
    lab.run("submit --venv /no/such -- true").ok();
    lab.make_folder("work/gone", 0o755);
    let homeless = lab.submit("--workdir gone", "true");
    std::fs::remove_dir(lab.path("work/gone")).unwrap();
    lab.queue("after", "");
    lab.open_gate();
    assert_eq!(lab.await_ran(1), "after");
    assert_has(&lab.wait(&homeless)["reason"], "cannot enter the workdir");
}

#[test]
fn a_gpu_freed_by_an_outsider_or_by_a_crash_is_taken_with_no_command() {
    let lab = Lab::with_one_gpu();
    lab.occupy("a", 0);
    let crashing = lab.submit("", AWAIT_GATE);
    lab.queue("after", "");
    lab.change_gpu("a", 0, json!({"process_count": 0, "processes": []}));
    lab.await_status(&crashing, "running");
    lab.crash(&crashing);
    assert_eq!(lab.await_ran(1), "after");
    lab.await_status(&crashing, "lost");
}

#[test]
fn a_card_that_an_outsider_takes_as_a_job_leaves_is_not_given_to_the_next() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    let id = lab.queue("next", "");
    lab.occupy("a", 0);
    lab.open_gate();
    eventually("the runner has seen it", || lab.show(&id)["reason"].to_string().contains("by outsider"));
    assert_eq!(lab.read("ran"), "");
    lab.change_gpu("a", 0, json!({"process_count": 0, "processes": []}));
    assert_eq!(lab.await_ran(1), "next");
}

#[test]
fn gpu_ids_waits_for_those_cards_and_jobs_without_a_gpu_wait_for_none() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    lab.hold("--gpu-ids 1");
    let picky = lab.queue("picky", "--gpu-ids 1");
    lab.wait(&lab.queue("any", ""));
    lab.run("run --now --gpus 0 -- true").ok();
    assert_eq!(lab.show(&picky)["status"], "queued");
    lab.open_gate();
    assert_eq!(place(&lab.wait(&picky)), "a:1");
}

#[test]
fn jobs_without_a_gpu_queue_for_a_core_even_where_no_probe_works() {
    let lab = Lab::with_one_gpu();
    lab.on_probe("exit 1");
    (0..std::thread::available_parallelism().unwrap().get()).for_each(|_| drop(lab.hold("--gpus 0")));
    assert_eq!(lab.show(&lab.queue("extra", "--gpus 0"))["status"], "queued");
    lab.open_gate();
    assert_eq!(lab.await_ran(1), "extra");
}

#[test]
fn a_ticket_that_arrives_just_as_its_runner_exits_is_served() {
    let lab = Lab::with_one_gpu();
    // Each release hands over one ticket, while the runner of the last is on its way out.
    let ids: Vec<String> = (0..40).map(|_| lab.queue("job", "--hold")).collect();
    assert!(lab.runners().is_empty());
    for (done, id) in ids.iter().enumerate() {
        lab.run(&format!("release {id}")).ok();
        if done % 2 == 1 {
            lab.await_ran(done + 1);
        }
    }
    lab.await_no_process();
}

#[test]
fn a_cancel_that_races_the_start_always_ends_the_job() {
    let lab = Lab::with_one_gpu();
    for round in 0..25 {
        let holder = lab.submit("", "exec sleep 600");
        let id = lab.submit("", "echo $GPUDIBS_JOB_ID >>$LAB/ran; exec sleep 600");
        let freeing = lab.command(&format!("cancel {holder}")).spawn().unwrap();
        // Each further command lets the start get a little further.
        (0..round % 5).for_each(|_| drop(lab.run("locks")));
        let job = lab.json(&format!("cancel {id}"))["jobs"][0].take();
        freeing.run().ok();
        assert_eq!(job["status"], "cancelled");
        assert!(lab.read("ran").matches(&id).count() <= usize::from(job["host"].is_string()));
    }
    lab.await_no_process();
    assert!(lab.locks().is_empty() && lab.names_in(&lab.mine("tickets")).is_empty());
}

#[test]
fn after_every_runner_and_then_every_process_is_killed_the_next_command_revives_the_queue() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    let running = [lab.hold(""), lab.hold("")];
    let waiting = ["x", "y", "z"].map(|name| lab.queue(name, "--host a,b"));
    eventually("both runners are up, and nothing is starting more", || {
        lab.runners().len() == 2 && !lab.processes().iter().any(|(_, line)| line.contains(" reconcile "))
    });
    let killed = lab.runners();
    killed.iter().for_each(|&runner| end_process(runner));
    lab.run("locks").ok();
    eventually("both runners are back", || {
        lab.names_in(&lab.mine("runners")).len() == 2 && lab.runners().len() == 2
    });

    eventually("every process is dead", || {
        let mut all = lab.processes();
        // A supervisor's death would wake its job's stopped group, so they go last.
        all.sort_by_key(|(_, line)| line.ends_with("supervise "));
        // Stopped first, so that none can react to another's death, as in a power cut.
        for (pid, _) in &all {
            let _ =
                nix::sys::signal::kill(nix::unistd::Pid::from_raw(*pid), nix::sys::signal::Signal::SIGSTOP);
        }
        all.iter().for_each(|(pid, _)| end_process(*pid));
        all.is_empty()
    });
    assert_eq!(lab.read("ran"), "");
    lab.run("locks").ok();
    waiting.iter().for_each(|id| lab.await_status(id, "completed"));
    running.iter().for_each(|id| lab.await_status(id, "lost"));
}

#[test]
fn clean_locks_revives_a_runner_and_says_so() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    lab.queue("job", "");
    eventually("only the runner is at work", || {
        !lab.processes().iter().any(|(_, line)| line.contains(" reconcile "))
    });
    end_process(lab.runners()[0]);
    lab.run("clean-locks").ok().prints("a: started a runner");
    lab.open_gate();
    lab.await_ran(1);
}

#[test]
fn a_damaged_ticket_is_reported_blocks_nothing_and_can_be_written_anew() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    let (damaged, _) = (lab.queue("damaged", ""), lab.queue("sound", ""));
    lab.write(&lab.mine(&format!("tickets/{damaged}")), "{");
    nix::unistd::mkfifo(
        &lab.path(&lab.mine("tickets/20260101_000000_fifo_00000000")),
        nix::sys::stat::Mode::S_IRWXU,
    )
    .unwrap();
    lab.run("ls")
        .ok()
        .says(&format!("tickets/{damaged} is damaged"))
        .says("fifo_00000000 is damaged")
        .prints("its ticket cannot be read");
    lab.open_gate();
    assert_eq!(lab.await_ran(1), "sound");
    lab.run(&format!("release {damaged}")).ok();
    assert_eq!(lab.await_ran(2), "sound damaged");
}

#[test]
fn a_runner_rereads_the_settings() {
    let mut lab = Lab::with_one_gpu();
    lab.hold("");
    let id = lab.queue("job", "");
    let await_fault = |lab: &Lab, fault: &str| {
        eventually(fault, || {
            lab.read(&lab.mine(&format!("runners/{}", lab.names_in(&lab.mine("runners")).pop().unwrap())))
                .contains(fault)
        })
    };
    lab.write("pool/pool.toml", "[broken");
    await_fault(&lab, "line 1");
    lab.set("[[hosts]]\nname = 'a'\nenabled = false");
    await_fault(&lab, "disabled");
    lab.open_gate();
    eventually("the card is free", || lab.locks().is_empty());
    assert_has(&lab.show(&id)["reason"], "a: disabled");
    lab.set("[[hosts]]\nname = 'a'");
    assert_eq!(lab.await_ran(1), "job");
}

#[test]
fn run_wait_and_logs_follow_a_job_that_has_not_started() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    let run = lab.command("run --name late -- echo hello").spawn().unwrap();
    eventually("it is queued", || !lab.runners().is_empty());
    lab.run("logs late").ok().says("no output yet").says("next in line");
    let [logs, wait] = ["logs -f late", "wait late"].map(|command| lab.command(command).spawn().unwrap());
    lab.open_gate();
    assert_eq!(run.run().ok().says("queued").says("started on a").stdout, "hello\n");
    assert_eq!(logs.run().ok().stdout, "hello\n");
    wait.run().ok();
}

#[test]
fn a_job_queued_as_another_jobs_last_act_gets_a_runner_on_every_host() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24]), ("c", &[24])]);
    ["a", "b", "c"].into_iter().for_each(|host| lab.occupy(host, 0));
    lab.await_status(
        &lab.submit("--gpus 0", &format!("{GPUDIBS} submit --cmd 'echo child >>$LAB/ran'")),
        "completed",
    );
    eventually("each host has a runner", || lab.runners().len() == 3);
    lab.change_gpu("c", 0, json!({"process_count": 0, "processes": []}));
    assert_eq!(lab.await_ran(1), "child");
}

#[test]
fn a_runner_stays_through_a_probe_that_shows_no_card() {
    let lab = Lab::with_one_gpu();
    let idle = lab.read("gpus/a.json");
    lab.occupy("a", 0);
    let id = lab.queue("job", "");
    let await_reason = |part: &str| eventually(part, || lab.show(&id)["reason"].to_string().contains(part));
    await_reason("by outsider");
    let runners = lab.runners();
    lab.write("gpus/a.json", r#"{"gpus": []}"#);
    await_reason("has no GPU");
    assert_eq!(lab.runners(), runners);
    lab.write("gpus/a.json", idle);
    lab.await_ran(1);
}

#[test]
fn a_waiting_job_whose_files_are_gone_fails_and_says_so() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    let id = lab.queue("job", "");
    std::fs::remove_file(lab.path(&format!("pool/jobs/{id}/env"))).unwrap();
    lab.open_gate();
    assert_has(&lab.wait(&id)["reason"], "/env: No such file");
}
