//! Making a pool, and checking one.

use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::harness::*;

/// So that `init` checks its hosts on this machine, the settings are there before it runs.
fn init(lab: &Lab, arguments: &str) -> Ran {
    lab.write("new/pool.toml", lab.read("pool/pool.toml"));
    lab.command(&format!("init ../new {arguments}")).env_remove("GPUDIBS_POOL").run()
}

fn modes(lab: &Lab) -> [u32; 6] {
    ["", "jobs", "users", "locks", "hosts", "hosts.txt"]
        .map(|name| lab.path("new").join(name).metadata().unwrap().mode() & 0o7777)
}

#[test]
fn init_makes_a_pool_checks_its_hosts_and_makes_it_the_users_own() {
    let lab = Lab::new(&[("gpu01", &[24, 24]), ("gpu02", &[48])]);
    init(&lab, "'gpu[01-03]'")
        .ok()
        .prints("2 × Simulated 24G")
        .prints("gpu03  fault")
        .says("export GPUDIBS_POOL=");
    assert_eq!(modes(&lab), [0o755, 0o1777, 0o1777, 0o777, 0o777, 0o644]);
    lab.command("run -- true").env_remove("GPUDIBS_POOL").run().ok().says("started on gpu02");
    assert_eq!(lab.names_in("new/jobs").len(), 1);
}

#[test]
fn with_a_group_the_pool_is_closed_to_others_and_a_second_init_keeps_that() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    init(&lab, &format!("a --group {}", nix::unistd::getgid())).ok();
    assert_eq!(init(&lab, "b a --json").ok().json()["hosts"], json!(["a", "b"]));
    assert_eq!(modes(&lab), [0o2750, 0o3770, 0o3770, 0o2770, 0o2770, 0o644]);
}

#[test]
fn hosts_come_from_a_file_or_from_an_ssh_config() {
    let lab = Lab::new(&[("a1", &[24])]);
    lab.write("work/names", "\u{feff}a[1-2] # ours\r\n\r\n");
    lab.write(
        "home/.ssh/config",
        "Include more/*\nHost gpu1 \"gpu2\" *.lab !old\n  User me\nhost=laptop\nHost gpu-forge\n  user git\n",
    );
    lab.write("home/.ssh/more/one", "Host gpu0\r\n");
    let hosts =
        init(&lab, "--json --hosts-file names --ssh-config --match 'gpu*'").ok().json()["hosts"].take();
    assert_eq!(hosts, json!(["a1", "a2", "gpu0", "gpu1", "gpu2"]));
}

#[test]
fn init_refuses_bad_input_before_it_makes_anything() {
    let lab = Lab::with_one_gpu();
    lab.write("work/empty", "# nothing\n");
    for (arguments, cause) in [
        ("-- -oProxyCommand=x", "starts with `-`"),
        ("'gpu[1-1000000000]'", "more than 10000 hosts"),
        ("--hosts-file empty", "found no host in empty"),
        ("--hosts-file missing", "cannot read missing"),
        ("a --group no-such-group", "there is no group"),
    ] {
        lab.run(&format!("init ../new {arguments}")).exits(2).says(cause);
    }
    assert!(!lab.path("new").exists());
    lab.run("init . a").exits(2).says("holds other files");
}

#[test]
fn doctor_runs_every_check_and_gives_a_fix_for_each_problem() {
    let lab = Lab::new(&[("a", &[24, 24]), ("b", &[24])]);
    let report = lab.json("doctor");
    let checks = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|check| check["host"] == "a")
        .map(|check| check["check"].as_str().unwrap());
    assert_eq!(
        checks.collect::<Vec<_>>(),
        ["ssh", "helper", "file system", "driver", "clock", "logout", "network"]
    );
    lab.change_gpu("a", 1, json!({"fault": "the GPU is lost"}));
    lab.write("gpus/b.json", "rubbish");
    lab.make_folder("pool/locks", 0o1777);
    let table = lab.run("doctor").stdout;
    let rows_of = |host| table.lines().filter(move |line| line.split_whitespace().take(2).eq([host, "ok"]));
    assert_eq!([rows_of("a").count(), rows_of("b").count()], [1, 0], "{table}");
    lab.run("doctor")
        .exits(1)
        .prints("exclude_gpus = [1]")
        .prints("the probe printed no valid report")
        .prints("with this mode on locks/")
        .prints("1 fault");
}

#[test]
fn doctor_shows_what_has_gone_wrong_in_a_runner() {
    let lab = Lab::with_one_gpu();
    lab.occupy("a", 0);
    // A runner's probes fail, and those for a command do not.
    lab.on_probe(
        "! tr '\\0' ' ' </proc/$PPID/cmdline | grep -q ' runner' || { echo the fan is stuck >&2; exit 1; }",
    );
    lab.queue("waits", "");
    crate::harness::eventually("the error is shown", || {
        lab.run("doctor").ok().stdout.contains("the fan is stuck")
    });
    lab.run("--pool ../pool doctor").prints("runner: cannot probe the GPUs").prints("has the whole log");
}
