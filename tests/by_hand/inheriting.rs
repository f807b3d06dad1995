//! The limits, variables and ports that a job gets.

use std::collections::BTreeSet;

use crate::harness::*;

const LIMITS: &str = "echo $(ulimit -Sn) $(ulimit -Hn) $(nice) $(nproc)";

#[test]
fn a_queued_job_has_its_own_submitters_limits_whichever_submit_started_the_runner() {
    let lab = Lab::with_one_gpu();
    lab.hold("");
    let narrow = "ulimit -n 300; taskset -c $(awk -F'[-,\t]' '/Cpus_allowed_list/ {print $2}' /proc/self/status) nice -n 5";
    let expected = [narrow, "ulimit -Sn 700;", narrow].map(|before| {
        let id = lab.shell(&format!("{before} gpudibs submit --cmd '{LIMITS}'")).ok().stdout;
        (id.trim().to_owned(), lab.shell(&format!("{before} bash -c '{LIMITS}'")).ok().stdout)
    });
    lab.open_gate();
    for (id, limits) in expected {
        lab.wait(&id);
        assert_eq!(lab.file(&id, "stdout.log"), limits);
    }
}

on_all! {
    fn a_raised_limit_comes_along_and_what_describes_the_submitting_process_does_not(lab) {
        let text = "echo $(ulimit -Sn) [$RANK$WANDB_SERVICE$HIP_VISIBLE_DEVICES$MASTER_ADDR$SLURM_NTASKS_PER_GPU] $LOCAL_RANK";
        let variables = "RANK=3 WANDB_SERVICE=x HIP_VISIBLE_DEVICES=1 MASTER_ADDR=far SLURM_NTASKS_PER_GPU=2 LOCAL_RANK=7";
        let ran = lab.shell(&format!("ulimit -Sn 2345; {variables} gpudibs run --host n1 --env LOCAL_RANK --cmd '{text}'"));
        assert_eq!(ran.ok().stdout, "2345 [] 7\n");
    }
}

#[test]
fn jobs_on_one_host_have_ports_of_their_own_unless_their_user_sets_one() {
    let lab = Lab::new(&[("a", &[24; 3])]);
    let text = "echo $MASTER_PORT $PET_MASTER_PORT $GPUDIBS_PORT {gpudibs.port}";
    let ids = [(); 2].map(|()| lab.submit("", &format!("{text}; {AWAIT_GATE}")));
    let mut ports = BTreeSet::new();
    for id in &ids {
        eventually("it has printed them", || lab.file(id, "stdout.log").ends_with('\n'));
        let own = Vec::from_iter(
            lab.file(id, "stdout.log").split_whitespace().map(|port| port.parse::<u16>().unwrap()),
        );
        assert_eq!((own[0], own[2]), (own[1], own[3]));
        ports.extend(own);
    }
    assert_eq!(ports.len(), 4);
    lab.run(&format!("run --env MASTER_PORT=1234 --cmd '{text}'")).ok().prints("1234 1234 2");
    lab.run("submit --artifact {gpudibs.port} -- true").exits(2).says("is not filled in");
}

#[test]
fn a_command_that_names_other_cards_than_it_gets_is_refused() {
    let lab = Lab::new(&[("a", &[24; 2])]);
    lab.write("work/train.sh", "export CUDA_VISIBLE_DEVICES=0,1\npython t.py");
    for command in [
        "--cmd 'CUDA_VISIBLE_DEVICES=0 true'",
        "-- env CUDA_VISIBLE_DEVICES=1 true",
        "-- bash train.sh",
        "--gpu-ids 0,1 --gpus 1 --cmd 'CUDA_VISIBLE_DEVICES=0 true'",
    ] {
        lab.run(&format!("submit {command}")).exits(2).says("other cards than those that are locked");
    }
    for command in [
        "--gpu-ids 0,1 -- bash train.sh",
        "--cmd 'CUDA_VISIBLE_DEVICES= true'",
        "--cmd 'echo CUDA_VISIBLE_DEVICES=0'",
        "--cmd 'CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES%,*} true'",
    ] {
        lab.run(&format!("submit --dry-run {command}")).ok();
    }
    lab.run("submit --dry-run -- accelerate launch --gpu_ids=0 t.py")
        .ok()
        .says("accelerate ignores CUDA_VISIBLE_DEVICES");
}

mod python {
    use super::*;

    #[test]
    fn two_torchrun_jobs_meet_on_one_host_each_at_its_own_port() {
        let lab = Lab::new(&[("a", &[24; 2])]);
        lab.write("work/t.py", "import os, sys, time, torch.distributed as d\nd.init_process_group('gloo')\nopen('in' + sys.argv[1], 'w')\n\
            while not (os.path.exists('in1') and os.path.exists('in2')): time.sleep(0.05)\nassert os.environ['MASTER_PORT'] != '29500'");
        lab.run(&format!("submit --env GLOO_SOCKET_IFNAME=lo --sweep n=1,2 -- {PYTHON_BIN}/python -m torch.distributed.run --master-addr 127.0.0.1 t.py {{n}}")).ok();
        lab.run("wait t").ok();
    }
}
