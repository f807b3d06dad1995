//! Machines that lose their power or their network.

use std::time::Instant;

use crate::cluster::Cluster;

const USERS: [&str; 2] = ["alice@host1", "bob@host1"];
/// A job that notes its pid on its host, outlasts TERM, and never ends by itself.
const STUBBORN: &str = "trap '' TERM; echo $BASHPID >$GATE$GPUDIBS_JOB_ID; await /never";

/// Takes every card, and queues three jobs for each user. Returns the running ones and the waiting ones.
fn fill(cluster: &Cluster, options: &str) -> ([String; 2], Vec<String>) {
    let running = ["host2", "host3"].map(|host| cluster.hold(USERS[0], host, &format!("--gpus 2 {options}")));
    let sweep =
        |who| cluster.accept(cluster.sh(who, "gpudibs submit --sweep n=1..3 -- witness ': {n}'").ok());
    let waiting = USERS.into_iter().flat_map(sweep).collect();
    cluster.until("root@server", "[ $(grep -l GPU- $AT/pool/users/*/runners/* | wc -l) = 4 ]");
    (running, waiting)
}

/// A delegation that a dead machine holds blocks every change to its file for a lease.
fn assert_nothing_delegated(cluster: &Cluster) {
    let held = cluster.sh(
        "root@server",
        "cat /proc/fs/nfsd/clients/*/states | grep 'type: deleg' | grep -o 'filename: \"[^\"]*'",
    );
    let changes = |line: &&str| {
        ["tickets/", "runners/", "locks/", "hosts/", "/status"].iter().any(|part| line.contains(part))
    };
    assert_eq!(held.stdout.lines().filter(changes).collect::<Vec<_>>(), [""; 0]);
}

pub fn the_queue_drains_after_the_login_node_loses_power(cluster: &Cluster) -> String {
    cluster.new_pool("");
    let (_, waiting) = fill(cluster, "");
    cluster.sh(USERS[0], "gpudibs ls --everyone && gpudibs locks && gpudibs show last").ok();
    assert_nothing_delegated(cluster);
    cluster.lab("crash host1");
    ["host2", "host3"].into_iter().for_each(|host| cluster.open_gate(host, "go"));
    let took = cluster.await_status(&waiting, "completed");
    cluster.lab("boot host1");
    assert_eq!(cluster.judge().ends["completed"], 8);
    format!("Six waiting jobs had run after {} s", took.as_secs())
}

pub fn a_host_loses_power_and_comes_back(cluster: &Cluster) -> String {
    cluster.new_pool("");
    let ([victim, _], waiting) = fill(cluster, "--retries 1");
    cluster.lab("crash host2");
    cluster.open_gate("host3", "go");
    let took = cluster.await_status(&waiting, "completed");
    // Its silence proves nothing.
    cluster.until(USERS[0], &format!("gpudibs show {victim} | grep -q 'last sign of life'"));
    assert_eq!(cluster.json(USERS[0], &format!("show {victim}"))["status"], "running");

    cluster.lab("boot host2");
    cluster.open_gate("host2", "go");
    assert_eq!(cluster.json(USERS[0], &format!("wait {victim}"))["jobs"][0]["attempt"], 2);
    cluster.sh(USERS[0], &format!("cat $AT/pool/jobs/{victim}/end.json")).prints("its host rebooted");
    let ends = cluster.judge().ends;
    assert_eq!((ends["lost"], ends["completed"]), (1, 8));
    format!("The other host had run six waiting jobs after {} s", took.as_secs())
}

/// Only its disk is gone: ssh reaches it over the lab's other network.
pub fn a_host_that_is_cut_off_keeps_its_jobs_and_obeys_limits_and_cancels(cluster: &Cluster) -> String {
    cluster.new_pool("[[hosts]]\nname = 'host2'\nssh_alias = 'host2-ctl'\n");
    let survivor = cluster.hold(USERS[0], "host2", "--retries 1");
    let cancelled = start_stubborn(cluster, "", STUBBORN);
    let limited = overrun_during(cluster, "cut host2");
    let began = Instant::now();

    cluster.sh(USERS[0], &format!("gpudibs cancel {cancelled}")).exits(1).says("the cancel is recorded");
    for id in [&cancelled, &limited] {
        cluster.until("root@host2", &format!("! {}", is_alive(id)));
    }
    cluster.accept(cluster.sh(USERS[1], "gpudibs submit -- witness :").ok().says("started on host3"));
    while began.elapsed() < cluster.lease * 2 {
        assert_eq!(cluster.json(USERS[0], &format!("show {survivor}"))["status"], "running");
    }

    cluster.lab("mend host2");
    cluster.open_gate("host2", "go");
    for (id, status) in [(survivor, "completed"), (cancelled, "cancelled"), (limited, "timeout")] {
        cluster.await_status(&[id], status);
    }
    assert_eq!(cluster.judge().runs, 4);
    String::new()
}

pub fn the_server_restarts(cluster: &Cluster) -> String {
    cluster.new_pool("");
    let (_, waiting) = fill(cluster, "");
    let limited = overrun_during(cluster, "crash server");
    // Meanwhile one job ends, and a user submits.
    cluster.open_gate("host3", "go");
    let submit = cluster.spawn(USERS[1], "gpudibs submit -- witness :");
    cluster.until("root@host2", &format!("! {}", is_alive(&limited)));

    cluster.lab("boot server");
    let took = cluster.await_status(&waiting, "completed");
    cluster.accept(crate::harness::Run::run(submit).ok());
    cluster.open_gate("host2", "go");
    let ends = cluster.judge().ends;
    assert_eq!((ends["timeout"], ends["completed"]), (1, 9));
    format!("Six waiting jobs had run {} s after its boot", took.as_secs())
}

/// Starts a job on host2 whose time is up only once the outage has begun, however slow the machine:
/// its supervisor, which leads its session, is stopped until then.
fn overrun_during(cluster: &Cluster, outage: &str) -> String {
    let stop =
        "read -r _ _ _ _ _ session _ </proc/$$/stat; kill -STOP $session; echo $session >${GATE}stopped";
    let id = start_stubborn(cluster, "--gpus 0 --time 20s", &format!("{stop}; {STUBBORN}"));
    // The helper's code lies on the disk that hangs, and a host that is short of memory drops such pages.
    cluster.sh("root@host2", "echo 1G >/sys/fs/cgroup/memory.reclaim");
    cluster.lab(outage);
    cluster.sh("root@host2", &format!("{} && kill -CONT $(<${{GATE}}stopped)", is_alive(&id))).ok();
    id
}

fn start_stubborn(cluster: &Cluster, options: &str, text: &str) -> String {
    let id = cluster.submit(USERS[0], &format!("--host host2 {options}"), text);
    cluster.until("root@host2", &format!("[ -s ${{GATE}}{id} ]"));
    id
}

fn is_alive(id: &str) -> String {
    format!("[ -e /proc/$(<${{GATE}}{id}) ]")
}
