//! The ranking by history, and the external allocator.

use gpudibs_policy::{Card, Gpu, HostView};
use gpudibs_pool::load_history::Day;
use gpudibs_pool::{Pool, Timestamp};
use serde_json::{Value, json};

use crate::harness::*;

/// An hour in which those cards were in use outside gpudibs for a quarter of the time.
fn give_history(lab: &Lab, host: &str, cards: u32, bursty: &[u32]) {
    let (pool, now) = (Pool::open(&lab.path("pool")).unwrap(), Timestamp::now().minute());
    for minute in now - 62..now - 2 {
        let card = |index| {
            let load = if bursty.contains(&index) && minute % 4 == 0 { 80 } else { 0 };
            let gpu =
                Gpu { uuid: format!("GPU-{host}-{index}"), utilization_gpu: Some(load), ..Gpu::default() };
            Card { gpu, ..Card::default() }
        };
        let view = HostView { cards: (0..cards).map(card).collect(), ..HostView::default() };
        let mut day = Day::read(&pool, host, minute);
        day.add(minute, &view);
        day.write(&pool, host).unwrap();
    }
}

#[test]
fn a_card_that_is_used_in_bursts_comes_last_on_any_host_and_advise_says_why() {
    let lab = Lab::new(&[("a", &[24, 24]), ("b", &[24, 24])]);
    give_history(&lab, "a", 2, &[0, 1]);
    give_history(&lab, "b", 2, &[0]);
    lab.occupy("a", 1);
    let cards = lab.json("advise")["gpus"].take();
    let row =
        |at: usize, fields: &[&str]| fields.iter().map(|field| cards[at][field].clone()).collect::<Value>();
    assert_eq!(
        row(0, &["uuid", "rank", "chosen", "score", "predicted_load"]),
        json!(["GPU-b-1", 1, true, 100, 0])
    );
    assert_eq!(
        row(3, &["uuid", "rank", "reason"]),
        json!(["GPU-a-1", null, "in use outside gpudibs, by outsider"])
    );
    assert_eq!(row(1, &["chosen", "recent_average", "busy_fraction"]), json!([false, 20, 0.25]));
    lab.run("advise").ok().prints("PREDICTED").prints("1*  b:1");
    lab.run("advise --gpus 3").exits(2);
    assert_eq!(lab.names_in("pool/jobs"), [""; 0]);

    assert_eq!(place(&lab.show(&lab.hold(""))), "b:1");
    // A runner follows it too.
    lab.open_gate();
    assert_eq!(place(&lab.wait(&lab.submit("--host b --at 'in 1s' --after-any last", "true"))), "b:1");
}

fn with_allocator(script: &str, settings: &str) -> Lab {
    let mut lab = Lab::new(&[("a", &[48, 48]), ("b", &[24, 24])]);
    lab.write("pool/allocator", format!("#!/bin/sh\ncd {}\n{script}", lab.root().display()));
    lab.set(&format!("allocator = {{command = ['./allocator'], {settings}}}"));
    lab.occupy("b", 1);
    lab
}

const REVERSED: &str =
    r#"echo '{"order": ["GPU-b-0", "GPU-a-1", "GPU-a-0"], "reason": "b is \u001b[1mcooler"}'"#;

#[test]
fn an_allocator_reorders_the_safe_cards_by_its_weight_and_learns_nothing_secret() {
    let mut lab = with_allocator(&format!("cat >question; env >environment; {REVERSED}"), "timeout = '60s'");
    lab.run("gpus").ok();
    lab.run("book --host b --gpu-ids 1 --at 'in 9d' --for 1h").ok();
    let id = lab.command("submit --time 1h -- true secret").env("TOKEN", "secret").run().ok().stdout;
    assert_eq!(place(&lab.wait(&id)), "b:0");
    assert_has(lab.file(id.trim(), "launcher.out"), "the allocator has ordered the cards: b is [1mcooler");
    assert!(!lab.read("question").contains("secret") && !lab.read("environment").contains("secret"));
    let question: Value = serde_json::from_str(&lab.read("question")).unwrap();
    assert_eq!((&question["version"], &question["request"]["time_limit_seconds"]), (&json!(1), &json!(3600)));
    assert_eq!(
        (&question["candidates"][0]["advice"]["score"], &question["bookings"][0]["host"]),
        (&json!(100), &json!("b"))
    );

    lab.set("allocator.weight = 0.4");
    assert_eq!(place(&lab.json("submit --dry-run -- true")), "a:0");
}

#[test]
fn whatever_an_allocator_does_wrong_it_is_killed_and_the_built_in_order_stands() {
    let long =
        format!(r#"echo '{{"order": ["GPU-b-0", "GPU-a-1", "GPU-a-0"], "reason": "{}"}}'"#, "é".repeat(501));
    for (script, why) in [
        (format!("{REVERSED}; echo no luck >&2; exit 3").as_str(), "no luck (exit status: 3)"),
        (&format!("{REVERSED}; sleep 1000"), "did not finish in 2s"),
        ("yes", "more than 64 KiB"),
        ("echo b", "not an order in JSON"),
        (r#"echo '{"order": ["GPU-b-1", "GPU-a-1", "GPU-a-0"]}'"#, "exactly once"),
        (r#"echo '{"order": ["GPU-b-0", "GPU-b-0", "GPU-a-1", "GPU-a-0"]}'"#, "exactly once"),
        (r#"echo '{"order": ["GPU-b-0"]}'"#, "exactly once"),
        (&long, "longer than 500 characters"),
    ] {
        let timeout = if why.contains("2s") { "" } else { "timeout = '60s'" };
        let lab = with_allocator(&format!("sleep 1000 >/dev/null 2>&1 & echo $! >child\n{script}"), timeout);
        let id = lab.run("submit -- true").ok().says("the built-in order stands").says(why).stdout;
        assert_eq!(place(&lab.wait(&id)), "a:0");
        assert_has(lab.file(id.trim(), "launcher.out"), why);
        eventually("its group is gone", || !is_alive(lab.await_file("child").parse().unwrap()));
    }
}

#[test]
fn the_example_allocator_works() {
    let lab =
        with_allocator(&format!("exec {}/examples/allocator", env!("CARGO_MANIFEST_DIR")), "timeout = '60s'");
    lab.change_gpu("a", 0, json!({"temperature_c": 80}));
    lab.run("advise").ok().prints("1*  a:1").prints("cards below 60 C first");
}
