//! `--snapshot` runs the code as submitted, and a job without it says which code it ran.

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
            lab.names_in(&lab.mine(&format!("snapshots/{}/work/src", copies.concat()))),
            ["log1", "log2", "run.sh"]
        );
        assert_has(workdir, &copies.concat());
        lab.await_no_process();
        lab.run("prune --older-than 0s --with-results").ok();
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

on_all! {
    fn absolute_paths_to_the_program_lead_into_the_copy_and_a_committed_ignored_file_is_there(lab) {
        lab.write("work/bin/tool", "#!/bin/sh\necho old tool");
        lab.write("work/run.sh", "tool; cat gen/table ${PYTHONPATH%:*}/module.py; echo $1");
        lab.write("work/gen/table", "old table\n");
        lab.write("work/src/module.py", "old module\n");
        lab.commit();
        lab.write("work/.gitignore", "gen/");
        let ran = lab.shell("gpudibs submit --hold --snapshot --env PATH=$PWD/bin:/usr/bin:/bin --env PYTHONPATH=$PWD/src:/x -- sh $PWD/run.sh $PWD/gen/table");
        ran.ok().says("work/run.sh leads into the snapshot").says("work/src leads into the snapshot, for PYTHONPATH");
        for name in ["bin/tool", "run.sh", "gen/table", "src/module.py"] {
            lab.write(&format!("work/{name}"), "echo new");
        }
        lab.run("release last").ok();
        lab.wait("last");
        let typed = lab.path("work/gen/table");
        assert_eq!(lab.run("logs last").ok().stdout, format!("old tool\nold table\nold module\n{}\n", typed.display()));
    }

    fn the_commit_is_that_of_the_code_that_ran(lab) {
        lab.write("work/version", "1");
        let submitted = lab.commit();
        let [live, frozen] = ["--hold", "--hold --snapshot"].map(|options| lab.submit(options, "cat version"));
        lab.write("work/version", "2");
        let started = lab.commit();
        lab.write("work/version", "3");
        lab.run(&format!("release {live} {frozen}")).ok();
        for (id, version, commit, is_edited) in [(&live, "3", &started, true), (&frozen, "1", &submitted, false)] {
            let job = lab.wait(id);
            assert_eq!((lab.file(id, "stdout.log").as_str(), &job["git_commit"]), (version, &json!(commit)));
            assert_eq!(job["flags"] == json!(["code_changed"]), is_edited);
            // It is null if git is slow, as on a busy machine.
            assert_ne!(job["git_dirty"], json!(!is_edited));
        }
        lab.run(&format!("show {live}")).ok().prints(&format!("changed since the submit, from {submitted}"));
    }
}

#[test]
fn git_in_a_snapshot_has_a_head_of_its_own() {
    let lab = Lab::with_one_gpu();
    lab.write("work/.gitignore", "data/");
    lab.write("work/data/set", "");
    lab.write("work/version", "1");
    let first = lab.commit();
    lab.write("work/version", "2");
    let second = lab.commit();
    let id = lab.submit(
        "--hold --snapshot",
        "git rev-parse HEAD; git status --short; git checkout -q HEAD~1; git rev-parse HEAD",
    );
    lab.write("work/version", "3");
    let third = lab.commit();
    lab.run("release last").ok();
    assert_eq!(lab.wait(&id)["status"], "completed");
    assert_eq!(lab.file(&id, "stdout.log"), format!("{second}\n{first}\n"));
    assert_eq!(
        lab.shell("git rev-parse HEAD; git status --short; cat version").ok().stdout,
        format!("{third}\n3")
    );
}

#[test]
fn a_slow_git_status_holds_up_no_submit_and_leaves_the_commit_known() {
    let lab = Lab::with_one_gpu();
    lab.write("work/version", "1");
    let commit = lab.commit();
    let git = which::which_in("git", Some(SYSTEM_PATH), "/").unwrap();
    lab.write(
        "bin/git",
        format!("#!/bin/sh\n[ $1 != status ] || exec sleep 600\nexec {} \"$@\"", git.display()),
    );
    lab.shell("gpudibs submit -- true").ok();
    let job = lab.wait("last");
    assert_eq!((&job["git_commit"], &job["git_dirty"]), (&json!(commit), &json!(null)));
}

#[test]
fn an_ignored_file_is_copied_unless_it_is_large_and_the_neighbours_are_in_reach() {
    let lab = Lab::with_one_gpu();
    lab.write("work/.gitignore", "*.pt");
    lab.write("work/model.pt", "original");
    lab.write("data/set", "beside");
    std::fs::File::create(lab.path("work/huge.pt")).unwrap().set_len(300 << 20).unwrap();
    let ran = lab.run("run --snapshot --cmd 'cat model.pt ../data/set; echo new >model.pt'").ok();
    assert_eq!(ran.says("too large to copy, and so linked: huge.pt;").stdout, "originalbeside");
    assert_eq!(lab.read("work/model.pt"), "original");
}

#[test]
fn a_retry_runs_the_old_snapshot_and_says_so_unless_it_is_to_take_a_new_one() {
    let lab = Lab::with_one_gpu();
    let script =
        |version: &str| format!("ls $GPUDIBS_OUTPUT; echo {version} | tee $GPUDIBS_OUTPUT/{version}");
    lab.write("work/run.sh", script("old"));
    let id = lab.shell("gpudibs submit --snapshot -- sh $PWD/run.sh").ok().stdout.trim().to_owned();
    lab.wait(&id);
    lab.write("work/run.sh", script("new"));
    lab.run("retry last").ok().says("add --resnapshot");
    lab.wait(&id);
    lab.run("retry last --resnapshot").ok();
    lab.wait(&id);
    assert_eq!(
        [2, 3].map(|number| lab.file(&format!("{id}.{number}"), "stdout.log")),
        ["old\nold\n", "new\n"]
    );
    assert_eq!(
        lab.json("harvest last --to ../saved")["jobs"][0]["results"],
        json!(["attempt-2/earlier-output/old", "output/new"])
    );
}

#[test]
fn a_profilers_script_and_a_tools_folder_lead_into_the_copy() {
    let lab = Lab::with_one_gpu();
    lab.write("work/t.py", "");
    for command in ["echo python -m cProfile -o /dev/null $PWD/t.py", "make -C $PWD"] {
        let id = lab.shell(&format!("gpudibs submit --hold --snapshot -- {command}")).ok().stdout;
        assert_has(&lab.show(id.trim())["command"], "/snapshots/");
    }
}
