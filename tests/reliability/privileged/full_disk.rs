//! A pool whose disk is full.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use serde_json::json;

use crate::harness::*;

/// The pool of a lab, on a small disk of its own.
struct SmallDisk(PathBuf);

impl SmallDisk {
    fn under(lab: &mut Lab) -> SmallDisk {
        let hosts = lab.read("pool/hosts.txt");
        mount(Some("tmpfs"), &lab.path("pool"), Some("tmpfs"), MsFlags::empty(), Some("size=64m,mode=755"))
            .unwrap();
        lab.write("pool/hosts.txt", hosts);
        lab.set("");
        SmallDisk(lab.path("pool"))
    }

    fn fill(&self) {
        let mut filler = fs::File::options().append(true).create(true).open(self.0.join("filler")).unwrap();
        assert!(filler.write_all(&vec![1; 64 << 20]).is_err());
    }

    fn make_room(&self, bytes: u64) {
        let filler = fs::File::options().write(true).open(self.0.join("filler")).unwrap();
        filler.set_len(filler.metadata().unwrap().len() - bytes).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}

#[test]
fn a_disk_that_is_full_at_any_step_of_a_launch_is_named_and_leaves_no_lock() {
    let mut lab = Lab::with_one_gpu();
    let disk = SmallDisk::under(&mut lab);
    lab.run("gpus").ok();
    let mut outcomes = Vec::new();
    for pages in 0..14 {
        disk.fill();
        disk.make_room(pages * 4096);
        let ran = lab.run("submit --now -- true");
        eventually("no lock is left", || lab.locks().is_empty());
        fs::remove_file(disk.0.join("filler")).unwrap();
        outcomes.push(ran.code);
        match ran.code {
            Some(0) => drop(lab.wait(ran.stdout.trim())),
            _ => drop(ran.exits(1).says("No space left on device")),
        }
        eventually("every job has ended", || {
            lab.json("ls --status queued,starting,running")["jobs"] == json!([]) && lab.processes().is_empty()
        });
    }
    assert_eq!((outcomes[0], outcomes[13]), (Some(1), Some(0)));
    assert!(lab.names_in("pool/jobs").iter().all(|name| !name.starts_with('.')));
}

#[test]
fn on_a_full_disk_a_supervisor_frees_the_gpu_and_keeps_trying_to_write() {
    let mut lab = Lab::with_one_gpu();
    let disk = SmallDisk::under(&mut lab);
    let id = lab.submit("", &format!("{AWAIT_GATE}; exit 5"));
    lab.await_status(&id, "running");
    disk.fill();
    lab.open_gate();
    eventually("the lock is gone", || lab.locks().is_empty());
    disk.make_room(1 << 20);
    lab.await_status(&id, "failed");
    assert_eq!(lab.file(&id, "exit_code"), "5\n");
}

#[test]
fn on_a_full_disk_waiting_jobs_can_be_cancelled_and_old_ones_pruned() {
    let mut lab = Lab::with_one_gpu();
    let disk = SmallDisk::under(&mut lab);
    let old = lab.submit("--batch old", "echo output");
    lab.wait(&old);
    lab.occupy("a", 0);
    lab.submit("--batch b --sweep n=1..20", "true");
    eventually("the runner has probed", || {
        lab.shell("grep -rq GPU- ../pool/users/*/runners").code == Some(0)
    });
    disk.fill();
    lab.run("cancel --status queued").ok();
    assert_eq!(lab.json("ls --batch b")["counts"], json!({"cancelled": 20}));
    lab.await_no_process();
    disk.fill();
    assert_eq!(lab.json("prune --older-than 0s")["removed"].as_array().unwrap().len(), 21);
    assert_eq!(lab.json("ls --batch old")["counts"], json!({"completed": 1}));
}

#[test]
fn a_full_disk_is_named_as_the_cause_and_not_the_host() {
    let mut lab = Lab::with_one_gpu();
    let disk = SmallDisk::under(&mut lab);
    let id = lab.hold("");
    // Nothing that the job frees is to stay free.
    fs::hard_link(lab.path("pool/locks/GPU-a-0.lock"), lab.path("pool/kept")).unwrap();
    disk.fill();
    let ran = lab.run(&format!("cancel {id}")).exits(1).says("the pool's disk is full");
    assert!(!ran.stderr.contains("host"), "{ran:?}");
    eventually("ls says so", || lab.run("ls").stdout.contains("the pool's disk is full"));
    disk.make_room(1 << 20);
    lab.await_status(&id, "cancelled");
}

#[test]
fn a_waiting_job_that_finds_too_little_room_goes_on_waiting() {
    for pages in 0..6 {
        let mut lab = Lab::with_one_gpu();
        let disk = SmallDisk::under(&mut lab);
        lab.occupy("a", 0);
        let id = lab.queue("job", "");
        eventually("the runner has probed", || {
            lab.shell("grep -rq GPU- ../pool/users/*/runners").code == Some(0)
        });
        disk.fill();
        disk.make_room(pages * 4096);
        lab.change_gpu("a", 0, json!({"process_count": 0, "processes": []}));
        let was_tried = || lab.shell("grep -rq 'No space left' ../scratch").code == Some(0);
        eventually("it has been tried", || was_tried() || !lab.read("ran").is_empty());
        disk.make_room(1 << 20);
        assert_eq!(
            (&lab.wait(&id)["status"], lab.read("ran")),
            (&json!("completed"), "job\n".into()),
            "{pages}"
        );
    }
}
