//! `top`, in a real terminal.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn it_shows_cards_queue_and_log_and_its_keys_filter_cancel_and_retry() {
    let lab = Lab::new(&[("alpha", &[24]), ("beta", &[48])]);
    lab.occupy("beta", 0);
    lab.change_gpu("beta", 0, json!({"utilization_gpu": 100, "memory_used_mb": 900}));
    let text = format!(r"printf '\033]0;title\007epoch 1\repoch 2\n'; {AWAIT_GATE}");
    let (running, waiting) = (lab.submit("--name train", &text), lab.submit("--name later", "echo at last"));
    let terminal = lab.terminal(100, 24);
    terminal.enter("gpudibs top --interval 200ms");
    ["1 running, 1 queued", "█ !100%", "···", "outsider", "next in line"]
        .iter()
        .for_each(|text| drop(terminal.shows(text)));
    assert!(!terminal.shows("epoch 2").contains("title"));

    terminal.press("/ b e t Enter");
    terminal.until("only beta", |screen| screen.contains("filter: bet") && !screen.contains("alpha"));
    terminal.press("Escape");
    terminal.shows("log of train");
    terminal.press("c");
    terminal.shows("cancel train");
    terminal.press("n Down");
    terminal.shows("log of later");
    terminal.press("c y");
    lab.await_status(&waiting, "cancelled");
    assert_eq!(lab.file(&running, "status"), "running\n");

    terminal.shows("0 queued");
    terminal.press("r");
    terminal.shows("attempt 2");
    lab.open_gate();
    terminal.shows("at last");
    terminal.press("q");
    terminal.shows("outer>");
}

#[test]
fn over_ssh_a_refresh_opens_no_session_and_a_hung_host_freezes_nothing() {
    let lab = Lab::new(&[("alpha", &[24]), ("beta", &[24])]).over_ssh("LogLevel VERBOSE");
    lab.on_probe("echo $GPUDIBS_HOST >>probes; while [ -e $GPUDIBS_HOST.hangs ]; do sleep 0.05; done");
    let terminal = lab.terminal(80, 24);
    terminal.enter("gpudibs top --interval 100ms");
    terminal.shows("2 of 2 GPUs free");
    lab.write("gpus/beta.hangs", "");
    terminal.shows("no answer for");
    let beta = terminal
        .tmux(["capture-pane", "-p", "-e"])
        .lines()
        .find(|line| line.contains("beta"))
        .unwrap()
        .to_owned();
    assert!(beta.contains("\x1b[2m") && !beta.contains("\x1b[38"), "{beta:?}");
    lab.occupy("alpha", 0);
    terminal.shows("outsider");
    std::fs::remove_file(lab.path("gpus/beta.hangs")).unwrap();
    terminal.shows("1 of 2 GPUs free");
    assert!(lab.read("gpus/probes").matches("alpha").count() > 5);
    assert_eq!((lab.logins(), lab.read("ssh/log").matches("Starting session").count()), (2, 2));
}

#[test]
fn the_terminal_is_restored_on_any_exit() {
    let lab = Lab::with_one_gpu();
    let terminal = lab.terminal(80, 24);
    let ends =
        [None, Some(Signal::SIGTERM), Some(Signal::SIGINT), Some(Signal::SIGHUP), Some(Signal::SIGQUIT)];
    for (round, end) in ends.into_iter().enumerate() {
        terminal.enter(&format!(
            "clear; was=$(stty -g); gpudibs top; [ $was = $(stty -g) ] && echo restored $(({round}))"
        ));
        terminal.shows("1 of 1 GPU free");
        match end {
            Some(end) => signal(terminal.pid_of("top"), end),
            None => terminal.press("C-c"),
        }
        terminal.shows(&format!("restored {round}"));
        assert_eq!(terminal.tmux(["display", "-p", "#{alternate_on} #{cursor_flag}"]), "0 1\n");
    }
    // The lab fails the test if a closed window leaves it running.
    terminal.enter("gpudibs top");
    terminal.shows("1 of 1 GPU free");
}

#[test]
fn it_survives_any_size_and_needs_a_terminal() {
    let lab = Lab::new(&[("alpha", &[24; 16]), ("beta", &[24; 16])]);
    lab.hold("");
    lab.run("top").exits(2).says("needs a terminal");
    for (columns, rows) in [(8, 2), (30, 5), (80, 12), (300, 70)] {
        let terminal = lab.terminal(columns, rows);
        terminal.enter("gpudibs top; echo $? >../code");
        terminal.until("the keys", |screen| screen.contains("sel"));
        terminal.press("Tab Down PageDown Tab Down q");
        assert_eq!(lab.await_file("code"), "0");
        lab.write("code", "");
        drop(terminal);
        eventually("tmux is gone", || lab.processes().iter().all(|(_, line)| !line.starts_with("tmux")));
    }
}
