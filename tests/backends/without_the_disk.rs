//! Hosts that cannot see the pool, through real sshd and rsync. Needs root.

use std::fs;
use std::sync::{Arc, Mutex};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::harness::faults::{ACTS, Fate, Faults};
use crate::harness::*;

fn far(cards: usize) -> Lab {
    Lab::new(&[("far", &vec![24; cards])]).over_ssh("").with_unshared(&["far"], "")
}

fn project() -> String {
    format!("far/gpudibs/{}/work", gpudibs_pool::account::my_name())
}

fn trees(lab: &Lab) -> Vec<String> {
    let names = lab.names_in(&format!("{}/.gpudibs", project())).into_iter();
    names.filter(|name| !name.starts_with('.') || name.starts_with(".new")).collect()
}

fn jobs_on_host(lab: &Lab) -> Vec<String> {
    let account = format!("far/.gpudibs/{}", gpudibs_pool::account::my_name());
    lab.names_in(&account).iter().flat_map(|pool| lab.names_in(&format!("{account}/{pool}/jobs"))).collect()
}

/// Puts shell text before the host's rsync, which is `$rsync`.
fn wrap_rsync(lab: &Lab, text: &str) {
    lab.write("far-bin/rsync", format!("#!/bin/bash\nrsync=/usr/bin/rsync\n{text}\nexec $rsync \"$@\"\n"));
}

fn noise(megabytes: usize) -> Vec<u8> {
    let mut bytes = vec![0; megabytes << 20];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

#[test]
fn the_code_goes_there_and_the_results_come_back() {
    let mut lab = far(1);
    lab.set("sync.exclude = ['*.ckpt']");
    lab.write("far/.bashrc", "printf 'Welcome'");
    for name in ["work/#odd name", "work/sub/kept", "work/data/big", "work/old.ckpt", "work/.git/HEAD"] {
        lab.write(name, "x");
    }
    lab.write("work/.gitignore", "data/\r\n");
    lab.write(&format!("{}/data/theirs", project()), "on the host\n");
    let text = "ls -A ..; ls $LAB/pool $LAB/work | wc -l; cat ../data/theirs; echo $GIVEN/$OWN/$FROM_THE_HOST; \
                mkdir -p out/a; echo result >'out/a/r *'; echo no >left";
    let mut run = lab.command("run --workdir sub --env GIVEN=g --artifact out --artifact nothing --cmd");
    let ran = run.arg(text).env("OWN", "mine").env("LC_ALL", "C").run().ok().says("sending all of");
    assert_eq!(ran.stdout, "#odd name\n.gitignore\ndata\nsub\n3\non the host\ng//yes\n");

    let job = lab.show("last");
    let id = job["job_id"].as_str().unwrap();
    assert_eq!(lab.file(id, "artifacts/out/a/r *"), "result\n");
    assert_has(lab.file(id, "launch.sh"), job["remote_workdir"].as_str().unwrap());
    let files = "artifacts artifacts.json claim.json end.json env exit_code job.json launch.sh launcher.out left-on-host.json output pid status stderr.log stdout.log";
    assert_eq!(lab.names_in(&format!("pool/jobs/{id}")).join(" ").replace(" usage.json", ""), files);
    lab.run("harvest last --to ../results").exits(1).prints("missing: nothing");
    assert_eq!(lab.read(&format!("results/{id}/artifacts/out/a/r *")), "result\n");
    eventually("the host has forgotten the job", || jobs_on_host(&lab).is_empty());
}

#[test]
fn a_push_sends_only_what_is_new_and_touches_neither_a_running_job_nor_the_users_files() {
    let lab = far(3);
    wrap_rsync(&lab, "exec < <(/usr/bin/tee -a $LAB/sent)");
    let sent = || fs::metadata(lab.path("sent")).unwrap().len();
    lab.write("work/weights", noise(2));
    lab.write("work/version", "1");
    lab.write("work/dropped", "");
    let theirs = lab.write(&format!("{}/notes", project()), "mine");
    let ids = lab
        .command("submit --sweep n=1..2 --cmd")
        .arg(format!("{AWAIT_GATE}; cat version dropped"))
        .run()
        .ok();
    assert!((2 << 20..3 << 20).contains(&sent()) && trees(&lab).len() == 1, "{}", sent());

    let time = fs::metadata(lab.path("work/version")).unwrap().modified().unwrap();
    fs::File::open(lab.write("work/version", "2")).unwrap().set_modified(time).unwrap();
    fs::remove_file(lab.path("work/dropped")).unwrap();
    let before = sent();
    assert_eq!(lab.run("run --cmd 'cat version; ls dropped'").exits(2).says("what is new").stdout, "2");
    assert!(!lab.run("run --cmd 'echo 3 >version'").ok().stderr.contains("sending"));
    // The job has changed its copy, which the next must not inherit.
    assert_eq!(lab.run("run -- cat version").ok().stdout, "2");
    assert!(sent() - before < 100 << 10 && trees(&lab).len() == 3, "{}", sent() - before);

    lab.open_gate();
    for id in ids.stdout.lines() {
        assert_eq!(
            (&lab.wait(id)["status"], lab.file(id, "stdout.log").as_str()),
            (&json!("completed"), "1")
        );
    }
    assert_eq!(fs::read_to_string(theirs).unwrap(), "mine");
}

#[test]
fn a_job_that_waits_keeps_the_code_that_it_was_submitted_with_and_a_retry_takes_the_new() {
    let lab = far(1);
    lab.hold("");
    lab.write("work/version", "1");
    let id = lab.submit("", "cat version");
    lab.write("work/version", "2");
    eventually("the runner says why", || lab.run("ls").stdout.contains("far: 0 of 1 free"));
    lab.open_gate();
    lab.await_status(&id, "completed");
    lab.run(&format!("retry {id}")).ok();
    lab.wait(&id);
    assert_eq!([lab.file(&id, "stdout.log"), lab.file(&format!("{id}.2"), "stdout.log")], ["1", "2"]);
}

#[test]
fn a_mixed_pool_sends_a_job_there_only_if_it_asks() {
    let lab = Lab::new(&[("near", &[24]), ("far", &[80])]).over_ssh("").with_unshared(&["far"], "");
    assert_eq!(lab.show(&lab.hold(""))["host"], "near");
    lab.run("submit --now -- true").exits(75).says("add --sync");
    let waiting = lab.submit("", "true");
    let own = lab.submit("--host far", "echo $HOME");
    assert_eq!(lab.wait(&own)["host"], "far");
    let synced = lab.hold("--sync");
    assert_eq!(
        (&lab.show(&synced)["host"], &lab.show(&waiting)["status"]),
        (&json!("far"), &json!("queued"))
    );
    for options in ["", "--cached"] {
        lab.run("gpus").ok();
        assert_eq!(lab.json(&format!("gpus {options}"))["hosts"][1]["gpus"][0]["job_id"], synced);
    }
    assert_eq!(lab.json("locks")["locks"][0]["job_id"], synced);
    lab.write("other/private", "");
    let held = lab.submit("--hold --workdir ../other", "true");
    assert!(!lab.run(&format!("release {held}")).ok().stderr.contains("sending"));
    lab.run("book --host far --for 1h").exits(2).says("cannot be booked");
    lab.open_gate();
    assert_eq!(lab.wait(&waiting)["host"], "near");
}

#[test]
fn a_venv_and_the_setup_are_the_hosts() {
    let lab = far(1);
    for (folder, word) in [(format!("{}/.venv", project()), "project"), ("far/envs/e".into(), "home")] {
        let venv = lab.path(&folder);
        lab.write(&format!("{folder}/bin/python"), format!("#!/bin/sh\necho {word} $SET"));
        lab.write(
            &format!("{folder}/bin/activate"),
            format!("VIRTUAL_ENV={0} PATH={0}/bin:$PATH", venv.display()),
        );
    }
    lab.write("far/setup.sh", "export SET=there");
    assert_eq!(lab.run("run --venv .venv --setup '. ~/setup.sh' -- python").ok().stdout, "project there\n");
    assert_eq!(lab.run("run --venv ~/envs/e -- python").ok().stdout, "home\n");
}

#[test]
fn output_is_followed_live_and_top_and_shell_work() {
    let lab = far(2);
    let id = lab.submit("--name talker", &format!("printf 'first\\0\\377\\n'; {AWAIT_GATE}; echo last"));
    let log = lab.path(&format!("pool/jobs/{id}/stdout.log"));
    eventually("the first line has come", || fs::read(&log).is_ok_and(|bytes| bytes == b"first\0\xff\n"));
    let follower = lab.command(&format!("logs -f {id}")).spawn().unwrap();
    lab.write("work/new", "");
    let terminal = lab.terminal(100, 30);
    terminal.enter("gpudibs shell -- bash -c 'echo on $GPUDIBS_HOST-$CUDA_VISIBLE_DEVICES; read; echo got-$REPLY'; gpudibs top");
    terminal.shows("100%");
    terminal.shows("on far-1");
    terminal.enter("keys");
    terminal.shows("talker");
    terminal.shows("first");
    drop(terminal);
    lab.open_gate();
    assert_eq!(follower.wait_with_output().unwrap().stdout, b"first\0\xff\nlast\n");
}

#[test]
fn while_this_machine_is_away_jobs_go_on_and_the_next_command_catches_up() {
    let lab = far(1);
    let first = lab.hold_then(
        "--artifact r --on-end 'echo $GPUDIBS_STATUS >$LAB/told'",
        "echo 1 >r; echo out; echo >$LAB/done",
    );
    let second = lab.queue("second", &format!("--after-ok {first}"));
    eventually("no process is left on this side", || {
        let mine = lab.processes().into_iter().filter(|(_, line)| line.starts_with(GPUDIBS));
        mine.map(|(pid, _)| end_process(pid)).count() == 0
    });
    lab.open_gate();
    lab.await_file("done");
    assert_eq!(lab.file(&first, "status"), "running\n");
    lab.run("ls").ok();
    lab.await_status(&second, "completed");
    assert_eq!([lab.file(&first, "artifacts/r"), lab.file(&first, "stdout.log")], ["1\n", "out\n"]);
    assert_eq!(lab.await_file("told"), "completed");
}

#[test]
fn a_job_on_a_host_that_is_unreachable_keeps_its_state_and_is_cancelled_when_it_is_back() {
    let lab = far(1);
    let id = lab.hold("");
    lab.unplug();
    lab.run("submit -- true").exits(1).says("far  unreachable: connection refused");
    lab.run(&format!("cancel {id}")).exits(1).says("the cancel is recorded");
    lab.run("harvest").exits(1).says("far: unreachable");
    assert_eq!(lab.show(&id)["status"], "running");
    lab.plug_in();
    assert_eq!(lab.wait(&id)["status"], "cancelled");
}

#[test]
fn a_job_that_dies_there_is_retried_and_one_whose_folder_is_gone_is_not() {
    let lab = far(1);
    let id = lab.hold("--retries 2");
    fs::remove_file(lab.path(&format!("scratch/{id}"))).unwrap();
    lab.crash(&id);
    lab.await_file(&format!("scratch/{id}"));
    lab.await_status(&format!("{id}.2"), "running");
    assert_eq!(lab.file(&id, "status"), "lost\n");
    fs::rename(lab.path("far/.gpudibs"), lab.path("far/wiped")).unwrap();
    lab.close_connections();
    let job = lab.wait(&id);
    assert_eq!((&job["attempt"], &job["reason"]), (&json!(2), &json!("its folder is no longer on far")));
}

#[test]
fn a_cancel_does_not_need_the_runner() {
    let mut lab = far(1);
    lab.set("jobs.kill_grace = '60s'");
    let id = lab.hold("");
    let runner = || lab.processes().into_iter().find(|(_, line)| line.contains(" runner --pool"));
    eventually("the runner has its post", || !lab.names_in(&lab.mine("runners")).is_empty());
    let (pid, _) = runner().unwrap();
    // Stopped under the guard, it would keep everyone out.
    let guard = gpudibs_locks::Guard::take(&gpudibs_pool::Pool::open(&lab.path("pool")).unwrap()).unwrap();
    signal(pid, Signal::SIGSTOP);
    drop(guard);
    lab.run(&format!("cancel {id}")).ok().says("cancelled");
    signal(pid, Signal::SIGCONT);
}

#[test]
fn the_helper_is_sent_once_for_each_release() {
    let lab = far(1);
    let helpers = || lab.names_in(&format!("far/.gpudibs/{}/bin", gpudibs_pool::account::my_name()));
    lab.run("gpus").ok();
    let first = helpers();
    lab.write("far-bin/head", "#!/bin/sh\necho >>$LAB/installs; exec /usr/bin/head \"$@\"");
    lab.run("gpus").ok();
    assert_eq!((first.len(), lab.read("installs").as_str()), (1, ""));
    lab.open_to_others();
    lab.write("bin/gpudibs-remote", [fs::read(HELPER).unwrap(), b"later".into()].concat());
    lab.program(lab.path("bin/gpudibs")).args(["run", "--", "true"]).run().ok();
    assert_eq!((helpers().len(), lab.read("installs").as_str()), (2, "\n"));
}

#[test]
fn what_a_host_lacks_is_named_and_nothing_is_left_behind() {
    let mut lab = far(1);
    let refused = |lab: &Lab, why: &str| drop(lab.run("submit -- true").exits(1).says(why));
    fs::remove_file(lab.path("far-bin/rsync")).unwrap();
    refused(&lab, "far  rsync is not installed there");
    lab.run("doctor").exits(1).prints("install rsync on far");
    wrap_rsync(&lab, "");

    lab.run("submit --workdir ~ -- true").exits(1).says("your keys and settings are in it");
    lab.set("sync.max_mb = 1");
    lab.write("work/weights", noise(30));
    refused(&lab, "30 MB  weights");
    lab.set("sync.max_mb = 100");
    let small = lab.path("small").display().to_string();
    lab.set_unshared(&["far"], &format!("sync_path = '{small}/code'"));
    refused(&lab, "No space left on device");
    fs::remove_file(lab.path("work/weights")).unwrap();
    // It has room for this only if the push that failed has been cleared away.
    lab.run(&format!("run --cmd 'head -c 23M /dev/zero >{small}/filler'")).ok();
    lab.set_unshared(&["far"], &format!("remote_root = '{small}/root'"));
    refused(&lab, "No space left on device");
    assert_eq!(lab.json("ls --status queued,starting,running")["jobs"], json!([]));
}

#[test]
fn a_job_that_fills_the_hosts_disk_says_so_and_ends_once_there_is_room() {
    let mut lab = far(1);
    lab.set_unshared(&["far"], &format!("remote_root = '{}/root'", lab.path("small").display()));
    let id = lab.hold_then("", "echo kept; cat /dev/zero >$LAB/small/filler 2>&-");
    lab.open_gate();
    eventually("it says so", || lab.run("ls").stdout.contains("until there is room"));
    let filler = lab.path("small/filler");
    lab.program("ssh").args(["-F", "../ssh/config", "far", "rm"]).arg(filler).run().ok();
    assert_eq!((&lab.wait(&id)["exit_code"], lab.file(&id, "stdout.log").as_str()), (&json!(1), "kept\n"));
}

#[test]
fn code_that_is_deleted_there_is_sent_again_for_the_rest_of_a_batch() {
    let lab = far(1);
    lab.write("work/job.sh", "rm -r $PWD");
    lab.run("submit --batch b --sweep n=1..3 -- sh job.sh {n}").ok();
    lab.run("wait --timeout 90s --batch b").ok();
}

#[test]
fn a_push_and_a_harvest_that_are_cut_go_on_and_arrive_whole() {
    let lab = far(1);
    let weights = noise(4);
    lab.write("work/weights", &weights);
    // Kills the login's sshd once a megabyte has passed, each way in its turn.
    wrap_rsync(
        &lab,
        "cut() { /bin/dd bs=1 count=1000000 status=none; echo >$LAB/$1; read -r _ _ _ sshd _ </proc/$$/stat; kill $sshd; }\n\
        [ -e $LAB/pushed ] || exec $rsync \"$@\" < <(cut pushed)\n\
        if [ -e $LAB/records ] && [ ! -e $LAB/fetched ]; then exec $rsync \"$@\" > >(/bin/dd bs=1 count=3000000 status=none; echo >$LAB/down; echo >$LAB/fetched; kill $PPID); fi\n\
        [ ! -e $LAB/fetched ] || exec > >(/usr/bin/tee -a $LAB/rest)\n\
        [ ! -e $LAB/ran ] || echo >$LAB/records",
    );
    let id = lab.submit("--artifact copy", "cat weights >copy; echo once >>$LAB/ran");
    lab.await_file("fetched");
    lab.unplug();
    eventually("it says what is amiss", || lab.run("ls").stdout.contains("its results are yet to come"));
    assert!(lab.path("pushed").exists() && jobs_on_host(&lab) == [id.clone()]);
    assert!(!lab.path(&format!("pool/jobs/{id}/artifacts/copy")).exists());

    lab.plug_in();
    lab.run("harvest").ok().prints("nothing is outstanding");
    assert_eq!(
        (lab.file(&id, "status"), lab.read("ran"), trees(&lab).len()),
        ("completed\n".into(), "once\n".into(), 1)
    );
    assert!(fs::read(lab.path(&format!("pool/jobs/{id}/artifacts/copy"))).unwrap() == weights);
    let rest = fs::metadata(lab.path("rest")).unwrap().len();
    assert!(rest < 3 << 20, "{rest} bytes were sent again");
}

#[test]
fn artifacts_that_cannot_be_stored_stay_on_the_host_until_they_are_harvested() {
    let lab = far(1);
    let id = lab.hold_then("--artifact r", "echo 1 >r");
    let obstacle = lab.write(&format!("pool/jobs/{id}/artifacts"), "in the way");
    lab.open_gate();
    assert_eq!(lab.wait(&id)["status"], "completed");
    lab.run("show last").ok().prints("to harvest");
    lab.run("harvest --to ../results").exits(1).prints("still on its host");
    lab.run("retry last").ok();
    lab.wait(&id);
    lab.run("prune --older-than 0s").ok().says("has yet to fetch");
    eventually("only the first attempt is left there", || jobs_on_host(&lab) == [id.as_str()]);
    fs::remove_file(obstacle).unwrap();
    lab.run("harvest").ok();
    assert_eq!((lab.file(&id, "artifacts/r"), lab.file(&id, "outstanding")), ("1\n".into(), "".into()));
    assert_eq!(jobs_on_host(&lab), [""; 0]);
}

#[test]
fn links_and_forged_records_do_not_come_back() {
    let lab = far(1);
    lab.write("far/secret", "secret");
    let text = "mkdir out; echo 1 >out/r; /bin/ln -s ~/secret $LAB/pool out; /bin/ln -s r out/link; \
                cd $GPUDIBS_JOB_DIR; echo forged >env; echo forged >launcher.out";
    let id = lab.submit("--artifact out", text);
    assert_eq!(lab.wait(&id)["status"], "completed");
    let out = format!("pool/jobs/{id}/artifacts/out");
    assert_eq!(lab.names_in(&out), ["link", "r"]);
    assert!(lab.path(&out).join("link").symlink_metadata().unwrap().is_file());
    assert!(!(lab.file(&id, "env") + &lab.file(&id, "launcher.out")).contains("forged\n"));
}

#[test]
fn a_claim_that_the_host_never_hears_of_does_not_run_and_the_job_is_tried_again() {
    let lab = far(1);
    let (root, is_cut) = (lab.root().to_owned(), Arc::new(Mutex::new(false)));
    let masters = masters_of(&lab);
    let faults = Faults::serve(&lab, &["link"], move |step| {
        if step.name == "link jobs/*/claim.json" && !std::mem::replace(&mut *is_cut.lock().unwrap(), true) {
            fs::write(root.join("down"), "").unwrap();
            masters();
        }
        Fate::Go
    });
    let id = lab.queue("once", "");
    drop(faults);
    assert_eq!((&lab.show(&id)["status"], lab.read("ran").as_str()), (&json!("starting"), ""));
    // As when its patience has run out.
    signal(lab.supervisor(&id), Signal::SIGTERM);
    eventually("the card is free", || {
        lab.names_in("far/.gpudibs/locks").iter().all(|name| !name.ends_with(".lock"))
    });
    lab.plug_in();
    assert_eq!((&lab.wait(&id)["attempt"], lab.read("ran").as_str()), (&json!(2), "once\n"));
    assert_has(lab.file(&id, "end.json"), "did not start");
    assert_has(lab.file(&format!("{id}.2"), "job.json"), r#""retries_used": 0"#);
}

/// Kills the lab's ssh connections, from any thread.
fn masters_of(lab: &Lab) -> impl Fn() + Send + use<> {
    let scratch = lab.path("scratch").display().to_string();
    move || {
        for stat in gpudibs_locks::processes::all() {
            let line = fs::read_to_string(format!("/proc/{}/cmdline", stat.pid)).unwrap_or_default();
            if line.contains("[mux]") && line.contains(&scratch) {
                let _ = kill(Pid::from_raw(stat.pid), Signal::SIGKILL);
            }
        }
    }
}

/// Strikes once at each step of a job's life, here and on the host, until a job gets through untouched.
fn at_every_step(strike: impl Fn(&Lab) -> Box<dyn Fn() -> Fate + Send>) -> Vec<Value> {
    let lab = far(16);
    lab.run("run -- true").ok();
    let (struck, is_armed) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(false)));
    let (steps, armed, strike) = (struck.clone(), is_armed.clone(), strike(&lab));
    let faults = Faults::serve(&lab, &ACTS, move |step| {
        let (mut steps, mut is_armed) = (steps.lock().unwrap(), armed.lock().unwrap());
        let name = format!("{} {}", step.role, step.name);
        let matters =
            ["jobs", "active", "tickets", "pins", ".gpudibs/*"].iter().any(|part| name.contains(part));
        if !(*is_armed && matters && step.commits() && step.role != "reconcile") || steps.contains(&name) {
            return Fate::Go;
        }
        (*is_armed, _) = (false, steps.push(name));
        strike()
    });
    let mut jobs = Vec::new();
    while !std::mem::replace(&mut *is_armed.lock().unwrap(), true) {
        lab.write("work/version", jobs.len().to_string());
        let text = "echo >>$LAB/scratch/${GPUDIBS_JOB_DIR##*/}; cat version; cat version >result";
        let id = lab.command("submit --artifact result --cmd").arg(text).run().stdout.trim().to_owned();
        eventually(&format!("all has ended after {:?}", struck.lock().unwrap().last()), || {
            lab.age_signs();
            lab.run("clean-locks");
            lab.json("ls --status queued,starting,running")["jobs"] == json!([])
        });
        let job = if id.is_empty() { Value::Null } else { lab.show(&id) };
        if job["status"] == "completed" {
            let read = |name| fs::read_to_string(format!("{}/{name}", job["job_dir"].as_str().unwrap())).ok();
            let version = Some(jobs.len().to_string());
            assert_eq!(
                [read("stdout.log"), read("artifacts/result")],
                [version.clone(), version],
                "{struck:?}"
            );
        }
        jobs.push(job);
    }
    drop(faults);
    for attempt in lab.names_in("pool/jobs") {
        let (runs, claim) = (lab.read(&format!("scratch/{attempt}")).len(), lab.file(&attempt, "claim.json"));
        assert!(runs <= usize::from(claim.contains("\"run\"")), "{attempt} ran {runs} times: {claim}");
    }
    assert!(jobs.len() > 20, "{struck:?}");
    // Offers whose launcher died would wait for minutes.
    lab.end_all();
    jobs
}

#[test]
fn wherever_the_connection_is_cut_the_job_runs_once_and_its_results_arrive() {
    let jobs = at_every_step(|lab| {
        let cut = masters_of(lab);
        Box::new(move || (cut(), Fate::Go).1)
    });
    assert!(jobs.iter().all(|job| job["status"] == "completed" && job["attempt"] == 1), "{jobs:#?}");
}

#[test]
fn whoever_dies_at_whichever_step_no_attempt_runs_twice_and_none_is_left_unfinished() {
    let jobs = at_every_step(|_| Box::new(|| Fate::Die));
    let is_explained = |job: &Value| {
        job.is_null()
            || job["status"] == "completed"
            || job["status"] == "lost"
            || job["reason"] == "exit code 125: the helper that prepares it was killed"
    };
    assert!(jobs.iter().all(is_explained), "{jobs:#?}");
}

#[test]
fn users_share_the_locks_of_one_root_and_doctor_says_when_they_do_not() {
    let lab = Lab::new(&[("far", &[24])]).with_accounts().over_ssh("");
    let mut lab = lab.with_unshared(&["far"], "");
    lab.share_keys();
    let common = format!("remote_root = '{0}/common'\nsync_path = '{0}/code'", lab.path("far").display());
    lab.set_unshared(&["far"], &common);
    let [ana, raj] = [USERS[0], USERS[1]];
    let hold = format!("submit --cmd 'echo $USER >>$LAB/scratch/$USER; {AWAIT_GATE}'");
    lab.command_as(ana, &hold).run().ok();
    lab.await_file("scratch/user1");
    lab.command_as(raj, "submit --now -- true").run().exits(75).says("user1's job");
    assert!(!lab.command_as(raj, "doctor").run().ok().stdout.contains("do not share"));
    let waiting = lab.command_as(raj, &hold).run().ok().says("queued").stdout;
    lab.open_gate();
    lab.await_status(waiting.trim(), "completed");

    lab.set_unshared(&["far"], "remote_root = '~/own'");
    lab.command_as(raj, "doctor").run().ok().prints("you do not share its locks with user1");
}
