//! `exec`, and a job's processes in `show`.

use nix::sys::signal::Signal;

use crate::harness::*;

/// A job whose main program is `sleep`, beside one in the background and a reader of its output.
fn start_sleeper(lab: &Lab, options: &str) -> String {
    let text = "sleep 601 & sh -c 'echo $$ >$LAB/scratch/main; exec sleep 600' | cat; :";
    let id = lab.submit(&format!("--setup 'export FROM_SETUP=yes' {options}"), text);
    lab.await_file("scratch/main");
    lab.await_status(&id, "running");
    id
}

fn runs(lab: &Lab, command: &str) -> bool {
    lab.processes().iter().any(|(_, line)| line.trim() == command)
}

on_all! {
    fn a_command_runs_in_the_jobs_place_and_what_it_starts_ends_with_the_job(lab) {
        let id = start_sleeper(&lab, "--gpus 2 --env SECRET=s3");
        let (job, main) = (lab.show(&id), lab.await_file("scratch/main"));
        let workdir = job["remote_workdir"].as_str().or(job["workdir"].as_str()).unwrap();
        let text = "echo $GPUDIBS_PID $CUDA_VISIBLE_DEVICES $SECRET $FROM_SETUP $(pwd -P) $(cat); echo bad >&2; exit 7";
        let ran = lab.shell(&format!("echo fed | gpudibs exec {id} --cmd '{text}'")).exits(7);
        assert_eq!((ran.stdout, ran.stderr), (format!("{main} 0,1 s3 yes {workdir} fed\n"), "bad\n".into()));

        let processes = lab.json(&format!("show --processes {id}"))["processes"].take();
        let found = processes.as_array().unwrap().iter().find(|process| process["main"] == true).unwrap();
        assert_eq!((found["pid"].to_string(), found["command"].as_str()), (main, Some("sleep 600")));
        assert!(!processes.to_string().contains("watchdog"), "{processes:#}");

        lab.run(&format!("exec {id} --cmd 'sleep 602 >/dev/null 2>&1 &'")).ok();
        let attached = lab.command(&format!("exec {id} -- sleep 603")).spawn().unwrap();
        eventually("both run", || runs(&lab, "sleep 602") && runs(&lab, "sleep 603"));
        lab.run(&format!("cancel {id}")).ok();
        attached.run().exits(125).says("cut off");
        assert!(!runs(&lab, "sleep 602") && !runs(&lab, "sleep 603"));
        lab.run(&format!("exec {id} -- true")).exits(125).says("is not running");
    }

    fn megabytes_of_any_bytes_pass_both_ways(lab) {
        let id = lab.hold("");
        lab.shell(&format!("head -c 3000000 /dev/urandom >in; gpudibs exec {id} -- cat <in >out; cmp in out")).ok();
    }
}

#[test]
fn over_ssh_show_draws_the_processes_and_does_not_wait_long_for_a_host() {
    let mut lab = Lab::with_one_gpu().over_ssh("");
    let id = start_sleeper(&lab, "");
    lab.run(&format!("show --processes {id}"))
        .ok()
        .prints(&format!("{}*", lab.await_file("scratch/main")))
        .prints("  sleep 601");
    assert!(lab.show(&id).get("processes").is_none());
    lab.stop_sshd();
    lab.run(&format!("show {id}")).ok().prints("running").says("its processes are not known");
}

#[test]
fn over_ssh_a_shell_has_a_terminal_and_the_jobs_cards() {
    let lab = Lab::new(&[("a", &[24, 24])]).over_ssh("");
    lab.write("home/.bashrc", "export CUDA_VISIBLE_DEVICES=7");
    let id = lab.hold("--gpu-ids 1 --env SHELL=/bin/bash");
    let terminal = lab.terminal(90, 30);
    terminal.enter(&format!("gpudibs exec {id}; echo left with $?"));
    terminal.shows("[gpu 1]");
    terminal.enter("sh -c 'echo as''leep; exec sleep 1000'");
    terminal.shows("asleep");
    terminal.press("C-c");
    terminal.enter("echo $CUDA_VISIBLE_DEVICES $(stty size); exit 4");
    assert_has(terminal.shows("left with 4"), "1 30 90");
    assert_eq!(lab.show(&id)["status"], "running");
}

#[test]
fn a_command_gets_the_jobs_variables_though_its_program_has_dropped_them() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit("--env MINE=kept", "exec env -i LAB=$LAB sleep 1000");
    eventually("the program runs", || runs(&lab, "sleep 1000"));
    lab.run(&format!("exec {id} -- printenv MINE CUDA_VISIBLE_DEVICES")).ok().prints("kept\n0\n");
    lab.run("cancel last").ok();
}

#[test]
fn an_interrupt_ends_the_command_and_leaves_the_job() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("");
    lab.run(&format!("exec {id} -- no-such-program")).exits(127).says("cannot run no-such-program");
    let attached = lab.command(&format!("exec {id} -- sleep 604")).spawn().unwrap();
    eventually("it runs", || runs(&lab, "sleep 604"));
    signal(attached.id() as i32, Signal::SIGINT);
    attached.run().exits(130);
    eventually("it has ended", || !runs(&lab, "sleep 604"));
    lab.open_gate();
    assert_eq!(lab.wait(&id)["status"], "completed");
}

#[test]
fn each_node_of_a_job_is_reached_and_a_command_is_pinned_as_the_job_is() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    let id = lab.submit("--nodes 2", &format!("echo >$LAB/scratch/$NODE_RANK; {AWAIT_GATE}"));
    ["scratch/0", "scratch/1"].into_iter().for_each(|file| drop(lab.await_file(file)));
    lab.run(&format!("exec {id} --node 1 --cmd 'echo $NODE_RANK $GPUDIBS_HOST'")).ok().prints("1 b");
    lab.run(&format!("exec {id} --node 2 -- true")).exits(125).says("has no node 2");
    lab.run(&format!("show --processes {id}")).ok().prints("HOST");
    lab.run(&format!("exec {} -- env -u OMP_NUM_THREADS nproc", lab.hold("--gpus 0 --cpus 1")))
        .ok()
        .prints("1\n");
}

#[test]
fn on_slurm_a_task_of_an_array_is_reached() {
    let lab = Lab::on_slurm("");
    let ids = lab.submit("--sweep n=1,2", &format!("echo >$LAB/scratch/{{n}}; {AWAIT_GATE}"));
    lab.await_file("scratch/1");
    lab.run(&format!("exec {} -- printenv GPUDIBS_PARAM_N", ids.lines().next().unwrap())).ok().prints("1");
}

#[test]
fn as_root_nobody_looks_inside_anothers_job() {
    let lab = Lab::with_one_gpu().with_accounts();
    let id = lab.hold("");
    lab.command_as(USERS[0], &format!("exec {id} -- true")).run().exits(125).says("not yours");
    lab.command_as(USERS[0], &format!("forward {id} 80")).run().exits(1).says("not yours");
    assert!(!lab.command_as(USERS[0], &format!("show {id}")).run().ok().stdout.contains("COMMAND"));
}
