//! `--preemptible`, among the jobs of one user. `users.rs` has several.

use nix::sys::signal::Signal;

use super::*;

/// Shell text that takes until the file `leave` exists to give way.
const SLOW_TO_LEAVE: &str = "trap 'echo leaving; until [ -e $LAB/leave ]; do sleep 0.02; done; exit 0' TERM; echo ready; sleep 600 & wait";

fn attempts(lab: &Lab, ids: &[String]) -> Vec<u64> {
    let stopped = |id: &String| u64::from(lab.path(&format!("pool/jobs/{id}/stop.json")).exists());
    ids.iter().map(|id| 1 + stopped(id)).collect()
}

fn gives_way_and_comes_back(lab: Lab) {
    let text =
        "[ $GPUDIBS_ATTEMPT = 3 ] || { trap 'exit 0' TERM; echo ready $GPUDIBS_ATTEMPT; sleep 600 & wait; }";
    let victim = lab.submit("--host n1 --gpus 4 --preemptible", text);
    let dependant = lab.submit(&format!("--host n2 --after-ok {victim}"), "true");
    for (attempt, how) in [(1, "--now"), (2, "--hold")] {
        await_output(&lab, &victim, &format!("ready {attempt}"));
        let asker = lab.submit(&format!("--host n1 {how}"), "true");
        if how == "--hold" {
            lab.run(&format!("release {asker}")).ok();
        }
        assert_eq!(standing(&lab.wait(&asker)), "completed 1");
    }
    let (victim_ended, dependant) = (lab.wait(&victim), lab.wait(&dependant));
    assert_eq!([&victim_ended, &dependant].map(standing), ["completed 3", "completed 1"]);
    assert!(dependant["started_at"].as_str() > victim_ended["started_at"].as_str());
    assert_has(&end_of(&lab, &victim)["reason"], "gave way to");
}

#[test]
fn over_ssh_a_job_gives_way_to_a_launcher_and_to_a_runner_as_often_as_needed() {
    gives_way_and_comes_back(Lab::with_two_nodes().over_ssh(""));
}

#[test]
fn without_the_disk_a_job_gives_way_too() {
    gives_way_and_comes_back(Lab::with_two_nodes().over_ssh("").with_unshared(&["n1", "n2"], ""));
}

#[test]
fn the_fewest_cards_go_then_the_youngest_and_none_for_a_job_that_could_not_start() {
    let mut lab = Lab::new(&[("a", &[24; 5])]);
    lab.set("limits.gpus_per_user = 5");
    let ordinary = lab.hold("");
    let victims = ["--gpus 2", "", ""].map(|size| lab.hold(&format!("--preemptible {size}")));
    lab.run("submit --now --gpus 5 -- true").exits(75);
    lab.run("submit --now --gpu-ids 0 -- true").exits(75);
    lab.run("submit --now --preemptible -- true").exits(75);
    lab.submit(&format!("--after-ok {ordinary}"), "true");
    let forecast = lab.json("submit --dry-run -- true");
    assert_eq!(
        (&forecast["would_preempt"][0], attempts(&lab, &victims)),
        (&victims[2].as_str().into(), vec![1, 1, 1])
    );

    lab.hold("");
    assert_eq!(attempts(&lab, &victims), [1, 1, 2]);
    lab.hold("--gpus 2");
    assert_eq!(attempts(&lab, &victims), [2, 1, 2]);
}

#[test]
fn memory_that_is_not_the_victims_is_not_counted_on() {
    for graphics_mb in [None, Some(600)] {
        let lab = Lab::with_one_gpu();
        lab.change_gpu("a", 0, serde_json::json!({"memory_used_mb": 600, "memory_free_mb": 23_976, "graphics_memory_mb": graphics_mb}));
        let victim = [lab.hold("--preemptible")];
        lab.run("submit --now --min-free-mem-gb 23.7 -- true").exits(75);
        assert_eq!(attempts(&lab, &victim), [1]);
        lab.run("run --now --min-free-mem-gb 23 -- true").ok();
    }
}

#[test]
fn a_waiting_job_stops_one_job_on_one_host_and_none_if_a_card_is_free() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24]), ("c", &[24]), ("d", &[24])]);
    let victims = ["a", "b", "c"].map(|host| lab.hold(&format!("--preemptible --host {host}")));
    for stopped in [0, 1] {
        let asker = lab.submit("--hold", AWAIT_GATE);
        lab.run(&format!("release {asker}")).ok();
        lab.await_status(&asker, "running");
        assert_eq!(attempts(&lab, &victims).iter().sum::<u64>(), 3 + stopped);
    }
}

#[test]
fn a_sweep_stops_no_more_jobs_than_its_limit_lets_it_run() {
    for (settings, options) in [("", "--max-running 2"), ("limits.gpus_per_user = 2", "")] {
        let mut lab = Lab::new(&[("a", &[24; 2]), ("b", &[24; 2]), ("c", &[24; 2])]);
        lab.set(settings);
        let victims = [0; 6].map(|_| lab.hold("--preemptible"));
        lab.submit(
            &format!("--name grid --hold --sweep n=1..6 {options}"),
            &format!("echo {{n}} >>$LAB/ran; {AWAIT_GATE}"),
        );
        lab.run("release --batch grid").ok();
        lab.await_ran(2);
        assert_eq!(attempts(&lab, &victims).iter().sum::<u64>(), 6 + 2);
    }
}

#[test]
fn cards_are_kept_for_the_asker_until_its_last_victim_has_gone_and_every_view_says_why() {
    let mut lab = Lab::new(&[("a", &[24; 2])]);
    lab.set("jobs.kill_grace = '5m'\nlimits.preemption_grace = '5m'");
    let (quick, slow) = (lab.hold("--preemptible"), lab.submit("--preemptible", SLOW_TO_LEAVE));
    await_output(&lab, &slow, "ready");
    lab.run("gpus")
        .ok()
        .prints("~ to be had")
        .prints("0 of 2 GPUs free, and 2 to be had from pre-emptible jobs");
    lab.run("gpus --free").ok().prints("2 pre-emptible");
    lab.run("ls").ok().prints("pre-emptible");
    assert_eq!(lab.json("gpus --cached")["hosts"][0]["gpus"][0]["state"], "preemptible");

    let why = "it starts on a as soon as pre-emptible jobs there have given way";
    let asker = lab.run("submit --gpus 2 -- true").ok().says(why).stdout.trim().to_owned();
    await_output(&lab, &slow, "leaving");
    eventually("ls says why", || lab.show(&asker)["reason"] == why);
    eventually("the first victim says why", || {
        lab.show(&quick)["reason"].to_string().contains("gave way to")
    });
    lab.run("submit --now --preemptible -- true").exits(75).says("kept for the queue");
    assert_eq!(standing(&lab.show(&quick)), "queued 2");

    lab.write("leave", "");
    assert_eq!(standing(&lab.wait(&asker)), "completed 1");
    let total = lab.json("usage")["total"].take();
    assert!(total["preemptible_gpu_hours"].as_f64() > Some(0.0), "{total}");
    lab.run("cancel --status queued,starting,running").ok();
}

#[test]
fn a_job_that_has_given_way_is_not_said_to_wait_for_itself_and_logs_leads_to_its_output() {
    let lab = Lab::with_one_gpu();
    let victim = lab.submit("--preemptible", "echo ready; exec sleep 600");
    let short = &victim[victim.len() - 8..];
    await_output(&lab, &victim, "ready");
    eventually("its runner shows it", || {
        let runners = lab.mine("runners");
        lab.names_in(&runners).iter().any(|name| lab.read(&format!("{runners}/{name}")).contains(&victim))
    });
    lab.hold("");
    eventually("it is queued again", || standing(&lab.show(&victim)) == "queued 2");
    assert!(!lab.show(&victim)["reason"].to_string().contains(short));
    lab.run(&format!("logs {victim}")).ok().says(&format!("gpudibs logs {short} --attempt 1"));
}

/// The two hosts are one machine here, so the runners of both see the asker's request.
#[test]
fn an_asker_keeps_to_its_hosts_though_another_host_of_the_machine_has_a_free_card() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    let victim = lab.submit("--host a --preemptible", SLOW_TO_LEAVE);
    await_output(&lab, &victim, "ready");
    let asker = lab.submit("--host a --hold", "true");
    // This job keeps a runner on b.
    lab.submit(&format!("--host b --after-ok {victim}"), "true");
    lab.run(&format!("release {asker}")).ok();
    await_output(&lab, &victim, "leaving");
    // The runner on b has looked at its host by the time that it has started another job.
    let witness = lab.submit("--host b --hold", "true");
    lab.run(&format!("release {witness}")).ok();
    lab.wait(&witness);
    lab.write("leave", "");
    assert_eq!(lab.wait(&asker)["host"], "a");
}

#[test]
fn now_waits_for_the_hand_over_and_the_pool_caps_the_grace() {
    let mut lab = Lab::with_one_gpu();
    lab.set("limits.preemption_grace = '3s'");
    let victim = lab.submit("--preemptible --grace 10m", "trap '' TERM; echo ready; sleep 600");
    await_output(&lab, &victim, "ready");
    lab.run("submit --now -- true").ok().says("started on a");
    assert_eq!(end_of(&lab, &victim)["exit_code"], 137);
    lab.run(&format!("cancel {victim}")).ok();
}

#[test]
fn it_goes_last_passes_the_limit_and_borrows_reserved_cards() {
    let mut lab = Lab::new(&[("a", &[24; 3])]);
    lab.set("limits.gpus_per_user = 3");
    let blocker = lab.submit("", "until [ -e $LAB/leave ]; do sleep 0.02; done");
    lab.queue("large", "--gpus 3");
    lab.queue("small", "");
    let borrower = lab.hold("--preemptible --gpus 2 --priority 9");
    lab.queue("last", "--preemptible --priority 9 --gpus 3");
    assert_eq!((lab.read("ran").as_str(), standing(&lab.show(&borrower)).as_str()), ("", "running 1"));
    lab.write("leave", "");
    lab.wait(&blocker);
    assert_eq!(lab.await_ran(2), "large small");
    lab.open_gate();
    assert_eq!(lab.await_ran(3), "large small last");
}

#[test]
fn it_gives_way_to_an_outsider_and_not_to_its_own_processes() {
    let mut lab = Lab::new(&[("a", &[24; 2])]);
    lab.set("probe.interval = '100ms'");
    let id = lab.hold("--preemptible");
    let own: u32 = lab.file(&id, "pid").trim().parse().unwrap();
    let usage = |id: &str| serde_json::from_str::<Value>(&lab.file(id, "usage.json")).unwrap_or_default();
    // The second is a process whose pid means nothing here, as in a container.
    for (pid, mb) in [(own, 2000), (4_000_000, 3000)] {
        lab.change_gpu("a", 0, serde_json::json!({"memory_used_mb": mb, "processes": [{"pid": pid}]}));
        eventually("it has been sampled", || usage(&id)["memory_now_mb"] == mb);
    }
    assert_eq!(standing(&lab.show(&id)), "running 1");
    lab.occupy("a", 0);
    lab.await_status(&format!("{id}.2"), "running");
    assert_eq!(end_of(&lab, &id)["reason"], "gave way to outsider, who uses GPU 0 outside gpudibs");
    assert_eq!(place(&lab.show(&id)), "a:1");
}

#[test]
fn sharers_and_jobs_without_a_gpu_give_way_too() {
    let lab = Lab::with_one_gpu();
    let sharers = [0; 2].map(|_| lab.hold("--preemptible --share 10"));
    lab.hold("--share 10");
    assert_eq!(attempts(&lab, &sharers), [1, 2]);

    let cores = std::thread::available_parallelism().unwrap().get();
    let fillers = Vec::from_iter((0..cores).map(|_| lab.hold("--preemptible --gpus 0")));
    lab.run("run --now --gpus 0 -- true").ok();
    assert_eq!(attempts(&lab, &fillers).iter().sum::<u64>(), cores as u64 + 1);
}

#[test]
fn an_asker_turns_to_another_victim_if_the_first_does_not_answer() {
    let lab = Lab::new(&[("a", &[24; 2])]);
    let victims = [0; 2].map(|_| lab.hold("--preemptible"));
    let frozen = lab.freeze(&victims[1]);
    assert_eq!(standing(&lab.wait(&lab.submit("", "true"))), "completed 1");
    frozen.into_iter().for_each(|pid| signal(pid, Signal::SIGCONT));
    lab.open_gate();
    assert_eq!(victims.map(|id| standing(&lab.wait(&id))), ["completed 2", "completed 1"]);
}

#[test]
fn one_that_has_lost_its_supervisor_could_not_give_way_and_so_is_queued_again() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("--preemptible");
    end_process(lab.supervisor(&id));
    lab.await_status(&format!("{id}.2"), "running");
}

#[test]
fn a_forged_request_touches_no_ordinary_job() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("--mem 100M");
    let name = lab.locks().into_iter().find(|name| name.ends_with(".promises")).unwrap();
    let file = format!("pool/locks/{name}");
    lab.write(&file, lab.read(&file).replace(r#""yielding": null"#, r#""yielding": "unasked""#));
    lab.run("submit --now -- true").exits(75);
    assert_has(lab.read(&file), "asked_at");
    assert_eq!(standing(&lab.show(&id)), "running 1");
}

#[test]
fn on_slurm_it_is_the_pools_qos_and_comes_back_after_a_preemption() {
    let mut lab = Lab::on_slurm("");
    lab.run("submit --preemptible -- true").exits(2).says("slurm.preemptible_qos");
    lab.set("slurm.preemptible_qos = 'normal'");
    lab.run("submit --preemptible --qos other -- true").exits(2).says("means --qos normal");
    lab.run("submit --preemptible --dry-run -- true")
        .ok()
        .prints("#SBATCH --qos=normal")
        .prints("#SBATCH --requeue");

    let text = "[ $GPUDIBS_ATTEMPT = 2 ] || { trap 'exit 0' TERM; echo ready; sleep 600 & wait; }";
    let id = lab.submit("--preemptible --host n1 --gpus 4", text);
    await_output(&lab, &id, "ready");
    lab.run("run --partition urgent --host n1 --gpus 4 -- true").ok();
    assert_eq!(standing(&lab.wait(&id)), "completed 2");
}
