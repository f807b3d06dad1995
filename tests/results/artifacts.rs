//! `GPUDIBS_OUTPUT`, artifacts and `harvest`.

use serde_json::json;

use crate::harness::*;

#[test]
fn harvest_gathers_each_job_says_what_is_missing_and_can_be_repeated() {
    let lab = Lab::with_one_gpu();
    let text = "echo log {n}; [ {n} = 2 ] || { mkdir -p out/{n}/plots; echo {n} >out/{n}/m.json; echo >out/{n}/plots/a.png; }";
    let ids = lab.command("submit --batch b --snapshot --sweep n=1,2 --artifact 'out/{n}/*.json' --artifact out/{n}/plots --cmd").arg(text).run().ok().stdout;
    let [first, second] = [0, 1].map(|at| format!("home/results/{}", ids.lines().nth(at).unwrap()));
    lab.run("wait --batch b").ok();
    lab.run("harvest --batch b --to ../home/results")
        .exits(1)
        .prints("(n=2): missing: out/2/*.json")
        .prints("harvested 2 jobs")
        .prints("1 incomplete");
    assert_eq!(
        [
            format!("{first}/artifacts/out/1/m.json"),
            format!("{second}/stdout.log"),
            format!("{second}/status")
        ]
        .map(|name| lab.read(&name)),
        ["1\n", "log 2\n", "completed\n"]
    );
    assert!(!lab.names_in(&first).contains(&"env".into()));
    let again = lab.run("--json harvest --to ../home/results").exits(1).json()["jobs"][0].take();
    assert_eq!(
        (&again["copied"], &again["artifacts"]),
        (&json!(0), &json!(["out/1/m.json", "out/1/plots/a.png"]))
    );
}

#[test]
fn no_pattern_reaches_outside_the_workdir_or_into_the_harvest() {
    let lab = Lab::with_one_gpu();
    for pattern in ["/etc/passwd", "../x", "a/../../x", "~/x"] {
        lab.run(&format!("submit --artifact '{pattern}' -- true"))
            .exits(2)
            .says("must lie inside the workdir");
    }
    lab.write("home/secret", "");
    lab.run("run --artifact '*' --artifact 'link/*' --artifact '.*/home/*' --cmd 'ln -s ../home link; ln -s . loop; mkfifo pipe; echo >result'").ok();
    for _ in 0..2 {
        let report = lab.run("--json harvest last --to results").exits(1).json()["jobs"][0].take();
        assert!(
            report["artifacts"]
                .as_array()
                .unwrap()
                .iter()
                .all(|name| name.as_str().unwrap().ends_with("result")),
            "{report}"
        );
        assert_has(&report["missing"], "link/secret, which leads outside the workdir");
    }
}

on_all! {
    fn each_job_keeps_its_own_artifact_and_none_is_credited_with_an_old_file(lab) {
        lab.write("work/metrics", "from days ago");
        let texts = ["echo A >metrics", "echo B >metrics", "true"];
        let ids = texts.map(|text| {
            let id = lab.submit("--host n1 --artifact metrics", text);
            assert_eq!(lab.wait(&id)["status"], "completed");
            id
        });
        lab.run(&format!("harvest {} {} --to ../saved", ids[0], ids[1])).ok();
        lab.run("harvest --to ../saved").exits(1).prints("metrics: what matches was not written while the job ran");
        assert_eq!(ids.map(|id| lab.read(&format!("saved/{id}/artifacts/metrics"))), ["A\n", "B\n", ""]);
    }

    fn a_job_has_one_output_folder_through_its_attempts_and_what_it_puts_beside_is_kept_too(lab) {
        let text = "echo {gpudibs.output} $OUT $GPUDIBS_OUTPUT >>{gpudibs.output}/paths; echo {gpudibs.id} >id-$GPUDIBS_JOB_ID; \
                    [ $GPUDIBS_ATTEMPT = 2 ] || { echo >$OUT/stale; echo first >$GPUDIBS_JOB_DIR/note; exit 1; }; rm $OUT/stale";
        let id = lab.submit("--retries 1 --host n1 --env OUT={gpudibs.output} --artifact id-{gpudibs.id} --artifact {gpudibs.output}/paths", text);
        let job = lab.wait(&id);
        assert_eq!((&job["status"], &job["output_dir"]), (&json!("completed"), &json!(lab.path(&format!("pool/jobs/{id}/output")))));
        let paths = lab.file(&id, "output/paths");
        let paths = Vec::from_iter(paths.split_whitespace());
        assert!(paths.len() == 6 && paths.iter().all(|path| *path == paths[0]), "{paths:?}");
        lab.run("harvest last --to ../saved").ok();
        assert_eq!(lab.names_in(&format!("saved/{id}/output")), ["paths"]);
        assert_eq!([format!("artifacts/id-{id}"), "note".into()].map(|name| lab.read(&format!("saved/{id}/{name}"))), [format!("{id}\n"), "first\n".into()]);
    }

    fn jobs_that_overlap_on_a_path_are_both_denied_it_and_the_file_is_kept(lab) {
        let write = |word: &str| format!("echo {word} >metrics; echo {word} >own-{word}");
        let first = lab.submit("--host n1 --artifact metrics --artifact own-A", &format!("{}; echo >$LAB/scratch/written; {AWAIT_GATE}", write("A")));
        lab.await_file("scratch/written");
        // On a host without the shared disk, jobs share a folder while the code is the same.
        let second = lab.submit("--host n1 --artifact metrics --artifact own-B", &write("B"));
        lab.wait(&second);
        lab.open_gate();
        lab.wait(&first);
        let report = lab.run("--json harvest --to ../saved").exits(1).json();
        for (job, own) in [(0, "own-A"), (1, "own-B")] {
            assert_eq!(report["jobs"][job]["artifacts"], json!([own]));
            assert_has(&report["jobs"][job]["missing"], "ran at the same time");
        }
        assert_eq!(lab.file(&second, "overlapped/metrics"), "B\n");
    }
}

#[test]
fn a_large_artifact_stays_in_place_and_a_later_change_replaces_no_harvested_copy() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit("--artifact big", "printf A >big; truncate -s 101M big");
    lab.wait(&id);
    assert!(!lab.path(&format!("pool/jobs/{id}/artifacts")).exists());
    lab.run("harvest last --to ../saved").ok();
    lab.shell("printf B 1<>big").ok();
    lab.run("harvest last --to ../saved").exits(1).prints("big: it has changed since the job ended");
    assert_eq!(lab.shell(&format!("head -c 1 ../saved/{id}/artifacts/big")).stdout, "A");
}

#[test]
fn an_artifact_of_an_earlier_attempt_counts_and_one_of_a_job_without_its_supervisor_too() {
    let lab = Lab::with_one_gpu();
    let retried = lab.submit("--retries 1 --artifact model", "[ -e model ] || { echo 1 >model; false; }");
    lab.wait(&retried);
    let orphan = lab.hold_then("--artifact late", "echo 2 >late");
    end_process(lab.supervisor(&orphan));
    lab.open_gate();
    lab.wait(&orphan);
    lab.shell("rm model late").ok();
    lab.run("harvest --to ../saved").ok();
    assert_eq!(
        [(retried, "model"), (orphan, "late")]
            .map(|(id, name)| lab.read(&format!("saved/{id}/artifacts/{name}"))),
        ["1\n", "2\n"]
    );
}

#[test]
fn a_sweep_that_could_write_one_path_twice_at_once_is_refused() {
    let lab = Lab::with_one_gpu();
    let sweep = |options: &str| {
        lab.run(&format!("submit --dry-run --sweep a=1,2 --sweep b=1,2 {options} -- echo {{a}} {{b}}"))
    };
    for options in ["--artifact m.json", "--artifact ./out/{a}", "--snapshot --artifact out --max-running 2"]
    {
        sweep(options).exits(2).says("at the same time").says("{gpudibs.output}");
    }
    for options in [
        "--artifact {a}-{b}",
        "--artifact {gpudibs.id}",
        "--artifact {gpudibs.output}/m",
        "--artifact m --max-running 1",
    ] {
        sweep(options).ok();
    }
    lab.run("submit -- echo {gpudibs.outptu}").exits(2).says("{gpudibs.outptu} is not filled in");
}

#[test]
fn a_runner_of_an_earlier_release_is_replaced_before_a_job_is_published() {
    let lab = Lab::with_one_gpu();
    lab.shell(&format!("mkdir ../old; cp {GPUDIBS} {HELPER} ../old; echo >>../old/gpudibs-remote")).ok();
    lab.hold("");
    lab.shell("../old/gpudibs submit -- true").ok();
    lab.await_file(&lab.mine(&format!("runners/{}", lab.names_in(&lab.mine("runners"))[0])));
    eventually("it has one runner", || lab.runners().len() == 1);
    let (old, notice) =
        (lab.runners()[0], lab.mine(&format!("runners/{}", lab.names_in(&lab.mine("runners"))[0])));
    // Stopped under the guard, it would keep everyone out.
    let guard = gpudibs_locks::Guard::take(&gpudibs_pool::Pool::open(&lab.path("pool")).unwrap()).unwrap();
    signal(old, nix::sys::signal::Signal::SIGSTOP);
    eventually("it has stopped", || gpudibs_locks::processes::stat(old).unwrap().state == 'T');
    drop(guard);
    let path = lab.write(&notice, lab.read(&notice).replace("\"generation\"", "\"unknown\""));
    std::fs::File::open(path)
        .unwrap()
        .set_modified(std::time::SystemTime::now() + std::time::Duration::from_secs(3600))
        .unwrap();
    lab.submit("--hold", "true");
    eventually("the old runner is gone", || !is_alive(old));
}
