//! `--vendor`, `--min-compute` and `--min-cuda`, on simulated cards.

use serde_json::json;

use crate::harness::*;

/// The AMD card is the largest, and so would be chosen first.
fn mixed() -> Lab {
    let lab = Lab::new(&[("old", &[48]), ("new", &[24]), ("red", &[192])]);
    lab.change_gpu("old", 0, json!({"compute_capability": "7.5", "cuda_version": "12.8"}));
    lab.change_gpu("new", 0, json!({"compute_capability": "8.9", "cuda_version": "12.2"}));
    lab.change_gpu("red", 0, json!({"vendor": "amd", "gfx_target": "gfx942"}));
    lab
}

fn host_for(lab: &Lab, options: &str) -> String {
    lab.json(&format!("submit --dry-run {options} -- true"))["host"].as_str().unwrap().into()
}

#[test]
fn a_job_gets_nvidia_unless_it_or_the_pool_names_another_vendor() {
    let mut lab = mixed();
    assert_eq!(
        ["", "--vendor AMD", "--vendor any --strategy pack --exclude-host old"].map(|it| host_for(&lab, it)),
        ["old", "red", "red"]
    );
    lab.run("submit --host red -- true").exits(2).says("only for --vendor amd");
    lab.run("submit --vendor intel -- true").exits(2).says("give nvidia, amd or any");
    lab.run("submit --vendor any --nodes 2 -- true").exits(2).says("all of one vendor");
    lab.set("hosts = [{name = 'old', enabled = false}, {name = 'new', enabled = false}]");
    lab.run("submit -- true").exits(2).says("only for --vendor amd");
    lab.set("hosts = []\nselect.vendor = 'amd'");
    assert_eq!(["", "--vendor nvidia"].map(|it| host_for(&lab, it)), ["red", "old"]);
}

#[test]
fn a_pool_without_nvidia_needs_no_option_even_for_its_first_sweep() {
    let lab = Lab::new(&[("a", &[64]), ("b", &[64])]);
    ["a", "b"].into_iter().for_each(|host| lab.change_gpu(host, 0, json!({"vendor": "amd"})));
    lab.run("submit --hold --name s --sweep n=1..5 --cmd 'echo $ROCR_VISIBLE_DEVICES >>$LAB/ran'").ok();
    lab.run("release --batch s").ok();
    assert_eq!(lab.await_ran(5), "0 0 0 0 0");
}

#[test]
fn a_waiting_job_leaves_the_other_vendors_free_card_alone() {
    let lab = mixed();
    let _ahead = [lab.hold(""), lab.hold("")];
    let waiting = lab.queue("nvidia", "");
    let passing = lab.queue("any", "--vendor any --hold");
    assert_has(lab.read(&lab.mine(&format!("tickets/{passing}"))), r#""version": 2"#);
    assert_has(lab.read(&lab.mine(&format!("tickets/{waiting}"))), r#""version": 1"#);
    lab.run(&format!("release {passing}")).ok();
    assert_eq!(lab.await_ran(1), "any");
    lab.run(&format!("update {waiting} --vendor amd")).ok();
    assert_eq!(lab.wait(&waiting)["host"], "red");
}

#[test]
fn cards_and_drivers_that_are_too_old_are_passed_over() {
    let lab = mixed();
    assert_eq!(
        ["--min-compute 8.0", "--min-cuda 12.4 --strategy fit"].map(|it| host_for(&lab, it)),
        ["new", "old"]
    );
    lab.write("work/gpudibs.toml", "min_compute = 8.0\nmin_cuda = 12.4");
    let refused = lab.run("submit -- true").exits(2).says("of compute capability 7.5, and 8.0 is needed");
    refused.says("with a driver for CUDA 12.2, and 12.4 is needed").says("--no-min-cuda");
    assert_eq!(host_for(&lab, "--vendor any"), "red");
    lab.run("submit --min-compute 86 -- true").exits(2).says("with its dot");
    lab.run("gpus --long").ok().prints("COMPUTE  CUDA").prints("8.9      12.2").prints("gfx942");
}

#[test]
fn a_waiting_job_keeps_its_vendor_when_hosts_come_and_go() {
    let lab = Lab::new(&[("a", &[64]), ("b", &[64])]);
    ["a", "b"].into_iter().for_each(|host| lab.change_gpu(host, 0, json!({"vendor": "amd"})));
    let held = lab.submit("--hold --host a", "echo $GPUDIBS_VENDOR >>$LAB/ran");
    lab.write("pool/hosts.txt", "a\nb\nunprobed");
    lab.run(&format!("release {held}")).ok();
    assert_eq!(lab.await_ran(1), "amd");
    lab.run("submit --host a -- true").exits(2).says("only for --vendor amd");
}

#[test]
fn no_mask_that_a_job_sets_itself_leads_it_to_other_cards() {
    let lab = Lab::new(&[("a", &[24; 3])]);
    lab.write("work/job", "#!/bin/sh\nsrun printenv CUDA_VISIBLE_DEVICES");
    assert_eq!(lab.run("run --gpu-ids 2 --env ROCR_VISIBLE_DEVICES=0 --script job").ok().stdout, "2\n");
    for options in ["--vendor amd -- env CUDA_VISIBLE_DEVICES=1", "-- env HIP_VISIBLE_DEVICES=1"] {
        lab.run(&format!("submit --gpu-ids 1 {options} true"))
            .exits(2)
            .says("other cards than those that are locked");
    }
}
