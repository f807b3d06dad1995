//! Ending the job that was meant, and taking only a card that may be taken.

use std::process::Command;

use crate::gpus::nvml::{lab_with_driver, with_driver};
use crate::harness::*;

#[test]
fn cancel_does_not_guess() {
    let lab = Lab::new(&[("a", &[24; 2])]);
    let running = lab.hold("--name train");
    let hex = &running[running.len() - 8..];
    for refused in ["submit --gpus 9 -- true", "submit --no-such-option true"] {
        lab.run("run -- true").ok();
        lab.run("submit --dry-run --gpus 9 -- true").exits(2);
        lab.run("cancel last").ok();
        lab.run(refused).exits(2);
        lab.run("cancel last").exits(2).says("your last submit was refused");
    }
    lab.run("run --name train -- false").exits(1);
    lab.run("cancel train").exits(2).says("could mean 2 jobs");
    lab.run(&format!("cancel {}", &hex[..3])).exits(2).says("too short");
    lab.submit("--hold --name s --sweep n=1,2", "echo {n}");
    lab.run("cancel last").exits(2).says("use --batch s");
    assert_eq!(lab.show(&running)["status"], "running");
    lab.run(&format!("cancel {} batch:s", &hex[..7])).ok();
}

#[test]
fn a_misspelt_key_that_forbids_something_stops_starts_on_its_host() {
    for (table, keys, named) in [
        ("hosts", "enable = false\nexclude_gpu = [0]", "`enable` and `exclude_gpu`"),
        ("hosts", "disabled = true", "`disabled`"),
        ("host", "enabled = false", "`enabled`"),
    ] {
        let mut lab = Lab::with_one_gpu();
        lab.set(&format!("[[{table}]]\nname = 'a'\n{keys}"));
        let ran = lab.run("submit --now -- true");
        assert!(ran.stdout.is_empty() && ran.stderr.contains(&format!("pool.toml has {named}")), "{ran:?}");
    }
    let mut lab = Lab::with_one_gpu();
    lab.set("[[hosts]]\nname = 'a'\ncolour = 'red'");
    lab.run("run -- true").ok().says("unknown key");
}

/// A command on the personal pool of that user of the lab's one machine.
fn personally(lab: &Lab, user: &str, arguments: &str) -> Command {
    let mut command = with_driver(lab, lab.command(arguments), "");
    command.env_remove("GPUDIBS_POOL").env("XDG_STATE_HOME", lab.path(user));
    command
}

#[test]
fn a_card_goes_to_one_pool_of_its_machine_for_as_long_as_the_job_or_its_supervisor_lives() {
    let lab = lab_with_driver(&["-DIDLE_CARDS=1"]);
    let other = |arguments: &str| personally(&lab, "raj", arguments).run();
    let refused = || other("submit --now -- true").exits(75).says("another pool");
    let sharers = [(); 2].map(|()| lab.hold("--now --share 2"));
    refused();
    other("submit --now --share 2 -- true").exits(75);
    lab.run(&format!("cancel {}", sharers[0])).ok();
    end_process(lab.supervisor(&sharers[1]));
    refused();
    let waiting = other("submit -- true").ok().stdout;
    // A runner that took the card for free would try it again and again.
    let find = "grep -rl 'another pool' $LAB | grep -q /runners/";
    eventually("the runner knows", || lab.program("sh").args(["-c", find]).run().code == Some(0));
    lab.crash(&sharers[1]);
    other(&format!("wait {waiting}")).ok();
}

#[test]
fn on_a_personal_pool_an_inherited_mask_is_the_set_to_choose_from() {
    let lab = lab_with_driver(&["-DIDLE_CARDS=4"]);
    let run = |mask: &str, arguments: &str| {
        personally(&lab, "ana", arguments).env("CUDA_VISIBLE_DEVICES", mask).run()
    };
    assert_eq!(run("2,3", "run --gpus 2 -- printenv CUDA_VISIBLE_DEVICES").ok().stdout, "2,3\n");
    assert_eq!(run("GPU-nvml-1", "run -- printenv CUDA_VISIBLE_DEVICES").ok().stdout, "1\n");
    run("", "submit -- true").exits(2).says("allows 0 GPUs");
    run("2", "submit --gpu-ids 0 -- true").exits(2);
    run("2", &format!("run -- {GPUDIBS} submit --dry-run --gpus 3 -- true")).ok();
}
