//! `gpudibs prune`

use serde_json::json;

use crate::harness::*;

#[test]
fn only_old_finished_jobs_go_with_all_their_attempts() {
    let lab = Lab::with_one_gpu();
    let old = lab.submit("--retries 1", "false");
    lab.await_no_process();
    let unfinished = [lab.hold(""), lab.queue("waiting", "")];
    lab.run("prune --older-than 1h").ok().prints("deleted 0 jobs");
    lab.run("prune --older-than 0s --dry-run").ok().prints(&old);
    assert_eq!(lab.names_in("pool/jobs").len(), 4);
    assert_eq!(lab.json("prune --older-than 0s")["removed"], json!([old]));
    let left = lab.names_in("pool/jobs");
    assert!(left.len() == 2 && unfinished.iter().all(|id| left.contains(id)));
    assert_eq!(lab.run("ls").ok().stderr, "");
    lab.run("prune").exits(2).says("--older-than");
}

#[test]
fn a_job_that_a_waiting_one_depends_on_stays() {
    let lab = Lab::with_one_gpu();
    let needed = lab.hold("");
    lab.queue("later", &format!("--hold --after-ok {needed}"));
    lab.open_gate();
    lab.await_no_process();
    assert_eq!(lab.json("prune --older-than 0s")["kept"], json!([needed]));
    lab.run("release later").ok();
    assert_eq!(lab.await_ran(1), "later");
}

#[test]
fn another_releases_helper_stays_while_a_supervisor_or_a_runner_uses_it() {
    let lab = Lab::with_one_gpu();
    lab.make_folder("other", 0o755);
    lab.program("sh")
        .args(["-c", &format!("cp {GPUDIBS} {HELPER} ../other && echo >>../other/gpudibs-remote")])
        .run()
        .ok();
    let other = |arguments: &[&str]| lab.program(lab.path("other/gpudibs")).args(arguments).run().ok().stdout;
    let pruned = || lab.json("prune --older-than 1h")["helpers"].as_array().unwrap().len();

    let running = other(&["submit", "--cmd", AWAIT_GATE]);
    assert_eq!(pruned(), 0);
    lab.occupy("a", 0);
    other(&["submit", "--", "true"]);
    lab.run(&format!("cancel {running}")).ok();
    assert_eq!(pruned(), 0);
    lab.run("cancel last").ok();
    lab.await_no_process();
    assert_eq!((pruned(), lab.names_in(&lab.mine("bin")).len()), (1, 1));
}

on_all! {
    fn a_result_that_exists_nowhere_else_is_kept_and_named_until_it_is_harvested_or_given_up(lab) {
        lab.write("work/train.sh", "echo 1 >$GPUDIBS_OUTPUT/model.pt; echo 22 >declared");
        let saved = lab.submit("--host n1 --snapshot --artifact declared", "sh train.sh");
        lab.wait(&saved);
        lab.write("work/version", "2");
        lab.run("submit --host n1 --batch b --snapshot --sweep n=1 --cmd 'mkdir -p out; echo {n} >out/undeclared.pt; chmod 555 out'").ok();
        lab.run("wait b").ok();
        let prune = |options: &str| lab.json(&format!("prune --older-than 0s {options}"));
        let kept = |report: &serde_json::Value| Vec::from_iter(report["results"].as_array().unwrap().iter().map(|file| file["path"].as_str().unwrap().to_owned()));
        // A job's last steps, and the host's, follow its end by moments.
        eventually("the sweep's job goes", || kept(&prune("")).iter().any(|path| path.ends_with("out/undeclared.pt")));
        lab.run("prune --older-than 0s --dry-run").ok().prints("would keep the results that exist nowhere else").prints(&format!("2 B  {}", lab.path(&format!("pool/jobs/{saved}/output/model.pt")).display()));
        assert!(lab.names_in("pool/jobs").contains(&saved));

        lab.run(&format!("harvest {saved} --to ../saved")).ok();
        eventually("the job and its code go", || prune("--dry-run")["code"] != json!([]));
        let report = prune("");
        assert_eq!((&report["removed"], kept(&report).len()), (&json!([saved]), 1), "{report:#}");
        assert_ne!(prune("--with-results")["code"], json!([]));
        assert_eq!(lab.shell("find ../pool ../far -name '*.pt' 2>/dev/null || :").stdout, "");
    }
}

#[test]
fn outcomes_and_usage_outlive_the_folders() {
    let lab = Lab::with_one_gpu();
    let failing =
        "[[jobs]]\nname = 'bad'\ncommand = 'false'\nretries = 1\n[[jobs]]\nname = 'good'\ncommand = 'true'\n";
    lab.write("work/jobs.toml", failing);
    lab.run("run --name bad --cmd 'echo >$GPUDIBS_OUTPUT/kept'").ok();
    let ids = lab.run("batch jobs.toml").ok().stdout;
    let waiting = lab.queue("waiting", "--hold --after-ok good");
    lab.run(&format!("cancel {waiting}")).ok();
    lab.await_no_process();
    lab.write(&format!("pool/jobs/{waiting}/a result"), "");
    let usage = lab.json("usage")["states"].take();
    assert_eq!(lab.json("prune --older-than 0s")["removed"], json!(Vec::from_iter(ids.lines())));

    assert_eq!(lab.json("usage")["states"], usage);
    lab.run("wait --batch jobs").exits(1).prints("1 completed, 1 failed");
    lab.run("wait bad").exits(1);
    lab.run("logs bad").exits(2).says("has been pruned; it ended as failed");
    lab.run(&format!("retry {waiting}")).ok();
    assert_eq!(lab.wait(&waiting)["status"], "completed");
    lab.write(
        "work/jobs.toml",
        format!("{failing}[[jobs]]\nname = 'report'\ncommand = 'true'\nafter_ok = 'bad'"),
    );
    lab.run("batch jobs.toml --on-batch-end 'echo $GPUDIBS_REASON >$LAB/told'").ok();
    assert_eq!(lab.await_file("told"), "1 completed, 1 failed, 1 skipped");
}

#[test]
fn a_snapshot_stays_while_its_submit_is_under_way_and_goes_if_that_dies() {
    use crate::harness::faults::{Fate, Faults};
    let lab = Lab::with_one_gpu();
    let (sender, is_waiting) = std::sync::mpsc::channel();
    let faults = Faults::serve(&lab, &["mkdir"], move |step| match step.name.as_str() {
        "mkdir jobs/.new" if sender.send(()).is_ok() => Fate::Delay(std::time::Duration::from_secs(600)),
        _ => Fate::Go,
    });
    let mut submit = lab.command("submit --snapshot -- true").spawn().unwrap();
    is_waiting.recv().unwrap();
    assert_eq!(lab.json("prune --older-than 0s")["code"], json!([]));
    submit.kill().and_then(|()| submit.wait()).unwrap();
    drop(faults);
    lab.run("prune --older-than 0s").ok();
    assert_eq!(lab.names_in(&lab.mine("snapshots")), [""; 0]);
}

mod privileged {
    use super::*;

    #[test]
    fn a_read_only_folder_does_not_keep_a_snapshot() {
        let lab = Lab::with_one_gpu().with_accounts();
        lab.command_as(USERS[0], "run --snapshot --cmd 'mkdir -p a/b; chmod 555 a'").run().ok();
        lab.await_no_process();
        lab.command_as(USERS[0], "prune --older-than 0s").run().ok();
        assert_eq!(lab.names_in("pool/users/user1/snapshots"), [""; 0]);
    }
}

#[test]
fn a_shared_snapshots_output_keeps_its_jobs_until_a_harvest_has_it() {
    let lab = Lab::with_one_gpu();
    lab.submit("--snapshot --name s --sweep n=1,2", "mkdir -p runs; echo {n} >runs/{n}.pt; echo >../beside");
    lab.await_no_process();
    assert_eq!(lab.json("prune --older-than 0s")["kept_for_results"].as_array().unwrap().len(), 2);
    lab.run("harvest s --to ../saved").ok();
    lab.run("prune --older-than 0s").ok().prints("deleted 2 jobs, 1 version");
    assert_eq!(lab.shell("cd ../saved/snapshots/*; cat work/runs/* beside").ok().stdout, "1\n2\n\n");
    lab.run("results s").ok().says("no metrics for 2 jobs, which `prune` has deleted");
}

#[test]
fn a_commit_and_a_file_inside_a_venv_are_results_too() {
    for (text, kept) in [
        ("git -c user.name=a -c user.email=a@b commit -q --allow-empty -m more", ".git/objects/"),
        ("mkdir -p run/bin; touch run/pyvenv.cfg run/bin/python run/model.pt", "run/model.pt"),
    ] {
        let lab = Lab::with_one_gpu();
        lab.write("work/code", "");
        lab.commit();
        lab.submit("--snapshot", text);
        lab.await_no_process();
        lab.run("prune --older-than 0s").ok().prints("exist nowhere else: 1 file").prints(kept);
    }
}

#[test]
fn a_new_dependant_of_a_pruned_job_is_not_left_to_read_the_checkouts_older_file() {
    let lab = Lab::with_one_gpu();
    lab.write("work/model.txt", "old");
    let id = lab.submit("--snapshot", "echo new >model.txt");
    lab.await_no_process();
    lab.run(&format!("harvest {id} --to ../saved")).ok();
    lab.run("prune --older-than 0s").ok().prints("deleted 1 job");
    let read = format!("run --after-ok {id} -- cat model.txt");
    lab.run(&read).exits(125).says("model.txt into a snapshot that has been pruned");
    lab.shell("cp ../saved/*/snapshot/model.txt .").ok();
    lab.run(&read).ok().prints("new");
}
