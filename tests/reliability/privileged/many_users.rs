//! Many users who wait for one host.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;

use crate::harness::faults::StepCounter;
use crate::harness::*;

const HAND_OFFS: usize = 10;

/// The steps of all runners for each hand-off, and who had the first turns.
fn hand_offs(users: u32) -> (f64, BTreeSet<String>) {
    let lab = Lab::with_one_gpu().with_waiting_users(
        users,
        3,
        &format!("id -u >>ran; [ $(wc -l <ran) != {HAND_OFFS} ] || exec sleep 3600"),
    );
    let counter = StepCounter::start(&lab, |step| step.role == "runner");
    lab.open_gate();
    eventually("the jobs have run", || lab.read("work/ran").lines().count() >= HAND_OFFS);
    let steps = counter.steps();
    lab.end_all();
    (steps as f64 / HAND_OFFS as f64, lab.read("work/ran").lines().map(Into::into).collect())
}

#[test]
fn a_hand_off_among_50_users_takes_at_most_10_times_the_steps_of_one_among_5() {
    let ((few, of_few), (many, of_many)) = (hand_offs(5), hand_offs(50));
    assert!(many <= 10.0 * few, "{few} and {many}");
    assert_eq!((of_few.len(), of_many.len()), (5, HAND_OFFS));
}

#[test]
fn the_others_go_on_when_the_lead_runner_is_stopped() {
    let lab = Lab::with_one_gpu().with_waiting_users(3, 1, "id -u >>ran");
    // The first runner has had no rival for the role.
    let is_first = |pid: &i32| procfs::process::Process::new(*pid).unwrap().uid().unwrap() == USERS[0];
    let lead = lab.runners().into_iter().find(is_first).unwrap();
    signal(lead, Signal::SIGSTOP);
    lab.open_gate();
    eventually("the others' jobs have run", || lab.read("work/ran").lines().count() == 2);
    signal(lead, Signal::SIGCONT);
    eventually("its own job has run", || lab.read("work/ran").lines().count() == 3);
}

#[test]
fn a_card_rests_only_for_the_user_whose_job_has_failed_on_it() {
    let lab = Lab::with_one_gpu();
    lab.open_to_others();
    let run = |uid, arguments: &str| lab.command_as(uid, arguments).run();
    run(USERS[0], "run --cmd 'echo RuntimeError: CUDA error: uncorrectable ECC error >&2; false'").exits(1);
    run(USERS[0], "submit -- true").ok().says("queued");
    eventually("its runner shows the rest", || {
        lab.shell("grep -rq until ../pool/users/*/runners").code == Some(0)
    });
    run(USERS[1], "run --now -- true").ok();
    run(USERS[0], "cancel last").ok();
}
