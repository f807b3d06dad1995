//! How many calls the file server gets, as each client's kernel counts them.

use std::time::{Duration, Instant};

use crate::cluster::Cluster;

const ME: &str = "alice@host1";
/// Enough that the runner's waking and leaving count for little.
const JOBS: usize = 60;
/// A job writes its usage and its host's load history once in this time, so a rate is taken over all of it.
pub const PERIOD: Duration = Duration::from_secs(300);
/// A job's first samples come faster.
pub const SETTLING: Duration = Duration::from_secs(70);

pub fn each_thing_takes_few_calls(cluster: &Cluster) -> String {
    cluster.new_pool("");
    let mut excesses = Vec::new();
    let mut note = |what: &str, calls: f64, most: f64| {
        println!("    {what}: {calls:.2}");
        excesses.extend((calls > most).then(|| format!("{what} took {calls:.2} calls, and may take {most}")));
    };
    let submit = |options: &str| cluster.sh(ME, &format!("gpudibs submit {options}")).ok().stdout;
    let launch = || {
        submit("--host host2 -- true");
        cluster.await_quiet("host2");
    };
    launch();
    let [login, host, _] = count(cluster, launch);
    note("a launch, on the login node", login, 110.0);
    note("on the host, with the job's end", host, 170.0);

    let ls = || {
        cluster.sh(ME, "gpudibs ls").ok();
        count(cluster, || drop(cluster.sh(ME, "gpudibs ls").ok()))[0]
    };
    submit("--name first --hold --sweep n=1..6 -- true {n}");
    let few = ls();
    submit("--name more --hold --sweep n=1..10 -- true {n}");
    note("`ls` of 8 jobs", few, 150.0);
    note("for each further one", (ls() - few) / 10.0, 10.0);
    cluster.sh(ME, "gpudibs cancel batch:first batch:more").ok();

    // On host1 a job runs with no runner. host3 is filled by a job that makes no call, having lost its supervisor.
    cluster.sh(ME, "echo host1 >>$AT/pool/hosts.txt").ok();
    let alone = cluster.hold("bob@host1", "host1", "");
    cluster.hold("bob@host3", "host3", "--gpus 2");
    cluster.sh("bob@host3", "pkill -KILL -u bob -f '^/.*gpudibs-remote.* supervise$'").ok();
    let holder = cluster.hold(ME, "host2", "--gpus 2");
    let waiting = submit(&format!("--host host2 --gpus 2 --sweep n=1..{JOBS} -- true {{n}}"));
    let onlooker = submit("--host host3 -- true");
    cluster.until("root@server", "[ $(grep -l GPU- $AT/pool/users/alice/runners/* | wc -l) = 2 ]");
    rate(cluster, SETTLING);

    let began = Instant::now();
    let [_, host, other_host] = count(cluster, || {
        cluster.open_gate("host2", "go");
        cluster.await_status(&[holder.as_str(), waiting.lines().last().unwrap()], "completed");
    });
    note("a hand-off", host / JOBS as f64, 120.0);
    // Meanwhile that runner has its heartbeat every 30 s, and polls one file every 60 s.
    let by_the_clock = [30, 60].map(|seconds| began.elapsed().as_secs() / seconds + 1).iter().sum::<u64>();
    note("for a runner on another full host", (other_host - by_the_clock as f64).max(0.0) / JOBS as f64, 0.0);

    cluster.await_quiet("host2");
    cluster.sh("bob@host1", "gpudibs submit --name later --host host2 --at +1h -- true").ok();
    rate(cluster, Duration::from_secs(10));
    let [job, beside_free_card, on_full_host] = rate(cluster, PERIOD);
    note("a running job, a second", job, 0.6);
    note("a runner on a full host, a second", on_full_host, 0.1);
    note("a runner beside a free card, a second", beside_free_card, 2.0);
    cluster.sh("bob@host1", "gpudibs cancel later").ok();
    cluster.open_gate("host1", "go");
    cluster.await_status(&[alone], "completed");
    cluster.await_quiet("host1");

    cluster.open_gate("host3", "go");
    cluster.await_status(&[onlooker.trim()], "completed");
    ["host1", "host2", "host3"].into_iter().for_each(|host| cluster.await_quiet(host));
    assert!(excesses.is_empty(), "{excesses:?}");
    String::new()
}

/// By host1, host2 and host3.
pub fn count(cluster: &Cluster, work: impl FnOnce()) -> [f64; 3] {
    let before = totals(cluster);
    work();
    let after = totals(cluster);
    [0, 1, 2].map(|at| after[at].0 - before[at].0)
}

pub fn rate(cluster: &Cluster, length: Duration) -> [f64; 3] {
    let before = totals(cluster);
    std::thread::sleep(length);
    let after = totals(cluster);
    [0, 1, 2].map(|at| (after[at].0 - before[at].0) / (after[at].1 - before[at].1).as_secs_f64())
}

/// A lone SEQUENCE renews the lease of an NFS 4 client, with gpudibs or without, and is left out.
fn totals(cluster: &Cluster) -> [(f64, Instant); 3] {
    let text = r#"awk '$1 == "rpc" { calls = $2 } $1 == "SEQUENCE:" { renewals = $2 } END { print calls - renewals }' /proc/net/rpc/nfs /proc/self/mountstats"#;
    [1, 2, 3].map(|host| {
        (cluster.sh(&format!("root@host{host}"), text).stdout.trim().parse().unwrap(), Instant::now())
    })
}
