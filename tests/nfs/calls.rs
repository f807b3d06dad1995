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

/// Prints each count, and keeps those above their limits, so that one run shows them all.
#[derive(Default)]
struct Counts {
    excesses: Vec<String>,
}

impl Counts {
    fn note(&mut self, what: &str, calls: f64, most: f64) {
        println!("    {what}: {calls:.2}");
        self.excesses
            .extend((calls > most).then(|| format!("{what} took {calls:.2} calls, and may take {most}")));
    }

    fn assert_within_limits(self) -> String {
        assert!(self.excesses.is_empty(), "{:?}", self.excesses);
        String::new()
    }
}

pub fn each_thing_takes_few_calls(cluster: &Cluster) -> String {
    cluster.new_pool("");
    let mut counts = Counts::default();
    let submit = |options: &str| cluster.sh(ME, &format!("gpudibs submit {options}")).ok().stdout;
    let launch = || {
        submit("--host host2 -- true");
        cluster.await_quiet("host2");
    };
    launch();
    let [login, host, _] = count(cluster, launch);
    counts.note("a launch, on the login node", login, 110.0);
    counts.note("on the host, with the job's end", host, 170.0);

    let ls = || {
        cluster.sh(ME, "gpudibs ls").ok();
        count(cluster, || drop(cluster.sh(ME, "gpudibs ls").ok()))[0]
    };
    submit("--name first --hold --sweep n=1..6 -- true {n}");
    let few = ls();
    submit("--name more --hold --sweep n=1..10 -- true {n}");
    counts.note("`ls` of 8 jobs", few, 150.0);
    counts.note("for each further one", (ls() - few) / 10.0, 10.0);
    cluster.sh(ME, "gpudibs cancel batch:first batch:more").ok();

    let holder = cluster.hold(ME, "host2", "--gpus 2");
    let waiting = submit(&format!("--host host2 --gpus 2 --sweep n=1..{JOBS} -- true {{n}}"));
    let onlooker = wait_on_full_host3(cluster);
    cluster.until("root@server", "[ $(grep -l GPU- $AT/pool/users/alice/runners/* | wc -l) = 2 ]");
    rate(cluster, SETTLING);

    let began = Instant::now();
    let [_, host, other_host] = count(cluster, || {
        cluster.open_gate("host2", "go");
        cluster.await_status(&[holder.as_str(), waiting.lines().last().unwrap()], "completed");
    });
    counts.note("a hand-off", host / JOBS as f64, 120.0);
    // Meanwhile that runner has its heartbeat every 30 s, and polls one file every 60 s.
    let by_the_clock = [30, 60].map(|seconds| began.elapsed().as_secs() / seconds + 1).iter().sum::<u64>();
    counts.note(
        "for a runner on another full host",
        (other_host - by_the_clock as f64).max(0.0) / JOBS as f64,
        0.0,
    );

    free_host3_and_await_quiet(cluster, &onlooker);
    counts.assert_within_limits()
}

pub fn running_and_waiting_take_few_calls_a_second(cluster: &Cluster) -> String {
    cluster.new_pool("");
    let mut counts = Counts::default();
    // On host1 a job runs with no runner.
    cluster.sh(ME, "echo host1 >>$AT/pool/hosts.txt").ok();
    let alone = cluster.hold("bob@host1", "host1", "");
    let onlooker = wait_on_full_host3(cluster);
    cluster.sh("bob@host1", "gpudibs submit --name later --host host2 --at +1h -- true").ok();
    rate(cluster, SETTLING);
    let [job, beside_free_card, on_full_host] = rate(cluster, PERIOD);
    counts.note("a running job, a second", job, 0.6);
    counts.note("a runner on a full host, a second", on_full_host, 0.1);
    counts.note("a runner beside a free card, a second", beside_free_card, 2.0);
    cluster.sh("bob@host1", "gpudibs cancel later").ok();
    cluster.open_gate("host1", "go");
    cluster.await_status(&[alone], "completed");
    free_host3_and_await_quiet(cluster, &onlooker);
    counts.assert_within_limits()
}

/// Fills host3 with a job that makes no call, having lost its supervisor. Returns the id of a job that waits behind it.
fn wait_on_full_host3(cluster: &Cluster) -> String {
    cluster.hold("bob@host3", "host3", "--gpus 2");
    cluster.sh("bob@host3", "pkill -KILL -u bob -f '^/.*gpudibs-remote.* supervise$'").ok();
    cluster.sh(ME, "gpudibs submit --host host3 -- true").ok().stdout.trim().into()
}

fn free_host3_and_await_quiet(cluster: &Cluster, onlooker: &str) {
    cluster.open_gate("host3", "go");
    cluster.await_status(&[onlooker], "completed");
    ["host1", "host2", "host3"].into_iter().for_each(|host| cluster.await_quiet(host));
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
