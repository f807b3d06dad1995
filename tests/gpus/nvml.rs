//! The built-in probe, against a stand-in NVML that these tests compile.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

pub const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// A card goes to one job on a machine, whatever the pool. So the tests with the stand-in's cards take turns.
pub struct LabWithDriver {
    lab: Lab,
    _turn: std::fs::File,
}

impl std::ops::Deref for LabWithDriver {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

/// A pool of this machine, with the stand-in library as its driver.
pub fn lab_with_driver(flags: &[&str]) -> LabWithDriver {
    let turn = std::fs::File::open(format!("{FIXTURES}/nvml.c")).unwrap();
    turn.lock().unwrap();
    let lab = Lab::new(&[("localhost", &[])]).without_probe_command();
    lab.program("cc")
        .args(["-shared", "-fPIC", "-Wall", "-Werror", "-o", "../gpus/libnvidia-ml.so.1"])
        .args(flags)
        .arg(format!("{FIXTURES}/nvml.c"))
        .run()
        .ok();
    LabWithDriver { lab, _turn: turn }
}

pub fn with_driver(lab: &Lab, mut command: Command, scene: &str) -> Command {
    command
        .env("LD_LIBRARY_PATH", lab.path("gpus"))
        .env("NVML_SCENE", scene)
        .env("PATH", format!("{FIXTURES}:{SYSTEM_PATH}"));
    command
}

fn probe(lab: &Lab, scene: &str) -> Ran {
    with_driver(lab, lab.program(HELPER), scene).arg("probe").run()
}

fn gpus(lab: &Lab, scene: &str) -> Value {
    probe(lab, scene).ok().json()["gpus"].take()
}

#[test]
fn nvml_gives_figures_and_processes_with_their_owner() {
    let lab = lab_with_driver(&[]);
    let mut gpus = gpus(&lab, "");
    assert!(gpus[0]["processes"][0]["pid"].take().is_u64());
    let busy = json!({"index": 0, "uuid": "GPU-nvml-0", "name": "Simulated A40", "memory_total_mb": 46068, "memory_used_mb": 900,
        "vendor": "nvidia", "compute_capability": "8.6", "cuda_version": "12.8",
        "memory_free_mb": 44668, "memory_reserved_mb": 500, "utilization_gpu": 97, "temperature_c": 71, "pci_path": "ffff:1a:00.0", "process_count": 1,
        "processes": [{"pid": null, "user": gpudibs_pool::account::my_name(), "memory_used_mb": 900}]});
    assert_eq!(gpus[0], busy);
    assert_eq!((&gpus[2]["process_count"], &gpus[2]["graphics_memory_mb"]), (&json!(0), &json!(2000)));
    let ran = with_driver(&lab, lab.command("run --gpus 2 -- printenv CUDA_VISIBLE_DEVICES"), "").run();
    assert_eq!(ran.ok().stdout, "1,2\n");
}

#[test]
fn a_failed_or_mig_card_is_shown_as_such_hides_no_neighbour_and_is_not_handed_out() {
    let lab = lab_with_driver(&[]);
    for (scene, reason, visible) in [
        ("lost", "fault: the GPU is lost", "GPU-nvml-2"),
        ("no-handle", "fault: the GPU is lost", "GPU-nvml-2"),
        ("mig", "in MIG mode", "GPU-nvml-2"),
        ("recovery", "fault: the driver asks for a reset or a reboot", "2"),
        ("remap", "fault: a memory row could not be remapped", "2"),
        ("prohibited", "fault: its compute mode is Prohibited", "2"),
    ] {
        let run = |arguments| with_driver(&lab, lab.command(arguments), scene).run().ok();
        assert_eq!(run("gpus --json").json()["hosts"][0]["gpus"][1]["reason"], reason);
        assert_eq!(run("run -- printenv CUDA_VISIBLE_DEVICES").stdout.trim(), visible, "{scene}");
    }
}

#[test]
fn a_chip_without_memory_figures_reports_the_machines() {
    use procfs::Current;
    assert_eq!(
        gpus(&lab_with_driver(&[]), "unified")[1]["memory_total_mb"],
        procfs::Meminfo::current().unwrap().mem_total >> 20
    );
}

#[test]
fn an_old_driver_and_an_early_535_are_read_through_nvidia_smi() {
    assert_eq!(gpus(&lab_with_driver(&["-DOLD_DRIVER"]), "")[0]["uuid"], "GPU-smi-0");
    assert_eq!(gpus(&lab_with_driver(&[]), "early-535")[0]["uuid"], "GPU-smi-0");
}

#[test]
fn a_version_mismatch_is_reported_as_that_and_not_remembered() {
    let lab = lab_with_driver(&[]);
    probe(&lab, "mismatch").exits(1).says("differ in version");
    with_driver(&lab, lab.command("submit -- true"), "mismatch").run().exits(1).says("differ in version");
    with_driver(&lab, lab.command("run -- true"), "").run().ok();
}

#[test]
fn a_hung_driver_is_reported_as_that_and_its_probe_is_ended() {
    let lab = lab_with_driver(&[]);
    lab.write("pool/pool.toml", "[probe]\ntimeout = '300ms'");
    with_driver(&lab, lab.command("submit -- true"), "hung").run().exits(1).says("the GPU driver is hung");
    lab.await_no_process();
    assert!(lab.locks().is_empty());
}

#[test]
fn a_launch_opens_the_driver_once_and_so_does_a_run_of_hand_offs() {
    let lab = lab_with_driver(&["-DIDLE_CARDS=1"]);
    let submit =
        |arguments: &str| lab.command(arguments).env("NVML_OPENINGS", lab.path("openings")).run().ok();
    let openings = || lab.read("openings").lines().count();
    submit(&format!("submit --cmd '{AWAIT_GATE}'"));
    assert_eq!(openings(), 1);
    submit("submit --sweep n=1..20 --cmd 'echo {n} >>$LAB/ran'");
    let before = openings();
    lab.open_gate();
    lab.await_ran(20);
    // The runner's first probe may come only now, and a pause of seconds closes the driver.
    assert!(openings() - before < 5, "{}", openings() - before);
}

#[test]
fn the_probe_before_a_start_is_a_fresh_one_from_the_open_driver() {
    let lab = lab_with_driver(&["-DIDLE_CARDS=1", "-DSCENE=\"taken-meanwhile\""]);
    lab.run("submit --now -- true").exits(75);
    assert_has(lab.file(&lab.names_in("pool/jobs")[0], "launcher.out"), "no longer free when probed again");
}

#[test]
fn each_mig_slice_is_a_gpu_with_its_own_lock_and_size() {
    let lab = lab_with_driver(&["-DIDLE_CARDS=2"]);
    let run = |arguments: &str| with_driver(&lab, lab.command(arguments), "slices").run();
    run("gpus").ok().prints("\n  1.0-1.2   free  9G   free 28G\n").prints("3 of 3 GPUs free");
    run("submit --gpus 2 -- true").exits(2).says("of which a job can use only one");
    let job = format!("--cmd 'echo $CUDA_VISIBLE_DEVICES >>../ran; {AWAIT_GATE}'");
    run(&format!("submit --now --gpu-ids 1 --min-free-mem-gb 20 {job}")).ok();
    lab.await_ran(1);
    run(&format!("submit --now --gpu-ids 1 {job}")).ok();
    assert_eq!(lab.await_ran(2), "MIG-nvml-2 MIG-nvml-0");
    assert_eq!(lab.locks(), ["MIG-nvml-0.lock", "MIG-nvml-2.lock"]);
    run("submit --now --gpu-ids 1 -- true").exits(75).says("GPU 1 in MIG mode");
}

#[test]
fn two_cards_are_those_on_nvlink_or_else_the_nearest_and_an_exclusive_one_is_not_shared() {
    let lab = lab_with_driver(&["-DIDLE_CARDS=4"]);
    let run = |scene, options: &str| {
        with_driver(&lab, lab.command(&format!("submit --dry-run {options} -- true")), scene).run()
    };
    run("nvlink", "--gpus 2").ok().prints("GPUs 1,3");
    run("nvswitch", "--gpus 2").ok().prints("GPUs 0,3");
    run("", "--gpus 2 --gpu-ids 0,2,3").ok().prints("GPUs 0,2");
    run("exclusive", "--share 2 --gpu-ids 1").exits(2).says("Exclusive_Process");
}

#[test]
fn load_that_passes_as_the_driver_opens_does_not_count_and_load_that_stays_does() {
    let lab = lab_with_driver(&["-DIDLE_CARDS=1"]);
    with_driver(&lab, lab.command("run --now -- true"), "waking").run().ok();
    assert_eq!(gpus(&lab, "wedged")[0]["utilization_gpu"], 97);
}
