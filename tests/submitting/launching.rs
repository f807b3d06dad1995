//! The main job: what a launch leaves behind, and how its end is told.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::harness::*;

#[test]
fn a_job_leaves_plain_files_that_tell_what_happened() {
    let lab = Lab::new(&[("a", &[12]), ("b", &[48, 48])]);
    lab.occupy("b", 0);
    lab.write("work/train.sh", "echo $PPID $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $GPUDIBS_HOST $GPUDIBS_GPU_COUNT $GPUDIBS_ATTEMPT $PYTHONUNBUFFERED\necho $GPUDIBS_JOB_ID $GPUDIBS_JOB_DIR >&2");
    let ran = lab.run("submit -- sh train.sh").ok().says("started on b, GPU 1 (Simulated 48G, 48 GB free)");
    let id = ran.stdout.strip_suffix('\n').unwrap();
    assert_eq!(gpudibs_jobs::JobId::parse(id).unwrap().name(), "train");

    let job = lab.wait(id);
    let dir = lab.path("pool/jobs").join(id);
    let expected = json!({"job_id": id, "job_name": "train", "job_dir": dir, "batch": null, "status": "completed", "finished": true, "reason": null,
        "host": "b", "gpu_index": 1, "gpu_indices": [1], "gpu_uuids": ["GPU-b-1"], "exit_code": 0, "attempt": 1,
        "user": gpudibs_pool::account::my_name(), "stdout_log": dir.join("stdout.log"), "stderr_log": dir.join("stderr.log")});
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(job.get(field), Some(value), "{field}");
    }
    assert!(
        job["created_at"].as_str() < job["started_at"].as_str()
            && job["started_at"].as_str() < job["finished_at"].as_str()
    );
    assert_eq!(lab.file(id, "pid"), format!("{}\n", job["remote_pid"]));
    assert_eq!(lab.file(id, "stdout.log"), format!("{} 1 PCI_BUS_ID b 1 1 1\n", job["remote_pid"]));
    assert_eq!(lab.file(id, "stderr.log"), format!("{id} {}\n", dir.display()));
    assert_eq!((lab.file(id, "status"), lab.file(id, "exit_code")), ("completed\n".into(), "0\n".into()));
    assert_has(lab.file(id, "launcher.out"), "GPU 0 in use outside gpudibs, by outsider");
    // A background `reconcile` may still be settling it, through a temporary name.
    lab.await_no_process();
    let files = "claim.json end.json env exit_code job.json launch.sh launcher.out logs.order output pid status stderr.log stdout.log";
    assert_eq!(lab.names_in(&format!("pool/jobs/{id}")).join(" "), files);
    assert!(lab.locks().is_empty());
}

#[test]
fn arguments_arrive_byte_for_byte() {
    let lab = Lab::with_one_gpu();
    let words: [&[u8]; 9] = [
        b"",
        b"a b",
        b"'\"\\",
        b"$HOME `id` !x",
        b"*",
        b"line\nbreak\n",
        b"\xff\xfe\x01\x7f",
        b"--now",
        b"~",
    ];
    let id = lab.command(r"submit -- printf '%s\0'").args(words.map(OsStr::from_bytes)).run().ok().stdout;
    lab.wait(id.trim());
    let printed = std::fs::read(lab.path(&format!("pool/jobs/{}/stdout.log", id.trim()))).unwrap();
    assert_eq!(printed, [words.join(&0), vec![0]].concat());
}

#[test]
fn odd_names_and_paths_stay_text() {
    let lab = Lab::with_one_gpu();
    let folder = "work/it's $(touch x) \"odd\"\n!";
    lab.make_folder(folder, 0o755);
    let name = "../a\x1b[2J; touch x";
    let job = lab
        .command("--json run --name")
        .arg(name)
        .arg("--workdir")
        .arg(lab.path(folder))
        .args(["--cmd", "pwd"])
        .run()
        .ok()
        .json();
    assert_eq!(job["job_name"], name);
    assert_eq!(
        lab.file(job["job_id"].as_str().unwrap(), "stdout.log"),
        format!("{}\n", lab.path(folder).display())
    );
    assert!(!lab.run("ls").prints("../a[2J; touch x").stdout.contains('\x1b'));
    assert_eq!(lab.names_in("work").len(), 1);
}

#[test]
fn ls_tells_why_each_job_failed() {
    let lab = Lab::with_one_gpu();
    let cases = [
        (
            "--cmd 'echo first >&2; echo \"ValueError: bad lr\" >&2; exit 3'",
            3,
            "failed",
            "exit code 3: ValueError: bad lr",
        ),
        ("--cmd 'kill -SEGV $$'", 139, "failed", "killed by SIGSEGV"),
        (
            "--cmd 'echo \"torch.OutOfMemoryError: CUDA out of memory.\" >&2; exit 1'",
            1,
            "oom",
            "torch.OutOfMemoryError: CUDA out of memory.",
        ),
        ("-- no-such-program", 127, "failed", "exit code 127: command not found: no-such-program"),
        ("-- ./no-such-script", 127, "failed", "exit code 127: command not found: ./no-such-script"),
        ("-- exit 4", 127, "failed", "exit code 127: command not found: exit"),
    ];
    for (command, code, status, reason) in cases {
        lab.run(&format!("run {command}")).exits(code);
        let job = lab.show("last");
        assert_eq!(
            (&job["status"], &job["exit_code"], &job["reason"]),
            (&json!(status), &json!(code), &json!(reason))
        );
        lab.run("ls").prints(reason);
    }
    lab.run("ls").prints("5 failed, 1 oom");
    lab.run("run --cmd no-such-program").exits(127).says("no-such-program: command not found");
}

#[test]
fn a_job_that_exits_at_once_is_never_left_running() {
    let lab = Lab::with_one_gpu();
    for _ in 0..40 {
        // With --now, this also shows that whoever has waited for a job finds its GPU free.
        let id = lab.submit("--now", "true");
        lab.wait(&id);
        assert_eq!(
            (lab.file(&id, "status"), lab.file(&id, "exit_code")),
            ("completed\n".into(), "0\n".into())
        );
    }
}

#[test]
fn the_script_run_by_hand_does_the_job_again_and_records_nothing() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit("", "echo on $CUDA_VISIBLE_DEVICES in $PWD; exit ${CODE:-0}");
    lab.wait(&id);
    let before = ["status", "pid", "exit_code", "stdout.log"].map(|name| lab.file(&id, name));
    let ran = lab
        .program(lab.path(&format!("pool/jobs/{id}/launch.sh")))
        .current_dir("/")
        .env("CODE", "7")
        .run()
        .exits(7);
    assert_eq!(ran.stdout, before[3]);
    assert_eq!(["status", "pid", "exit_code", "stdout.log"].map(|name| lab.file(&id, name)), before);
}

#[test]
fn a_job_that_runs_without_its_script_gets_what_the_script_would_give_it() {
    let lab = Lab::with_one_gpu();
    lab.write("work/show", "#!/bin/sh\necho $0 $1; cat /proc/$PPID/comm >&2; umask; pwd; ls /proc/self/fd; grep ^Sig[BIC] /proc/self/status; env | sort");
    lab.commit();
    let differs = ["_=", "SHLVL=", "OLDPWD=", "GPUDIBS_JOB_", "GPUDIBS_OUTPUT=", "GPUDIBS_PORT="];
    for options in
        ["--env MASTER_PORT=5 -- ./show 'a b'", "--cpus 1 --env PET_MASTER_PORT=6 --cmd 'exec ./show'"]
    {
        let [direct, by_script] =
            ["", "--setup :"].map(|setup| lab.run(&format!("run {setup} {options}")).ok());
        let lines = |ran: &Ran| {
            Vec::from_iter(
                ran.stdout
                    .lines()
                    .filter(|line| differs.iter().all(|it| !line.starts_with(it)))
                    .map(String::from),
            )
        };
        assert_eq!(lines(&direct), lines(&by_script));
        direct.says("job-leader");
        by_script.says("bash");
    }
}

#[test]
fn records_are_readable_under_any_umask_and_the_job_keeps_its_own() {
    for umask in ["0077", "0002"] {
        let lab = Lab::with_one_gpu();
        let ran = lab
            .program("sh")
            .args(["-c", &format!("umask {umask}; exec {GPUDIBS} run --cmd umask")])
            .run()
            .ok();
        assert_eq!(ran.stdout.trim(), umask);
        let id = lab.names_in("pool/jobs").remove(0);
        let mode =
            |name: &str| lab.path(&format!("pool/jobs/{id}/{name}")).metadata().unwrap().mode() & 0o7777;
        for name in lab.names_in(&format!("pool/jobs/{id}")) {
            assert_eq!(
                mode(&name),
                match (name.as_str(), umask) {
                    ("env", _) | ("job.json" | "stdout.log" | "stderr.log", "0077") => 0o600,
                    ("launch.sh" | "output", "0077") => 0o700,
                    ("launch.sh" | "output", _) => 0o755,
                    _ => 0o644,
                },
                "{name}"
            );
        }
        assert_eq!((mode("."), mode(".."), mode("../../locks")), (0o755, 0o1777, 0o777));
    }
}

#[test]
fn the_git_commit_is_recorded() {
    let lab = Lab::with_one_gpu();
    let script = "git init -q && git -c user.name=test -c user.email=test@example.org commit -q --allow-empty -m first && git rev-parse HEAD";
    let commit = lab.program("sh").args(["-c", script]).run().ok().stdout;
    assert_has(
        lab.file(&lab.submit("", "true"), "job.json"),
        &format!(r#""git_commit": "{}""#, commit.trim()),
    );
}

#[test]
fn with_no_pool_named_a_personal_one_is_made() {
    let lab = Lab::with_one_gpu();
    let run =
        || lab.command("run --gpus 0 -- echo hello").env_remove("GPUDIBS_POOL").run().ok().prints("hello");
    run().says("made a personal pool");
    assert!(!run().stderr.contains("personal pool"));
    assert_eq!(
        lab.names_in(&format!("home/.local/state/gpudibs/{}/jobs", gpudibs_pool::account::host_name())).len(),
        2
    );
}

#[test]
fn the_demo_runs() {
    let lab = Lab::with_one_gpu();
    let programs = std::path::Path::new(GPUDIBS).parent().unwrap();
    let mut demo = lab.program(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/demo"));
    demo.env("GPUDIBS_BIN", programs)
        .run()
        .ok()
        .prints("SIMULATED")
        .prints("training on sim02, CUDA_VISIBLE_DEVICES=1")
        .prints("sweep  0.1   3 of 3     0.0024")
        .prints("resumed from the checkpoint");
}
