//! Launches through a real sshd.

use std::collections::BTreeSet;
use std::net::TcpListener;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;
use crate::reliability::races::{race, submit_up_to_the_claim};

fn lab() -> Lab {
    Lab::with_one_gpu().over_ssh("")
}

/// Nothing listens on port 1, and the listener accepts connections but never speaks.
fn lab_with_bad_hosts() -> (Lab, TcpListener) {
    let lab = Lab::new(&[("dead", &[80]), ("hung", &[80]), ("broken", &[80]), ("a", &[24])]).over_ssh("");
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    lab.configure_ssh(&format!("Host dead\nPort 1\nHost hung\nPort {}", mute.local_addr().unwrap().port()));
    lab.write("gpus/broken.json", "Segmentation fault");
    (lab, mute)
}

#[test]
fn a_second_command_reuses_the_first_ones_connection() {
    let lab = lab();
    lab.run("run -- true").ok();
    lab.run("run -- true").ok();
    // On a starved machine a bypass may log in too, but not on each of several tries.
    eventually("a submit needs no login", || {
        let before = lab.logins();
        lab.run("run -- true").ok();
        lab.logins() == before
    });
    assert_eq!(lab.names_in(&format!("pool/users/{}/bin", gpudibs_pool::account::my_name())).len(), 1);
}

#[test]
fn without_a_warm_connection_jobs_still_start_and_no_ssh_stays() {
    let mut lab = lab();
    let long = lab.path(&"x".repeat(90));
    std::fs::create_dir(&long).unwrap();
    lab.command("run -- true").env("GPUDIBS_SCRATCH", long).run().ok();
    lab.set("ssh.keep_warm = '0s'");
    lab.hold("");
    assert!(lab.masters().is_empty());
}

#[test]
fn every_login_shell_passes_odd_paths_and_arguments() {
    for shell in ["bash", "fish", "tcsh"] {
        // This hands the command to the shell exactly as sshd does for an account that has it.
        let lab =
            Lab::with_one_gpu().over_ssh(&format!("ForceCommand exec {shell} -c \"$SSH_ORIGINAL_COMMAND\""));
        let odd = r#"a\\b !x 'c' "d" $e"#;
        std::os::unix::fs::symlink("pool", lab.path(odd)).unwrap();
        let ran = lab.command("run --pool").arg(lab.path(odd)).args(["--", "printf", "%s", odd]).run().ok();
        assert_eq!(ran.stdout, odd, "{shell}");

        // The line by which a cancel does without the disk spares a later process of the same number.
        let id = lab.hold("");
        let claim: serde_json::Value = serde_json::from_str(&lab.file(&id, "claim.json")).unwrap();
        let holder: gpudibs_locks::Holder = serde_json::from_value(claim["holder"].clone()).unwrap();
        let mut bystander = lab.program("sleep").arg("600").spawn().unwrap();
        let mut earlier = holder.clone();
        earlier.supervisor = gpudibs_locks::ProcessId { pid: bystander.id() as i32, start_time: Some(1) };
        lab.program(shell)
            .args(["-c", &gpudibs_protocol::shell_lines::terminate_line(&[earlier, holder])])
            .run()
            .ok();
        lab.await_status(&id, "lost");
        assert!(bystander.try_wait().unwrap().is_none());
        bystander.kill().unwrap();
        bystander.wait().unwrap();
    }
}

#[test]
fn a_bashrc_that_prints_eats_input_and_holds_the_session_open_does_no_harm() {
    let lab = lab();
    let frame = r#"@gpudibs "Done""#;
    lab.write("home/.bashrc", format!("echo '{frame}'; echo noise >&2; printf 'no newline'\nread -t 0.3 -r _\n{AWAIT_GATE} &\necho >$LAB/sourced\n"));
    assert_eq!(lab.run("run -- echo hello").ok().stdout, "hello\n");
    assert_eq!(lab.read("sourced"), "\n");
}

#[test]
fn a_bashrc_that_hangs_is_reported_as_unreachable() {
    let mut lab = lab();
    lab.set("ssh.connect_timeout = '2s'");
    lab.write("home/.bashrc", AWAIT_GATE);
    // Whether the login itself fits in the time depends on the machine's load.
    eventually("the cause is named", || {
        lab.close_connections();
        lab.run("submit -- true").exits(1).says("unreachable").stderr.contains("the shell's start-up hangs")
    });
    assert!(lab.locks().is_empty());
}

#[test]
fn the_users_own_ssh_options_cannot_break_a_call() {
    let lab = lab();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    lab.configure_ssh(&format!(
        "RemoteCommand tmux attach\nRequestTTY force\nStdinNull yes\nSessionType none\nForkAfterAuthentication yes\n\
         LocalForward 127.0.0.1:{port} 127.0.0.1:1\nExitOnForwardFailure yes\nControlPath /no/such/socket"
    ));
    lab.run("run -- echo hello").ok().prints("hello");
}

#[test]
fn clean_env_starts_from_the_hosts_login() {
    let lab = lab();
    let seen = |options| {
        lab.command(&format!(
            "run {options} --cmd 'echo ${{FROM_THE_HOST-no}} ${{MINE-no}} ${{SSH_CONNECTION-no}}'"
        ))
        .env("MINE", "yes")
        .run()
        .ok()
        .stdout
    };
    assert_eq!((seen(""), seen("--clean-env")), ("no yes no\n".into(), "yes no no\n".into()));
}

#[test]
fn dead_hung_and_broken_hosts_do_not_stop_the_rest() {
    let (mut lab, _mute) = lab_with_bad_hosts();
    lab.set("ssh.connect_timeout = '1h'");
    assert_eq!(place(&lab.json("run -- true")), "a:0");
    assert_has(lab.read("pool/hosts/last-seen.json"), "silent");
    assert_eq!(place(&lab.json("run -- true")), "a:0");
}

#[test]
fn each_bad_host_is_reported_as_what_it_is_and_never_as_busy() {
    let (mut lab, _mute) = lab_with_bad_hosts();
    let ran = lab
        .run("submit --now --host dead,broken -- true")
        .exits(1)
        .says("dead    unreachable: connection refused")
        .says("broken  the probe printed no valid report");
    assert!(!ran.stderr.contains("free"));
    lab.occupy("a", 0);
    lab.run("submit --now --host dead,a -- true")
        .exits(75)
        .says("no host that answered has a free GPU")
        .says("dead  unreachable");
    lab.run("submit --gpus 2 --host dead,a -- true").exits(1);
    lab.set("ssh.connect_timeout = '1s'");
    assert_has(&lab.run("gpus --json --host hung").exits(1).json()["hosts"][0]["error"], "timed out");
    lab.run("doctor").exits(1).prints("`ssh dead true` must work without a prompt");
}

#[test]
fn a_failed_login_is_not_tried_again() {
    let lab = Lab::new(&[("locked", &[80]), ("a", &[24])]).over_ssh("LogLevel VERBOSE");
    let config = lab.read("ssh/defaults");
    lab.write(
        "ssh/config",
        config.replace("Host *", "Host locked").replace("ssh/user", "ssh/stranger")
            + &config.replace("Host *", "Host a"),
    );
    lab.run("gpus").ok().prints("login refused");
    lab.run("run -- true").ok();
    lab.run("run -- true").ok();
    assert_eq!(lab.read("ssh/log").matches("Failed publickey").count(), 1);
    lab.run("doctor").exits(1).prints("ssh-copy-id locked");
}

#[test]
fn strict_host_keys_refuse_an_unknown_host() {
    let mut lab = lab();
    lab.set("ssh.host_keys = 'strict'");
    lab.run("submit -- true").exits(1).says("its host key is unknown or has changed");
}

#[test]
fn a_frozen_connection_is_bypassed_and_not_used_again() {
    let lab = lab();
    lab.run("gpus").ok();
    let frozen = lab.masters()[0];
    signal(frozen, Signal::SIGSTOP);
    lab.run("run -- true").ok();
    lab.run("gpus").ok();
    assert!(lab.masters().iter().any(|&master| master != frozen));
}

#[test]
fn with_ssh_cut_in_mid_launch_the_job_runs_exactly_once() {
    for hosts in [&[("a", &[80][..])][..], &[("a", &[80][..]), ("b", &[24][..])]] {
        let lab = Lab::new(hosts).over_ssh("");
        lab.run("gpus").ok();
        let (submit, id) = submit_up_to_the_claim(&lab);
        let logins = lab.logins();
        lab.close_connections();
        eventually("the launcher has noticed", || lab.logins() > logins);
        lab.open_gate();
        assert_eq!(submit.run().ok().stdout.trim(), id);
        assert_eq!(lab.wait(&id)["status"], "completed");
        eventually("every supervisor is gone", || {
            lab.processes().iter().all(|(_, line)| !line.contains("supervise"))
        });
        assert_eq!((lab.read("ran"), lab.locks()), ("ran\n".into(), vec![]));
    }
}

#[test]
fn a_host_that_drops_out_in_mid_launch_loses_the_claim_to_the_next() {
    let lab = Lab::new(&[("a", &[80]), ("b", &[24])]).over_ssh("");
    lab.run("gpus").ok();
    let (submit, id) = submit_up_to_the_claim(&lab);
    lab.configure_ssh("Host a\nPort 1");
    lab.close_connections();
    submit.run().ok().says("started on b");
    lab.open_gate();
    eventually("every supervisor is gone", || {
        lab.processes().iter().all(|(_, line)| !line.contains("supervise"))
    });
    assert_eq!((lab.read("ran"), lab.locks(), &lab.show(&id)["host"]), ("ran\n".into(), vec![], &json!("b")));
}

#[test]
fn of_40_submits_through_one_stock_sshd_exactly_8_start() {
    let places = race(&Lab::new(&[("a", &[24; 8])]).over_ssh(""), 40, "");
    assert_eq!((places.len(), BTreeSet::from_iter(&places).len()), (8, 8));
}

#[test]
fn a_fan_out_through_one_sshd_reaches_every_host() {
    let names: Vec<String> = (0..20).map(|number| format!("h{number}")).collect();
    let lab = Lab::new(&names.iter().map(|name| (name.as_str(), &[24][..])).collect::<Vec<_>>())
        .over_ssh("MaxStartups 4");
    lab.run("gpus").ok().prints("20 of 20 GPUs free");
}

#[test]
fn an_unreachable_hosts_job_keeps_its_state_and_can_be_cancelled() {
    let mut lab = lab();
    let id = lab.hold("");
    lab.stop_sshd();
    let [_, supervisor] = lab.freeze(&id);
    eventually("its silence shows", || lab.show(&id)["reason"].to_string().contains("last sign of life"));
    assert_eq!(lab.show(&id)["status"], "running");
    lab.run(&format!("cancel {id}")).exits(1).says("the cancel is recorded").says("clean-locks --force a");
    signal(supervisor, Signal::SIGCONT);
    lab.await_status(&id, "cancelled");
}

#[test]
fn force_on_an_unreachable_host_gives_up_its_jobs_and_leaves_its_locks() {
    let mut lab = lab();
    let id = lab.hold("--retries 3");
    lab.stop_sshd();
    let [_, supervisor] = lab.freeze(&id);
    lab.run("clean-locks").exits(1);
    assert_eq!(lab.file(&id, "status"), "running\n");
    lab.run("clean-locks --force a").ok().prints("as lost").says("its locks were left");
    assert_eq!(lab.locks().len(), 1);
    signal(supervisor, Signal::SIGCONT);
    lab.await_no_process();
    assert_eq!((lab.file(&id, "status"), lab.locks()), ("lost\n".into(), vec![]));
    assert_eq!(lab.names_in("pool/jobs"), [id]);
}

#[test]
fn the_queue_drains_after_the_login_node_has_gone() {
    let mut lab = Lab::new(&[("a", &[24]), ("b", &[24])]).over_ssh("");
    lab.hold("--host a");
    lab.occupy("b", 0);
    let first = lab.queue("first", "");
    lab.queue("second", &format!("--after-ok {first}"));
    eventually("each host has a runner", || lab.names_in(&lab.mine("runners")).len() == 2);
    lab.stop_sshd();
    lab.change_gpu("b", 0, json!({"process_count": 0, "processes": []}));
    assert_eq!(lab.await_ran(2), "first second");
    lab.open_gate();
    lab.await_no_process();
}

#[test]
fn a_workdir_that_is_another_folder_on_the_host_is_refused() {
    let lab = lab();
    lab.run("submit --workdir /proc/self/cwd -- true")
        .exits(2)
        .says("no host sees the workdir")
        .says("is another folder");
    assert!(lab.locks().is_empty());
}

#[test]
fn a_hung_host_does_not_keep_runners_from_the_others() {
    let mut lab = Lab::new(&[("a", &[24]), ("b", &[24]), ("hung", &[24])]).over_ssh("");
    ["a", "b", "hung"].into_iter().for_each(|host| lab.occupy(host, 0));
    lab.run("gpus --host a,b").ok();
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    lab.configure_ssh(&format!("Host hung\nPort {}", mute.local_addr().unwrap().port()));
    lab.set("ssh.connect_timeout = '1h'");
    for _ in 0..2 {
        let id = lab.queue("job", "");
        eventually("both hosts have a runner", || lab.runners().len() == 2);
        lab.run(&format!("cancel {id}")).ok();
        eventually("they have left", || lab.runners().is_empty());
    }
}

#[test]
fn a_host_that_cannot_run_the_helper_says_why() {
    let lab = Lab::with_one_gpu().over_ssh("");
    lab.open_to_others();
    let changes: [(&[u8], &[u8], &str); 3] = [
        (b"GLIBC_2.17\0", b"GLIBC_9.99\0", "it needs glibc 9.99, and the host's is older"),
        (
            b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x03\0",
            b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x03\0\x0b",
            "built for another processor",
        ),
        (b"/ld-linux", b"/ld-other", "the host lacks its C library"),
    ];
    for (old, new, why) in changes {
        let mut helper = std::fs::read(HELPER).unwrap();
        let at = helper.windows(old.len()).position(|bytes| bytes == old).unwrap();
        helper[at..at + new.len()].copy_from_slice(new);
        lab.write("bin/gpudibs-remote", helper);
        lab.program(lab.path("bin/gpudibs")).args(["submit", "--", "true"]).run().exits(1).says(why);
    }
}

#[test]
fn the_users_own_strict_checking_of_host_keys_is_not_weakened() {
    let lab = lab();
    lab.configure_ssh("StrictHostKeyChecking yes");
    lab.run("submit -- true").exits(1).says("its host key is unknown or has changed");
    assert!(!lab.path("ssh/known_hosts").exists());
}

#[test]
fn a_master_that_the_user_has_open_is_used_where_no_new_login_would_work() {
    let lab = Lab::with_one_gpu().over_ssh("");
    lab.configure_ssh(&format!("ControlPath {}/ssh/own-%n", lab.root().display()));
    let mut master = lab
        .program("ssh")
        .args(["-F", "../ssh/config", "-o", "StrictHostKeyChecking=accept-new", "-MN", "a"])
        .spawn()
        .unwrap();
    eventually("the master is there", || lab.path("ssh/own-a").exists());
    lab.write("ssh/user.pub", "");
    lab.run("run -- true").ok();
    assert_eq!((lab.logins(), master.try_wait().unwrap()), (1, None));
    master.kill().and_then(|()| master.wait()).unwrap();
}

#[test]
fn an_unknown_key_of_a_jump_host_is_named_at_once_in_a_terminal_too() {
    let lab = Lab::with_one_gpu().over_ssh("");
    lab.configure_ssh("Host a\nProxyJump gateway");
    let in_terminal =
        lab.program("script").args(["-qec", &format!("{GPUDIBS} submit -- true"), "/dev/null"]).run();
    in_terminal.exits(1).prints("host key");
}
