//! `gpudibs update`

use super::*;
use crate::harness::faults::{Fate, Faults};

#[test]
fn a_waiting_job_keeps_its_place_and_runs_as_updated() {
    let lab = Lab::new(&[("a", &[24, 24]), ("b", &[48, 48])]);
    let blockers = ["a", "b"].map(|host| lab.hold(&format!("--gpus 2 --host {host}")));
    let first = lab.submit("--host a", "echo first $OMP_NUM_THREADS >>$LAB/ran");
    lab.queue("second", "--host b --gpus 2");
    let options = "--host b --gpus 2 --time 3h --cpus 1 --mem 200M";
    lab.run(&format!("update {first} {options}")).ok().says("its time limit is 3h");
    lab.run(&format!("update {first} --time +30m")).ok().says("its time limit is 3h30m");
    lab.run(&format!("show {first}")).ok().prints("next in line").prints("limit 200 MB");

    lab.run(&format!("cancel {}", blockers[1])).ok();
    assert_eq!(lab.await_ran(2), "first 1 second");
    let job = lab.wait(&first);
    assert_eq!((place(&job).as_str(), standing(&job).as_str()), ("b:0,1", "completed 1"));
    assert_eq!(lab.json(&format!("retry {first}"))["jobs"][0]["time_limit_seconds"], 12_600.0);
}

#[test]
fn a_job_starts_where_an_update_lets_it_and_can_turn_preemptible_and_back() {
    let mut lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    lab.set("limits.gpus_per_user = 1");
    lab.hold("--host a");
    let id = lab.submit("--host a --hold --preemptible", AWAIT_GATE);
    assert_eq!(lab.json(&format!("update {id} --no-preemptible --priority 4"))["jobs"][0]["priority"], 4);
    lab.run(&format!("release {id}")).ok();
    lab.run(&format!("update {id} --host b")).ok();
    lab.run(&format!("show {id}")).ok().prints("allows 1 GPU per user");
    lab.run(&format!("update {id} --preemptible")).ok();
    lab.await_status(&id, "running");
}

#[test]
fn a_batch_gets_a_new_limit_for_its_waiting_jobs_and_for_those_that_join() {
    let lab = Lab::new(&[("a", &[24; 4])]);
    lab.submit("--name grid --sweep n=1..4 --max-running 1", &format!("echo {{n}} >>$LAB/ran; {AWAIT_GATE}"));
    lab.await_ran(1);
    lab.run("update --batch grid --max-running 3").ok().says("at most 3");
    lab.await_ran(3);
    lab.run("submit --batch grid -- true").ok().says("at most 3");
    assert_eq!(lab.json("ls --batch grid")["counts"]["queued"], 2);
}

on_all! {
    fn a_running_job_outlives_its_old_limit_and_ends_at_its_new_one(lab) {
        let id = lab.submit("--host n1 --time 20s", "sleep 600");
        lab.await_status(&id, "running");
        lab.run(&format!("update {id} --time +1h")).ok().says("its time limit is 1h20s");
        lab.run(&format!("update {id} --gpus 2")).exits(1).says("only its --time and --idle-timeout");
        lab.run(&format!("update {id} --time 1ms")).exits(1).says("already");
        lab.run(&format!("update {id} --time 24s")).ok();
        assert_eq!(lab.wait(&id)["reason"], "reached its time limit of 24s");
    }
}

#[test]
fn a_running_job_gets_a_first_limit_or_an_idle_timeout_and_keeps_a_new_limit_without_its_supervisor() {
    let lab = Lab::new(&[("a", &[24; 2])]);
    let (orphan, idler) = (lab.hold(""), lab.hold(""));
    lab.run(&format!("update {orphan} --time +1h")).exits(2).says("no time limit to add to");
    lab.run(&format!("update {orphan} --time 8s")).ok();
    end_process(lab.supervisor(&orphan));
    for (timeout, is_set) in [("1h", true), ("0s", false)] {
        lab.run(&format!("update {idler} --idle-timeout {timeout}")).ok();
        assert_eq!(lab.run(&format!("show {idler}")).stdout.contains("idle timeout"), is_set);
    }
    lab.run(&format!("update {idler} --idle-timeout 1s")).ok();
    assert_has(&lab.wait(&idler)["reason"], "idle for 1s");
    assert_eq!(end_of(&lab, &orphan)["reason"], "reached its time limit of 8s");
}

/// Each round sends the extension at another moment around the old limit.
#[test]
fn an_extension_that_races_the_limit_holds_or_is_refused() {
    let lab = Lab::new(&[("a", &[24; 8])]);
    let mut granted = Vec::new();
    for limit_ms in [20, 40, 60, 80, 120, 200, 400, 10_000] {
        let id = lab.submit(&format!("--time {limit_ms}ms"), AWAIT_GATE);
        match lab.run(&format!("update {id} --time 1h")).code {
            Some(0) => granted.push(id),
            _ => assert_eq!(standing(&lab.wait(&id)), "timeout 1"),
        }
    }
    lab.open_gate();
    assert!(!granted.is_empty() && granted.iter().all(|id| lab.wait(id)["status"] == "completed"));
}

#[test]
fn an_update_holds_whichever_step_of_a_start_it_comes_before_or_says_that_it_was_late() {
    for (step, holds) in [("guard locks", true), ("link jobs/*/claim.json", true), ("go jobs/*", false)] {
        let lab = Lab::new(&[("a", &[24; 2])]);
        let id = lab.submit("--hold", "echo $GPUDIBS_GPU_COUNT >>$LAB/ran");
        let mut is_first = true;
        let faults = Faults::serve(&lab, &[step.split(' ').next().unwrap()], move |it| {
            let is_due = it.role == "supervisor" && it.name == step && std::mem::take(&mut is_first);
            if is_due { Fate::Pause } else { Fate::Go }
        });
        lab.run(&format!("release {id}")).ok();
        let paused = faults.await_pause();
        let update = lab.run(&format!("update {id} --gpus 2"));
        drop((paused, faults));
        assert_eq!(
            (update.code == Some(0), lab.await_ran(1)),
            (holds, if holds { "2" } else { "1" }.into()),
            "{step}"
        );
        assert_eq!(
            (lab.wait(&id)["status"].as_str(), lab.read("ran").lines().count()),
            (Some("completed"), 1)
        );
    }
}

#[test]
fn on_slurm_a_waiting_job_is_updated_there_too() {
    let lab = Lab::on_slurm("");
    let id = lab.submit(
        "--hold --time 1h",
        "echo $GPUDIBS_GPU_COUNT $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $GPUDIBS_HOST",
    );
    lab.run(&format!("update {id} --priority 3")).exits(2).says("no meaning in a Slurm pool");
    lab.run(&format!("update {id} --time 3h --gpus 2 --cpus 2 --mem 1G --host n2")).ok();
    let slurm_id = lab.show(&id)["slurm_job_id"].as_str().unwrap().to_owned();
    lab.program("scontrol").args(["show", "job", &slurm_id]).run().ok().prints("TimeLimit=03:00:00");
    lab.run(&format!("release {id}")).ok();
    lab.wait(&id);
    assert_eq!(lab.file(&id, "stdout.log"), "2 2 1024 n2\n");

    lab.submit("--name grid --sweep n=1..4 --max-running 1", &format!("echo {{n}} >>$LAB/ran; {AWAIT_GATE}"));
    lab.await_ran(1);
    lab.run("update --batch grid --max-running 3").ok();
    lab.await_ran(3);
}

#[test]
fn a_bad_update_is_refused_and_changes_nothing() {
    let mut lab = Lab::with_one_gpu();
    lab.set("limits.max_time = '10h'");
    let ended = lab.submit("", "true");
    lab.wait(&ended);
    lab.run(&format!("update {ended} --time 1h"))
        .exits(1)
        .says("has ended as completed")
        .says("gpudibs retry");
    let (running, waiting) =
        (lab.hold("--time 2h --signal USR1@1h"), lab.submit("--time 2h --signal USR1@1h", "true"));
    for id in [&running, &waiting] {
        let update = |options: &str| lab.run(&format!("update {id} {options}")).exits(2);
        update("").says("nothing is to be changed");
        update("--time +9h").says("a time of 11h is above the pool's limit of 10h");
        update("--time -90m").says("must be shorter than the time limit of 30m");
        update("--time 5").says("5 is unclear");
        update("--max-running 2").says("is in no batch");
        assert_eq!(lab.show(id)["time_limit_seconds"], 7200.0);
    }
    lab.run(&format!("update {waiting} --gpus 2 --time 3h")).exits(2).says("no host could ever");
    lab.run(&format!("update {waiting} --mem 900T")).exits(2).says("no host has 921600 GB of RAM");
    lab.open_gate();
    assert_eq!(lab.wait(&waiting)["time_limit_seconds"], 7200.0);
}
