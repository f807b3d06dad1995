//! `--snapshot`, and `harvest`.

use std::os::unix::fs::symlink;

use serde_json::json;

use crate::harness::*;

#[test]
fn a_batch_runs_from_one_copy_with_uncommitted_work_and_ignored_data_in_reach() {
    for in_git in [true, false] {
        let lab = Lab::with_one_gpu();
        lab.write("work/.gitignore", "data/\nout/\n");
        lab.write(
            "work/src/run.sh",
            "#!/bin/sh\necho old $(cat ../data/set ../outside) >>$LAB/ran; echo >../out/$1; echo >log$1",
        );
        lab.write("work/data/set", "small");
        lab.write("home/file", "+");
        lab.make_folder("work/out", 0o755);
        symlink("../home/file", lab.path("work/outside")).unwrap();
        // In a checkout the whole of it is copied, wherever in it the job runs.
        let command = if in_git { "--workdir src -- ./run.sh {n}" } else { "--cmd 'cd src; ./run.sh {n}'" };
        if in_git {
            lab.program("git").args(["init", "-q"]).run().ok();
        }
        lab.run(&format!("submit --hold --batch b --snapshot --sweep n=1,2 {command}"))
            .ok()
            .says("relative output goes there too");
        lab.write("work/src/run.sh", "#!/bin/sh\necho new >>$LAB/ran");
        lab.write("work/data/set", "large");
        lab.run("release --batch b").ok();
        let workdir = lab.json("wait --batch b")["jobs"][0]["workdir"].take();

        assert_eq!(lab.await_ran(2), "old large+ old large+");
        assert_eq!(
            (lab.names_in("work/out"), lab.names_in("work/src")),
            (vec!["1".into(), "2".into()], vec!["run.sh".into()])
        );
        let copies = lab.names_in(&lab.mine("snapshots"));
        assert_eq!(
            lab.names_in(&lab.mine(&format!("snapshots/{}/src", copies.concat()))),
            ["log1", "log2", "run.sh"]
        );
        assert_has(workdir, &copies.concat());
        lab.await_no_process();
        lab.run("prune --older-than 0s").ok();
        assert_eq!(
            (lab.names_in(&lab.mine("snapshots")).len(), lab.read("work/data/set")),
            (0, "large".into())
        );
    }
}

#[test]
fn a_snapshot_that_is_too_large_is_refused_with_its_largest_files() {
    let mut lab = Lab::with_one_gpu();
    lab.set("limits.snapshot_mb = 2");
    lab.write("work/weights.pt", vec![0; 3 << 20]);
    lab.write("work/venv/pyvenv.cfg", vec![b' '; 4 << 20]);
    let ran =
        lab.run("submit --snapshot -- true").exits(2).says("the limit is 2 MB").says("3 MB  weights.pt");
    assert!(!ran.stderr.contains("venv") && lab.names_in("pool/jobs").is_empty());
    lab.write("work/.gitignore", "*.pt");
    lab.run("run --snapshot -- ls weights.pt venv/pyvenv.cfg").ok();
}

#[test]
fn harvest_gathers_each_job_says_what_is_missing_and_can_be_repeated() {
    let lab = Lab::with_one_gpu();
    let text = "echo log {n}; [ {n} = 2 ] || { mkdir -p out/{n}/plots; echo {n} >out/{n}/m.json; echo >out/{n}/plots/a.png; }";
    let ids = lab.command("submit --batch b --snapshot --sweep n=1,2 --artifact 'out/{n}/*.json' --artifact out/{n}/plots --cmd").arg(text).run().ok().stdout;
    let [first, second] = [0, 1].map(|at| format!("home/results/{}", ids.lines().nth(at).unwrap()));
    lab.run("wait --batch b").ok();
    lab.run("harvest --batch b --to ../home/results")
        .ok()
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
    let again = lab.json("harvest --to ../home/results")["jobs"][0].take();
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
        let report = lab.json("harvest last --to results")["jobs"][0].take();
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
