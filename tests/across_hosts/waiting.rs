//! Jobs across hosts in the queue. No command helps them along.

use serde_json::json;

use super::*;
use crate::harness::faults::{Fate, Faults};

/// Shell text that ends once the file of this name is in the lab.
fn until(name: &str) -> String {
    format!("until [ -e $LAB/{name} ]; do sleep 0.02; done")
}

/// Waits until the user's runner on the host reserves cards for the job.
fn await_reservation(lab: &Lab, host: &str, id: &str) {
    let is_shown = |name: &String| {
        name.starts_with(&format!("{host}+"))
            && serde_json::from_str::<serde_json::Value>(&lab.read(&lab.mine(&format!("runners/{name}"))))
                .is_ok_and(|status| status["keeps"][0]["job"] == id)
    };
    eventually(&format!("{host} keeps cards for {id}"), || {
        lab.names_in(&lab.mine("runners")).iter().any(is_shown)
    });
}

#[test]
fn a_sweep_of_them_drains_with_the_login_node_off() {
    let mut lab = three_hosts().over_ssh("").with_witness();
    ["a", "b", "c"].into_iter().for_each(|host| drop(lab.hold(&format!("--host {host} --gpus 2"))));
    let sweeps = ["--nodes 2", "--nodes 3 --gpus 2", "--nodes 2 --gpus 0 --hold"];
    let ids = sweeps.map(|options| {
        lab.run(&format!("submit {options} --sweep n=1..3 -- ../witness ': {{n}}'")).ok().stdout
    });
    lab.run(&format!("release {}", ids[2].replace('\n', " "))).ok();
    eventually("each host has a runner", || lab.runners().len() == 3);
    lab.stop_sshd();
    lab.open_gate();
    ids.concat().lines().for_each(|id| lab.await_status(id, "completed"));
    assert_eq!(lab.names_in("records").len(), 21);
}

#[test]
fn freed_cards_are_kept_from_a_stream_of_small_jobs_but_lent_to_one_that_is_sure_to_end_first() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    lab.submit("--host a --time 2h", &until("free-a"));
    lab.hold("--host b --time 2h");
    let large = lab.queue("large", "--nodes 2");
    (0..3).for_each(|_| drop(lab.queue("small", "")));
    lab.write("free-a", "");
    await_reservation(&lab, "a", &large);
    lab.await_status(&lab.queue("short", "--time 1m"), "completed");
    lab.open_gate();
    assert!(lab.await_ran(6).starts_with("short large "), "{}", lab.read("ran"));
}

#[test]
fn of_two_that_want_the_same_hosts_the_first_in_the_order_takes_all_reservations() {
    let lab = three_hosts();
    lab.submit("--host a --gpus 2", &until("free-a"));
    lab.hold("--host b --gpus 2");
    let older = lab.queue("older", "--nodes 2 --gpus 2 --host a,b");
    lab.write("free-a", "");
    await_reservation(&lab, "a", &older);
    let urgent = lab.queue("urgent", "--nodes 2 --gpus 2 --host a,b --priority 9");
    await_reservation(&lab, "a", &urgent);
    lab.open_gate();
    assert_eq!(lab.await_ran(4), "urgent urgent older older");
}

#[test]
fn it_leaves_hosts_that_stay_busy_for_others_that_come_free() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24]), ("c", &[24])]);
    lab.hold("--host b --time 1h");
    lab.submit("--host c --time 9h", &until("free-c"));
    let id = lab.queue("large", "--nodes 2");
    await_reservation(&lab, "a", &id);
    lab.write("free-c", "");
    lab.await_status(&id, "completed");
    assert_eq!(lab.show(&id)["hosts"], json!(["a", "c"]));
}

#[test]
fn all_its_cards_count_against_its_users_limit() {
    let mut lab = three_hosts();
    lab.set("limits.gpus_per_user = 4");
    let id = hold_two(&lab, "--gpus 2", ":");
    let waiting = [lab.queue("large", "--nodes 2 --gpus 2"), lab.queue("small", "")];
    assert_has(&lab.show(&waiting[1])["reason"], "holds 4");
    lab.open_gate();
    [&id, &waiting[0], &waiting[1]].into_iter().for_each(|id| lab.await_status(id, "completed"));
}

#[test]
fn it_preempts_only_once_all_its_hosts_have_room_and_gives_way_on_all_of_them() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    let victim = lab.submit("--host a --preemptible", "sleep 600");
    lab.submit("--host b", &until("free-b"));
    let large = lab.queue("large", "--nodes 2");
    await_reservation(&lab, "a", &large);
    assert_eq!(lab.show(&victim)["attempt"], 1);
    lab.write("free-b", "");
    lab.await_status(&large, "completed");
    lab.await_status(&format!("{victim}.2"), "running");
    lab.run("run --now --nodes 2 -- true").ok();
    lab.run(&format!("cancel {victim}")).ok();

    let wide = hold_two(&lab, "--preemptible", ":");
    lab.run("run --host b -- true").ok();
    await_nodes(&lab, &wide, 2);
    assert_has(lab.file(&wide, "end.json"), "gave way to");
}

/// A victim's promise goes before its locks, so for a moment its card is neither free nor pre-emptible.
#[test]
fn a_job_for_now_waits_for_a_victim_that_is_slow_to_unlock_on_one_host_as_on_two() {
    for options in ["--host a", "--nodes 2"] {
        let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
        lab.submit("--host a --preemptible", "sleep 600");
        let mut is_first = true;
        let _faults = Faults::serve(&lab, &["rename"], move |step| {
            let is_unlocking = step.path.ends_with("GPU-a-0.lock.released") && std::mem::take(&mut is_first);
            if is_unlocking { Fate::Delay(std::time::Duration::from_secs(2)) } else { Fate::Go }
        });
        lab.run(&format!("run --now {options} -- true")).ok();
    }
}

#[test]
fn a_job_for_now_preempts_one_that_took_its_card_after_the_survey_on_one_host_as_on_two() {
    for (options, hosts) in [("--host a", 1), ("--nodes 2", 2)] {
        let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
        let mut fates = std::iter::repeat_n(Fate::Pause, hosts);
        let faults = Faults::serve(&lab, &["fork"], move |_| fates.next().unwrap_or(Fate::Go));
        let run = lab.command(&format!("run --now {options} -- true")).spawn().unwrap();
        let paused = Vec::from_iter((0..hosts).map(|_| faults.await_pause()));
        let victim = lab.submit("--host a --preemptible", "sleep 600");
        lab.await_status(&victim, "running");
        drop(paused);
        run.run().ok();
        assert_has(lab.file(&victim, "end.json"), "gave way to");
    }
}
