//! `gpus`, by snapshot.

use serde_json::{Value, json};

use crate::harness::*;

/// Hosts whose own load is simulated too.
fn lab_of(hosts: &[(&str, &[u64])]) -> Lab {
    let lab = Lab::new(hosts);
    for name in hosts.iter().map(|(name, _)| format!("gpus/{name}.json")) {
        let mut report: Value = serde_json::from_str(&lab.read(&name)).unwrap();
        report["machine"] =
            json!({"cores": 32, "cpu_load": 8, "memory_total_mb": 1000, "memory_used_mb": 600});
        lab.write(&name, report.to_string());
    }
    lab
}

fn run_on(lab: &Lab, host: &str, index: usize, user: &str) {
    let process = json!({"pid": 1, "user": user});
    lab.change_gpu(
        host,
        index,
        json!({"utilization_gpu": 97, "memory_used_mb": 20480, "temperature_c": 71, "processes": [process]}),
    );
}

#[test]
fn the_grid_tells_each_kind_of_card_and_host_apart_without_colour() {
    let hosts = [("gpu01", &[48; 4][..]), ("gpu02", &[80; 8]), ("gpu03", &[24; 2]), ("gpu04", &[24; 2])];
    let mut lab = lab_of(&[&hosts[..], &[("gpu05", &[24; 4]), ("gpu06", &[24]), ("gpu07", &[24])]].concat());
    lab.set("[[hosts]]\nname = 'gpu04'\nenabled = false\nnote = 'fan broken'\n[[hosts]]\nname = 'gpu05'\nexclude_gpus = [0]");
    [0, 1].into_iter().for_each(|index| run_on(&lab, "gpu01", index, "user1"));
    (0..6).for_each(|index| run_on(&lab, "gpu02", index, ["user2", "user3"][index / 4]));
    [0, 1].into_iter().for_each(|index| run_on(&lab, "gpu03", index, "user2"));
    lab.change_gpu("gpu02", 7, json!({"fault": "the GPU is lost"}));
    lab.write("gpus/gpu06.json", "");
    insta::assert_snapshot!("grid", lab.run("gpus").ok().stdout);
    insta::assert_snapshot!("wide", lab.command("gpus --host gpu02").env("COLUMNS", "140").run().ok().stdout);
    insta::assert_snapshot!("long", lab.run("gpus --long --host gpu01,gpu04,gpu06").ok().stdout);
    insta::assert_snapshot!("free", lab.run("gpus --free").ok().stdout);
    let free = lab.json("gpus --free")["hosts"].take();
    assert_eq!((free.as_array().unwrap().len(), &free[1]["gpus"][0]["index"]), (4, &json!(6)));
}

#[test]
fn a_hundred_hosts_and_sixteen_cards_fit_eighty_columns() {
    let names: Vec<String> = (1..=100).map(|number| format!("node{number:03}")).collect();
    let sizes = |name: &str| if name == "node001" { &[80; 16][..] } else { &[48; 4] };
    let lab = lab_of(&names.iter().map(|name| (name.as_str(), sizes(name))).collect::<Vec<_>>());
    (0..15).for_each(|index| {
        run_on(&lab, "node001", index, if index < 13 { "a-rather-long-name" } else { "user2" })
    });
    names[2..].iter().step_by(9).for_each(|name| (0..4).for_each(|index| run_on(&lab, name, index, "user1")));
    let grid = lab.run("gpus").ok().stdout;
    assert!(grid.lines().all(|line| line.chars().count() <= 80), "{grid}");
    let lines: Vec<&str> = grid.lines().collect();
    insta::assert_snapshot!("large", [&lines[..8], &["..."], &lines[103..]].concat().join("\n"));
}

#[test]
fn cached_asks_no_host_gives_the_age_and_knows_the_locks_of_now() {
    let lab = lab_of(&[("a", &[24, 24]), ("b", &[24])]);
    lab.run("gpus --cached").exits(1).says("no host has been probed yet");
    run_on(&lab, "a", 0, "user1");
    let id = lab.hold("--host a");
    eventually("the launch has kept its probe", || lab.run("gpus --cached").code == Some(0));
    let name = "pool/hosts/a.probe.json";
    let mut probe: Value = serde_json::from_str(&lab.read(name)).unwrap();
    probe["probed_at"] = json!(gpudibs_pool::Timestamp::now() - std::time::Duration::from_secs(7200));
    lab.write(name, probe.to_string());
    lab.on_probe("exit 1");

    let grid = lab.run("gpus --cached").ok().prints("AGE").prints(" 2h ").prints("not probed yet").stdout;
    assert!(grid.lines().all(|line| line.chars().count() <= 80), "{grid}");
    let cards = lab.json("gpus --cached")["hosts"][0]["gpus"].take();
    assert_eq!((&cards[0]["state"], &cards[1]["job_id"]), (&json!("outside"), &json!(id)));
    assert_eq!(cards[1]["utilization_gpu"], json!(null));
}
