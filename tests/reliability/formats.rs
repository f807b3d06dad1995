//! Files from other releases: a kept pool of format 1 opens whole, and a later format is left alone.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use gpudibs_jobs::{Batch, Claim, End, Named, Seal, Spec, Ticket, Usage};
use gpudibs_locks::{Booking, Lock};
use gpudibs_pool::load_history::{Day, LastProbe};
use gpudibs_pool::{Dir, Hints, Pool, account, record};
use gpudibs_queue::runner_status::RunnerStatus;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::harness::*;

/// Written by `tests/fixtures/write-pool`.
const KEPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/pool-v1");
const DAY: Duration = Duration::from_secs(86_400);

/// A copy of the kept pool, as it stood: its runners seem to live, and no card is free.
fn kept_pool() -> Lab {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    lab.occupy("b", 0);
    let as_mine = |name: &str| name.replace("users/ana/", &format!("users/{}/", account::my_name()));
    let modes = fs::read_to_string(format!("{KEPT}/modes")).unwrap();
    let modes = modes.lines().map(|line| line.split_once(' ').unwrap());
    let modes: BTreeMap<_, _> =
        modes.map(|(mode, name)| (name, u32::from_str_radix(mode, 8).unwrap())).collect();
    for (name, mode) in modes.iter().filter(|(name, _)| name.ends_with('/')) {
        lab.make_folder(&as_mine(name), *mode);
    }
    for (path, content) in contents(&Path::new(KEPT).join("pool")) {
        let name = path.strip_prefix(KEPT).unwrap().to_str().unwrap();
        let mode = Permissions::from_mode(*modes.get(name).unwrap_or(&0o644));
        fs::set_permissions(lab.write(&as_mine(name), content), mode).unwrap();
    }
    for folder in ["active", "runners"] {
        set_times(&lab, folder, SystemTime::now() + DAY);
    }
    lab
}

/// Its running jobs are on a machine that does not exist, so a cancel would wait for them in vain.
fn close(lab: Lab) {
    for folder in ["active", "tickets"] {
        fs::remove_dir_all(lab.path(&lab.mine(folder))).unwrap();
    }
}

fn kept_jobs() -> Vec<Value> {
    let listing: Value = serde_json::from_slice(&fs::read(format!("{KEPT}/ls.json")).unwrap()).unwrap();
    listing["jobs"].as_array().unwrap().clone()
}

/// Every file under a path, or the file itself.
fn contents(path: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| contents(&entry.unwrap().path())).collect(),
        Err(_) => fs::read(path).ok().map(|content| (path.into(), content)).into_iter().collect(),
    }
}

fn set_times(lab: &Lab, folder: &str, time: SystemTime) {
    for path in contents(&lab.path(&lab.mine(folder))).keys() {
        File::open(path).unwrap().set_modified(time).unwrap();
    }
}

/// Fields may be added, and none may go or change.
#[track_caller]
fn assert_keeps(now: &Value, then: &Value, at: &str) {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            for (key, old) in then {
                let new = now.get(key).unwrap_or_else(|| panic!("{at}: {key} is gone"));
                assert_keeps(new, old, &format!("{at}.{key}"));
            }
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(new, old)| assert_keeps(new, old, at));
        }
        _ => assert_eq!(now, then, "{at}"),
    }
}

#[track_caller]
fn quietly(lab: &Lab, arguments: &str) -> Ran {
    let ran = lab.run(arguments).ok();
    assert_eq!(ran.stderr, "", "{arguments}");
    ran
}

#[test]
fn every_record_of_the_kept_pool_is_read_with_all_its_fields() {
    fn read<T: DeserializeOwned + Serialize>(path: &Path) -> Value {
        let (dir, name) = (Dir::open(path.parent().unwrap()).unwrap(), path.file_name().unwrap());
        json!(record::read::<T>(&dir, name.to_str().unwrap()).unwrap())
    }
    let lab = kept_pool();
    let (pool, mut kinds) = (Pool::open(&lab.path("pool")).unwrap(), Vec::new());
    for (path, content) in contents(pool.path()) {
        let Ok(Value::Object(mut then)) = serde_json::from_slice(&content) else { continue };
        assert_eq!(then.remove("version"), Some(json!(1)));
        let parts: Vec<&str> = path.iter().map(|part| part.to_str().unwrap()).collect();
        let batch = |id| Batch::open(&pool, &account::my_name(), id).unwrap().unwrap();
        let (kind, now) = match parts[..] {
            [.., "job.json"] => ("spec", read::<Spec>(&path)),
            [.., "claim.json"] => ("claim", read::<Claim>(&path)),
            [.., "end.json"] => ("end", read::<End>(&path)),
            [.., "seal.json"] => ("seal", read::<Seal>(&path)),
            [.., "last-seen.json"] => ("hints", read::<Hints>(&path)),
            [.., "usage.json"] => ("usage", read::<Usage>(&path)),
            [.., name] if name.ends_with(".probe.json") => ("probe", read::<LastProbe>(&path)),
            [.., folder, _] if folder.ends_with(".load") => ("load", read::<Day>(&path)),
            [.., name] if name.ends_with(".bookings") => {
                // By then it may be over, and so not listed.
                (
                    "bookings",
                    json!({"bookings": serde_json::from_value::<Vec<Booking>>(then["bookings"].clone()).unwrap()}),
                )
            }
            [.., "locks" | "hosts", _] => ("lock", read::<Lock>(&path)),
            [.., "tickets", _] => ("ticket", read::<Ticket>(&path)),
            [.., "runners", _] => ("notice", read::<RunnerStatus>(&path)),
            [.., "names", _] => ("name", read::<Named>(&path)),
            [.., id, "batch.json"] => ("batch", json!(batch(id).about)),
            [.., id, "members", number] => {
                let job = &batch(id).jobs().unwrap()[number.parse::<usize>().unwrap()];
                ("member", json!({"attempt": job.attempt(1)}))
            }
            _ => panic!("nothing reads {}", path.display()),
        };
        assert_keeps(&now, &Value::Object(then), path.to_str().unwrap());
        kinds.push(kind);
    }
    kinds.sort();
    kinds.dedup();
    assert_eq!(
        kinds.join(" "),
        "batch bookings claim end hints load lock member name notice probe seal spec ticket usage"
    );
    close(lab);
}

#[test]
fn every_job_of_the_kept_pool_is_reported_as_it_was() {
    let lab = kept_pool();
    let (listed, kept) = (quietly(&lab, "ls --all --json").json(), kept_jobs());
    assert_eq!(listed["jobs"].as_array().unwrap().len(), kept.len());
    for (now, mut then) in listed["jobs"].as_array().unwrap().iter().zip(kept) {
        for field in ["job_dir", "stdout_log", "stderr_log"] {
            then[field] =
                json!(then[field].as_str().unwrap().replace("/tmp/pool-v1", lab.root().to_str().unwrap()));
        }
        then["user"] = json!(account::my_name());
        // Why a job waits is not on disk, and may be worded anew.
        if then["finished"] == false {
            then.as_object_mut().unwrap().remove("reason");
        }
        let id = then["job_id"].as_str().unwrap();
        assert_keeps(now, &then, id);
        let shown = lab.run(&format!("show {id}")).ok().prints(then["status"].as_str().unwrap());
        assert!(!shown.stderr.contains("warning"), "{shown:?}");
    }
    let states = listed["counts"].as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ");
    assert_eq!(states, "cancelled completed failed lost oom queued running skipped timeout");

    quietly(&lab, "harvest synced --to ../results").prints("0 incomplete");
    quietly(&lab, "ls").prints("nightly");
    quietly(&lab, "ls --batch sweep").prints("seed=2");
    quietly(&lab, "show waiting").prints("outsider");
    let logs = lab.run("logs completed").ok();
    assert_eq!((logs.stdout, logs.stderr), ("out\n".into(), "err\n".into()));
    quietly(&lab, "logs retried").prints("attempt 2\n");
    quietly(&lab, "logs retried --attempt 1").prints("attempt 1\n");
    let lock = json!({"job_id": lab.show("running")["job_id"], "host": "a", "gpu_index": 0, "error": null});
    assert_keeps(&quietly(&lab, "locks --json").json()["locks"], &json!([lock]), "locks");
    close(lab);
}

#[test]
fn the_kept_pools_waiting_jobs_run_and_its_job_file_submits_nothing() {
    let lab = kept_pool();
    let before = lab.names_in("pool/jobs");
    lab.run(&format!("batch {KEPT}/jobs.toml")).ok();
    assert_eq!(lab.names_in("pool/jobs"), before);

    lab.change_gpu("b", 0, json!({"process_count": 0, "processes": []}));
    set_times(&lab, "runners", SystemTime::now() - DAY);
    let output = |job: &Value| {
        let id = job["job_id"].as_str().unwrap();
        assert_eq!(place(&lab.wait(id)), "b:0");
        lab.file(id, "stdout.log")
    };
    let queued = kept_jobs().into_iter().filter(|job| job["status"] == "queued");
    let (held, waiting): (Vec<_>, Vec<_>) = queued.partition(|job| job["held"] == true);
    assert_eq!(
        waiting.iter().map(output).collect::<String>(),
        "kept\ndependent ran\nseed 1\nseed 2\nreport ran\n"
    );
    assert_eq!(lab.show("held")["status"], "queued");
    lab.run("release held").ok();
    assert_eq!(output(&held[0]), "held ran\n");
    assert_eq!(lab.show("running")["status"], "running");
    close(lab);
}

const LATER: &str = "has format version 2, from a later release";

/// Rewrites a record as a later release might: with all of its fields moved, but for the holder.
fn make_later(lab: &Lab, name: &str) {
    let old: Value = serde_json::from_str(&lab.read(name)).unwrap();
    lab.write(name, json!({"version": 2, "holder": old["holder"], "moved": old}).to_string());
}

fn make_earlier(lab: &Lab, name: &str) {
    lab.write(name, serde_json::from_str::<Value>(&lab.read(name)).unwrap()["moved"].to_string());
}

#[test]
fn a_lock_a_ticket_and_jobs_of_a_later_format_are_reported_and_left_alone() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    let ended = lab.queue("ended", "");
    lab.await_no_process();
    // Nothing lives that would touch its files, and any command would settle it if it could.
    let crashed = lab.hold("--name crashed --gpu-ids 0");
    let (ticketed, waiting) = (lab.queue("ticketed", "--hold"), lab.queue("waiting", "--hold"));
    eventually("only the job is left", || {
        lab.runners().is_empty() && lab.names_in(&lab.mine("active")).len() == 1
    });
    lab.crash(&crashed);
    let folder = |id: &str| format!("pool/jobs/{id}");
    let (lock, ticket) =
        ("pool/locks/GPU-a-0.lock".to_owned(), |id: &str| lab.mine(&format!("tickets/{id}")));
    for id in [&ticketed, &waiting] {
        // A runner that overlooked the version would start it.
        let mut later: Value = serde_json::from_str(&lab.read(&ticket(id))).unwrap();
        (later["version"], later["held"]) = (json!(2), json!(false));
        lab.write(&ticket(id), later.to_string());
    }
    make_later(&lab, &lock);
    for id in [&ended, &crashed, &waiting] {
        let records = lab.names_in(&folder(id)).into_iter().filter(|name| name.ends_with(".json"));
        records.for_each(|name| make_later(&lab, &format!("{}/{name}", folder(id))));
    }
    set_times(&lab, "active", SystemTime::now() - DAY);
    let sign = lab.mine(&format!("active/{}", lab.names_in(&lab.mine("active"))[0]));
    let mut names = vec![lock, sign, ticket(&ticketed), ticket(&waiting)];
    names.extend([&ended, &crashed, &ticketed, &waiting].map(|id| folder(id)));
    let look = || names.iter().flat_map(|name| contents(&lab.path(name))).collect::<BTreeMap<_, _>>();
    let before = look();
    let run = |arguments: &str| {
        let ran = lab.run(arguments);
        assert!(look() == before, "`{arguments}` changed a file of a later format");
        ran
    };

    for id in [&ended, &crashed, &waiting] {
        for verb in ["show", "logs", "wait --timeout 1s", "cancel", "retry", "release"] {
            run(&format!("{verb} {id}")).exits(1).says(LATER);
        }
        run("ls --all").ok().says(&format!("{id}/job.json {LATER}"));
    }
    // Neither may fall back on an older job.
    run("cancel last").exits(1).says(&format!("{waiting}/job.json {LATER}"));
    run("show ended").exits(1).says(LATER);
    assert_has(&run("show --json ticketed").ok().says(LATER).json()["reason"], "later release");
    run("wait --timeout 10ms ticketed").exits(124);
    for verb in ["release", "hold", "priority 1", "cancel"] {
        run(&format!("{verb} {ticketed}")).exits(1).says(LATER);
    }
    run("retry ticketed").exits(1).says("is queued");
    run("locks").ok().prints(LATER);
    assert_has(&run("gpus --json").ok().json()["hosts"][0]["gpus"][0]["reason"], LATER);
    run("submit --now --gpus 2 -- true").exits(75).says(LATER);

    let blocker = lab.hold("");
    let (unwanted, other) = (lab.queue("unwanted", "--hold"), lab.queue("other", ""));
    eventually("a runner is at work", || !lab.runners().is_empty());
    run("clean-locks").ok().prints(LATER).says(LATER);
    run("doctor");
    lab.open_gate();
    assert_eq!([&blocker, &other].map(|id| place(&lab.wait(id))), ["a:1", "a:1"]);
    run("cancel --status queued").exits(1).says(LATER);
    lab.await_status(&unwanted, "cancelled");
    lab.await_no_process();
    assert_has(&run("prune --older-than 0s --json").ok().says(LATER).json()["removed"], &other);
    lab.await_no_process();
    assert!(look() == before);
    assert_eq!(lab.await_ran(2), "ended other");
}

#[test]
fn force_removes_a_later_lock_only_once_its_holder_is_dead() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("");
    make_later(&lab, "pool/locks/GPU-a-0.lock");
    for arguments in ["clean-locks --force a --dry-run", "clean-locks --force a"] {
        assert_eq!(lab.json(arguments)["removed"], json!([]));
    }
    assert_eq!(lab.json("locks")["locks"][0]["supervisor_pid"], lab.supervisor(&id));
    lab.crash(&id);
    assert_has(&lab.json("clean-locks")["kept"], LATER);
    assert_has(&lab.json("clean-locks --force a")["removed"], LATER);
    assert!(lab.locks().is_empty());
}

#[test]
fn prune_keeps_what_a_later_job_shares_or_a_later_ticket_waits_for() {
    let lab = Lab::with_one_gpu();
    lab.write("work/train.py", "");
    let sweep = lab.submit("--snapshot --sweep n=1,2", "true {n}");
    let (gone, later) = sweep.split_once('\n').unwrap();
    lab.wait(gone);
    lab.wait(later);
    let needed = lab.hold("");
    let waiting = lab.queue("waiting", &format!("--hold --after-ok {needed}"));
    lab.open_gate();
    lab.await_no_process();
    make_later(&lab, &format!("pool/jobs/{later}/claim.json"));
    make_later(&lab, &format!("pool/jobs/{waiting}/job.json"));
    make_later(&lab, &lab.mine(&format!("tickets/{waiting}")));

    let report = lab.json("prune --older-than 0s");
    assert_eq!((&report["removed"], &report["kept"]), (&json!([gone]), &json!([needed])));
    assert_eq!(["snapshots", "batches"].map(|folder| lab.names_in(&lab.mine(folder)).len()), [1, 1]);
}

#[test]
fn prune_keeps_a_helper_that_a_later_releases_job_or_runner_may_be_running() {
    let lab = Lab::with_one_gpu();
    let pruned = || lab.json("prune --older-than 1h")["helpers"].take();
    let id = lab.hold("");
    lab.write(&lab.mine("bin/gpudibs-remote-later"), "");
    let claim = format!("pool/jobs/{id}/claim.json");
    make_later(&lab, &claim);
    assert_eq!(pruned(), json!([]));
    make_earlier(&lab, &claim);
    lab.open_gate();
    lab.await_no_process();

    let notice = lab.write(&lab.mine("runners/a+gpudibs-remote-later"), r#"{"version": 2}"#);
    assert_eq!(pruned(), json!([]));
    lab.await_no_process();
    // Until the runner next shows a sign of life, only its ticket may tell of it.
    let _ = fs::remove_file(notice);
    let ticket = lab.write(&lab.mine("tickets/20300101_000000_later_0123abcd"), r#"{"version": 2}"#);
    assert_eq!(pruned(), json!([]));
    fs::remove_file(ticket).unwrap();
    assert_eq!(pruned(), json!(["gpudibs-remote-later"]));
}
