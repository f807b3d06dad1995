//! The same scenarios on hosts with the shared disk, on hosts without, and on a real Slurm.

use serde_json::{Value, json};

use crate::harness::*;

fn statuses(jobs: &Value) -> String {
    Vec::from_iter(jobs["jobs"].as_array().unwrap().iter().map(|job| job["status"].as_str().unwrap()))
        .join(" ")
}

on_all! {
    fn a_job_runs_in_its_folder_and_environment_and_leaves_its_files(lab) {
        let mut run = lab.command("run --gpus 2 --host n2 --env GIVEN='a b' --cmd");
        run.arg("echo $PWD $GIVEN $OWN $CUDA_VISIBLE_DEVICES $GPUDIBS_HOST; echo ValueError: no >&2; exit 3").env("OWN", "mine");
        let ran = run.run().exits(3).says("ValueError: no");
        let job = lab.show("last");
        let own = job["remote_workdir"].as_str().map_or(format!("{} a b mine", lab.path("work").display()), |it| format!("{it} a b"));
        assert_eq!(ran.stdout, format!("{own} 0,1 n2\n"));
        assert_eq!((place(&job).as_str(), &job["status"], &job["exit_code"]), ("n2:0,1", &json!("failed"), &json!(3)));
        assert_eq!((&job["gpu_uuids"], &job["hosts"]), (&json!(["GPU-n2-0", "GPU-n2-1"]), &json!(["n2"])));
        let id = job["job_id"].as_str().unwrap();
        assert_eq!((lab.file(id, "status"), lab.file(id, "exit_code")), ("failed\n".into(), "3\n".into()));
        assert_eq!(lab.run("logs last").ok().stdout, ran.stdout);
        lab.run("ls").ok().prints("ValueError: no");
        lab.run("wait last").exits(1);
    }

    fn jobs_are_held_released_cancelled_and_retried(lab) {
        let running = lab.submit("--gpus 4 --host n1", &format!("sleep 1000 & echo $! >$LAB/child; {AWAIT_GATE}; kill $!"));
        let child = lab.await_file("child").parse().unwrap();
        let [held, dropped] = ["held", "dropped"].map(|name| lab.queue(name, "--host n1"));
        lab.run(&format!("hold {held}")).ok();
        lab.run(&format!("cancel {dropped} {running}")).ok();
        assert!(!is_alive(child));
        assert_eq!(lab.wait(&lab.queue("later", "--host n1"))["status"], "completed");
        assert_eq!((&lab.show(&held)["held"], &lab.show(&running)["status"]), (&json!(true), &json!("cancelled")));
        lab.run(&format!("release {held}")).ok();
        assert_eq!(lab.await_ran(2), "later held");
        lab.run(&format!("retry {dropped}")).ok();
        assert_eq!((lab.await_ran(3).as_str(), &lab.wait(&dropped)["attempt"]), ("later held dropped", &json!(2)));
    }

    fn dependencies_wait_through_retries_with_no_command(lab) {
        let lucky = lab.submit("--retries 2", &format!("{AWAIT_GATE}; echo try >>$LAB/ran; [ $GPUDIBS_ATTEMPT = 2 ]"));
        let bad = lab.submit(&format!("--after-ok {lucky}"), "echo bad >>$LAB/ran; false");
        let [never, anyway] = [("never", "ok"), ("anyway", "any")].map(|(name, kind)| lab.queue(name, &format!("--after-{kind} {bad}")));
        lab.open_gate();
        assert_eq!(lab.await_ran(4), "try try bad anyway");
        let jobs = lab.run(&format!("--json wait --timeout 90s {lucky} {bad} {never} {anyway}")).exits(1).json();
        assert_eq!(statuses(&jobs), "completed failed skipped completed");
        assert_has(&jobs["jobs"][2]["reason"], "failed");
    }

    fn a_sweep_keeps_to_its_limit_runs_from_a_snapshot_and_is_harvested(lab) {
        let count = "mkdir $LAB/on/$1; ls $LAB/on | wc -l >>$LAB/counts";
        lab.make_folder("on", 0o755);
        lab.write("work/job.sh", format!("{count}; {AWAIT_GATE}; echo old $1 >out-$1; rmdir $LAB/on/$1"));
        let ids = lab.run("submit --batch b --snapshot --max-running 2 --sweep n=1..5 --artifact 'out-{n}' -- sh job.sh {n}").ok().stdout;
        lab.write("work/job.sh", "false");
        eventually("two run", || lab.names_in("on").len() == 2);
        assert_eq!(lab.wait(&lab.submit("", "true"))["status"], "completed");
        assert_eq!(lab.names_in("on"), ["1", "2"]);
        lab.open_gate();
        assert_eq!(statuses(&lab.json("wait --timeout 90s --batch b")), ["completed"; 5].join(" "));
        assert_eq!(lab.read("counts").lines().max(), Some("2"));
        lab.run("harvest --batch b --to ../results").ok();
        assert_eq!(lab.read(&format!("results/{}/artifacts/out-5", ids.lines().last().unwrap())), "old 5\n");
        assert_eq!(lab.json("usage")["total"]["jobs"], 6);
    }

    fn a_job_file_runs_once_and_a_time_limit_ends_a_job(lab) {
        lab.write("work/jobs.toml", "[[jobs]]\nname = 'slow'\ncommand = 'sleep 1000'\ntime = '1s'\n\
            [[jobs]]\nname = 'report'\ncommand = 'echo $GPUDIBS_BATCH >>$LAB/ran'\ngpus = 0\nafter_any = ['slow']\n");
        lab.run("batch jobs.toml").ok();
        lab.run("batch jobs.toml").ok();
        assert_eq!(statuses(&lab.run("--json wait --timeout 90s slow report").exits(1).json()), "timeout completed");
        assert_eq!((lab.read("ran").as_str(), lab.names_in("pool/jobs").len()), ("jobs\n", 2));
    }
}
