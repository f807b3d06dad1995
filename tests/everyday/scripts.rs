//! `submit --script`. What a script sees is held to the same on hosts as on a real Slurm.

use serde_json::json;

use crate::harness::*;

/// A host without the shared disk has few tools in the tests.
fn write_script(lab: &Lab, lines: &str) {
    let _ = std::os::unix::fs::symlink("/usr/bin/tee", lab.path("far-bin/tee"));
    lab.write("work/job.sbatch", format!("#!/bin/bash\n{}\n", lines.replace("\n        ", "\n")));
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort();
    lines
}

on_all! {
    fn a_copy_runs_as_its_lines_ask(lab) {
        write_script(&lab, "#SBATCH -J fit --gres=gpu:sim:2   # two cards
        #SBATCH -t 90 --mem=1024 -c 1
        #SBATCH --signal=B:USR1@120
        cd $SLURM_SUBMIT_DIR && [ -e job.sbatch ] && [ $SLURM_JOB_ID -gt 0 ] &&
        srun sh -c 'echo $SLURM_JOB_NAME $CUDA_VISIBLE_DEVICES $SLURM_CPUS_PER_TASK $SLURM_PROCID \"$1\"' sh \"$1\"");
        let id = lab.run("submit --hold --script job.sbatch -- '$a b'").ok().stdout;
        lab.write("work/job.sbatch", "exit 9");
        lab.run(&format!("release {id}")).ok();
        let job = lab.wait(&id);
        let asked = json!(["status", "gpus", "gpu_model", "time_limit_seconds", "mem_mb", "cpus"].map(|field| &job[field]));
        assert_eq!(asked, json!(["completed", 2, "sim", 5400.0, 1024, 1]), "{job:#}");
        assert_eq!(lab.run(&format!("logs {id}")).stdout, "fit 0,1 1 0 $a b\n");
        lab.run(&format!("show {id}")).ok().prints("USR1@2m");
    }
}

fn an_array_has_its_indices_and_its_output_files(lab: Lab) {
    write_script(&lab, "#SBATCH --array=2-6:2%1 -G 1
        #SBATCH -o logs/%x-%2a.out
        mkdir ../only-one || exit
        echo $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_COUNT $SLURM_ARRAY_TASK_MAX; echo $SLURM_ARRAY_JOB_ID >>../arrays
        sleep 0.1; echo bad >&2; rmdir ../only-one");
    lab.write("work/logs/job-04.out", "an old run\n");
    lab.run("submit --script job.sbatch").ok();
    lab.run("wait --timeout 90s --batch job").ok();
    assert_eq!(lab.names_in("work/logs"), ["job-02.out", "job-04.out", "job-06.out"]);
    assert_eq!(sorted_lines(&lab.read("work/logs/job-04.out")), ["4 3 6", "bad"]);
    lab.run("logs last").ok().prints("6 3 6").says("bad");
    assert_eq!(lab.read("arrays"), format!("{}\n", lab.read("arrays").lines().next().unwrap()).repeat(3));
    assert_eq!(
        lab.json("submit --script job.sbatch --sweep task=4")["jobs"][0]["params"],
        json!({"task": "4"})
    );
}

fn the_script_runs_once_and_srun_starts_each_task(lab: Lab) {
    write_script(
        &lab,
        "#SBATCH --nodes=2 --ntasks-per-node=2 --gpus-per-node=2
        nodes=($(scontrol show hostnames $SLURM_JOB_NODELIST))
        echo once ${#nodes[@]} $SLURM_NTASKS ${WORLD_SIZE-none}; export SET=here
        srun sh -c 'echo task $SLURM_PROCID $SLURM_NODEID $SLURM_LOCALID $SLURM_NTASKS $SET'
        echo second $(srun -N1 -n1 -r1 echo node)
        srun --ntasks-per-node=1 -n2 sh -c '[ $SLURM_NODEID = 0 ] || { echo KeyError: far >&2; exit 5; }'",
    );
    let ran = lab.run("run --script job.sbatch").exits(5).says("KeyError: far");
    let tasks = ["task 0 0 0 4 here", "task 1 0 1 4 here", "task 2 1 0 4 here", "task 3 1 1 4 here"];
    assert_eq!(sorted_lines(&ran.stdout), [&["once 2 4 none", "second node"][..], &tasks].concat());
}

mod on_hosts {
    use super::*;

    #[test]
    fn an_array() {
        an_array_has_its_indices_and_its_output_files(Lab::with_two_nodes());
    }

    #[test]
    fn several_nodes() {
        the_script_runs_once_and_srun_starts_each_task(Lab::with_two_nodes());
    }
}

mod on_slurm {
    use super::*;

    #[test]
    fn an_array() {
        an_array_has_its_indices_and_its_output_files(Lab::on_slurm(""));
    }

    #[test]
    fn several_nodes() {
        the_script_runs_once_and_srun_starts_each_task(Lab::on_slurm(""));
    }

    #[test]
    fn lines_without_an_option_of_ours_reach_slurm() {
        let lab = Lab::on_slurm("");
        write_script(&lab, "#SBATCH -p urgent --nice=7\ntrue");
        lab.run("submit --dry-run --script job.sbatch").ok().prints("--partition=urgent").prints("--nice=7");
    }
}

#[test]
fn a_script_that_completes_on_several_hosts_frees_them_all() {
    let lab = Lab::with_two_nodes();
    write_script(
        &lab,
        "#SBATCH -N 2 -n 4 --gpus-per-task=2\nsrun sh -c 'echo $GPUDIBS_HOST $CUDA_VISIBLE_DEVICES'",
    );
    assert_eq!(
        sorted_lines(&lab.run("run --script job.sbatch").ok().stdout),
        ["n1 0,1", "n1 2,3", "n2 0,1", "n2 2,3"]
    );
    assert!(lab.locks().is_empty());
}

#[test]
fn a_warned_script_can_save_on_every_node_and_requeue_itself() {
    let lab = Lab::with_two_nodes();
    lab.write("work/task", format!("#!/bin/bash\ntrap 'echo >saved-$SLURM_PROCID; exit' USR1; echo >ready-$SLURM_PROCID\n{AWAIT_GATE}"));
    write_script(
        &lab,
        "#SBATCH -N2 -G2 -t 2:00:00 --signal=USR1@3600 -o out
        echo run $SLURM_RESTART_COUNT; [ -z $SLURM_RESTART_COUNT ] || exit 0
        srun ./task; scontrol requeue $SLURM_JOB_ID; sleep 600",
    );
    let id = lab.run("submit --script job.sbatch").ok().stdout.trim().to_owned();
    ["work/ready-0", "work/ready-1"].into_iter().for_each(|file| drop(lab.await_file(file)));
    lab.run(&format!("update {id} --time 1h1ms")).ok();
    lab.await_file(&format!("pool/jobs/{id}.2/end.json"));
    assert_eq!(["work/saved-0", "work/saved-1"].map(|file| lab.read(file)), ["\n"; 2]);
    eventually("the output is whole", || {
        lab.read("work/out").starts_with("run\n") && lab.read("work/out").contains("run 1")
    });
}

#[test]
fn lines_without_a_meaning_are_named_and_the_command_line_wins() {
    let lab = Lab::with_two_nodes();
    lab.write("work/gpudibs.toml", "time = '9h'\npriority = 2");
    let text = "#!/bin/bash -l\n#SBATCH -p gpu -t 5\n#SBATCH --mail-type=END -x n1,other\nsrun echo hi\n#SBATCH --gres=gpu:4\n";
    lab.write("work/job.sbatch", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let ran = lab
        .run("run --script job.sbatch")
        .ok()
        .prints("hi\n")
        .says("line 2: --partition=gpu")
        .says("line 3: --mail-type=END");
    ran.says("line 5: an #SBATCH that Slurm too passes over").says("asks for no GPU").says("started on n2");
    let ran =
        lab.run("submit --dry-run --script job.sbatch --gpus 1").ok().says("gpus = 1, from the command line");
    ran.says("time = 5m, from job.sbatch, line 2").says("priority = 2, from /");
}

#[test]
fn what_would_change_the_result_is_refused() {
    let lab = Lab::with_two_nodes();
    for (line, cause) in [
        ("#SBATCH --dependency=afterok:12", "use --after-ok"),
        ("#SBATCH --container-image=torch", "is unknown, and might change the result"),
        ("#SBATCH -N2 -n3", "3 tasks do not divide among 2 nodes"),
        ("#SBATCH --time=2h", "not a time as Slurm reads one"),
        ("#SBATCH --mem 4G RAM", "`RAM` is no option"),
        ("#SBATCH hetjob", "cannot have parts"),
        ("#SBATCH --gres=gpu:a100:x", "no count of GPUs"),
    ] {
        write_script(&lab, &format!("{line}\ntrue"));
        lab.run("submit --script job.sbatch").exits(2).says("job.sbatch, line 2: ").says(cause);
    }
    write_script(&lab, "#SBATCH -G1\nexport CUDA_VISIBLE_DEVICES=3");
    lab.run("submit --script job.sbatch").exits(2).says("other cards than those that are locked");
    write_script(&lab, "#SBATCH -G1\ncp -r data $SLURM_TMPDIR/$SLURM_JOB_PARTITION");
    lab.run("submit --script job.sbatch").exits(2).says("--env SLURM_TMPDIR=FOLDER");
    lab.run("submit --dry-run --script job.sbatch --env SLURM_TMPDIR=/tmp")
        .ok()
        .says("will not be set: SLURM_JOB_PARTITION");
    lab.run("submit --script missing").exits(2).says("cannot read missing");
    assert_eq!(lab.names_in("pool/jobs"), [""; 0]);

    write_script(&lab, "#SBATCH -G2\nsrun --gres=gpu:3 true");
    lab.run("run --script job.sbatch").exits(1).says("srun asks for 3 GPUs on a node, and the job has 2");
}

#[test]
fn a_value_of_another_cluster_is_named_with_the_way_to_leave_it_out() {
    let lab = Lab::with_two_nodes();
    write_script(
        &lab,
        "#SBATCH --gres=gpu:v100:1,nvme:400 -c 4000\necho $SLURM_CPUS_PER_TASK $SLURM_ARRAY_TASK_COUNT",
    );
    for sweep in ["", "--sweep task=1..3"] {
        let ran =
            lab.run(&format!("submit --script job.sbatch {sweep}")).exits(2).says("line 2: --gres=nvme:400");
        ran.says("gpu_model = v100 is from job.sbatch, line 2; --no-gpu-model leaves it out")
            .says("--no-cpus");
    }
    lab.run("submit --script job.sbatch --no-gpu-model --no-cpus --sweep task=1..3").ok();
    lab.run("wait --timeout 90s --batch job").ok();
    lab.run("logs last").ok().prints("4000 3\n");
}

#[test]
fn steps_that_ask_for_some_cards_have_those_to_themselves() {
    let lab = Lab::with_two_nodes();
    // Each step waits until two cards of its node are in use, and fails if its own is.
    lab.write(
        "work/step",
        "#!/bin/bash
        mkdir on-$GPUDIBS_HOST-$CUDA_VISIBLE_DEVICES || exit; echo >seen-$GPUDIBS_HOST-$CUDA_VISIBLE_DEVICES
        until [ $(ls seen-$GPUDIBS_HOST-* | wc -l) = 2 ]; do sleep 0.02; done
        echo $GPUDIBS_HOST $CUDA_VISIBLE_DEVICES; rmdir on-$GPUDIBS_HOST-$CUDA_VISIBLE_DEVICES",
    );
    write_script(
        &lab,
        "#SBATCH -N2 --gres=gpu:2\nfor node in 0 0 0 1 1 1; do srun -N1 -n1 -r$node --gres=gpu:1 ./step & done; wait",
    );
    let ran = lab.run("run --script job.sbatch").ok();
    let mut lines = sorted_lines(&ran.stdout);
    assert_eq!(lines.len(), 6, "{}", ran.stderr);
    lines.dedup();
    assert_eq!(lines, ["n1 0", "n1 1", "n2 0", "n2 1"]);
}

#[test]
fn a_warning_for_the_script_alone_reaches_its_tasks_only_through_its_trap() {
    let lab = Lab::with_two_nodes();
    lab.write("work/task", format!("#!/bin/bash\ntrap 'echo $(cat trapped) >saved-$SLURM_PROCID; exit' USR1; echo >ready-$SLURM_PROCID\n{AWAIT_GATE}"));
    write_script(
        &lab,
        "#SBATCH -N2 -G2 -t 2:00:00 --signal=B:USR1@3600
        trap 'echo first >trapped; kill -USR1 $step' USR1
        srun ./task & step=$!; wait; wait",
    );
    let id = lab.run("submit --script job.sbatch").ok().stdout.trim().to_owned();
    ["work/ready-0", "work/ready-1"].into_iter().for_each(|file| drop(lab.await_file(file)));
    lab.run(&format!("update {id} --time 1h1ms")).ok();
    assert_eq!(lab.wait(&id)["status"], "timeout");
    assert_eq!(["work/saved-0", "work/saved-1"].map(|file| lab.read(file)), ["first\n"; 2]);
}

#[test]
fn another_interpreter_runs_it_and_its_text_is_in_no_variable() {
    let lab = Lab::with_one_gpu();
    lab.write("work/job", "#!/usr/bin/env sh\n#SBATCH -G1 --export=ALL,A=b\n# hunter2\nenv");
    assert!(!lab.run("run --script job").ok().prints("A=b").stdout.contains("hunter2"));
}

#[test]
fn a_script_that_is_run_as_a_plain_one_gets_a_hint() {
    let lab = Lab::with_one_gpu();
    write_script(&lab, "#SBATCH -G1\ntrue");
    for command in ["-- bash job.sbatch", "-- ./job.sbatch", "--cmd 'bash -e job.sbatch x'"] {
        lab.run(&format!("run {command}")).ok().says("lines of").says("gpudibs submit --script");
    }
    assert!(!lab.run("run -- cat job.sbatch").ok().stderr.contains("--script"));
}
