//! What takes root to set up: other users, mounts and cgroups.

mod autostart;
mod full_disk;
mod many_users;

use std::fs;
use std::path::PathBuf;

use crate::harness::*;

/// Without entries in the machine's own files, these go by their numbers.
const FIRST: u32 = USERS[0];
const SECOND: u32 = USERS[1];

#[test]
fn what_belongs_to_a_stranger_is_refused_before_anything_runs() {
    for name in ["pool.toml", "hosts.txt", "jobs", "locks", "users/60001"] {
        let lab = Lab::with_one_gpu();
        lab.open_to_others();
        lab.command_as(FIRST, "gpus").run().ok();
        std::os::unix::fs::chown(lab.path("pool").join(name), Some(SECOND), None).unwrap();
        lab.command_as(FIRST, "submit -- true")
            .run()
            .exits(2)
            .says(&format!("{name} cannot be trusted: it belongs to 60002"));
    }
}

fn queue_as(lab: &Lab, uid: u32, name: &str) -> String {
    let mut submit = lab.command_as(uid, &format!("submit --name {name} --cmd 'echo {name} >>ran'"));
    submit.run().ok().says("queued").stdout.trim().into()
}

fn ran(lab: &Lab, jobs: usize) -> Vec<String> {
    eventually("the jobs have run", || lab.read("work/ran").lines().count() >= jobs);
    lab.read("work/ran").lines().map(Into::into).collect()
}

/// With a file that both users' jobs can append to.
fn shared_lab(sizes: &[u64]) -> Lab {
    let lab = Lab::new(&[("a", sizes)]);
    lab.open_to_others();
    fs::set_permissions(lab.write("work/ran", ""), std::os::unix::fs::PermissionsExt::from_mode(0o666))
        .unwrap();
    lab
}

#[test]
fn after_one_user_has_queued_200_jobs_another_users_one_is_next() {
    let lab = shared_lab(&[24]);
    lab.command_as(FIRST, "submit --cmd").arg(AWAIT_GATE).run().ok();
    (0..200).for_each(|_| drop(queue_as(&lab, FIRST, "many")));
    let one = queue_as(&lab, SECOND, "one");
    assert_has(&lab.show(&one)["reason"], "next in line");
    assert_eq!(lab.runners().len(), 2);
    lab.open_gate();
    assert_eq!(ran(&lab, 201)[0], "one");
}

#[test]
fn users_who_hold_alike_take_turns() {
    let lab = shared_lab(&[24]);
    lab.hold("");
    for (uid, name) in [(FIRST, "a"), (SECOND, "b")] {
        (0..3).for_each(|_| drop(queue_as(&lab, uid, name)));
    }
    // Hints are safe to delete, the roll of runners among them.
    fs::remove_dir_all(lab.path("pool/hosts/a.runners")).unwrap();
    lab.open_gate();
    assert_eq!(ran(&lab, 6).join(" "), "a b a b a b");
}

#[test]
fn another_users_stream_of_small_jobs_does_not_starve_a_large_one() {
    let lab = shared_lab(&[24; 4]);
    let hold = |gate: &str| {
        lab.command_as(FIRST, &format!("submit --cmd 'until [ -e {gate} ]; do sleep 0.02; done'"))
            .run()
            .ok()
            .stdout
    };
    let holders = ["g0", "g1", "g2", "g3"].map(hold);
    (0..10).for_each(|_| drop(queue_as(&lab, FIRST, "small")));
    lab.command_as(SECOND, "submit --gpus 4 --cmd 'echo large >>ran'").run().ok();
    eventually("its runner keeps cards", || {
        lab.program("grep").args(["-rq", r#""keeps": \["#, "../pool/users/60002/runners"]).run().code
            == Some(0)
    });
    for (gate, holder) in ["g0", "g1", "g2", "g3"].into_iter().zip(holders) {
        lab.write(&format!("work/{gate}"), "");
        lab.await_status(holder.trim(), "completed");
    }
    assert_eq!(ran(&lab, 11)[0], "large");
}

#[test]
fn a_turn_that_is_not_taken_lapses() {
    let lab = shared_lab(&[24]).with_accounts();
    lab.command_as(FIRST, "submit --cmd").arg(AWAIT_GATE).run().ok();
    let stuck = queue_as(&lab, SECOND, "stuck");
    let runner = lab.runners()[0];
    queue_as(&lab, FIRST, "next");
    signal(runner, nix::sys::signal::Signal::SIGSTOP);
    // Under `hidepid` nobody else sees that it has stopped, so only the lapse can pass it over.
    lab.open_gate();
    eventually("the other user's job runs", || lab.read("work/ran") == "next\n");
    signal(runner, nix::sys::signal::Signal::SIGCONT);
    lab.await_status(&stuck, "completed");
}

#[test]
fn a_host_with_other_mounts_is_explained() {
    for (mounting, code, cause) in [
        ("mount -t tmpfs none $LAB/work", 2, "does not see the workdir"),
        ("mount -t tmpfs none $LAB/pool", 1, "does not see the pool"),
        ("mount -o bind,noexec $LAB/pool $LAB/pool", 1, "cannot run the helper"),
    ] {
        let lab = Lab::with_one_gpu().over_ssh(&format!(
            "ForceCommand unshare -m sh -c '{mounting} && eval \"$SSH_ORIGINAL_COMMAND\"'"
        ));
        lab.make_folder("work/project", 0o755);
        lab.run("submit --workdir project -- true").exits(code).says(cause);
        assert!(lab.locks().is_empty());
        if code == 1 {
            lab.run("doctor").exits(1).prints(cause).prints("fix: ");
        }
    }
}

#[test]
fn a_kill_by_the_kernel_is_oom_and_another_kill_is_not() {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap();
    let (parent, limit) = match groups.lines().find_map(|line| line.split_once(":memory:")) {
        Some((_, path)) => (format!("/sys/fs/cgroup/memory{path}"), "memory.limit_in_bytes"),
        None => ("/sys/fs/cgroup".into(), "memory.max"),
    };
    let group = PathBuf::from(parent).join(format!("gpudibs-test-{}", std::process::id()));
    fs::create_dir(&group).unwrap();
    fs::write(group.join(limit), "100M").unwrap();
    let _ = fs::write(group.join("memory.swap.max"), "0")
        .or_else(|_| fs::write(group.join("memory.swappiness"), "0"));
    let statuses = {
        let lab = Lab::with_one_gpu();
        ["exec tail /dev/zero", "kill -KILL $$"].map(|text| {
            let enter = format!(
                "echo $$ >{}/cgroup.procs; exec {GPUDIBS} --json run --cmd '{text}'",
                group.display()
            );
            lab.program("sh").args(["-c", &enter]).run().json()["status"].take()
        })
    };
    eventually("the cgroup is empty", || fs::remove_dir(&group).is_ok());
    assert_eq!(statuses, ["oom", "failed"]);
}

#[test]
fn a_host_with_other_mounts_is_asked_about_every_workdir_of_a_batch() {
    let lab = Lab::with_one_gpu().over_ssh("ForceCommand unshare -m sh -c 'mount -t tmpfs none $LAB/work/hidden && eval \"$SSH_ORIGINAL_COMMAND\"'");
    ["work/seen", "work/hidden", "work/hidden/project"]
        .iter()
        .for_each(|folder| lab.make_folder(folder, 0o755));
    lab.run("submit --sweep dir=seen,hidden/project --workdir {dir} -- true")
        .exits(2)
        .says("does not see the workdir");
    assert_eq!(lab.names_in("pool/jobs"), [""; 0]);
}

#[test]
fn a_runner_outlasts_a_time_in_which_it_may_not_enter_the_pool() {
    let lab = shared_lab(&[24]);
    lab.hold("");
    let id = queue_as(&lab, FIRST, "job");
    eventually("its runner has probed", || {
        lab.shell("grep -rq GPU- ../pool/users/*/runners").code == Some(0)
    });
    lab.make_folder("", 0o700);
    lab.shell("touch ../pool/pool.toml; : >>../pool/pool.toml").ok();
    eventually("it says so", || {
        lab.shell("grep -rq 'Permission denied' ../pool/users/*/runners").code == Some(0)
    });
    lab.make_folder("", 0o755);
    lab.open_gate();
    lab.await_status(&id, "completed");
}
