//! A job that has waited still gets the best cards, and reserves them where it will fit soonest.

use serde_json::Value;

use crate::harness::*;

/// The hosts whose runners show a reservation.
fn reserving_hosts(lab: &Lab) -> Vec<String> {
    let reserves = |name: &String| {
        let status: Value =
            serde_json::from_str(&lab.read(&lab.mine(&format!("runners/{name}")))).unwrap_or_default();
        status["keeps"].is_array()
    };
    lab.names_in(&lab.mine("runners"))
        .into_iter()
        .filter(reserves)
        .map(|name| name[..name.find('+').unwrap()].into())
        .collect()
}

fn end_runner_of_large(lab: &Lab) {
    eventually("both runners are up", || {
        lab.runners().len() == 2 && lab.processes().iter().all(|(_, line)| !line.contains(" reconcile "))
    });
    let status: Value =
        serde_json::from_str(&lab.shell("cat ../pool/users/*/runners/large+*").stdout).unwrap();
    end_process(status["process"]["pid"].as_i64().unwrap() as i32);
}

#[test]
fn a_job_that_has_waited_goes_by_the_tiers_and_by_its_strategy() {
    let lab = Lab::new(&[("small", &[11]), ("large", &[80])]);
    lab.run("gpus").ok();
    // This one keeps both runners there.
    lab.queue("later", "--at +1h");
    eventually("both runners have probed", || {
        lab.shell("grep -l GPU- ../pool/users/*/runners/* | wc -l").stdout == "2\n"
    });
    for (options, host) in [("", "large"), ("--strategy fit", "small")].repeat(5) {
        let id = lab.queue("job", &format!("--hold {options}"));
        lab.run(&format!("release {id}")).ok();
        assert_eq!(lab.wait(&id)["host"], host, "{options}");
    }
}

#[test]
fn a_better_host_whose_runner_is_dead_only_delays_a_job() {
    let lab = Lab::new(&[("small", &[11]), ("large", &[80])]);
    lab.run("gpus").ok();
    let first = lab.hold("--gpus 0");
    let id = lab.queue("job", &format!("--after-ok {first}"));
    end_runner_of_large(&lab);
    lab.open_gate();
    lab.await_status(&id, "completed");
    assert_eq!(lab.show(&id)["host"], "small");
}

#[test]
fn a_reservation_moves_to_the_host_where_the_job_fits_soonest() {
    let lab = Lab::new(&[("long", &[24; 4]), ("short", &[24; 4])]);
    lab.submit("--host long --time 7d", "exec sleep 3600");
    (0..4).for_each(|index| lab.occupy("short", index));
    let large = lab.queue("large", "--gpus 4");
    eventually("it reserves where it can", || reserving_hosts(&lab) == ["long"]);

    lab.submit("--host short --gpu-ids 0 --allow-proc --time 10m", AWAIT_GATE);
    (0..4).for_each(|index| {
        lab.change_gpu("short", index, serde_json::json!({"process_count": 0, "processes": []}))
    });
    eventually("the reservation has moved", || reserving_hosts(&lab) == ["short"]);
    assert_eq!(lab.json("run --now -- true")["host"], "long");
    lab.open_gate();
    assert_eq!(lab.wait(&large)["host"], "short");
}

#[test]
fn no_later_job_passes_one_that_is_left_to_a_better_host() {
    let lab = Lab::new(&[("small", &[11]), ("large", &[80])]);
    lab.run("gpus").ok();
    let first = lab.hold("--gpus 0");
    for name in ["one", "two", "three"] {
        lab.queue(name, &format!("--after-ok {first}"));
    }
    end_runner_of_large(&lab);
    lab.open_gate();
    assert_eq!(lab.await_ran(3), "one two three");
}
