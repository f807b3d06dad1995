//! `shell`, in a real terminal.

use nix::sys::signal::Signal;

use crate::harness::*;

fn open_shell(terminal: &Terminal, options: &str) {
    terminal.enter(&format!("clear; was=$(stty -g); gpudibs shell {options}; echo left with $?; [ $was = $(stty -g) ] && echo re''stored"));
}

#[test]
fn over_ssh_it_waits_its_turn_and_is_a_real_terminal_in_the_same_folder_and_environment() {
    let lab = Lab::new(&[("a", &[24, 24])]).over_ssh("");
    lab.write(
        "home/.bashrc",
        "export CUDA_VISIBLE_DEVICES=7 COLOUR=red; alias greet='echo hello from bashrc'",
    );
    lab.hold("--gpus 2");
    let terminal = lab.terminal(90, 30);
    terminal.enter("export COLOUR=blue");
    open_shell(&terminal, "--gpu-ids 1");
    terminal.shows("queued: no host has a free GPU");
    lab.open_gate();
    terminal.shows("[gpu 1]");
    assert_eq!(lab.locks(), ["GPU-a-1.lock"]);

    terminal.enter("greet; echo $COLOUR $CUDA_VISIBLE_DEVICES $PWD $(stty size)");
    assert_has(terminal.shows(&format!("blue 1 {} 30 90", lab.path("work").display())), "hello from bashrc");
    terminal.tmux(["resize-window", "-x", "70", "-y", "25"]);
    terminal.enter("until [ $(tput cols) = 70 ]; do sleep 0.05; done; echo re''sized");
    terminal.shows("resized");
    terminal.enter("sh -c 'echo as''leep; exec sleep 1000'");
    terminal.shows("asleep");
    terminal.press("C-z");
    terminal.shows("Stopped");
    // bash does not exit while it takes a job for stopped, and its `wait` returns at once for such a job.
    terminal.enter("kill -KILL %1; while jobs %1 2>&-; do sleep 0.05; done; setsid sleep 1001; exit 3");
    assert_has(terminal.shows("restored"), "left with 3");
    assert_eq!((lab.locks(), &lab.show("shell")["exit_code"]), (vec![], &3.into()));
    assert!(lab.processes().iter().all(|(_, line)| !line.starts_with("sleep 100")));
    lab.run("retry shell").exits(2).says("needs a terminal");
}

#[test]
fn a_command_gets_the_terminal_and_its_ctrl_c() {
    let lab = Lab::with_one_gpu();
    lab.write("work/ask", "#!/bin/bash\ntrap 'echo caught' INT\nread -rp 'name? ' name </dev/tty; seq 9000; echo \"bye $name $1\"");
    let terminal = lab.terminal(80, 24);
    open_shell(&terminal, "-- ./ask '$x'");
    terminal.shows("name?");
    terminal.press("C-c");
    terminal.shows("caught");
    terminal.enter("é");
    let screen = terminal.shows("restored");
    ["9000\nbye é $x", "left with 0"].iter().for_each(|text| assert_has(&screen, text));
    // What is typed and shown may be secret, and logs are public.
    assert_eq!(lab.file(lab.show("ask")["job_id"].as_str().unwrap(), "stdout.log"), "");

    open_shell(&terminal, "-- no-such-program");
    assert_has(terminal.shows("left with 127"), "command not found");
    lab.run("shell").exits(125).says("needs a terminal");
}

#[test]
fn the_card_is_released_on_a_hang_up_a_kill_and_a_cancel() {
    let lab = Lab::with_one_gpu();
    let terminal = lab.terminal(80, 24);
    let open = || {
        terminal.enter("stty sane");
        open_shell(&terminal, "");
        terminal.until("a new prompt", |screen| screen.contains("[gpu 0]") && !screen.contains("left with"));
        lab.show("last")["job_id"].as_str().unwrap().to_owned()
    };
    lab.run(&format!("cancel {}", open())).ok();
    assert_has(terminal.shows("restored"), "cancelled by its user");

    let id = open();
    signal(terminal.pid_of("shell"), Signal::SIGKILL);
    assert_has(&lab.wait(&id)["reason"], "its terminal has hung up");

    let id = open();
    drop(terminal);
    assert!(lab.wait(&id)["finished"] == true && lab.locks().is_empty());
}

#[test]
fn a_shell_that_still_waits_goes_with_its_terminal() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    let terminal = lab.terminal(80, 24);
    open_shell(&terminal, "");
    terminal.shows("queued:");
    drop(terminal);
    assert_eq!(lab.wait("shell")["status"], "cancelled");
}
