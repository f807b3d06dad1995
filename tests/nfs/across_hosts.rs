//! A job on both hosts, of which one loses its power or its disk.

use crate::cluster::Cluster;

const USER: &str = "alice@host1";

/// Starts a job that its first node never ends by itself, and returns once the outage has had that node stop.
fn outlive(cluster: &Cluster, outage: &str) -> String {
    cluster.new_pool("jobs.node_timeout = '15s'\n");
    let id = cluster.submit(
        USER,
        "--nodes 2 --retries 1",
        "[ $GPUDIBS_ATTEMPT = 2 ] || { : >${GATE}runs; await /never; }",
    );
    ["root@host2", "root@host3"].into_iter().for_each(|who| cluster.until(who, "[ -e ${GATE}runs ]"));
    cluster.lab(outage);
    cluster.until(
        "root@server",
        &format!("[ -e $AT/pool/jobs/{id}/ends.d/0 ] && ! [ -e $AT/pool/locks/GPU-host2-0.lock ]"),
    );
    let job = cluster.json(USER, &format!("show {id}"));
    assert!(job["status"] == "running" && job["attempt"] == 1, "{job:#}");
    id
}

fn assert_retried(cluster: &Cluster, id: &str, reason: &str) {
    let job = cluster.json(USER, &format!("wait {id}"))["jobs"][0].take();
    assert!(job["status"] == "completed" && job["attempt"] == 2, "{job:#}");
    cluster.sh(USER, &format!("cat $AT/pool/jobs/{id}/end.json")).prints(reason);
    assert_eq!(cluster.judge().runs, 4);
}

pub fn a_job_is_retried_only_once_its_node_without_power_or_disk_is_back(cluster: &Cluster) -> String {
    let id = outlive(cluster, "cut host3");
    cluster.lab("mend host3");
    assert_retried(cluster, &id, "node 1 (host3): its supervisor was silent");
    let id = outlive(cluster, "crash host3");
    cluster.lab("boot host3");
    assert_retried(cluster, &id, "node 1 (host3): its host rebooted");
    String::new()
}
