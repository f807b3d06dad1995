//! Which GPU a job gets, and what the user is told when it gets none.

use serde_json::json;

use crate::harness::*;

fn mixed_lab() -> Lab {
    Lab::new(&[("many", &[24, 24, 24, 24]), ("big", &[48, 80]), ("small", &[12, 12, 12]), ("one", &[24])])
}

#[test]
fn filters_and_strategies_choose_alike_in_a_dry_run_and_a_launch() {
    let lab = mixed_lab();
    for (options, expected) in [
        ("", "big:0"),
        ("--strategy fit", "small:0"),
        ("--strategy fit --min-free-mem-gb 50", "big:1"),
        ("--strategy pack", "one:0"),
        ("--strategy spread", "many:0"),
        ("--gpus 3", "many:0,1,2"),
        ("--host small,one", "one:0"),
        ("--exclude-host big,many --exclude-host one", "small:0"),
        ("--gpu-model 80g", "big:1"),
        ("--gpu-ids 1,3", "many:1,3"),
    ] {
        assert_eq!(place(&lab.json(&format!("submit --dry-run {options} -- true"))), expected, "{options}");
        assert_eq!(place(&lab.json(&format!("run {options} -- true"))), expected, "{options}");
    }
}

#[test]
fn a_dry_run_gives_reasons_and_leaves_nothing() {
    let lab = mixed_lab();
    lab.occupy("big", 0);
    lab.run("submit --dry-run -- true")
        .ok()
        .prints("would start on big, GPU 1")
        .prints("1 of 2 free: GPU 0 in use outside gpudibs, by outsider");
    assert!(lab.locks().is_empty() && lab.names_in("pool/jobs").is_empty());
}

#[test]
fn a_host_that_could_not_win_is_not_waited_for() {
    let mut lab = mixed_lab();
    lab.set("probe.timeout = '1h'");
    lab.run("gpus").ok();
    lab.on_probe(&format!("[ $GPUDIBS_HOST = big ] || {AWAIT_GATE}"));
    let id = lab.submit("", "true");
    assert_eq!(lab.wait(&id)["host"], "big");
    assert!(!lab.read("pool/hosts/last-seen.json").contains("silent"));
}

#[test]
fn wrong_hints_cost_no_job() {
    let lab = Lab::new(&[("a", &[80]), ("b", &[4])]);
    lab.run("gpus").ok();
    lab.occupy("a", 0);
    lab.change_gpu("b", 0, json!({"memory_total_mb": 24000, "memory_free_mb": 24000}));
    assert_eq!(place(&lab.json("run --now -- true")), "b:0");
    lab.write("pool/hosts/last-seen.json", "rubbish");
    assert_eq!(place(&lab.json("run --now -- true")), "b:0");
    std::fs::remove_dir_all(lab.path("pool/hosts")).unwrap();
    assert_eq!(place(&lab.json("run --now -- true")), "b:0");
}

#[test]
fn now_exits_with_75_and_a_reason_for_each_host() {
    let mut lab = Lab::new(&[
        ("a", &[24, 24, 24]),
        ("b", &[24, 24]),
        ("c", &[24, 24]),
        ("d", &[24, 24]),
        ("e", &[24, 24]),
    ]);
    lab.set("[[hosts]]\nname = 'd'\nenabled = false\nnote = 'fan broken'\n[[hosts]]\nname = 'e'\nexclude_gpus = [0]");
    let holder = lab.hold("--host a --gpus 2");
    lab.occupy("b", 0);
    lab.occupy("b", 1);
    lab.change_gpu("c", 0, json!({"fault": "the GPU is lost"}));
    lab.change_gpu("c", 1, json!({"utilization_gpu": 100}));
    let me = gpudibs_pool::account::my_name();
    let ran = lab.run("submit --now --gpus 2 -- true").exits(75).says("error: no host has 2 free GPUs");
    let ran = ran
        .says(&format!("  a  1 of 3 free: GPUs 0,1 running {me}'s job {}\n", &holder[holder.len() - 8..]))
        .says("  b  0 of 2 free: in use outside gpudibs, by outsider\n")
        .says("  c  0 of 2 free: GPU 0 fault: the GPU is lost; GPU 1 wedged")
        .says("  d  disabled: fan broken\n")
        .says("  e  1 of 2 free: GPU 0 excluded in pool.toml\n");
    assert_eq!((ran.stdout.as_str(), lab.locks().len()), ("", 2));
    assert_eq!(
        (&lab.json("ls")["counts"]["cancelled"], &lab.show("last")["job_id"]),
        (&json!(1), &json!(holder))
    );
    lab.run("retry --status cancelled").ok().says("no job to retry");
}

#[test]
fn what_no_host_could_ever_meet_exits_with_2() {
    let lab = mixed_lab();
    for (options, cause) in [
        ("--gpus 5", "5 suitable GPUs"),
        ("--gpu-model H100", "another model"),
        ("--min-free-mem-gb 100", "too small"),
        ("--gpu-ids 7", "has no GPU 7"),
    ] {
        lab.run(&format!("submit {options} -- true")).exits(2).says("no host could ever").says(cause);
    }
}

#[test]
fn allow_proc_and_max_util_widen_what_is_free() {
    let lab = Lab::with_one_gpu();
    lab.occupy("a", 0);
    lab.change_gpu("a", 0, json!({"utilization_gpu": 40, "memory_used_mb": 4000}));
    lab.run("run --now --allow-proc -- true").exits(75).says("at 40 % load, above 10 %");
    lab.run("run --now --allow-proc --max-util 50 -- true").ok();
}

#[test]
fn the_default_minimum_is_waived_only_in_a_pool_of_small_cards() {
    Lab::new(&[("a", &[4]), ("b", &[6])]).run("run -- true").ok();
    let lab = Lab::new(&[("a", &[4]), ("b", &[24])]);
    lab.occupy("b", 0);
    lab.run("submit --now -- true").exits(75).says("too small");
}

#[test]
fn a_lingering_load_does_not_delay_the_next_job() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("");
    lab.change_gpu("a", 0, json!({"utilization_gpu": 100}));
    // Each probe makes the release look as if it had only just happened, however slow this machine is.
    lab.on_probe("touch -c $LAB/pool/hosts/GPU-a-0.lock.released");
    lab.open_gate();
    lab.wait(&id);
    lab.run("run --now -- true").ok();
    lab.on_probe("");
    eventually("the load counts again", || {
        lab.run("submit --dry-run --now -- true").stderr.contains("wedged")
    });
}

#[test]
fn a_job_without_a_gpu_sees_none_needs_no_probe_and_takes_a_core() {
    let lab = Lab::with_one_gpu();
    lab.on_probe("exit 1");
    lab.run("run --gpus 0 --cmd 'echo \"[${CUDA_VISIBLE_DEVICES-unset}] $GPUDIBS_GPU_COUNT\"'")
        .ok()
        .prints("[] 0");
    for _ in 0..std::thread::available_parallelism().unwrap().get() {
        lab.hold("--gpus 0");
    }
    lab.run("submit --now --gpus 0 -- true").exits(75).says("no host has a free core");
    assert_eq!(lab.json("locks"), json!({"locks": []}));
}

#[test]
fn beside_an_unreadable_card_the_job_is_given_uuids() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    lab.change_gpu("a", 0, json!({"memory_total_mb": null, "fault": "the GPU is lost"}));
    assert_eq!(lab.run("run -- printenv CUDA_VISIBLE_DEVICES").ok().stdout, "GPU-a-1\n");
}

#[test]
fn two_names_for_one_machine_cannot_double_book() {
    let lab = Lab::new(&[("a", &[24]), ("alias", &[24])]);
    lab.change_gpu("alias", 0, json!({"uuid": "GPU-a-0"}));
    lab.hold("--host a");
    lab.run("submit --now -- true").exits(75);
    lab.run("doctor").ok().prints("it has the same GPUs as a");
}

#[test]
fn deepspeed_flags_that_ignore_the_choice_get_a_warning() {
    Lab::with_one_gpu()
        .run("submit --dry-run -- deepspeed --num_gpus 2 train.py")
        .ok()
        .says("deepspeed ignores CUDA_VISIBLE_DEVICES");
}
