//! Warnings, pre-emption, updates and promises, between machines and between users.

use crate::cluster::Cluster;

const ALICE: &str = "alice@host1";
const BOB: &str = "bob@host1";

pub fn jobs_are_warned_preempted_updated_and_promised_memory(cluster: &Cluster) -> String {
    cluster.new_pool("");
    let attempt = |who, id: &str| cluster.json(who, &format!("show {id}"))["attempt"].as_u64().unwrap();
    let update = |who, id: &str, options: &str| cluster.sh(who, &format!("gpudibs update {id} {options}"));

    // Both hosts' runners see the waiting job, and only one has a job give way. A launcher then takes the other.
    let victims = ["host2", "host3"].map(|host| cluster.hold(ALICE, host, "--preemptible --gpus 2"));
    let waiting = cluster.submit(BOB, "--hold --host host2 --time 1h", "await ${GATE}leave");
    update(BOB, &waiting, "--host host2,host3 --gpus 2 --cpus 1 --mem 100M").ok();
    cluster.sh(BOB, &format!("gpudibs release {waiting}")).ok();
    cluster.await_status(&[&waiting], "running");
    cluster
        .sh(BOB, &format!("gpudibs show {waiting}"))
        .ok()
        .prints("GPUs 0,1")
        .prints("pinned to")
        .prints("limit 100 MB");
    assert_eq!(victims.iter().map(|id| attempt(ALICE, id)).sum::<u64>(), 3);
    let launched = cluster.submit(BOB, "--now", ":");
    cluster.await_status(&[launched], "completed");
    assert_eq!(victims.iter().map(|id| attempt(ALICE, id)).sum::<u64>(), 4);

    let host = cluster.json(BOB, &format!("show {waiting}"))["host"].as_str().unwrap().to_owned();
    let booking =
        cluster.sh(ALICE, &format!("gpudibs book --host {host} --gpus 2 --at 'in 5h' --for 1h")).ok();
    update(BOB, &waiting, "--time +12h").exits(1).says("alice has booked");
    update(BOB, &waiting, "--time +2h").ok();
    cluster.sh(ALICE, &format!("gpudibs unbook {}", booking.stdout)).ok();
    for host in ["host2", "host3"] {
        ["leave", "go"].into_iter().for_each(|gate| cluster.open_gate(host, gate));
    }
    cluster.sh(ALICE, &format!("gpudibs wait {}", victims.join(" "))).ok();

    // The next attempt finds what this one saves after its warning.
    let text = "[ ! -e $GPUDIBS_OUTPUT/saved ] || exit 0; trap ': >$GPUDIBS_OUTPUT/saved; await ${GATE}exit; exit' USR1; \
                : >${GATE}ready; await /never";
    let warned = cluster.submit(ALICE, "--host host2 --time 2h --signal USR1@1h --resumes 1", text);
    cluster.until("root@host2", "[ -e ${GATE}ready ]");
    update(ALICE, &warned, "--time 1h1s").ok();
    cluster.until("root@server", &format!("[ -e $AT/pool/jobs/{warned}/output/saved ]"));
    update(ALICE, &warned, "--time 2h").ok();
    cluster.open_gate("host2", "exit");
    cluster.await_status(&[format!("{warned}.2")], "completed");

    let ends = cluster.judge().ends;
    assert_eq!((ends["completed"], ends["cancelled"], ends["timeout"]), (5, 2, 1));
    String::new()
}
