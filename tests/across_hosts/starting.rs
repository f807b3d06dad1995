//! A direct submit: which hosts it gets, what each node is told, and what is refused.

use serde_json::json;

use super::*;

#[test]
fn each_node_is_told_of_the_others_and_has_its_own_logs() {
    let lab = three_hosts().over_ssh("");
    lab.occupy("a", 0);
    let text = "echo $GPUDIBS_HOST $NODE_RANK $PET_NODE_RANK $NNODES $NPROC_PER_NODE $WORLD_SIZE $CUDA_VISIBLE_DEVICES ${RANK-none} $(cat)
        echo $MASTER_ADDR:$MASTER_PORT $JAX_COORDINATOR_ADDRESS $(cat $GPUDIBS_HOSTFILE) >&2";
    let id = lab
        .shell(&format!("echo fed | gpudibs submit --stdin --now --total-gpus 4 --cmd '{text}'"))
        .ok()
        .says("b, GPUs 0,1")
        .stdout
        .trim()
        .to_owned();
    let job = lab.wait(&id);
    assert_eq!(
        (&job["status"], &job["exit_code"], lab.locks()),
        (&json!("completed"), &json!(0), Vec::new())
    );
    assert_eq!(
        job["nodes"],
        json!([{"host": "b", "gpu_indices": [0, 1]}, {"host": "c", "gpu_indices": [0, 1]}])
    );

    let [first, second, all] =
        ["", "--node 1", "--node all"].map(|node| lab.run(&format!("logs {id} {node}")).ok());
    assert_eq!(
        (&first.stdout[..], &second.stdout[..]),
        ("b 0 0 2 2 4 0,1 none fed\n", "c 1 1 2 2 4 0,1 none fed\n")
    );
    assert_eq!(all.stdout, format!("[0] {}[1] {}", first.stdout, second.stdout));
    let master = first.stderr.split(' ').next().unwrap();
    assert_eq!(second.stderr, format!("{master} {master} 127.0.0.1 slots=2 127.0.0.1 slots=2\n"));
    lab.run(&format!("logs {id} --node 2")).exits(2).says("has no node 2");
    lab.run(&format!("show {id}")).ok().prints("; c, GPUs 0,1").prints(master);
    assert_eq!(lab.json("usage")["hosts"].as_array().unwrap().len(), 2);
    lab.run(&format!("harvest {id} --to out")).ok();
    assert_eq!(lab.read(&format!("work/out/{id}/nodes.d/1/stdout.log")), second.stdout);
}

#[test]
fn one_node_is_told_its_rank_too_and_a_job_needs_no_gpu() {
    let lab = three_hosts();
    lab.run("run --total-gpus 2 --cmd 'echo $NNODES $WORLD_SIZE $(cat $GPUDIBS_HOSTFILE)'")
        .ok()
        .prints("1 2 127.0.0.1 slots=2");
    lab.run("run --now --nodes 2 --gpus 0 --cmd 'echo $NNODES $WORLD_SIZE'").ok().prints("2 2");
}

#[test]
fn cards_of_one_model_are_preferred() {
    let lab = Lab::new(&[("a", &[40]), ("b", &[24, 32]), ("c", &[32])]);
    assert_eq!(lab.json("submit --dry-run --nodes 2 -- true")["nodes"], json!(["b", "c"]));
    let job = lab.wait(&lab.submit("--nodes 2", "true"));
    assert_eq!(job["nodes"], json!([{"host": "b", "gpu_indices": [1]}, {"host": "c", "gpu_indices": [0]}]));
}

#[test]
fn a_host_whose_card_turns_busy_is_replaced_and_no_node_starts_without_the_others() {
    let lab = three_hosts();
    let busy = lab.read("gpus/b.json").replace("\"process_count\":0", "\"process_count\":1");
    lab.run("gpus").ok();
    lab.write("gpus/busy", busy);
    lab.on_probe("[ $GPUDIBS_HOST != b ] || ! ls $LAB/pool/locks | grep -q GPU-b || cp busy b.json");
    let id = lab.submit("--now --nodes 2", "echo $GPUDIBS_HOST >>$LAB/ran");
    assert_eq!((lab.wait(&id)["hosts"].take(), lab.read("ran").lines().count()), (json!(["a", "c"]), 2));
}

#[test]
fn all_nodes_run_one_snapshot_and_their_artifacts_are_taken() {
    let lab = three_hosts();
    lab.write("work/code", "old");
    lab.commit();
    let id = lab.submit("--nodes 2 --snapshot --artifact part-* --hold", "cp code part-$NODE_RANK");
    lab.write("work/code", "new");
    lab.run(&format!("release {id}")).ok();
    assert_eq!(lab.wait(&id)["status"], "completed");
    assert_eq!([0, 1].map(|rank| lab.file(&id, &format!("artifacts/part-{rank}"))), ["old", "old"]);
}

#[test]
fn what_could_never_run_is_refused() {
    let mut lab = Lab::new(&[("a", &[24, 24]), ("b", &[24]), ("twin", &[]), ("far", &[24])]);
    lab.write("gpus/twin.json", lab.read("gpus/a.json"));
    lab.set("limits.gpus_per_user = 5\nhosts = [{name = 'far', shared = false, transport = 'ssh', enabled = false}]");
    for (options, refusal) in [
        ("--nodes 4", "the job needs 4 hosts, and may use only 3 hosts"),
        ("--nodes 3", "the job needs 3 hosts, and only 2 could ever give it 1 suitable GPU"),
        ("--nodes 2 --gpus 2", "only 1 could ever give it 2 suitable GPUs"),
        ("--total-gpus 3", "3 GPUs do not divide among nodes of 2"),
        ("--nodes 3 --gpus 2", "the job needs 6 GPUs, and the pool allows 5 per user"),
        ("--nodes 2 --gpus 2 --total-gpus 6", "--nodes 2 with --gpus 2 is not --total-gpus 6"),
        ("--nodes 2 --share 5", "cannot --share"),
        ("--nodes 2 --host a,far", "far has no shared disk"),
        ("--nodes 2 --sync", "cannot use --sync"),
    ] {
        lab.run(&format!("submit {options} -- true")).exits(2).says(refusal);
    }
    for verb in ["advise", "book --for 1h"] {
        lab.run(&format!("{verb} --gpus 6")).exits(2).says("the pool allows 5 per user");
    }
    lab.run("run --nodes 2 -- true").ok().says("b, GPU 0");
}
