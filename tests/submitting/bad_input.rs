//! Each mistake gets an error that names its cause, and leaves no lock.

use crate::harness::*;

#[test]
fn a_missing_pool() {
    let lab = Lab::with_one_gpu();
    lab.run("ls --pool /no/such/pool")
        .exits(2)
        .says("/no/such/pool is not a pool: there is no such folder")
        .says("hint: ");
    lab.run("submit --pool . -- true").exits(2).says("neither hosts.txt nor pool.toml");
    lab.run("run --pool . -- true").exits(125);
    assert!(lab.names_in("work").is_empty());
}

#[test]
fn a_bad_host_list() {
    let lab = Lab::with_one_gpu();
    for (list, cause) in [
        ("# none yet\n\n", "the pool has no hosts"),
        ("a\n-oProxyCommand=x\n", "hosts.txt, line 2: the host name `-oProxyCommand=x` starts with `-`"),
        ("gpu[1-1000000000]\n", "hosts.txt, line 1: `gpu[1-1000000000]` names more than 10000 hosts"),
    ] {
        lab.write("pool/hosts.txt", list);
        lab.run("submit -- true").exits(2).says(cause);
    }
    assert!(lab.names_in("pool/jobs").is_empty());
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    let cards = || lab.run("gpus --long").ok().stdout;
    let clean = cards();
    lab.write("pool/hosts.txt", "\u{feff}# ours\r\n\r\n  a \t\r\nb # new\r\na");
    lab.write(
        "pool/pool.toml",
        format!("\u{feff}\r\n{}", lab.read("pool/pool.toml").replace('\n', "  \r\n")),
    );
    assert_eq!(cards(), clean);
}

#[test]
fn broken_settings() {
    let mut lab = Lab::with_one_gpu();
    lab.set("select.max_utl = 5");
    lab.run("run -- true").ok().says("unknown key `select.max_utl`; did you mean `select.max_util`?");
    lab.write("pool/pool.toml", "[select]\nmax_util = 'high'\n");
    lab.run("submit -- true").exits(2).says("pool.toml, line 2: invalid type");
    lab.write("home/.config/gpudibs/config.toml", "\npool = 5\n");
    lab.command("ls").env_remove("GPUDIBS_POOL").run().exits(2).says("config.toml, line 2");
}

#[test]
fn a_wrong_call() {
    let lab = Lab::with_one_gpu();
    for (arguments, cause) in [
        ("--time 90 -- true", "90 is unclear: write 90s, 90m or 90h"),
        ("--time 12:00 -- true", "12:00 is unclear"),
        ("--time 0s -- true", "longer than zero"),
        ("--host aa -- true", "the pool has no host aa"),
        ("--exclude-host a -- true", "every host is disabled or excluded"),
        ("--gpus 2 --gpu-ids 0 -- true", "--gpu-ids names 1 card"),
        ("--min-free-mem-gb nan -- true", "gigabytes"),
        ("--workdir nowhere -- true", "work/nowhere: No such file"),
        ("--env UNSET -- true", "--env UNSET has no value"),
        ("--env CUDA_VISIBLE_DEVICES=1 -- true", "--gpu-ids"),
        ("--conda a --venv b -- true", "cannot be used with"),
        ("--cmd ' '", "the command is empty"),
        ("--cmd true -- true", "cannot be used with"),
        ("", "required"),
    ] {
        lab.run(&format!("submit {arguments}")).exits(2).says(cause);
        lab.run(&format!("run {arguments}")).exits(125).says(cause);
    }
    assert!(lab.names_in("pool/jobs").is_empty());
}

#[test]
fn a_workdir_outside_the_shared_roots() {
    let mut lab = Lab::with_one_gpu();
    lab.set(&format!("shared_roots = ['{}']", lab.path("work").display()));
    std::os::unix::fs::symlink("../home", lab.path("work/out")).unwrap();
    std::os::unix::fs::symlink("../work", lab.path("home/in")).unwrap();
    for workdir in ["/tmp", "../home", "out"] {
        lab.run(&format!("submit --workdir {workdir} -- true")).exits(2).says("shared_roots");
    }
    assert_eq!(
        lab.run("run --workdir ../home/in -- pwd").ok().stdout.trim(),
        lab.path("work").to_str().unwrap()
    );
}

#[test]
fn a_probe_that_misbehaves() {
    let mut lab = Lab::with_one_gpu();
    for (hook, cause) in [
        (
            "echo 'No devices'; exit",
            "the probe printed no valid report: expected value at line 1 column 1, in `No devices`",
        ),
        ("exit", "its output is empty"),
        ("yes", "the probe printed more than 4 MB"),
        ("yes >&2", "the probe printed more than 4 MB"),
        ("echo 'driver gone' >&2; exit 3", "the probe command failed: driver gone"),
    ] {
        lab.on_probe(hook);
        lab.run("submit -- true").exits(1).says(cause);
    }
    lab.set("probe.timeout = '300ms'");
    lab.on_probe("sleep 600 & sleep 600");
    lab.run("submit -- true").exits(1).says("the probe command timed out after 300ms");
    assert!(lab.locks().is_empty());
    lab.await_no_process();
}

#[test]
fn a_probe_that_fails_only_after_the_lock_leaves_none() {
    let lab = Lab::with_one_gpu();
    lab.on_probe("[ ! -e $LAB/pool/locks/GPU-a-0.lock ] || exit 1");
    lab.run("submit --now -- true").exits(1).says("the probe command failed");
    assert!(lab.locks().is_empty());
}

#[test]
fn a_damaged_job_is_reported_and_hides_no_other() {
    let lab = Lab::with_one_gpu();
    let [damaged, sound] = ["true", "true"].map(|text| {
        let id = lab.submit("", text);
        lab.wait(&id);
        id
    });
    lab.write(&format!("pool/jobs/{damaged}/job.json"), "{");
    lab.run("ls --all").ok().says("job.json is damaged").prints(&sound[sound.len() - 8..]);
}
