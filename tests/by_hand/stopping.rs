//! A cancel, a time limit, and the grace period.

use nix::sys::signal::Signal;

use crate::harness::*;

/// Saves on TERM, if its worker and its `tee` are still there. `$1` is where it says that it is ready.
const TRAINER: &str = r#"import os, signal, subprocess, sys, time
worker = subprocess.Popen(["sleep", "600"])
def save(*_):
    time.sleep(1)
    print("saved" if worker.poll() is None else "its worker is dead", flush=True)
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
print("ready", flush=True)
time.sleep(600)
"#;

fn await_ready(lab: &Lab, id: &str, times: usize) {
    eventually("the trainer is ready", || {
        lab.run(&format!("logs {id}")).stdout.matches("ready").count() == times
    });
}

on_all! {
    fn a_trainers_workers_and_its_tee_live_until_it_has_saved(lab) {
        lab.write("work/train.py", TRAINER);
        let id = lab.submit("--host n1 --env PATH --grace 20s", "/usr/bin/python3 train.py | tee log");
        await_ready(&lab, &id, 1);
        lab.run(&format!("cancel {id}")).ok();
        assert_eq!((lab.wait(&id)["status"].as_str(), lab.file(&id, "stdout.log").as_str()), (Some("cancelled"), "ready\nsaved\n"));
    }
}

#[test]
fn a_job_that_has_lost_its_supervisor_is_stopped_in_the_same_waves() {
    let lab = Lab::with_one_gpu();
    lab.write("work/train.py", TRAINER);
    let id = lab.submit("--grace 20s", "/usr/bin/python3 train.py | tee log");
    await_ready(&lab, &id, 1);
    end_process(lab.supervisor(&id));
    lab.run(&format!("cancel {id}")).ok();
    assert_eq!(lab.file(&id, "stdout.log"), "ready\nsaved\n");
}

#[test]
fn the_time_limit_acts_without_a_supervisor_and_without_a_command() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit("--time 5s", "trap 'exit 0' TERM; sleep 600 & wait");
    // On a slow machine the limit may come first, which must end it just the same.
    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(lab.supervisor(&id)), Signal::SIGKILL);
    lab.await_no_process();
    assert_eq!((lab.file(&id, "status").as_str(), lab.locks().len()), ("timeout\n", 0));
}

#[test]
fn a_process_is_not_spared_for_a_name_like_the_helpers() {
    let lab = Lab::with_one_gpu();
    lab.shell("cp /bin/sh gpudibs-monitor").ok();
    let id = lab.submit("", "setsid ./gpudibs-monitor -c 'echo $$ >$LAB/pid; sleep 600; :' & sleep 600");
    let pid = lab.await_file("pid").trim().parse().unwrap();
    lab.run(&format!("cancel {id}")).ok();
    assert!(!is_alive(pid));
}

#[test]
fn a_job_has_its_own_grace_period_up_to_the_pools_limit() {
    let mut lab = Lab::with_one_gpu();
    lab.set("jobs.kill_grace = '1h'\nlimits.max_grace = '2h'\nlimits.max_time = '1d'");
    let id = lab.submit("--grace 0s", "trap '' TERM; echo >$LAB/ready; sleep 600");
    eventually("it ignores TERM", || lab.path("ready").exists());
    lab.run(&format!("cancel {id}")).ok();
    lab.run("submit --grace 2h30s -- true").exits(2).says("2h30s is above the pool's limit of 2h");
    lab.run("submit --time 24h30m -- true").exits(2).says("1d30m is above the pool's limit of 1d");
}

mod slurm {
    use super::*;

    #[test]
    fn each_node_of_a_job_saves_before_it_ends() {
        let lab = Lab::on_slurm("");
        lab.write("work/train.py", TRAINER);
        let id = lab.submit(
            "--nodes 2 --grace 20s --on-end 'sleep 1; echo $GPUDIBS_STATUS >$LAB/told'",
            "/usr/bin/python3 train.py",
        );
        await_ready(&lab, &id, 2);
        lab.run(&format!("cancel {id}")).ok();
        assert_eq!(
            lab.file(&id, "stdout.log").matches("saved").count(),
            2,
            "{}",
            lab.file(&id, "stderr.log")
        );
        assert_eq!(lab.await_file("told"), "cancelled");
    }
}

mod python {
    use super::*;

    #[test]
    fn a_real_data_loader_still_gives_batches_while_its_trainer_saves() {
        let lab = Lab::with_one_gpu();
        lab.write("work/train.py", "import signal, time, torch\nstop = []\nbatches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=2))\n\
            [next(batches) for _ in range(4)]\nsignal.signal(signal.SIGTERM, lambda *_: stop.append(1))\nprint('ready')\nwhile not stop: time.sleep(0.05)\n\
            torch.save([next(batches) for _ in range(50)], 'model.pt')\nprint('saved')");
        let id = lab.submit("--grace 60s", &format!("{PYTHON_BIN}/python train.py | tee log"));
        await_ready(&lab, &id, 1);
        lab.run(&format!("cancel {id}")).ok();
        assert_eq!(lab.read("work/log"), "ready\nsaved\n", "{}", lab.file(&id, "stderr.log"));
    }
}
