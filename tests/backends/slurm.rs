//! What only a Slurm pool does, on a real Slurm with stand-in GPUs.

use serde_json::json;

use crate::harness::*;

fn slurm_id(lab: &Lab, id: &str) -> String {
    lab.show(id)["slurm_job_id"].as_str().unwrap().into()
}

#[track_caller]
fn assert_ends(lab: &Lab, id: &str, status: &str, reason: &str) {
    let job = lab.wait(id);
    assert_eq!(job["status"], status, "{job:#}\n{}", lab.file(id, "slurm.out"));
    assert_has(&job["reason"], reason);
}

fn await_reason(lab: &Lab, id: &str, part: &str) {
    eventually(&format!("the reason has `{part}`"), || lab.show(id)["reason"].to_string().contains(part));
}

#[test]
fn options_defaults_and_a_template_reach_slurm_and_a_token_does_not() {
    let mut lab = Lab::on_slurm("");
    lab.set("slurm.partition = 'urgent'\nslurm.cpus = 3\nslurm.mem = '1G'\nslurm.template = 'site.sh'");
    lab.write(
        "pool/site.sh",
        "\u{feff}#!/bin/bash\r\n#SBATCH --nice=7\r\n\r\nexport SITE=ours PATH=/module:$PATH\r\n{run}\r\n",
    );
    lab.wrap("sbatch", "env >$LAB/sbatch-env; echo Welcome to room 101; real \"$@\"");
    let options = "--cpus 2 --account physics --env TOKEN=hunter2 --env PATH=/bin --env TMPDIR=/var/tmp --time 90s --sbatch-option=--mail-user=me";
    let id = lab.submit(
        options,
        &format!("echo $SITE $TOKEN $SLURM_CPUS_PER_TASK $PATH $TMPDIR >$LAB/said; {AWAIT_GATE}"),
    );
    assert_eq!(lab.await_file("said"), "ours hunter2 2 /module:/bin /var/tmp");
    let shown = lab.slurm(&format!("scontrol show job {}", slurm_id(&lab, &id))).ok().stdout;
    for part in [
        "Partition=urgent",
        "Nice=7",
        "Account=physics",
        "mem=1G",
        "TimeLimit=00:02:00",
        "gpu:1",
        "Requeue=0",
    ] {
        assert_has(&shown, part);
    }
    let script = lab.file(&id, "sbatch.sh");
    assert_has(&script, "#SBATCH --mail-user=me\n");
    let lines = lab.processes().into_iter().map(|(_, line)| line);
    assert!(
        lines
            .chain([script, lab.read("calls/sbatch"), lab.read("sbatch-env")])
            .all(|text| !text.contains("hunter2"))
    );
    lab.program("grep").args(["-r", "--devices=skip", "hunter2", "../slurm"]).run().exits(1);

    lab.write("work/broken.sh", "echo no such module >&2; exit 1\n{run}");
    assert_ends(&lab, &lab.submit("--sbatch-template broken.sh", "true"), "failed", "no such module");
    lab.run("submit --dry-run -- true").ok().prints("#SBATCH --cpus-per-task=3").says("Slurm would start it");
}

#[test]
fn what_has_no_meaning_or_cannot_run_is_refused_and_nothing_waits() {
    let lab = Lab::on_slurm("");
    for option in [
        "--now",
        "--priority 1",
        "--gpu-ids 0",
        "--share 2",
        "--strategy pack",
        "--min-free-mem-gb 9",
        "--allow-proc",
    ] {
        lab.run(&format!("submit {option} -- true")).exits(2).says("no meaning in a Slurm pool");
    }
    lab.run("book --for 1h").exits(2).says("no meaning in a Slurm pool");
    for (options, cause) in [
        ("--partition nowhere", "nvalid partition"),
        ("--partition nowhere --sweep n=1,2", "nvalid partition"),
        ("--gpus 5", "not available"),
        ("--total-gpus 6", "6 GPUs do not divide among nodes of 4"),
        ("--total-gpus 3 --nodes 2", "3 GPUs do not divide among 2 nodes"),
        ("--sbatch-option=--array=1-3", "use --sweep"),
        ("--sbatch-option=--depend=afterok:1", "use --after-ok"),
        ("--sbatch-option=-vH", "use --hold"),
        ("--sbatch-option=--constraint", "--constraint needs a value"),
        ("--sbatch-option=a100", "an option starts with -"),
        ("--sbatch-option=--no-such-thing", "no-such-thing"),
    ] {
        lab.run(&format!("submit {options} -- echo {{n}}")).exits(2).says(cause);
    }
    assert_eq!(
        (
            &lab.json("ls --status queued,starting,running")["jobs"],
            lab.slurm("squeue --noheader").stdout.as_str()
        ),
        (&json!([]), "")
    );
    Lab::with_one_gpu().run("submit --partition all -- true").exits(2).says("need a Slurm pool");
}

/// The first node listens, and the other tells it its rank.
const RANK: &str = "
import os, socket, time
rank, place = os.environ['NODE_RANK'], (os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']))
said = ' '.join(os.environ[name] for name in 'NODE_RANK NNODES WORLD_SIZE GPUDIBS_HOST CUDA_VISIBLE_DEVICES OWN'.split())
if rank == '0':
    print(said, 'hears', socket.create_server(place).accept()[0].recv(99).decode())
else:
    while (peer := socket.socket()).connect_ex(place):
        time.sleep(0.05)
    peer.sendall(said.encode())
";

#[test]
fn the_ranks_of_a_job_on_two_nodes_find_each_other_and_one_failure_ends_it() {
    let lab = Lab::on_slurm("");
    lab.write("work/rank.py", RANK);
    let ran = lab.run("run --total-gpus 8 --env OWN=x -- python3 rank.py").ok();
    assert_eq!(ran.stdout, "0 2 8 n1 0,1,2,3 x hears 1 2 8 n2 0,1,2,3 x\n");
    assert_eq!(lab.show("last")["hosts"], json!(["n1", "n2"]));

    let text = "[ $NODE_RANK = 1 ] || { echo $$ >$LAB/first; exec sleep 1000; }; until [ -e $LAB/first ]; do sleep 0.02; done; echo KeyError: lr >&2; exit 5";
    assert_ends(&lab, &lab.submit("--nodes 2", text), "failed", "KeyError: lr");
    assert!(!is_alive(lab.await_file("first").parse().unwrap()));
}

#[test]
fn a_tree_of_configs_sizes_its_own_jobs() {
    let lab = Lab::on_slurm("");
    lab.write("work/runs/a/config.json", r#"{"distributed": {"tp_size": 2, "dp_size": 1}}"#);
    lab.write(
        "work/runs/b/c/config.json",
        "\u{feff}{\"distributed\":\r\n {\"tp_size\": 2, \"dp_size\": 4}}\r\n",
    );
    let submit = |count: &str| {
        lab.run(&format!("submit --each c='runs/**/config.json' --total-gpus '{count}' --cmd 'echo {{c}} $NNODES $WORLD_SIZE >>$LAB/ran'"))
    };
    submit("{c.distributed.tp_sise}").exits(2).says("runs/a/config.json").says("tp_size");
    let ids = submit("{c.distributed.tp_size}*{c.distributed.dp_size}").ok().stdout;
    lab.run(&format!("wait --timeout 20s {ids}")).ok();
    assert_eq!(lab.await_ran(3), "runs/a/config.json 1 2 runs/b/c/config.json 2 8 runs/b/c/config.json 2 8");
}

#[test]
fn a_sweep_goes_as_arrays_and_the_rest_as_chains_and_nothing_stays_on_the_login_node() {
    let lab = Lab::on_slurm("MaxArraySize=4");
    lab.wrap("sbatch", "real \"$@\"");
    let text = format!(
        "mkdir $LAB/on || echo overlap >>$LAB/ran; {AWAIT_GATE}; echo {{n}} >>$LAB/ran; rmdir $LAB/on"
    );
    let ids = lab.submit("--batch b --max-running 1 --sweep n=1..6", &text);
    assert_eq!(lab.read("calls/sbatch").lines().filter(|call| !call.contains("--test-only")).count(), 2);
    assert_has(lab.read("calls/sbatch"), "--array=0-3%1");
    let [_, last] = ["7", "8"].map(|name| lab.queue(name, "--batch b"));
    lab.await_status(ids.lines().next().unwrap(), "running");
    await_reason(&lab, ids.lines().nth(1).unwrap(), "JobArrayTaskLimit");
    await_reason(&lab, &last, "Dependency");
    let is_ours =
        |line: &str| line.contains("gpudibs") && !line.contains("slurm-job") && !line.contains("launch.sh");
    eventually("only jobs are left", || !lab.processes().iter().any(|(_, line)| is_ours(line)));
    lab.open_gate();
    assert_eq!(lab.await_ran(8), "1 2 3 4 5 6 7 8");
}

#[test]
fn a_job_above_the_pools_limit_of_gpus_for_a_user_is_refused() {
    let mut lab = Lab::on_slurm("");
    lab.set("limits.gpus_per_user = 1");
    lab.run("submit --gpus 2 -- true").exits(2).says("the pool allows 1 per user");
}

#[test]
fn beyond_the_limit_on_submitted_jobs_the_rest_wait_in_the_pool_and_follow_by_themselves() {
    let lab = Lab::on_slurm("");
    lab.limit_submitted_jobs(10);
    let text = format!("{AWAIT_GATE}; echo {{n}} >>$LAB/ran");
    let ran = lab
        .command("submit --batch b --sweep n=1..30 --cmd")
        .arg(text)
        .run()
        .ok()
        .says("the pool keeps 20 jobs");
    let ids = Vec::from_iter(ran.stdout.lines());
    assert_eq!((ids.len(), lab.slurm("squeue --noheader --array").stdout.lines().count()), (30, 10));
    assert_has(
        &lab.show(ids[29])["reason"],
        "waits in the pool: Slurm takes no more of your jobs (QOSMaxSubmitJobPerUserLimit)",
    );
    lab.run("submit --dry-run -- true").ok().says("no more of your jobs");
    lab.run(&format!("cancel {}", ids[28])).ok();
    lab.queue("report", "--after-any batch:b");
    let held = lab.queue("held", "--hold");

    lab.open_gate();
    let ran = lab.await_ran(30);
    let mut numbers: Vec<u32> =
        ran.strip_suffix(" report").unwrap().split(' ').map(|n| n.parse().unwrap()).collect();
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter((1..=28).chain([30])));
    eventually("the sender has left", || senders(&lab).is_empty());
    lab.run(&format!("release {held}")).ok();
    lab.await_status(&held, "completed");
}

#[test]
fn a_throttle_holds_for_deferred_jobs_and_a_dead_sender_is_replaced() {
    let lab = Lab::on_slurm("");
    lab.limit_submitted_jobs(3);
    let text = format!(
        "mkdir $LAB/on || echo overlap >>$LAB/ran; {AWAIT_GATE}; echo {{n}} >>$LAB/ran; rmdir $LAB/on"
    );
    let ids = lab.submit("--max-running 1 --sweep n=1..8", &text);
    let fourth = ids.lines().nth(3).unwrap();
    lab.run(&format!("hold {fourth}")).ok();
    eventually("there is a sender", || !lab.read(&lab.mine("slurm/sender.json")).is_empty());
    senders(&lab).into_iter().for_each(end_process);
    lab.open_gate();
    lab.wait(ids.lines().nth(4).unwrap());
    assert_eq!(lab.await_ran(7), "1 2 3 5 6 7 8");
    lab.run(&format!("release {fourth}")).ok();
    assert_eq!(lab.await_ran(8), "1 2 3 5 6 7 8 4");
}

#[test]
fn deferred_jobs_outlast_a_drained_partition_a_deleted_folder_and_a_neighbour_that_is_refused() {
    let lab = Lab::on_slurm("");
    lab.limit_submitted_jobs(1);
    lab.hold("");
    lab.run("doctor").ok().prints("further ones wait in the pool");
    lab.make_folder("work/gone", 0o755);
    lab.shell("cd gone; gpudibs submit --workdir $LAB/work --name refused --mem 900T -- true; rmdir ../gone")
        .ok();
    lab.queue("innocent", "");

    let set_partitions = |state: &str| {
        for name in lab.slurm("sinfo --noheader --format=%R").stdout.lines() {
            lab.slurm(&format!("scontrol update PartitionName={name} State={state}"));
        }
    };
    set_partitions("DRAIN");
    lab.open_gate();
    eventually("the sender has met the drain", || {
        lab.show("innocent")["reason"].to_string().contains("drain")
    });
    set_partitions("UP");
    assert_eq!(lab.await_ran(1), "innocent");
    assert_eq!(lab.wait("refused")["status"], "failed");
}

#[test]
fn a_held_array_that_does_not_fit_leaves_the_room_to_jobs_that_can_run() {
    let lab = Lab::on_slurm("");
    lab.limit_submitted_jobs(3);
    lab.run("submit --hold --sweep n=1..5 -- echo {n}").ok().says("the pool keeps 5 jobs");
    lab.queue("free", "");
    assert_eq!(lab.await_ran(1), "free");
}

fn senders(lab: &Lab) -> Vec<i32> {
    lab.processes()
        .into_iter()
        .filter(|(_, line)| line.contains(" slurm-sender "))
        .map(|(pid, _)| pid)
        .collect()
}

#[test]
fn a_job_that_was_cancelled_in_slurm_and_forgotten_is_known_only_from_the_accounts() {
    let lab = Lab::on_slurm("MinJobAge=2");
    let id = lab.submit("--hold", "true");
    let in_slurm = slurm_id(&lab, &id);
    eventually("nobody is asking Slurm", || {
        !lab.processes().iter().any(|(_, line)| line.contains(" reconcile "))
    });
    lab.slurm(&format!("scancel {in_slurm}")).ok();
    eventually("it is forgotten", || lab.slurm("squeue --noheader --states=all").stdout.is_empty());
    assert_eq!(lab.wait(&id)["status"], if has_accounting() { "cancelled" } else { "lost" });
}

#[test]
fn slurms_own_ends_are_told_apart() {
    let lab = Lab::on_slurm(
        "JobAcctGatherType=jobacct_gather/linux\nJobAcctGatherFrequency=1\nJobAcctGatherParams=OverMemoryKill",
    );
    let greedy = lab.submit(
        "--host n2 --mem 60M",
        "python3 -c 'import time; a = b\"x\" * 150_000_000; time.sleep(1000)'",
    );
    let [cancelled, failed] = ["n1", "n2"].map(|node| lab.hold(&format!("--host {node}")));
    lab.slurm(&format!("scancel {}", slurm_id(&lab, &cancelled))).ok();
    assert_ends(&lab, &cancelled, "cancelled", "cancelled in Slurm");
    assert_ends(&lab, &greedy, "oom", "--mem");

    lab.slurm("scontrol update NodeName=n2 State=DOWN Reason=unplugged").ok();
    assert_ends(&lab, &failed, "lost", "its node failed");

    let preempted = lab.hold("--host n1 --cpus 4");
    let late = lab.hold("--host n1 --cpus 4 --partition urgent --time 1h");
    assert_ends(&lab, &preempted, "lost", "pre-empted");

    let waiting = lab.submit("--host n1", "true");
    await_reason(&lab, &waiting, "waits in Slurm: ");
    lab.slurm(&format!("scancel {}", slurm_id(&lab, &waiting))).ok();
    assert_ends(&lab, &waiting, "cancelled", "before it started");

    lab.slurm(&format!("scontrol update JobId={} EndTime=now+1", slurm_id(&lab, &late))).ok();
    assert_ends(&lab, &late, "timeout", "time limit in Slurm");
}

#[test]
fn jobs_end_rightly_while_the_controller_is_down_and_after_it_has_forgotten_them() {
    let mut lab = Lab::on_slurm("MinJobAge=2\nMessageTimeout=2");
    let (goes_on, crashes) = (lab.hold(""), lab.hold(""));
    let (waits, crashed_id) = (lab.submit("--hold", "true"), slurm_id(&lab, &crashes));
    lab.stop_controller();
    await_reason(&lab, &waits, "Slurm does not answer");
    lab.run("submit -- true").exits(1).says("Slurm does not answer");
    lab.crash(&crashes);
    lab.open_gate();
    assert_eq!(
        (&lab.wait(&goes_on)["status"], &lab.show(&waits)["status"]),
        (&json!("completed"), &json!("queued"))
    );

    lab.set("slurm.interval = '1h'");
    lab.start_controller();
    eventually("it is forgotten", || {
        lab.slurm(&format!("squeue --job {crashed_id}")).stderr.contains("Invalid job id")
    });
    let after = [("ok", &goes_on), ("any", &crashes)]
        .map(|(kind, id)| lab.queue(kind, &format!("--after-{kind} {id}")));
    lab.set("slurm.interval = '1s'");
    assert_ends(&lab, &crashes, "lost", "");
    lab.run(&format!("release {waits}")).ok();
    lab.run(&format!("wait --timeout 90s {waits} {}", after.join(" "))).ok();
}

#[test]
fn a_job_runs_once_whatever_becomes_of_sbatch() {
    let mut lab = Lab::on_slurm("");
    lab.set("slurm.timeout = '5s'");
    let timed_out = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1";
    let faults = [
        ("lost-answer", format!("real \"$@\" >/dev/null; {timed_out}")),
        ("hung", "real \"$@\" >/dev/null; exec sleep 1000".into()),
        ("lost-request", timed_out.into()),
        ("twice", "real \"$@\" >/dev/null; real \"$@\"".into()),
    ];
    for (name, fault) in &faults {
        lab.wrap("sbatch", &format!("if mkdir $LAB/{name}; then {fault}; else real \"$@\"; fi"));
        assert_eq!(lab.wait(&lab.queue(name, ""))["status"], "completed");
    }
    lab.wrap("sbatch", "if mkdir $LAB/killed; then kill -KILL $PPID; else real \"$@\"; fi");
    assert_eq!(lab.run("submit --name killed --cmd 'echo killed >>$LAB/ran'").code, None);
    assert_eq!(lab.wait("killed")["status"], "completed");
    eventually("Slurm is done", || lab.slurm("squeue --noheader").stdout.is_empty());
    assert_eq!(lab.await_ran(5), "lost-answer hung lost-request twice killed");
}

#[test]
fn a_retry_that_slurm_does_not_requeue_is_sent_anew_with_those_that_wait_for_it() {
    let lab = Lab::on_slurm("");
    lab.wrap("scontrol", "[ $1 != requeue ] && real \"$@\"");
    let first = lab.submit("--retries 1", &format!("{AWAIT_GATE}; [ $GPUDIBS_ATTEMPT = 2 ]"));
    let second = lab.queue("second", &format!("--after-ok {first}"));
    let third = lab.queue("third", &format!("--after-ok {second}"));
    lab.open_gate();
    assert_eq!(
        (&lab.wait(&third)["status"], lab.await_ran(2).as_str()),
        (&json!("completed"), "second third")
    );
    assert_has(lab.read("calls/scontrol"), "requeue");
}

#[test]
fn a_job_does_not_sit_on_the_gpus_that_a_retry_of_its_dependency_needs() {
    let lab = Lab::on_slurm("");
    let first = lab.submit("--host n1 --gpus 4", "echo first >>$LAB/ran; false");
    let second = lab.queue("second", &format!("--host n1 --gpus 4 --hold --after-any {first}"));
    lab.wait(&first);
    lab.hold("--host n1");
    lab.run(&format!("release {second}")).ok();
    lab.run(&format!("retry {first}")).ok();
    lab.open_gate();
    assert_eq!(
        (&lab.wait(&second)["status"], lab.await_ran(3).as_str()),
        (&json!("completed"), "first first second")
    );
}

#[test]
fn a_hook_ends_within_its_slurm_job_and_a_replaced_job_leaves_the_queue() {
    let lab = Lab::on_slurm("");
    let hook = format!("echo >$LAB/began; {AWAIT_GATE}");
    let id = lab.submit(&format!("--on-end '{hook}'"), "true");
    lab.await_file("began");
    for word in ["old", "new"] {
        lab.write(
            "work/jobs.toml",
            format!("[[jobs]]\nname = 'revised'\ncommand = 'echo {word}'\nhold = true"),
        );
        lab.run("batch jobs.toml").ok();
    }
    assert_eq!(lab.wait(&lab.submit("", "true"))["status"], "completed");
    let expected = format!("{} RUNNING\n{} PENDING\n", slurm_id(&lab, &id), slurm_id(&lab, "revised"));
    eventually(&expected, || lab.slurm("squeue --noheader --sort=i --format='%i %T'").stdout == expected);
}

#[test]
fn gpus_top_shell_and_doctor_go_by_slurm() {
    let mut lab = Lab::on_slurm("");
    lab.run("init ../fresh --slurm").ok().prints("8 GPUs on 2 nodes");
    lab.hold("--host n2 --gpus 3 --cpus 2 --mem 2G");
    let row = "all*,urgent n2 mixed 1 of 4 sim 2/4 2/8G root(3)";
    let squeezed = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    assert_has(squeezed(&lab.run("gpus").ok().stdout), row);
    assert_eq!(lab.json("gpus")["hosts"][1]["slurm"]["users"], json!({"root": 3}));
    {
        let terminal = lab.terminal(100, 30);
        terminal.enter("gpudibs top; echo top ended with $?");
        terminal.until(row, |screen| squeezed(screen).contains(row) && screen.contains("running"));
        terminal.press("q");
        // `top` would swallow what is typed before it has gone.
        terminal.shows("top ended with 0");
        terminal.enter("clear; COLOUR=blue gpudibs shell --host n2; echo left with $?");
        terminal.shows("[gpu 3]");
        terminal.enter("echo $COLOUR $CUDA_VISIBLE_DEVICES $PWD $(stty size); exit 3");
        assert_has(terminal.shows("left with 3"), &format!("blue 3 {} 30 100", lab.path("work").display()));
    }
    lab.set("slurm.partition = 'nowhere'");
    lab.run("doctor").exits(1).prints("nvalid partition").prints("under [slurm]");
}

#[test]
fn a_template_has_the_module_function_and_the_users_defaults_reach_sbatch() {
    let lab = Lab::on_slurm("");
    lab.write("work/site.sh", "#!/bin/bash\nmodule load cuda\n{run}\n");
    let submit = "gpudibs run --sbatch-template site.sh --cmd 'echo $LOADED $SLURM_JOB_PARTITION'";
    let function = "module() { export LOADED=$2; }";
    lab.write("work/modules.sh", function);
    for definition in [&format!("{function}; export -f module;"), "export BASH_ENV=$PWD/modules.sh;"] {
        let text = format!("{definition} SBATCH_PARTITION=urgent SBATCH_ARRAY_INX=1-3 {submit}");
        assert_eq!(
            lab.program("bash").args(["-c", &text.replace("gpudibs", GPUDIBS)]).run().ok().stdout,
            "cuda urgent\n"
        );
    }
    lab.shell(submit).exits(125).says("its template loads no module");
}

mod python {
    use super::*;

    /// The GPUs are simulated, so the devices are processors.
    const LIGHTNING: &str = "import lightning, os, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        open(f'rank-{self.global_rank}-of-{self.trainer.world_size}', 'w')
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
devices, nodes = int(os.environ['GPUDIBS_GPU_COUNT']), int(os.environ.get('NNODES', 1))
lightning.Trainer(accelerator='cpu', devices=devices, num_nodes=nodes, strategy='ddp', max_steps=1, barebones=True).fit(
    Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
";

    #[test]
    fn lightning_starts_its_own_processes_on_one_node_and_on_two() {
        let lab = Lab::on_slurm("");
        lab.write("work/train.py", LIGHTNING);
        for (options, ranks) in [("--gpus 2", 2), ("--gpus 2 --nodes 2", 4)] {
            lab.run(&format!("run {options} --env GLOO_SOCKET_IFNAME=lo -- {PYTHON_BIN}/python train.py"))
                .ok();
            (0..ranks).for_each(|rank| {
                std::fs::remove_file(lab.path(&format!("work/rank-{rank}-of-{ranks}"))).unwrap()
            });
        }
    }
}
