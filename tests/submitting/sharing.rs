//! Jobs that share a card.

use serde_json::json;

use crate::harness::*;

#[test]
fn of_three_jobs_of_10_gb_on_an_empty_card_of_24_the_third_waits() {
    let lab = Lab::with_one_gpu();
    let [first, _] = [(); 2].map(|()| lab.hold("--share 10"));
    lab.run("submit --now --share 10 -- true")
        .exits(75)
        .says("promised to others, 3 GB left and 10 GB needed");
    let third = lab.submit("--share 10", AWAIT_GATE);
    assert_eq!(
        (lab.show(&third)["status"].as_str(), &lab.json("locks")["locks"][1]["share_mb"]),
        (Some("queued"), &json!(10240))
    );
    lab.run("gpus --free").ok().prints("share  Simulated 24G  3 GB");
    lab.run(&format!("cancel {first}")).ok();
    lab.await_status(&third, "running");
    lab.open_gate();
    lab.run("wait --status running").ok();
    lab.await_no_process();
    assert_eq!(lab.locks(), [""; 0]);
}

#[test]
fn shared_cards_fill_before_another_is_opened_and_never_mix_with_exclusive_jobs() {
    let mut lab = Lab::new(&[("big", &[80, 80]), ("small", &[24])]);
    lab.set("sharing.jobs_per_gpu = 3");
    lab.run("gpus").ok();
    let start = |options: &str| place(&lab.show(&lab.hold(options)));
    assert_eq!(
        ["--share 2 --host small", "", "--share 2", "--share 2", "--share 2"].map(start),
        ["small:0", "big:0", "small:0", "small:0", "big:1"]
    );
    lab.run("submit --now -- true").exits(75).says("shared by 3 jobs").says("GPU 1 shared by 1 job");
    lab.run("submit --now --share 2 --host big --gpu-ids 0 -- true").exits(75).says("running");

    // A lower limit hides none of those that are there.
    lab.set("sharing.jobs_per_gpu = 1");
    lab.run("submit --now --host small -- true").exits(75).says("shared by 3 jobs");
    lab.run("submit --share 80 -- true")
        .exits(2)
        .says("no card could ever give a share of 80 GB, and keep a reserve of 1 GB");
}

#[test]
fn of_racing_sharers_only_as_many_start_as_fit() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    let racers: Vec<_> = (0..16)
        .map(|_| lab.command("submit --now --share 7 --cmd").arg(AWAIT_GATE).spawn().unwrap())
        .collect();
    let codes: Vec<_> = racers.into_iter().map(|racer| racer.run().code).collect();
    assert_eq!([0, 75].map(|code| codes.iter().filter(|&&it| it == Some(code)).count()), [6, 10]);
}

#[test]
fn a_job_above_its_share_is_flagged_and_what_it_uses_counts() {
    let mut lab = Lab::with_one_gpu();
    lab.set("probe.interval = '50ms'");
    let greedy = lab.submit("--share 4", &format!("echo $$ >../pid; {AWAIT_GATE}"));
    let modest = lab.hold("--share 8");
    let process = json!({"pid": lab.await_file("pid").parse::<u32>().unwrap(), "memory_used_mb": 12288});
    lab.change_gpu("a", 0, json!({"processes": [process], "memory_used_mb": 12288, "memory_free_mb": 12288, "utilization_gpu": 99}));
    eventually("it is flagged", || lab.run("ls").stdout.contains("uses 12 GB, above its share of 4 GB"));
    assert_eq!(
        [&greedy, &modest].map(|id| lab.show(id)["flags"].take()),
        [json!(["above_share"]), json!([])]
    );
    lab.run("gpus").ok().prints("+99% 12G").prints("with a job above its share");
    lab.run("submit --now --share 4 -- true").exits(75).says("3 GB left");
    lab.run("submit --now --share 3 -- true").ok();
}

#[test]
fn a_dead_sharer_holds_nothing_and_a_damaged_slot_holds_the_card() {
    let lab = Lab::with_one_gpu();
    lab.crash(&lab.hold("--share 20"));
    assert_eq!(lab.wait(&lab.submit("--now", "true"))["status"], "completed");
    lab.hold("--share 2");
    lab.write("pool/locks/GPU-a-0.shared", "{");
    lab.write("pool/locks/GPU-a-0.40.lock", "{");
    lab.run("submit --now --share 2 -- true").exits(75).says("GPU-a-0.40.lock is damaged");
    lab.run("clean-locks --force a").ok().prints("removed a lock");
    lab.run("submit --now --share 2 -- true").ok();
}

#[test]
fn a_stream_of_sharers_does_not_starve_a_job_that_needs_the_card_to_itself() {
    let mut lab = Lab::with_one_gpu();
    let first = lab.hold("--share 2");
    lab.queue("alone", "");
    lab.wait(&lab.queue("early", "--share 2"));
    lab.set("sharing.drain_after = '1ms'");
    lab.runners().into_iter().for_each(end_process);
    lab.run("submit --now --share 2 -- true").exits(75).says("kept for the queue");
    lab.queue("late", "--share 2");
    lab.run(&format!("cancel {first}")).ok();
    assert_eq!(lab.await_ran(3), "early alone late");
}
