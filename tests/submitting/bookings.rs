//! Bookings, and `submit --at`.

use serde_json::{Value, json};

use crate::harness::*;

const ZONE: &str = "CET-1CEST,M3.5.0,M10.5.0/3";

/// Books, and then makes it another user's booking. `users::` has real ones.
fn book_for_another(lab: &Lab, options: &str) -> Value {
    let booking = lab.json(&format!("book {options}"));
    for uuid in booking["gpu_uuids"].as_array().unwrap() {
        let name = format!("pool/locks/{}.bookings", uuid.as_str().unwrap());
        lab.write(
            &name,
            lab.read(&name).replace(&format!("\"user\": {}", booking["user"]), "\"user\": \"user2\""),
        );
    }
    booking
}

#[test]
fn the_timeline_and_the_times_are_local_and_right_across_a_change_of_summer_time() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    let run = |arguments: &str| lab.command(arguments).env("TZ", ZONE).run();
    let year: i16 = gpudibs_pool::Timestamp::now().to_seconds()[..4].parse().unwrap();
    let sunday =
        jiff::civil::date(year + 1, 3, 1).nth_weekday_of_month(-1, jiff::civil::Weekday::Sunday).unwrap();
    let booked = run(&format!("book --gpus 2 --at '{sunday} 01:00' --for 8h --note paper")).ok();
    let id = booked.says(&format!("booked a:0,1, Sun {sunday} 01:00 CET to 10:00 CEST")).stdout;
    run(&format!("book --at '{sunday} 02:30' --for 1h")).exits(2).says("the clocks skip it");
    run(&format!("book --at '{sunday} 09:00' --for 1h"))
        .exits(75)
        .says(&format!("to take it: --at '{sunday} 10:00'"));
    assert_eq!(lab.json("bookings")["bookings"][0]["ends_at"], format!("{sunday}T08:00:00.000000Z"));

    run("book --for 5h").ok();
    let drawn = run("bookings --ahead 10h").ok().prints("paper").stdout;
    assert_has(
        &drawn,
        &format!("a:0   {}{}\na:1   {}\n", "A".repeat(37), "·".repeat(37), "·".repeat(74))
            .replace("   ", "  "),
    );
    run(&format!("unbook {}", &id[..6])).ok().says("gave back a:0,1");
    run(&format!("unbook {id}")).exits(2).says("there is no booking");
    assert_eq!(lab.locks(), ["GPU-a-0.bookings"]);
}

#[test]
fn of_overlapping_requests_at_once_one_wins_and_the_others_are_offered_the_next_slot() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    let race = |arguments: &str| {
        let racers: Vec<_> = (0..6).map(|_| lab.command(arguments).spawn().unwrap()).collect();
        racers.into_iter().map(Run::run).partition::<Vec<_>, _>(|ran| ran.code == Some(0))
    };
    let (won, lost) = race("book --gpus 2 --at 'in 30d' --for 8h");
    assert_eq!(won.len(), 1);
    lost.into_iter().for_each(|ran| drop(ran.exits(75).says("the next free slot is on a")));

    // With no time given, each gets the earliest that is left.
    assert_eq!(race("book --gpus 2 --for 1h").0.len(), 6);
    let all = lab.json("bookings")["bookings"].take();
    let all = all.as_array().unwrap();
    assert!(
        all.len() == 7
            && all.windows(2).all(|pair| pair[0]["ends_at"].as_str() <= pair[1]["starts_at"].as_str()),
        "{all:#?}"
    );
}

#[test]
fn anothers_job_starts_only_if_it_ends_first_and_else_when_the_booking_is_over() {
    let mut lab = Lab::with_one_gpu();
    let ahead = book_for_another(&lab, "--at 'in 2h' --for 1h");
    lab.run("submit --now -- true")
        .exits(75)
        .says("an idle one on a is booked by user2 in 2h, so only a job with a shorter --time fits");
    lab.run("submit --now --time 3h -- true").exits(75);
    lab.run("run --now --time 1h -- true").ok();
    lab.set("bookings.assumed_time = '1h'");
    lab.run("run --now -- true").ok();

    let waits = lab.submit("--time 3h", "true");
    eventually("it says why", || lab.show(&waits)["reason"].to_string().contains("booked by user2"));
    lab.run(&format!("unbook {}", ahead["booking_id"].as_str().unwrap())).ok();
    lab.await_status(&waits, "completed");

    let now = book_for_another(&lab, "--at now --for 3s");
    let id = lab.submit("--time 1m", "true");
    lab.await_status(&id, "completed");
    assert!(lab.show(&id)["started_at"].as_str() >= now["ends_at"].as_str());
}

#[test]
fn the_host_refuses_a_card_that_was_booked_after_the_look() {
    use crate::harness::faults::{Fate, Faults, Step};
    let lab = Lab::with_one_gpu();
    book_for_another(&lab, "--at now --for 1h");
    let (list, aside) = (lab.path("pool/locks/GPU-a-0.bookings"), lab.path("aside"));
    std::fs::rename(&list, &aside).unwrap();
    let put_back = move |_: &Step| {
        let _ = std::fs::rename(&aside, &list);
        Fate::Go
    };
    let _faults = Faults::serve(&lab, &["fork"], put_back);
    lab.run("submit --now -- true").exits(75).says("booked by user2 for another 60m");
    lab.run("gpus").ok().prints("booked").prints("user2(0)");
}

#[test]
fn its_users_jobs_prefer_a_booked_card_and_nothing_is_ended_for_it() {
    let lab = Lab::new(&[("big", &[80]), ("small", &[24, 24])]);
    lab.run("book --host small --gpu-ids 1 --at now --for 1h").ok();
    assert_eq!(place(&lab.show(&lab.hold(""))), "small:1");
    lab.occupy("big", 0);
    lab.run("book --host big --at now --for 1h")
        .ok()
        .says("GPU 0 is in use outside gpudibs, by outsider, which may go on into the booking");
}

#[test]
fn the_owner_caps_length_and_number_and_lets_an_unused_booking_lapse() {
    let mut lab = Lab::new(&[("a", &[24, 24]), ("b", &[24])]);
    lab.set("bookings = {max_length = '8h', per_user = 2}");
    lab.run("book --for 9h").exits(2).says("above the pool's limit of 8h");
    lab.run("book --for 1h --gpus 3").exits(2).says("no host has 3 suitable GPUs");
    lab.run("book --for 1h --share 30").exits(2).says("too small");
    lab.run("book --for 1h --at '2020-01-01 09:00'").exits(2).says("is in the past");
    lab.run("book --for 1h --at '01/02/2099 09:00'").exits(2).says("not a clear time");
    let used = lab.json("book --host a --gpus 2 --for 1h");
    let job = lab.hold("--host a");
    lab.run("book --host b --for 1h").ok();
    lab.run("book --for 1h").exits(2).says("the pool allows 2 bookings per user");

    lab.set("bookings.lapse_after = '1s'");
    eventually("one has lapsed", || lab.json("bookings")["bookings"] == json!([used]));
    lab.hold("--host b");
    lab.crash(&job);
    assert_eq!(lab.json("bookings")["bookings"], json!([used]));
    lab.run("clean-locks").ok();
    assert!(lab.locks().contains(&"GPU-a-0.used".into()));
    eventually("it lapses in its turn", || lab.json("bookings")["bookings"] == json!([]));
}

#[test]
fn booked_shares_go_together_while_they_fit_and_keep_their_room() {
    let lab = Lab::with_one_gpu();
    (0..2).for_each(|_| drop(book_for_another(&lab, "--share 10 --at now --for 1h")));
    lab.run("book --share 10 --at now --for 1h").exits(75);
    lab.run("book --at now --for 1h").exits(75);
    lab.run("submit --now --share 4 -- true").exits(75).says("3 GB left");
    lab.run("submit --now -- true").exits(75).says("booked by user2");
    lab.run("run --now --share 3 -- true").ok();
}

#[test]
fn a_booking_that_a_crash_left_on_only_some_cards_does_not_count_and_a_damaged_list_holds_its_card() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    book_for_another(&lab, "--gpus 2 --at now --for 1h");
    std::fs::remove_file(lab.path("pool/locks/GPU-a-1.bookings")).unwrap();
    assert_eq!(lab.json("bookings")["bookings"], json!([]));
    lab.run("run --now --gpus 2 -- true").ok();
    assert_eq!(lab.locks(), [""; 0]);

    lab.write("pool/locks/GPU-a-1.bookings", r#"{"version": 2}"#);
    lab.run("submit --now --gpus 2 -- true").exits(75).says("from a later release");
    lab.run("clean-locks").ok().prints("kept a lock");
    lab.run("clean-locks --force a").ok();
    lab.run("run --now --gpus 2 -- true").ok();
}

#[test]
fn a_job_starts_no_earlier_than_its_time() {
    let lab = Lab::with_one_gpu();
    let far = lab.run("submit --at 'in 2h' -- true").ok().says("queued: it starts no earlier than").stdout;
    let soon = lab.submit("--at 'in 2s'", "true");
    lab.await_status(&soon, "completed");
    let spec: Value = serde_json::from_str(&lab.file(&soon, "job.json")).unwrap();
    assert!(
        spec["not_before"].is_string()
            && lab.show(&soon)["started_at"].as_str() >= spec["not_before"].as_str()
    );
    assert_has(&lab.show(&far)["reason"], "in 1h59m");
    lab.run("submit --at yesterday -- true").exits(2).says("not a clear time");
}

#[test]
fn a_booking_that_reaches_its_host_late_does_not_begin_in_the_past() {
    let lab = Lab::with_one_gpu();
    lab.on_probe("[ -e ../late ] || { sleep 0.3; date -u +%FT%T.%6NZ >../late; }");
    let booking = lab.json("book --at 'in 100ms' --for 1h");
    assert!(booking["starts_at"].as_str().unwrap() > lab.read("late").as_str(), "{booking}");
    assert_eq!(lab.json("bookings")["bookings"][0]["starts_at"], booking["starts_at"]);
}
